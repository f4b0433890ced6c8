"""Geometric transforms of an image and its mask: scaling, rotation, padding, cropping and flipping."""

import math
from functools import partial

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from robustseg.formats.bands import map_channel_triplets
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.sizes import Size, get_size, resize_mask

Point = tuple[int, int]  # (row, column)

# The standard deviation, in output pixels, of the Gaussian filter that antialiases a downscaled rotation.
_ANTIALIAS_SIGMA = 0.4


def apply_random_scaled_crop(
    rgb: Pixels,
    mask: Pixels,
    crop_size: int,
    scale_range: tuple[float, float],
    rng: np.random.Generator,
    anchor: Point | None = None,
) -> tuple[Pixels, Pixels]:
    """Return a `crop_size` × `crop_size` crop of `rgb` and `mask`, scaled by a factor from `scale_range`.

    The factor and position are drawn from `rng`, and the crop contains the pixel `anchor` if given. A smaller
    image is padded with black and `IGNORE_INDEX`. The window is chosen first, so only its pixels are resized.
    """
    scale = rng.uniform(*scale_range)
    (source_rows, crop_rows), (source_columns, crop_columns) = (
        _sample_window(length, crop_size, scale, rng, coordinate)
        for length, coordinate in zip(get_size(mask), anchor or (None, None), strict=True)
    )
    rgb_crop = np.zeros((crop_size, crop_size, rgb.shape[2]), np.uint8)
    mask_crop = np.full((crop_size, crop_size), IGNORE_INDEX, np.uint8)
    size = get_size(mask_crop[crop_rows, crop_columns])
    rgb_crop[crop_rows, crop_columns] = _resize_bicubic(rgb[source_rows, source_columns], size)
    mask_crop[crop_rows, crop_columns] = resize_mask(mask[source_rows, source_columns], size)
    return rgb_crop, mask_crop


def apply_random_rotated_crop(
    rgb: Pixels,
    mask: Pixels,
    crop_size: int,
    scale_range: tuple[float, float],
    max_degrees: float,
    rng: np.random.Generator,
    anchor: Point | None = None,
) -> tuple[Pixels, Pixels]:
    """Return a `crop_size` × `crop_size` crop of `rgb` and `mask`, scaled and rotated in one resampling.

    The factor in `scale_range`, the angle within ± `max_degrees` and the position are drawn from `rng`. The
    crop contains the pixel `anchor` if given. Pixels outside the image are black, with `IGNORE_INDEX`.
    """
    scale, angle = rng.uniform(*scale_range), math.radians(rng.uniform(-max_degrees, max_degrees))
    cosine, sine = math.cos(angle) / scale, math.sin(angle) / scale
    matrix = np.array([[cosine, -sine], [sine, cosine]])  # From the crop's (row, column) to the image's.
    crop_center, image_center = np.full(2, (crop_size - 1) / 2), (np.array(get_size(mask)) - 1) / 2
    # The crop's centre stays where an unrotated crop would be inside the image.
    max_shift = np.maximum(image_center - crop_center / scale, 0)
    if anchor is None:
        offset = image_center + rng.uniform(-max_shift, max_shift) - matrix @ crop_center
    else:
        anchor_shift = np.array(anchor) - image_center
        shift = np.clip(anchor_shift - matrix @ rng.uniform(-crop_center, crop_center), -max_shift, max_shift)
        # The anchor maps to the centre of a crop pixel, so that its label survives at any scale.
        crop_anchor = np.rint(crop_center + np.linalg.solve(matrix, anchor_shift - shift))
        offset = np.array(anchor) - matrix @ np.clip(crop_anchor, 0, crop_size - 1)
    return warp_sample(rgb, mask, matrix, offset, crop_size)


def warp_sample(
    rgb: Pixels, mask: Pixels, matrix: NDArray[np.float64], offset: NDArray[np.float64], crop_size: int
) -> tuple[Pixels, Pixels]:
    """Return square crops of `crop_size`, whose pixel `p` is `matrix @ p + offset` in `rgb` and `mask`.

    A point is (row, column). `matrix` is a rotation times a factor, and the crop must overlap the image.
    Pixels outside the image are black, with `IGNORE_INDEX`.
    """
    sigma = _ANTIALIAS_SIGMA * math.sqrt(max(np.linalg.det(matrix) - 1, 0))
    # Only the crop's bounding box, with a margin for both kernels, is filtered.
    corners = (crop_size - 1) * np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) @ matrix.T + offset
    margin = 3 * sigma + 4
    start = np.maximum(corners.min(0) - margin, 0).astype(int)
    stop = (corners.max(0) + margin).astype(int) + 1
    window = np.s_[start[0] : stop[0], start[1] : stop[1]]
    warp = partial(
        cv2.warpAffine,
        M=np.column_stack([matrix[::-1, ::-1], (offset - start)[::-1]]),  # OpenCV's points are (column, row).
        dsize=(crop_size, crop_size),
    )
    nearest, bicubic = (mode | cv2.WARP_INVERSE_MAP for mode in (cv2.INTER_NEAREST, cv2.INTER_CUBIC))
    rgb_window = cv2.GaussianBlur(rgb[window], (0, 0), sigma) if sigma else rgb[window]
    rgb_crop = map_channel_triplets(
        partial(warp, flags=bicubic, borderMode=cv2.BORDER_REPLICATE), np.asarray(rgb_window, np.uint8)
    )
    rgb_crop[warp(np.ones_like(mask[window]), flags=nearest) == 0] = 0
    return rgb_crop, np.asarray(warp(mask[window], flags=nearest, borderValue=(IGNORE_INDEX,)), np.uint8)


def flip_horizontally(pixels: Pixels) -> Pixels:
    """Return a contiguous copy of the image or mask `pixels` with its columns reversed."""
    return np.asarray(cv2.flip(pixels, 1), np.uint8)


def flip_vertically(pixels: Pixels) -> Pixels:
    """Return a contiguous copy of the image or mask `pixels` with its rows reversed."""
    return np.asarray(cv2.flip(pixels, 0), np.uint8)


def _sample_window(
    length: int, crop_size: int, scale: float, rng: np.random.Generator, anchor: int | None
) -> tuple[slice, slice]:
    """Return, for an axis of `length` pixels, the slice of the image and the slice of the crop it fills."""
    scaled_length = max(1, int(length * scale))
    if scaled_length < crop_size:
        start = (crop_size - scaled_length + int(rng.integers(2))) // 2
        return slice(0, length), slice(start, start + scaled_length)
    window_length = min(length, max(1, round(crop_size / scale)))
    if anchor is None:
        start = int(rng.integers(length - window_length + 1))
    else:
        start = min(max(anchor - int(rng.integers(window_length)), 0), length - window_length)
    return slice(start, start + window_length), slice(0, crop_size)


def _resize_bicubic(rgb: Pixels, size: Size) -> Pixels:
    """Resize with torch's vectorised 8-bit kernel. It matches Pillow's antialiasing, which OpenCV lacks."""
    image_nchw = torch.from_numpy(rgb.copy())[None].permute(0, 3, 1, 2)
    return F.interpolate(image_nchw, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
