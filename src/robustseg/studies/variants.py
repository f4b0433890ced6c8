"""The training config of each variant of a study. A variant is one entry of the study's `runs`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustseg.config.inheritance import apply_inherited_settings
from robustseg.config.loader import load_user_config, merge_settings, resolve_relative_paths
from robustseg.config.presets import recipes
from robustseg.config.schema import METHOD_KEYS, METHOD_SETTINGS, UserConfig
from robustseg.errors import UserError, get_settings_label
from robustseg.formats.paths import PathLike
from robustseg.studies.schema import Study
from robustseg.training.config_check import check_config


def load_variant_configs(
    study: Study, study_path: PathLike, base_directory: Path, overrides: Mapping[str, Any]
) -> dict[str, UserConfig]:
    """Return the validated config of each variant of `study`, with `overrides` applied.

    Relative paths are resolved against `base_directory`. Error messages name the study by `study_path`.
    """
    configs = {}
    for variant in study.runs:
        try:
            configs[variant] = _load_variant_config(study, variant, base_directory, overrides)
        except UserError as error:
            message = str(error).replace(f"{get_settings_label()}: ", "")
            raise UserError(f"{study_path}, run '{variant}': {message}") from None
    used_keys = {key for config in configs.values() for key in METHOD_SETTINGS[config.method]}
    if unused_keys := (METHOD_KEYS - used_keys) & {*study.settings, *overrides}:
        raise UserError(
            f"{study_path}: no run has a method with the setting '{min(unused_keys)}'. Remove it."
        )
    return configs


def _load_variant_config(
    study: Study, variant: str, base_directory: Path, overrides: Mapping[str, Any]
) -> UserConfig:
    shared_settings = resolve_relative_paths(study.settings, base_directory)
    variant_settings = resolve_relative_paths(study.runs[variant], base_directory)
    settings = merge_settings(merge_settings(shared_settings, variant_settings), overrides)
    settings.pop("baseline", None)
    recipe_name = str(settings.pop("recipe", ""))
    recipe_source: PathLike | None = None
    if recipe_name:
        recipe_source = recipe_name if recipe_name in recipes() else base_directory / recipe_name

    # The method may come from the recipe or from the base model, so it is determined first.
    general_settings = {key: value for key, value in settings.items() if key not in METHOD_KEYS}
    method = apply_inherited_settings(load_user_config(recipe_source, general_settings)).method
    # A shared method-specific setting applies only to the variants whose method has that setting.
    inapplicable_keys = METHOD_KEYS - METHOD_SETTINGS[method].keys() - variant_settings.keys()
    settings = {key: value for key, value in settings.items() if key not in inapplicable_keys}
    config = apply_inherited_settings(load_user_config(recipe_source, settings | {"method": method}))
    if ":" in str(config.head):
        raise UserError("a study cannot have a custom head. Train and evaluate that model separately.")
    if config.is_set("seed"):
        raise UserError("each run is trained with all of the study's `seeds`. Remove `seed`.")
    check_config(config)
    return config
