"""Reading a JPEG or anti-aliased mask with several classes, by the nearest listed value."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.errors import UserError
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.mask_decoding import pack_colors
from robustseg.formats.mask_ids import group_runs

# All distances are the root mean square over R, G and B, so that of two greys is their difference in levels.
MIN_VALUE_DISTANCE = 16  # Between listed values. JPEG noise is about half of it.
_TOLERANCE_FRACTION = 1 / 3  # Of the distance from a value to the nearest value of another class.
_MAX_FLAT_ERROR = 16  # Compression changes the value of a flat region by less.
_MAX_UNLISTED_REGION_RANGE = 24  # Within one window. An edge has more.
_SOLID_WINDOW = np.ones((3, 3), np.uint8)
_UNLISTED_REGION_WINDOW = np.ones((7, 7), np.uint8)

Colors = NDArray[np.float32]  # N × 3.


class LossyMask(NamedTuple):
    """The result of matching a mask to the listed values."""

    indices: Pixels  # The class index of the nearest value.
    is_ambiguous: NDArray[np.bool_]


class NearestValueMatcher:
    """Assigns each pixel to the nearest of the grey levels or colours in `index_by_value`.

    The arguments are as in `MaskReader`.
    """

    def __init__(self, index_by_value: Mapping[int | str, int], config_path: Path, ignore_rest: bool) -> None:
        # Other ids, such as a no-data value, cannot occur in an 8-bit file.
        self._values = [value for value in index_by_value if isinstance(value, str) or 0 <= value <= 255]
        self._indices = np.array([index_by_value[value] for value in self._values], np.uint8)
        self._colors = np.array([parse_rgb(value) for value in self._values], np.float32).reshape(-1, 3)
        self._config_path, self._ignore_rest = config_path, ignore_rest

    def describe_conflict(self) -> str | None:
        """Return a clause that says why compression makes the listed values indistinguishable, or None."""
        if len(set(self._indices)) < 2:
            return f"{self._config_path} lists fewer than two values in 0 to 255"
        first, second = np.unravel_index(self._class_distances.argmin(), self._class_distances.shape)
        if self._class_distances[first, second] >= MIN_VALUE_DISTANCE:
            return None
        return (
            f"{self._config_path} lists {self._values[first]!r} and {self._values[second]!r}, which are less "
            f"than {MIN_VALUE_DISTANCE} levels apart"
        )

    def match_pixels(self, rgb: Pixels, page: ImagePage) -> LossyMask:
        """Return the classes of `rgb`, the pixels of `page`. Raise UserError for an unlisted region."""
        runs = group_runs(pack_colors(rgb))
        distances = compute_distances(unpack_colors(runs.distinct_values), self._colors)
        nearest, nearest_distances = distances.argmin(1).astype(np.uint16), distances.min(1)
        is_far = nearest_distances > self._tolerances[nearest]

        def expand_runs(by_color: NDArray[Any]) -> NDArray[Any]:
            return np.repeat(by_color[runs.value_indices], runs.lengths).reshape(rgb.shape[:2])

        is_ambiguous = expand_runs(is_far)
        is_unlisted = _open_region(
            expand_runs(is_far | (nearest_distances > _MAX_FLAT_ERROR)), _UNLISTED_REGION_WINDOW
        )
        if (
            is_unlisted.any()
            and (
                is_flat := is_unlisted
                & find_flat_pixels(rgb, _UNLISTED_REGION_WINDOW, _MAX_UNLISTED_REGION_RANGE)
            ).any()
        ):
            if not self._ignore_rest:
                raise self._build_unlisted_error(rgb[is_flat], page)
            is_ambiguous |= is_unlisted
        # The edge between two classes passes through any value that lies between theirs.
        for value_index in self._intermediate_indices.intersection(nearest.tolist()):
            region = expand_runs((nearest == value_index) & ~is_far)
            is_ambiguous |= region & ~_open_region(region, _SOLID_WINDOW)
        return LossyMask(expand_runs(self._indices[nearest]), is_ambiguous)

    @cached_property
    def _class_distances(self) -> NDArray[np.float32]:
        """The distance between each two values; infinite if they have the same class."""
        is_same_class = self._indices[:, None] == self._indices
        return np.where(is_same_class, np.inf, compute_distances(self._colors, self._colors))

    @cached_property
    def _tolerances(self) -> NDArray[np.float32]:
        return np.asarray(_TOLERANCE_FRACTION * self._class_distances.min(1), np.float32)

    @cached_property
    def _intermediate_indices(self) -> set[int]:
        """The indices of the values that a blend of two values of other classes can match."""
        indices = set()
        for index, color in enumerate(self._colors):
            others = self._colors[self._indices != self._indices[index]]
            offsets, directions = (color - others)[:, None], others - others[:, None]
            weights = (offsets * directions).sum(2) / np.maximum((directions**2).sum(2), 1)
            residuals = offsets - weights.clip(0, 1)[..., None] * directions
            # Chroma subsampling moves a blend off the line between its two colours.
            if np.sqrt((residuals**2).mean(2)).min() <= 2 * self._tolerances[index]:
                indices.add(index)
        return indices

    def _build_unlisted_error(self, colors: Pixels, page: ImagePage) -> UserError:
        distinct_colors, counts = np.unique(colors, axis=0, return_counts=True)
        color = distinct_colors[counts.argmax()]
        is_id = isinstance(self._values[0], int) and not np.ptp(color)
        value = int(color[0]) if is_id else f"#{color.tobytes().hex()}"
        return UserError(
            f"{page} has a region of about {value!r}, which {self._config_path} does not list. List it under "
            "its class, or under `ignore`."
        )


def parse_rgb(value: int | str) -> list[int]:
    """Return R, G and B of `value`, a grey level or '#rrggbb'."""
    return list(bytes.fromhex(value[1:])) if isinstance(value, str) else [value] * 3


def unpack_colors(packed: NDArray[Any]) -> Colors:
    """Return R, G and B of each 0xRRGGBB in `packed`."""
    return np.asarray((packed[:, None] >> np.array([16, 8, 0])) & 0xFF, np.float32)


def compute_distances(colors: Colors, references: Colors) -> NDArray[np.float32]:
    """Return the distance from each of `colors` (rows) to each of `references` (columns)."""
    squared = (colors**2).sum(1)[:, None] - 2 * colors @ references.T + (references**2).sum(1)
    return np.asarray(np.sqrt(squared.clip(0) / 3), np.float32)


def find_flat_pixels(rgb: Pixels, window: Pixels, max_range: int) -> NDArray[np.bool_]:
    """Return the pixels of `rgb` around which no channel spans more than `max_range` in `window`."""
    ranges = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, window)
    return np.asarray(cv2.inRange(ranges, np.zeros(3), np.full(3, float(max_range))) > 0)


def _open_region(region: NDArray[np.bool_], window: Pixels) -> NDArray[np.bool_]:
    """Return the pixels of `region` that belong to a `window` that lies entirely in it."""
    return np.asarray(cv2.morphologyEx(region.view(np.uint8), cv2.MORPH_OPEN, window) > 0)
