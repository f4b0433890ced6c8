"""Bounds on each class's area in pseudo-labels, which keep self-training from collapsing.

    lower = min(base_area, source_area) / 2
    upper = max(base_area, source_area) * 2

`base_area` is the fraction of the unlabelled pixels that the base model assigns to the class, and
`source_area` is its fraction of the labelled pixels. So a class may always move towards its source frequency.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating]

_AREA_FACTOR = 2
_MIN_AREA = 1e-3  # A smaller area has too few logits for a stable estimate.
_MAX_SWEEP_COUNT = 10
_TIE_MARGIN = 1e-4


class AreaBounds(NamedTuple):
    """The allowed fraction of the pixels for each class."""

    lower_c: Floats
    upper_c: Floats

    @classmethod
    def from_areas(cls, base_areas_c: Floats, source_areas_c: Floats) -> Self:
        """Return the bounds around `base_areas_c` and `source_areas_c`."""
        lower_c = np.minimum(base_areas_c, source_areas_c) * (base_areas_c >= _MIN_AREA) / _AREA_FACTOR
        upper_c = np.maximum(base_areas_c, source_areas_c).clip(min=_MIN_AREA) * _AREA_FACTOR
        return cls(lower_c, upper_c)

    def find_collapsed_classes(self, areas_c: Floats) -> list[int]:
        """Return the indices of the classes whose `areas_c` are outside the bounds by another factor of 2."""
        is_collapsed_c = (areas_c < self.lower_c / _AREA_FACTOR) | (areas_c > self.upper_c * _AREA_FACTOR)
        return [int(index) for index in np.flatnonzero(is_collapsed_c)]

    def fit_logit_biases(self, logits_nc: Floats) -> Floats:
        """Return a bias for each class with which the areas in `logits_nc` are within the bounds.

        It is 0 for a class that stays within them. A bias changes the other classes' areas too, so the
        classes are visited in sweeps.
        """
        pixel_count, class_count = logits_nc.shape
        biases_c = np.zeros(class_count, np.float32)
        for _ in range(_MAX_SWEEP_COUNT):
            areas_c = compute_class_areas(logits_nc + biases_c)
            bounded_areas_c = areas_c.clip(self.lower_c, self.upper_c)
            violations = np.flatnonzero(np.abs(bounded_areas_c - areas_c) * pixel_count > 1)
            if not len(violations):
                break
            for index in violations:
                best_other_n = np.delete(logits_nc + biases_c, index, axis=1).max(1)
                # The class is the argmax wherever `best_other_n - logit` is below its bias.
                margin = np.quantile(best_other_n - logits_nc[:, index], bounded_areas_c[index])
                biases_c[index] = margin + _TIE_MARGIN * np.sign(bounded_areas_c[index] - areas_c[index])
        return biases_c


def compute_class_areas(logits_nc: Floats) -> Floats:
    """Return the fraction of the rows of `logits_nc` in which each class has the highest logit."""
    return np.bincount(logits_nc.argmax(1), minlength=logits_nc.shape[1]) / max(1, len(logits_nc))
