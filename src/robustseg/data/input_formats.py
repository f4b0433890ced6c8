"""The bands and the intensity ranges of a data set, from its config and its scanned samples."""

from collections.abc import Sequence
from statistics import median

from robustseg.data.dataset import Dataset
from robustseg.data.scan import ScannedSample
from robustseg.formats.bands import MAX_BANDS, RGB_CHANNEL_COUNT, InputFormat
from robustseg.formats.intensity import IntensityRange, fit_intensity_range

_MIN_MEDIAN_LEVELS = 16


def resolve_bands(
    dataset: Dataset, scanned_samples: Sequence[ScannedSample], prefers_rgb: bool = False
) -> Sequence[int] | None:
    """Return the bands that `dataset` selects, or else all those of `scanned_samples`. None is grey or RGB.

    RGB images with further bands are read as RGB if only some have those bands, or with `prefers_rgb`.
    """
    if dataset.bands or not scanned_samples:
        return dataset.bands
    bands = scanned_samples[0].stats.bands
    is_uniform = all(scanned.stats.bands == bands for scanned in scanned_samples)
    is_rgb = all(scanned.stats.is_gray_or_rgb for scanned in scanned_samples)
    if not (bands and is_uniform) or (is_rgb and prefers_rgb):
        return None
    if 2 * sum(scanned.stats.has_transparency for scanned in scanned_samples) > len(scanned_samples):
        bands = bands[:-1]
    return None if len(bands) in (1, RGB_CHANNEL_COUNT) else bands[:MAX_BANDS]


def resolve_input_format(
    dataset: Dataset, scanned_samples: Sequence[ScannedSample], bands: Sequence[int] | None
) -> InputFormat:
    """Return `bands` with the `intensity_range` of `dataset`, or with ranges fitted to `scanned_samples`.

    It has no range if all images have 8 bits, or if most do and no range is set.
    """
    stats = [scanned.stats for scanned in scanned_samples]
    intensities = [item.intensity for item in stats if item.intensity]
    configured = dataset.config.intensity_range
    if not intensities or (2 * len(intensities) < len(stats) and not configured):
        return InputFormat(bands)
    is_calibrated = all(item.is_geospatial for item in stats)
    fitted = fit_intensity_range(intensities).model_copy(update={"is_calibrated": is_calibrated})
    if configured:
        return InputFormat(bands, [configured.model_copy(update={"sample_type": fitted.sample_type})])
    if not bands:
        return InputFormat(None, [fitted])
    high_depth_stats = [item for item in stats if item.intensity]
    ranges = [
        fit_intensity_range([item.band_intensities[index] for item in high_depth_stats]).model_copy(
            update={"band_index": index, "is_calibrated": is_calibrated}
        )
        for index in range(len(bands))
    ]
    return InputFormat(bands, ranges)


def describe_low_contrast(
    dataset: Dataset, scanned_samples: Sequence[ScannedSample], input_format: InputFormat
) -> str | None:
    """Return a warning if the median of `scanned_samples` spans few of the 256 levels of every range.

    `input_format` is the result of `resolve_input_format` for `dataset` and those samples.
    """

    def count_levels(intensity_range: IntensityRange) -> float:
        index = intensity_range.band_index
        intensities = (
            scanned.stats.intensity if index is None else scanned.stats.band_intensities[index]
            for scanned in scanned_samples
            if scanned.stats.intensity
        )
        median_span = median(stats.high - stats.low for stats in intensities)
        return 256 * median_span / (intensity_range.high - intensity_range.low)

    best_range = max(input_format.intensity_ranges, key=count_levels, default=None)
    if best_range is None or (level_count := count_levels(best_range)) >= _MIN_MEDIAN_LEVELS:
        return None
    return (
        f"The median image of {dataset.name} spans {level_count:.0f} of the 256 levels of its range, "
        f"{best_range}. Remove any offset that varies between images, or set a narrower `intensity_range`."
    )
