"""ISW's estimator: how much each covariance entry varies between an image and an augmented view of it.

`SelectiveWhiteningSite.update_mask` turns the estimate into a covariance mask.

A site is a named insertion point for a normalisation layer.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from robustseg.formats.images import Pixels
from robustseg.objectives.covariance import compute_pair_variance, covariance
from robustseg.objectives.sites import WhiteningSite

logger = logging.getLogger(__name__)


def estimate_variances(
    view_pairs: Iterable[tuple[Pixels, Pixels]],
    extract_features: Callable[[Pixels], Mapping[str, Tensor]],
    all_gather: Callable[[Any], Sequence[Any]] = lambda value: [value],
    max_batch_pixels: int = 0,
) -> dict[str, Tensor]:
    """Return each feature's C × C variance matrix, averaged over the `view_pairs` of all processes.

    A pair is an image and its augmented view. `extract_features` maps N × H × W × C images to their
    instance-normalised N × C × H × W features, by name. A pair is one batch if it fits `max_batch_pixels`.
    `all_gather` returns its argument's value from every process. A process may have no pairs; if none has
    any, the result is empty.
    """
    local_sums: dict[str, Tensor] = {}
    local_count = 0
    for pair in view_pairs:
        is_batched = 2 * math.prod(pair[0].shape[:2]) <= max_batch_pixels
        # Covariances use float32 even under autocast, because nearly equal values are subtracted.
        covariances = [
            {name: covariance(x_nchw.float()) for name, x_nchw in extract_features(rgb_nhwc).items()}
            for rgb_nhwc in ([np.stack(pair)] if is_batched else [rgb[None] for rgb in pair])
        ]
        for name, first_ncc in covariances[0].items():
            variance_cc = compute_pair_variance(first_ncc[:1], covariances[-1][name][-1:])
            # Sums use float64, which MPS lacks, so that image order and sharding do not change the mask.
            variance_cc = (variance_cc.cpu() if variance_cc.is_mps else variance_cc).double()
            local_sums[name] = variance_cc + local_sums.get(name, 0)
        local_count += 1

    # An all-reduce would need the matrix shapes, which a process without images does not know.
    total_sums: dict[str, Tensor] = {}
    total_count = 0
    for sums, count in all_gather(({name: sum_cc.cpu() for name, sum_cc in local_sums.items()}, local_count)):
        total_count += count
        for name, sum_cc in sums.items():
            total_sums[name] = sum_cc + total_sums.get(name, 0)
    return {name: sum_cc / total_count for name, sum_cc in total_sums.items()}


def log_mask_sizes(sites: Mapping[str, WhiteningSite]) -> None:
    """Log how many covariance entries each of `sites` whitens, and warn about empty masks."""
    counts = {name: int(site.mask.sum()) for name, site in sites.items()}
    descriptions = (f"{counts[name]:,} of {site.entry_count:,} at {name}" for name, site in sites.items())
    logger.info(f"ISW whitens these covariances: {', '.join(descriptions)}.")
    if empty_names := [name for name, count in counts.items() if not count]:
        logger.warning(
            f"Warning: the mask is empty at {', '.join(empty_names)}, so the whitening loss is 0 there. "
            "To select more covariances, raise `clusters` or lower `mask_trials`."
        )
