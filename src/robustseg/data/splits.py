"""Assigning sample keys to splits: by directory, by list file, or automatically by `val_share`."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from robustseg.data.annotations.base import AnnotationSource, FileIndex
from robustseg.data.file_index import KeyMatcher, get_directory
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.schema import LIST_FILE_SUFFIXES, SPLIT_PLACEHOLDER, STANDARD_SPLITS, is_list_file
from robustseg.data.split_lists import read_split_list
from robustseg.errors import UserError, format_truncated_list, suggest_choice
from robustseg.formats.images import list_pages

ALL_SPLITS = "all"  # The split name that selects every sample.


def split_automatically(keys: Collection[str], val_share: float) -> dict[str, list[str]]:
    """Return `keys` in natural order, with the last `val_share` of them under "val" and the rest in "train".

    A single cut keeps consecutive video frames in the same split.
    """
    sorted_keys = sorted(keys, key=get_natural_sort_key)
    val_count = round(val_share * len(sorted_keys))
    if 0 < val_share < 1:
        val_count = min(max(val_count, 1), len(sorted_keys) - 1)
    train_count = len(sorted_keys) - val_count
    return {"train": sorted_keys[:train_count], "val": sorted_keys[train_count:]}


def split_by_directory(keys: Collection[str], val_share: float) -> dict[str, list[str]]:
    """Return `keys` as `split_automatically` does, with the cut moved to the nearest directory boundary."""
    if val_share in (0, 1):
        return split_automatically(keys, val_share)
    groups = get_directory_groups(keys)
    sample_counts = Counter(groups.values())
    if len(sample_counts) < 2:
        raise UserError(
            "`split_by: directory` requires images in at least two directories: below `images`, or matched "
            "by a `*` in it. Change `images`, or remove `split_by`."
        )
    sorted_keys = sorted(keys, key=lambda key: (get_natural_sort_key(groups[key]), get_natural_sort_key(key)))
    cuts = accumulate(sample_counts[name] for name in sorted(sample_counts, key=get_natural_sort_key)[:-1])
    train_count = min(cuts, key=lambda cut: abs(cut - (1 - val_share) * len(keys)))
    return {"train": sorted_keys[:train_count], "val": sorted_keys[train_count:]}


def get_directory_groups(keys: Collection[str]) -> dict[str, str]:
    """Return the directory of each of `keys`, down to the first level at which they differ."""
    parts = {key: get_directory(key).split("/") for key in keys}
    depth = len(os.path.commonprefix(list(parts.values()))) + 1  # noqa: RUF071
    return {key: "/".join(key_parts[:depth]) for key, key_parts in parts.items()}


def get_natural_sort_key(key: str) -> tuple[list[str | int], str]:
    """Return a key that compares digit sequences as numbers, so that frame_9 precedes frame_10."""
    parts = re.split(r"(\d+)", key)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], key


class SplitResolver:
    """Determines the splits of `dataset` and their sample keys, among the files that `source` indexes."""

    def __init__(self, dataset: ResolvedDataset, source: AnnotationSource) -> None:
        self._dataset, self._config, self._source = dataset, dataset.config, source
        self._file_indexes: dict[str, FileIndex] = {}  # By split directory name.

    @property
    def is_automatic(self) -> bool:
        """Whether neither directories nor list files define the splits."""
        return not (self._config.has_split_directories or self._config.splits)

    @property
    def _is_unsplit(self) -> bool:
        """Whether nothing is held out. Training is then not validated, and evaluation scores all samples."""
        return self.is_automatic and self._config.val_share == 0

    def list_splits(self) -> list[str]:
        """Return the splits that exist, or are required to."""
        if self.is_automatic:
            keys_by_split = self._split_keys(self.get_file_index(ALL_SPLITS))
            return [split for split, keys in keys_by_split.items() if keys]
        return [split for split in self._dataset.candidate_splits if self._is_expected(split)]

    def get_file_index(self, split: str) -> FileIndex:
        """Return the files in the directories of `split`, which other splits may share. It is cached."""
        split_directory = self._dataset.get_split_directory(split)
        if split_directory not in self._file_indexes:
            self._file_indexes[split_directory] = self._source.index_files(split_directory)
        return self._file_indexes[split_directory]

    def list_keys(self, split: str, errors: list[str]) -> Iterable[str]:
        """Return the sample keys of `split`. Invalid lines of its list file are appended to `errors`."""
        files, configured_splits = self.get_file_index(split), self._config.splits
        if is_list_file(configured_splits.get(split, "")):
            patterns = self._dataset.image_filename_pattern, self._dataset.mask_filename_pattern
            list_path = self._dataset.root / str(configured_splits[split])
            return read_split_list(list_path, split, KeyMatcher(files.all_keys, patterns), errors)
        if split == ALL_SPLITS or self._config.has_split_directories:
            return self._get_sample_keys(files)
        if split in configured_splits:
            return self._select_directories(split, self._get_sample_keys(files), errors)
        keys_by_split = self._split_keys(files) if self.is_automatic else {}
        if split not in keys_by_split:
            hint = suggest_choice(split, [*(configured_splits or keys_by_split), ALL_SPLITS])
            raise UserError(f"{self._dataset.name} has no '{split}' split. {hint}")
        return keys_by_split["train" if self._is_unsplit else split]

    def iterate_all_keys(self) -> Iterator[str]:
        """Yield the key of every image and annotation in the directories of any split."""
        splits = (*STANDARD_SPLITS, *self._config.splits)
        for split in {self._dataset.get_split_directory(split): split for split in splits}.values():
            with suppress(UserError):  # Indexing that split reports it.
                yield from self.get_file_index(split).all_keys

    def get_unlabelled_keys(self, files: FileIndex) -> frozenset[str]:
        """Return the keys in `files` that `unannotated_images: unlabelled` excludes."""
        return files.unannotated_keys if self._config.unannotated_images == "unlabelled" else frozenset()

    def select_pages[Page](self, pages: Sequence[Page], split: str) -> Sequence[Page]:
        """Return those `pages` of one file that belong to `split`.

        All pages are in the same split, unless the data set is a single multi-page file.
        """
        if split == ALL_SPLITS or self._is_unsplit or not self._is_single_stack(self.get_file_index(split)):
            return pages
        indices = split_automatically([str(index) for index in range(len(pages))], self._config.val_share)
        return [pages[int(index)] for index in indices[split]]

    def find_unlisted_images(self) -> list[Path]:
        """Return the annotated images that no list file or directory under `splits` includes."""
        splits = self._config.splits
        if not splits or (self._config.has_split_directories and not any(map(is_list_file, splits.values()))):
            return []
        listed_keys = {key for split in self.list_splits() for key in self.list_keys(split, [])}
        return sorted(
            {
                image
                for files in self._file_indexes.values()
                for key, image in files.images.items()
                if key in files.annotations and key not in listed_keys
            }
        )

    def _select_directories(self, split: str, keys: Collection[str], errors: list[str]) -> set[str]:
        """Return the `keys` in the directories of `split`. One without any is appended to `errors`."""
        names, selected = self._config.splits[split], set()
        for name in [names] if isinstance(names, str) else names:
            literals = unicodedata.normalize("NFC", name).removeprefix("./").strip("/").split("*")
            regex = re.compile("[^/]*".join(map(re.escape, literals)) + "/")
            matches = {key for key in keys if regex.match(unicodedata.normalize("NFC", key))}
            if not matches:
                directories = sorted(set(get_directory_groups(keys).values()) - {""})
                errors.append(
                    f"{self._dataset.config_path}: splits: '{split}' has '{name}', which is not a list file "
                    f"({', '.join(LIST_FILE_SUFFIXES)}) or a directory of the images "
                    f"({format_truncated_list(directories) or 'they have none'}). Correct it, or add "
                    f"{SPLIT_PLACEHOLDER} to the paths."
                )
            selected |= matches
        return selected

    def _is_expected(self, split: str) -> bool:
        """Return whether `split` exists or is required to, so that indexing it reports what is missing."""
        config, split_directory = self._config, self._dataset.get_split_directory(split)
        exists_by_pattern = {
            config.images: bool(self._dataset.find_directories(config.images, split_directory)),
            config.annotation_pattern: self._source.has_annotations(split_directory),
        }
        existence = [exists for pattern, exists in exists_by_pattern.items() if SPLIT_PLACEHOLDER in pattern]
        if not existence:
            return True
        if split == "test":  # It is often published without labels.
            return all(existence)
        if config.benchmark:
            # Users extract only the images that they need, but one archive has the labels of all splits.
            return existence[0]
        return any(existence) or split in config.splits

    def _get_sample_keys(self, files: FileIndex) -> set[str]:
        """If only the images or only the annotations define the split, extra files of the other are valid."""
        images_have_split = SPLIT_PLACEHOLDER in self._config.images
        annotations_have_split = SPLIT_PLACEHOLDER in self._config.annotation_pattern
        if images_have_split and not annotations_have_split:
            return set(files.images)
        if images_have_split == annotations_have_split and not self._source.lists_images:
            return files.all_keys
        return set(files.annotations)

    def _split_keys(self, files: FileIndex) -> dict[str, list[str]]:
        keys, val_share = self._get_sample_keys(files), self._config.val_share
        if self._is_single_stack(files):  # `select_pages` divides it.
            return {"train": [*keys] if val_share < 1 else [], "val": [*keys] if val_share > 0 else []}
        # Unlabelled images do not affect the cut. They are counted as excluded from "train".
        unlabelled_keys = self.get_unlabelled_keys(files)
        split_keys = split_by_directory if self._config.split_by == "directory" else split_automatically
        keys_by_split = split_keys(keys - unlabelled_keys, val_share)
        return keys_by_split | {"train": [*keys_by_split["train"], *unlabelled_keys]}

    def _is_single_stack(self, files: FileIndex) -> bool:
        is_single_file = self.is_automatic and len(files.images) == 1
        return is_single_file and len(list_pages(next(iter(files.images.values())), self._config.bands)) > 1
