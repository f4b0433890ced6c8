"""Detecting pairs of classes that a horizontal flip or a hue shift would make indistinguishable."""

import colorsys
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.sizes import get_size, limit_size, resize_image, resize_mask

_MAX_PIXELS = 256 * 256
_MIN_OBSERVATIONS = 4
_MIN_SIGN_AGREEMENT, _MIN_Z_SCORE = 0.8, 3.5
_MIN_ASYMMETRY = 0.03  # A smaller offset or normalised moment has no sign.
_MAX_AREA_RATIO, _MAX_ROW_OFFSET, _MAX_SLANT_MISMATCH = 3, 0.2, 0.35
_MIN_SATURATION, _MAX_SATURATION_VALUE_DIFFERENCE = 0.25, 0.15
_MIN_HUE_DISTANCE = 0.015  # As a fraction of the colour circle.


class RegionStats(NamedTuple):
    """The shape and mean HSV colour of one class in one image.

    `row` and `column` are the centroid's offset from the image centre, as fractions of the height and width.
    """

    log_area: float
    row: float
    column: float
    # Normalised central moments of the largest connected component. A horizontal flip negates each.
    slant: float  # mu11
    horizontal_skew: float  # mu30
    taper: float  # mu12
    hue: float
    saturation: float
    value: float


Observations = Mapping[int, Mapping[int, RegionStats]]  # By class index, then by image index.


def measure_regions(rgb: Pixels, mask: Pixels) -> dict[int, RegionStats]:
    """Return the statistics of each class in `mask` and its image `rgb`, by class index."""
    height, width = size = limit_size(get_size(mask), _MAX_PIXELS)
    rgb, mask, regions = resize_image(get_rgb_channels(rgb), size), resize_mask(mask, size), {}
    for index in np.flatnonzero(np.bincount(mask.ravel())[:IGNORE_INDEX]).tolist():
        region = (mask == index).view(np.uint8)
        moments = cv2.moments(region, binaryImage=True)
        area = moments["m00"]
        regions[index] = RegionStats(
            math.log(area / mask.size),
            (moments["m01"] / area + 0.5) / height - 0.5,
            (moments["m10"] / area + 0.5) / width - 0.5,
            *_compute_odd_moments(region),
            *colorsys.rgb_to_hsv(*(channel / 255 for channel in cv2.mean(rgb, region)[:3])),
        )
    return regions


def group_by_class(images: Sequence[Mapping[int, RegionStats]]) -> Observations:
    """Return the `measure_regions` results of `images` by class, omitting classes with too few images."""
    grouped: dict[int, dict[int, RegionStats]] = defaultdict(dict)
    for image_index, regions in enumerate(images):
        for class_index, stats in regions.items():
            grouped[class_index][image_index] = stats
    return {index: grouped[index] for index in sorted(grouped) if len(grouped[index]) >= _MIN_OBSERVATIONS}


def find_mirrored_classes(observations: Observations, image_count: int) -> Iterator[tuple[int, int]]:
    """Yield pairs of classes that have the same size and height, and opposite sides or chirality.

    `image_count` is the number of images from which `observations` come.
    """
    medians = _compute_medians(observations)
    # More classes give more pairs that can agree by chance.
    min_unanimous_count = max(0.4 * image_count, 1 + 3 * math.log2(max(len(observations) - 1, 1)))
    row_stds = {index: np.std([stats.row for stats in observations[index].values()]) for index in medians}
    signs = {
        index: np.array(
            [
                _find_common_sign(
                    np.array([getattr(stats, name) for stats in regions.values()]), min_unanimous_count
                )
                for name in ("column", "slant", "horizontal_skew", "taper")
            ]
        )
        for index, regions in observations.items()
    }
    for first, second in combinations(observations, 2):
        first_median, second_median = medians[first], medians[second]
        if abs(first_median.log_area - second_median.log_area) > math.log(_MAX_AREA_RATIO):
            continue
        if abs(first_median.row - second_median.row) > _MAX_ROW_OFFSET + max(
            row_stds[first], row_stds[second]
        ):
            continue
        if abs(first_median.slant + second_median.slant) > _MAX_SLANT_MISMATCH:
            continue
        common_images = observations[first].keys() & observations[second].keys()
        # In units of the regions' size, so that two small neighbours count too.
        offsets = np.array(
            [
                observations[first][index].column - observations[second][index].column
                for index in common_images
            ]
        )
        is_ordered = _find_common_sign(offsets / math.exp(first_median.log_area / 2), min_unanimous_count)
        if is_ordered or (signs[first] * signs[second] < 0).any():
            yield first, second


def find_hue_neighbors(observations: Observations, max_hue_shift: float) -> Iterator[tuple[int, int]]:
    """Yield pairs of classes in `observations` whose colours overlap under hue shifts of ± `max_hue_shift`.

    The largest class is excluded, because objects differ from their background in shape too.
    """
    medians = _compute_medians(observations)
    background = max(medians, key=lambda index: medians[index].log_area, default=None)
    hues = {  # The angle is the mean hue, and the length falls from 1 as the hue varies between images.
        index: np.exp(2j * np.pi * np.array([stats.hue for stats in regions.values()])).mean()
        for index, regions in observations.items()
        if index != background and medians[index].saturation >= _MIN_SATURATION
    }
    for first, second in combinations(hues, 2):
        first_median, second_median = medians[first], medians[second]
        saturation_value_difference = max(
            abs(first_median.saturation - second_median.saturation),
            abs(first_median.value - second_median.value),
        )
        distance = abs(np.angle(hues[first] / hues[second])) / (2 * np.pi)
        hue_std_sum = sum(
            math.sqrt(abs(2 * math.log(abs(hues[index])))) / (2 * np.pi) for index in (first, second)
        )
        is_close = max(_MIN_HUE_DISTANCE, 2 * hue_std_sum) <= distance <= 2 * max_hue_shift + hue_std_sum
        if is_close and saturation_value_difference <= _MAX_SATURATION_VALUE_DIFFERENCE:
            yield first, second


def _compute_odd_moments(region: Pixels) -> tuple[float, float, float]:
    """Return the slant, horizontal skew and taper of the largest connected component of `region`."""
    _, components, stats, _ = cv2.connectedComponentsWithStats(region)
    largest = 1 + int(stats[1:, cv2.CC_STAT_AREA].argmax())
    left, top, width, height, area = stats[largest].tolist()
    component = components[top : top + height, left : left + width] == largest
    moments = cv2.moments(component.view(np.uint8), binaryImage=True)
    std_x, std_y = (math.sqrt(moments[name] / area + 1 / 12) for name in ("mu20", "mu02"))
    return (
        moments["mu11"] / (area * std_x * std_y),
        moments["mu30"] / (area * std_x**3),
        moments["mu12"] / (area * std_x * std_y**2),
    )


def _compute_medians(observations: Observations) -> dict[int, RegionStats]:
    return {
        index: RegionStats(*np.median(list(regions.values()), axis=0).tolist())
        for index, regions in observations.items()
    }


def _find_common_sign(values: NDArray[np.float64], min_unanimous_count: float) -> int:
    """Return 1 or -1 if `values` have that sign too often for chance, and otherwise 0."""
    if len(values) < _MIN_OBSERVATIONS:
        return 0
    for sign in (1, -1):
        agreeing_count = int((sign * values > _MIN_ASYMMETRY).sum())
        z_score = (2 * agreeing_count - len(values)) / math.sqrt(len(values))
        # A small data set cannot reach the z-score, so it counts if it has no exception.
        is_unanimous = agreeing_count == len(values) >= min_unanimous_count
        if is_unanimous or (agreeing_count >= _MIN_SIGN_AGREEMENT * len(values) and z_score >= _MIN_Z_SCORE):
            return sign
    return 0
