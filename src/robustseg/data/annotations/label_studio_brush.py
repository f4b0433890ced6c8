"""Label Studio's "Brush labels to PNG" export: one file for each region, named by its task id."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from robustseg.data.annotations.outline_matching import find_unconfirmed_pairs
from robustseg.data.annotations.record_layouts import merge_directories
from robustseg.data.annotations.records import RecordSource
from robustseg.data.autodetect.context import DetectionContext, DirectoryIndex
from robustseg.data.file_index import get_basename, get_directory
from robustseg.data.schema import ConfigContent
from robustseg.data.splits import get_natural_sort_key
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.images import find_images
from robustseg.formats.label_studio import UPLOAD_PREFIX_REGEX, list_image_names, read_tasks
from robustseg.formats.label_studio_brush import BrushFile, BrushFilename, parse_brush_filename
from robustseg.formats.shape_records import ImageRecord, LabelledShape, RecordFile

_TASK_LIST_HINT = (
    'add the JSON export beside dataset.yaml, or a tasks.json such as [{"id": 1, "image": "a.jpg"}].'
)
_MAX_IMAGES_PAIRED_BY_ORDER = 500  # All are decoded whenever the data set is opened.


class LabelStudioBrushSource(RecordSource):
    """The files do not name their images, so a task list pairs them, or else their confirmed order."""

    format_name = "label-studio-brush"
    has_drawing_order = False

    @classmethod
    def is_present(cls, directory: DirectoryIndex) -> bool:
        return any(map(_parse_path, directory.image_files))

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return path.is_dir() and any(map(_parse_path, find_images(path)))

    @classmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        root, files = context.directory.root, context.directory.image_files
        brush_directories = {get_directory(file) for file in files if _parse_path(file)}
        image_directories = {get_directory(file) for file in files if not _parse_path(file)}
        if not (brush_directories and image_directories):
            return None
        # Without files, `merge_directories` finds no splits. Task ids refer to all images of a project.
        annotations = merge_directories(brush_directories, ())
        if not _read_task_list([root, root / annotations]):
            context.warnings.append(
                "The brush files do not name their images, so tasks, sorted by id, are paired with images, "
                "sorted by name. Their sizes or outlines confirm that order. To pair them by name, "
                f"{_TASK_LIST_HINT}"
            )
        return {"images": merge_directories(image_directories, ()), "annotations": annotations}

    def read_records(self, path: Path) -> RecordFile:
        """Return a record for the latest annotation of each task, with the task id as its image name."""
        files_by_task: dict[int, list[tuple[BrushFilename, Path]]] = defaultdict(list)
        for name in find_images(path) if path.is_dir() else ():
            if fields := _parse_path(name):
                files_by_task[fields.task_id].append((fields, path / name))
        records = []
        for task_id, files in sorted(files_by_task.items()):
            latest_id = max(fields.annotation_id for fields, _ in files)
            files = [(fields, file) for fields, file in files if fields.annotation_id == latest_id]
            shapes = [
                LabelledShape(fields.label, f"file {file.name}", BrushFile(file)) for fields, file in files
            ]
            records.append(ImageRecord(files[0][1], [str(task_id)], shapes))
        return RecordFile(records)

    def select_records(self, path: Path, images: Mapping[str, Path]) -> Iterable[ImageRecord]:
        records = {int(record.image_names[0]): record for record in super().select_records(path, images)}
        images = {key: image for key, image in images.items() if not parse_brush_filename(image.name)}
        names_by_task = _read_task_list([self.dataset.root, path]) or _pair_by_order(records, images, path)
        return [
            replace(record, image_names=names_by_task.get(task_id, [f"task-{task_id}"]))
            for task_id, record in records.items()
        ]


def _parse_path(relative_path: str) -> BrushFilename | None:
    return parse_brush_filename(get_basename(relative_path))


def _read_task_list(directories: Iterable[Path]) -> dict[int, list[str]]:
    """Return the image names by task id, from the JSON files in `directories` that list tasks."""
    names_by_task = {}
    for path in sorted({path for directory in directories for path in directory.glob("[!.]*.json")}):
        with suppress(UserError):  # The file has another format.
            for task in read_tasks(path):
                if str(task.get("id")).isdecimal() and (names := list_image_names(task)):
                    names_by_task[int(task["id"])] = names
    return names_by_task


def _pair_by_order(
    records: Mapping[int, ImageRecord], images: Mapping[str, Path], path: Path
) -> dict[int, list[str]]:
    """Return a key of `images` for each task id in `records`. A task without a file is a gap in the ids.

    Task ids follow the order of upload, so UserError is raised unless the pixels confirm each pair.
    """
    task_ids = sorted(records)
    if task_ids and task_ids[-1] - task_ids[0] + 1 == len(images):
        task_ids = list(range(task_ids[0], task_ids[-1] + 1))
    if len(task_ids) != len(images) or len(images) > _MAX_IMAGES_PAIRED_BY_ORDER:
        raise UserError(
            f"{path} has brush files of {len(records):,} tasks, which cannot be paired with {len(images):,} "
            f"images, since the files do not name them. To pair them, {_TASK_LIST_HINT}"
        )
    keys = sorted(images, key=lambda key: get_natural_sort_key(UPLOAD_PREFIX_REGEX.sub("", key)))
    brush_files = {
        task_id: [shape.geometry.path for shape in record.shapes if shape.geometry.path]
        for task_id, record in records.items()
    }
    masks = [brush_files.get(task_id, []) for task_id in task_ids]
    if unconfirmed := find_unconfirmed_pairs([images[key] for key in keys], masks):
        pairs = [f"task {task_ids[index]} with {images[keys[index]].name}" for index in unconfirmed]
        raise UserError(
            f"The brush files in {path} do not name their images, and their sizes and outlines do not "
            f"confirm that the tasks are in the order of the image names: {format_truncated_list(pairs, 3)}. "
            f"To pair them, {_TASK_LIST_HINT}"
        )
    return {task_id: [key] for task_id, key in zip(task_ids, keys, strict=True)}
