"""`robustseg.check`: the errors, warnings and statistics of a data set."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

from PIL import Image

from robustseg.data.check_summary import build_class_balance_table, iter_check_notes
from robustseg.data.dataset import Dataset, SplitIndex
from robustseg.data.duplicates import DETAIL_SIDE, find_near_duplicates, has_same_detail
from robustseg.data.input_formats import describe_low_contrast, resolve_bands, resolve_input_format
from robustseg.data.overlay_grid import render_overlay_grid
from robustseg.data.scan import (
    ScannedSample,
    get_cache_directory,
    scan_splits,
)
from robustseg.errors import UserError, format_argument, format_truncated_list, group_errors
from robustseg.formats.atomic import atomic_write, require_replaceable
from robustseg.formats.bands import RGB_FORMAT, InputFormat
from robustseg.formats.display import Block, Displayable
from robustseg.formats.images import convert_to_rgb, decode_preview
from robustseg.formats.paths import PathLike
from robustseg.formats.sizes import Size
from robustseg.system.threads import count_usable_cores, map_prefetched


@dataclass(frozen=True)
class SplitSummary:
    """The statistics of the valid samples in one split.

    Attributes:
        images: The number of valid samples.
        left_out: The number of excluded samples.
        sizes: The number of images of each height and width.
        pixels: The pixel count of each class.
        images_with: The number of images that contain each class.
        ignored_pixels: The number of pixels that belong to no class.
        unannotated_count: The number of images without any annotation. None for mask files.
    """

    images: int
    left_out: int
    sizes: Counter[Size]
    pixels: dict[str, int]
    images_with: dict[str, int]
    ignored_pixels: int
    unannotated_count: int | None = None


@dataclass(frozen=True, repr=False)
class Check(Displayable):
    """The result of `check`.

    Attributes:
        name: The name of the data set.
        splits: The statistics of each split.
        errors: Messages for invalid files. `train` and `evaluate` reject a split that has any.
        warnings: Messages that do not prevent training, such as for duplicates across splits.
        sheet: The saved grid of overlays. None if no sample is valid, or if it could not be saved.
        input_format: The `bands` that training reads, and the `intensity_ranges` that map them to 8 bits.
    """

    name: str
    splits: dict[str, SplitSummary]
    errors: list[str]
    warnings: list[str]
    sheet: Path | None
    input_format: InputFormat = RGB_FORMAT

    def _build_blocks(self) -> list[Block]:
        return [build_class_balance_table(self), *iter_check_notes(self)]


def check(data: PathLike, out: PathLike | None = None, *, overwrite: bool = False) -> Check:
    """Read and validate every sample of a data set, and save a grid of mask overlays.

    Args:
        data: A `dataset.yaml`, a directory that contains one, or a benchmark's directory.
        out: The JPEG or PNG file for the grid. By default it is in the user's cache directory.
        overwrite: Whether to replace an existing `out`.

    Returns:
        The statistics of each split, with the errors and warnings. Errors in the samples are not raised.

    Raises:
        UserError: The dataset config is invalid, or `out` is not a valid new image file.
    """
    if out is not None:
        if Path(out).suffix.lower() not in (".jpg", ".jpeg", ".png"):
            raise UserError(f"{format_argument('out')} must end in .jpg, .jpeg or .png; got {out}.")
        require_replaceable(Path(out), overwrite)
    dataset = Dataset(data)
    indexes = {split: _try_index_split(dataset, split) for split in dataset.list_splits() or ["train"]}
    scanned_splits, scan_errors = scan_splits(
        dataset, {split: index.samples for split, index in indexes.items()}, count_usable_cores()
    )
    errors = [*(error for index in indexes.values() for error in index.errors), *scan_errors]
    summaries = {split: _summarize_split(dataset, indexes[split], scanned_splits[split]) for split in indexes}
    all_samples = [scanned for scanned_samples in scanned_splits.values() for scanned in scanned_samples]

    warnings = [
        *_iterate_duplicate_warnings(scanned_splits),
        *_iterate_class_warnings(summaries),
        *_iterate_image_warnings(dataset, all_samples),
    ]
    intensity_samples = scanned_splits.get("train") or all_samples
    input_format = resolve_input_format(dataset, intensity_samples, resolve_bands(dataset, all_samples))
    if low_contrast_warning := describe_low_contrast(dataset, intensity_samples, input_format):
        warnings.append(low_contrast_warning)

    grid_path = None
    if all_samples:
        default_path = get_cache_directory() / "sheets" / f"{dataset.root.resolve().name}.jpg"
        grid_path = default_path if out is None else Path(out)
        try:
            with atomic_write(grid_path) as temp_path:
                grid = render_overlay_grid(dataset, all_samples, input_format)
                Image.fromarray(grid).save(temp_path, quality=90)
        except OSError as error:
            warnings.append(
                f"{grid_path} could not be saved: {error.strerror}. "
                f"Set another path with {format_argument('out')}."
            )
            grid_path = None
    return Check(dataset.name, summaries, group_errors(errors), warnings, grid_path, input_format)


def _try_index_split(dataset: Dataset, split: str) -> SplitIndex:
    """Return the index of `split`. A UserError becomes the only error of an empty index."""
    try:
        return dataset.index_split(split)
    except UserError as error:
        return SplitIndex(errors=[str(error)])


def _summarize_split(
    dataset: Dataset, index: SplitIndex, scanned_samples: Sequence[ScannedSample]
) -> SplitSummary:
    classes = dataset.classes
    pixel_counts, image_counts = dict.fromkeys(classes, 0), dict.fromkeys(classes, 0)
    for scanned in scanned_samples:
        for class_index, pixel_count in scanned.stats.pixel_counts.items():
            pixel_counts[classes[class_index]] += pixel_count
            image_counts[classes[class_index]] += 1
    size_counts = Counter(scanned.stats.size for scanned in scanned_samples)
    total_pixel_count = sum(height * width * count for (height, width), count in size_counts.items())
    return SplitSummary(
        images=len(scanned_samples),
        left_out=index.excluded_count,
        sizes=size_counts,
        pixels=pixel_counts,
        images_with=image_counts,
        ignored_pixels=total_pixel_count - sum(pixel_counts.values()),
        unannotated_count=index.unannotated_count if dataset.annotation_source.lists_images else None,
    )


def _iterate_class_warnings(summaries: Mapping[str, SplitSummary]) -> Iterator[str]:
    for split, summary in summaries.items():
        if summary.ignored_pixels > sum(summary.pixels.values()):
            yield f"Most pixels of '{split}' are ignored. If unintended, check `classes` and `ignore`."
        if summary.images and (missing := [name for name, count in summary.pixels.items() if not count]):
            effect = "learnt" if split == "train" else "evaluated on it"
            yield f"No mask of '{split}' contains {', '.join(missing)}, which therefore cannot be {effect}."


def _iterate_image_warnings(dataset: Dataset, scanned_samples: Sequence[ScannedSample]) -> Iterator[str]:
    with suppress(UserError):  # Indexing the splits has reported it.
        if unlisted_images := dataset.find_unlisted_images():
            yield f"No split lists {format_truncated_list(unlisted_images, 3)}."
    if blank_pages := [scanned.sample.page for scanned in scanned_samples if scanned.stats.is_blank]:
        yield f"These images are blank (constant intensity): {format_truncated_list(blank_pages, 3)}."
    annotations = [scanned.sample.annotation for scanned in scanned_samples]
    counts = list(
        map_prefetched(lambda labels: labels.count_ambiguous_pixels(), annotations, count_usable_cores())
    )
    if ambiguous_count := sum(counts):
        pixel_count = sum(scanned.stats.size[0] * scanned.stats.size[1] for scanned in scanned_samples)
        yield (
            f"{ambiguous_count:,} pixels ({ambiguous_count / pixel_count:.2%}) of the lossy masks are "
            "ambiguous between classes, and are ignored. "
            f"{annotations[counts.index(max(counts))]} has the most."
        )


def _iterate_duplicate_warnings(splits: Mapping[str, Sequence[ScannedSample]]) -> Iterator[str]:
    hashes = {
        split: [int(scanned.stats.perceptual_hash, 16) for scanned in scanned_samples]
        for split, scanned_samples in splits.items()
    }
    for reference_split, query_split in combinations(splits, 2):
        references, queries = splits[reference_split], splits[query_split]
        is_match = partial(_is_duplicate, queries, references)
        for query_index, reference_index in find_near_duplicates(
            hashes[reference_split], hashes[query_split], is_match
        ):
            query, reference = queries[query_index], references[reference_index]
            is_identical = query.stats.image_hash == reference.stats.image_hash
            yield (
                f"{query.sample.page} in '{query_split}' is {'' if is_identical else 'nearly '}the same as "
                f"{reference.sample.page} in '{reference_split}'."
            )


def _is_duplicate(
    queries: Sequence[ScannedSample],
    references: Sequence[ScannedSample],
    query_index: int,
    reference_index: int,
) -> bool:
    """Return whether two images with similar perceptual hashes also have the same fine structure."""
    query, reference = queries[query_index], references[reference_index]
    return query.stats.image_hash == reference.stats.image_hash or has_same_detail(
        *(
            convert_to_rgb(decode_preview(scanned.sample.page, 2 * DETAIL_SIDE, scanned.sample.bands)[1])
            for scanned in (query, reference)
        )
    )
