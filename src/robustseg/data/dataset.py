"""`Dataset`: the classes of a data set, and the samples of each split."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from robustseg.data.annotations.base import Annotation, FileIndex
from robustseg.data.annotations.registry import create_source
from robustseg.data.benchmarks import get_builtin_exclusions
from robustseg.data.exclusions import check_exclusions, is_key_listed, normalize_entries
from robustseg.data.locate import resolve_dataset
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.samples import Sample
from robustseg.data.splits import ALL_SPLITS as ALL_SPLITS
from robustseg.data.splits import SplitResolver, get_directory_groups
from robustseg.data.valid_masks import ValidMaskIndex
from robustseg.errors import LocatedMessage, UserError, combine_errors
from robustseg.formats.bands import MAX_BANDS
from robustseg.formats.colors import get_default_color
from robustseg.formats.images import decode_preview, is_raster, list_pages
from robustseg.formats.paths import PathLike, ensure_list


@dataclass
class SplitIndex:
    """The samples of one split, and the errors that are detectable without decoding an image."""

    samples: list[Sample] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    excluded_count: int = 0  # By `exclude`, `exclude_if_broken` and `unannotated_images: unlabelled`.
    unannotated_count: int = 0  # Images that an annotation file lists without any annotation.

    def require_valid(self) -> SplitIndex:
        """Return this index, or raise a UserError that lists its `errors`."""
        if self.errors:
            raise combine_errors(self.errors)
        return self


class Dataset:
    """The data set at `data`: a YAML file, a directory with a `dataset.yaml`, or a benchmark's directory."""

    def __init__(self, data: PathLike | ResolvedDataset) -> None:
        self._resolved = resolved = data if isinstance(data, ResolvedDataset) else resolve_dataset(data)
        self.config, self.root, self.config_path = resolved.config, resolved.root, resolved.config_path
        self.name = resolved.name
        self.annotation_source = create_source(resolved)
        self.label_mapping = self.annotation_source.label_mapping
        self.classes = self.label_mapping.classes
        self.bands: Sequence[int] | None = self.config.bands
        self.splits_rasters = True  # Each window of a large raster is a sample.
        self._splits = SplitResolver(resolved, self.annotation_source)

    @property
    def has_automatic_split(self) -> bool:
        """Whether `val_share` defines the splits, because no directories or list files do."""
        return self._splits.is_automatic

    def list_directory_groups(self, split: str) -> list[str]:
        """Return the directory that `split_by: directory` would group each sample of `split` by."""
        groups = get_directory_groups(self._splits.get_file_index(split).all_keys)
        return [groups[key] for key in self._splits.list_keys(split, [])]

    def rename_classes(self, new_names: Mapping[str, str]) -> Dataset:
        """Return a copy in which `classes`, and those of its samples, are mapped by `new_names`."""
        renamed = copy.copy(self)
        renamed.classes = [new_names[name] for name in self.classes]
        return renamed

    def inherit_settings(self, bands: Sequence[int] | None, splits_rasters: bool) -> Dataset:
        """Return a copy that has `splits_rasters`, and reads `bands` unless its config selects others."""
        dataset = copy.copy(self)
        dataset.bands, dataset.splits_rasters = self.bands or bands, splits_rasters
        return dataset

    def get_class_color(self, name: str, index: int) -> str:
        """Return the colour of class `name`: from `colours`, from the masks, or the default for `index`."""
        class_index = self.classes.index(name)
        configured = self.config.colours.get(self.label_mapping.classes[class_index])
        return configured or self.label_mapping.get_mask_color(class_index) or get_default_color(index)

    def serialize_label_mapping(self) -> str:
        """Return the settings that determine the decoded masks, as JSON for cache keys and fingerprints."""
        mapping = self.label_mapping
        fields = [mapping.classes, sorted(mapping.indices.items()), mapping.ignores_unlisted]
        return json.dumps([*fields, *filter(None, [self.config.decoding_options])])

    def get_file_index(self, split: str) -> FileIndex:
        """Return the images and annotations in the directories of `split`."""
        return self._splits.get_file_index(split)

    def list_splits(self) -> list[str]:
        """Return the names of the splits that exist, or are required to."""
        return self._splits.list_splits()

    def find_unlisted_images(self) -> list[Path]:
        """Return the annotated images that no split's list file or directories include."""
        return self._splits.find_unlisted_images()

    def list_samples(self, split: str) -> list[Sample]:
        """Return the samples of `split`, sorted by key. Raises UserError if its index has errors."""
        return self.index_split(split).require_valid().samples

    def index_split(self, split: str) -> SplitIndex:
        """Return the samples of `split`, sorted by key, with its errors. Raises UserError if it is empty."""
        if split == ALL_SPLITS and self.config.has_split_directories and (splits := self.list_splits()):
            return _merge_indexes([self.index_split(name) for name in splits])
        files = self._splits.get_file_index(split)
        index = SplitIndex(errors=[*files.errors, *self._exclusion_errors])
        excluded = normalize_entries(self.config.exclude)
        excluded_if_broken = normalize_entries(self.config.exclude_if_broken)
        unlabelled_keys = self._splits.get_unlabelled_keys(files)
        valid_masks = None
        if self.config.valid_masks:
            valid_masks = ValidMaskIndex(
                self._resolved, self._resolved.get_split_directory(split), index.errors
            )
        for key in sorted(self._splits.list_keys(split, index.errors)):
            image, annotation = files.images.get(key), files.annotations.get(key)
            sample = None
            if image and annotation:
                sample = Sample(
                    image, annotation, self.classes, None, self.config.intensity_range, self.bands
                )
            index.unannotated_count += key in files.unannotated_keys
            if (
                is_key_listed(key, excluded)
                or key in unlabelled_keys
                or (is_key_listed(key, excluded_if_broken) and not _is_readable(sample))
            ):
                index.excluded_count += 1
            elif sample:
                if valid_masks:
                    sample = replace(
                        sample, annotation=valid_masks.restrict_annotation(key, sample.annotation)
                    )
                pages = _expand_pages(sample, self.splits_rasters, index.errors)
                index.samples += self._splits.select_pages(pages, split)
            else:
                index.errors.append(self._describe_unpaired(key, image, annotation, split))
        if valid_masks:
            valid_masks.report_missing_masks()
        if not index.samples and not index.errors:
            raise UserError(f"The '{split}' split of {self.name} is empty. Check {self.config_path}.")
        return index

    @cached_property
    def _exclusion_errors(self) -> list[str]:
        entries = normalize_entries(self.config.exclude) - get_builtin_exclusions(self.config.benchmark)
        return check_exclusions(entries, self._splits.iterate_all_keys(), self.config_path)

    def _describe_unpaired(
        self, key: str, image: Path | None, annotation: Annotation | None, split: str
    ) -> str:
        """Return the error message for a `key` that lacks its `image` or its `annotation`."""
        if image:
            reason, pattern = f"{image} has no mask", self.config.annotation_pattern
            missing = self.annotation_source.describe_expected_annotation(key)
        else:
            reason, pattern = f"{annotation} has no image", self.config.images
            missing = self._resolved.image_filename_pattern.format_name(key)
        path = self._resolved.resolve_path(pattern, self._resolved.get_split_directory(split))
        message = f"{reason}. Add {missing} to {path}, or list '{key}' under `exclude`."
        return LocatedMessage(message, image or annotation, f"missing file in {pattern}")


def open_datasets(data: PathLike | Sequence[PathLike]) -> list[Dataset]:
    """Return a Dataset for each path in `data`, of which there must be at least one."""
    paths: list[PathLike] = ensure_list(data)
    if not paths:
        raise UserError("No data set was given. Pass at least one.")
    return [Dataset(path) for path in paths]


def _merge_indexes(indexes: Sequence[SplitIndex]) -> SplitIndex:
    """Return the union of `indexes`, without duplicate samples or errors."""
    samples_by_page = {sample.page: sample for index in indexes for sample in index.samples}
    return SplitIndex(
        samples=list(samples_by_page.values()),
        errors=list(dict.fromkeys(error for index in indexes for error in index.errors)),
        excluded_count=sum(index.excluded_count for index in indexes),
        unannotated_count=sum(index.unannotated_count for index in indexes),
    )


def _expand_pages(sample: Sample, splits_rasters: bool, errors: list[str]) -> list[Sample]:
    """Return a sample for each page of `sample` and, with `splits_rasters` or by necessity, each window.

    A page count mismatch is appended to `errors`.
    """
    image_pages, annotation_pages = list_pages(sample.image, sample.bands), sample.annotation.list_pages()
    if is_raster(sample.image) or is_raster(sample.annotation.file):
        directory = sample.page.find_tiff_directory()
        is_split = splits_rasters or (directory and directory.exceeds_decoding_limit)
        # Labels that are not a TIFF of the same size can only be read whole.
        if not is_split or len(image_pages) != len(annotation_pages):
            return [sample]
    if len(image_pages) != len(annotation_pages):
        hint = ""
        if len(annotation_pages) == 1 and len(image_pages) <= MAX_BANDS:
            hint = f" If the pages are bands, set `bands: {list(range(1, len(image_pages) + 1))}`."
        errors.append(
            f"{sample.image} has {len(image_pages):,} page(s), and its mask {sample.annotation} has "
            f"{len(annotation_pages):,}. Each image page requires one mask page.{hint}"
        )
        return []
    if len(image_pages) == 1:
        return [sample]
    return [
        replace(sample, page_index=page_index, annotation=annotation)
        for page_index, annotation in enumerate(annotation_pages)
    ]


def _is_readable(sample: Sample | None) -> bool:
    try:
        return (
            sample is not None and sample.read_mask(decode_preview(sample.page, 1, sample.bands)[0]).size > 0
        )
    except UserError:
        return False
