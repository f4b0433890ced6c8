"""Resolving a `UserConfig` to a `TrainConfig`.

`resolve_config` derives every setting that depends on the data and the device. The step count may have to be
measured on the model that those settings define, so the settings that depend on it are completed afterwards:

    untimed_config = resolve_config(user_config, dataset_stats, device_info)
    config = untimed_config.with_steps(step_count)
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from robustseg.config.augmentation import resolve_flip_and_hue
from robustseg.config.auto_values import (
    InputSizes,
    compute_default_step_count,
    resolve_model_and_sizes,
    resolve_optimizer,
)
from robustseg.config.inputs import ComputeCapacity, DatasetStats, DeviceInfo
from robustseg.config.overhead_budget import plan_mask_estimation
from robustseg.config.schema import AUTO, UserConfig, choose_value
from robustseg.config.sections import (
    ModelConfig,
    RuntimeConfig,
    ScheduleConfig,
    TrainConfig,
    flatten_sections,
)
from robustseg.errors import UserError
from robustseg.formats.metadata import Architecture, NormKind
from robustseg.models.registry import (
    create_architecture,
    get_backbone_spec,
    get_default_sites,
    list_backbone_names,
    resolve_backbone_variant,
    validate_sites,
)
from robustseg.objectives.config import DistillationConfig, LossConfig, Method, WhiteningConfig
from robustseg.transforms.config import DataConfig

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# The methods that consist of a norm layer. The whitening methods insert a plain instance norm.
NORM_KINDS_BY_METHOD: dict[Method, NormKind] = {
    "ibn": "instance_affine",
    "sw": "switchable",
    "iternorm": "iternorm",
}


@dataclass(frozen=True, kw_only=True)
class UntimedConfig:
    """The resolved settings that do not depend on the step count. They suffice to build the model."""

    architecture: Architecture
    model: ModelConfig
    loss: LossConfig
    distillation: DistillationConfig
    data: DataConfig
    runtime: RuntimeConfig
    steps: int | None  # The user's step count, or None if it has to be measured.
    minutes: float | None
    default_step_count: int  # The upper limit of a measured step count if `minutes` is None.
    source_sizes: tuple[int, ...]
    pixels_per_image: float  # The mean over the training images, after resizing.
    user_config: UserConfig = field(repr=False)

    def with_steps(self, step_count: int) -> TrainConfig:
        """Return the complete config, with learning rates and a mask estimate sized for `step_count`."""
        user_config = self.user_config
        return TrainConfig(
            model=self.model,
            whitening=_resolve_whitening(
                user_config, self.model, self.data, step_count, self.source_sizes, self.pixels_per_image
            ),
            loss=self.loss,
            distillation=self.distillation,
            optimizer=resolve_optimizer(user_config, self.model, step_count),
            schedule=_build_section(ScheduleConfig, user_config, steps=step_count),
            data=self.data,
            runtime=self.runtime,
            user_config=user_config,
        )


def resolve_config(
    user_config: UserConfig, dataset_stats: DatasetStats, device_info: DeviceInfo
) -> UntimedConfig:
    """Return the settings of `user_config`, with its automatic keys derived.

    They are derived from `dataset_stats` and `device_info`. Keys with an explicit value keep it, so a stored
    config resolves to itself. `UntimedConfig.with_steps` completes the result.
    """
    model, sizes = resolve_model_and_sizes(user_config, dataset_stats, device_info, log_reasons=True)
    flip_and_hue = resolve_flip_and_hue(user_config, dataset_stats, sizes.resize)
    return UntimedConfig(
        architecture=resolve_architecture(
            user_config.with_defaults(backbone=model.backbone, head=model.head)
        ),
        model=model,
        loss=_build_section(LossConfig, user_config),
        distillation=_build_section(DistillationConfig, user_config),
        data=_build_section(DataConfig, user_config, **sizes._asdict(), **flip_and_hue._asdict()),
        runtime=_build_section(
            RuntimeConfig, user_config, device=device_info.device_type, precision=device_info.precision
        ),
        steps=None if user_config.steps is AUTO else user_config.steps,
        minutes=user_config.minutes,
        default_step_count=compute_default_step_count(dataset_stats, sizes),
        source_sizes=tuple(dataset_stats.source_sizes),
        pixels_per_image=dataset_stats.compute_mean_pixel_count(sizes.resize),
        user_config=user_config,
    )


def resolve_architecture(user_config: UserConfig) -> Architecture:
    """Return the architecture that the `backbone`, `head` and `method` of `user_config` define.

    `backbone` must be set. Raise `UserError` if it does not support the head, the method or the sites.
    """
    if user_config.backbone is AUTO:
        raise UserError("backbone='auto' is resolved only when a run starts. Set it to a backbone's name.")
    backbone = resolve_backbone_variant(user_config.backbone, user_config.weights)
    method = user_config.method
    head = choose_value(user_config.head, None)
    after_norm = user_config.after_norm
    sites = resolve_sites(user_config, user_config.backbone)
    validate_sites(backbone, sites, head)
    if get_backbone_spec(backbone).supports_norm_layers:
        norms = dict.fromkeys(sites, NORM_KINDS_BY_METHOD.get(method, "instance"))
        return create_architecture(backbone, head, norms, after_norm)
    if after_norm or method in NORM_KINDS_BY_METHOD:
        setting = f"after_norm='{after_norm}'" if after_norm else f"method='{method}'"
        supported = ", ".join(list_backbone_names(lambda spec: spec.supports_norm_layers))
        raise UserError(
            f"{setting} inserts norm layers, which needs one of the paper's backbones ({supported}); "
            f"got backbone='{backbone}'."
        )
    return create_architecture(backbone, head)


def resolve_sites(user_config: UserConfig, backbone: str) -> list[str]:
    """Return the `sites` of `user_config`, or the defaults of `backbone`. The baseline method has none."""
    if user_config.method == "baseline":
        return []
    return user_config.sites or get_default_sites(backbone, choose_value(user_config.head, None))


def pin_capacity_settings(
    user_config: UserConfig, dataset_stats: DatasetStats, capacity: ComputeCapacity
) -> UserConfig:
    """Return `user_config` with every key that depends on `capacity` set explicitly, for `dataset_stats`.

    The result trains the same model on any device, which lets a study's runs share several machines.
    """
    model, sizes = resolve_model_and_sizes(user_config, dataset_stats, capacity)
    return user_config.with_defaults(
        backbone=model.backbone,
        head=model.head,
        tune=model.tune,
        blocks=model.blocks,
        freeze_norms=model.freeze_norms,
        **sizes._asdict(),
    )


def get_nominal_settings(
    user_config: UserConfig, dataset_stats: DatasetStats, capacity: ComputeCapacity
) -> dict[str, Any]:
    """Return the flat settings of `user_config` for `dataset_stats` and `capacity`, for use in fingerprints.

    Nothing is measured: an automatic `steps` is the default step count, and an automatic `flip` or `hue`
    stays "auto".
    """
    model, sizes = resolve_model_and_sizes(user_config, dataset_stats, capacity)
    step_count = choose_value(user_config.steps, compute_default_step_count(dataset_stats, sizes))
    pixels_per_image = dataset_stats.compute_mean_pixel_count(sizes.resize)
    return flatten_sections(
        user_config.with_defaults(steps=step_count, **sizes._asdict()),
        model,
        _resolve_whitening(
            user_config, model, sizes, step_count, dataset_stats.source_sizes, pixels_per_image
        ),
        resolve_optimizer(user_config, model, step_count),
    )


def _resolve_whitening(
    user_config: UserConfig,
    model: ModelConfig,
    sizes: DataConfig | InputSizes,
    step_count: int,
    source_sizes: Sequence[int],
    pixels_per_image: float,
) -> WhiteningConfig:
    resolved: dict[str, object] = {"sites": tuple(resolve_sites(user_config, model.backbone))}
    if user_config.method == "isw":
        resolved["mask_trials"], resolved["mask_images"] = plan_mask_estimation(
            model.backbone,
            step_count * sizes.batch_size * sizes.crop**2,
            source_sizes,
            pixels_per_image,
            trial_count=user_config.mask_trials,
            images_per_trial=user_config.mask_images,
        )
    return _build_section(WhiteningConfig, user_config.with_method_defaults(), **resolved)


def _build_section[Section: DataclassInstance](
    section_class: type[Section], user_config: UserConfig, **resolved: object
) -> Section:
    """Return a section with the `resolved` values, and those of `user_config` for its other fields."""
    values = {field.name: getattr(user_config, field.name) for field in fields(section_class)} | resolved
    assert AUTO not in values.values(), f"{section_class.__name__} has an unresolved key"
    return section_class(**values)
