"""Reading the list files that name the samples of a split."""

import logging
import re
from collections.abc import Sequence
from itertools import product, takewhile
from pathlib import Path

from robustseg.data.file_index import KeyMatcher
from robustseg.data.schema import SPLIT_ALIASES
from robustseg.errors import UserError, format_argument, format_truncated_list
from robustseg.formats.class_names import normalize_class_name
from robustseg.formats.text_rows import TextRow, read_rows

logger = logging.getLogger(__name__)

# Headers of the column that contains the file names, in order of preference.
_FILENAME_HEADER_PATTERNS = (
    r"(image|img|file|frame|sample)s?[ _-]?(name|path|file)?s?",
    r"(\w+[ _-])?(name|path|stem|id)s?",
)
_MAX_HEADER_ROWS = 4


def read_split_list(path: Path, split: str, matcher: KeyMatcher, errors: list[str]) -> list[str]:
    """Return the distinct sample keys that the list file `path` assigns to `split`.

    A line that `matcher` resolves to no key, or to several, appends a message to `errors`.
    """
    if path.suffix == ".mat":
        return _read_gtav_split(path, split, matcher)
    keys = []
    for row, references in _extract_references(path, split, matcher, errors):
        matches = next(filter(None, map(matcher.find_keys, references)), [])
        location = f"{path}, line {row.line_number}"
        if len(matches) == 1:
            keys += matches
        elif matches:
            errors.append(
                f"{location}: '{row.text}' could be {format_truncated_list(matches)}. Add its directory."
            )
        else:
            errors.append(f"{location}: no file is named {references[0]!r}. Correct or remove the line.")
    return list(dict.fromkeys(keys))


def _extract_references(
    path: Path, split: str, matcher: KeyMatcher, errors: list[str]
) -> list[tuple[TextRow, list[str]]]:
    """Return the rows of `path` that belong to `split`, each with its substrings that may refer to a file."""
    rows = read_rows(path)
    if (header := _find_header(rows, matcher)) is None:
        # The reference is the full line or its first column.
        return [(row, [row.text, row.nonempty_cells[0], row.nonempty_cells[0].split()[0]]) for row in rows]
    header_index, filename_column = header
    columns = [column.lower() for column in rows[header_index].columns]
    records = [(row, dict(zip(columns, row.columns, strict=False))) for row in rows[header_index + 1 :]]
    split_values = dict.fromkeys(cells.get("split", split) for _, cells in records)
    aliases = {_normalize_split_name(alias) for alias in SPLIT_ALIASES.get(split, (split,))}
    matching_values = {value for value in split_values if _normalize_split_name(value) in aliases}
    if records and not matching_values:
        errors.append(
            f"{path}: no row has split='{split}'. The values of that column are "
            f"{format_truncated_list([*map(repr, split_values)])}. Correct them, or `splits`."
        )
    return [
        (row, [cells.get(filename_column, "")])
        for row, cells in records
        if cells.get("split", split) in matching_values
    ]


def _find_header(rows: Sequence[TextRow], matcher: KeyMatcher) -> tuple[int, str] | None:
    """Return the index of the header in `rows` and the lower-case name of its file name column, or None."""
    candidates = takewhile(lambda row: not matcher.find_keys(row.nonempty_cells[0]), rows[:_MAX_HEADER_ROWS])
    for index, row in reversed(list(enumerate(candidates))):
        for pattern, column in product(_FILENAME_HEADER_PATTERNS, map(str.lower, row.columns)):
            if re.fullmatch(pattern, column):
                return index, column
    return None


def _normalize_split_name(name: str) -> str:
    """Ignore case, separators, Unicode form and the period of an abbreviation such as "val."."""
    return normalize_class_name(name).removesuffix(".")


def _read_gtav_split(path: Path, split: str, matcher: KeyMatcher) -> list[str]:
    """GTAV is distributed as ten archives, so a listed frame that is missing is not an error."""
    from scipy.io import loadmat  # Slow to import, and needed only for this file.

    if not path.is_file():
        raise UserError(
            f"{path} does not exist. Extract it from GTAV's read_mapping.zip, or use "
            f"{format_argument('split', 'all')}."
        )
    try:
        frame_ids = loadmat(path)[f"{split}Ids"].ravel().tolist()
    except Exception as error:  # loadmat raises many exception types for a corrupt file.
        raise UserError(f"{path} has no readable '{split}Ids' ({error}). Download it again.") from None
    keys = [key for frame_id in frame_ids for key in matcher.find_keys(f"{int(frame_id):05}")]
    if len(keys) < len(frame_ids):
        logger.info(f"{path} lists {len(frame_ids):,} frames for '{split}', of which {len(keys):,} exist.")
    return keys
