"""Masks with one binary file for each class, whose path has the label in place of `{class}`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from robustseg.data.annotations.base import Annotation, FileIndex
from robustseg.data.file_index import FilenamePattern, get_basename, index_by_key, iterate_keyed_files
from robustseg.data.hashing import get_file_fingerprint, hash_page
from robustseg.data.label_mapping import LabelMapping
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.schema import CLASS_PLACEHOLDER, SPLIT_PLACEHOLDER
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage, Pixels, list_pages
from robustseg.formats.mask_binary import BinaryMaskReader
from robustseg.formats.provenance import hash_json


class ClassLayer(NamedTuple):
    """The mask file of one label in one image."""

    label: str
    class_index: int
    file: Path


@dataclass(frozen=True)
class ClassMaskAnnotation(Annotation):
    """The binary masks of one image, or one page of each. `file` is that of the first of `layers`."""

    layers: Sequence[ClassLayer]
    reader: BinaryMaskReader
    unannotated_index: int
    decoding_options: str  # `DatasetConfig.decoding_options`.
    page_index: int | None = None

    def __str__(self) -> str:
        return str(ImagePage(self.file, self.page_index))

    def list_files(self) -> Sequence[Path]:
        return [layer.file for layer in self.layers]

    def read(self, palette: dict[int, int] | None = None) -> Pixels:
        if (
            len(
                {
                    len(list_pages(file, split_rasters=self.page_index is not None))
                    for file in self.list_files()
                }
            )
            > 1
        ):
            raise UserError(f"{self.file} and the masks of its other classes must have the same page count.")
        regions = [self.reader.read_foreground(page) for page in self._list_layer_pages()]
        mask = np.full(regions[0].shape, self.unannotated_index, np.uint8)
        # Where regions overlap, the smaller is on top, so that a part remains visible inside its whole.
        pairs = sorted(zip(self.layers, regions, strict=True), key=lambda pair: -np.count_nonzero(pair[1]))
        for layer, region in pairs:
            if region.shape != mask.shape:
                raise UserError(
                    f"{layer.file} is {region.shape[1]}×{region.shape[0]}, but {self.file} is "
                    f"{mask.shape[1]}×{mask.shape[0]}. Export both at the same size."
                )
            mask[region] = layer.class_index
        return mask

    def compute_hash(self) -> str:
        return self._hash_layers([hash_page(page) for page in self._list_layer_pages()])

    def get_fingerprint(self) -> str:
        return self._hash_layers([get_file_fingerprint(file) for file in self.list_files()])

    def list_pages(self) -> Sequence[Self]:
        return [replace(self, page_index=page.index) for page in list_pages(self.file)]

    def _list_layer_pages(self) -> list[ImagePage]:
        return [ImagePage(file, self.page_index) for file in self.list_files()]

    def _hash_layers(self, digests: Sequence[str]) -> str:
        class_indices = [layer.class_index for layer in self.layers]
        return hash_json([digests, class_indices, self.unannotated_index, self.decoding_options])


class _LabelledFile(NamedTuple):
    key: str
    label: str
    path: Path


class ClassMaskFinder:
    """Finds the images of `dataset`, and the label and the sample key of each of its mask files."""

    def __init__(self, dataset: ResolvedDataset) -> None:
        self._dataset, self._config = dataset, dataset.config
        self._files: dict[str, tuple[list[tuple[str, Path]], list[_LabelledFile]]] = {}  # By split directory.

    @cached_property
    def label_ids(self) -> dict[str, int]:
        """A distinct id for each label in any split. Only a label that is a number has a non-negative one."""
        dataset, labels = self._dataset, set()
        for split in dataset.candidate_splits:
            with suppress(UserError):  # Indexing that split reports it.
                labels |= {file.label for file in self._find_files(dataset.get_split_directory(split))[1]}
        if not labels:
            raise UserError(
                f"No mask matches {dataset.root / self._config.annotation_pattern}/"
                f"{dataset.mask_filename_pattern.format_name('*')}. Check {dataset.config_path}."
            )
        return {
            label: int(label) if label.isdecimal() else -1 - index
            for index, label in enumerate(sorted(labels))
        }

    def index_files(self, split_directory: str, mapping: LabelMapping) -> FileIndex:
        """Return the images and annotations for `split_directory`, with the classes of `mapping`."""
        config, config_path = self._config, self._dataset.config_path
        image_files, mask_files = self._find_files(split_directory)
        errors: list[str] = []
        images = index_by_key(image_files, errors)
        files_by_label: dict[str, list[tuple[str, Path]]] = defaultdict(list)
        for key, label, path in mask_files:
            files_by_label[label].append((key, path))
        layers: dict[str, list[ClassLayer]] = defaultdict(list)
        for label, files in sorted(files_by_label.items()):
            class_index = mapping.get_class_index(self.label_ids.get(label, label))
            if class_index is None:
                errors.append(
                    f"{files[0][1]} has the label '{label}' ({len(files):,} file(s)), which {config_path} "
                    "does not list. Add it to a class or to `ignore`."
                )
                class_index = mapping.unannotated_index
            for key, path in index_by_key(files, errors).items():
                layers[key].append(ClassLayer(label, class_index, path))
        paths = [file.path for file in mask_files]
        reader = BinaryMaskReader(config_path, config.mask_threshold, config.mask_channel, paths)
        options = config.decoding_options
        annotations = {
            key: ClassMaskAnnotation(
                layer_list[0].file, layer_list, reader, mapping.unannotated_index, options
            )
            for key, layer_list in layers.items()
        }
        return FileIndex(images, annotations, errors)

    def _find_files(self, split_directory: str) -> tuple[list[tuple[str, Path]], list[_LabelledFile]]:
        """Return the image files with their keys, and the mask files. The result is cached."""
        if split_directory not in self._files:
            dataset, images = self._dataset, self._config.images
            directories = list(self._iterate_mask_directories(split_directory))
            image_files = dataset.find_image_files(
                images, split_directory, dataset.image_filename_pattern, [path for path, _, _ in directories]
            )
            mask_files = list(self._iterate_mask_files(split_directory, directories, image_files))
            mask_paths = {file.path for file in mask_files}
            image_files = [(key, path) for key, path in image_files if path not in mask_paths]
            self._files[split_directory] = image_files, mask_files
        return self._files[split_directory]

    def _iterate_mask_directories(self, split_directory: str) -> Iterator[tuple[Path, str, str | None]]:
        """Yield each mask directory with its key prefix, and its label if `masks` has the placeholder."""
        dataset, pattern = self._dataset, self._config.annotation_pattern
        head, placeholder, _ = pattern.replace(SPLIT_PLACEHOLDER, split_directory).partition(
            CLASS_PLACEHOLDER
        )
        image_directories = dataset.find_directories(self._config.images, split_directory)
        for path, key_prefix in dataset.find_directories(pattern, split_directory).items():
            if not placeholder:
                yield path, key_prefix, None
            elif not any(directory.is_relative_to(path) for directory in image_directories):
                wildcard_matches = key_prefix.split("/")
                label = wildcard_matches.pop(head.count("*"))
                yield path, "/".join(wildcard_matches), label

    def _iterate_mask_files(
        self,
        split_directory: str,
        directories: Sequence[tuple[Path, str, str | None]],
        image_files: Sequence[tuple[str, Path]],
    ) -> Iterator[_LabelledFile]:
        dataset, pattern = self._dataset, self._dataset.mask_filename_pattern
        image_keys, image_paths = {key for key, _ in image_files}, {path for _, path in image_files}
        image_directories = dataset.find_directories(self._config.images, split_directory)
        valid_mask_paths = {path for _, path in dataset.find_valid_mask_files(split_directory)}
        for directory, key_prefix, label in directories:
            if label is not None:
                label_pattern = pattern.replace_text(CLASS_PLACEHOLDER, label)
                for key, path in iterate_keyed_files({directory: key_prefix}, label_pattern):
                    if path not in valid_mask_paths:
                        yield _LabelledFile(key, label, path)
                continue
            for name, path in iterate_keyed_files(
                {directory: key_prefix}, FilenamePattern(), image_directories
            ):
                if path in valid_mask_paths:
                    continue
                matches = list(_iterate_name_matches(name + path.suffix, pattern))
                if match := _select_match(matches, image_keys, is_mask=path not in image_paths):
                    yield _LabelledFile(*match, path)


def _iterate_name_matches(relative_path: str, pattern: FilenamePattern) -> Iterator[tuple[str, str]]:
    """Yield each key and label with which `relative_path` matches `pattern`. Both may contain separators."""
    filename = get_basename(relative_path)
    for affix in (pattern.prefix, *pattern.suffixes):
        head, placeholder, tail = affix.partition(CLASS_PLACEHOLDER)
        if not placeholder:
            continue
        starts = [match.end() + len(head) for match in re.finditer(f"(?={re.escape(head)})", filename)]
        stem_length = len(filename.rpartition(".")[0])
        if affix is pattern.prefix:
            labels = [filename[len(head) : end] for end in range(len(head) + 1, stem_length)]
        else:
            end = filename.lower().rfind(tail.lower()) if tail else stem_length
            labels = [filename[start:end] for start in starts if start < end]
        for label in labels:
            if key := pattern.replace_text(CLASS_PLACEHOLDER, label).extract_key(relative_path):
                yield key, label


def _select_match(
    matches: Sequence[tuple[str, str]], image_keys: Collection[str], is_mask: bool
) -> tuple[str, str] | None:
    """Return the key and label in `matches` with the longest of `image_keys`.

    If there is none, a file that `is_mask` gets the longest key, so that it is reported as unpaired.
    """
    paired = [match for match in matches if match[0] in image_keys]
    candidates = paired or (matches if is_mask else [])
    return max(candidates, key=lambda match: len(match[0])) if candidates else None
