"""Mapping samples of any depth and type to the 8 bits that the networks read.

    level = clip(floor(256 * (sample - low) / span), 0, 255)

`span` is `high - low`, plus 1 for integer samples. 8-bit images are never remapped.
"""

from collections.abc import Sequence
from functools import lru_cache
from statistics import mode
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from robustseg.formats.no_data import is_image_no_data, remove_fill_values

SampleArray = NDArray[Any]  # Decoded image samples of any integer or float type.

_MAX_MEASURED_PIXELS = 250_000
_OUTLIER_FRACTION = 1e-4  # Of an image's samples at each end, such as hot and dead pixels.
_OUTLIER_IMAGE_FRACTION = 0.02
_MIN_DEPTH_COVERAGE = 1 / 3  # Samples that span a smaller fraction of their bit depth's range are stretched.
_MIN_LEVELS_FOR_DEPTH = 16
_RANGE_MARGIN, _MAX_OUTSIDE_FRACTION = 0.05, 0.25


class IntensityRange(BaseModel, frozen=True, allow_inf_nan=False):
    """The sample values that map to black and white. A range that `is_fixed` was set by the user."""

    low: float
    high: float
    # The NumPy dtype of the images on which the range was measured.
    sample_type: Annotated[str, Field(pattern="^(u?int(8|16|32|64)|float(16|32|64))$")] = "float32"
    is_fixed: bool = False
    # It was measured on geospatial images, so a dark image is not taken for one of a lower bit depth.
    is_calibrated: Annotated[bool, Field(exclude_if=lambda value: not value)] = False
    # The position in `bands` of the band that it applies to. None applies to all.
    band_index: Annotated[int | None, Field(ge=0, exclude_if=lambda value: value is None)] = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low={self.low:g} must be less than high={self.high:g}.")
        return self

    def get_span(self, sample_type: np.dtype[Any]) -> float:
        """Return `high - low`, plus 1 if `sample_type` is an integer type."""
        return self.high - self.low + (sample_type.kind != "f")

    def __str__(self) -> str:
        return f"{self.low:.7g} to {self.high:.7g}"


def parse_intensity_range(value: object) -> object:
    """Return the fields of a fixed range if `value` is `[low, high]` or `low,high`; otherwise `value`."""
    if isinstance(bounds := value.strip("[] ").split(",") if isinstance(value, str) else value, list | tuple):
        if len(bounds) != 2:
            raise ValueError(f"{value!r} is not two sample values. Write [low, high], as in [0, 4095].")
        return {"low": bounds[0], "high": bounds[1], "is_fixed": True}
    return value


FixedIntensityRange = Annotated[IntensityRange, BeforeValidator(parse_intensity_range)]


class IntensityStats(NamedTuple):
    """Statistics of one image's samples, excluding outliers and no-data values."""

    sample_type: str
    low: float
    high: float
    full_scale: float | None  # The maximum of its apparent bit depth. None for negative or larger samples.
    is_scaled_8_bit: bool  # It was scaled from 8 bits to `full_scale`, so its depth is certain.


def fit_intensity_range(stats: Sequence[IntensityStats]) -> IntensityRange:
    """Return the range of the images with `stats`: their full bit depth, or the part that they span."""
    sample_type = mode(item.sample_type for item in stats)
    stats = [item for item in stats if item.sample_type == sample_type]
    stats = [item for item in stats if item.low < item.high] or stats  # A blank frame has no range.
    outlier_count = int(_OUTLIER_IMAGE_FRACTION * len(stats))
    low = sorted(item.low for item in stats)[outlier_count]
    high = sorted(item.high for item in stats)[-1 - outlier_count]
    full_scales = [item.full_scale or 0 for item in stats if low <= item.low and item.high <= high]
    if full_scales and min(full_scales) > 0:
        covers_depth = high - low >= _MIN_DEPTH_COVERAGE * max(full_scales)
        if covers_depth or low == high or all(item.is_scaled_8_bit for item in stats):
            low, high = 0, max(full_scales)
    return IntensityRange(low=low, high=high if high > low else low + 1, sample_type=sample_type)


def measure_intensity(samples_hwc: SampleArray) -> IntensityStats | None:
    """Return the statistics of `samples_hwc`, or None if it is uint8."""
    return None if samples_hwc.dtype == np.uint8 else _compute_stats(_sort_valid_samples(samples_hwc))


def select_intensity_range(samples_hwc: SampleArray, ranges: Sequence[IntensityRange]) -> IntensityRange:
    """Return the narrowest of `ranges` that matches `samples_hwc`, or else the range measured on it."""
    matching_range, image_range = _match_intensity_range(samples_hwc, ranges)
    return matching_range or image_range


def select_band_ranges(samples_hwc: SampleArray, ranges: Sequence[IntensityRange]) -> list[IntensityRange]:
    """Return a range for each band of `samples_hwc`: from `ranges` if half of the bands match theirs.

    One band that is outside its range is a signal, and most bands that are outside theirs are another sensor.
    """
    band_count = samples_hwc.shape[2]
    candidates = [
        [item for item in ranges if item.band_index in (None, index)] for index in range(band_count)
    ]
    matches = list(map(_match_intensity_range, np.dsplit(samples_hwc, band_count), candidates, strict=True))
    if 2 * sum(matching_range is not None for matching_range, _ in matches) < band_count:
        return [image_range for _, image_range in matches]
    return [
        matching_range or max(band_candidates, key=_get_width, default=image_range)
        for (matching_range, image_range), band_candidates in zip(matches, candidates, strict=True)
    ]


def convert_to_8_bits(samples: SampleArray, intensity_range: IntensityRange) -> NDArray[np.uint8]:
    """Return `apply_intensity_range(samples, intensity_range)`, by a faster lookup for 16-bit integers."""
    if samples.dtype.kind == "f" or samples.itemsize != 2:
        return apply_intensity_range(samples, intensity_range)
    return _build_lookup_table(samples.dtype, intensity_range).take(samples.view(np.uint16))


@lru_cache(maxsize=64)
def _build_lookup_table(sample_type: np.dtype[Any], intensity_range: IntensityRange) -> NDArray[np.uint8]:
    return apply_intensity_range(np.arange(1 << 16, dtype=np.uint16).view(sample_type), intensity_range)


def apply_intensity_range(samples: SampleArray, intensity_range: IntensityRange) -> NDArray[np.uint8]:
    """Return `samples` mapped to uint8 through `intensity_range`, by this module's formula. NaN becomes 0."""
    levels: SampleArray = samples.astype(
        np.float32 if samples.dtype in (np.float16, np.float32) else np.float64
    )
    with np.errstate(over="ignore"):  # No-data values can be the type's extremes.
        levels -= intensity_range.low
        levels /= intensity_range.get_span(samples.dtype) / 256
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    return levels.astype(np.uint8)


def _sort_valid_samples(samples_hwc: SampleArray) -> SampleArray:
    """Return an evenly spaced subset of `samples_hwc` in ascending order, without no-data and fill values."""
    stride = max(1, round((samples_hwc[..., 0].size / _MAX_MEASURED_PIXELS) ** 0.5))
    values = samples_hwc[::stride, ::stride].ravel()
    if (is_no_data := is_image_no_data(values)).all():
        return np.nan_to_num(values[:1])
    return remove_fill_values(np.sort(values[~is_no_data]))


def _compute_stats(values: SampleArray) -> IntensityStats:
    """Return the statistics of `values`, a result of `_sort_valid_samples`."""
    outlier_count = min(max(2, int(_OUTLIER_FRACTION * len(values))), len(values) // 100)
    inliers = values[outlier_count : len(values) - outlier_count]
    low, high = float(inliers[0]), float(inliers[-1])
    known_scale = _detect_8_bit_scale(inliers[np.append(True, inliers[1:] != inliers[:-1])])
    full_scale: float | None = None
    if low >= 0 and high < 1 << 16:
        is_unit_interval = values.dtype.kind == "f" and high <= 1
        depth = max(8, int(high).bit_length())
        full_scale = 1 if is_unit_interval else (1 << depth + depth % 2) - 1  # Sensors have even bit depths.
    return IntensityStats(values.dtype.name, low, high, known_scale or full_scale, bool(known_scale))


def _detect_8_bit_scale(levels: SampleArray) -> float | None:
    """Return the full scale to which 8-bit values were scaled, from the spacing of the distinct `levels`."""
    if len(levels) > 256 or levels[0] < 0:
        return None
    levels, has_enough_levels = levels.astype(np.float64), len(levels) >= _MIN_LEVELS_FOR_DEPTH
    if levels[-1] <= 1:
        return (
            1
            if has_enough_levels and np.allclose(255 * levels, np.rint(255 * levels), rtol=0, atol=1e-3)
            else None
        )
    min_depth = max(9, int(levels[-1]).bit_length())
    for depth in range(16, min_depth - 1, -1):
        # A few round numbers match the spacing of a larger depth by chance, so they need more evidence.
        if not has_enough_levels and (depth > min_depth or len(levels) * (depth - 8) < _MIN_LEVELS_FOR_DEPTH):
            continue
        step, full_scale = 1 << (depth - 8), (1 << depth) - 1
        scaled = levels // step * full_scale / 255
        candidates = (levels // step * step, np.rint(scaled), np.floor(scaled))
        if any((levels == candidate).all() for candidate in candidates):
            return full_scale
    return None


def _match_intensity_range(
    samples_hwc: SampleArray, ranges: Sequence[IntensityRange]
) -> tuple[IntensityRange | None, IntensityRange]:
    """Return the narrowest of `ranges` that matches `samples_hwc`, if any, and the image's own range."""
    if len(ranges) == 1 and ranges[0].is_fixed:
        return ranges[0], ranges[0]
    values = _sort_valid_samples(samples_hwc)
    stats = _compute_stats(values)
    image_range = fit_intensity_range([stats])
    if stats.full_scale == 255 and not (values % 1).any():  # 8-bit values in a wider type.
        image_range = IntensityRange(low=0, high=255)
    matching = [item for item in ranges if item.is_fixed or _is_in_range(values, stats, image_range, item)]
    return min(matching, key=_get_width, default=None), image_range


def _get_width(intensity_range: IntensityRange) -> float:
    return intensity_range.high - intensity_range.low


def _is_in_range(
    values: SampleArray, stats: IntensityStats, image_range: IntensityRange, candidate: IntensityRange
) -> bool:
    """Return whether the sorted samples `values` are plausibly from the sensor that `candidate` describes."""
    span = candidate.high - candidate.low
    is_nearly_black = 16 * (image_range.high + 1) <= span + 1
    covers_own_depth = image_range.high == stats.full_scale and image_range.high > 255
    has_lower_depth = is_nearly_black and (covers_own_depth or stats.full_scale == 1)
    is_same_sensor = candidate.is_calibrated and stats.sample_type == candidate.sample_type
    if (stats.is_scaled_8_bit or has_lower_depth) and not is_same_sensor:
        return False
    bounds = np.array([candidate.low - _RANGE_MARGIN * span, candidate.high + _RANGE_MARGIN * span])
    start, stop = values.searchsorted(bounds)
    return bool(stop - start >= (1 - _MAX_OUTSIDE_FRACTION) * len(values))
