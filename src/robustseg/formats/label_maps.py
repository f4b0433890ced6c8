"""Reading the label maps that annotation tools export with their masks."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from robustseg.errors import UserError
from robustseg.formats.label_documents import LabelEntry, read_label_entries
from robustseg.formats.text_rows import TextRow, read_rows
from robustseg.formats.yaml_files import YAML_SUFFIXES

_SEPARATOR = r"[,;\s]+"
_RGB = rf"(?P<r>\d+){_SEPARATOR}(?P<g>\d+){_SEPARATOR}(?P<b>\d+)"
_ID = r"(?P<id>-?\d+)(\.0+)?"
# Line formats of a file without a header, matched against its cells joined by tabs. The first match counts.
_LINE_FORMATS = {
    "id,name,r,g,b": re.compile(rf"{_ID}\t(?P<name>[^\t]*[^\t\d][^\t]*)\t{_RGB}"),
    # CVAT's and Pascal VOC's labelmap.txt.
    "name:r,g,b": re.compile(rf"(?P<name>.+?)\s*[:\t]\s*{_RGB}\s*(:.*)?"),
    "r g b name": re.compile(rf"{_RGB}{_SEPARATOR}(?P<name>.+)"),  # CamVid's label_colors.txt.
    "name,#rrggbb": re.compile(r"(?P<name>[^\t]+?)\s*[:=\s]\s*(?P<hex>#[0-9a-fA-F]{6})"),
    "#rrggbb,name": re.compile(r"(?P<hex>#[0-9a-fA-F]{6})\t(?P<name>[^\t]+)"),
    "id,name": re.compile(rf"{_ID}\s*[:=,;\t]\s*(?P<name>[^\t]+)"),
    "name,id": re.compile(rf"(?P<name>[^\t]+?)\s*[:=,;\t]\s*{_ID}"),
    "id name": re.compile(rf"{_ID} +(?P<name>[^\t]+)"),
    "name r g b": re.compile(rf"(?P<name>[^\t]+?) +{_RGB}"),
    "name id": re.compile(rf"(?P<name>[^\t]+?) +{_ID}"),
}
# Bare names can match these too, as "2 wheeler" or "zone 1" do, so every line must match.
_SPACE_SEPARATED_FORMATS = ("id name", "name id")
# Column titles for each field, in lower case without spaces or punctuation. Earlier patterns take priority.
_TITLE_PATTERNS = {
    "name": (r"(class|label|category)?names?", r"class(es)?|categor(y|ies)", r"labels?"),
    "id": (
        r"(pixel|mask|gr[ae]y)(value|id|index)?s?|values?",
        r"(class|label|category)?(id|index|idx)s?",
        r"codes?",
    ),
    "r": (r"r|red",),
    "g": (r"g|green",),
    "b": (r"b|blue",),
    "hex": (r"(?!code$)(hex|rgb)?(colou?r)?(hex|code)?",),
}
_AMBIGUOUS_TITLES = ("mask", "grey", "gray")  # Alone on a line, these are class names.
_MAX_HEADER_ROWS = 4

_Fields = dict[str, str]


def read_label_map(path: Path, allow_bare_names: bool = True) -> dict[str, int | str]:
    """Return the mask value of each label at `path`: an id, a `#rrggbb` colour, or a bare name's index.

    Without `allow_bare_names`, lines without values raise UserError, since any text has that format.
    """
    labels: dict[str, int | str] = {}
    for location, text, fields in _iterate_labels(path, allow_bare_names):
        name, value = fields.get("name"), _parse_value(fields)
        if not name or value is None:
            raise UserError(
                f"{location}: '{text}' needs a name, and an integer id or a colour "
                "(`name:r,g,b`, with 0 to 255)."
            )
        if re.search(r"[\x00-\x1f]", name):
            raise UserError(f"{location}: the name {name!r} has a control character. Remove it.")
        if name in labels:
            raise UserError(f"{location}: '{name}' is given twice; keep one.")
        labels[name] = value
    return labels


def _iterate_labels(path: Path, allow_bare_names: bool) -> Iterator[tuple[str, str, _Fields]]:
    """Yield the location, the text and the fields of each label at `path`."""
    if entries := read_label_entries(path):
        for number, entry in enumerate(entries, 1):
            yield f"{path}, entry {number}", ", ".join(entry.cells.values()), _parse_entry(entry)
        return
    # labelme puts `__ignore__` before id 0.
    rows = [row for row in read_rows(path) if row.nonempty_cells != ["__ignore__"]]
    labelled_rows = _parse_table(rows) or _parse_lines(path, rows, allow_bare_names)
    for row, fields in labelled_rows:
        yield f"{path}, line {row.line_number}", row.text, fields


def _parse_entry(entry: LabelEntry) -> _Fields:
    """Return the fields of `entry`. Without an id or a colour, its id is its index in the document."""
    cells = list(entry.cells.values())
    fields = {field: cells[index] for field, index in _find_columns(list(entry.cells)).items()}
    return fields | {"id": str(entry.list_index)} if fields.keys() == {"name"} else fields


def _parse_table(rows: Sequence[TextRow]) -> list[tuple[TextRow, _Fields]]:
    """Return the rows below a header that has a name column and a value column; otherwise an empty list."""
    for header_index, header in enumerate(rows[:_MAX_HEADER_ROWS]):
        columns = _find_columns(header.columns)
        if "name" in columns and len(columns) > 1:
            return [
                (row, {field: "".join(row.columns[index : index + 1]) for field, index in columns.items()})
                for row in rows[header_index + 1 :]
            ]
    return []


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    """Return the column index of each field that `header` has a title for."""
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in header]
    columns: dict[str, int] = {}
    for field, patterns in _TITLE_PATTERNS.items():
        for pattern, (index, title) in product(patterns, enumerate(titles)):
            if title and re.fullmatch(pattern, title):
                columns.setdefault(field, index)
    if columns.keys() == {"name"} and len(titles) == 2 and titles[1 - columns["name"]] in ("class", "label"):
        columns["id"] = 1 - columns["name"]
    return columns


def _parse_lines(
    path: Path, rows: Sequence[TextRow], allow_bare_names: bool
) -> Iterator[tuple[TextRow, _Fields]]:
    """Yield each row with its fields, for a file without a delimited header. Formats cannot be mixed."""
    if _has_space_separated_header(rows):
        rows = rows[1:]
    for line_format, pattern in _LINE_FORMATS.items():
        matches = [pattern.fullmatch("\t".join(row.nonempty_cells)) for row in rows]
        has_distinct_names = len({match["name"] for match in matches if match}) == len(matches)
        if has_distinct_names if line_format in _SPACE_SEPARATED_FORMATS else any(matches):
            for row, match in zip(rows, matches, strict=True):
                if match is None:
                    raise UserError(
                        f"{path}, line {row.line_number}: '{row.text}' is not in the format of the other "
                        f"lines, `{line_format}`. Correct it, or start it with # if it is a title."
                    )
                yield row, match.groupdict() | {"name": match["name"].replace("\t", ", ")}
            return
    if not allow_bare_names:
        raise UserError(f"{path} contains no label values.")
    yield from _parse_bare_names(path, rows)


def _has_space_separated_header(rows: Sequence[TextRow]) -> bool:
    """Return whether the first of `rows` is a header such as `id name`, above rows that contain numbers."""
    if not rows or re.search(r"\d", rows[0].text):
        return False
    return len(_find_columns(rows[0].text.split())) > 1 and all(
        re.search(r"\d", row.text) for row in rows[1:]
    )


def _parse_bare_names(path: Path, rows: Sequence[TextRow]) -> Iterator[tuple[TextRow, _Fields]]:
    """Yield each row with its fields, for a file with one name per line. A name's id is its row index."""
    for index, row in enumerate(rows):
        # A bare name may contain a comma, as in "person, individual", but no numeric column.
        if re.search(r"(:\s*|\t)-?\d+\b|^-?\d+\t", "\t".join(row.nonempty_cells)):
            raise UserError(
                f"{path}, line {row.line_number}: cannot identify the name and the value in '{row.text}'. "
                "Write every line as `name:r,g,b` or `id,name`, or add a header with the columns `id` and "
                "`name`."
            )
        name = row.nonempty_cells[0] if len(row.nonempty_cells) == 1 else row.text
        is_header = name.lower() not in _AMBIGUOUS_TITLES and _find_columns(row.columns).keys() & {
            "name",
            "id",
        }
        if index == 0 and is_header:
            raise UserError(
                f"{path}, line {row.line_number}: '{name}' may be a header or the label of id 0. Remove the "
                "line if it is a header; otherwise write every line as `id,name`."
            )
        if path.suffix.lower() in YAML_SUFFIXES:  # A list at the top level.
            name = name.removeprefix("- ")
        yield row, {"name": name.removesuffix(":::"), "id": str(index)}


def _parse_value(fields: _Fields) -> int | str | None:
    """Return the id in `fields`, or else the colour; None if it is malformed."""
    if "id" in fields:  # A colour in the same row is only for display.
        match = re.fullmatch(_ID, fields["id"])
        return int(match["id"]) if match else None
    color = fields.get("hex") or " ".join(fields.get(channel, "") for channel in "rgb")
    if re.fullmatch(r"#[0-9a-fA-F]{6}", color):
        return color.lower()
    match = re.fullmatch(_RGB, color.strip("()[]"))
    rgb = [int(channel) for channel in match.groups()] if match else []
    return f"#{bytes(rgb).hex()}" if rgb and max(rgb) <= 255 else None
