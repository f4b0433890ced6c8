"""A directory of predicted masks, from `predict` or another tool, which is scored in place of a model."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from robustseg.data.annotations.masks import MaskWriter
from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.distributed.communicator import Communicator
from robustseg.errors import UserError
from robustseg.evaluation.datasets import iter_sample_results
from robustseg.evaluation.loop import Evaluator, ImageResult, LabeledImage
from robustseg.evaluation.mask_matching import MaskMatcher
from robustseg.evaluation.mask_values import ObservedValues, PredictedMaskReader, select_encoding
from robustseg.evaluation.predictions import Predictions, SamplesByDataset
from robustseg.evaluation.protocols import transform_mask
from robustseg.formats.images import ImagePage, Pixels, find_images
from robustseg.formats.metadata import (
    FINAL_MODEL_DIRECTORY,
    METADATA_FILE,
    ROW_FILE,
    RUN_FILE,
    validate_versioned_content,
)
from robustseg.formats.paths import PathLike
from robustseg.formats.rasters import Window
from robustseg.formats.sizes import Size, get_size, resize_mask
from robustseg.inference.manifest import MANIFEST_FILE, ManifestHeader
from robustseg.inference.writers import GeoTiffWriter
from robustseg.system.console import track_progress
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

_MODEL_FILES = (METADATA_FILE, f"{FINAL_MODEL_DIRECTORY}/{METADATA_FILE}", RUN_FILE, ROW_FILE)
_RESULT_DIRECTORIES = (MaskWriter.directory, GeoTiffWriter.directory)  # Where `predict` writes class indices.
_NO_CLASS = "(no class)"  # No data set lists it, so its pixels are false negatives.


def is_mask_directory(path: Path) -> bool:
    """Return whether `path` is a directory that has image files, and is not a model or a run."""
    return (
        path.is_dir() and not any((path / name).exists() for name in _MODEL_FILES) and bool(find_images(path))
    )


class StoredPredictions(Predictions):
    """Reads the masks of `samples_by_dataset` from the directory `path`, on each rank of `communicator`.

    `split_samples` also has the samples that `limit` skips, whose masks are optional.
    `evaluate` describes `mask_values`.
    """

    def __init__(
        self,
        path: Path,
        split_samples: SamplesByDataset,
        samples_by_dataset: SamplesByDataset,
        mask_values: PathLike,
        communicator: Communicator,
    ) -> None:
        if (path / DATASET_CONFIG_FILENAME).exists():
            raise UserError(
                f"{path} is a data set. Pass a model or a directory of predicted masks, and then the data."
            )
        self.path, self._communicator = path, communicator
        directory = _find_masks(path)
        matcher = MaskMatcher(directory, split_samples)
        pages = matcher.require_pages(
            [sample for samples in samples_by_dataset.values() for sample in samples]
        )
        self._pages = {sample: _select_window(sample, page) for sample, page in pages.items()}
        matcher.log_unused_files()
        self._reader = PredictedMaskReader(directory, list(self._pages.values()))
        known_classes = _read_model_classes(directory)
        self._encodings = {
            dataset: select_encoding(self._scan_values(samples), dataset, mask_values, known_classes)
            for dataset, samples in samples_by_dataset.items()
        }

    def get_classes(self, dataset: Dataset) -> Sequence[str]:
        return [*self._encodings[dataset].classes, _NO_CLASS]

    def create_evaluator(self, dataset: Dataset) -> Evaluator:
        # The stored mask replaces the image, which is never decoded.
        return Evaluator.from_function(attrgetter("rgb"), dataset.classes, self.get_classes(dataset))

    def iter_results(
        self,
        evaluator: Evaluator,
        dataset: Dataset,
        samples: Sequence[Sample],
        transform_name: str,
        counts: Counter[str],
    ) -> Iterator[ImageResult]:
        resized_samples, encoding = [], self._encodings[dataset]
        read_whole_mask = lru_cache(maxsize=1)(partial(self._reader.read_mask, encoding=encoding))

        def read_prediction(sample: Sample) -> Pixels:
            page, window = self._pages[sample], sample.page.find_window()
            if window and page.index is None and (size := _get_raster_size(sample.image)):
                if get_size(mask := read_whole_mask(page)) != size:
                    resized_samples.append(sample)
                return _crop_scaled_window(mask, window, size)
            return self._reader.read_mask(page, encoding)

        def read_masks(sample: Sample, palette: dict[int, int]) -> LabeledImage:
            page = self._pages[sample]
            target, mask = sample.read_mask(None, palette), read_prediction(sample)
            if (size := get_size(target)) != get_size(mask):
                if size[::-1] == get_size(mask):
                    raise UserError(
                        f"{page} is {size[0]}×{size[1]}, but {sample.annotation} is {size[1]}×{size[0]}. "
                        "Rotate the prediction; EXIF orientation is applied to both."
                    )
                resized_samples.append(sample)
            mask = resize_mask(mask, size)
            return LabeledImage(transform_mask(transform_name, mask), transform_mask(transform_name, target))

        yield from iter_sample_results(evaluator, dataset, samples, self._communicator, read_masks)
        counts["resized"] += len(resized_samples)

    def gather_settings(self) -> dict[str, Any]:
        mask_values = {dataset.name: encoding.name for dataset, encoding in self._encodings.items()}
        return {
            "mask_values": mask_values,
            "resize": None,
            "runtime": None,
            "device": None,
            "precision": None,
        }

    def _scan_values(self, samples: Sequence[Sample]) -> ObservedValues:
        pages = self._communicator.shard(list(dict.fromkeys(self._pages[sample] for sample in samples)))
        files = map_prefetched(self._reader.scan_values, pages, IO_THREAD_COUNT)
        local_files = list(track_progress(files, "Scanning predicted masks", len(pages)))
        return ObservedValues(self._communicator.gather_shards(local_files))


def _find_masks(path: Path) -> Path:
    """Return the masks' subdirectory if `path` is an output directory of `predict`, or else `path`."""
    names = _RESULT_DIRECTORIES if (path / MANIFEST_FILE).exists() else ()
    return next((path / name for name in names if is_mask_directory(path / name)), path)


def _select_window(sample: Sample, page: ImagePage) -> ImagePage:
    """Return the window of `page` for `sample` if both are rasters of one size, and otherwise `page`."""
    if sample.page.find_window() and _get_raster_size(page.file) == _get_raster_size(sample.image):
        return ImagePage(page.file, sample.page_index)
    return page


def _get_raster_size(path: Path) -> Size | None:
    directory = ImagePage(path).find_tiff_directory()
    return directory.size if directory and directory.is_raster else None


def _crop_scaled_window(mask: Pixels, window: Window, raster_size: Size) -> Pixels:
    """Return the part `window` of `mask` after nearest-neighbour resizing to `raster_size`."""
    rows, columns = (
        (2 * np.arange(span.start, span.stop) + 1) * side // (2 * raster_side)
        for span, side, raster_side in zip(window, get_size(mask), raster_size, strict=True)
    )
    return mask[np.ix_(rows, columns)]


def _read_model_classes(directory: Path) -> list[str] | None:
    """Return the model's classes if `directory` is, or is inside, the masks that `predict` wrote."""
    directory = directory.resolve()
    for ancestor in (directory, *directory.parents):
        if ancestor.name in _RESULT_DIRECTORIES and (path := ancestor.parent / MANIFEST_FILE).is_file():
            try:
                with path.open("rb") as file:
                    return validate_versioned_content(
                        ManifestHeader, json.loads(file.readline()), path
                    ).classes
            except ValueError as error:
                raise UserError(f"{path} is damaged: {error}. Restore it, or predict again.") from None
    return None
