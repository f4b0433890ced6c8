"""The base classes of the labelling tools' formats, whose parsers return an `ImageRecord` for each image."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from robustseg.data.annotations.base import Annotation
from robustseg.data.annotations.shapes import ShapeSource
from robustseg.data.autodetect.context import DirectoryIndex
from robustseg.data.file_index import KeyMatcher, get_directory, strip_image_extension
from robustseg.data.label_mapping import LabelMapping, build_label_mapping
from robustseg.errors import LocatedMessage, UserError, format_truncated_list
from robustseg.formats.class_names import match_class_names
from robustseg.formats.geometry import InvalidGeometry, Patch
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.images import ImagePage, Pixels, decode_preview
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.orientation import get_oriented_size
from robustseg.formats.provenance import hash_json
from robustseg.formats.shape_records import ImageRecord, LabelledShape, RecordFile, hash_shapes
from robustseg.formats.sizes import Size
from robustseg.formats.tiff import is_tiff_file

_SIGNATURE_SEARCH_BYTES = 65_536


@dataclass(frozen=True)
class RecordAnnotation(Annotation):
    """The labels of `image`: `record`, of which `shapes` are drawn, each with its class index."""

    name: str
    image: Path | None
    record: ImageRecord
    shapes: Sequence[tuple[int, LabelledShape]]
    unannotated_index: int
    has_drawing_order: bool

    def __str__(self) -> str:
        return self.name

    @property
    def is_empty(self) -> bool:
        return not (self.record.shapes or self.record.error)

    def read(self, palette: dict[int, int] | None = None) -> Pixels:
        if self.record.error:
            raise UserError(self.record.error)
        size = self.record.size or self._read_image_size()
        if size[0] * size[1] > MAX_PIXELS:
            raise UserError(f"{self} has more than {MAX_PIXELS:,} pixels. Check its width and height.")
        patches: Iterable[tuple[int, Patch]] = (
            (class_index, self._rasterize_shape(shape, size)) for class_index, shape in self.shapes
        )
        if not self.has_drawing_order:
            patches = sorted(patches, key=lambda item: -np.count_nonzero(item[1].pixels))
        mask = np.full(size, self.unannotated_index, np.uint8)
        for class_index, patch in patches:
            mask[patch.window.slices][patch.pixels] = class_index
        return mask

    def list_files(self) -> Sequence[Path]:
        return [self.file, *(shape.geometry.path for _, shape in self.shapes if shape.geometry.path)]

    def compute_hash(self) -> str:
        class_indices = [class_index for class_index, _ in self.shapes]
        digest = hash_shapes(shape for _, shape in self.shapes)
        return hash_json([self.record.size, self.record.error, self.unannotated_index, class_indices, digest])

    @classmethod
    def count_model_labelled(cls, annotations: Sequence[Self]) -> int:
        records = [annotation.record for annotation in annotations if annotation.record.digest]
        return sum(record.digest == hash_shapes(record.shapes) for record in records)

    def _rasterize_shape(self, shape: LabelledShape, size: Size) -> Patch:
        try:
            return shape.geometry.rasterize(size)
        except ValueError as error:
            location = f"{self}, {shape.position}"
            raise UserError(LocatedMessage(f"{location}: {error}", location, str(error))) from None

    def _read_image_size(self) -> Size:
        assert self.image is not None  # An annotation without an image is not part of a sample.
        page = ImagePage(self.image)
        if self.image.is_file() and is_tiff_file(self.image):  # Pillow cannot open every TIFF.
            return decode_preview(page, 1)[0]
        with page.open() as image:
            return get_oriented_size(image)


class RecordSource(ShapeSource):
    """Numbers the labels of all splits, and pairs each record with its image."""

    suffix: ClassVar[str]  # Of the annotation files.
    signature: ClassVar[re.Pattern[bytes]]  # It occurs near the start of an annotation file.
    has_drawing_order: ClassVar[bool] = True  # If true, a later shape is on top; otherwise a smaller one.
    declares_labels: ClassVar[bool] = True  # If false, its files name only the labels that have a shape.
    ignored_label: ClassVar[str | None] = None  # The tool's label for pixels without a class.

    @classmethod
    def has_signature(cls, path: Path) -> bool:
        """Return whether `path` is a file that appears to have this format."""
        if not (path.name.lower().endswith(cls.suffix) and path.is_file()):
            return False
        with path.open("rb") as file:
            # Removing NUL bytes makes the ASCII characters of UTF-16 searchable.
            return bool(cls.signature.search(file.read(_SIGNATURE_SEARCH_BYTES).replace(b"\0", b"")))

    @classmethod
    def is_present(cls, directory: DirectoryIndex) -> bool:
        return any(cls.has_signature(directory.root / name) for name in directory.find_files((cls.suffix,)))

    @abstractmethod
    def read_records(self, path: Path) -> RecordFile:
        """Return the records of one split. `path` is its `annotations`, and may contain wildcards."""

    def select_records(self, path: Path, images: Mapping[str, Path]) -> Iterable[ImageRecord]:
        """Return the records at `path` that are to be paired with `images`, one split's files by key."""
        return (self._contents.get(path) or self.read_records(path)).records

    def describe_record(self, record: ImageRecord) -> str:
        """Return the text that identifies `record` in messages."""
        return str(record.file)

    def assign_label_ids(self, labels: Sequence[str]) -> dict[str, int]:
        """Return a distinct id for each of `labels`, in class order."""
        # The ids are negative, so that a label whose name is a number is not taken for another label's id.
        return {label: -number for number, label in enumerate(labels, 1)}

    def read_label_mapping(self) -> LabelMapping:
        return build_label_mapping(self.dataset.config, self._label_ids, self.dataset.config_path)

    def read_annotations(
        self, path: Path, images: Mapping[str, Path], errors: list[str]
    ) -> Iterator[tuple[str, Annotation]]:
        matcher = KeyMatcher(images, [self.dataset.image_filename_pattern])
        image_directories = {get_directory(key) for key in images}
        for record in self.select_records(path, images):
            name = self.describe_record(record)
            keys = _find_image_keys(matcher, record.image_names, image_directories)
            if keys is None and not self.requires_image(record):
                continue
            keys = keys or [strip_image_extension(record.image_names[0])]
            if len(keys) > 1:
                errors.append(f"{name} could label {format_truncated_list(keys)}. Rename one of the images.")
                continue
            annotation = RecordAnnotation(
                record.file,
                name,
                images.get(keys[0]),
                record,
                list(self._classify_shapes(record.shapes)),
                self.label_mapping.unannotated_index,
                self.has_drawing_order,
            )
            yield keys[0], annotation

    def requires_image(self, record: ImageRecord) -> bool:
        """Return whether it is an error if `record` has no image. If not, the record is then skipped."""
        return True

    @cached_property
    def _contents(self) -> dict[Path, RecordFile]:
        """The records of each split that has annotations, by its path."""
        directories = [self.dataset.get_split_directory(split) for split in self.dataset.candidate_splits]
        if not (
            paths := [self.get_annotation_path(name) for name in directories if self.has_annotations(name)]
        ):
            path = self.get_annotation_path(directories[0])
            raise UserError(f"{path} does not exist. Check `annotations` in {self.dataset.config_path}.")
        return {path: self.read_records(path) for path in dict.fromkeys(paths)}

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        """The declared labels in their order, and then the other labels in alphabetical order."""
        contents = self._contents.values()
        used_labels = {
            shape.label
            for content in contents
            for record in content.records
            for shape in record.shapes
            if shape.label and shape.label != self.ignored_label
        }
        declared_labels = [label for content in contents for label in content.labels]
        labels, config = list(dict.fromkeys([*declared_labels, *sorted(used_labels)])), self.dataset.config
        # A listed class may have no shape yet. With `ignore: rest`, that would hide a misspelt label.
        if config.classes and not self.declares_labels and config.ignore != "rest":
            listed_labels = [label for class_labels in config.classes.values() for label in class_labels]
            labels += match_class_names(listed_labels, labels)
        return self.assign_label_ids(list(dict.fromkeys(labels)))

    def _classify_shapes(self, shapes: Iterable[LabelledShape]) -> Iterator[tuple[int, LabelledShape]]:
        """Yield each of `shapes` with its class index, except for the invalid shapes of ignored labels."""
        for shape in shapes:
            if shape.label is None or shape.label == self.ignored_label:
                yield IGNORE_INDEX, shape
            elif (index := self.label_mapping.get_class_index(self._label_ids.get(shape.label, ""))) is None:
                reason = (
                    f"{self.dataset.config_path} does not list the label '{shape.label}'. "
                    "Add it to a class or to `ignore`."
                )
                yield IGNORE_INDEX, shape._replace(geometry=InvalidGeometry(reason))
            elif index != IGNORE_INDEX or not isinstance(shape.geometry, InvalidGeometry):
                yield index, shape


def _find_image_keys(
    matcher: KeyMatcher, names: Sequence[str], image_directories: Collection[str]
) -> list[str] | None:
    """Return the keys that the first matching one of `names` has, or None.

    If the first name is in one of `image_directories`, a bare file name matches only in that directory.
    """
    directory = get_directory(names[0])
    for name in names:
        keys = matcher.find_keys(name)
        if directory and directory in image_directories and not re.search(r"[/\\]", name):
            keys = [key for key in keys if get_directory(key) == directory]
        if keys:
            return keys
    return None


def prepend_image_names(record: ImageRecord, names: Iterable[str]) -> ImageRecord:
    """Return `record` with `names` before its other image names."""
    return replace(record, image_names=[*names, *record.image_names])
