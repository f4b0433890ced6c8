"""Extracting the label entries from a JSON, JSON Lines or YAML document."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from robustseg.errors import UserError, require_file
from robustseg.formats.json_files import parse_json
from robustseg.formats.text_files import read_text
from robustseg.formats.yaml_files import YAML_SUFFIXES, read_yaml

JSON_SUFFIXES = (".json", ".jsonl")

_MAX_BYTES = 10_000_000
# Keys whose value contains the labels, in order of preference.
_LABEL_KEYS = ("id2label", "label2id", "names", "class_names", "classes", "labels", "categories")
_YAML_LABEL_KEY_REGEX = re.compile(
    rf"^({'|'.join(_LABEL_KEYS)}):\s*?($|[\[{{])", re.IGNORECASE | re.MULTILINE
)


class LabelEntry(NamedTuple):
    """One label of a document, as a table row."""

    cells: dict[str, str]  # By column title.
    list_index: int | None = None  # None for an item of a mapping.


def read_label_entries(path: Path) -> list[LabelEntry] | None:
    """Return the labels in the document at `path`, or None if it must be read as lines of text."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        content = _read_first_json_value(path)
    elif suffix not in YAML_SUFFIXES:
        return None
    elif _YAML_LABEL_KEY_REGEX.search(read_text(path, _MAX_BYTES)):
        content = read_yaml(path)
    else:
        return _read_flat_yaml(path)
    if entries := _extract_entries(content):
        return entries
    raise UserError(
        f"{path} contains no labels. Write a list of names, or an object of names and values, at the top "
        f"level or under one of these keys: {', '.join(_LABEL_KEYS)}."
    )


def _read_flat_yaml(path: Path) -> list[LabelEntry] | None:
    """Return None for lines that YAML rejects or misreads, such as `road:128,64,128` and `road: #804080`."""
    with suppress(UserError):
        if "" not in (content := read_yaml(path)).values():
            return _extract_entries(content)
    return None


def _read_first_json_value(path: Path) -> object:
    """Return the content of a JSON file, or the first line of JSON Lines, such as a manifest's header."""
    require_file(path)
    with path.open("rb") as file:
        data = (file.readline if path.suffix.lower() == ".jsonl" else file.read)(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MAX_BYTES:,} bytes. Check the path.")
    return parse_json(data, path)


def _extract_entries(content: object) -> list[LabelEntry] | None:
    if isinstance(content, list):
        return [_convert_list_item(index, item) for index, item in enumerate(content)]
    if not isinstance(content, dict):
        return None
    values_by_key = {str(key).lower(): value for key, value in content.items()}
    for key in _LABEL_KEYS:
        if isinstance(labels := values_by_key.get(key), list | dict):
            return _extract_entries(labels)
    return [LabelEntry(_convert_mapping_item(str(key), value)) for key, value in content.items()]


def _convert_list_item(index: int, item: object) -> LabelEntry:
    cells = _format_cells(item) if isinstance(item, dict) else {"name": _format_cell(item)}
    return LabelEntry(cells, index)


def _convert_mapping_item(key: str, value: object) -> dict[str, str]:
    is_id_key = bool(re.fullmatch(r"-?\d+", key))
    if isinstance(value, dict):
        return _format_cells(value) | {"id" if is_id_key else "name": key}
    text = _format_cell(value)
    if is_id_key and isinstance(value, str):
        return {"id": key, "name": text}
    if key.startswith("#"):
        return {"colour": key, "name": text}
    return {"name": key, "colour" if re.search(r"[#,\s]", text) else "id": text}


def _format_cells(item: dict[object, object]) -> dict[str, str]:
    return {"name" if key == "title" else str(key): _format_cell(value) for key, value in item.items()}


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).strip()
