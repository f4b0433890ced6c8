"""`UserConfig`: the flat settings that a user can give, with their types, ranges and defaults."""

import operator
import os
from collections.abc import Iterable
from enum import Enum
from fractions import Fraction
from functools import reduce
from typing import Annotated, Any, Final, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    field_validator,
    model_validator,
)

from robustseg.errors import UserError, get_settings_label, suggest_choice
from robustseg.formats.metadata import AfterNorm
from robustseg.formats.sizes import PixelCount
from robustseg.formats.validation import parse_list
from robustseg.objectives.config import Method

# The keys of each method, with their defaults. None stands for no value, or one that resolution computes.
METHOD_SETTINGS: dict[Method, dict[str, Any]] = {
    "baseline": {},
    "ibn": {"sites": None},
    "sw": {"sites": None},
    "iternorm": {"sites": None},
    "iw": {"sites": None, "after_norm": None, "whitening_weight": 0.8},
    "irw": {"sites": None, "after_norm": None, "whitening_weight": 0.6, "margin": 1 / 64},
    "isw": {
        "sites": None,
        "after_norm": None,
        "whitening_weight": 0.6,
        "twin": "jitter+blur",
        "clusters": 3,
        "insensitive": 1,
        "cluster_over": "all",
        "mask_after": 0.1161,
        "mask_trials": None,
        "mask_images": None,
    },
}
METHOD_KEYS = frozenset(key for settings in METHOD_SETTINGS.values() for key in settings)
# Runtime options affect how a run executes but not what it computes, so they may change when it resumes.
RUNTIME_KEYS = frozenset(
    {
        "device",
        "precision",
        "accumulate",
        "workers",
        "cache_gb",
        "log_every",
        "checkpoint_every",
        "checkpoint_minutes",
    }
)
# These keys name code to execute, so their values always come from the caller and never from a stored run.
CODE_KEYS = frozenset({"objectives", "transforms", "twin"})
IMPORT_TABLE_KEYS = ("objectives", "transforms")  # Each maps import paths to their settings.
# These keys name files that a run reads again when it resumes. The manifest identifies them by content hash.
DISTILLATION_PATH_KEYS = frozenset({"teacher", "unlabelled"})
WEIGHTS_KEYWORDS = ("none", "pretrained")  # Values of `weights` that are never paths.
DEFAULT_LORA_RANK = 16
# The validation context that accepts any `backbone` and `head`, because the model registry imports torch.
SKIP_REGISTRY: Final = "skip_registry"
_KEYS_BY_SYNONYM = {"learning_rate": "lr", "imgsz": "resize", "image_size": "resize", "model": "backbone"}
_EPOCH_KEYS = ("epochs", "epoch", "max_epochs", "num_epochs", "n_epochs")  # As other libraries name it.


class Auto(Enum):
    """The value of a key that resolution derives from the data, the device and the time budget."""

    AUTO = "auto"


AUTO: Final = Auto.AUTO


def choose_value[T](user_value: T | Auto, automatic_value: T) -> T:
    """Return `user_value`, or `automatic_value` if the former is `AUTO`."""
    return automatic_value if isinstance(user_value, Auto) else user_value


def normalize_import_table(table: object) -> object:
    """Return `table` as a dict of settings by import path. It may also be one path or a list of them.

    A class or a function stands for its import path.
    """
    entries = [table] if isinstance(table, str) or callable(table) else table
    if isinstance(entries, list) and all(isinstance(path, str) or callable(path) for path in entries):
        return {_get_import_path(path): {} for path in entries if path}
    if isinstance(entries, dict):
        return {_get_import_path(path): settings or {} for path, settings in entries.items()}
    return entries


def _get_import_path(entry: Any) -> object:
    if not callable(entry):
        return entry
    if not getattr(entry, "__qualname__", "<").isidentifier():
        raise ValueError(
            f"{entry!r} is not a class or a function at the top level of a module or a notebook. Pass one, "
            "with any settings, as in {MyObjective: {'weight': 0.5}}."
        )
    return f"{entry.__module__}:{entry.__qualname__}"


def _parse_fraction(value: object) -> object:
    try:
        return float(Fraction(value)) if isinstance(value, str) and "/" in value else value
    except ZeroDivisionError:
        return value


def _remove_auto(union: object) -> Any:
    return reduce(operator.or_, [member for member in get_args(union) if member is not Auto])


# "auto" in the input is dropped before validation, so `AUTO` occurs only as a default. Validating against the
# other members of the union keeps `Auto` out of pydantic's error messages.
type Automatic[T] = Annotated[
    T | Auto, GetPydanticSchema(lambda union, handler: handler(_remove_auto(union)))
]
Count = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, BeforeValidator(_parse_fraction), Field(ge=0, le=1)]
ScaleFactor = Annotated[float, Field(ge=0.05, le=20)]


class UserConfig(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The settings from a preset, a file and overrides. `docs/recipes.md` documents each key.

    Training components do not take this type. They take a section of the resolved `TrainConfig`.
    """

    backbone: Automatic[str] = AUTO
    head: Automatic[str | None] = AUTO  # None is the backbone's default head.
    weights: str = "pretrained"
    tune: Automatic[Literal["all", "last", "adapters"]] = AUTO
    blocks: Automatic[Annotated[int, Field(ge=0)]] = AUTO
    freeze_norms: Automatic[bool] = AUTO
    last_stage_gain: Proportion = 1
    rank: Annotated[Count, Field(le=256)] = DEFAULT_LORA_RANK
    head_dropout: Annotated[Proportion, Field(lt=1)] = 0.5

    method: Method = "baseline"
    sites: Annotated[list[str], Field(min_length=1)] | None = None
    after_norm: AfterNorm | None = None
    whitening_weight: NonNegative | None = None
    margin: Proportion | None = None
    twin: str | None = None
    clusters: Annotated[int, Field(ge=2, le=100)] | None = None
    insensitive: Count | None = None
    cluster_over: Literal["all", "triangle"] | None = None
    mask_after: Annotated[Proportion, Field(lt=1)] | None = None
    mask_trials: Annotated[Count, Field(le=100)] | None = None
    mask_images: Count | None = None
    objectives: dict[str, dict[str, Any]] = {}  # Constructor arguments by import path.

    class_balance: Proportion = 0.25
    dice_weight: NonNegative = 1
    aux_weight: NonNegative = 0
    consistency_weight: NonNegative = 0
    feature_distance_weight: NonNegative = 0

    teacher: str | None = None
    teacher_weight: NonNegative = 3
    teacher_feature_weight: NonNegative = 5
    styles: Annotated[int, Field(ge=0, le=16)] = 1
    unlabelled: str | None = None
    unlabelled_share: Annotated[Proportion, Field(lt=1)] = 0.4
    pseudo_label_weight: NonNegative = 1
    class_mix: Proportion = 0.5
    ema_horizon: Annotated[Proportion, Field(gt=0)] = 0.5

    minutes: Annotated[float, Field(gt=0, le=100_000)] | None = None
    steps: Automatic[Count] = AUTO
    revisions: dict[Count, Count] = {}  # New total step count by the step at which a timed run adopted it.
    batch_size: Automatic[Annotated[int, Field(le=4096)]] = AUTO
    optimiser: Literal["adamw", "sgd"] = "adamw"
    lr: Automatic[Annotated[float, Field(gt=0)]] = AUTO
    backbone_lr: Automatic[NonNegative] = AUTO
    layer_decay: Automatic[Annotated[Proportion, Field(gt=0)]] = AUTO
    warmup: Proportion = 0.05
    lr_power: NonNegative = 0.9
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Automatic[NonNegative] = AUTO
    clip: NonNegative = 1
    average: Proportion = 0
    seed: Annotated[int, Field(ge=0)] = 304

    resize: Automatic[PixelCount | None] = AUTO  # None keeps each image's native size.
    crop: Automatic[Annotated[int, Field(ge=32, le=8192)]] = AUTO
    scale: tuple[ScaleFactor, ScaleFactor] = (0.6, 1.6)
    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    flip: Automatic[bool] = AUTO
    vertical_flip: bool = False
    jitter: Proportion = 0.4
    hue: Automatic[Annotated[float, Field(ge=0, le=0.5)]] = AUTO
    blur: bool = True
    weather: Proportion = 0.25
    see_through: Proportion = 0
    transforms: dict[str, dict[str, Any]] = {}  # Arguments by import path.
    rare_classes: Proportion = 0.8
    class_uniform: Proportion = 0

    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    accumulate: Count = 1
    workers: Annotated[Count, Field(le=256)] | None = None
    cache_gb: NonNegative | None = None
    log_every: Count = 10
    checkpoint_every: Count = 1000
    checkpoint_minutes: Annotated[float, Field(gt=0)] = 5

    @model_validator(mode="before")
    @classmethod
    def _parse_text_values(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Convert the forms in which values are typed on a command line or in YAML."""
        if epoch_key := next((key for key in settings if key in _EPOCH_KEYS), None):
            raise ValueError(_describe_unknown_key(epoch_key))
        settings = {
            key: value for key, value in settings.items() if key not in AUTOMATIC_KEYS or value != AUTO.value
        }
        for key, value in settings.items():
            if key in _NULLABLE_KEYS and value in ("null", "none", "auto", "~"):
                settings[key] = None
            elif key in ("sites", "scale") and isinstance(value, str):
                settings[key] = parse_list(value)
            elif key in IMPORT_TABLE_KEYS:
                settings[key] = normalize_import_table(value)
            elif isinstance(value, os.PathLike):
                settings[key] = os.fspath(value)
        if any(settings.get(key) is not None for key in METHOD_KEYS):
            settings.setdefault("method", "isw")
        return settings

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, backbone: str, info: ValidationInfo) -> str:
        if info.context == SKIP_REGISTRY:
            return backbone
        from robustseg.models.registry import validate_backbone_name

        try:
            return validate_backbone_name(backbone.removeprefix("timm/"))
        except UserError as error:
            raise ValueError(str(error)) from None

    @field_validator("head")
    @classmethod
    def _validate_head(cls, head: str | None, info: ValidationInfo) -> str | None:
        if head is None or ":" in head or info.context == SKIP_REGISTRY:  # `train` resolves an import path.
            return head
        from robustseg.models.registry import validate_head_name

        try:
            return validate_head_name(head)
        except UserError as error:
            raise ValueError(str(error)) from None

    @field_validator("batch_size")
    @classmethod
    def _validate_batch_size(cls, batch_size: int) -> int:
        if batch_size < 2:
            raise ValueError(
                f"{batch_size} is too small for the batch norm after global pooling. Set it to 2 or more."
            )
        return batch_size

    @field_validator("scale", mode="before")
    @classmethod
    def _validate_scale_length(cls, scale: object) -> object:
        if not isinstance(scale, list | tuple) or len(scale) != 2:
            raise ValueError(
                f"expected a minimum and a maximum factor, such as 0.5,2, or 1,1 for no scaling; got {scale}."
            )
        return scale

    @field_validator("scale")
    @classmethod
    def _validate_scale_order(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] > scale[1]:
            raise ValueError(f"{list(scale)} must give the smaller factor first.")
        return scale

    @field_validator("class_uniform")
    @classmethod
    def _validate_class_uniform(cls, fraction: float) -> float:
        if 0 < fraction < 0.01:
            raise ValueError(f"{fraction} is too small a fraction to sample. Set it to 0, or at least 0.01.")
        return fraction

    @model_validator(mode="after")
    def _validate_method_settings(self) -> Self:
        for key in sorted(get_inapplicable_keys(self.method)):
            if getattr(self, key) is not None:
                methods = ", ".join(method for method, settings in METHOD_SETTINGS.items() if key in settings)
                raise ValueError(
                    f"'{key}' is a setting of {methods}; got method='{self.method}'. "
                    f"Remove `{key}`, or set `method`."
                )
        insensitive = self.insensitive or METHOD_SETTINGS["isw"]["insensitive"]
        if insensitive >= (clusters := self.clusters or METHOD_SETTINGS["isw"]["clusters"]):
            raise ValueError(
                "`insensitive` must be less than `clusters`, or nothing is whitened; "
                f"got insensitive={insensitive} and clusters={clusters}."
            )
        return self

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        step_count = self.steps
        for step, revised_step_count in sorted(self.revisions.items()):
            if step_count is AUTO or step >= min(step_count, revised_step_count):
                raise ValueError(
                    f"revisions={self.revisions} do not fit `steps`. A timed run writes `revisions` for its "
                    "own step count; remove the key."
                )
            step_count = revised_step_count
        if self.minutes and self.is_set("steps"):
            raise ValueError(
                f"minutes={self.minutes:g} and steps={self.steps} both give the run's length. Set only one."
            )
        return self

    @model_validator(mode="after")
    def _validate_distillation(self) -> Self:
        if self.is_self_training and self.weights in WEIGHTS_KEYWORDS:
            raise ValueError(
                "`unlabelled` images need a teacher, or a trained model in `weights`, to label them. "
                "Use `distill` or `adapt`."
            )
        return self

    @property
    def is_self_training(self) -> bool:
        """Whether the model in `weights` labels the `unlabelled` images itself."""
        return bool(self.unlabelled and not self.teacher)

    @property
    def import_paths(self) -> list[str]:
        """The import paths of the user's own code in `objectives`, `transforms` and `twin`."""
        return [path for path in (*self.objectives, *self.transforms, self.twin or "") if ":" in path]

    def is_set(self, key: str) -> bool:
        """Return whether `key` has an explicit value, as opposed to its default."""
        return key in self.model_fields_set

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the keys that have an explicit value, with their values."""
        return self.model_dump(exclude_unset=True)

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy that has the values in `defaults` for the keys that are not set."""
        return self.model_copy(update={key: value for key, value in defaults.items() if not self.is_set(key)})

    def with_method_defaults(self) -> Self:
        """Return a copy that has the default of `method` for each of its keys that is None."""
        defaults = METHOD_SETTINGS[self.method]
        return self.model_copy(update={key: defaults[key] for key in defaults if getattr(self, key) is None})

    def to_dict(self) -> dict[str, Any]:
        """Return every key that applies to `method` with its JSON value, which is "auto" for `AUTO`."""
        unresolved_keys = AUTOMATIC_KEYS - self.model_fields_set
        values = self.model_dump(mode="json", exclude=set(unresolved_keys))
        inapplicable_keys = get_inapplicable_keys(self.method)
        return {key: values.get(key, AUTO.value) for key in ALL_KEYS if key not in inapplicable_keys}


ALL_KEYS = tuple(UserConfig.model_fields)
AUTOMATIC_KEYS = frozenset(key for key, field in UserConfig.model_fields.items() if field.default is AUTO)
_NULLABLE_KEYS = {key for key, field in UserConfig.model_fields.items() if field.default is None} | {
    "head",
    "resize",
}


def get_inapplicable_keys(method: Method) -> frozenset[str]:
    """Return the keys of other methods that `method` does not have."""
    return METHOD_KEYS.difference(METHOD_SETTINGS[method])


def check_keys(keys: Iterable[str]) -> None:
    """Raise `UserError` if one of `keys`, which come from `--set`, is not a config key."""
    for key in keys:
        if key not in ALL_KEYS:
            raise UserError(f"{get_settings_label()}: {_describe_unknown_key(key)}")


def _describe_unknown_key(key: str) -> str:
    if key in _EPOCH_KEYS:
        return (
            f"unknown key '{key}'. A run draws random crops, so its length is `steps`, the number of "
            "batches, or `minutes`, a time budget."
        )
    if key in _KEYS_BY_SYNONYM:
        return f"unknown key '{key}'. Did you mean '{_KEYS_BY_SYNONYM[key]}'?"
    return f"unknown key '{key}'. {suggest_choice(key, ALL_KEYS, max_count=3)}"
