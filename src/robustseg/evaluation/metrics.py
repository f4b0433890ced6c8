"""The confusion matrix, and the overlap metrics derived from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.formats.class_maps import IGNORED_CLASS, resolve_class_names
from robustseg.formats.class_names import BACKGROUND_CLASS, match_class_names
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX

_MAX_EXACT_FLOAT32_INTEGER = 1 << 24  # cv2.calcHist returns its counts as float32.


@dataclass(frozen=True)
class IouCounts:
    """Pixel counts by class name, from which the metrics are derived. All metrics are in percent."""

    target_pixels: dict[str, int]  # For every class of the data set.
    intersections: dict[str, int]  # This and `unions` have only the classes that the model also has.
    unions: dict[str, int]

    @property
    def iou(self) -> dict[str, float]:
        """The IoU of each class that the model has and that occurs in the ground truth."""
        return {
            name: 100 * intersection / self.unions[name]
            for name, intersection in self.intersections.items()
            if self.target_pixels[name]
        }

    @property
    def dice(self) -> dict[str, float]:
        """The Dice coefficient of each class in `iou`."""
        return {
            name: 200 * intersection / (self.unions[name] + intersection)
            for name, intersection in self.intersections.items()
            if self.target_pixels[name]
        }

    @property
    def precision(self) -> dict[str, float]:
        """The precision of each class in `iou` that is predicted on an evaluated pixel."""
        return {
            name: 100 * intersection / predicted_count
            for name, intersection in self.intersections.items()
            if self.target_pixels[name]
            and (predicted_count := self.unions[name] + intersection - self.target_pixels[name])
        }

    @property
    def recall(self) -> dict[str, float]:
        """The recall of each class in `iou`."""
        return {
            name: 100 * intersection / self.target_pixels[name]
            for name, intersection in self.intersections.items()
            if self.target_pixels[name]
        }

    @property
    def miou(self) -> float:
        """The mean of `iou`."""
        return fmean(self.iou.values())

    @property
    def reference_miou(self) -> float:
        """The mean IoU with each class in `only_predicted` counted as 0, as cityscapesScripts computes it."""
        return sum(self.iou.values()) / (len(self.iou) + len(self.only_predicted))

    @property
    def error_rate(self) -> float | None:
        """The percentage of evaluated pixels that are misclassified, or None if no pixel is evaluated."""
        pixel_count = sum(self.target_pixels[name] for name in self.intersections)
        return 100 * (pixel_count - sum(self.intersections.values())) / pixel_count if pixel_count else None

    @property
    def only_predicted(self) -> list[str]:
        """The classes of the data set that are predicted but do not occur in the ground truth."""
        return [name for name, union in self.unions.items() if union and not self.target_pixels[name]]

    @property
    def unknown_to_model(self) -> list[str]:
        """The classes of the data set that the model does not have. Their pixels are not evaluated."""
        return [name for name in self.target_pixels if name not in self.intersections]


class ClassMatcher:
    """Matches `target_classes` with `predicted_classes` by name, after `class_map` renames both.

    Attributes:
        target_names: The resolved names of the target classes, without duplicates and ignored classes.
        common_names: Those that the model also has. Only their ground-truth pixels are evaluated.
        row_names: The resolved name of each of `target_classes`.
        column_names: The resolved name of each of `predicted_classes`.
    """

    def __init__(
        self, target_classes: Sequence[str], predicted_classes: Sequence[str], class_map: Mapping[str, str]
    ) -> None:
        resolved_names = resolve_class_names([target_classes, predicted_classes], class_map)
        self.row_names = [resolved_names[name] for name in target_classes]
        self.column_names = [resolved_names[name] for name in predicted_classes]
        self.target_names = [
            name
            for name in dict.fromkeys(self.row_names)
            if name != IGNORED_CLASS or name not in class_map.values()
        ]
        self.common_names = [name for name in self.target_names if name in self.column_names]
        (self._background_name,) = match_class_names([BACKGROUND_CLASS], self.target_names)
        self._target_lookup = self._build_lookup_table(self.row_names)
        self._prediction_lookup = self._build_lookup_table(self.column_names)

    def count_overlaps(self, matrix: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the intersection, union and target pixel count in the confusion `matrix`.

        The result has a row of these three for each of `common_names`.
        """
        cell_indices = np.flatnonzero(matrix != 0)
        rows, columns = np.divmod(cell_indices, matrix.shape[1])
        target_indices, predicted_indices = self._target_lookup[rows], self._prediction_lookup[columns]
        pixel_counts = matrix.ravel()[cell_indices] * (target_indices != IGNORE_INDEX)

        def sum_by_class(class_indices: Pixels, weights: NDArray[np.int64]) -> NDArray[np.int64]:
            return np.bincount(class_indices, weights, IGNORE_INDEX)[: len(self.common_names)].astype(
                np.int64
            )

        intersections = sum_by_class(target_indices, pixel_counts * (target_indices == predicted_indices))
        target_pixels = sum_by_class(target_indices, pixel_counts)
        unions = target_pixels + sum_by_class(predicted_indices, pixel_counts) - intersections
        return np.column_stack([intersections, unions, target_pixels])

    def remap_masks(self, target: Pixels, prediction: Pixels) -> tuple[Pixels, Pixels]:
        """Return the masks `target` and `prediction` as indices into `common_names`.

        Other classes become IGNORE_INDEX, and so do the pixels of `prediction` that are not evaluated.
        """
        target = np.asarray(cv2.LUT(target, self._target_lookup), np.uint8)
        prediction = np.asarray(cv2.LUT(prediction, self._prediction_lookup), np.uint8)
        prediction[target == IGNORE_INDEX] = IGNORE_INDEX
        return target, prediction

    def compute_foreground_mean(self, values: Mapping[str, float]) -> float | None:
        """Return the mean of `values` over its classes other than `background`, or None if it has none."""
        foreground_values = [value for name, value in values.items() if name != self._background_name]
        return fmean(foreground_values) if foreground_values else None

    def _build_lookup_table(self, names: Sequence[str]) -> Pixels:
        """Return a table from each 8-bit index into `names` to one into `common_names`, or IGNORE_INDEX."""
        common_indices = {name: index for index, name in enumerate(self.common_names)}
        table = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
        table[: len(names)] = [common_indices.get(name, IGNORE_INDEX) for name in names]
        return table


class ConfusionMatrix:
    """Pixel counts in `matrix`, with a row per `target_classes` and a column per `predicted_classes`."""

    def __init__(self, target_classes: Sequence[str], predicted_classes: Sequence[str]) -> None:
        self._class_lists = target_classes, predicted_classes
        self.matrix = np.zeros((len(target_classes), len(predicted_classes)), np.int64)

    def update(self, target: Pixels, prediction: Pixels) -> None:
        """Add the pixels of the masks `target` and `prediction`, except where `target == IGNORE_INDEX`."""
        shape = self.matrix.shape
        chunk_height = max(1, _MAX_EXACT_FLOAT32_INTEGER // target.shape[1])
        for top in range(0, len(target), chunk_height):
            chunks = [target[top : top + chunk_height], prediction[top : top + chunk_height]]
            counts = cv2.calcHist(chunks, [0, 1], None, shape, [0, shape[0], 0, shape[1]])
            self.matrix += counts.astype(np.int64).reshape(shape)

    def compute_miou(self) -> float | None:
        """Return the mIoU in percent, or None if the ground truth has none of the model's classes."""
        counts = self.compute_iou_counts()
        return counts.miou if counts.iou else None

    def compute_iou_counts(self, class_map: Mapping[str, str] | None = None) -> IouCounts:
        """Return the counts by class. Rows and columns are matched by name after `class_map` renames both."""
        matcher = ClassMatcher(*self._class_lists, class_map or {})
        target_pixels = dict.fromkeys(matcher.target_names, 0)
        for name, pixel_count in zip(matcher.row_names, self.matrix.sum(1).tolist(), strict=True):
            if name in target_pixels:
                target_pixels[name] += pixel_count
        intersections, unions, _ = (
            dict(zip(matcher.common_names, column, strict=True))
            for column in matcher.count_overlaps(self.matrix).T.tolist()
        )
        return IouCounts(target_pixels, intersections, unions)

    def to_counters(self, class_map: Mapping[str, str]) -> dict[str, Counter[str]]:
        """Return the pixel counts as `counts[target_name][predicted_name]`, after applying `class_map`."""
        matcher = ClassMatcher(*self._class_lists, class_map)
        row_names, column_names = matcher.row_names, matcher.column_names
        counts: dict[str, Counter[str]] = {name: Counter() for name in row_names}
        for row, column in np.argwhere(self.matrix):
            counts[row_names[row]][column_names[column]] += int(self.matrix[row, column])
        return counts
