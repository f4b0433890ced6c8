"""Scanning a run's source data sets, and merging their classes by name. This needs no training config."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations
from statistics import fmean, median

import numpy as np
from numpy.typing import NDArray

from robustseg.data.dataset import Dataset, SplitIndex
from robustseg.data.input_formats import describe_low_contrast, resolve_bands, resolve_input_format
from robustseg.data.scan import ScannedSample, scan_splits
from robustseg.dataloading.cache import SampleCache
from robustseg.errors import UserError, combine_errors, format_truncated_list
from robustseg.formats.bands import RGB_CHANNEL_COUNT, RGB_FORMAT, InputFormat, describe_bands
from robustseg.formats.class_names import find_common_spellings
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.masks import MAX_CLASSES
from robustseg.system.threads import count_usable_cores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScannedSource:
    """One source `dataset`, with the scanned samples of its `train` and `val` splits."""

    dataset: Dataset
    train: list[ScannedSample]
    val: list[ScannedSample]
    input_format: InputFormat


class PooledDataset:
    """The concatenated samples of `sources`. Use `scan_datasets` to create one.

    `colors` maps each pooled class name to its colour, in the order of the pooled class indices.
    Images are read in `input_format`. `sampling_weights` has the weight of an image in each source, or is
    None if the sources are sampled as one data set.
    """

    def __init__(
        self, sources: list[ScannedSource], colors: dict[str, str], input_format: InputFormat
    ) -> None:
        self.sources, self.colors, self.input_format = sources, colors, input_format
        self.classes = list(colors)
        self.sampling_weights: list[float] | None = None
        self.train = [scanned for source in sources for scanned in source.train]
        self.val = [scanned for source in sources for scanned in source.val]

    @cached_property
    def class_pixels_ic(self) -> NDArray[np.int64]:
        """The pixel count of each pooled class in each training image, as images × classes."""
        pooled_indices = {name: index for index, name in enumerate(self.classes)}
        pixels_ic = np.zeros((len(self.train), len(pooled_indices)), np.int64)
        for row, scanned in zip(pixels_ic, self.train, strict=True):
            counts = scanned.stats.pixel_counts
            row[[pooled_indices[scanned.sample.classes[index]] for index in counts]] = list(counts.values())
        return pixels_ic

    @property
    def class_pixels(self) -> list[int]:
        """The pixel count of each pooled class in the whole training split."""
        return [int(count) for count in self.class_pixels_ic.sum(0)]

    @property
    def source_sizes(self) -> list[int]:
        """The number of training images in each source."""
        return [len(source.train) for source in self.sources]

    @property
    def median_pixel_count(self) -> float:
        """The median pixel count of the training images at their native size."""
        return median(math.prod(scanned.stats.size) for scanned in self.train)

    @property
    def has_fixed_pitch(self) -> bool:
        """Whether most training images are geospatial, so that an image of any size has their pixel pitch."""
        return 2 * sum(scanned.stats.is_geospatial for scanned in self.train) > len(self.train)

    def create_cache(self, resize: int | None) -> SampleCache:
        """Return a reader of the samples at the input pixel count `resize`, with no slots reserved."""
        return SampleCache(self.classes, resize, self.input_format)


def scan_datasets(
    datasets: Sequence[Dataset], workers: int | None = None, inherited_format: InputFormat | None = None
) -> PooledDataset:
    """Scan the training and validation samples of `datasets` in `workers` threads, and return their union.

    An invalid sample raises `UserError` here, before training starts. `inherited_format` is that of a base
    model or a teacher. Its fixed intensity ranges apply if no data set config sets a range.
    """
    datasets = _unify_class_names(datasets)
    _reject_duplicates(datasets)
    _log_missing_classes(datasets)
    colors = _merge_class_colors(datasets)
    prefers_rgb = inherited_format is not None
    sources = [_scan_source(dataset, workers or count_usable_cores(), prefers_rgb) for dataset in datasets]
    fixed_ranges = [item for item in (inherited_format or RGB_FORMAT).intensity_ranges if item.is_fixed]
    input_format = InputFormat(_select_bands(sources), _select_intensity_ranges(sources, fixed_ranges))
    return PooledDataset(sources, colors, input_format)


def list_pooled_classes(datasets: Sequence[Dataset]) -> list[str]:
    """Return the classes that `scan_datasets` would give for `datasets`, without reading any sample."""
    return list(_merge_class_colors(_unify_class_names(datasets)))


def compute_mean_pixel_count(samples: Sequence[ScannedSample], resize: int | None) -> float:
    """Return the mean input pixel count of `samples`: `resize` if it is set, and else their native mean."""
    return resize or fmean(math.prod(scanned.stats.size) for scanned in samples)


def _unify_class_names(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return `datasets` with each class spelt as in the first data set that has it."""
    spellings = find_common_spellings([dataset.classes for dataset in datasets])
    return [dataset.rename_classes(spellings) for dataset in datasets]


def _reject_duplicates(datasets: Sequence[Dataset]) -> None:
    for first, second in combinations(datasets, 2):
        if first.root.resolve() == second.root.resolve() and first.config == second.config:
            raise UserError(f"{first.config_path} is given twice in `data`. Pass each data set once.")


def _log_missing_classes(datasets: Sequence[Dataset]) -> None:
    all_classes = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
    for dataset in datasets:
        if missing := [name for name in all_classes if name not in dataset.classes]:
            logger.info(
                f"{dataset.name} has no {format_truncated_list(missing, 20)}; "
                "those classes are learnt from the other data sets only."
            )


def _merge_class_colors(datasets: Sequence[Dataset]) -> dict[str, str]:
    """Return the colour of every class in `datasets`, in order of first appearance."""
    colors: dict[str, str] = {}
    for dataset in datasets:
        for name in dataset.classes:
            colors.setdefault(name, dataset.get_class_color(name, len(colors)))
    if len(colors) > MAX_CLASSES:
        raise UserError(
            f"The data sets have {len(colors)} classes together; the limit is {MAX_CLASSES}. "
            "Merge some in their `classes`."
        )
    return colors


def _scan_source(dataset: Dataset, workers: int, prefers_rgb: bool) -> ScannedSource:
    train = dataset.index_split("train")
    val = dataset.index_split("val") if "val" in dataset.list_splits() else SplitIndex()
    scanned, scan_errors = scan_splits(dataset, {"train": train.samples, "val": val.samples}, workers)
    if errors := list(dict.fromkeys([*train.errors, *val.errors, *scan_errors])):
        raise combine_errors(errors)
    if not val.samples:
        logger.info(f"{dataset.name} has no 'val' split, so the model is not validated on it.")
    bands = resolve_bands(dataset, [*scanned["train"], *scanned["val"]], prefers_rgb)
    if bands or any(scanned_sample.stats.bands for scanned_sample in scanned["train"]):
        logger.info(f"{dataset.name}: reading {describe_bands(bands)}. `bands` selects others.")
    input_format = resolve_input_format(dataset, scanned["train"], bands)
    if warning := describe_low_contrast(dataset, scanned["train"], input_format):
        logger.warning(f"Warning: {warning}")
    if excluded_count := train.excluded_count + val.excluded_count:
        logger.info(f"{dataset.name}: skipping {excluded_count:,} excluded or known bad samples.")
    return ScannedSource(dataset, scanned["train"], scanned["val"], input_format)


def _select_bands(sources: Sequence[ScannedSource]) -> Sequence[int] | None:
    """Return the bands of the model. A source that selects its own needs only the same number of them."""
    reference = next((source for source in sources if not source.dataset.bands), sources[0])
    bands = reference.input_format.bands
    for source in sources:
        source_bands = source.input_format.bands
        has_same_count = len(source_bands or ()) in ([len(bands)] if bands else [1, RGB_CHANNEL_COUNT])
        if source_bands != bands and not (source.dataset.bands and has_same_count):
            raise UserError(
                f"{reference.dataset.name} has {describe_bands(bands)}, but {source.dataset.name} has "
                f"{describe_bands(source_bands)}. Select the same number of bands in each with `bands`."
            )
    return bands


def _select_intensity_ranges(
    sources: Sequence[ScannedSource], inherited_ranges: Sequence[IntensityRange]
) -> list[IntensityRange]:
    ranges = {source.dataset.config_path: source.input_format.intensity_ranges for source in sources}
    fixed_paths = [path for path in ranges if ranges[path] and ranges[path][0].is_fixed]
    measured_paths = [path for path in ranges if ranges[path] and path not in fixed_paths]
    if fixed_paths and measured_paths:
        raise UserError(
            f"{fixed_paths[0]} sets intensity_range, which the model applies to every image with more than "
            f"8 bits. Set it in {format_truncated_list(measured_paths)} too, or remove it."
        )
    if measured_paths and inherited_ranges:
        logger.info(
            f"The intensity range is {inherited_ranges[0]}, as set for the base model or the teacher."
        )
        return list(inherited_ranges)
    return list(dict.fromkeys(chain.from_iterable(ranges.values())))
