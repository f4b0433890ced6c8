"""The output directory of `predict`: the state of each result, and updates that never replace an edit."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robustseg.data.hashing import hash_file
from robustseg.errors import UserError, format_argument
from robustseg.formats.atomic import LOCK_FILE, TEMP_PREFIX, atomic_write, require_writable
from robustseg.formats.provenance import hash_json
from robustseg.formats.result_tables import ResultTable
from robustseg.inference.manifest import Manifest, ManifestHeader, Record, ResultKey, Source
from robustseg.inference.writers import get_table_classes, list_result_directories

# The source of the results that belong to no single input. They depend only on the model.
SHARED_SOURCE = Source(stem="", digest="shared")


class ResultState(Enum):
    """The state of a result, relative to an input file."""

    MISSING = auto()
    CURRENT = auto()
    STALE = auto()  # Unedited, but predicted from other input content.
    EDITED = auto()


class _EditedResultError(Exception):
    """Cancels an atomic write."""


@contextmanager
def open_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Create, lock and yield the directory `path`. Pending table entries are merged on entry and on exit."""
    require_writable(path)
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path / LOCK_FILE).acquire(blocking=False))
        except Timeout:
            raise UserError(
                f"Another process is writing to {path}. Wait for it to exit, or choose another "
                f"{format_argument('out')}."
            ) from None
        stack.callback(_remove_lock_file, path)
        manifest = Manifest(path)
        stack.callback(manifest.close)
        directory = OutputDirectory(path, manifest)
        directory.merge_pending_entries()
        stack.callback(directory.merge_pending_entries)
        directory.index_records()
        yield directory


class OutputDirectory:
    """The results in the locked directory `path`, which `manifest` records."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.edited_keys: set[ResultKey] = set()  # The edited results that this call would have written.
        # By filename, for each table that has been read: the digest of each entry, by entry name.
        self._entry_digests: dict[str, dict[str, str]] = {}
        self._keys_by_stem: defaultdict[str, list[ResultKey]] = defaultdict(list)

    def start_writing(self, header: ManifestHeader) -> None:
        """Record `header`, after removing the unedited results if another model or setting produced them.

        Call `validate_planned_results` first.
        """
        if self.manifest.header and self.manifest.header.describe_difference(header):
            self._remove_previous_model_results()
        self.manifest.header = header
        self.manifest.rewrite_log()
        self.index_records()
        self._remove_temp_directories()

    def index_records(self) -> None:
        """Index the manifest's records by input stem, and drop those of deleted tables."""
        self._entry_digests.clear()
        self._keys_by_stem.clear()
        for filename in get_table_classes():
            if not (self.path / filename).exists():
                self._drop_table_records(filename)
        for key, records in self.manifest.records.items():
            for stem in {record.source.stem for record in records}:
                self._keys_by_stem[stem].append(key)

    def list_recorded_keys(self, stem: str) -> list[ResultKey]:
        """Return the keys of the results that earlier calls recorded for the input `stem`."""
        return self._keys_by_stem.get(stem, [])

    def match_record(self, key: ResultKey) -> Record | ResultState:
        """Return the record whose digest matches the content of `key`, or else MISSING or EDITED."""
        records, path = self.manifest.records.get(key, []), self.path / key.path
        if key.entry_name is None:
            # A power loss can leave an empty file.
            if not (path.is_file() and (path.stat().st_size or _may_be_empty(key))):
                return ResultState.MISSING
            digest: str | None = hash_file(path)
        else:
            if key.path not in self._entry_digests:
                entries = self._read_table(key.path).entries
                self._entry_digests[key.path] = {name: hash_json(entry) for name, entry in entries.items()}
            digest = self._entry_digests[key.path].get(key.entry_name)
            if digest is None and not records:  # With a record, the user has removed the entry.
                return ResultState.MISSING
        return next((record for record in records if record.digest == digest), ResultState.EDITED)

    def classify_recorded_results(self) -> tuple[dict[ResultKey, Record], list[ResultKey]]:
        """Return the records of the unedited results by key, and the keys of the edited results."""
        matches = {key: self.match_record(key) for key in self.manifest.records}
        unedited_records = {key: match for key, match in matches.items() if isinstance(match, Record)}
        return unedited_records, [key for key, match in matches.items() if match is ResultState.EDITED]

    def get_state(self, key: ResultKey, source: Source) -> ResultState:
        """Return the state of `key` for the input `source`. An edited result is added to `edited_keys`."""
        match = self.match_record(key)
        if isinstance(match, Record):
            return ResultState.CURRENT if match.source.digest == source.digest else ResultState.STALE
        if match is ResultState.EDITED:
            self.edited_keys.add(key)
        return match

    def is_missing_or_stale(self, key: ResultKey, source: Source) -> bool:
        """Return whether the result `key` must be computed for the input `source`."""
        return self.get_state(key, source) in (ResultState.MISSING, ResultState.STALE)

    def is_stale(self, key: ResultKey, source: Source) -> bool:
        """Return whether `key` is stale for `source`. It is read only if it has a record of other content."""
        records = self.manifest.records.get(key, ())
        has_other_source = any(record.source.digest != source.digest for record in records)
        return has_other_source and self.get_state(key, source) is ResultState.STALE

    def is_complete(self, key: ResultKey, source: Source) -> bool:
        """Return whether `key` is an unedited result of `source` for which `mark_complete` was called."""
        match = self.match_record(key)
        return isinstance(match, Record) and match.is_complete and match.source == source

    def mark_complete(self, key: ResultKey) -> None:
        """Record that all frames of the video whose overlay is `key` were predicted."""
        if isinstance(match := self.match_record(key), Record):
            self.manifest.add_record(key, match._replace(is_complete=True))

    def write_result(self, key: ResultKey, source: Source, value: Any) -> None:
        """Store `value`, a file's bytes or a table's entry, as the result `key` of the input `source`.

        It is thread-safe for distinct keys.
        """
        if key.entry_name is None:
            with self.write_file_atomically(key, source) as temp_path:
                temp_path.write_bytes(value)
        else:
            self.manifest.add_pending_entry(key, Record(source, hash_json(value)), value)

    def write_shared_files(self, contents: Mapping[ResultKey, bytes]) -> None:
        """Store those `contents` of SHARED_SOURCE that are missing or stale."""
        for key, content in contents.items():
            if self.is_missing_or_stale(key, SHARED_SOURCE):
                self.write_result(key, SHARED_SOURCE, content)

    @contextmanager
    def write_file_atomically(self, key: ResultKey, source: Source) -> Iterator[Path]:
        """Yield a temporary path, which then becomes the result `key` of `source` unless that is edited."""
        path = self.path / key.path
        with suppress(_EditedResultError), atomic_write(path, durable=_may_be_empty(key)) as temp_path:
            yield temp_path
            if self.get_state(key, source) is ResultState.EDITED:
                raise _EditedResultError
            self.manifest.add_record(key, Record(source, hash_file(temp_path)))

    def remove_stale_results(self, source: Source) -> None:
        """Remove the stale results of `source` that were not replaced, such as a longer video's frames."""
        self._remove_results(
            key
            for key in self.list_recorded_keys(source.stem)
            if key not in self.manifest.pending_entries and self.is_stale(key, source)
        )

    def merge_pending_entries(self) -> None:
        """Write the manifest's pending entries to their tables, and compact the manifest."""
        manifest = self.manifest
        if manifest.header is None or not manifest.has_changes:
            return
        for filename in {key.path for key in manifest.pending_entries}:
            self._merge_table_entries(filename, manifest.header)
        manifest.pending_entries.clear()
        manifest.rewrite_log()

    def _merge_table_entries(self, filename: str, header: ManifestHeader) -> None:
        """Read the table `filename` again, since it may have been edited, and update its unedited entries."""
        manifest, table, changes = self.manifest, self._read_table(filename), {}
        for key, (new_record, value) in manifest.pending_entries.items():
            if key.path != filename or key.entry_name is None:
                continue
            entry, records = table.entries.get(key.entry_name), manifest.records.get(key, [])
            if entry is None:
                is_edited = value is not None and table.exists and bool(records)
            else:
                is_edited = hash_json(entry) not in [record.digest for record in (*records, new_record)]
            if is_edited:
                self.edited_keys.add(key)
                continue
            if entry != value:  # An interrupted merge may have written it already.
                changes[key.entry_name] = value
            if value is None:
                manifest.records.pop(key, None)
            else:
                manifest.records[key] = [new_record]
        if not table.exists:
            self._drop_table_records(filename, except_names=changes)
        table.write_changes(changes, header.model_dump())

    def _read_table(self, filename: str) -> ResultTable:
        if (table_class := get_table_classes().get(filename)) is None:
            raise UserError(
                f"{self.path} has results in {filename}, whose format is not registered. Import the module "
                f"that registers it, or choose another {format_argument('out')}."
            )
        return table_class(self.path / filename)

    def _drop_table_records(self, filename: str, except_names: Collection[str] = ()) -> None:
        """Drop the records of a deleted table, so that its entries count as missing and not as edited."""
        for key in [key for key in self.manifest.records if key.path == filename]:
            if key.entry_name not in except_names:
                del self.manifest.records[key]

    def _remove_results(self, keys: Iterable[ResultKey]) -> None:
        for key in keys:
            if key.entry_name is not None:
                self.manifest.add_pending_entry(key, self.manifest.records[key][-1], None)
                continue
            (path := self.path / key.path).unlink()
            self.manifest.remove_records(key)
            with suppress(OSError):  # The directory is not empty.
                path.parent.rmdir()

    def _remove_previous_model_results(self) -> None:
        unedited_records, edited_keys = self.classify_recorded_results()
        self._remove_results(unedited_records)
        self.merge_pending_entries()
        # Clearing the input's digest makes a result stale if its edit is later undone.
        self.manifest.records = {
            key: [
                Record(Source(record.source.stem, ""), record.digest) for record in self.manifest.records[key]
            ]
            for key in edited_keys
        }

    def _remove_temp_directories(self) -> None:
        """Remove the temporary directories of a killed process.

        At the top level only those of text files are removed, since other commands may be writing there.
        """
        paths = [
            file.parent
            for file in self.path.glob(f"{TEMP_PREFIX}*/new.*")
            if file.suffix in (".json", ".jsonl", ".xml", ".yaml")
        ]
        for name in list_result_directories():
            paths += (self.path / name).rglob(f"{TEMP_PREFIX}*")
        for path in paths:
            shutil.rmtree(path)


def _may_be_empty(key: ResultKey) -> bool:
    """Return whether an empty file at `key` is an edit: YOLO labels from which all shapes were deleted."""
    return key.path.endswith(".txt")


def _remove_lock_file(directory: Path) -> None:
    """Remove the lock file while the lock is held. filelock retries if the file it locked was unlinked."""
    with suppress(PermissionError):  # On Windows, filelock removes it on release.
        (directory / LOCK_FILE).unlink(missing_ok=True)
