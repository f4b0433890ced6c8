"""The sampling weights of pooled sources. Fine-tuning oversamples small sources by default."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from robustseg.dataloading.pooling import PooledDataset
from robustseg.errors import format_truncated_list

logger = logging.getLogger(__name__)

# In fine-tuning, a source's fraction of the samples is proportional to image_count ** _SIZE_EXPONENT.
_SIZE_EXPONENT = 0.25


def resolve_sampling_weights(dataset: PooledDataset, is_finetuning: bool) -> list[float] | None:
    """Return the weight of an image in each source of `dataset`, or None to sample them as one data set.

    If no source sets `sampling_weight`, a run that `is_finetuning` gives the smaller sources more weight.
    """
    configured_weights = [source.dataset.config.sampling_weight for source in dataset.sources]
    if len(configured_weights) == 1 or not (any(configured_weights) or is_finetuning):
        return None
    sizes = dataset.source_sizes
    if any(configured_weights):
        weights, reason = [weight or 1.0 for weight in configured_weights], "By `sampling_weight`"
    else:
        weights = [float(f"{(max(sizes) / size) ** (1 - _SIZE_EXPONENT):.3g}") for size in sizes]
        reason = "Since fine-tuning favours small sources unless one sets `sampling_weight`"
    descriptions = [
        f"{source.dataset.name} {fraction:.0%} ({len(source.train):,} images of weight {weight:g})"
        for source, weight, fraction in zip(
            dataset.sources, weights, compute_source_fractions(sizes, weights), strict=True
        )
    ]
    logger.info(f"{reason}, the samples are: {format_truncated_list(descriptions, 20)}.")
    return weights


def compute_source_fractions(source_sizes: Sequence[int], weights: Sequence[float]) -> NDArray[np.float64]:
    """Return the fraction of the samples of each source, which has `source_sizes` images of `weights`."""
    masses = np.multiply(source_sizes, weights, dtype=np.float64)
    return np.asarray(masses / masses.sum())
