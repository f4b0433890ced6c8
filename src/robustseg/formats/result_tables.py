"""JSON result files, such as `drift.json`, with one entry per image. Updates keep all other content."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustseg.errors import UserError, format_argument
from robustseg.formats.atomic import atomic_write
from robustseg.formats.json_files import read_json
from robustseg.formats.provenance import MODEL_LABELLED_TAG


class ResultTable(ABC):
    """The content of the JSON file `path` at the time of construction. `entries` are keyed by image name."""

    _indent: int | None = None

    def __init__(self, path: Path) -> None:
        self.path, self.exists = path, path.exists()
        self._content: dict[str, Any] = self._read_content() if self.exists else self._build_empty_content()
        try:
            self.entries = self._parse_entries()
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} has an unexpected structure ({error!r}). Move it, or choose another "
                f"{format_argument('out')}."
            ) from None

    def write_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        """Set each entry in `changes`, or remove it if its value is None, and write the file.

        `header` is the header of the output directory's manifest. A file with no content left is deleted.
        """
        self._apply_changes(changes, header)
        if self._content == self._build_empty_content():
            self.path.unlink(missing_ok=True)
            return
        with atomic_write(self.path, durable=True) as temp_path:
            temp_path.write_text(self._serialize_content() + "\n", encoding="utf-8")

    def _read_content(self) -> dict[str, Any]:
        """Return the content of `path`. A table that is not a JSON object also overrides the next method."""
        content: dict[str, Any] = read_json(self.path)
        return content

    def _serialize_content(self) -> str:
        return json.dumps(self._content, indent=self._indent)

    @abstractmethod
    def _build_empty_content(self) -> dict[str, Any]:
        """Return the content of a file that has no entries."""

    @abstractmethod
    def _parse_entries(self) -> dict[str, Any]:
        """Return the entries of `_content`, by image name."""

    @abstractmethod
    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        """Update `_content` in place. `write_changes` describes `changes` and `header`."""


class _ScoreTable(ResultTable):
    """A number for each image, under `_score_key`."""

    _indent = 2
    _score_key: str

    def _build_empty_content(self) -> dict[str, Any]:
        return {"info": MODEL_LABELLED_TAG, self._score_key: {}}

    def _parse_entries(self) -> dict[str, Any]:
        return dict(self._content[self._score_key])

    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        merged = self.entries | dict(changes)
        self._content[self._score_key] = {
            name: merged[name] for name in sorted(merged) if merged[name] is not None
        }


class QualityTable(_ScoreTable):
    """`quality.json`: each image's quality score."""

    _score_key = "quality"


class DriftTable(_ScoreTable):
    """`drift.json`: each image's drift score and, under `high`, the outlier threshold from the header."""

    _score_key = "drift"

    def _build_empty_content(self) -> dict[str, Any]:
        return {"info": MODEL_LABELLED_TAG, "high": None, self._score_key: {}}

    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        super()._apply_changes(changes, header)
        threshold = self._content.get("high") or header["high"]
        self._content["high"] = threshold if self._content[self._score_key] else None
