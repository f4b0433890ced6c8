"""Reading JSON with a limit on its nesting depth."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

from robustseg.errors import UserError
from robustseg.formats.text_files import decode_text, read_text

_MAX_DEPTH = 32
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


def read_json(path: Path, max_bytes: int | None = None) -> Any:
    """Return the content of the JSON file at `path`. Raise UserError if it is larger than `max_bytes`."""
    return _parse_json_text(read_text(path, max_bytes), path)


def parse_json(data: bytes, source: object) -> Any:
    """Return the content of the JSON in `data`. Error messages name `source`."""
    return _parse_json_text(decode_text(data, source), source)


def _parse_json_text(text: str, source: object) -> Any:
    if _measure_depth(text) > _MAX_DEPTH:
        raise UserError(f"{source}: values are nested more than {_MAX_DEPTH} levels deep. Check the path.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON: {error}. Copy it again, or save it as UTF-8.") from None


def _measure_depth(text: str) -> int:
    """Return the maximum nesting of brackets outside the strings of `text`, without parsing it."""
    unescaped = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
