"""The YOLO segmentation format: one text file for each image, with the class names in `data.yaml`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from robustseg.data.annotations.base import Annotation, FileWriter
from robustseg.data.annotations.polygon_writer import PolygonWriter
from robustseg.data.annotations.record_files import PerImageSource
from robustseg.data.annotations.records import RecordAnnotation
from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.file_index import glob_directories
from robustseg.data.schema import SPLIT_PLACEHOLDER, STANDARD_SPLITS, ConfigContent
from robustseg.errors import UserError, format_argument
from robustseg.formats.geometry import InvalidGeometry
from robustseg.formats.images import Pixels
from robustseg.formats.shape_records import ImageRecord, RecordFile
from robustseg.formats.sizes import get_size
from robustseg.formats.yaml_files import YAML_SUFFIXES, read_yaml
from robustseg.formats.yolo import (
    DATA_FILENAME,
    IMAGE_DIRECTORY,
    LABEL_DIRECTORY,
    encode_yolo,
    encode_yolo_data,
    read_yolo,
    read_yolo_names,
)

_NAME_FILE_PATTERNS = (
    DATA_FILENAME,
    *(f"[!.]*{suffix}" for suffix in YAML_SUFFIXES),
    "classes.txt",
    "obj.names",
)


class YoloWriter(PolygonWriter, FileWriter):
    """The output directory is a YOLO data set once the images are in its `images` directory."""

    directory, suffix = LABEL_DIRECTORY, ".txt"

    def encode(self, mask: Pixels, image_name: str) -> bytes:
        indices = {label: index for index, label in enumerate(self.label_indices)}
        polygons = [(indices[label], points) for label, points in self.trace_labelled_polygons(mask)]
        return encode_yolo(polygons, get_size(mask))

    def encode_shared_files(self) -> dict[str, bytes]:
        return {DATA_FILENAME: encode_yolo_data(list(self.label_indices))}

    def check_shared_files(self, output_directory: Path) -> None:
        path, labels = output_directory / DATA_FILENAME, list(self.label_indices)
        for index, name in (read_yolo_names(path) or {}).items():
            if name in labels and labels.index(name) != index:
                raise UserError(
                    f"{path} has '{name}' at index {index}, but new label files would have it at "
                    f"{labels.index(name)}. Restore the order of `names`, or choose another "
                    f"{format_argument('out')}."
                )


class YoloSource(PerImageSource):
    """`annotations` is the directory of the label files, or `data.yaml`. An image without a file is empty."""

    format_name = "yolo"
    writer_class = YoloWriter
    suffix = ".txt"
    # A line with a class index and at least four more numbers, possibly after a byte order mark.
    signature = re.compile(rb'(?m)^[ \t"\x80-\xff]*+\d++(\.0*+)?+([ \t,;"]++[-+.\deE]++){4}')
    has_drawing_order = False

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return path.suffix.lower() in YAML_SUFFIXES or super().matches_path(path)

    @classmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        if not (layout := super().detect_layout(context)):
            return None
        root = context.directory.root
        if error := cls._describe_missing_polygons(
            root / layout["annotations"].replace(SPLIT_PLACEHOLDER, "*")
        ):
            context.file_errors.append(error)
            return None
        if (names_file := _find_names_file(root, layout["annotations"])) is None:
            context.warnings.append(
                f"No {DATA_FILENAME} with `names` was found, so the classes are class_0, class_1 and so on."
            )
        elif SPLIT_PLACEHOLDER not in str(layout) and names_file.suffix in YAML_SUFFIXES:
            return _apply_listed_splits(layout, root, names_file)
        return layout

    @classmethod
    def _describe_missing_polygons(cls, path: Path) -> str | None:
        """Return the first error in the label files below `path` if none of their lines is a polygon."""
        errors = []
        for file in (file for _, file in cls.iterate_files(path) if cls.has_signature(file)):
            try:
                shapes = read_yolo(file, None).shapes
            except UserError as error:
                errors.append(str(error))
                continue
            for shape in shapes:
                if not isinstance(shape.geometry, InvalidGeometry):
                    return None
                errors.append(f"{file}, {shape.position}: {shape.geometry.reason}")
        return (
            f"No YOLO label is a valid polygon, with {len(errors):,} errors. {errors[0]}" if errors else None
        )

    def get_annotation_path(self, split_directory: str) -> Path:
        if not self._has_yaml_path:
            return super().get_annotation_path(split_directory)
        # Ultralytics replaces the last `images` in the path.
        pattern = re.sub(
            rf"^(.*/)?{IMAGE_DIRECTORY}(?=/|$)", rf"\1{LABEL_DIRECTORY}", self.dataset.config.images
        )
        return self.dataset.resolve_path(pattern, split_directory)

    def read_record(self, path: Path) -> ImageRecord:
        return read_yolo(path, self._names)

    def read_records(self, path: Path) -> RecordFile:
        labels = list((self._names or {}).values())  # First, so that an error in the names is not a record's.
        return super().read_records(path)._replace(labels=labels)

    def assign_label_ids(self, labels: Sequence[str]) -> dict[str, int]:
        if self._names is None:
            return {f"class_{index}": index for index in sorted(int(label.split("_")[1]) for label in labels)}
        return {name: index for index, name in self._names.items()}

    def read_annotations(
        self, path: Path, images: Mapping[str, Path], errors: list[str]
    ) -> Iterator[tuple[str, Annotation]]:
        annotations = list(super().read_annotations(path, images, errors))
        yield from annotations
        for key in sorted(images.keys() - {key for key, _ in annotations}):
            file, index = path / f"{key}{self.suffix}", self.label_mapping.unannotated_index
            yield (
                key,
                RecordAnnotation(file, str(file), images[key], ImageRecord(file, [key]), [], index, False),
            )

    @property
    def _has_yaml_path(self) -> bool:
        return self.dataset.config.annotation_pattern.lower().endswith(YAML_SUFFIXES)

    @cached_property
    def _names(self) -> dict[int, str] | None:
        root, pattern = self.dataset.root, self.dataset.config.annotation_pattern
        path = root / pattern if self._has_yaml_path else _find_names_file(root, pattern)
        return read_yolo_names(path) if path else None


def _find_names_file(root: Path, label_pattern: str) -> Path | None:
    """Return the file of class names that is nearest above the directories `label_pattern` in `root`.

    Raises UserError if they have different names, since an index would then stand for several classes.
    """
    find_file, depth = cache(_find_names_file_in_directory), len(PurePosixPath(label_pattern).parts)
    paths = {
        next(filter(None, map(find_file, (directory, *directory.parents[:depth]))), None)
        for directory in glob_directories(root, label_pattern.replace(SPLIT_PLACEHOLDER, "*"))
    }
    files = sorted(filter(None, paths))
    for file in files[1:]:
        if read_yolo_names(file) != read_yolo_names(files[0]):
            raise UserError(
                f"{files[0]} and {file} have different class names. Give each directory its own "
                "dataset.yaml, and pass all of them to `train`."
            )
    return files[0] if files else None


def _find_names_file_in_directory(directory: Path) -> Path | None:
    for path in (path for pattern in _NAME_FILE_PATTERNS for path in sorted(directory.glob(pattern))):
        try:
            if read_yolo_names(path):
                return path
        except UserError:
            if path.name in _NAME_FILE_PATTERNS:  # Any other YAML file may belong to another program.
                raise
    return None


def _apply_listed_splits(layout: ConfigContent, root: Path, data_file: Path) -> ConfigContent:
    """Return `layout` with the splits in `data_file`, if they are directories without standard names."""
    content, splits = read_yaml(data_file), {}
    for split in STANDARD_SPLITS:
        if isinstance(path := content.get(split), str):
            parts = [
                part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..", IMAGE_DIRECTORY)
            ]
            if parts:
                splits[split] = parts[-1]
    patterns = {
        key: path.replace("*", SPLIT_PLACEHOLDER, 1) if "*" in path else f"{path}/{SPLIT_PLACEHOLDER}"
        for key, path in layout.items()
    }
    splits = {
        split: name
        for split, name in splits.items()
        if (root / patterns["images"].replace(SPLIT_PLACEHOLDER, name)).is_dir()
    }
    has_splits = {"train", "val"} <= splits.keys() and splits["train"] != splits["val"]
    return {**patterns, "splits": splits} if has_splits else layout
