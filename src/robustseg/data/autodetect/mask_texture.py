"""Measuring how much an image file looks like a mask."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.ImageFile import ImageFile

from robustseg.data.autodetect.color_clusters import cluster_colors
from robustseg.data.subsampling import subsample_evenly
from robustseg.formats.images import ImagePage, decode_preview, list_pages
from robustseg.formats.mask_decoding import is_jpeg, pack_colors
from robustseg.formats.mask_ids import group_runs

_MAX_EXACT_COLORS = 2000
_MIN_DECODED_SIDE = 512
_MIN_SAMPLED_SIDE = 96
_MAX_PEAKS = 32
_MIN_PEAK_SHARPNESS = 0.2  # The fraction of a cluster's pixels that have exactly its most frequent colour.
_MIN_PEAK_COVERAGE = 0.8  # The fraction of all pixels that are in the clusters of sharp peaks.
_MAX_SAMPLED_WINDOWS = 101


class Texture(NamedTuple):
    """The measurements of one file."""

    flatness: float  # The fraction of samples that repeat a neighbour or a peak; 0 if it cannot be a mask.
    value_count: int


def measure_texture(path: Path) -> Texture:
    """Return the texture of the first page at `path`, or of a window with data of a raster."""
    page = ImagePage(path)
    if (directory := page.find_tiff_directory()) and directory.is_raster:  # Much of it may have no data.
        windows = subsample_evenly(list_pages(path), _MAX_SAMPLED_WINDOWS)
        page = next((window for window in windows if np.ptp(decode_preview(window, 1)[1])), windows[0])
    pixels = decode_preview(page, 1)[1] if directory else None
    if pixels is None or (pixels.dtype == np.uint8 and directory and directory.data_band_count in (1, 3)):
        with page.open() as image:
            if is_jpeg(path) or not (image.mode.startswith(("I", "F")) or image.getcolors(_MAX_EXACT_COLORS)):
                return Texture(_measure_peak_fraction(image), _MAX_EXACT_COLORS)
            pixels = np.asarray(image)
    values = np.nan_to_num(pixels, nan=-1)
    is_repeat = values == np.roll(values, 1, 1)
    return Texture(float(is_repeat.mean()), max(1, len(np.unique(values[~is_repeat]))))


def _measure_peak_fraction(image: ImageFile) -> float:
    """Return the fraction of `image` that has exactly the colour of a sharp peak in its histogram.

    A lossy mask consists of a few such peaks with noise around them. It is 0 for any other `image`.
    """
    image.draft("RGB", (_MIN_DECODED_SIDE, _MIN_DECODED_SIDE))
    step = max(1, min(image.size) // _MIN_SAMPLED_SIDE)
    colors = pack_colors(np.ascontiguousarray(np.asarray(image.convert("RGB"))[::step, ::step]))
    peaks = [
        cluster
        for cluster in cluster_colors(group_runs(colors).count_pixels(), _MAX_PEAKS)
        if cluster.pixel_counts[0] >= _MIN_PEAK_SHARPNESS * cluster.total_count
    ]
    if sum(peak.total_count for peak in peaks) < _MIN_PEAK_COVERAGE * colors.size:
        return 0
    return sum(peak.pixel_counts[0] for peak in peaks) / colors.size
