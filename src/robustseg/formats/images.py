"""Finding image files, and reading their pages as 8-bit arrays with the EXIF orientation applied."""

import io
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from robustseg.errors import UserError
from robustseg.formats.bands import MAX_BANDS, RGB_CHANNEL_COUNT, RGB_FORMAT, InputFormat, select_bands
from robustseg.formats.image_decoding import (
    decode_image_file,
    decode_with_pillow,
    has_16_bit_channels,
    to_native_byte_order,
)
from robustseg.formats.image_files import (
    HEIF_SUFFIXES,
    check_pixel_count,
    open_image,
    translate_decoding_errors,
)
from robustseg.formats.intensity import SampleArray
from robustseg.formats.orientation import get_oriented_size, orient_samples
from robustseg.formats.paths import PathLike
from robustseg.formats.rasters import Window, count_windows, get_window, read_window_image
from robustseg.formats.tiff import (
    TIFF_SUFFIXES,
    TiffDirectory,
    decode_tiff_page,
    is_tiff_file,
    list_tiff_directories,
    merge_band_pages,
)
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

Pixels = NDArray[np.uint8]  # An 8-bit image, or a mask of class indices.
ImageLike = SampleArray | Image.Image | PathLike

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".webp", ".avif", ".gif", ".jp2", ".j2k"),
    *(".bmp", ".ppm", ".pgm", ".pbm", ".pnm", *TIFF_SUFFIXES, *HEIF_SUFFIXES),
)
# Image types that cannot be decoded. Commands report such files, so that none is skipped silently.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".exr", ".hdr", ".jxl", ".psd", ".tga"),
    *(".dcm", ".nii", ".nii.gz", ".nrrd", ".mha", ".czi", ".lif", ".nd2", ".svs", ".ndpi", ".fits"),
)


class ImagePage(NamedTuple):
    """One image in `file`: the page or the raster's window at `index`, or the whole file if that is None."""

    file: Path
    index: int | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.file}{self.page_suffix}"

    @property
    def page_suffix(self) -> str:
        """The `[index]` that follows the file name in messages and results; empty for a whole file."""
        return "" if self.index is None else f"[{self.index}]"

    def find_tiff_directory(self, merge_pages: bool = False) -> TiffDirectory | None:
        """Return the header of a TIFF's page, or else None. With `merge_pages`, a file's pages are bands."""
        with translate_decoding_errors(self):
            if not is_tiff_file(self.file):
                return None
            directories = list_tiff_directories(self.file)
            if self.index is None and merge_pages and (merged := merge_band_pages(directories)):
                return merged
            return directories[0 if directories[0].is_raster else self.index or 0]

    @property
    def is_geospatial(self) -> bool:
        """Whether the file is a GeoTIFF or a raster."""
        return bool((directory := self.find_tiff_directory()) and directory.is_geospatial)

    def find_window(self) -> Window | None:
        """Return the rows and columns of this image if it is a window of a raster, and otherwise None."""
        directory = None if self.index is None else self.find_tiff_directory()
        return get_window(directory.size, self.index or 0) if directory and directory.is_raster else None

    @contextmanager
    def open(self) -> Iterator[ImageFile]:
        """Yield the page as a PIL image that is not yet decoded, with the error handling of `open_image`."""
        if window := self.find_window():
            with translate_decoding_errors(self):
                read_window_image(self.file, window).save(buffer := io.BytesIO(), "TIFF")
                yield Image.open(buffer)
            return
        with open_image(self.file) as image:
            if image.format == "TIFF":
                image.seek(list_tiff_directories(self.file)[self.index or 0].ifd_index)
            elif self.index:
                image.seek(self.index)
            check_pixel_count(image.width, image.height)
            yield image

    def decode(
        self,
        bands: Sequence[int] | None = None,
        keep_stored_values: bool = False,
        window: Window | None = None,
    ) -> SampleArray:
        """Return the oriented H × W × `bands` samples, or 1 or 3 for None, in the file's own sample type.

        With `keep_stored_values`, a TIFF's no-data value is not replaced, and min-is-white is not inverted.
        `window` selects a part of a raster.
        """
        window = window or self.find_window()
        if directory := self.find_tiff_directory(merge_pages=bands is not None):
            with translate_decoding_errors(self):
                if decoded := decode_tiff_page(self.file, directory, bands, window, keep_stored_values):
                    return orient_samples(*decoded)
                if window:
                    return select_bands(decode_with_pillow(read_window_image(self.file, window)), bands, self)
        with self.open() as image:
            return select_bands(decode_image_file(image, self.file), bands, self)

    def read(self, input_format: InputFormat = RGB_FORMAT) -> Pixels:
        """Return the oriented H × W × channels 8-bit image in `input_format`."""
        if self.find_window():
            from robustseg.formats.raster_ranges import pin_raster_ranges  # It reads other windows.

            input_format = pin_raster_ranges(self, input_format)
        return input_format.convert_samples(self.decode(input_format.bands))


def find_images(directory: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[str]:
    """Return the sorted relative paths of the files below `directory` that end in one of `suffixes`.

    Hidden entries are skipped. Directory symlinks are followed, but a directory that contains one is listed
    only once, under its shortest path, so that symlinks cannot form a cycle.
    """
    relative_paths, visited_symlink_parents, queue = [], set(), deque([""])
    while queue:
        prefix = queue.popleft()
        with os.scandir(directory / prefix) as scan:
            entries = [entry for entry in scan if entry.name[0] != "."]
        subdirectories = sorted((entry.is_symlink(), entry.name) for entry in entries if entry.is_dir())
        names = [name for _, name in subdirectories]
        if any(is_symlink for is_symlink, _ in subdirectories):
            if (resolved := (directory / prefix).resolve()) in visited_symlink_parents:
                continue
            visited_symlink_parents.add(resolved)
            names = [name for name in names if not resolved.is_relative_to((resolved / name).resolve())]
        queue.extend(f"{prefix}{name}/" for name in names)
        relative_paths += [
            prefix + entry.name
            for entry in entries
            if entry.name.lower().endswith(suffixes) and not entry.is_dir()
        ]
    return sorted(relative_paths)


def list_pages(
    path: Path, bands: Sequence[int] | None = None, *, split_rasters: bool = True
) -> list[ImagePage]:
    """Return each page of the TIFF, or each frame of the GIF, at `path`. Any other file has one page.

    So does an unreadable file, whose error is raised when that page is read, and a TIFF whose pages must be
    its bands for it to have `bands`. With `split_rasters`, each window of a large raster is a page.
    """
    page_count, suffix = 1, path.suffix.lower()
    with suppress(UserError, OSError, ValueError):
        if suffix in TIFF_SUFFIXES:
            directories = list_tiff_directories(path)
            if directories[0].is_raster and split_rasters:
                page_count = math.prod(count_windows(directories[0].size))
            elif not (bands and max(bands) > 1 and merge_band_pages(directories)):
                page_count = len(directories)
        elif suffix == ".gif":
            with open_image(path) as image:
                page_count = getattr(image, "n_frames", 1)
    return [ImagePage(path, index) for index in range(page_count)] if page_count > 1 else [ImagePage(path)]


def is_raster(path: Path) -> bool:
    """Return whether `path` is a TIFF that `list_pages` splits into windows."""
    with suppress(UserError):
        return bool((directory := ImagePage(path).find_tiff_directory()) and directory.is_raster)
    return False


def read_image(path: Path, input_format: InputFormat = RGB_FORMAT) -> Pixels:
    """Return the first page at `path` as an oriented 8-bit image in `input_format`, by default RGB."""
    return ImagePage(path).read(input_format)


def iter_readable_pages(
    pages: Sequence[ImagePage], errors: list[str], input_format: InputFormat = RGB_FORMAT
) -> Iterator[tuple[ImagePage, Pixels]]:
    """Yield each of `pages` with its pixels in `input_format`, prefetched in threads.

    An unreadable page is skipped, and its error message is appended to `errors`.
    """

    def read_page(page: ImagePage) -> Pixels | str:
        try:
            return page.read(input_format)
        except UserError as error:
            return cast(str, error.args[0])  # It may be a `LocatedMessage`.

    for page, result in zip(pages, map_prefetched(read_page, pages, IO_THREAD_COUNT), strict=True):
        if isinstance(result, str):
            errors.append(result)
        else:
            yield page, result


def decode_preview(
    page: ImagePage, min_side: int, bands: Sequence[int] | None = None
) -> tuple[tuple[int, int], SampleArray]:
    """Return the oriented height and width of `page`, and its samples, possibly downscaled to `min_side`.

    Without `bands`, a multi-band image gives its first three. This raises for any damage that
    `ImagePage.decode` would find, because the entire JPEG is still entropy-decoded.
    """
    if page.file.suffix.lower() in (".jpg", ".jpeg"):
        with page.open() as image:
            if image.format == "JPEG":
                size = get_oriented_size(image)
                image.draft("RGB", (min_side, min_side))
                return size, select_bands(decode_with_pillow(image), bands, page)
    if bands is None and (directory := page.find_tiff_directory()) and not directory.is_gray_or_rgb:
        bands = range(1, min(directory.data_band_count, RGB_CHANNEL_COUNT) + 1)
    samples = page.decode(bands)
    return (samples.shape[0], samples.shape[1]), samples


def convert_to_rgb(samples_hwc: SampleArray) -> Pixels:
    """Return the first three channels of `samples_hwc`, of any type, as 8-bit RGB in their own range."""
    return RGB_FORMAT.convert_samples(samples_hwc[..., :RGB_CHANNEL_COUNT])


def load_pixels(image: ImageLike, input_format: InputFormat = RGB_FORMAT) -> Pixels:
    """Return `image` (a path, PIL image or array) as an oriented 8-bit image in `input_format`."""
    if isinstance(image, str | os.PathLike):
        if len(pages := list_pages(Path(image), input_format.bands, split_rasters=False)) > 1:
            raise UserError(
                f"{image} has {len(pages):,} pages. Pass one page as an array, or use `robustseg.predict`."
            )
        return pages[0].read(input_format)
    if isinstance(image, ImageFile) and image.filename and not image.tell() and has_16_bit_channels(image):
        # The image is not decoded yet, so the caller cannot have modified it: the file has the same pixels.
        return read_image(Path(os.fsdecode(image.filename)), input_format)
    if isinstance(image, Image.Image):
        try:
            samples, source = decode_with_pillow(image), "The PIL image"
        except ValueError as error:
            raise UserError(f"The PIL image cannot be converted to RGB: {error}.") from None
    else:
        samples = _validate_image_array(np.asarray(image), input_format.bands)
        source = f"The array of shape {samples.shape}"
    return input_format.convert_samples(select_bands(samples, input_format.bands, source))


def _validate_image_array(array: SampleArray, bands: Sequence[int] | None) -> SampleArray:
    """Return `array` as H × W × channels samples in native byte order, or raise UserError."""
    samples = array[..., None] if array.ndim == 2 else array
    has_image_shape = samples.ndim == 3 and samples.size > 0
    if has_image_shape and bands:  # A bands × H × W array, as rasterio returns it, would have all `bands`.
        has_image_shape = samples.shape[2] <= max(samples.shape[0], MAX_BANDS) or samples.shape[0] > MAX_BANDS
    elif has_image_shape:
        has_image_shape = samples.shape[2] in (1, RGB_CHANNEL_COUNT)
    if samples.dtype.kind not in "uif" or not has_image_shape:
        expected = "H × W × bands" if bands else "H × W × 3 RGB or H × W grey"
        raise UserError(f"Expected an {expected} array; got dtype={array.dtype}, shape={array.shape}.")
    return to_native_byte_order(samples)
