"""Loading a `UserConfig` from a preset or a YAML file, with overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustseg.config.presets import get_preset_paths
from robustseg.config.schema import (
    DISTILLATION_PATH_KEYS,
    IMPORT_TABLE_KEYS,
    METHOD_KEYS,
    SKIP_REGISTRY,
    WEIGHTS_KEYWORDS,
    UserConfig,
    normalize_import_table,
)
from robustseg.errors import UserError, get_settings_label, suggest_choice
from robustseg.formats.paths import PathLike
from robustseg.formats.validation import validate_content
from robustseg.formats.yaml_files import read_yaml

_RUN_LENGTH_KEYS = frozenset({"steps", "minutes"})


def load_user_config(
    source: PathLike | None = None,
    overrides: Mapping[str, object] | None = None,
    *,
    check_registry: bool = True,
) -> UserConfig:
    """Return the config in the preset or YAML file `source`, or the defaults, with `overrides` applied.

    Without `check_registry`, any `backbone` and `head` are accepted, and torch is not imported.
    """
    context = None if check_registry else SKIP_REGISTRY
    settings = {} if source is None else _read_settings(source)
    validate_content(UserConfig, settings, source, context)  # So that an error in the file names the file.
    settings = _apply_overrides(settings, overrides or {})
    return validate_content(UserConfig, settings, get_settings_label(), context)


def recipe(source: PathLike, **settings: object) -> dict[str, Any]:
    """Return every setting of a preset or a config file.

    Args:
        source: The name of a preset, or the path of a YAML file.
        **settings: Overrides of its keys.

    Returns:
        The value of each key that applies to the config's `method`. A value is "auto" if it is derived from
        the data, the device and the time budget when a run starts.

    Raises:
        UserError: If `source` does not exist, or a key or a value is invalid.
    """
    return load_user_config(source, settings).with_method_defaults().to_dict()


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Return `settings` updated with `overrides`. An override of `steps` or `minutes` replaces both."""
    dropped_keys = _RUN_LENGTH_KEYS | {"revisions"} if _RUN_LENGTH_KEYS & overrides.keys() else frozenset()
    return {key: value for key, value in settings.items() if key not in dropped_keys} | dict(overrides)


def resolve_relative_paths(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the `settings` of a YAML file in `directory`, with their paths joined to `directory`."""

    def resolve_import_path(path: object) -> object:
        return str(directory.resolve() / path) if isinstance(path, str) and ".py:" in path else path

    resolved = dict(settings)
    for key in {"twin", "head"} & settings.keys():
        resolved[key] = resolve_import_path(settings[key])
    for key in IMPORT_TABLE_KEYS:
        if isinstance(table := normalize_import_table(settings.get(key)), dict):
            resolved[key] = {resolve_import_path(path): values for path, values in table.items()}
    for key in (DISTILLATION_PATH_KEYS | {"weights"}) & settings.keys():
        is_keyword = key == "weights" and str(settings[key]) in WEIGHTS_KEYWORDS
        if not is_keyword and (path := directory / str(settings[key])).exists():
            resolved[key] = str(path)
    return resolved


def _read_settings(source: PathLike) -> dict[str, Any]:
    """Return the settings in `source`, applied on top of the preset that its `recipe` key names."""
    presets = get_preset_paths()
    path = presets.get(source, Path(source)) if isinstance(source, str) else Path(source)
    if not path.is_file():
        raise UserError(f"'{source}' is neither a file nor a preset. {suggest_choice(str(source), presets)}")
    settings = resolve_relative_paths(read_yaml(path), path.parent)
    if (base_preset := settings.pop("recipe", None)) is None:
        return settings
    if str(base_preset) not in presets:
        raise UserError(
            f"{path}: recipe='{base_preset}' is not a preset. {suggest_choice(str(base_preset), presets)}"
        )
    return _apply_overrides(_read_settings(base_preset), settings)


def _apply_overrides(settings: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Merge like `merge_settings`. If `overrides` changes `method`, drop the previous method's keys."""
    if overrides.get("method", method := settings.get("method", "isw")) != method:
        settings = {key: value for key, value in settings.items() if key not in METHOD_KEYS}
    return merge_settings(settings, overrides)
