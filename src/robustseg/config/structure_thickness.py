"""Choosing `resize` and `head` from the thickness of the labelled structures."""

import logging
import math
from statistics import median

from robustseg.config.inputs import DatasetStats
from robustseg.errors import format_truncated_list

logger = logging.getLogger(__name__)

# In input pixels. Nearest-neighbour resampling breaks a line below 1 pixel, and `scale` goes down to 0.6.
_USABLE_THICKNESS, _MIN_THICKNESS = 2, 1
_SUFFICIENT_THICKNESS = 42  # Three patches.
_DETAIL_THICKNESS = 10  # Three cells of the `patches` head. Its boundary errors dominate a thinner structure.


def raise_resize(resize: int, dataset_stats: DatasetStats) -> int | None:
    """Return `resize`, or the larger pixel count at which each class of `dataset_stats` stays thick enough.

    The result is at most the median image's pixel count. It is None, the native size, if even that count
    erases a class from the larger images.
    """
    median_pixel_count = round(median(map(math.prod, dataset_stats.image_sizes)))
    if resize >= median_pixel_count:
        return resize
    for thickness in dataset_stats.measure_thicknesses().values():
        required_count = thickness.image_pixel_count * min(1, _USABLE_THICKNESS / thickness.pixels) ** 2
        resize = max(resize, min(round(required_count), median_pixel_count))
    return None if _find_erased_classes(resize, dataset_stats) else resize


def lower_resize(resize: int, min_resize: int, dataset_stats: DatasetStats) -> int:
    """Return `resize`, or the smaller pixel count at which each class of `dataset_stats` is still thick.

    A crop then shows more of each object, and inference is faster. It is not lowered below `min_resize`.
    """
    if resize <= min_resize:
        return resize
    thicknesses = dataset_stats.measure_thicknesses()
    if len(thicknesses) < len(dataset_stats.classes):  # A class without a thickness may consist of specks.
        return resize
    required_counts = (
        round(thickness.image_pixel_count * (_SUFFICIENT_THICKNESS / thickness.pixels) ** 2)
        for thickness in thicknesses.values()
    )
    return min(resize, max(min_resize, *required_counts))


def log_lowered_resize(resize: int, default_resize: int, dataset_stats: DatasetStats) -> None:
    """Log that the thick structures of `dataset_stats` have lowered `resize` from `default_resize`."""
    thicknesses = dataset_stats.measure_thicknesses()
    name = min(thicknesses, key=lambda name: thicknesses[name].compute_resized(resize))
    logger.info(
        f"resize={resize} instead of {default_resize}, since even the thinnest class, '{name}', is then "
        f"{thicknesses[name].compute_resized(resize):.0f} px thick. A crop shows more of each object."
    )


def log_raised_resize(resize: int | None, default_resize: int, dataset_stats: DatasetStats) -> None:
    """Log which class of `dataset_stats` has raised the automatic `resize` from `default_resize`."""
    thicknesses = dataset_stats.measure_thicknesses()
    name = min(thicknesses, key=lambda name: thicknesses[name].compute_resized(default_resize))
    thickness = thicknesses[name]
    logger.info(
        f"resize={resize or 'none'}, since '{name}' has structures {thickness.pixels} px thick, which "
        f"resize={default_resize} would reduce to {thickness.compute_resized(default_resize):.2f} px. "
        "Inference is slower at this size."
    )


def has_thin_foreground(resize: int | None, dataset_stats: DatasetStats) -> bool:
    """Return whether all classes of `dataset_stats` but one, the background, are thin at `resize` pixels."""
    thin_count = len(_measure_thin_classes(resize, dataset_stats))
    return thin_count >= max(1, len(dataset_stats.measure_thicknesses()) - 1)


def log_detail_head(head: str, resize: int | None, dataset_stats: DatasetStats) -> None:
    """Log which classes of `dataset_stats` are so thin at `resize` pixels that they have selected `head`."""
    descriptions = [
        f"'{name}' {pixels:.1f} px" for name, pixels in _measure_thin_classes(resize, dataset_stats).items()
    ]
    logger.info(
        f"head={head}, since the foreground has structures under {_DETAIL_THICKNESS} px thick at the input "
        f"size: {format_truncated_list(descriptions)}."
    )


def warn_about_erased_classes(resize: int | None, dataset_stats: DatasetStats) -> None:
    """Log a warning if `resize` reduces the structures of a class of `dataset_stats` to under a pixel."""
    if resize and (names := _find_erased_classes(resize, dataset_stats)):
        descriptions = [
            f"'{name}' (from {thickness.pixels} to {thickness.compute_resized(resize):.2f} px)"
            for name, thickness in dataset_stats.measure_thicknesses().items()
            if name in names
        ]
        logger.warning(
            f"Warning: resize={resize} erases thin structures from the training masks: "
            f"{format_truncated_list(descriptions)}. Raise `resize`, or set resize=none."
        )


def _measure_thin_classes(resize: int | None, dataset_stats: DatasetStats) -> dict[str, float]:
    """Return the thickness at `resize` pixels of each class that is under `_DETAIL_THICKNESS`."""
    pixels_by_name = {
        name: thickness.compute_resized(resize or thickness.image_pixel_count)
        for name, thickness in dataset_stats.measure_thicknesses().items()
    }
    return {name: pixels for name, pixels in pixels_by_name.items() if pixels < _DETAIL_THICKNESS}


def _find_erased_classes(resize: int, dataset_stats: DatasetStats) -> list[str]:
    if resize >= max(map(math.prod, dataset_stats.image_sizes)):
        return []
    thicknesses = dataset_stats.measure_thicknesses()
    return [name for name in thicknesses if thicknesses[name].compute_resized(resize) < _MIN_THICKNESS]
