"""Listing the pages of TIFF files, and decoding the bands and sample types that Pillow does not read."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.bands import (
    MAX_BANDS,
    RGB_CHANNEL_COUNT,
    build_unselected_bands_error,
    require_bands,
    select_bands,
)
from robustseg.formats.image_files import MAX_PIXELS, MAX_SAMPLES
from robustseg.formats.intensity import SampleArray
from robustseg.formats.no_data import replace_declared_no_data
from robustseg.formats.rasters import MAX_RASTER_PIXELS, MAX_UNSPLIT_PIXELS, Window, read_window

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

TIFF_SUFFIXES = (".tif", ".tiff")

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2  # Values of the photometric interpretation tag.
_MIN_SIDE_TO_BAND_RATIO = 4  # Of an array of more than MAX_BANDS bands, to tell it from a stack of pages.
_FLOAT_FORMAT = 3  # A value of the sample format tag.
_ORIENTATION_TAG, _GDAL_NO_DATA_TAG = 274, 42113

# tifffile logs each malformed tag, even in files that it reads correctly. Real failures raise exceptions.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffDirectory(NamedTuple):
    """A page's image file directory (IFD), and the properties of its image."""

    ifd_index: int
    offset: int  # In bytes.
    size: tuple[int, int]  # Height and width, before the orientation is applied.
    band_count: int  # Including alpha.
    has_alpha: bool = False  # The last band is flagged as alpha.
    is_rgb: bool = False  # The first three bands are flagged as red, green and blue, or convert to them.
    band_offsets: tuple[int, ...] = ()  # Offsets of the IFDs that contain the image's other bands.
    has_row_pages: bool = False  # tifffile stores an H × W × bands array with a page for each row.
    is_raster: bool = False  # It is large, and can be read by windows.
    is_georeferenced: bool = False
    is_8_bit: bool = False
    is_float: bool = False
    no_data: float | None = None  # The declared value, unless it is NaN.

    @property
    def is_geospatial(self) -> bool:
        """Whether the image is georeferenced or a raster, and so has a fixed pixel pitch and calibration."""
        return self.is_georeferenced or self.is_raster

    @property
    def data_band_count(self) -> int:
        """The number of bands other than alpha."""
        return self.band_count - self.has_alpha

    @property
    def is_gray_or_rgb(self) -> bool:
        """Whether the image can be read without `bands`."""
        return self.is_rgb or self.data_band_count in (1, RGB_CHANNEL_COUNT)

    @property
    def exceeds_decoding_limit(self) -> bool:
        """Whether the image is too large to be decoded at once."""
        return _exceeds_decoding_limit(self.size, self.band_count)


def _exceeds_decoding_limit(size: tuple[int, int], band_count: int) -> bool:
    return math.prod(size) > MAX_PIXELS or math.prod(size) * band_count > MAX_SAMPLES


def is_tiff_file(path: Path) -> bool:
    """Return whether `path` has a TIFF suffix and starts with a TIFF byte order mark."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def list_tiff_directories(path: Path) -> list[TiffDirectory]:
    """Return the IFD of each page at `path`, excluding pyramid levels, thumbnails and transparency masks."""
    file_stat = path.stat()
    return _scan_directories(path, (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns))


@lru_cache(maxsize=256)  # Reading each page of a stack would otherwise take quadratic time.
def _scan_directories(path: Path, file_version: object) -> list[TiffDirectory]:
    """Parse the IFDs at `path`. `file_version` is only part of the cache key."""
    with _open_tiff(path) as tiff:
        if directory := _find_row_pages(tiff):
            return [directory]
        pages = [page.aspage() for page in tiff.pages]
        if (image_count := (tiff.imagej_metadata or {}).get("images", 1)) > len(pages) == 1:
            raise ValueError(f"ImageJ stored its {image_count:,} images in one page; save it as OME-TIFF")
        if not pages:
            raise ValueError("it has no page")
        full_pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        full_pages = [page for page in full_pages if not _is_downscaled_copy(page, full_pages[0])]
        groups = ([full_pages[index] for index in group] for group in _group_bands(tiff, len(full_pages)))
        return [_describe_image(page, band_pages, len(full_pages) == 1) for page, *band_pages in groups]


def _find_row_pages(tiff: TiffFile) -> TiffDirectory | None:
    """Return the directory of `tiff` if it is an H × W × bands array with a page for each row."""
    match (tiff.shaped_metadata or [{}])[0].get("shape"):
        case [height, width, band_count] if min(height, width) > MAX_BANDS:
            page = tiff.pages.first
            max_band_count = max(MAX_BANDS, min(height, width) // _MIN_SIDE_TO_BAND_RATIO)
            if band_count <= max_band_count and page.shape == (width, band_count):
                directory = _describe_image(page, [], is_only_page=False)
                return directory._replace(size=(height, width), band_count=band_count, has_row_pages=True)
    return None


def _describe_image(page: TiffPage, band_pages: Sequence[TiffPage], is_only_page: bool) -> TiffDirectory:
    size = page.imagelength, page.imagewidth
    if math.prod(size) > MAX_RASTER_PIXELS:
        raise ValueError(f"it is {size[1]:,}×{size[0]:,}, and the limit is {MAX_RASTER_PIXELS:,} pixels")
    is_upright = page.index == 0 and page.tags.valueof(_ORIENTATION_TAG, 1) == 1
    has_stored_bands = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
    return TiffDirectory(
        page.index,
        page.offset,
        size,
        band_count=page.samplesperpixel + len(band_pages) if has_stored_bands else RGB_CHANNEL_COUNT,
        has_alpha=has_stored_bands and any(page.extrasamples[-1:]),
        is_rgb=page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK),
        band_offsets=tuple(band_page.offset for band_page in band_pages),
        is_raster=is_only_page and is_upright and math.prod(size) > MAX_UNSPLIT_PIXELS,
        is_georeferenced=page.is_geotiff,
        is_8_bit=page.dtype == np.uint8 or page.bitspersample < 8,
        is_float=page.sampleformat == _FLOAT_FORMAT,
        no_data=page.nodata if _GDAL_NO_DATA_TAG in page.tags and not math.isnan(page.nodata) else None,
    )


def merge_band_pages(directories: Sequence[TiffDirectory]) -> TiffDirectory | None:
    """Return the image whose bands are the pages at `directories`, or None if they cannot be its bands."""
    first, *others = directories
    if not 0 < len(others) < MAX_BANDS or any(
        item.band_count > 1 or item.size != first.size for item in directories
    ):
        return None
    return first._replace(band_count=len(directories), band_offsets=tuple(item.offset for item in others))


def _group_bands(tiff: TiffFile, page_count: int) -> list[list[int]]:
    """Return the page indices of each image. ImageJ composites and OME-TIFFs store each channel as a page."""
    indices, imagej = np.arange(page_count), tiff.imagej_metadata or {}
    # tifffile labels the pages of a plain ImageJ stack as channels, so that alone is no evidence.
    if imagej.get("mode") in ("composite", "color") or {"slices", "frames"} & imagej.keys() or tiff.is_ome:
        sizes = dict(zip(tiff.series[0].axes, tiff.series[0].shape, strict=True))
        shape = {axis: size for axis, size in sizes.items() if axis not in "YX"}
        if "C" in shape and math.prod(shape.values()) == page_count:
            grouped = np.moveaxis(indices.reshape(*shape.values()), list(shape).index("C"), -1)
            return [list(group) for group in grouped.reshape(-1, shape["C"])]
    return [[index] for index in range(page_count)]


def _is_downscaled_copy(page: TiffPage, first_page: TiffPage) -> bool:
    """Return whether `page` has the aspect ratio of `first_page`, at half of its size or less.

    Some writers do not flag pyramid levels and thumbnails as reduced-resolution images.
    """
    width, height = page.imagewidth, page.imagelength
    full_width, full_height = first_page.imagewidth, first_page.imagelength
    has_same_aspect = abs(width * full_height - height * full_width) <= full_width + full_height
    return has_same_aspect and width < full_width and 2 * width <= full_width + 1


def decode_tiff_page(
    path: Path,
    directory: TiffDirectory,
    bands: Sequence[int] | None,
    window: Window | None,
    keep_stored_values: bool,
) -> tuple[SampleArray, object] | None:
    """Return the samples and the orientation tag of the page at `directory` in `path`, or of its `window`.

    Return None for a page that Pillow must convert, such as a palette or CMYK image. `bands` and
    `keep_stored_values` are as in `ImagePage.decode`.
    """
    if directory.exceeds_decoding_limit and not window:
        is_one_page = directory.ifd_index == 0 and not (directory.band_offsets or directory.has_row_pages)
        if not (bands and is_one_page) or _exceeds_decoding_limit(directory.size, len(bands)):
            raise OverflowError
        window = slice(0, directory.size[0]), slice(0, directory.size[1])  # GDAL keeps only `bands`.
    with _open_tiff(path) as tiff:
        page = _read_page(tiff, directory.offset)
        is_gray = page.photometric == _MIN_IS_BLACK or (
            page.photometric == _MIN_IS_WHITE and page.bitspersample > 8
        )
        if page.bitspersample < 8 or not (is_gray or page.photometric == _RGB):
            return None
        if page.imagedepth > 1:
            raise ValueError(f"it is a volume of {page.imagedepth} slices; save each slice as a page")
        if not directory.is_gray_or_rgb and bands is None and keep_stored_values:
            raise ValueError(f"it has {directory.band_count} bands, and a mask has 1 or 3")
        if not directory.is_gray_or_rgb and bands is None:
            raise build_unselected_bands_error(directory.data_band_count, path)
        bands = bands or range(1, min(directory.data_band_count, RGB_CHANNEL_COUNT) + 1)
        require_bands(bands, directory.band_count, path)
        if window:
            samples = read_window(path, window, bands)
        else:
            samples = select_bands(_read_all_bands(tiff, directory), bands, path)
        if samples.dtype.kind not in "uif":
            raise ValueError(f"its samples have the type {samples.dtype}, which is not a real number type")
        if page.photometric == _MIN_IS_WHITE and not keep_stored_values:
            samples = (1 << page.bitspersample) - 1 - samples if samples.dtype.kind == "u" else -samples
        if _GDAL_NO_DATA_TAG in page.tags and samples.dtype != np.uint8 and not keep_stored_values:
            samples = replace_declared_no_data(samples, page.nodata)
        return samples, page.tags.valueof(_ORIENTATION_TAG)


def _read_all_bands(tiff: TiffFile, directory: TiffDirectory) -> SampleArray:
    if directory.has_row_pages:
        return np.asarray(tiff.series[0].asarray())
    pages = (_read_page(tiff, offset) for offset in (directory.offset, *directory.band_offsets))
    # Planes × H × W × interleaved samples.
    planes = np.concatenate([page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in pages])
    return np.asarray(planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2))


def _read_page(tiff: TiffFile, offset: int) -> TiffPage:
    from tifffile import TiffPage

    tiff.filehandle.seek(offset)
    return TiffPage(tiff, 0)


@contextmanager
def _open_tiff(path: Path) -> Iterator[TiffFile]:
    from tifffile import TiffFile  # Slow to import.

    try:
        with TiffFile(path) as tiff:
            yield tiff
    except OSError, OverflowError, MemoryError, UserError:
        raise
    except Exception as error:  # Each codec has its own exception.
        raise ValueError(error) from error
