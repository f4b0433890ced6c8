"""The `informative` strategy: greedy k-centre selection that prefers frames of low quality."""

from collections.abc import Sequence

import numpy as np

from robustseg.data.duplicates import MAX_HAMMING_DISTANCE
from robustseg.formats.drift import DriftStatistics
from robustseg.selection.features import FrameFeatures

# A frame may be selected if its distance is at least this fraction of the largest. The covering radius is
# then within `2 / fraction` of the optimum, against 2 for plain farthest-first selection.
_MIN_DISTANCE_FRACTION = 0.75


def select_informative(
    candidates: Sequence[FrameFeatures],
    count: int,
    statistics: DriftStatistics | None,
    previous: Sequence[FrameFeatures] = (),
) -> tuple[list[int], int]:
    """Return the indices of up to `count` `candidates` in order of selection, and the near-duplicate count.

    Each is the frame of lowest quality among those that are nearly the farthest from all centres. The centres
    are the training images, which `statistics` describe, the `previous` frames, and those selected so far.
    A near-duplicate of a centre is selected only if no other frame is left. A blank frame or an exact
    duplicate is never selected.
    """
    frames = [*candidates, *previous]
    points_nc = np.stack([frame.embedding for frame in frames])
    if statistics is None:
        points_nc = (points_nc - points_nc.mean(0)) / np.maximum(points_nc.std(0), np.finfo(np.float32).tiny)
        distances_n = np.full(len(frames), np.inf)
    else:
        points_nc = statistics.compute_residuals(points_nc)
        distances_n = np.linalg.norm(points_nc, axis=1)  # The origin represents the training images.
    distances_n[[frame.is_blank for frame in frames]] = 0
    qualities_n = np.array([frame.quality for frame in frames])
    is_distinct_n = np.ones(len(frames), bool)

    def add_center(index: int) -> None:
        np.minimum(distances_n, np.linalg.norm(points_nc - points_nc[index], axis=1), out=distances_n)
        center_hash = frames[index].perceptual_hash
        hamming_distances_n = np.array(
            [(frame.perceptual_hash ^ center_hash).bit_count() for frame in frames]
        )
        is_distinct_n[hamming_distances_n <= MAX_HAMMING_DISTANCE] = False

    for index in range(len(candidates), len(frames)):
        add_center(index)
    selected_indices: list[int] = []
    near_duplicate_count = 0
    while len(selected_indices) < count and (is_eligible_n := distances_n > 0).any():
        if (is_eligible_n & is_distinct_n).any():
            is_eligible_n &= is_distinct_n
        else:
            near_duplicate_count += 1
        is_eligible_n &= distances_n >= _MIN_DISTANCE_FRACTION * distances_n[is_eligible_n].max()
        # Of equal qualities, the largest distance is first.
        indices = np.flatnonzero(is_eligible_n)
        index = int(indices[np.lexsort((-distances_n[indices], qualities_n[indices]))[0]])
        selected_indices.append(index)
        add_center(index)
    return selected_indices, near_duplicate_count
