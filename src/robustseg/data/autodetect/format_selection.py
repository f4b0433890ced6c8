"""Choosing the annotation format of a directory, which may hold its labels in several."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from robustseg.data.annotations import registry
from robustseg.data.annotations.base import AnnotationSource
from robustseg.data.annotations.coco import CocoSource
from robustseg.data.annotations.records import RecordSource
from robustseg.data.annotations.yolo import YoloSource
from robustseg.data.autodetect.band_layout import detect_bands
from robustseg.data.autodetect.context import DetectionContext, DirectoryIndex
from robustseg.data.dataset import ALL_SPLITS, Dataset
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.samples import Sample, count_model_labelled
from robustseg.data.schema import SPLIT_PLACEHOLDER, ConfigContent, DatasetConfig
from robustseg.errors import UserError
from robustseg.formats.provenance import has_mark
from robustseg.formats.validation import validate_content


class DetectedFormat(NamedTuple):
    """A source, and the `layout` that it found in `context`."""

    source_class: type[AnnotationSource]
    context: DetectionContext
    layout: ConfigContent


class _FormatRank(NamedTuple):
    """A sort key: lower is better."""

    is_unreadable: bool
    is_unedited_prediction: bool
    negative_sample_count: int
    is_yolo: bool  # It is usually converted from another format, and does not record edits.
    lacks_splits: bool


def select_format(directory: DirectoryIndex, warnings: list[str]) -> DetectedFormat:
    """Return the best format in `directory`, whose context appends to `warnings`. They name the others."""
    file_errors: list[str] = []
    if not (formats := list(_iterate_formats(directory, file_errors))):
        hints = " ".join(filter(None, (source.detection_hint for source in registry.SOURCE_CLASSES)))
        raise UserError(
            "\n".join(file_errors) or f"No annotations match the images in {directory.root}. {hints}"
        )
    best, *alternatives = sorted(formats, key=_rank_format) if len(formats) > 1 else formats
    warnings.extend(best.context.warnings)
    for source_class, _, layout in alternatives:
        warnings.append(
            f"The labels are read as {best.source_class.format_name}, but are also in "
            f"{layout[source_class.path_key]} as {source_class.format_name}. To use those, set "
            f"`annotation_format: {source_class.format_name}` and these keys: {layout}."
        )
    return best._replace(context=replace(best.context, warnings=warnings))


def open_draft_dataset(
    root: Path, source_class: type[AnnotationSource], parsed_files: Mapping[Path, Any], layout: ConfigContent
) -> Dataset:
    """Return the data set that `layout` locates below `root`, with placeholder classes unless it has any."""
    content = source_class.placeholder_label_config | layout | {"annotation_format": source_class.format_name}
    return Dataset(
        ResolvedDataset(validate_content(DatasetConfig, content, root), root, root, {}, parsed_files)
    )


def _iterate_formats(directory: DirectoryIndex, file_errors: list[str]) -> Iterator[DetectedFormat]:
    """Yield the labelling tools' formats in `directory` and the first other one, in registry order."""
    for source_class in registry.SOURCE_CLASSES:
        parsed_files: dict[Path, Any] = {}
        list_samples = partial(_list_samples, directory.root, source_class, parsed_files)
        context = DetectionContext(directory, list_samples, [], file_errors, parsed_files)
        try:
            layout = source_class.detect_layout(context)
        except UserError as error:
            file_errors.append(str(error))
            continue
        if layout:
            context.warnings.extend(f"An annotation file is not used. {error}" for error in file_errors)
            yield DetectedFormat(source_class, context, layout)
            # The masks that `predict` writes beside its COCO file may have been edited.
            is_prediction = source_class is CocoSource and any(map(has_mark, parsed_files))
            if not (issubclass(source_class, RecordSource) or is_prediction):
                return


def _rank_format(detected: DetectedFormat) -> _FormatRank:
    samples: list[Sample] = []
    with suppress(UserError):  # It is raised again if no other format is readable.
        # In YOLO, an image without a file is also a sample.
        samples = [
            sample
            for sample in detected.context.list_samples(detected.layout)
            if sample.annotation.file.exists()
        ]
    return _FormatRank(
        is_unreadable=not samples,
        is_unedited_prediction=count_model_labelled(samples) == len(samples) > 0,
        negative_sample_count=-len(samples),
        is_yolo=detected.source_class is YoloSource,
        lacks_splits=SPLIT_PLACEHOLDER not in str(detected.layout),
    )


def _list_samples(
    root: Path, source_class: type[AnnotationSource], parsed_files: Mapping[Path, Any], layout: ConfigContent
) -> list[Sample]:
    dataset = open_draft_dataset(root, source_class, parsed_files, layout)
    bands = detect_bands(dataset, []).get("bands")
    return dataset.inherit_settings(bands, splits_rasters=True).index_split(ALL_SPLITS).samples
