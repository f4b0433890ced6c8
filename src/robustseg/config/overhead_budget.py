"""Sizing the work outside the training steps: ISW's mask estimation, validation and embedding statistics.

Costs are counted in pixels rather than seconds, so that a run does the same work on any machine. The unit is
the forward and backward pass over one pixel of a training crop.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from robustseg.config.sections import TrainConfig
from robustseg.dataloading.loader import count_window_pixels
from robustseg.evaluation.drift import MIN_FIT_IMAGES
from robustseg.formats.scale import MAX_SAMPLE_SIDE
from robustseg.models.registry import get_backbone_spec

OVERHEAD_FRACTION = 0.08  # Of the training cost. Mask estimation and validation each get this much.
MIN_VALIDATION_IMAGES = 20

# Per image pixel: the augmented view, both views through the early layers, and their covariances.
_MASK_ESTIMATION_COST = 0.8
_VALIDATION_COST = 0.5
# A transformer's steps backpropagate through only part of it, and attention costs more on whole images.
_TRANSFORMER_COST_FACTOR = 2.5

_MAX_MASK_TRIALS, _MAX_IMAGES_PER_TRIAL = 10, 500  # The paper's values.
_MIN_IMAGES_PER_TRIAL = 4
_MIN_VALIDATION_ROUNDS, _MAX_VALIDATION_ROUNDS, _MAX_VALIDATION_IMAGES = 3, 20, 500
_MIN_DRIFT_IMAGES, _MAX_DRIFT_IMAGES = 16, 300
_MIN_SCALE_WINDOWS, _MAX_SCALE_WINDOWS = 64, 512
# The minimum image counts fall for images of more pixels, or of 2.5 times fewer with a transformer.
_MAX_PIXELS_AT_MIN_COUNT = 2_500_000
_FINAL_VALIDATION_FRACTION = 0.2  # Of the training time.
_UNTIMED_SECONDS_PER_STEP, _MAX_UNTIMED_SECONDS = 10, 300


@dataclass(frozen=True)
class ValidationPlan:
    """When a run validates, and on how many images."""

    steps: frozenset[int]  # Always includes the last step.
    image_count: int  # Size of the subset on which the best model is selected.


def plan_mask_estimation(
    backbone: str,
    training_pixel_count: int,
    source_sizes: Sequence[int],
    pixels_per_image: float,
    *,
    trial_count: int | None = None,
    images_per_trial: int | None = None,
) -> tuple[int, int]:
    """Return ISW's trial count and its image count per trial and source.

    `trial_count` and `images_per_trial` are the user's values, if any. The others fit the overhead budget of
    training `backbone` on crops of `training_pixel_count` pixels in total, with sources of `source_sizes`
    images of `pixels_per_image` pixels.
    """
    image_cost = _compute_image_cost(backbone, _MASK_ESTIMATION_COST, pixels_per_image)
    images_per_source = int(OVERHEAD_FRACTION * training_pixel_count / image_cost) // len(source_sizes)
    budgeted_count = max(images_per_source // (trial_count or 1), _MIN_IMAGES_PER_TRIAL)
    image_count = min(images_per_trial or min(budgeted_count, _MAX_IMAGES_PER_TRIAL), max(source_sizes))
    return trial_count or min(max(images_per_source // image_count, 1), _MAX_MASK_TRIALS), image_count


def get_mask_estimation_cost(config: TrainConfig, source_count: int, pixels_per_image: float) -> float:
    """Return the cost of ISW's mask estimation, in training steps of `config`.

    The data has `source_count` sources, with images of `pixels_per_image` pixels.
    """
    image_count = (config.whitening.mask_trials or 0) * (config.whitening.mask_images or 0) * source_count
    backbone = config.model.backbone
    pixel_count = count_window_pixels(pixels_per_image, get_backbone_spec(backbone).is_transformer)
    image_cost = _compute_image_cost(backbone, _MASK_ESTIMATION_COST, pixel_count)
    return image_count * image_cost / (config.data.batch_size * config.data.crop**2)


def plan_validation(config: TrainConfig, available_count: int, pixels_per_image: float) -> ValidationPlan:
    """Return the plan of `config` for `available_count` validation images of `pixels_per_image` pixels."""
    step_count = config.schedule.steps
    budgeted_count = _count_budgeted_images(config, _VALIDATION_COST, pixels_per_image)
    min_count = max(_scale_min_count(config, MIN_VALIDATION_IMAGES, pixels_per_image), 1)
    image_count = _count_selection_images(budgeted_count, min_count, available_count)
    round_count = min(max(budgeted_count // image_count, 1), _MAX_VALIDATION_ROUNDS, step_count)
    if config.distillation.is_self_training:  # The source's score does not select a model for the target.
        round_count = 1
    steps = frozenset(step_count * (index + 1) // round_count for index in range(round_count))
    return ValidationPlan(steps, image_count)


def count_legacy_selection_images(config: TrainConfig, available_count: int, pixels_per_image: float) -> int:
    """Return the subset size behind the best score in a checkpoint of version 0.1.0, which omits it.

    `config`, `available_count` and `pixels_per_image` are those of `plan_validation`.
    """
    budgeted_count = _count_budgeted_images(config, _VALIDATION_COST, pixels_per_image)
    return _count_selection_images(budgeted_count, min(max(budgeted_count, 1), 8), available_count)


def get_final_validation_seconds(training_seconds: float, step_count: int, is_timed: bool) -> float:
    """Return the final validation's time limit after `step_count` steps that took `training_seconds`.

    `is_timed` says whether `minutes` is set. The selection subset is scored regardless of the limit.
    """
    min_seconds = 0 if is_timed else min(_UNTIMED_SECONDS_PER_STEP * step_count, _MAX_UNTIMED_SECONDS)
    return max(_FINAL_VALIDATION_FRACTION * training_seconds, min_seconds)


def get_embedding_cost_ratio(config: TrainConfig) -> float:
    """Return the cost of the drift embedding of `config`'s backbone, as a fraction of a forward pass."""
    return get_backbone_spec(config.model.backbone).embedding_depth


def count_drift_images(config: TrainConfig, available_count: int, pixels_per_image: float) -> int:
    """Return how many of `available_count` training images of `pixels_per_image` pixels to embed.

    The model's drift statistics are fitted on them. They get half of the overhead budget of `config`.
    The result is 0 if the images are so large that too few fit.
    """
    pixel_cost = 2 * _VALIDATION_COST * get_embedding_cost_ratio(config)
    budgeted_count = _count_budgeted_images(config, pixel_cost, pixels_per_image)
    min_count = _scale_min_count(config, _MIN_DRIFT_IMAGES, pixels_per_image)
    if max(budgeted_count, min_count) < MIN_FIT_IMAGES:
        return 0
    min_count = min(min_count, config.schedule.steps)  # Keeps a dry run of a few steps fast.
    return min(max(budgeted_count, min_count), available_count, _MAX_DRIFT_IMAGES)


def count_scale_windows(config: TrainConfig) -> int:
    """Return the number of windows on which a run of `config` fits the model's scale statistics."""
    pixel_cost = 4 * _VALIDATION_COST * get_embedding_cost_ratio(config)  # A quarter of the overhead budget.
    budgeted_count = _count_budgeted_images(config, pixel_cost, MAX_SAMPLE_SIDE**2)
    return min(max(budgeted_count, _MIN_SCALE_WINDOWS), _MAX_SCALE_WINDOWS)


def _compute_image_cost(backbone: str, pixel_cost: float, pixels_per_image: float) -> float:
    factor = _TRANSFORMER_COST_FACTOR if get_backbone_spec(backbone).is_transformer else 1
    return pixel_cost * factor * pixels_per_image


def _scale_min_count(config: TrainConfig, min_count: int, pixels_per_image: float) -> int:
    """Return `min_count`, reduced so that its cost does not grow with `pixels_per_image`. It may be 0."""
    image_cost = _compute_image_cost(config.model.backbone, 1, pixels_per_image)
    return min(min_count, int(min_count * _MAX_PIXELS_AT_MIN_COUNT / image_cost))


def _count_budgeted_images(config: TrainConfig, pixel_cost: float, pixels_per_image: float) -> int:
    image_cost = _compute_image_cost(config.model.backbone, pixel_cost, pixels_per_image)
    budget = OVERHEAD_FRACTION * config.schedule.steps * config.data.batch_size * config.data.crop**2
    return int(budget / image_cost)


def _count_selection_images(budgeted_count: int, min_count: int, available_count: int) -> int:
    image_count = max(budgeted_count // _MIN_VALIDATION_ROUNDS, min_count)
    return min(image_count, available_count, _MAX_VALIDATION_IMAGES)
