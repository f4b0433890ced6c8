"""The dataset scan: one pass that validates every sample, and computes statistics for sampling and `check`.

The statistics of valid samples are cached in the user's cache directory until their files change. A page is
one image of a file, since a TIFF or a GIF can have several.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from platformdirs import user_cache_path
from pydantic import TypeAdapter, ValidationError

from robustseg.data.dataset import Dataset
from robustseg.data.duplicates import HASH_INPUT_SIDE, compute_perceptual_hash
from robustseg.data.hashing import get_file_fingerprint, hash_page
from robustseg.data.regions import ClassCentroid, measure_class_regions
from robustseg.data.samples import Sample
from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.errors import LocatedMessage, UserError, format_truncated_list
from robustseg.formats.atomic import atomic_write
from robustseg.formats.bands import MAX_BANDS, RGB_CHANNEL_COUNT
from robustseg.formats.images import ImagePage, convert_to_rgb, decode_preview
from robustseg.formats.intensity import (
    IntensityStats,
    SampleArray,
    measure_intensity,
)
from robustseg.formats.mask_palettes import find_palette_conflict
from robustseg.formats.sizes import Size, get_size
from robustseg.formats.tiff import TiffDirectory
from robustseg.system.console import track_progress
from robustseg.system.threads import map_prefetched

_CACHE_VERSION = 5  # Increment it when the layout or the computation of SampleStats changes.
_MIN_SAMPLES_FOR_PROCESSES = 2000  # Scanning small files is bound by the GIL.
_SAMPLES_PER_TASK = 64
_WORKER_IDLE_TIMEOUT_SECONDS = 2
_MAX_BLANK_CONTRAST = 2  # In 8-bit levels.


class SampleStats(NamedTuple):
    """The cached measurements of one valid sample. The cache stores the fields by position."""

    fingerprint: str  # Of the image file and the annotation.
    size: Size
    pixel_counts: dict[int, int]  # By class index.
    centroids: list[ClassCentroid]
    image_hash: str
    mask_hash: str
    perceptual_hash: str  # Hexadecimal.
    palette: dict[int, int]  # The colour of each label value, if the values are palette indices.
    intensity: IntensityStats | None  # None for an 8-bit image.
    is_blank: bool
    bands: list[int] | None  # Those of the dataset config, or all of an image that has other than 1 or 3.
    band_intensities: list[IntensityStats]  # For each of `bands`. Empty for an 8-bit image.
    is_gray_or_rgb: bool  # It can be read without `bands`.
    has_transparency: bool  # The last of `bands` is alpha, and not data.
    is_geospatial: bool


@dataclass(frozen=True)
class ScannedSample:
    """A valid sample and its statistics."""

    sample: Sample
    stats: SampleStats


_CACHE_ADAPTER = TypeAdapter(dict[str, SampleStats])


def get_cache_directory() -> Path:
    """Return ROBUSTSEG_CACHE if it is set, and otherwise the platform's user cache directory."""
    return Path(os.environ.get("ROBUSTSEG_CACHE") or user_cache_path("robustseg"))


def scan_splits(
    dataset: Dataset, splits: Mapping[str, Sequence[Sample]], worker_count: int
) -> tuple[dict[str, list[ScannedSample]], list[str]]:
    """Scan `splits`, the samples of `dataset` by split, with `worker_count` threads or processes.

    Return the valid samples by split, and the errors of single samples followed by those across samples.
    """
    all_samples = [sample for samples in splits.values() for sample in samples]
    scanned, errors = scan_samples(dataset, all_samples, worker_count)
    scanned_splits = {
        split: [
            scanned[sample]
            for sample in samples
            if sample in scanned and not _is_empty_window(scanned[sample])
        ]
        for split, samples in splits.items()
    }
    return scanned_splits, [*errors, *_iterate_consistency_errors(dataset, scanned_splits)]


def scan_samples(
    dataset: Dataset, samples: Sequence[Sample], worker_count: int
) -> tuple[dict[Sample, ScannedSample], list[str]]:
    """Scan `samples` of `dataset` with `worker_count` threads or processes, unless they are cached.

    Return the result for each valid sample, and an error message for each invalid one.
    """
    cache_path = _get_cache_path(dataset)
    cache: dict[str, SampleStats] = {}
    with suppress(OSError, ValidationError):
        cache = _CACHE_ADAPTER.validate_json(cache_path.read_bytes())
    # The keys are escaped because a file name need not be valid Unicode.
    keys = {sample: ascii(str(sample.page).removeprefix(str(dataset.root))) for sample in samples}
    uncached_samples = [
        sample
        for sample, key in keys.items()
        if key not in cache or cache[key].fingerprint != _get_sample_fingerprint(sample)
    ]
    errors = []
    results = track_progress(
        _measure_in_parallel(uncached_samples, worker_count),
        f"Checking {dataset.name}",
        len(uncached_samples),
    )
    for result, sample in zip(results, uncached_samples, strict=True):
        if isinstance(result, str):
            errors.append(result)
            cache.pop(keys[sample], None)
        else:
            cache[keys[sample]] = result
    if uncached_samples:
        # If the cache directory is not writable, the next scan reads the files again.
        with suppress(OSError), atomic_write(cache_path) as temp_path:
            temp_path.write_bytes(_CACHE_ADAPTER.dump_json(cache))
    return {sample: ScannedSample(sample, cache[key]) for sample, key in keys.items() if key in cache}, errors


def _is_empty_window(scanned: ScannedSample) -> bool:
    """Return whether `scanned` is a window of a raster that has no data or no labels."""
    stats = scanned.stats
    return (stats.is_blank or not stats.pixel_counts) and bool(scanned.sample.page.find_window())


def _get_cache_path(dataset: Dataset) -> Path:
    cache_key = (
        f"{_CACHE_VERSION} {dataset.root.resolve()} {dataset.config.annotation_pattern} "
        f"{dataset.serialize_label_mapping()} {dataset.bands}"
    )
    scan_cache_directory = get_cache_directory() / "surveys"
    return scan_cache_directory / f"{hashlib.sha256(os.fsencode(cache_key)).hexdigest()[:32]}.json"


def _iterate_consistency_errors(
    dataset: Dataset, splits: Mapping[str, Sequence[ScannedSample]]
) -> Iterator[str]:
    """Yield the errors that involve several samples, each of which is valid."""
    config_path = dataset.config_path
    all_samples = [scanned for scanned_samples in splits.values() for scanned in scanned_samples]
    train_pages, val_pages = (
        {str(scanned.sample.page) for scanned in splits.get(split, ())} for split in ("train", "val")
    )
    if overlap := sorted(train_pages & val_pages):
        yield (
            f"{config_path} has {format_truncated_list(overlap)} in both 'train' and 'val'. "
            "Remove each from one split."
        )
    if splits.get("train") and not any(scanned.stats.pixel_counts for scanned in splits["train"]):
        yield f"{config_path} ignores every pixel of the training masks. Check its `classes`."
    configured = dataset.config.intensity_range
    is_8_bit = all_samples and not any(scanned.stats.intensity for scanned in all_samples)
    if configured and is_8_bit and (configured.low, configured.high) != (0, 255):
        yield f"{config_path} sets intensity_range, which does not apply to its 8-bit images. Remove it."
    if not all(scanned.stats.is_gray_or_rgb for scanned in all_samples):
        pages_by_count = {len(scanned.stats.bands or ()): scanned.sample.page for scanned in all_samples}
        if len(pages_by_count) > 1:
            examples = [f"{page} has {count or '1 or 3'}" for count, page in sorted(pages_by_count.items())]
            yield (
                f"The images have different numbers of bands: {format_truncated_list(examples)}. Select "
                f"those that all have with `bands` in {config_path}."
            )
    palettes = ((scanned.sample.annotation, scanned.stats.palette) for scanned in all_samples)
    if conflict := find_palette_conflict(palettes):
        yield f"{conflict} List the classes by their colours in {config_path}, as in road: ['#804080']."


def _get_sample_fingerprint(sample: Sample) -> str:
    try:
        return ascii(f"{get_file_fingerprint(sample.image)} {sample.annotation.get_fingerprint()}")
    except OSError:  # Reading the sample reports the cause.
        return ""


def _measure_in_parallel(samples: Sequence[Sample], worker_count: int) -> Iterator[SampleStats | str]:
    """Yield the result of `_measure_sample` for each of `samples`, in order."""
    if len(samples) < _MIN_SAMPLES_FOR_PROCESSES or worker_count == 1:
        yield from map_prefetched(_measure_sample, samples, worker_count, buffer_size=4 * worker_count)
        return
    from joblib import Parallel, delayed  # Slow to import.

    tasks = map(delayed(_measure_batch), batched(samples, _SAMPLES_PER_TASK, strict=False))
    # The idle timeout also ends the workers if this process is killed.
    pool = Parallel(
        worker_count, return_as="generator", batch_size=1, idle_worker_timeout=_WORKER_IDLE_TIMEOUT_SECONDS
    )
    try:
        for results in pool(tasks):
            yield from results
    except BrokenExecutor:
        raise UserError(
            "A worker process of the dataset scan was killed, possibly for lack of memory. Rerun the command."
        ) from None


def _measure_batch(samples: Sequence[Sample]) -> list[SampleStats | str]:
    cv2.setNumThreads(1)  # There is already one worker process for each core.
    return [_measure_sample(sample) for sample in samples]


def _describe_errors(sample: Sample, errors: Sequence[UserError]) -> LocatedMessage:
    """Return one message for `errors`, whose cause is its text without the names of the files of `sample`."""
    if len(errors) == 1 and isinstance(located_message := errors[0].args[0], LocatedMessage):
        return located_message
    message = cause = " ".join(dict.fromkeys(map(str, errors)))
    names = [str(name) for name in (sample.annotation, sample.page, sample.annotation.file, sample.image)]
    for name in names:
        cause = cause.replace(name, "")
    return LocatedMessage(message, next((name for name in names if name in message), names[0]), cause)


def _measure_sample(sample: Sample) -> SampleStats | str:
    """Return the statistics of `sample`, or one message with the errors of its image and its annotation."""
    fingerprint, image_size, errors = _get_sample_fingerprint(sample), None, []
    palette: dict[int, int] = {}
    try:
        directory = sample.page.find_tiff_directory()
        bands = sample.bands or _list_default_bands(sample.page, directory)
        image_size, preview = decode_preview(sample.page, HASH_INPUT_SIDE, bands)
    except UserError as error:
        errors.append(error)
    try:
        mask = sample.read_mask(image_size, palette)
    except UserError as error:
        errors.append(error)
    if errors:
        return _describe_errors(sample, errors)
    band_previews = np.dsplit(preview, len(bands)) if bands else []
    has_alpha = bool(bands and not sample.bands and directory and directory.has_alpha)
    color_preview = preview[..., : min(RGB_CHANNEL_COUNT, preview.shape[2] - has_alpha)]
    preview_rgb = convert_to_rgb(color_preview)
    pixel_counts, centroids = measure_class_regions(mask)
    return SampleStats(
        fingerprint=fingerprint,
        size=get_size(mask),
        pixel_counts=pixel_counts,
        centroids=centroids,
        image_hash=hash_page(sample.page),
        mask_hash=sample.annotation.compute_hash(),
        perceptual_hash=f"{compute_perceptual_hash(preview_rgb):x}",
        palette=palette,
        intensity=measure_intensity(color_preview),
        is_blank=int(preview_rgb.max()) - int(preview_rgb.min()) <= _MAX_BLANK_CONTRAST,
        bands=list(bands) if bands else None,
        band_intensities=list(filter(None, map(measure_intensity, band_previews))),
        is_gray_or_rgb=directory is None or directory.is_gray_or_rgb,
        has_transparency=has_alpha and _is_transparency(preview[..., -1]),
        is_geospatial=bool(directory and directory.is_geospatial),
    )


def _is_transparency(alpha: SampleArray) -> bool:
    """Return whether most nonzero samples of `alpha` are its maximum. Writers also flag a data band so."""
    return bool(2 * np.count_nonzero(alpha == alpha.max()) >= np.count_nonzero(alpha))


def _list_default_bands(page: ImagePage, directory: TiffDirectory | None) -> list[int] | None:
    """Return all bands of `page`, whose TIFF header is `directory`, or None if it has 1 or 3."""
    if directory is None or (band_count := directory.band_count) in (1, RGB_CHANNEL_COUNT):
        return None
    if directory.data_band_count > MAX_BANDS:
        raise UserError(
            f"{page} has {band_count} bands, and a model reads up to {MAX_BANDS}. Select them with `bands` "
            f"in {DATASET_CONFIG_FILENAME}."
        )
    return list(range(1, band_count + 1))
