"""The rules that derive the automatic settings from the data, the device and the time budget.

The device's speed is nominal, or measured by `training/throughput.py` if a CPU run has a time limit and no
`backbone`. The step count is measured afterwards, in `training/step_count.py`.
"""

import math
from dataclasses import replace
from statistics import median
from typing import Literal, NamedTuple

from robustseg.config.inputs import ComputeCapacity, DatasetStats
from robustseg.config.schema import AUTO, WEIGHTS_KEYWORDS, UserConfig, choose_value
from robustseg.config.sections import ModelConfig, OptimizerConfig
from robustseg.config.structure_thickness import (
    has_thin_foreground,
    log_detail_head,
    log_lowered_resize,
    log_raised_resize,
    lower_resize,
    raise_resize,
    warn_about_erased_classes,
)
from robustseg.formats.sizes import MIN_INPUT_PIXELS, compute_input_size
from robustseg.models.backbones.base import BackboneSpec
from robustseg.models.registry import get_backbone_spec, get_head_class

DEFAULT_MINUTES = 30  # The time limit of a run that sets neither `steps` nor `minutes`.

# Thresholds of the compute budget in floating-point operations. A step of dinov2-base takes 3e11, and two
# cores with AMX do 1e14 in 3 minutes.
_BASE_BACKBONE_BUDGET, _LONG_RUN_BUDGET, _FULL_SIZE_BUDGET = 4e13, 5e14, 5e16
_LARGE_BACKBONE_MIN_BYTES = 15e9
_TRAINING_BYTES_PER_PIXEL = 6000  # An upper bound for dinov2-large and ResNet-101, with their weights.
_MAX_DEVICE_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 64

# A ViT patch, or an undilated last stage, is too coarse for the thin structures in a small image.
_UPSCALE_AREA_FACTOR = 1.5**2
_MAX_PIXELS, _MAX_FULL_SIZE_PIXELS = 600_000, 1_000_000  # Attention's cost is quadratic in the pixel count.
_MIN_CROP = 32
_MIN_IMAGE_TO_CROP_AREA = 1.8  # A smaller image would leave much of a downscaled crop as padding.

# AdamW: lr = _ADAMW_LR * min(1, _LR_REFERENCE_STEPS / steps) ** (1 / 3), and backbone_lr = lr * ratio.
_ADAMW_LR, _LR_REFERENCE_STEPS, _SGD_LR = 2e-3, 250, 0.01
_LORA_LR_RATIO, _TRANSFORMER_LR_RATIO, _CNN_LR_RATIO = 1 / 4, 1 / 40, 1 / 10
_SELF_TRAINING_LR_FACTOR = 0.5  # It keeps the network close to its EMA teacher.

# The default step count covers each pixel _EPOCH_COUNT times and draws _CROPS_PER_CLASS crops per class.
_EPOCH_COUNT, _CROPS_PER_CLASS = 2, 100
_MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS = 300, 40_000


class InputSizes(NamedTuple):
    """The values of the keys `resize`, `crop` and `batch_size`."""

    resize: int | None
    crop: int
    batch_size: int


def resolve_model_and_sizes(
    user_config: UserConfig, dataset_stats: DatasetStats, capacity: ComputeCapacity, log_reasons: bool = False
) -> tuple[ModelConfig, InputSizes]:
    """Return the model and the sizes in `user_config`, or ones that suit `dataset_stats` and `capacity`.

    With `log_reasons`, it logs each choice that follows from the thickness of the labelled structures.
    """
    model, budget = resolve_model(user_config, capacity), _compute_flop_budget(user_config, capacity)
    spec, resize = get_backbone_spec(model.backbone), user_config.resize
    if resize is AUTO:
        crop = choose_value(user_config.crop, _get_max_crop(budget))
        resize = _resolve_resize(model, crop, dataset_stats, budget, log_reasons)
    if log_reasons:
        warn_about_erased_classes(resize, dataset_stats)
    if user_config.head is AUTO and spec.detail_head and has_thin_foreground(resize, dataset_stats):
        model = replace(model, head=spec.detail_head)
        if log_reasons:
            log_detail_head(spec.detail_head, resize, dataset_stats)
    return model, _resolve_input_sizes(user_config, model, resize, dataset_stats, capacity)


def resolve_model(user_config: UserConfig, capacity: ComputeCapacity) -> ModelConfig:
    """Return the model section of `user_config`, with a backbone and a fine-tuning mode for `capacity`.

    An automatic head is the backbone's default here. `resolve_model_and_sizes` may replace it.
    """
    budget, head = _compute_flop_budget(user_config, capacity), choose_value(user_config.head, None)
    backbone = choose_value(user_config.backbone, _select_backbone(user_config.weights, budget, capacity))
    spec = get_backbone_spec(backbone)
    tune = user_config.tune if user_config.tune is not AUTO else _select_finetuning_mode(user_config, spec)
    trainable_fraction = 1 if tune == "all" else 1 / 2 if budget < _LONG_RUN_BUDGET else 2 / 3
    return ModelConfig(
        backbone=backbone,
        head=head,
        weights=user_config.weights,
        tune=tune,
        blocks=choose_value(user_config.blocks, max(1, round(trainable_fraction * spec.block_count))),
        freeze_norms=choose_value(user_config.freeze_norms, _should_freeze_norms(user_config, spec)),
        last_stage_gain=user_config.last_stage_gain,
        rank=user_config.rank,
        head_dropout=user_config.head_dropout,
    )


def resolve_optimizer(user_config: UserConfig, model: ModelConfig, step_count: int) -> OptimizerConfig:
    """Return the optimiser section of `user_config`, with learning rates for `model` and `step_count`."""
    layer_decay: float = 1
    if user_config.optimiser == "sgd":
        lr = backbone_lr = choose_value(user_config.lr, _SGD_LR)
        weight_decay = 5e-4
    else:
        scaled_lr = _ADAMW_LR * min(1, _LR_REFERENCE_STEPS / step_count) ** (1 / 3)
        if user_config.is_self_training:
            scaled_lr *= _SELF_TRAINING_LR_FACTOR
        lr = choose_value(user_config.lr, _round_lr(scaled_lr))
        backbone_lr, weight_decay = _round_lr(lr * _get_backbone_lr_ratio(model)), 0.05
        if (
            model.weights != "none"
            and model.tune == "all"
            and get_backbone_spec(model.backbone).is_transformer
        ):
            layer_decay = 0.8
    return OptimizerConfig(
        optimiser=user_config.optimiser,
        lr=lr,
        backbone_lr=choose_value(user_config.backbone_lr, backbone_lr),
        layer_decay=choose_value(user_config.layer_decay, layer_decay),
        momentum=user_config.momentum,
        weight_decay=choose_value(user_config.weight_decay, weight_decay),
        clip=user_config.clip,
        average=user_config.average,
    )


def compute_default_step_count(dataset_stats: DatasetStats, sizes: InputSizes) -> int:
    """Return the step count for `dataset_stats` at `sizes`, before the limit of `DEFAULT_MINUTES` applies."""
    total_pixels = sum(dataset_stats.source_sizes) * dataset_stats.compute_mean_pixel_count(sizes.resize)
    crops_per_epoch = total_pixels / sizes.crop**2
    crop_count = max(_EPOCH_COUNT * crops_per_epoch, _CROPS_PER_CLASS * len(dataset_stats.classes))
    return min(max(round(crop_count / sizes.batch_size), _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)


def _resolve_input_sizes(
    user_config: UserConfig,
    model: ModelConfig,
    resize: int | None,
    dataset_stats: DatasetStats,
    capacity: ComputeCapacity,
) -> InputSizes:
    spec, budget = get_backbone_spec(model.backbone), _compute_flop_budget(user_config, capacity)
    is_full_size = budget >= _FULL_SIZE_BUDGET
    short_side = median(min(compute_input_size(size, resize)) for size in dataset_stats.image_sizes)
    max_crop = min(short_side, _get_max_crop(budget))
    crop = spec.max_stride * max(int(max_crop // spec.max_stride), math.ceil(_MIN_CROP / spec.max_stride))

    min_batch_size = 2 * capacity.process_count * user_config.accumulate  # Batch norm needs two images.
    crop = choose_value(user_config.crop, crop)
    if capacity.device_memory:
        batch_size = _compute_gpu_batch_size(crop, capacity)
    else:
        batch_size = 8 if is_full_size or not spec.is_transformer else 4
    return InputSizes(resize, crop, choose_value(user_config.batch_size, max(batch_size, min_batch_size)))


def _compute_gpu_batch_size(crop: int, capacity: ComputeCapacity) -> int:
    """Return a power of two for each GPU that fits its memory. A small batch would leave a GPU idle."""
    crop_count = capacity.device_memory / (_TRAINING_BYTES_PER_PIXEL * crop**2)
    device_batch_size = 2 ** int(math.log2(min(max(crop_count, 1), _MAX_DEVICE_BATCH_SIZE)))
    return min(device_batch_size * capacity.process_count, _MAX_BATCH_SIZE)


def _compute_flop_budget(user_config: UserConfig, capacity: ComputeCapacity) -> float:
    device_count = capacity.process_count if capacity.device_memory else 1  # CPU processes share the cores.
    return device_count * capacity.flops * 60 * (user_config.minutes or DEFAULT_MINUTES)


def _get_max_crop(flop_budget: float) -> int:
    return 518 if flop_budget >= _FULL_SIZE_BUDGET else 224 if flop_budget < _LONG_RUN_BUDGET else 308


def _resolve_resize(
    model: ModelConfig, crop: int, dataset_stats: DatasetStats, flop_budget: float, log_reasons: bool
) -> int | None:
    default_resize = _compute_default_resize(model, dataset_stats, flop_budget)
    if (resize := raise_resize(default_resize, dataset_stats)) != default_resize:
        if log_reasons:
            log_raised_resize(resize, default_resize, dataset_stats)
    elif get_backbone_spec(model.backbone).is_transformer:
        min_resize = round(_MIN_IMAGE_TO_CROP_AREA * max(crop, _get_max_crop(flop_budget)) ** 2)
        resize = lower_resize(default_resize, min_resize, dataset_stats)
        if log_reasons and resize != default_resize:
            log_lowered_resize(resize, default_resize, dataset_stats)
    return resize


def _compute_default_resize(model: ModelConfig, dataset_stats: DatasetStats, flop_budget: float) -> int:
    """Return the automatic `resize` for structures that are neither thin nor thick."""
    pixel_count = median(map(math.prod, dataset_stats.image_sizes))
    head_class = get_head_class(model.backbone, model.head)
    if get_backbone_spec(model.backbone).is_transformer or head_class.prefers_upscaled_input:
        pixel_count *= _UPSCALE_AREA_FACTOR
    max_pixels = _MAX_FULL_SIZE_PIXELS if flop_budget >= _FULL_SIZE_BUDGET else _MAX_PIXELS
    return round(min(max(pixel_count, MIN_INPUT_PIXELS), max_pixels))


def _select_backbone(weights: str, flop_budget: float, capacity: ComputeCapacity) -> str:
    if weights not in WEIGHTS_KEYWORDS:  # A weights file fits one size, whatever the budget.
        return "dinov2-base"
    if flop_budget >= _FULL_SIZE_BUDGET and capacity.device_memory >= _LARGE_BACKBONE_MIN_BYTES:
        return "dinov2-large"
    return "dinov2-small" if flop_budget < _BASE_BACKBONE_BUDGET else "dinov2-base"


def _select_finetuning_mode(
    user_config: UserConfig, spec: BackboneSpec
) -> Literal["all", "last", "adapters"]:
    limits_blocks = user_config.blocks is not AUTO
    if spec.supports_lora and (limits_blocks or user_config.weights != "none"):
        return "adapters"
    return "last" if limits_blocks else "all"


def _should_freeze_norms(user_config: UserConfig, spec: BackboneSpec) -> bool:
    """Return whether the pretrained batch norm statistics stay valid during training.

    They generalise to unseen domains better than the source domain's, but only while the features stay close
    to the pretrained ones. Inserted norm layers and SGD's high learning rate move them too far.
    """
    inserts_norms = (
        spec.supports_norm_layers and user_config.method != "baseline" and user_config.after_norm != "blend"
    )
    shifts_features = inserts_norms or user_config.optimiser == "sgd"
    return user_config.weights != "none" and not shifts_features and not spec.is_transformer


def _get_backbone_lr_ratio(model: ModelConfig) -> float:
    if model.weights == "none":
        return 1
    if model.tune == "adapters":
        return _LORA_LR_RATIO
    return _TRANSFORMER_LR_RATIO if get_backbone_spec(model.backbone).is_transformer else _CNN_LR_RATIO


def _round_lr(lr: float) -> float:
    """Round to two significant digits."""
    return float(f"{lr:.2g}")
