"""Opening image files with Pillow: the allowed formats, the pixel limit and the error messages."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from robustseg.errors import UserError

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
MAX_PIXELS, MAX_SAMPLES = 150_000_000, 640_000_000

# By default Pillow selects any of its decoders by file content, and some of them start subprocesses.
_ALLOWED_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "AVIF", "JPEG2000")

# Pillow's warning threshold is below MAX_PIXELS.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Yield the image at `path`, not yet decoded. A decoding error inside the block becomes a UserError."""
    formats: tuple[str, ...] = _ALLOWED_FORMATS
    if path.suffix.lower() in HEIF_SUFFIXES:
        _require_heif_plugin(path)
        formats += ("HEIF",)
    with translate_decoding_errors(path), Image.open(path, formats=formats) as image:
        check_pixel_count(image.width, image.height)
        yield image


def check_pixel_count(width: int, height: int) -> None:
    """Raise OverflowError, which `translate_decoding_errors` reports, if `width * height > MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise OverflowError


@contextmanager
def translate_decoding_errors(source: object) -> Iterator[None]:
    """Re-raise the exceptions of image decoders as a UserError that names the file or page `source`."""
    try:
        yield
    except OverflowError, Image.DecompressionBombError:
        raise UserError(
            f"{source} has more than {MAX_PIXELS:,} pixels or {MAX_SAMPLES:,} samples, too many to decode "
            "at once. Select fewer `bands`, or save it and any mask as a TIFF with one page."
        ) from None
    except FileNotFoundError:
        raise UserError(f"{source} does not exist. Check the path.") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{source} is not an image in a supported format ({', '.join(_ALLOWED_FORMATS)}, HEIF), "
            "or is damaged."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, RuntimeError, struct.error) as error:
        raise UserError(f"{source} cannot be read: {error}. Replace or remove it.") from None


def _require_heif_plugin(path: Path) -> None:
    """Register the optional HEIF decoder, or raise a UserError that names `path`."""
    try:
        _register_heif_plugin()
    except ModuleNotFoundError:
        raise UserError(
            f"{path} is a HEIF image, which requires the extra [heic]. Run: pip install pi-heif"
        ) from None


@cache
def _register_heif_plugin() -> None:
    import pi_heif

    pi_heif.register_heif_opener()
