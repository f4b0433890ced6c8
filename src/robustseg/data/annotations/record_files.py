"""The two ways in which labelling tools store records: one file for each image, or one for all images."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from robustseg.data.annotations.record_layouts import (
    DETECTION_SAMPLE_COUNT,
    detect_record_layout,
    merge_paths,
)
from robustseg.data.annotations.records import RecordSource, prepend_image_names
from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.file_index import get_basename, get_directory, glob_directories
from robustseg.data.schema import SPLIT_PLACEHOLDER, ConfigContent
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.images import find_images
from robustseg.formats.shape_records import ImageRecord, RecordFile


class PerImageSource(RecordSource):
    """`annotations` is a directory, in which each file has the stem of its image."""

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        return any(cls.has_signature(file) for _, file in cls.iterate_files(path))

    @classmethod
    def iterate_files(cls, path: Path) -> Iterator[tuple[str, Path]]:
        """Yield the sample key and the path of each file with `suffix` below the directories `path`."""
        for directory, key_prefix in _glob_directories(path).items():
            for name in find_images(directory, (cls.suffix,)):
                yield key_prefix + name[: -len(cls.suffix)], directory / name

    @classmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        root, files_by_directory = context.directory.root, defaultdict(list)
        for name in (all_files := context.directory.find_files((cls.suffix,))):
            files_by_directory[get_directory(name)].append(name)
        names_by_directory = {}
        for directory, names in files_by_directory.items():
            matching_names = (name for name in names if cls.has_signature(root / name))
            if files := list(islice(matching_names, DETECTION_SAMPLE_COUNT)):
                names_by_directory[directory] = [
                    image_name for name in files for image_name in cls.list_image_names(root / name)
                ]
        return detect_record_layout(context, names_by_directory, all_files)

    @classmethod
    def list_image_names(cls, path: Path) -> list[str]:
        """Return the names under which `init` searches for the image of the annotation file `path`."""
        return [path.stem]

    @abstractmethod
    def read_record(self, path: Path) -> ImageRecord:
        """Return the record in the file `path`, or raise UserError."""

    def has_annotations(self, split_directory: str) -> bool:
        return bool(_glob_directories(self.get_annotation_path(split_directory)))

    def read_records(self, path: Path) -> RecordFile:
        records = []
        for key, file in self.iterate_files(path):
            try:
                record = self.read_record(file)
            except UserError as error:
                record = ImageRecord(file, [], error=str(error))
            records.append(prepend_image_names(record, [key]))
        return RecordFile(records)

    def requires_image(self, record: ImageRecord) -> bool:
        return self.has_signature(record.file)  # The directory may also contain notes and class lists.


class SingleFileSource(RecordSource):
    """`annotations` is a file that lists images. Its directory may contain wildcards."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path) -> RecordFile:
        """Return the content of the file `path`, or raise UserError."""

    @classmethod
    def matches_path(cls, path: Path) -> bool:
        files = (file for directory in _glob_directories(path.parent) for file in directory.glob(path.name))
        return any(map(cls.has_signature, files))

    @classmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        contents = dict(cls._iterate_candidates(context))
        if len(contents) > 1 and "*" in get_basename(merge_paths(contents, contents)):
            main_file = max(contents, key=lambda name: (len(contents[name].records), name))
            unused_files = format_truncated_list([name for name in contents if name != main_file])
            context.warnings.append(f"The labels are read from {main_file}, and not from {unused_files}.")
            contents = {main_file: contents[main_file]}
        names_by_file = {
            file: [
                name
                for record in subsample_evenly(content.records, DETECTION_SAMPLE_COUNT)
                for name in record.image_names
            ]
            for file, content in contents.items()
        }
        return detect_record_layout(context, names_by_file, contents)

    @classmethod
    def _iterate_candidates(cls, context: DetectionContext) -> Iterator[tuple[str, RecordFile]]:
        """Yield the relative path and the content of each valid file that has shapes."""
        for name in context.directory.find_files((cls.suffix,)):
            if cls.has_signature(path := context.directory.root / name):
                try:
                    content = context.parsed_files[path] = cls.read_file(path)
                except UserError as error:
                    context.file_errors.append(str(error))
                    continue
                if any(record.shapes for record in content.records):
                    yield name, content

    def has_annotations(self, split_directory: str) -> bool:
        return bool(_glob_files(self.get_annotation_path(split_directory)))

    def read_records(self, path: Path) -> RecordFile:
        records: list[ImageRecord] = []
        labels: list[str] = []
        for file, key_prefix in (_glob_files(path) or {path: ""}).items():
            content = self.dataset.parsed_files.get(file) or self.read_file(file)
            labels += content.labels
            records += [
                prepend_image_names(record, [key_prefix + name for name in record.image_names if key_prefix])
                for record in content.records
            ]
        return RecordFile(records, labels)

    def select_records(self, path: Path, images: Mapping[str, Path]) -> Iterable[ImageRecord]:
        """If one file has all splits, omit the other splits' records, since image names may repeat."""
        dataset, records = self.dataset, super().select_records(path, images)
        if SPLIT_PLACEHOLDER in dataset.config.annotation_pattern:
            return records
        image = next(iter(images.values()))
        split_names = {dataset.get_split_directory(split) for split in dataset.candidate_splits}
        own_names = {
            name
            for name in split_names
            if any(map(image.is_relative_to, dataset.find_directories(dataset.config.images, name)))
        }

        def is_in_split(record: ImageRecord) -> bool:
            names = split_names.intersection(get_directory(record.image_names[0]).split("/"))
            return not names or not names.isdisjoint(own_names)

        return filter(is_in_split, records)

    def describe_record(self, record: ImageRecord) -> str:
        return f"'{record.image_names[0]}' in {record.file}"


def _glob_directories(path: Path) -> dict[Path, str]:
    return glob_directories(Path(), str(path))


def _glob_files(path: Path) -> dict[Path, str]:
    """Return the files that `path` matches, each with the key prefix of its directory."""
    files = {directory / path.name: prefix for directory, prefix in _glob_directories(path.parent).items()}
    return {file: prefix for file, prefix in files.items() if file.is_file()}
