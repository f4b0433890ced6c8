"""The manifest of an output directory: its model, and the digests of each result and of its input.

It is a write-ahead log in JSON Lines. A record is appended before its result is written, so a process that is
killed leaves no file without a record.
"""

import json
import threading
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self, TextIO

from pydantic import BaseModel

from robustseg.errors import UserError, format_argument
from robustseg.formats.atomic import atomic_write, translate_disk_full_error
from robustseg.formats.metadata import FORMAT_VERSION, validate_versioned_content
from robustseg.formats.provenance import MODEL_LABELLED_TAG, hash_json
from robustseg.inference.model import Model

MANIFEST_FILE = "robustseg-manifest.jsonl"


class ResultKey(NamedTuple):
    """The location of a result: a file, or an entry of a JSON table."""

    path: str  # Relative to the output directory.
    entry_name: str | None = None  # None for a file.

    def __str__(self) -> str:
        return self.path if self.entry_name is None else f"'{self.entry_name}' in {self.path}"


class Source(NamedTuple):
    """An input file: the stem of its results, and the SHA-256 of its content."""

    stem: str
    digest: str


class Record(NamedTuple):
    """One version of a result: the input that it was predicted from, and its own SHA-256."""

    source: Source
    digest: str
    is_complete: bool = False  # For a video's overlay: all frames were predicted, and none was lost.


class ManifestHeader(BaseModel, frozen=True):
    """The first line of a manifest, which identifies the model of all its results."""

    format_version: int = FORMAT_VERSION
    info: str = MODEL_LABELLED_TAG
    model_sha256: str
    settings: dict[str, Any]  # The inference options that affect the results.
    classes: list[str]
    high: float | None  # The threshold above which a drift score is an outlier.

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return the header that identifies `model` and its options."""
        # Without its defaults, the metadata has the same digest after a release adds a field.
        metadata = model.metadata.model_dump(exclude_defaults=True)
        settings = {
            "resize": model.resize,
            "scales": model.options.scales,
            "flip": model.options.flip,
            "tile": model.options.tile,
            "precision": model.backend.precision,
            "intensity_ranges": [item.model_dump() for item in model.input_format.intensity_ranges],
            "bands": model.input_format.bands,
        }
        if model.metadata.scale:
            settings["selects_resize"] = model.selects_resize
        return cls(
            model_sha256=hash_json([metadata, model.weights_digest]),
            settings=json.loads(json.dumps(settings)),
            classes=model.classes,
            high=round(model.drift_statistics.high, 3) if model.drift_statistics else None,
        )

    def describe_difference(self, requested: Self) -> str | None:
        """Return a phrase that says how this header differs from `requested`, or None if they agree."""
        if self.model_sha256 != requested.model_sha256:
            return "another model"
        differences = [
            f"{key}={value} (requested: {requested.settings.get(key)})"
            for key, value in self.settings.items()
            if value != requested.settings.get(key)
        ]
        return f"this model with {', '.join(differences)}" if differences else None


class Manifest:
    """The manifest file of `directory`, whose lock the caller must hold.

    `add_record` and `add_pending_entry` are thread-safe.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_FILE
        self.header: ManifestHeader | None = None
        # A file has several records while it may hold either an earlier or a later version.
        self.records: dict[ResultKey, list[Record]] = {}
        # Entries that their table may not hold yet. The value None removes the entry.
        self.pending_entries: dict[ResultKey, tuple[Record, Any]] = {}
        self._log: TextIO | None = None
        self._lock, self._has_removals = threading.Lock(), False
        if self.path.exists():
            self._read_log()

    @property
    def has_changes(self) -> bool:
        """Whether there are pending entries, or removed records that the log still holds."""
        return bool(self.pending_entries) or self._has_removals

    def remove_records(self, key: ResultKey) -> None:
        """Remove the records of `key`. The log keeps them until `rewrite_log`."""
        del self.records[key]
        self._has_removals = True

    def add_record(self, key: ResultKey, record: Record) -> None:
        """Append `record` to the log, as a version of the result file `key`."""
        self._append_line([key, record])
        self._insert_record(key, record)

    def add_pending_entry(self, key: ResultKey, record: Record, value: Any) -> None:
        """Append the table entry `key` to the log, with its `record` and `value`, for a later merge."""
        self._append_line([key, record, value])
        self.pending_entries[key] = record, value

    def rewrite_log(self) -> None:
        """Replace the log with `header` and `records`. Call it when nothing is pending."""
        assert self.header is not None
        self.close()
        with (
            atomic_write(self.path, durable=True) as temp_path,
            temp_path.open("w", encoding="ascii") as file,
        ):
            file.write(json.dumps(self.header.model_dump()) + "\n")
            for key, records in self.records.items():
                file.writelines(json.dumps([key, record]) + "\n" for record in records)
        self._has_removals = False

    def close(self) -> None:
        """Close the log file. The next append reopens it."""
        log, self._log = self._log, None
        if log is not None:
            with translate_disk_full_error(self.path):
                log.close()

    def _insert_record(self, key: ResultKey, record: Record) -> None:
        self.records[key] = [
            *(existing for existing in self.records.get(key, ()) if existing.digest != record.digest),
            record,
        ]

    def _append_line(self, fields: list[Any]) -> None:
        line = json.dumps(fields) + "\n"
        with self._lock, translate_disk_full_error(self.path):
            self._log = self._log or self.path.open("a", encoding="ascii")
            self._log.write(line)
            self._log.flush()

    def _read_log(self) -> None:
        try:
            with self.path.open("r+b") as file:
                self.header = validate_versioned_content(
                    ManifestHeader, json.loads(file.readline()), self.path
                )
                for line in file:
                    if not line.endswith(b"\n"):  # The process was killed while it appended this line.
                        file.truncate(file.tell() - len(line))
                        break
                    key_fields, (source, *record_fields), *value = json.loads(line)
                    key, record = ResultKey(*key_fields), Record(Source(*source), *record_fields)
                    if PurePath(key.path).anchor or ".." in PurePath(key.path).parts:
                        raise ValueError(f"{key.path} is outside the directory")
                    if value:
                        self.pending_entries[key] = record, value[0]
                    else:
                        self._insert_record(key, record)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.path} is damaged: {error}. Choose another {format_argument('out')}."
            ) from None
