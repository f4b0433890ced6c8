"""`valid_masks`: field-of-view and no-data masks, outside which the labels of any format are ignored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from robustseg.data.annotations.base import Annotation
from robustseg.data.file_index import index_by_key
from robustseg.data.hashing import get_file_fingerprint, hash_page
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.samples import count_model_labelled_annotations
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage, Pixels, is_raster, list_pages
from robustseg.formats.mask_binary import BinaryMaskReader
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.provenance import hash_json


@dataclass(frozen=True)
class ValidRegionAnnotation(Annotation):
    """`labels`, with IGNORE_INDEX outside the foreground of `valid_mask`."""

    labels: Annotation
    valid_mask: ImagePage
    reader: BinaryMaskReader

    def __str__(self) -> str:
        return str(self.labels)

    @property
    def is_empty(self) -> bool:
        return self.labels.is_empty

    def list_files(self) -> Sequence[Path]:
        return [*self.labels.list_files(), self.valid_mask.file]

    def read(self, palette: dict[int, int] | None = None) -> Pixels:
        page_count = len(list_pages(self.valid_mask.file, split_rasters=False))
        if self.valid_mask.index is None and page_count > 1:
            raise UserError(
                f"{self.valid_mask} has {page_count:,} pages. It requires one page, or as many as "
                f"{self.file}."
            )
        mask, is_valid = self.labels.read(palette), self.reader.read_foreground(self.valid_mask)
        if mask.shape != is_valid.shape:
            raise UserError(
                f"{self.valid_mask} is {is_valid.shape[1]}×{is_valid.shape[0]}, but {self.labels} is "
                f"{mask.shape[1]}×{mask.shape[0]}. Export both at the same size."
            )
        return np.where(is_valid, mask, np.uint8(IGNORE_INDEX))

    def count_ambiguous_pixels(self) -> int:
        return self.labels.count_ambiguous_pixels()

    def compute_hash(self) -> str:
        return hash_json([self.labels.compute_hash(), hash_page(self.valid_mask)])

    def get_fingerprint(self) -> str:
        file = self.valid_mask.file
        return f"{self.labels.get_fingerprint()} {file.name} {get_file_fingerprint(file)}"

    def list_pages(self) -> Sequence[Self]:
        label_pages, valid_pages = self.labels.list_pages(), list_pages(self.valid_mask.file)
        if len(valid_pages) != len(label_pages):
            if is_raster(self.file):  # A valid mask that is not a TIFF has no windows.
                return [self]
            valid_pages = [self.valid_mask] * len(label_pages)
        return [
            replace(self, labels=labels, valid_mask=page)
            for labels, page in zip(label_pages, valid_pages, strict=True)
        ]

    @classmethod
    def count_model_labelled(cls, annotations: Sequence[Self]) -> int:
        return count_model_labelled_annotations(annotation.labels for annotation in annotations)


def get_labels(annotation: Annotation) -> Annotation:
    """Return `annotation` as its source created it, without a valid mask."""
    return annotation.labels if isinstance(annotation, ValidRegionAnnotation) else annotation


class ValidMaskIndex:
    """The valid masks of `dataset` for `split_directory`. Duplicate keys are appended to `errors`."""

    def __init__(self, dataset: ResolvedDataset, split_directory: str, errors: list[str]) -> None:
        self._dataset, self._errors = dataset, errors
        self._path = dataset.resolve_path(dataset.config.valid_masks or "", split_directory)
        if not (files := dataset.find_valid_mask_files(split_directory)):
            raise UserError(
                f"{self._path} is not a mask file, or a directory with masks named "
                f"{dataset.valid_mask_filename_pattern.format_name('*')}. Check `valid_masks` in "
                f"{dataset.config_path}."
            )
        self._files = index_by_key(files, errors)
        self._shared_file = self._path if self._path.is_file() else None
        self._reader = BinaryMaskReader(dataset.config_path, siblings=[*self._files.values()])
        self._missing_keys: list[str] = []

    def restrict_annotation(self, key: str, annotation: Annotation) -> Annotation:
        """Return `annotation` restricted to the valid mask of the sample `key`; unchanged if it has none."""
        if (file := self._shared_file or self._files.get(key)) is None:
            self._missing_keys.append(key)
            return annotation
        return ValidRegionAnnotation(annotation.file, annotation, ImagePage(file), self._reader)

    def report_missing_masks(self) -> None:
        """Append one error for all keys for which `restrict_annotation` found no file."""
        if keys := self._missing_keys:
            expected = self._dataset.valid_mask_filename_pattern.format_name(keys[0])
            self._errors.append(
                f"{self._path} has no valid mask for {len(keys):,} image(s), such as {expected}. Add the "
                f"files, or set `valid_mask_prefix` or `valid_mask_suffix` in {self._dataset.config_path} to "
                f"match names such as {min(self._files.values()).name}."
            )
