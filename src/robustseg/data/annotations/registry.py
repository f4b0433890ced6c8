"""The registry of annotation formats."""

from robustseg.data.annotations import coco, cvat, label_studio, label_studio_brush, labelme, masks, yolo
from robustseg.data.annotations.base import AnnotationSource, FileWriter, TableWriter
from robustseg.data.resolved import ResolvedDataset
from robustseg.errors import UserError, suggest_choice

# In the order in which `init` tries them. Mask files are last, since other formats may come with PNG files.
SOURCE_CLASSES: list[type[AnnotationSource]] = [
    label_studio.LabelStudioSource,
    cvat.CvatSource,
    labelme.LabelMeSource,
    coco.CocoSource,
    yolo.YoloSource,
    label_studio_brush.LabelStudioBrushSource,
    masks.MaskSource,
]
# The source for each path key, if the dataset config has no `annotation_format` and no source matches.
DEFAULT_SOURCE_CLASSES: dict[str, type[AnnotationSource]] = {
    "annotations": coco.CocoSource,
    "masks": masks.MaskSource,
}


def register_source(source_class: type[AnnotationSource]) -> None:
    """Add `source_class`, which is defined outside this package. `init` tries it before the others."""
    if any(registered.format_name == source_class.format_name for registered in SOURCE_CLASSES):
        raise ValueError(f"format_name='{source_class.format_name}' is already registered. Choose another.")
    SOURCE_CLASSES.insert(0, source_class)


def create_source(dataset: ResolvedDataset) -> AnnotationSource:
    """Return the source that reads the annotations of `dataset`."""
    path_key = "masks" if dataset.config.masks else "annotations"
    if (format_name := dataset.config.annotation_format) is None:
        return _infer_source_class(dataset, path_key)(dataset)
    classes_by_name = {source_class.format_name: source_class for source_class in SOURCE_CLASSES}
    if (source_class := classes_by_name.get(format_name)) is None:
        hint = suggest_choice(format_name, classes_by_name)
        raise UserError(f"{dataset.config_path}: unknown annotation_format '{format_name}'. {hint}")
    if source_class.path_key != path_key:
        raise UserError(
            f"{dataset.config_path}: annotation_format '{format_name}' requires `{source_class.path_key}`; "
            f"got `{path_key}`. Change one of the two keys."
        )
    return source_class(dataset)


def _infer_source_class(dataset: ResolvedDataset, path_key: str) -> type[AnnotationSource]:
    path = dataset.resolve_path(dataset.config.annotation_pattern, "*")
    matches = (
        source for source in SOURCE_CLASSES if source.path_key == path_key and source.matches_path(path)
    )
    return next(matches, DEFAULT_SOURCE_CLASSES[path_key])


def get_writer_classes() -> dict[str, type[FileWriter | TableWriter]]:
    """Return the writer of each format that has one, by format name."""
    return {source.format_name: source.writer_class for source in SOURCE_CLASSES if source.writer_class}
