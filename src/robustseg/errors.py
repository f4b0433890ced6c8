"""`UserError`, and helpers that format its messages."""

import os
import shlex
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Self

_DEPLOY_PACKAGES = ("nncf", "onnx", "onnxruntime", "onnxscript", "openvino")
_MAX_UNGROUPED_COUNT = 3
# An environment variable, so that the threads and worker processes of a command inherit it.
_CLI_WORDING_VARIABLE = "ROBUSTSEG_CLI_WORDING"
# These arguments take a list. Their flags take one item, and are repeated.
_FLAG_NAMES = {"baselines": "baseline", "formats": "format", "methods": "method", "targets": "target"}


class UserError(Exception):
    """Invalid input. The message names the file, the value and the fix; the CLI prints no traceback."""


class LocatedMessage(str):
    """An error message about `location`, such as a file. `group_errors` merges those of the same `cause`."""

    location: str
    cause: str

    def __new__(cls, message: str, location: object = "", cause: str = "") -> Self:
        instance = super().__new__(cls, message)
        instance.location, instance.cause = str(location), cause
        return instance


@contextmanager
def use_cli_wording() -> Iterator[None]:
    """Make messages name command-line flags, and not Python arguments, in this process and its children."""
    is_outermost = _CLI_WORDING_VARIABLE not in os.environ
    os.environ[_CLI_WORDING_VARIABLE] = "1"
    try:
        yield
    finally:
        if is_outermost:
            del os.environ[_CLI_WORDING_VARIABLE]


def select_wording(*, cli: str, python: str) -> str:
    """Return `cli` while a command runs, and otherwise `python`. Call it when the message is built."""
    return cli if _CLI_WORDING_VARIABLE in os.environ else python


def format_argument(name: str, value: object = None) -> str:
    """Return the argument `name` of a public function, with `value`, as the user would write it.

    | Call | CLI | Python |
    |---|---|---|
    | `format_argument("class_map")` | `--class-map` | `class_map`, in backticks |
    | `format_argument("overwrite", True)` | `--overwrite` | `overwrite=True` |
    | `format_argument("device", "cpu")` | `--device cpu` | `device='cpu'` |
    """
    flag = "--" + _FLAG_NAMES.get(name, name).replace("_", "-")
    if value is None:
        return select_wording(cli=flag, python=f"`{name}`")
    cli = flag if value is True else f"{flag} {shlex.quote(str(value))}"
    return select_wording(cli=cli, python=_format_keyword_argument(name, value))


def format_setting(key: str, value: object) -> str:
    """Return the override of the recipe key `key`: `--set key=value` in the CLI, `key='value'` in Python."""
    return select_wording(
        cli=f"--set {key}={shlex.quote(str(value))}", python=_format_keyword_argument(key, value)
    )


def get_settings_label() -> str:
    """Return the name under which the user passes overrides of recipe keys."""
    return select_wording(cli="--set", python="keyword arguments")


def _format_keyword_argument(name: str, value: object) -> str:
    return f"{name}={(os.fspath(value) if isinstance(value, Path) else value)!r}"


def require_file(path: Path) -> None:
    """Raise `UserError` unless `path` is an existing file."""
    if not path.is_file():
        raise UserError(f"{path} does not exist or is not a file. Check the path.")


def require_at_least(name: str, value: int | None, minimum: int) -> None:
    """Raise `UserError` if `value`, that of the argument `name`, is less than `minimum`. None is valid."""
    if value is not None and value < minimum:
        raise UserError(f"{format_argument(name)} must be at least {minimum}; got {value}.")


def suggest_choice(value: str, choices: Iterable[str], max_count: int = 1) -> str:
    """Return a sentence that names up to `max_count` of `choices` near `value`, or all if none is close."""
    choices = list(choices)
    if matches := get_close_matches(value, choices, n=max_count):
        return f"Did you mean {' or '.join(f"'{match}'" for match in matches)}?"
    return f"Choose from: {', '.join(choices)}."


def format_truncated_list(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Return the first `limit` of `items` joined by `separator`, followed by the count of the rest."""
    entries = [str(item) for item in items[:limit]]
    if len(items) > limit:
        entries.append(f"and {len(items) - limit:,} more")
    return separator.join(entries)


def group_errors(errors: Iterable[object]) -> list[str]:
    """Return the distinct messages of `errors`. Many of one `cause` become one, with their count."""
    groups: dict[object, list[str]] = {}
    for message in dict.fromkeys(error if isinstance(error, str) else str(error) for error in errors):
        key = (message.cause,) if isinstance(message, LocatedMessage) else message
        groups.setdefault(key, []).append(message)
    messages: list[str] = []
    for group in groups.values():
        if len(group) <= _MAX_UNGROUPED_COUNT:
            messages += map(str, group)
            continue
        locations = [message.location for message in group[1:] if isinstance(message, LocatedMessage)]
        other_locations = format_truncated_list(locations, _MAX_UNGROUPED_COUNT, "; ")
        messages.append(f"{group[0]} This error occurs {len(group):,} times, also for {other_locations}.")
    return messages


def combine_errors(errors: Sequence[object]) -> UserError:
    """Return one `UserError` whose message lists `errors`, so that the user can fix them together."""
    errors = group_errors(errors)
    if len(errors) == 1:
        return UserError(errors[0])
    return UserError(
        f"{len(errors):,} problems:\n  " + format_truncated_list(errors, limit=20, separator="\n  ")
    )


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `UserError` that says what to install.

    An installation may lack the `deploy` extra or, on an edge device, torch. User code may import anything.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        importer, line_number = [
            (frame, line_number)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__package__") != "importlib"
        ][-1]
        is_own_import = str(importer.f_globals.get("__name__")).partition(".")[0] == "robustseg"
        if not is_own_import and package not in _DEPLOY_PACKAGES:
            raise UserError(
                f"{importer.f_code.co_filename}, line {line_number}: {error}. "
                "Install the package that provides this module, or correct the import."
            ) from None
        # robustseg is on no package index, so `pip install robustseg` could fetch an unrelated package.
        fix = (
            f"It belongs to the extra [deploy]. Run: pip install {' '.join(_DEPLOY_PACKAGES)}"
            if package in _DEPLOY_PACKAGES
            else "Install robustseg's clone or wheel without --no-deps, as in: pip install ."
        )
        raise UserError(f"{package} is not installed. {fix}") from None
