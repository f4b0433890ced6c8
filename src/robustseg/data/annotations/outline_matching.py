"""Testing whether masks belong to their images, by the images' edges along the masks' outlines."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.formats.image_files import open_image
from robustseg.formats.images import ImagePage, convert_to_rgb, decode_preview
from robustseg.formats.sizes import Size, get_size
from robustseg.system.threads import count_usable_cores, map_prefetched

_GRID_SIDE = 128
_MIN_EDGE_CONTRAST = 1.5  # The mean gradient along an outline, relative to that of the whole image.
_MIN_BEST_CONTRAST_FRACTION = 0.9  # Below 1, since consecutive frames may fit an outline equally well.

_Grid = NDArray[np.float32]  # _GRID_SIDE² weights.


def find_unconfirmed_pairs(images: Sequence[Path], masks: Sequence[Sequence[Path]]) -> list[int]:
    """Return each index at which the image may not be the one that the greyscale files `masks` label.

    A pair is confirmed if no other image has its size, or else if the masks' outlines follow edges in the
    image, and in no other image clearly better. An index without masks is skipped.
    """
    sizes, edge_grids = zip(*map_prefetched(_measure_edges, images, count_usable_cores()), strict=True)
    edges, unconfirmed = np.array(edge_grids), []
    for index, files in enumerate(masks):
        if not files:
            continue
        mask_sizes, outlines = zip(*map(_measure_outline, files), strict=True)
        outline, has_same_size = sum(outlines), np.array([size == mask_sizes[0] for size in sizes])
        contrasts = has_same_size * (edges @ outline) / max(np.sum(outline), 1e-6)
        min_contrast = max(_MIN_EDGE_CONTRAST, _MIN_BEST_CONTRAST_FRACTION * contrasts.max())
        is_only_fit = has_same_size[index] and has_same_size.sum() == 1
        if not is_only_fit and contrasts[index] < min_contrast:
            unconfirmed.append(index)
    return unconfirmed


def _measure_edges(image: Path) -> tuple[Size, _Grid]:
    """Return the size of `image`, and its gradient magnitudes with a mean of 1."""
    size, preview = decode_preview(ImagePage(image), _GRID_SIDE)
    gradients = _compute_gradients(convert_to_rgb(preview))
    return size, gradients / max(float(gradients.mean()), 1e-6)


def _measure_outline(mask: Path) -> tuple[Size, _Grid]:
    with open_image(mask) as image:
        opacity = np.asarray(image.convert("L"))
    return get_size(opacity), _compute_gradients(opacity)


def _compute_gradients(pixels: NDArray[np.uint8]) -> _Grid:
    grid = cv2.resize(pixels, (_GRID_SIDE, _GRID_SIDE), interpolation=cv2.INTER_AREA)
    gradients = cv2.morphologyEx(grid, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.asarray(gradients.reshape(_GRID_SIDE**2, -1).max(1), np.float32)
