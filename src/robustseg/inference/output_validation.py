"""The checks that `predict` makes before it writes, so that it loses no file and mixes no models."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from robustseg.errors import UserError, format_argument, format_truncated_list
from robustseg.formats.atomic import require_writable
from robustseg.formats.provenance import has_mark
from robustseg.inference.inputs import InputFile
from robustseg.inference.manifest import MANIFEST_FILE, ManifestHeader, ResultKey, Source
from robustseg.inference.output_directory import SHARED_SOURCE, OutputDirectory, ResultState
from robustseg.inference.writers import get_table_classes, list_result_directories

_MAX_LISTED_RESULTS = 3


def validate_planned_results(
    directory: OutputDirectory,
    header: ManifestHeader,
    files: Collection[InputFile],
    sources_by_key: Mapping[ResultKey, Source],
    overwrite: bool,
) -> None:
    """Raise a UserError unless the model of `header` may write the results of `files` to `directory`.

    `sources_by_key` maps each planned result to its input. `overwrite` permits replacing the unedited results
    of another model or of changed inputs. No file is modified.
    """
    sources = [file.source for file in files]
    recorded_sources = {
        key: source for source in sources for key in directory.list_recorded_keys(source.stem)
    }
    affected_sources = recorded_sources | dict(sources_by_key)
    _validate_result_paths(directory, affected_sources, files)
    _reject_edit_conflicts(directory, affected_sources, sources)
    if (previous_header := directory.manifest.header) is None:
        _reject_results_without_manifest(directory.path)
    elif previous_header.describe_difference(header):
        _validate_model_change(directory, previous_header, header, sources, overwrite)
    elif not overwrite:
        _reject_stale_results(directory, affected_sources)


def _validate_result_paths(
    directory: OutputDirectory, keys: Collection[ResultKey], files: Collection[InputFile]
) -> None:
    """Require that `keys` are writable, and replace neither one of `files` nor another program's file."""
    paths = {key.path: directory.path / key.path for key in keys}
    for parent in {path.parent for path in paths.values()}:
        require_writable(parent)
    existing_paths = {name: path for name, path in paths.items() if path.exists()}
    input_paths = {file.path.resolve() for file in files} if existing_paths else set()
    if replaced_inputs := sorted(path for path in existing_paths.values() if path.resolve() in input_paths):
        raise UserError(
            f"Results would replace the input {format_truncated_list(replaced_inputs)}. Choose another "
            f"{format_argument('out')}."
        )
    recorded_names, table_filenames = {key.path for key in directory.manifest.records}, get_table_classes()
    if unrecorded_paths := sorted(
        path
        for name, path in existing_paths.items()
        if path.is_dir() or not (name in recorded_names or (name in table_filenames and has_mark(path)))
    ):
        if directory.manifest.header is None:
            _reject_results_without_manifest(directory.path)
        raise UserError(
            f"Results would replace {format_truncated_list(unrecorded_paths, _MAX_LISTED_RESULTS)}, which "
            f"robustseg did not write there. Choose another {format_argument('out')}."
        )


def _reject_edit_conflicts(
    directory: OutputDirectory, affected_sources: Mapping[ResultKey, Source], sources: Collection[Source]
) -> None:
    """Reject a call that would pair an edited result with another image, or duplicate an image's result."""
    stems = {source.stem for source in sources}
    sources_by_id = {_get_stable_id(source): source for source in sources}
    for key, records in directory.manifest.records.items():
        recorded_source = records[-1].source
        recorded_digests = {record.source.digest for record in records}
        if key in affected_sources and recorded_digests.isdisjoint({affected_sources[key].digest, ""}):
            if directory.match_record(key) is ResultState.EDITED:
                raise UserError(
                    f"{directory.path} holds {key}, an edited result for an input of the same name with "
                    f"other content. Rename the new input, or choose another {format_argument('out')}."
                )
        elif recorded_source.stem not in stems and (
            renamed_source := sources_by_id.get(_get_stable_id(recorded_source))
        ):
            is_table_entry = key.entry_name is not None  # The table would list the image twice.
            if is_table_entry or directory.match_record(key) is ResultState.EDITED:
                raise UserError(
                    f"{directory.path} holds {key} for the input '{recorded_source.stem}', which this call "
                    f"would write again as '{renamed_source.stem}'. Pass the same inputs as before, or "
                    f"choose another {format_argument('out')}."
                )


def _get_stable_id(source: Source) -> tuple[str, str]:
    """Return an id of `source` that is unchanged if a name collision extends its stem."""
    return PurePosixPath(source.stem).name.partition(".")[0], source.digest


def _reject_results_without_manifest(output_path: Path) -> None:
    paths = [output_path / filename for filename in get_table_classes()]
    for name in list_result_directories():
        paths += (output_path / name).rglob("*")
    if result_path := next((path for path in paths if path.is_file() and has_mark(path)), None):
        raise UserError(
            f"{output_path} holds results, such as {result_path}, but no {MANIFEST_FILE}, so their model "
            f"and their edits are unknown. Choose another {format_argument('out')}, or move the results."
        )


def _validate_model_change(
    directory: OutputDirectory,
    previous_header: ManifestHeader,
    header: ManifestHeader,
    sources: Collection[Source],
    overwrite: bool,
) -> None:
    """Require that the results of `previous_header` can all be replaced by those of `header` on `sources`."""
    unedited_records, edited_keys = directory.classify_recorded_results()
    prefix = f"{directory.path} holds results of {previous_header.describe_difference(header)}"
    stems, digests = {source.stem for source in sources}, {source.digest for source in sources}
    previous_sources = {record.source for record in unedited_records.values()} - {SHARED_SOURCE}
    if missing_stems := sorted(
        {source.stem for source in previous_sources if source.digest not in digests} - stems
    ):
        raise UserError(
            f"{prefix}, including those for {format_truncated_list(missing_stems, _MAX_LISTED_RESULTS)}, "
            f"which this call would not replace. Choose another {format_argument('out')}, or pass all of "
            f"those inputs with {format_argument('overwrite', True)}."
        )
    if edited_keys and header.classes[: len(previous_header.classes)] != previous_header.classes:
        raise UserError(
            f"{prefix}, which has other classes, and "
            f"{format_truncated_list(edited_keys, _MAX_LISTED_RESULTS)} has been edited. Choose another "
            f"{format_argument('out')}."
        )
    if unedited_records and not overwrite:
        raise UserError(
            f"{prefix}. Choose another {format_argument('out')}, or pass "
            f"{format_argument('overwrite', True)} to replace them."
        )


def _reject_stale_results(directory: OutputDirectory, sources_by_key: Mapping[ResultKey, Source]) -> None:
    if stale_keys := [key for key, source in sources_by_key.items() if directory.is_stale(key, source)]:
        raise UserError(
            f"{directory.path} holds {format_truncated_list(stale_keys, _MAX_LISTED_RESULTS)}, predicted "
            f"from an input of the same name with other content. Choose another {format_argument('out')}, "
            f"or pass {format_argument('overwrite', True)}."
        )
