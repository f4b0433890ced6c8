"""The sections of the training config that define the loss. This module imports no torch.

The field names are the keys in `docs/recipes.md`, and all values are resolved: none is `auto`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from robustseg.formats.metadata import AfterNorm

Method = Literal["baseline", "ibn", "sw", "iternorm", "iw", "irw", "isw"]


@dataclass(frozen=True, kw_only=True)
class WhiteningConfig:
    """The normalisation or whitening method. A field is None if `method` has no such setting."""

    method: Method
    sites: tuple[str, ...]  # Normalisation insertion points. Empty for method="baseline".
    after_norm: AfterNorm | None
    whitening_weight: float | None
    margin: float | None  # IRW's relaxation margin, per covariance entry.
    twin: str | None  # Name or import path of the transform that makes ISW's augmented view.
    clusters: int | None  # k of the k-means over the covariance entries' variances.
    insensitive: int | None  # Number of lowest clusters that are not whitened.
    cluster_over: Literal["all", "triangle"] | None
    mask_after: float | None  # Fraction of the steps that precede the covariance mask estimation.
    mask_trials: int | None
    mask_images: int | None  # Per trial and source.

    def compute_mask_step(self, step_count: int) -> int:
        """Return the step of `step_count` before which ISW estimates its masks, or 0 for other methods."""
        return min(round((self.mask_after or 0) * step_count), step_count - 1)


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The weights of the segmentation losses and regularisers, and the user's own objectives."""

    objectives: Mapping[str, Mapping[str, Any]]  # Constructor arguments by import path.
    class_balance: float  # class_weight = pixel_count ** -class_balance, normalised.
    dice_weight: float
    aux_weight: float
    consistency_weight: float
    feature_distance_weight: float


@dataclass(frozen=True, kw_only=True)
class DistillationConfig:
    """Settings for learning from a teacher: the model `teacher` or, in self-training, a moving average."""

    teacher: str | None  # Path of the teacher model.
    teacher_weight: float
    teacher_feature_weight: float
    styles: int  # Number of strongly augmented views per crop.
    unlabelled: str | None  # Path of unlabelled images or videos.
    unlabelled_share: float  # Fraction of the samples drawn from `unlabelled` in distillation.
    pseudo_label_weight: float
    class_mix: float  # Probability that labelled pixels are pasted onto an unlabelled crop.
    ema_horizon: float  # The moving average's time constant, as a fraction of the steps.

    @property
    def is_self_training(self) -> bool:
        """Whether the network labels the `unlabelled` images itself."""
        return bool(self.unlabelled and not self.teacher)
