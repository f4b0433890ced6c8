"""The mask file format: one image file of ids or colours for each image, or a binary one for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from robustseg.data.annotations.base import Annotation, AnnotationSource, FileIndex, FileWriter
from robustseg.data.annotations.class_masks import ClassMaskAnnotation, ClassMaskFinder
from robustseg.data.autodetect.context import DetectionContext, DirectoryIndex
from robustseg.data.autodetect.mask_classes import generate_class_config
from robustseg.data.autodetect.mask_layout import MaskLayoutFinder
from robustseg.data.autodetect.mask_selection import select_mask_layout
from robustseg.data.file_index import index_by_key
from robustseg.data.hashing import get_file_fingerprint, hash_page
from robustseg.data.label_mapping import LabelMapping, build_label_mapping
from robustseg.data.samples import Sample
from robustseg.data.schema import ConfigContent
from robustseg.data.valid_masks import get_labels
from robustseg.errors import UserError
from robustseg.formats.colors import create_palette_image
from robustseg.formats.images import ImagePage, Pixels, list_pages
from robustseg.formats.label_maps import read_label_map
from robustseg.formats.masks import MaskReader
from robustseg.formats.provenance import encode_png, hash_json, is_unedited_prediction
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

_KeyedFiles = list[tuple[str, Path]]


@dataclass(frozen=True)
class MaskAnnotation(Annotation):
    """A mask file, or one page of it, that `reader` decodes."""

    reader: MaskReader
    decoding_options: str  # `DatasetConfig.decoding_options`.
    page_index: int | None = None

    def __str__(self) -> str:
        return str(ImagePage(self.file, self.page_index))

    def read(self, palette: dict[int, int] | None = None) -> Pixels:
        return self.reader.read_mask(self.file, palette, self.page_index)

    def count_ambiguous_pixels(self) -> int:
        return self.reader.count_ambiguous_pixels(ImagePage(self.file, self.page_index))

    def compute_hash(self) -> str:
        digest = hash_page(ImagePage(self.file, self.page_index))
        return hash_json([digest, self.decoding_options]) if self.decoding_options else digest

    def get_fingerprint(self) -> str:
        return f"{self.file.name} {get_file_fingerprint(self.file)}"

    def list_pages(self) -> Sequence[Self]:
        pages = list_pages(self.file)
        return [self] if len(pages) == 1 else [replace(self, page_index=page.index) for page in pages]

    @classmethod
    def count_model_labelled(cls, annotations: Sequence[Self]) -> int:
        files = [annotation.file for annotation in annotations]
        return sum(map_prefetched(is_unedited_prediction, files, IO_THREAD_COUNT))


class MaskWriter(FileWriter):
    """Writes palette PNGs whose pixel values are class indices."""

    directory, suffix = "masks", ".png"

    def encode(self, mask: Pixels, image_name: str) -> bytes:
        return encode_png(create_palette_image(mask, self.colors))


class MaskSource(AnnotationSource):
    """Pairs the images with the files under `masks` by sample key."""

    format_name = "masks"
    path_key = "masks"
    writer_class = MaskWriter
    placeholder_label_config: ClassVar[ConfigContent] = {"classes": ["0", "1"]}
    detection_hint = (
        "A mask is an image file with flat regions whose name contains its image's stem, such as masks/a.png "
        "or a_mask.png for a.jpg. JPEG alters labels that are less than 16 levels apart. All splits must use "
        "the same directory names."
    )

    @classmethod
    def is_present(cls, directory: DirectoryIndex) -> bool:
        finder = MaskLayoutFinder(directory)
        return bool(finder.find_layouts() or finder.find_layouts(allow_flat_images=True))

    @classmethod
    def detect_layout(cls, context: DetectionContext) -> ConfigContent | None:
        return select_mask_layout(context)

    @classmethod
    def generate_label_config(cls, context: DetectionContext, samples: Sequence[Sample]) -> str:
        if any(isinstance(get_labels(sample.annotation), ClassMaskAnnotation) for sample in samples):
            return ""  # `detect_layout` has listed the labels.
        masks = [ImagePage(sample.annotation.file, sample.page_index) for sample in samples]
        return generate_class_config(context, masks)

    def read_label_mapping(self) -> LabelMapping:
        config = self.dataset.config
        if config.has_class_masks:
            return build_label_mapping(config, self._class_mask_finder.label_ids, self.dataset.config_path)
        named_values = read_label_map(self.dataset.root / config.label_map) if config.label_map else {}
        return build_label_mapping(config, named_values, self.dataset.config_path)

    def has_annotations(self, split_directory: str) -> bool:
        return bool(self.dataset.find_directories(self.dataset.config.annotation_pattern, split_directory))

    def index_files(self, split_directory: str) -> FileIndex:
        config = self.dataset.config
        if config.has_class_masks:
            return self._class_mask_finder.index_files(split_directory, self.label_mapping)
        image_files, mask_files = self._remove_shared_files(*self._find_files(split_directory))
        reader = MaskReader(
            self.label_mapping.indices,
            self.dataset.config_path,
            self.label_mapping.ignores_unlisted,
            config.mask_channel,
            [path for _, path in mask_files],
            config.mask_threshold,
            config.lossy_masks,
        )
        errors: list[str] = []
        images = index_by_key(image_files, errors)
        options = config.decoding_options
        annotations = index_by_key(
            ((key, MaskAnnotation(path, reader, options)) for key, path in mask_files), errors
        )
        return FileIndex(images, annotations, errors)

    def describe_expected_annotation(self, key: str) -> str:
        return self.dataset.mask_filename_pattern.format_name(key)

    @cached_property
    def _class_mask_finder(self) -> ClassMaskFinder:
        return ClassMaskFinder(self.dataset)

    def _find_files(self, split_directory: str) -> tuple[_KeyedFiles, _KeyedFiles]:
        """Return the image files and the mask files. Either directory may be nested in the other."""
        dataset = self.dataset
        image_pattern, mask_pattern = dataset.config.images, dataset.config.annotation_pattern
        image_directories = dataset.find_directories(image_pattern, split_directory)
        mask_directories = dataset.find_directories(mask_pattern, split_directory)
        return (
            dataset.find_image_files(
                image_pattern, split_directory, dataset.image_filename_pattern, mask_directories
            ),
            dataset.find_image_files(
                mask_pattern, split_directory, dataset.mask_filename_pattern, image_directories
            ),
        )

    def _remove_shared_files(
        self, image_files: _KeyedFiles, mask_files: _KeyedFiles
    ) -> tuple[_KeyedFiles, _KeyedFiles]:
        """Keep a file that is in both lists only in the one with the more specific filename pattern."""
        shared_paths = {path for _, path in image_files} & {path for _, path in mask_files}
        if not shared_paths:
            return image_files, mask_files
        image_affix_length = self.dataset.image_filename_pattern.affix_length
        mask_affix_length = self.dataset.mask_filename_pattern.affix_length
        if image_affix_length == mask_affix_length:
            raise UserError(
                f"{self.dataset.config_path} matches {min(shared_paths)} as both an image and a mask. "
                "Distinguish them with `mask_suffix`, as in `mask_suffix: _mask`."
            )
        if image_affix_length < mask_affix_length:
            return [(key, path) for key, path in image_files if path not in shared_paths], mask_files
        return image_files, [(key, path) for key, path in mask_files if path not in shared_paths]
