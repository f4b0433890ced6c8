"""One set of intensity ranges for all windows of a raster, so that a dark window stays dark."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from robustseg.formats.bands import InputFormat
from robustseg.formats.images import ImagePage
from robustseg.formats.intensity import SampleArray
from robustseg.formats.no_data_area import read_no_data_area
from robustseg.formats.rasters import count_windows
from robustseg.formats.tiff import TiffDirectory

# Windows are sampled by rows, since those of one row share the strips of a striped file.
_SAMPLED_ROW_COUNT, _WINDOWS_PER_ROW, _PIXELS_PER_WINDOW = 8, 6, 4096


def pin_raster_ranges(page: ImagePage, input_format: InputFormat) -> InputFormat:
    """Return `input_format` with the fixed ranges of the raster that `page` is a part of, if there is one."""
    directory = page.find_tiff_directory()
    if directory is None or not directory.is_raster or directory.is_8_bit:
        return input_format
    hashable_format = InputFormat(
        input_format.bands and tuple(input_format.bands), tuple(input_format.intensity_ranges)
    )
    return _pin_ranges(page.file, page.file.stat().st_mtime_ns, directory, hashable_format)


@lru_cache(maxsize=1024)
def _pin_ranges(
    path: Path, file_version: int, directory: TiffDirectory, input_format: InputFormat
) -> InputFormat:
    """`file_version` is only a part of the cache key."""
    (row_count, column_count), rng = count_windows(directory.size), np.random.default_rng(0)

    def sample_row(row: int) -> list[SampleArray]:
        indices = (row * column_count + rng.permutation(column_count)).tolist()
        return list(islice(_iter_valid_samples(path, indices, input_format.bands), _WINDOWS_PER_ROW))

    rows = islice(filter(None, map(sample_row, rng.permutation(row_count).tolist())), _SAMPLED_ROW_COUNT)
    if not (samples := [window_samples for row in rows for window_samples in row]):
        return input_format
    return input_format.pin_ranges(np.concatenate(samples)[:, None])


def _iter_valid_samples(
    path: Path, indices: Sequence[int], bands: Sequence[int] | None
) -> Iterator[SampleArray]:
    """Yield some pixels × `bands` samples of each window in `indices` that has data and is not constant."""
    for index in indices:
        samples = (page := ImagePage(path, index)).decode(bands)
        valid_samples = samples[~read_no_data_area(page, samples.shape[:2], bands)]
        if len(valid_samples) and (valid_samples != valid_samples[0]).any():
            yield valid_samples[:: len(valid_samples) // _PIXELS_PER_WINDOW | 1]
