"""95% confidence intervals of the IoU, with images as the sampling unit.

An interval spans three, since the plain percentile bootstrap is too narrow for few images:

- The expanded percentile bootstrap, whose tails follow Student's t. It reflects a skewed distribution.
- `value ± t * jackknife standard error`, which is wide if one image has most of a class.
- The same around the bias-corrected jackknife estimate. A small sample lacks rare classes, whose IoU is low.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import batched
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from robustseg.evaluation.metrics import IouCounts

_RESAMPLE_COUNT = 1000
_MAX_JACKKNIFE_GROUPS = 100
_ANGLE_COUNT = 10_000
_IMAGES_PER_CHUNK = 512  # Bounds the memory of the dense counts, whatever the image count.


class Estimate(BaseModel, frozen=True):
    """A `value` and its 95% confidence interval. `low` and `high` are None for a single image."""

    value: float
    low: float | None = None
    high: float | None = None


def bootstrap_iou(
    total_counts: IouCounts, image_counts: Sequence[IouCounts]
) -> tuple[Estimate, dict[str, Estimate]]:
    """Return the mIoU and the per-class IoU of `total_counts`, with intervals from resampling `image_counts`.

    A class that does not occur in a resample is excluded from that resample's mIoU, as in a data set.
    """
    iou = total_counts.iou
    overlaps = (
        [(counts.intersections[name], counts.unions[name], counts.target_pixels[name]) for name in iou]
        for counts in image_counts
    )
    if not (bounds := compute_iou_intervals(overlaps, len(image_counts))):
        return Estimate(value=total_counts.miou), {name: Estimate(value=value) for name, value in iou.items()}
    miou_estimate, *class_estimates = (
        Estimate(value=value, low=low, high=high)
        for value, (low, high) in zip([total_counts.miou, *iou.values()], bounds, strict=True)
    )
    return miou_estimate, dict(zip(iou, class_estimates, strict=True))


def compute_iou_intervals(overlaps: Iterable[ArrayLike], image_count: int) -> list[tuple[float, float]]:
    """Return the 95% interval of the mIoU, followed by that of each class's IoU; empty for a single image.

    `overlaps` has an array for each of `image_count` images, with a row for each class: its intersection,
    union and target pixel count. The interval of a class that occurs in no target is NaN.
    """
    if image_count < 2:
        return []
    group_count = min(image_count, _MAX_JACKKNIFE_GROUPS)
    with warnings.catch_warnings(action="ignore"):  # A replicate without labelled pixels is all NaN.
        scores_rs = _score_replicates(overlaps, _build_replicate_weights(image_count, group_count))
        (values_s,), jackknife_gs, bootstrap_bs = np.split(scores_rs, [1, 1 + group_count])
        tail = NormalDist().cdf(
            -math.sqrt(image_count / (image_count - 1)) * compute_t_critical(image_count - 1)
        )
        lows_s, highs_s = np.nanquantile(bootstrap_bs, [tail, 1 - tail], axis=0)
        margins_s = compute_t_critical(group_count - 1) * np.sqrt(
            (group_count - 1) * np.nanvar(jackknife_gs, 0)
        )
        corrected_s = values_s - (group_count - 1) * (np.nanmean(jackknife_gs, 0) - values_s)
    lows_s = np.fmin(lows_s, np.minimum(values_s, corrected_s) - margins_s).clip(0, 100)
    highs_s = np.fmax(highs_s, np.maximum(values_s, corrected_s) + margins_s).clip(0, 100)
    return list(zip(lows_s.tolist(), highs_s.tolist(), strict=True))


def compute_t_critical(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t. An installation for exported models has no SciPy."""
    # With t = sqrt(degrees_of_freedom) * tan(angle), the density is proportional to a power of cos(angle).
    edges = np.linspace(0, math.pi / 2, _ANGLE_COUNT + 1)
    masses = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(0.95 * masses[-1], masses, edges[1:]))


def _build_replicate_weights(image_count: int, group_count: int) -> NDArray[np.uint8]:
    """Return how often each replicate contains each of `image_count` images.

    The rows are the full sample, the sample without each of `group_count` groups, and the bootstrap
    resamples. A count in those is about Poisson(1), so that 8 bits suffice.
    """
    weights_ri = np.ones((1 + group_count + _RESAMPLE_COUNT, image_count), np.uint8)
    image_indices, rng = np.arange(image_count), np.random.default_rng(0)
    weights_ri[1 + image_indices % group_count, image_indices] = 0
    for weights in weights_ri[1 + group_count :]:
        weights[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
    return weights_ri


def _score_replicates(overlaps: Iterable[ArrayLike], weights_ri: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return the mIoU and each class's IoU of the sum of `overlaps` under each row of `weights_ri`."""
    # These sums of integers are exact in float64, so they do not depend on the BLAS library or its threads.
    sums_rc3 = sum(
        np.tensordot(weights_ri[:, start : start + len(chunk)].astype(float), np.array(chunk, float), 1)
        for start, chunk in zip(
            range(0, weights_ri.shape[1], _IMAGES_PER_CHUNK),
            batched(overlaps, _IMAGES_PER_CHUNK, strict=False),
            strict=True,
        )
    )
    intersections_rc, unions_rc, target_pixels_rc = np.moveaxis(np.asarray(sums_rc3), 2, 0)
    iou_rc = np.where(target_pixels_rc > 0, 100 * intersections_rc / np.maximum(unions_rc, 1), np.nan)
    return np.column_stack([np.nanmean(iou_rc, 1), iou_rc])
