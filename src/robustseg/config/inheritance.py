"""The settings that a run inherits from the base model that it fine-tunes, and from its teacher."""

from pathlib import Path
from typing import Any

from robustseg.config.augmentation import DEFAULT_HUE
from robustseg.config.resolve import NORM_KINDS_BY_METHOD
from robustseg.config.schema import WEIGHTS_KEYWORDS, UserConfig
from robustseg.errors import UserError, format_setting
from robustseg.formats.metadata import (
    Architecture,
    ModelMetadata,
    find_model_directory,
    is_model_path,
    read_metadata,
)
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.formats.validation import validate_content
from robustseg.models.registry import get_backbone_spec
from robustseg.objectives.config import Method

# Self-training continues on the base model's own data, so it keeps the sizes and the geometric augmentation.
_SELF_TRAINING_INHERITED_KEYS = ("crop", "scale", "rotation", "vertical_flip", "see_through")


def find_base_model(weights: str) -> Path | None:
    """Return the directory of the robustseg model that `weights` names, or None for other weights."""
    path = Path(weights).expanduser()
    return find_model_directory(path) if weights not in WEIGHTS_KEYWORDS and is_model_path(path) else None


def find_teacher_model(teacher: str) -> Path:
    """Return the model directory that the `teacher` setting names."""
    return find_model_directory(Path(teacher).expanduser())


def read_source_models(weights: str, teacher: str | None) -> list[ModelMetadata]:
    """Return the metadata of the base model in `weights` and then of `teacher`, where there is one."""
    directories = [find_base_model(weights), find_teacher_model(teacher) if teacher else None]
    return [read_metadata(directory) for directory in directories if directory]


def apply_inherited_settings(user_config: UserConfig) -> UserConfig:
    """Return `user_config` with the settings of its base model and its teacher for keys that are not set."""
    if user_config.is_self_training:
        find_model_directory(Path(user_config.weights).expanduser())  # Raises for any other weights.
    if base_directory := find_base_model(user_config.weights):
        user_config = _inherit_from_base_model(user_config, base_directory)
    if user_config.teacher:
        teacher_recipe = StoredRecipe.from_metadata(read_metadata(find_teacher_model(user_config.teacher)))
        user_config = user_config.with_defaults(**_get_augmentation_limits(teacher_recipe))
    return user_config


def _inherit_from_base_model(user_config: UserConfig, directory: Path) -> UserConfig:
    """Inherit the architecture and the input size. Raise `UserError` for another backbone or head."""
    metadata, explicit = read_metadata(directory), user_config.get_explicit_settings()
    architecture, recipe = metadata.architecture, StoredRecipe.from_metadata(metadata)
    if (backbone := explicit.get("backbone", architecture.backbone)) != architecture.backbone:
        raise UserError(
            f"Cannot fine-tune '{directory}': it has backbone='{architecture.backbone}', but "
            f"backbone='{backbone}' was requested. Add {format_setting('backbone', architecture.backbone)}."
        )
    default_head = get_backbone_spec(backbone).default_head
    inherited_head = None if architecture.head == default_head else architecture.head
    if (head := explicit.get("head", inherited_head) or default_head) != architecture.head:
        raise UserError(
            f"Cannot fine-tune '{directory}': it has head='{architecture.head}', but head='{head}' was "
            f"requested. Add {format_setting('head', inherited_head or 'none')}."
        )
    method = recipe.method or _infer_method(architecture)
    inherited = {"backbone": backbone, "method": method, "head": inherited_head, "resize": metadata.resize}
    inherited |= _get_augmentation_limits(recipe)
    if user_config.is_self_training:
        stored = metadata.recipe or {}
        inherited |= {key: stored[key] for key in _SELF_TRAINING_INHERITED_KEYS if key in stored}
    if not recipe.freeze_norms:  # Its training has overwritten the pretrained batch norm statistics.
        inherited["freeze_norms"] = False
    if (sites := list(architecture.norms) or recipe.sites) and explicit.get("method") != "baseline":
        inherited["sites"] = sites
    if architecture.after_norm and explicit.get("method", method) == method:
        inherited["after_norm"] = architecture.after_norm
    return validate_content(UserConfig, inherited | explicit, f"Fine-tuning {directory}")


def _infer_method(architecture: Architecture) -> Method:
    """Return the most likely method of a model that stores no recipe, from its norm layers."""
    for method, norm_kind in NORM_KINDS_BY_METHOD.items():
        if norm_kind in architecture.norms.values():
            return method
    return "isw" if architecture.norms else "baseline"


def _get_augmentation_limits(recipe: StoredRecipe) -> dict[str, Any]:
    """Return `flip` and `hue` where they are below the defaults, which would then confuse its classes."""
    limits: dict[str, Any] = {}
    if recipe.flip is False:
        limits["flip"] = False
    if recipe.hue is not None and recipe.hue < DEFAULT_HUE:
        limits["hue"] = recipe.hue
    return limits
