"""Grouping the colours of a lossy mask around the values that it was drawn with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from robustseg.formats.images import Pixels
from robustseg.formats.mask_lossy import MIN_VALUE_DISTANCE, Colors, compute_distances, unpack_colors


class ColorCluster(NamedTuple):
    """The `colors` that are within MIN_VALUE_DISTANCE of the first, by descending `pixel_counts`."""

    colors: Colors
    pixel_counts: list[int]

    @property
    def total_count(self) -> int:
        """The pixel count of all `colors`."""
        return sum(self.pixel_counts)

    @property
    def median_color(self) -> Pixels:
        """The median of each channel over all pixels."""
        median = np.quantile(self.colors, 0.5, axis=0, method="inverted_cdf", weights=self.pixel_counts)
        return np.asarray(median, np.uint8)


def cluster_colors(counts_by_color: Mapping[int, int], max_count: int) -> list[ColorCluster]:
    """Return up to `max_count` clusters of the 0xRRGGBB keys, each around the most frequent remaining one."""
    counts = np.array([*counts_by_color.values()], np.int64)
    order = np.argsort(-counts, kind="stable")
    colors, counts = unpack_colors(np.array([*counts_by_color], np.int64))[order], counts[order]
    clusters: list[ColorCluster] = []
    while len(colors) and len(clusters) < max_count:
        is_member = compute_distances(colors, colors[:1])[:, 0] < MIN_VALUE_DISTANCE
        clusters.append(ColorCluster(colors[is_member], counts[is_member].tolist()))
        colors, counts = colors[~is_member], counts[~is_member]
    return clusters
