"""Recovering the label values of JPEG or anti-aliased masks from their flat regions."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustseg.data.autodetect.color_clusters import ColorCluster, cluster_colors
from robustseg.data.label_mapping import LabelValue
from robustseg.data.schema import ConfigContent
from robustseg.errors import UserError
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.mask_decoding import pack_colors
from robustseg.formats.mask_ids import group_runs
from robustseg.formats.mask_lossy import (
    MIN_VALUE_DISTANCE,
    compute_distances,
    find_flat_pixels,
    parse_rgb,
    unpack_colors,
)
from robustseg.formats.masks import MAX_CLASSES, MaskReader
from robustseg.system.console import track_progress
from robustseg.system.threads import count_usable_cores, map_prefetched

_SAMPLED_PIXEL_COUNT = 200_000  # Over all masks, to estimate the fraction of each value.
_FLAT_WINDOW = np.ones((5, 5), np.uint8)
_MAX_FLAT_GREY_RANGE = 8
_MAX_FLAT_COLOR_RANGE = 16  # JPEG quantises chroma more coarsely.
_MIN_PIXEL_COUNT = 9  # Fewer pixels are noise.
_MIN_PEAK_FRACTION = 0.5  # Of a cluster, at exactly one level.
_MAX_ARTIFACT_FRACTION = 0.02  # Of a larger cluster nearby.
_MIN_SECOND_VALUE_FRACTION = 0.15  # Of its cluster.
_MAX_ROUNDING_ERROR = 3
_MAX_GREY_CHROMA = 32
_MIN_CONTRAST = 64  # JPEG's ringing stays below it.


class LossyValues(NamedTuple):
    """The values that lossy masks were drawn with, and the config keys that read them."""

    pixel_counts: Counter[LabelValue]  # In a sample of the pixels.
    config: ConfigContent


class _MaskStats(NamedTuple):
    flat_counts: dict[int, int]  # By 0xRRGGBB, of the pixels in flat regions.
    level_counts: NDArray[np.intp]
    has_color: bool
    sampled_pixels: Pixels


def find_lossy_values(
    reader: MaskReader, masks: Sequence[ImagePage], use_colors: bool, cause: str
) -> LossyValues:
    """Return the values of `masks`: colours if they have any or if `use_colors`, and otherwise grey levels.

    Raises UserError if the values cannot be recovered. Its message starts with the sentence `cause`.
    """
    errors: list[UserError] = []
    measure = partial(_measure_mask, reader, _SAMPLED_PIXEL_COUNT // len(masks) + 1, errors)
    flat_counts: Counter[int] = Counter()
    level_counts, has_color, samples = np.zeros(256, np.intp), use_colors, []
    pending = map_prefetched(measure, masks, count_usable_cores())
    for stats in filter(None, track_progress(pending, "Reading lossy masks", len(masks))):
        flat_counts.update(stats.flat_counts)
        level_counts, has_color = level_counts + stats.level_counts, has_color or stats.has_color
        samples.append(stats.sampled_pixels)
    if not samples:
        raise errors[0]
    clusters = _remove_artifacts(cluster_colors(flat_counts, MAX_CLASSES))
    values: list[LabelValue]
    if has_color:
        values = [f"#{cluster.median_color.tobytes().hex()}" for cluster in clusters]
    else:
        clusters = _remove_plateaus(clusters)
        values = [
            *_add_thin_levels([round(cluster.median_color.mean()) for cluster in clusters], level_counts)
        ]
    colors = np.array([*map(parse_rgb, values)], np.float32).reshape(-1, 3)
    if len(values) < 2 or np.ptp(colors, axis=0).max() < _MIN_CONTRAST or any(map(_has_two_values, clusters)):
        raise UserError(
            f"{cause} Its classes cannot be recovered, since smoothing or JPEG alters labels that are thin "
            f"or less than {MIN_VALUE_DISTANCE} levels apart. Export the masks as PNG with exact values, or "
            "write a dataset.yaml with `mask_threshold` for binary masks or `lossy_masks: true` for others."
        )
    nearest = compute_distances(np.concatenate(samples).astype(np.float32), colors).argmin(1)
    counts = np.bincount(nearest, minlength=len(values)).tolist()
    if len(values) == 2 and not has_color:
        return LossyValues(
            Counter({0: counts[0], 255: counts[1]}), {"mask_threshold": int(colors.mean() + 0.5)}
        )
    return LossyValues(Counter(dict(zip(values, counts, strict=True))), {"lossy_masks": True})


def _measure_mask(
    reader: MaskReader, sample_count: int, errors: list[UserError], mask: ImagePage
) -> _MaskStats | None:
    """Return the statistics of `mask`, with `sample_count` pixels. It is None if `errors` gets its error."""
    try:
        rgb = reader.read_rgb(mask)
    except UserError as error:  # `check` reports it.
        errors.append(error)
        return None
    colors = pack_colors(rgb)
    runs = group_runs(colors)
    distinct_rgb = unpack_colors(runs.distinct_values)
    counts = np.array([*runs.count_pixels().values()])
    has_color = bool(counts[np.ptp(distinct_rgb, axis=1) > _MAX_GREY_CHROMA].sum() >= _MIN_PIXEL_COUNT)
    max_range = _MAX_FLAT_COLOR_RANGE if has_color else _MAX_FLAT_GREY_RANGE
    flat_colors = colors[find_flat_pixels(rgb, _FLAT_WINDOW, max_range)]
    return _MaskStats(
        flat_counts=group_runs(flat_colors).count_pixels() if flat_colors.size else {},
        level_counts=np.bincount(distinct_rgb.max(1).astype(np.intp), counts, 256).astype(np.intp),
        has_color=has_color,
        sampled_pixels=np.random.default_rng(0).choice(rgb.reshape(-1, 3), sample_count),
    )


def _remove_artifacts(clusters: Sequence[ColorCluster]) -> list[ColorCluster]:
    """Return `clusters` without those that are tiny, or small and close to a much larger one."""
    return [
        cluster
        for cluster in clusters
        if cluster.total_count >= _MIN_PIXEL_COUNT
        and not any(
            cluster.total_count < _MAX_ARTIFACT_FRACTION * other.total_count
            and compute_distances(cluster.colors[:1], other.colors[:1]).item() < 2 * MIN_VALUE_DISTANCE
            for other in clusters
        )
    ]


def _remove_plateaus(clusters: Sequence[ColorCluster]) -> list[ColorCluster]:
    """Return only the two largest of the grey `clusters` if the others are tiny and lie between them.

    A blurred thin line of a binary mask has plateaus at arbitrary levels, so they form no sharp peak.
    """
    if len(clusters) < 3:
        return list(clusters)
    first, second, *others = sorted(clusters, key=lambda cluster: -cluster.total_count)
    low, high = sorted(cluster.colors[0, 0] for cluster in (first, second))
    is_binary = all(
        low < other.colors[0, 0] < high and other.total_count < _MAX_ARTIFACT_FRACTION * second.total_count
        for other in others
    ) and not any(other.pixel_counts[0] >= _MIN_PEAK_FRACTION * other.total_count for other in others)
    return [first, second] if is_binary else list(clusters)


def _add_thin_levels(flat_levels: Sequence[int], level_counts: NDArray[np.intp]) -> list[int]:
    """Return `flat_levels`, sorted, with the darkest and brightest levels if only thin regions have them."""
    darkest = int(np.argmax(level_counts.cumsum() >= _MIN_PIXEL_COUNT))
    brightest = 255 - int(np.argmax(level_counts[::-1].cumsum() >= _MIN_PIXEL_COUNT))
    levels = list(flat_levels)
    for extreme in (darkest, brightest):
        if all(abs(extreme - level) >= _MIN_CONTRAST for level in levels):
            levels.append(extreme)
    return sorted(levels)


def _has_two_values(cluster: ColorCluster) -> bool:
    """Return whether a second colour fills much of `cluster`, as a class with a similar value does."""
    if len(cluster.colors) < 2 or cluster.pixel_counts[1] < _MIN_SECOND_VALUE_FRACTION * cluster.total_count:
        return False
    first, second = cluster.colors[:2]
    is_small_id = first.max() < MIN_VALUE_DISTANCE
    return bool(is_small_id or np.abs(first - second).max() > _MAX_ROUNDING_ERROR)
