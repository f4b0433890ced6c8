"""RobustNet's losses: instance whitening (IW), and its relaxed (IRW) and selective (ISW) variants.

A site is a named insertion point for a normalisation layer.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustseg.formats.images import Pixels
from robustseg.objectives.base import MicroBatch, Objective, TrainingContext
from robustseg.objectives.covariance import CovarianceSelector
from robustseg.objectives.mask_estimation import estimate_variances, log_mask_sizes
from robustseg.objectives.sites import SelectiveWhiteningSite, WhiteningSite
from robustseg.system.console import ProgressBar
from robustseg.system.seeding import Stream, create_rng
from robustseg.transforms.photometric import ViewTransform, apply_jitter_and_blur


class WhiteningLoss(Objective):
    """`weight` times the mean whitening loss of `sites`, which are keyed by their feature's name.

    This is IW or, with a `margin` (the tolerated mean absolute covariance), IRW.
    """

    def __init__(self, sites: Mapping[str, WhiteningSite], weight: float, margin: float = 0) -> None:
        super().__init__()
        self.sites, self.weight, self.margin = sites, weight, margin
        for name, site in sites.items():
            self.add_module(name, site)

    def wanted(self) -> Collection[str]:
        return self.sites

    def forward(self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch) -> dict[str, Tensor]:
        losses = [self.sites[name](outputs[name], self.margin) for name in self.wanted()]
        return {"whitening": self.weight * micro_batch.share * torch.stack(losses).mean()} if losses else {}


@dataclass(frozen=True)
class MaskEstimationPlan:
    """When, and from how much data, ISW estimates its covariance masks."""

    step: int  # The estimation runs before this step.
    trial_count: int  # Per source data set.
    images_per_trial: int  # A source with fewer images uses all of them.
    selector: CovarianceSelector
    view_transform: ViewTransform = apply_jitter_and_blur


class _TrialImage(NamedTuple):
    read_image: Callable[[], Pixels]
    view_rng: np.random.Generator


class SelectiveWhiteningLoss(WhiteningLoss):
    """ISW: no loss before `plan.step`, then `weight` times the loss of the style-sensitive covariances.

    `feature_channels` has the channel count of each feature to whiten, by name.
    """

    sites: Mapping[str, SelectiveWhiteningSite]
    trials_done: Tensor

    def __init__(self, feature_channels: Mapping[str, int], weight: float, plan: MaskEstimationPlan) -> None:
        super().__init__(
            {name: SelectiveWhiteningSite(count) for name, count in feature_channels.items()}, weight
        )
        self.plan = plan
        self._is_active = False
        # A buffer, so that an interrupted estimation resumes from a checkpoint at the next trial.
        self.register_buffer("trials_done", torch.tensor(0))

    def wanted(self) -> Collection[str]:
        return self.sites if self._is_active else ()

    def before_step(self, step: int, context: TrainingContext) -> None:
        if step == self.plan.step:
            self._estimate_masks(context)
        self._is_active = step >= self.plan.step

    def _estimate_masks(self, context: TrainingContext) -> None:
        """Reduce each mask to the entries that every trial, on every source, selects."""
        trials = list(self._sample_trials(context))
        remaining_trials = trials[int(self.trials_done) :]
        image_count = sum(len(context.ranks.shard(trial)) for trial in remaining_trials)
        with ProgressBar("Estimating covariance masks", image_count) as progress:
            for trial in remaining_trials:
                # The run may save a checkpoint after any image, so the state changes only after the trial.
                variances = estimate_variances(
                    progress.track(context.map_sharded(self._read_view_pair, trial)),
                    lambda rgb_nhwc: context.observe(rgb_nhwc, self.sites),
                    context.ranks.all_gather,
                    context.device_context.get_max_batch_pixels(),
                )
                for name, site in self.sites.items():
                    site.update_mask(variances[name], self.plan.selector, len(trials))
                self.trials_done += 1
        log_mask_sizes(self.sites)

    def _sample_trials(self, context: TrainingContext) -> Iterator[list[_TrialImage]]:
        for trial_index in range(self.plan.trial_count):
            for source_index, readers in enumerate(context.image_readers):
                rng = create_rng(context.seed, Stream.MASK, trial_index, source_index)
                indices = rng.permutation(len(readers))[: self.plan.images_per_trial].tolist()
                view_rngs = rng.spawn(len(indices))
                yield [
                    _TrialImage(readers[index], view_rng)
                    for index, view_rng in zip(indices, view_rngs, strict=True)
                ]

    def _read_view_pair(self, trial_image: _TrialImage) -> tuple[Pixels, Pixels]:
        rgb = trial_image.read_image()
        return rgb, self.plan.view_transform(rgb, trial_image.view_rng)
