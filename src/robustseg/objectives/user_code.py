"""Importing user-defined objectives and transforms by import path (`file.py:name`, `module:name`)."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, create_model

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.validation import validate_content


def import_object(import_path: str) -> Any:
    """Return the object that `import_path` names. A `.py` file is executed again on every call."""
    if import_path.endswith(".py"):
        raise UserError(f"The import path '{import_path}' has no object name. Write `{import_path}:Name`.")
    location, _, name = import_path.rpartition(":")
    is_file = location.endswith(".py")
    if not location or (is_file and not Path(location).is_file()):
        raise UserError(
            f"The import path '{import_path}' names no file. Write `file.py:Name` or `package.module:Name`."
        )
    try:
        module = _execute_file(Path(location).resolve()) if is_file else importlib.import_module(location)
    except ImportError as error:
        raise UserError(f"{location} cannot be imported: {error}.") from None
    namespace = vars(module)
    if name not in namespace:
        public_names = [key for key in namespace if not key.startswith("_")]
        raise UserError(f"{location} has no '{name}'. {suggest_choice(name, public_names)}")
    return namespace[name]


def find_code_files(import_paths: Iterable[str]) -> list[Path]:
    """Return the source file of each of `import_paths`. Values without a colon are skipped."""
    files = []
    for location in filter(None, (path.rpartition(":")[0] for path in import_paths)):
        if location.endswith(".py"):
            files.append(Path(location))
        elif location in sys.modules:  # A notebook has no file, and a script also holds unrelated code.
            file = location != "__main__" and getattr(sys.modules[location], "__file__", None)
            files += [Path(file)] if file else []
        else:
            spec = importlib.util.find_spec(location)
            files.append(Path(spec.origin or location if spec else location))
    return files


def convert_arguments(
    function: Callable[..., object], settings: Mapping[str, object], import_path: str, skipped_count: int = 0
) -> dict[str, Any]:
    """Return `settings` converted to the parameter types of `function`, the object at `import_path`.

    Its first `skipped_count` parameters are not settings. An unknown or missing one raises `UserError`.
    """
    parameters = list(inspect.signature(function, eval_str=True).parameters.items())[skipped_count:]
    fields: dict[str, Any] = {
        name: (_infer_type(parameter), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, protected_namespaces=())
    schema = create_model("Settings", __config__=model_config, **fields)
    return dict(validate_content(schema, settings, import_path))


def _infer_type(parameter: inspect.Parameter) -> object:
    """Return the annotation of `parameter`, or else the type of its default, or else `Any`."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return Any if parameter.default in (parameter.empty, None) else type(parameter.default)


def _execute_file(file: Path) -> ModuleType:
    module_name = f"robustseg_user_{file.stem}"
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:  # As for a script, so that it can import its sibling modules.
        sys.path.append(str(file.parent))
    # Compile the source, because the bytecode cache misses an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
