"""Reading windows of large rasters with rasterio, which is the optional extra [geo]."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robustseg.errors import UserError
from robustseg.formats.intensity import SampleArray

type Window = tuple[slice, slice]  # Rows, columns.

MAX_UNSPLIT_PIXELS = 40_000_000  # A larger TIFF is a raster, which data sets split into windows.
MAX_RASTER_PIXELS = 100_000_000_000

_WINDOW_SIDE = 512
_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's default is 5% of the machine's memory.
# By default GDAL selects any of its drivers by file content, and some of them open other files or URLs.
_DRIVERS = {
    ".tif": "GTiff",
    ".tiff": "GTiff",
    ".jp2": "JP2OpenJPEG",
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
}


def count_windows(size: tuple[int, int]) -> tuple[int, int]:
    """Return the number of rows and of columns of windows in a raster of `size`."""
    return max(1, round(size[0] / _WINDOW_SIDE)), max(1, round(size[1] / _WINDOW_SIDE))


def get_window(size: tuple[int, int], index: int) -> Window:
    """Return the window `index`, in row-major order, of a raster of `size`. All have nearly the same size."""
    (height, width), (row_count, column_count) = size, count_windows(size)
    row, column = divmod(index, column_count)
    return (
        slice(row * height // row_count, (row + 1) * height // row_count),
        slice(column * width // column_count, (column + 1) * width // column_count),
    )


def import_rasterio(reason: str) -> Any:
    """Return the module `rasterio`, or raise a UserError that starts with `reason`."""
    try:
        import rasterio
    except ModuleNotFoundError:
        raise UserError(f"{reason}, which requires the extra [geo]. Run: pip install rasterio") from None
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    return rasterio


def has_raster_grid(path: Path, size: tuple[int, int]) -> bool:
    """Return whether GDAL reads the file `path` as an image of `size`, so that its georeferencing applies."""
    if path.suffix.lower() in _DRIVERS:
        with suppress(OSError), open_raster(path) as dataset:
            return bool(dataset.shape == size)
    return False


@contextmanager
def open_raster(path: Path) -> Iterator[Any]:
    """Yield the rasterio dataset of `path`, for the calling thread. It raises OSError if it cannot read."""
    rasterio, status = import_rasterio(f"{path} is read by windows"), path.stat()
    file_version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES):
        try:
            yield _open_dataset(rasterio, path.absolute(), file_version, threading.get_ident())
        except rasterio.errors.RasterioIOError as error:
            raise OSError(str(error.__cause__ or error)) from error  # rasterio's own message has no cause.


@lru_cache(maxsize=32)  # An open dataset keeps its decoded blocks, which neighbouring windows share.
def _open_dataset(rasterio: Any, path: Path, file_version: object, thread_id: int) -> Any:
    """`file_version` and `thread_id` are only parts of the cache key. A dataset is not thread-safe."""
    return rasterio.open(path, driver=_DRIVERS[path.suffix.lower()])


if hasattr(os, "register_at_fork"):  # A data loading worker would share the datasets' file offsets.
    os.register_at_fork(before=_open_dataset.cache_clear)


def convert_window(window: Window) -> tuple[tuple[int, int], ...]:
    """Return `window` in the form that rasterio accepts."""
    return tuple((axis.start, axis.stop) for axis in window)


def read_window(path: Path, window: Window, bands: Sequence[int] | None = None) -> SampleArray:
    """Return the H × W × bands samples in `window` of the raster at `path`. None selects all `bands`."""
    with open_raster(path) as dataset:
        planes = dataset.read(bands and list(bands), window=convert_window(window))
    return np.moveaxis(np.asarray(planes), 0, 2)


def read_window_image(path: Path, window: Window) -> Image.Image:
    """Return `window` of the raster at `path` as a PIL image, with the palette if it has one."""
    samples = read_window(path, window)
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples[..., :4])
    with open_raster(path) as dataset:
        if dataset.colorinterp[0].name != "palette" or samples.dtype != np.uint8:
            return image
        image.putpalette([level for rgba in dataset.colormap(1).values() for level in rgba[:3]][: 3 * 256])
        is_bilevel = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1"
    return image.convert("1", dither=Image.Dither.NONE) if is_bilevel else image
