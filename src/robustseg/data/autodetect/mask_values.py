"""Counting the label values in mask files that have no dataset config yet."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from robustseg.data.autodetect.lossy_values import find_lossy_values
from robustseg.data.label_mapping import LabelValue
from robustseg.data.schema import DATASET_CONFIG_FILENAME, ConfigContent
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage
from robustseg.formats.mask_decoding import ColorMaskError, is_jpeg
from robustseg.formats.mask_ids import group_runs
from robustseg.formats.mask_palettes import find_palette_conflict
from robustseg.formats.masks import MAX_CLASSES, MaskReader
from robustseg.system.console import track_progress
from robustseg.system.threads import count_usable_cores, map_prefetched

# This many masks are tested for interpolated values, and as many again of those with the most values.
_INTERPOLATION_SAMPLE_COUNT = 5
_MAX_EXCESS_THIN_VALUES = 8  # In one mask, the maximum of thin_count − solid_count.
_MIN_TRANSITION_VALUES = 3
_MIN_TRANSITION_RANGE = 64


class MaskValueSummary(NamedTuple):
    """The label values of a data set's masks."""

    pixel_counts: Counter[LabelValue]
    decoding_config: ConfigContent  # `mask_threshold` or `lossy_masks`; empty if the values are exact.
    lossy_cause: str = ""  # A sentence that says why `decoding_config` is needed.


class _JpegMaskError(Exception):
    """Ends the count of exact values. The message names the file."""


def summarize_mask_values(masks: Sequence[ImagePage], use_colors: bool) -> MaskValueSummary:
    """Return the pixel count of each id in `masks`. All are read, since a class may occur in only one.

    Colours are counted instead if `use_colors` is set, or if the masks have no consistent ids.
    """
    reader = MaskReader({}, Path(DATASET_CONFIG_FILENAME), siblings=[mask.file for mask in masks])
    try:
        result = _count_exact_values(reader, masks, use_colors)
    except _JpegMaskError as error:
        result = str(error)
    if isinstance(result, str):
        return MaskValueSummary(*find_lossy_values(reader, masks, use_colors, result), result)
    if not 2 <= len(result) <= MAX_CLASSES:
        hint = (
            "Were they resized with smoothing, or once saved as JPEG?"
            if len(result) > 2
            else "Are they blank?"
        )
        raise UserError(f"The masks, such as {masks[0]}, contain {len(result):,} distinct values. {hint}")
    return MaskValueSummary(result, {})


def _count_exact_values(
    reader: MaskReader, masks: Sequence[ImagePage], use_colors: bool
) -> Counter[LabelValue] | str:
    """Return the pixel count of each value in `masks`, or a sentence that names an interpolated mask."""
    errors: list[UserError] = []
    pending = map_prefetched(partial(_count_values, reader, use_colors, errors), masks, count_usable_cores())
    try:
        results = list(zip(track_progress(pending, "Reading masks", len(masks)), masks, strict=True))
    except ColorMaskError:
        return _count_exact_values(reader, masks, use_colors=True)
    if find_palette_conflict((mask, palette) for (_, palette), mask in results):
        return _count_exact_values(reader, masks, use_colors=True)
    pixel_counts: Counter[LabelValue] = Counter()
    for (counts, _), _ in results:
        pixel_counts.update(counts)
    value_counts = Counter({mask: len(counts) for (counts, _), mask in results if len(counts) > 2})
    for mask in dict.fromkeys(
        [
            *(mask for mask, _ in value_counts.most_common(_INTERPOLATION_SAMPLE_COUNT)),
            *subsample_evenly(list(value_counts), _INTERPOLATION_SAMPLE_COUNT),
        ]
    ):
        if _is_interpolated(reader, mask, use_colors):
            return f"{mask} has {value_counts[mask]:,} values, as a mask with smoothed edges does."
    if errors and len(pixel_counts) < 2:
        raise errors[0]
    return pixel_counts


def _count_values(
    reader: MaskReader, use_colors: bool, errors: list[UserError], mask: ImagePage
) -> tuple[dict[LabelValue, int], dict[int, int]]:
    """Return the pixel counts and the palette of `mask`. Both are empty if its error is added to `errors`."""
    palette: dict[int, int] = {}
    try:
        if is_jpeg(mask.file):
            raise _JpegMaskError(f"{mask} is a JPEG.")
        values = reader.read_values(mask.file, use_colors, palette, mask.index)
    except ColorMaskError:
        raise
    except UserError as error:  # `check` reports it.
        errors.append(error)
        return {}, {}
    counts = group_runs(values).count_pixels()
    return {f"#{value:06x}" if use_colors else value: count for value, count in counts.items()}, palette


def _is_interpolated(reader: MaskReader, mask: ImagePage, use_colors: bool) -> bool:
    """Return whether many values of `mask` fill no 3 × 3 window, or several occur only in transitions."""
    values = reader.read_values(mask.file, use_colors, None, mask.index).astype(np.float32)
    kernel = np.ones((3, 3), np.uint8)
    minima, maxima = cv2.erode(values, kernel), cv2.dilate(values, kernel)
    solid_values = np.unique(values[minima == maxima])
    is_thin = ~np.isin(values, solid_values)
    thin_values = np.unique(values[is_thin])
    if len(thin_values) > len(solid_values) + _MAX_EXCESS_THIN_VALUES:
        return True
    # Unlike a thin class, a blend has both a lower and a higher neighbour.
    return bool(
        len(thin_values) >= _MIN_TRANSITION_VALUES
        and np.ptp(thin_values) >= _MIN_TRANSITION_RANGE
        and ((minima < values) & (values < maxima))[is_thin].mean() > 0.75
    )
