"""Pairing a directory's predicted mask files with the images of data sets, by name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from robustseg.data.dataset import Dataset
from robustseg.data.file_index import FilenamePattern
from robustseg.data.samples import Sample
from robustseg.data.schema import STANDARD_SPLITS
from robustseg.errors import LocatedMessage, combine_errors, format_truncated_list
from robustseg.formats.images import ImagePage, find_images, list_pages

logger = logging.getLogger(__name__)

# A word that a tool adds to every file name, as in `a_pred.png` or `pred_a.png`.
_AFFIX_PATTERNS = (re.compile(r"[_.-][^\W\d_]+$"), re.compile(r"^[^\W\d_]+[_-]"))

type _Key = tuple[str, int | None]  # A stem and a page index.


class _MaskFile(NamedTuple):
    page: ImagePage
    directories: tuple[str, ...]  # Below the directory of predictions.


class _Match(NamedTuple):
    """The files that fit a sample equally well. A greater `rank` is a closer fit."""

    rank: tuple[int, ...]
    pages: list[ImagePage]


class MaskMatcher:
    """Assigns each mask file below `directory` to at most one of `samples_by_dataset`.

    A file fits an image if it has the stem of the image or of its ground-truth mask. Subdirectories decide
    among several that fit. A file in a subdirectory named after another data set, split or image directory
    never fits. All windows of a raster get the same file.
    """

    def __init__(self, directory: Path, samples_by_dataset: Mapping[Dataset, Sequence[Sample]]) -> None:
        self._directory = directory
        self._files_by_key, self._files_by_stripped_key = _index_files(directory)
        directories_by_sample = {
            sample: _list_image_directories(dataset, sample)
            for dataset, samples in samples_by_dataset.items()
            for sample in samples
        }
        self._reserved_names = {name for names in directories_by_sample.values() for name in names}
        if not self._reserved_names.isdisjoint(STANDARD_SPLITS):
            self._reserved_names.update(STANDARD_SPLITS)
        self._matches = {
            sample: match
            for dataset, samples in samples_by_dataset.items()
            for sample in samples
            if (match := self._find_match(dataset, sample, directories_by_sample[sample]))
        }
        self._samples_by_page: dict[ImagePage, dict[Path, Sample]] = defaultdict(dict)
        for sample, match in self._matches.items():
            for page in match.pages:
                self._samples_by_page[page].setdefault(sample.image, sample)

    def require_pages(self, samples: Sequence[Sample]) -> dict[Sample, ImagePage]:
        """Return the predicted mask of each of `samples`. Raise UserError if one is missing or ambiguous."""
        pages, errors = {}, []
        for sample in samples:
            if isinstance(result := self._select_page(sample), ImagePage):
                pages[sample] = result
            else:
                errors.append(result)
        if not errors:
            return pages
        if not self._matches:
            errors.append(
                f"{self._directory} has no model.json, so it was read as a directory of predicted masks. "
                "None of its files matches an image: "
                f"{format_truncated_list(self._list_unused_pages(), 3)}."
            )
        raise combine_errors(errors)

    def log_unused_files(self) -> None:
        """Warn about the files that belong to no sample."""
        if pages := self._list_unused_pages():
            logger.warning(
                f"{len(pages):,} files in {self._directory} match no image of the evaluated split, and are "
                f"not scored: {format_truncated_list(pages, 3)}."
            )

    def _list_unused_pages(self) -> list[ImagePage]:
        pages = dict.fromkeys(file.page for files in self._files_by_key.values() for file in files)
        return [page for page in pages if page not in self._samples_by_page]

    def _find_match(self, dataset: Dataset, sample: Sample, directories: tuple[str, ...]) -> _Match | None:
        page_index = None if sample.page.find_window() else sample.page_index
        pages_by_rank: dict[tuple[int, ...], list[ImagePage]] = defaultdict(list)
        for is_exact, index in ((True, self._files_by_key), (False, self._files_by_stripped_key)):
            for priority, stem in enumerate(dict.fromkeys(_iter_stems(dataset, sample))):
                for page, file_directories in index.get((stem, page_index), ()):
                    unshared_names = set(file_directories).difference(directories)
                    if unshared_names.isdisjoint(self._reserved_names):
                        is_same_path = (
                            directories[len(directories) - len(file_directories) :] == file_directories
                        )
                        shared_count = len(set(file_directories) - unshared_names)
                        pages_by_rank[shared_count, is_same_path, is_exact, -priority].append(page)
        return _Match(*max(pages_by_rank.items())) if pages_by_rank else None

    def _select_page(self, sample: Sample) -> ImagePage | str:
        """Return the predicted mask of `sample`, or an error message."""
        if match := self._matches.get(sample):
            if len(match.pages) > 1:
                return LocatedMessage(
                    f"{sample.page} matches several predicted masks: {format_truncated_list(match.pages)}. "
                    "Pass the directory that holds only one of them.",
                    sample.page,
                    "several masks",
                )
            conflicts = [
                other
                for other in self._samples_by_page[match.pages[0]].values()
                if other.image != sample.image and self._matches[other].rank >= match.rank
            ]
            if not conflicts:
                return match.pages[0]
            if all(self._matches[other].rank == match.rank for other in conflicts):
                return LocatedMessage(
                    f"{match.pages[0]} matches both {sample.page} and {conflicts[0].page}. Put the masks in "
                    "subdirectories named after the images' directories or data sets.",
                    sample.page,
                    "several images",
                )
        return LocatedMessage(
            f"{sample.page} has no predicted mask in {self._directory}. Add {sample.image.stem}.png.",
            sample.page,
            "no mask",
        )


def _index_files(directory: Path) -> tuple[dict[_Key, list[_MaskFile]], dict[_Key, list[_MaskFile]]]:
    """Return the pages below `directory` by key, and by key without an affix that all stems have."""
    names = {name: PurePosixPath(_normalize_name(name)) for name in find_images(directory)}
    common_patterns = [
        pattern
        for pattern in _AFFIX_PATTERNS
        if len({tuple(pattern.findall(path.stem)) for path in names.values()}) == 1
    ]
    files_by_key, files_by_stripped_key = defaultdict(list), defaultdict(list)
    for name, path in names.items():
        stripped_stems = {pattern.sub("", path.stem) for pattern in common_patterns} - {path.stem}
        for page in list_pages(directory / name, split_rasters=False):
            file = _MaskFile(page, path.parent.parts)
            files_by_key[path.stem, page.index].append(file)
            for stem in stripped_stems:
                files_by_stripped_key[stem, page.index].append(file)
            if page.index is None and path.stem.isdecimal():  # `predict` writes page 3 as STEM/000003.png.
                files_by_key[path.parent.name, int(path.stem)].append(_MaskFile(page, path.parent.parts[:-1]))
    return files_by_key, files_by_stripped_key


def _iter_stems(dataset: Dataset, sample: Sample) -> Iterator[str]:
    """Yield the stems that a prediction for `sample` may have, the most specific first."""
    pattern = FilenamePattern(dataset.config.image_prefix, dataset.config.image_suffix)
    yield _normalize_name(sample.image.name)  # `predict` keeps the extension where stems collide.
    yield _normalize_name(sample.image.stem)
    if key := pattern.extract_key(sample.image.name):
        yield key
    if not dataset.config.annotations and not dataset.config.has_class_masks:
        yield _normalize_name(sample.annotation.file.stem)


def _list_image_directories(dataset: Dataset, sample: Sample) -> tuple[str, ...]:
    """Return the names of `dataset` and of its root, and then of the directories down to `sample.image`."""
    root, parent = dataset.root.absolute(), sample.image.absolute().parent
    names = parent.relative_to(root).parts if parent.is_relative_to(root) else parent.parts
    return tuple(map(_normalize_name, (dataset.name, root.name, *names)))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS and Linux use different normal forms.
