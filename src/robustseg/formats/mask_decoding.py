"""Decoding a mask file to its stored values, ids or colours, in each supported encoding."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from robustseg.errors import UserError
from robustseg.formats.image_decoding import decode_with_opencv, has_16_bit_channels
from robustseg.formats.image_files import translate_decoding_errors
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.intensity import SampleArray
from robustseg.formats.mask_alpha import AlphaMaskDetector
from robustseg.formats.mask_ids import MaskValues, convert_to_ids
from robustseg.formats.mask_palettes import get_used_colors, read_palette_ids
from robustseg.formats.orientation import orient_image
from robustseg.formats.tiff import TIFF_SUFFIXES


class ColorMaskError(UserError):
    """A mask contains colours, but was read as ids."""


class _MaskHeader(NamedTuple):
    """The properties of a file that Pillow discards when it decodes the pixels."""

    path: Path
    is_gif: bool
    has_16_bit_channels: bool
    netpbm_max_value: int | None  # The maximum in a PGM or PPM header, if Pillow rescales by it.


@dataclass(frozen=True)
class MaskDecoder:
    """Decodes the masks of one data set, whose listed values resolve the ambiguous encodings.

    `index_by_value`, `config_path` and `ignore_rest` are as in `MaskReader`. `foreground_id` is 1 or 255 if
    exactly one of the two is listed for a class, and otherwise None.
    """

    index_by_value: Mapping[int | str, int]
    config_path: Path
    ignore_rest: bool
    foreground_id: int | None
    alpha_detector: AlphaMaskDetector

    def decode_colors(self, page: ImagePage) -> MaskValues:
        """Return the colours of `page` as 0xRRGGBB."""
        with page.open() as file:
            header, image = _read_header(file, page.file), orient_image(file)
            colors = pack_colors(np.asarray(image.convert("RGB")))
            if not self._count_layer_colors(image, header):
                return colors
            alpha = _get_alpha(image)
        # Each file is a layer in one class's colour, and its transparent pixels count as black.
        if (colors[alpha > 0] == 0).any():
            raise UserError(
                f"{page.file} is black with its labels in the alpha channel, but {self.config_path} lists "
                "colours. List the ids 0 (transparent) and 255 (opaque), and set `mask_channel: alpha`."
            )
        return np.where(alpha >= 128, colors, 0)

    def decode_ids(self, page: ImagePage, palette: dict[int, int] | None = None) -> MaskValues:
        """Return the ids of `page`. If they are palette indices, add their colours to `palette`."""
        is_alpha_configured = self.alpha_detector.channel == "alpha"
        if not is_alpha_configured and (ids := _decode_tiff_ids(page)) is not None:
            return ids
        with page.open() as file:
            header, image = _read_header(file, page.file), orient_image(file)
            if not is_alpha_configured and (ids := _decode_16_bit_ids(image, header)) is not None:
                return ids
            if (ids := self._decode_alpha_ids(image, header)) is not None:
                return ids
            return self._decode_color_channel_ids(image, header, palette)

    def decode_samples(self, page: ImagePage) -> SampleArray:
        """Return `page` as intensities and not as ids: H × W alpha or grey levels, or H × W × 3 8-bit RGB."""
        if self.alpha_detector.channel != "alpha" and (samples := _decode_tiff_samples(page)) is not None:
            return samples
        with page.open() as file:
            header, image = _read_header(file, page.file), orient_image(file)
            if self._count_layer_colors(image, header):
                return _get_alpha(image)
            is_grey = image.mode.startswith(("I", "F")) or image.mode == "L"
            return np.asarray(image if is_grey else image.convert("RGB"))

    def decode_rgb(self, page: ImagePage) -> Pixels:
        """Return `decode_samples(page)` as 8-bit RGB. Raise UserError for a mask with more bits."""
        samples = self.decode_samples(page)
        if samples.dtype != np.uint8:
            raise UserError(
                f"{page} has {samples.dtype} samples, but `lossy_masks` requires 8 bits. For a binary mask, "
                f"set `mask_threshold` in {self.config_path} instead."
            )
        return np.asarray(
            cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB) if samples.ndim == 2 else samples, np.uint8
        )

    def _decode_alpha_ids(self, image: Image.Image, header: _MaskHeader) -> MaskValues | None:
        """Return the alpha channel of `image` if it contains the labels; otherwise None."""
        color_count = self._count_layer_colors(image, header)
        if color_count > 1:
            raise self._build_color_error(header.path)
        return self._remap_foreground(_get_alpha(image)) if color_count else None

    def _count_layer_colors(self, image: Image.Image, header: _MaskHeader) -> int:
        # A palette encoder omits the transparency data of a fully opaque mask.
        is_uniform_palette_image = (header.is_gif or image.mode == "P") and image.getcolors(1)
        if image.has_transparency_data or is_uniform_palette_image:
            return self.alpha_detector.count_layer_colors(image, header.path)
        return 0

    def _decode_color_channel_ids(
        self, image: Image.Image, header: _MaskHeader, palette: dict[int, int] | None
    ) -> MaskValues:
        if header.is_gif:  # Encoders renumber each file's palette, so its indices are not ids.
            ids = self._get_gray_levels(image.convert("RGB"), header.path)
            # A GIF's 255 may be listed under `ignore`, and then is not the foreground of a binary mask.
            return ids if 255 in self.index_by_value else self._remap_foreground(ids)
        if image.mode == "P":
            if palette is not None:
                palette |= get_used_colors(image)
            return read_palette_ids(
                image, header.path, self.index_by_value, self.ignore_rest, self.config_path
            )
        if image.mode == "1":
            return self._remap_foreground(np.asarray(image).astype(np.uint8))
        ids = self._get_gray_levels(image, header.path)
        if max_value := header.netpbm_max_value:  # Undo Pillow's scaling to the full range of 8 or 16 bits.
            ids = np.rint(ids * (max_value / (255 if max_value < 256 else 65_535))).astype(np.uint16)
        return self._remap_foreground(ids) if max_value == 1 else ids

    def _get_gray_levels(self, image: Image.Image, path: Path) -> MaskValues:
        """Return the only channel of `image`, or the first of its equal colour channels."""
        samples = np.asarray(image)
        if samples.ndim == 2:
            return convert_to_ids(samples)
        if image.mode != "LA" and (samples[..., :2] != samples[..., 1:3]).any():
            raise self._build_color_error(path)
        return np.ascontiguousarray(samples[..., 0])

    def _remap_foreground(self, ids: MaskValues) -> MaskValues:
        """Return binary `ids` with `foreground_id` in place of 1 or 255, and other `ids` unchanged."""
        if self.foreground_id is None or not np.isin(ids, (0, 256 - self.foreground_id)).all():
            return ids
        return (ids > 0).astype(np.uint8) * np.uint8(self.foreground_id)

    def _build_color_error(self, path: Path) -> ColorMaskError:
        return ColorMaskError(
            f"{path} contains colours, but {self.config_path} lists ids. List each class by its colours, "
            "as in road: ['#804080']."
        )


def is_jpeg(path: Path) -> bool:
    """Return whether the file `path` has a JPEG's signature, whatever its extension."""
    with translate_decoding_errors(path), path.open("rb") as file:
        return file.read(3) == b"\xff\xd8\xff"


def _read_header(file: ImageFile, path: Path) -> _MaskHeader:
    """Return the header of `file`, which must not be decoded yet."""
    tile = file.tile[0] if file.format == "PPM" else None
    max_value = tile.args[-1] if tile and tile.codec_name != "raw" and isinstance(tile.args, tuple) else None
    is_16_bit_ppm = file.mode == "RGB" and (max_value or 0) > 255
    return _MaskHeader(path, file.format == "GIF", has_16_bit_channels(file) or is_16_bit_ppm, max_value)


def _decode_tiff_samples(page: ImagePage) -> SampleArray | None:
    """Return the first channel of a TIFF `page`, or None for a page that Pillow must decode.

    Pillow rejects some TIFF sample types, and misreads the sign of others.
    """
    if page.file.suffix.lower() not in TIFF_SUFFIXES:
        return None
    samples = page.decode(keep_stored_values=True)
    # An 8-bit page may contain colours or, if it is uniform, have its labels in an alpha channel.
    if samples.dtype == np.uint8 and (samples.shape[2] > 1 or not np.ptp(samples)):
        return None
    return np.ascontiguousarray(samples[..., 0])


def _decode_tiff_ids(page: ImagePage) -> MaskValues | None:
    """Return `_decode_tiff_samples(page)` as ids."""
    if (samples := _decode_tiff_samples(page)) is None:
        return None
    try:
        return convert_to_ids(samples)
    except ValueError as error:
        raise UserError(
            f"{page} cannot be read: {error}. Export it with integer ids or, if it is binary, set "
            "`mask_threshold: 0.5`."
        ) from None


def _decode_16_bit_ids(image: Image.Image, header: _MaskHeader) -> MaskValues | None:
    """Return the red channel of a 16-bit colour mask, or None if the labels are not in it.

    SYNTHIA stores the class in the red channel and the instance in the green channel.
    """
    if not header.has_16_bit_channels:
        return None
    ids = decode_with_opencv(header.path, apply_orientation=True)[..., 0].astype(np.uint16)
    return ids if ids.any() or not image.has_transparency_data else None


def _get_alpha(image: Image.Image) -> MaskValues:
    return np.asarray(image.convert("RGBA").getchannel("A"))


def pack_colors(rgb: Pixels) -> MaskValues:
    """Return each pixel of `rgb` as the integer 0xRRGGBB."""
    bgra = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA)
    return np.asarray(bgra.view("<u4")[..., 0] & 0xFFFFFF)
