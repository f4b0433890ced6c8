"""Validation of options and arguments as they are parsed, so that a mistake never waits for torch's import.

The checks are those of the public functions, which repeat them. None of their modules imports torch.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from robustseg.errors import UserError, require_at_least

type Callback = Callable[[typer.Context, Any], Any]


def validate_with(check: Callable[[Any], object] | str) -> Callback:
    """Return a typer callback that passes each value of its parameter to `check`, which raises `UserError`.

    `check` may be an import path, `module:function`, which `--help` and completion then do not import.
    """

    def validate_value(context: typer.Context, value: Any) -> Any:
        if value is not None and not context.resilient_parsing:
            for item in value if isinstance(value, list | tuple) else [value]:
                (pkgutil.resolve_name(check) if isinstance(check, str) else check)(item)
        return value

    return validate_value


def validate_minimum(name: str, minimum: int) -> Callback:
    """Return a typer callback that refuses a value of the argument `name` that is less than `minimum`."""
    return validate_with(lambda value: require_at_least(name, value, minimum))


def require_dataset(path: Path) -> None:
    """Raise `UserError` unless `path` is a DATA argument with a valid config."""
    if ":" not in path.name:  # Otherwise it may end in a benchmark's variant.
        require_path(path)  # Before the import of every annotation format.
    from robustseg.data.locate import resolve_dataset

    resolve_dataset(path)


def require_model_or_export(path: Path) -> None:
    """Raise `UserError` unless `path` is a model directory, a finished run or an ONNX file."""
    from robustseg.formats.hub import download_if_on_hub
    from robustseg.formats.metadata import find_model_directory

    path = download_if_on_hub(path)
    if not (path.suffix.lower() == ".onnx" and path.is_file()):
        find_model_directory(path)


def require_path(path: Path) -> None:
    """Raise `UserError` unless `path` is an existing file or directory."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")


def require_valid_resize(resize: str) -> None:
    """Raise `UserError` unless `load` accepts `resize`."""
    from robustseg.inference.options import InferenceOptions

    InferenceOptions.from_arguments(resize=resize)


def split_setting(setting: str) -> tuple[str, str]:
    """Return the key and the value in `setting`, KEY=VALUE. Raise `UserError` for an unknown key."""
    from robustseg.config.schema import check_keys

    key, separator, value = map(str.strip, setting.partition("="))
    if not separator:
        raise UserError(f"--set {setting} has no value. Write KEY=VALUE without spaces, as in steps=600.")
    check_keys([key])
    return key, value


def require_valid_settings(recipe: str | None, overrides: dict[str, str]) -> None:
    """Raise `UserError` if `recipe` with `overrides` has an invalid value, except a backbone or a head."""
    from robustseg.config.loader import load_user_config

    load_user_config(recipe, overrides, check_registry=False)


validate_data = validate_with(require_dataset)
validate_model = validate_with("robustseg.formats.metadata:find_model_directory")
