"""Class maps, which rename and merge classes so that a model can be scored on data with other class names."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.class_names import find_common_spellings, match_class_names, normalize_class_name
from robustseg.formats.paths import PathLike
from robustseg.formats.text_rows import TextRow, read_rows
from robustseg.formats.yaml_files import YAML_SUFFIXES, read_yaml

ClassMapSource = PathLike | Mapping[str, object]

IGNORED_CLASS = "ignore"

_HEADER_PATTERN = re.compile(
    r"(\b|_)(old|from|source|src|original|model|class|label|name)(\b|_)", re.IGNORECASE
)
_OLD_COLUMN_PATTERN = re.compile(r"(old|from|source|src|original)(class|label)?(name)?")
_NEW_COLUMN_PATTERN = re.compile(r"(new|to|target|dst)(class|label)?(name)?")
_MAX_HEADER_ROWS = 4


def read_class_map(source: ClassMapSource, class_lists: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the new name, or IGNORED_CLASS, of each class in `class_lists` that `source` names.

    `source` is a mapping, a YAML or JSON file, or a two-column table. Its names match in any spelling.
    """
    spellings = find_common_spellings(class_lists)

    def find_classes(name: str) -> list[str]:
        (common_spelling,) = match_class_names([name], list(spellings.values()))
        return [class_name for class_name, spelling in spellings.items() if spelling == common_spelling]

    def is_ignore_keyword(name: str) -> bool:
        """Other spellings, such as `Ignore`, are the keyword too, unless a class has that name."""
        is_variant = normalize_class_name(name).removesuffix(".") == IGNORED_CLASS
        return name == IGNORED_CLASS or (is_variant and not find_classes(name))

    source_name = "class_map" if isinstance(source, Mapping) else source
    if isinstance(source, Mapping):
        entries = list(_parse_mapping(source, source_name, is_ignore_keyword))
    elif Path(source).suffix.lower() in (*YAML_SUFFIXES, ".json"):
        entries = list(_parse_mapping(read_yaml(Path(source)), source_name, is_ignore_keyword))
    else:
        entries = list(_read_table(Path(source), find_classes))
    exact_names = {old_name for old_name, _ in entries} & spellings.keys()
    class_map: dict[str, str] = {}
    for old_name, new_name in entries:
        if not (matches := find_classes(old_name)):
            raise UserError(
                f"{source_name}: neither the model nor the data has a class '{old_name}'. "
                + suggest_choice(old_name, spellings)
            )
        new_name = IGNORED_CLASS if is_ignore_keyword(new_name) else new_name
        for name in matches:
            if name != old_name and {name, old_name} <= exact_names:
                continue  # Each of the two spellings has its own entry.
            if class_map.setdefault(name, new_name) != new_name:
                raise UserError(
                    f"{source_name}: '{name}' is mapped to both '{class_map[name]}' and '{new_name}'. "
                    "Remove one entry."
                )
    if not class_map and not isinstance(source, Mapping):
        raise UserError(f"{source_name} has no entries. Add lines with an old class name and its new name.")
    return class_map


def resolve_class_names(class_lists: Sequence[Sequence[str]], class_map: Mapping[str, str]) -> dict[str, str]:
    """Return the name under which each class of `class_lists` is scored.

    That is its entry in `class_map`, or else its common spelling.
    """
    spellings = find_common_spellings(class_lists)
    new_names = [name for name in dict.fromkeys(class_map.values()) if name != IGNORED_CLASS]
    matches = match_class_names(new_names, list(spellings.values()))
    # A new name is merged into an existing class that it matches, unless that class is itself renamed.
    merged = {name: match for name, match in zip(new_names, matches, strict=True) if match not in class_map}
    renamed = {old_name: merged.get(new_name, new_name) for old_name, new_name in class_map.items()}
    return {name: renamed.get(name, renamed.get(spelling, spelling)) for name, spelling in spellings.items()}


def _parse_mapping(
    content: Mapping[str, object], source_name: object, is_ignore_keyword: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield `(old_name, new_name)` for entries of the form `new: [old, ...]`, `old: new` or `ignore: old`."""
    for key, value in content.items():
        if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
            yield from ((name, key) for name in value)
        elif isinstance(value, str) and value:
            yield (value, key) if is_ignore_keyword(key) else (key, value)
        else:
            raise UserError(
                f"{source_name}: '{key}' has the invalid value {value!r:.80}. "
                "Write `new: [old, old]` or `old: new`."
            )


def _read_table(path: Path, find_classes: Callable[[str], list[str]]) -> Iterator[tuple[str, str]]:
    """Yield `(old_name, new_name)` for each data row of the table at `path`.

    A header that names both columns selects them. Otherwise there are two columns, with the old name first.
    """
    rows = read_rows(path)
    header_row_count, column_indices = _find_named_columns(rows) or (
        _count_header_rows(rows, find_classes),
        [],
    )
    for row in rows[header_row_count:]:
        named_cells = ["".join(row.columns[index : index + 1]) for index in column_indices]
        match named_cells or row.nonempty_cells:
            case [old_name, new_name] if old_name and new_name:
                yield old_name, new_name
            case _:
                raise UserError(
                    f"{path}, line {row.line_number}: expected two columns, the old name and the new name; "
                    f"got '{row.text}'. If the file is YAML, give it the extension .yaml."
                )


def _find_named_columns(rows: Sequence[TextRow]) -> tuple[int, list[int]] | None:
    """Return the header row count and the old and new column indices, if a header in `rows` names both."""
    for row_count, row in enumerate(rows[:_MAX_HEADER_ROWS], 1):
        old_indices, new_indices = (
            [
                index
                for index, title in enumerate(row.columns)
                if pattern.fullmatch(normalize_class_name(title))
            ]
            for pattern in (_OLD_COLUMN_PATTERN, _NEW_COLUMN_PATTERN)
        )
        if len(old_indices) == len(new_indices) == 1:
            return row_count, old_indices + new_indices
    return None


def _count_header_rows(rows: Sequence[TextRow], find_classes: Callable[[str], list[str]]) -> int:
    """Return the number of title and header rows that precede the data."""
    first_cells = [row.nonempty_cells[0] for row in rows[:_MAX_HEADER_ROWS]]
    # Without _HEADER_PATTERN, a misspelt class in the first row would be skipped as a header.
    header_indices = [
        index
        for index, cell in enumerate(first_cells)
        if not find_classes(cell) and _HEADER_PATTERN.search(cell)
    ]
    if header_indices and not any(map(find_classes, first_cells[: header_indices[-1]])):
        return header_indices[-1] + 1
    return 0
