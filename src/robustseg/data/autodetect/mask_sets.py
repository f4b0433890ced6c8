"""Telling the roles of several sets of masks for the same images apart, from a sample of their pixels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage
from robustseg.formats.mask_binary import BinaryMaskReader
from robustseg.formats.mask_decoding import is_jpeg

VALID_MASK_PATH_REGEX = re.compile(r"(?<![a-z])(fov|field.?of.?view|valid.?mask|no.?data)", re.IGNORECASE)

_SAMPLE_COUNT = 5
_MIN_SAMPLED_SIDE = 256
_MIN_SOLID_FRACTION = 0.005
_MIN_VALID_FRACTION = 0.3
_MIN_FIXED_VALID_FRACTION = 0.5
_MIN_FIXED_SURROUND_IOU = 0.8
_MAX_SURROUND_NOISE = 16  # In 8-bit levels.
_MIN_BLANK_SURROUND_FRACTION = 0.85
_MIN_ANNOTATOR_IOU = 0.3
_MIN_PART_CONTAINMENT = 0.95
_MAX_PART_AREA_RATIO = 0.7


class Overlap(NamedTuple):
    """The foreground pixel counts of two sets of masks, summed over the same images."""

    first: int
    second: int
    intersection: int

    @property
    def iou(self) -> float:
        """The intersection over the union; 0 if both are empty."""
        return self.intersection / max(1, self.first + self.second - self.intersection)

    @property
    def is_same_class(self) -> bool:
        """Whether the sets agree as two annotators do, and one is not a part inside the other."""
        smaller, larger = sorted((self.first, self.second))
        is_part = (
            self.intersection >= _MIN_PART_CONTAINMENT * smaller and smaller < _MAX_PART_AREA_RATIO * larger
        )
        return self.iou >= _MIN_ANNOTATOR_IOU and not is_part


class MaskSet:
    """The `masks` that one layout pairs with the images, by image. `pattern` is their glob pattern."""

    def __init__(self, pattern: str, masks: Mapping[ImagePage, ImagePage]) -> None:
        self.pattern, self.masks = pattern, masks
        siblings = [mask.file for mask in masks.values()]
        self._reader = BinaryMaskReader(Path(DATASET_CONFIG_FILENAME), siblings=siblings)
        self._foregrounds: dict[ImagePage, NDArray[np.bool_] | None] = {}

    @cached_property
    def is_binary(self) -> bool:
        """Whether the sampled masks have only a foreground and a background, apart from soft edges."""
        return all(self._get_foreground(image) is not None for image in self._sampled_images)

    @cached_property
    def is_field_of_view(self) -> bool:
        """Whether the foreground is large, and its surround is equal in all masks or blank in images."""
        regions = {}
        for image in self._sampled_images:
            if (region := self._get_foreground(image)) is None:
                return False
            regions[image] = region
        valid_fraction = np.mean([region.mean() for region in regions.values()])
        if valid_fraction < _MIN_VALID_FRACTION:
            return False
        has_fixed_surround = len(regions) > 2 and all(
            _measure_overlap(~first, ~second).iou >= _MIN_FIXED_SURROUND_IOU
            for first, second in pairwise(regions.values())
        )
        return bool(
            VALID_MASK_PATH_REGEX.search(self.pattern)
            or (has_fixed_surround and valid_fraction >= _MIN_FIXED_VALID_FRACTION)
            or all(_has_blank_surround(image, region) for image, region in regions.items())
        )

    def measure_overlap(self, other: MaskSet) -> Overlap:
        """Return the overlap with `other` in a sample of the images for which both have a binary mask."""
        overlaps = [Overlap(0, 0, 0)]
        for image in subsample_evenly([image for image in self.masks if image in other.masks], _SAMPLE_COUNT):
            first, second = self._get_foreground(image), other._get_foreground(image)
            if first is not None and second is not None:
                overlaps.append(_measure_overlap(first, second))
        return Overlap(*map(sum, zip(*overlaps, strict=True)))

    @cached_property
    def _sampled_images(self) -> list[ImagePage]:
        return subsample_evenly(list(self.masks), _SAMPLE_COUNT)

    def _get_foreground(self, image: ImagePage) -> NDArray[np.bool_] | None:
        """Return the subsampled foreground for `image`, or None unless its mask is readable and binary."""
        if image not in self._foregrounds:
            self._foregrounds[image] = None
            with suppress(UserError):  # `check` reports it.
                levels = self._reader.read_levels(self.masks[image])
                if _has_two_levels(_subsample_pixels(levels), is_jpeg(self.masks[image].file)):
                    foreground = self._reader.select_foreground(self.masks[image], levels)
                    self._foregrounds[image] = _subsample_pixels(foreground)
        return self._foregrounds[image]


def _subsample_pixels(pixels: NDArray[Any]) -> NDArray[Any]:
    step = max(1, min(pixels.shape[:2]) // _MIN_SAMPLED_SIDE)
    return np.ascontiguousarray(pixels[::step, ::step])


def _has_two_levels(levels: NDArray[Any], has_noise: bool) -> bool:
    """Return whether `levels` has at most two values, apart from edges and, if `has_noise`, noise."""
    if len(np.unique(levels)) <= 2 or levels.max() <= 1:
        return True
    if not has_noise and _count_solid_levels(levels) > 2:  # Such as ids with an ignored 255.
        return False
    maximum = float(levels.max())
    is_intermediate = (levels > 0.15 * maximum) & (levels < 0.75 * maximum)
    is_solid = cv2.erode(is_intermediate.view(np.uint8), np.ones((3, 3), np.uint8))
    return bool(maximum >= 64 and is_solid.sum() <= 0.1 * is_intermediate.sum())


def _count_solid_levels(levels: NDArray[Any]) -> int:
    """Return the number of values that cover `_MIN_SOLID_FRACTION` of `levels` with flat regions."""
    values, kernel = levels.astype(np.float32), np.ones((3, 3), np.uint8)
    _, counts = np.unique(values[cv2.erode(values, kernel) == cv2.dilate(values, kernel)], return_counts=True)
    return int(np.count_nonzero(counts >= _MIN_SOLID_FRACTION * levels.size))


def _measure_overlap(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> Overlap:
    intersection = int(np.count_nonzero(first & second)) if first.shape == second.shape else 0
    return Overlap(int(np.count_nonzero(first)), int(np.count_nonzero(second)), intersection)


def _has_blank_surround(image: ImagePage, region: NDArray[np.bool_]) -> bool:
    """Return whether `image` has one colour outside the subsampled `region`, and mostly others inside it."""
    if region.all():
        return True
    try:
        rgb = _subsample_pixels(image.read())
    except UserError:  # `check` reports it.
        return False
    if rgb.shape[:2] != region.shape:
        return False
    is_blank = np.abs(rgb - np.median(rgb[~region], axis=0)).max(2) <= _MAX_SURROUND_NOISE
    is_blank_outside = is_blank[~region].mean() >= _MIN_BLANK_SURROUND_FRACTION
    return bool(is_blank_outside and 2 * is_blank[region].sum() <= region.sum())
