"""`TrainConfig`: the resolved settings of a run, in one section for each component.

The field names of a section are the keys in `docs/recipes.md`. The sections that lower layers consume are
defined beside their consumers, in `objectives/config.py` and `transforms/config.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from robustseg.config.schema import UserConfig
from robustseg.objectives.config import DistillationConfig, LossConfig, WhiteningConfig
from robustseg.transforms.config import DataConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network, its initial weights, and which of its parameters are trained."""

    backbone: str
    head: str | None  # None selects the backbone's default head.
    weights: str
    tune: Literal["all", "last", "adapters"]  # Fine-tuning mode; "adapters" is LoRA.
    blocks: int  # Number of trainable blocks, counted from the last.
    freeze_norms: bool
    last_stage_gain: float  # Initial scale of the last stage's residual branches.
    rank: int  # LoRA rank.
    head_dropout: float


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimiser and its peak learning rates."""

    optimiser: Literal["adamw", "sgd"]
    lr: float
    backbone_lr: float
    layer_decay: float  # Learning-rate factor from each backbone block to the preceding one.
    momentum: float
    weight_decay: float
    clip: float  # Maximum gradient norm, or 0 for no clipping.
    average: float  # Final fraction of the run over which the weights are averaged.


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The step count and the learning-rate schedule."""

    minutes: float | None  # The time budget from which `steps` was computed, if there is one.
    steps: int
    revisions: Mapping[int, int]  # New total step count by the step at which it applies.
    warmup: float
    lr_power: float


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Options that affect how a run executes, but not what it computes."""

    device: str  # The device type, such as "cpu" or "cuda".
    precision: str
    accumulate: int  # Gradient accumulation steps.
    workers: int | None  # If None, the data loader of each node sizes its pool by that node's cores.
    cache_gb: float | None  # If None, the data loader of each node sizes its cache by that node's memory.
    log_every: int
    checkpoint_every: int
    checkpoint_minutes: float


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a run, with a concrete value for every automatic key."""

    model: ModelConfig
    whitening: WhiteningConfig
    loss: LossConfig
    distillation: DistillationConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    data: DataConfig
    runtime: RuntimeConfig
    user_config: UserConfig = field(repr=False)  # The config from which the sections were resolved.

    @property
    def mask_step(self) -> int:
        """The step before which ISW estimates its covariance masks, or 0 for other methods."""
        return self.whitening.compute_mask_step(self.schedule.steps)

    def to_dict(self) -> dict[str, Any]:
        """Return the flat settings that `recipe.yaml`, `run.json` and `model.json` store.

        They reproduce the run on any machine, so they have `steps` in place of `minutes`, and the runtime
        options as the user gave them.
        """
        sections = self.model, self.whitening, self.loss, self.distillation, self.optimizer, self.schedule
        return flatten_sections(self.user_config, *sections, self.data)


def flatten_sections(user_config: UserConfig, *sections: object) -> dict[str, Any]:
    """Return `user_config.to_dict()` with the values in `sections` filled in, and without `minutes`."""
    values = {key: value for section in sections for key, value in vars(section).items()}
    values |= {"minutes": None, "sites": list(values["sites"])}
    return user_config.model_copy(update=values).to_dict()
