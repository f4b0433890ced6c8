"""Sliding-window inference, for an image that is too large for one forward pass.

Instance norm and global pooling compute statistics over their entire input, and those of a tile of sky differ
from those of the image. The statistics are therefore computed once, on a mosaic of patches from the entire
image, and reused for every tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import Size, get_size
from robustseg.inference.arrays import Array, create_zeros, offload_if_large, take_indices, to_device_of
from robustseg.inference.backends.base import Backend, BackendWrapper
from robustseg.inference.interpolation import InterpolationIndex
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction, get_device_embedding
from robustseg.system.memory import get_host_memory

_BYTES_PER_PIXEL = 1000  # About twice the peak of ResNet-50 in the runtime that needs the most memory.
_MAX_UNTILED_PIXELS, _MAX_TILE_PIXELS, _MAX_MOSAIC_PIXELS = 20_000_000, 9_000_000, 4_000_000
_TRANSFORMER_PIXEL_DIVISOR = 12  # Lowers both limits, since attention is quadratic in the pixel count.
_MIN_GPU_UNTILED_PIXELS = 2048 * 2048  # A GPU's attention kernel is fast enough for this, in linear memory.

_MERGED_STRIDE = 4  # The output stride of the merged logits, unless the network has logits for each pixel.
_MAX_FULL_RESOLUTION_STRIDE = 1.5
_TILE_ALIGNMENT = 32  # A multiple of every network's stride, so that tiles share the image's feature grid.
_OVERLAP_FRACTION = 1 / 4  # Of a tile's side.
_MOSAIC_PATCHES_PER_SIDE = 6


class SlidingWindow(BackendWrapper):
    """Tiles each image that has more pixels than `options.tile`, or by default than fit in memory."""

    def __init__(self, backend: Backend, options: InferenceOptions, metadata: ModelMetadata) -> None:
        super().__init__(backend, options, metadata)
        divisor = _TRANSFORMER_PIXEL_DIVISOR if metadata.architecture.is_transformer else 1
        memory_limit = min(
            (backend.device_memory or get_host_memory()) // _BYTES_PER_PIXEL, _MAX_UNTILED_PIXELS
        )
        gpu_limit = min(memory_limit, _MIN_GPU_UNTILED_PIXELS) if backend.device_memory else 0
        self._max_untiled_pixels = options.tile or max(memory_limit // divisor, gpu_limit)
        self._max_batch_pixels = options.tile or (memory_limit if gpu_limit else self._max_untiled_pixels)
        self._max_tile_pixels = options.tile or min(memory_limit, _MAX_TILE_PIXELS) // divisor

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        if self.is_tiled(get_size(images[0])):
            return [self._predict_tiled(rgb, output_size) for rgb in images]
        return self.backend.predict_batch(images, output_size)

    def get_batch_size(self, image_size: Size) -> int:
        image_count = (
            1 if self.is_tiled(image_size) else max(1, self._max_batch_pixels // math.prod(image_size))
        )
        return min(image_count, self.backend.get_batch_size(image_size))

    def is_tiled(self, image_size: Size) -> bool:
        return math.prod(image_size) > self._max_untiled_pixels and not self.backend.static_size

    def list_tiles(self, rgb: Pixels) -> list[Pixels]:
        """Return the equal-sized tiles in which `rgb` is predicted, or `[rgb]` if it is not tiled."""
        if not self.is_tiled(get_size(rgb)):
            return [rgb]
        return [tile for _, _, tile in _iter_tiles(rgb, *_plan_tiling(rgb, self._max_tile_pixels))]

    def _predict_tiled(self, rgb: Pixels, output_size: Size) -> Prediction:
        mosaic = build_patch_mosaic(rgb, min(self._max_tile_pixels, _MAX_MOSAIC_PIXELS))
        frozen_backend = self.backend.freeze_statistics(mosaic)
        tile_embeddings = []  # The seams of the mosaic would raise the drift score, so its own is not used.

        def compute_tile_logits(tile: Pixels) -> Array:
            [prediction] = frozen_backend.predict_batch([tile], get_size(tile))
            tile_embeddings.append(get_device_embedding(prediction))
            return prediction.coarse_logits_hwc

        logits_hwc = run_sliding_window(compute_tile_logits, rgb, self._max_tile_pixels)
        return Prediction(logits_hwc, sum(tile_embeddings) / len(tile_embeddings), output_size)


def build_patch_mosaic(rgb: Pixels, max_pixels: int) -> Pixels:
    """Return a grid of evenly spaced patches of `rgb` that has at most `max_pixels`.

    Unlike downscaling, this preserves the statistics of textures.
    """
    for axis, length in enumerate(get_size(rgb)):
        max_length = (
            _compute_max_tile_side(get_size(rgb), max_pixels) if axis == 0 else max_pixels // len(rgb)
        )
        if length > max_length:
            patch_side = max_length // _MOSAIC_PATCHES_PER_SIDE
            centers = (np.arange(_MOSAIC_PATCHES_PER_SIDE) + 0.5) * length / _MOSAIC_PATCHES_PER_SIDE
            starts = (centers - patch_side / 2).astype(int)
            indices = np.add.outer(starts, np.arange(patch_side)).ravel()
            rgb = take_indices(rgb, to_device_of(indices, rgb), axis)
    return rgb


def run_sliding_window(compute_logits: Callable[[Pixels], Array], rgb: Pixels, max_tile_pixels: int) -> Array:
    """Return the coarse H × W × classes logits of `rgb`, blended from overlapping tiles.

    `compute_logits` maps a tile of at most `max_tile_pixels` to its logits. The result stays on their
    device unless it is large.
    """
    vertical, horizontal = _plan_tiling(rgb, max_tile_pixels)
    weighted_sum = weight_sum = None
    for top, left, tile in _iter_tiles(rgb, vertical, horizontal):
        logits = compute_logits(tile)
        is_full_resolution = math.prod(get_size(tile)) < _MAX_FULL_RESOLUTION_STRIDE**2 * math.prod(
            logits.shape[:2]
        )
        height, width = (
            math.ceil(side / (1 if is_full_resolution else _MERGED_STRIDE)) for side in get_size(rgb)
        )
        merged_size = height, width
        logits = offload_if_large(logits, merged_size)
        if weighted_sum is None or weight_sum is None:
            weighted_sum = create_zeros((*merged_size, logits.shape[2]), logits)
            weight_sum = create_zeros((*merged_size, 1), logits)
        rows = vertical.locate_tile(top, logits.shape[0], height)
        columns = horizontal.locate_tile(left, logits.shape[1], width)
        weights = to_device_of(rows.weights[:, None, None], logits) * to_device_of(
            columns.weights[:, None], logits
        )
        logits = columns.interpolation.interpolate_axis(rows.interpolation.interpolate_axis(logits, 0), 1)
        weighted_sum[rows.merged_slice, columns.merged_slice] += weights * logits
        weight_sum[rows.merged_slice, columns.merged_slice] += weights
    assert weighted_sum is not None
    weighted_sum /= weight_sum
    return weighted_sum


def _plan_tiling(rgb: Pixels, max_tile_pixels: int) -> tuple[_AxisTiling, _AxisTiling]:
    """Return the vertical and the horizontal tiling of `rgb`."""
    height, width = size = get_size(rgb)
    max_tile_side = _compute_max_tile_side(size, max_tile_pixels)
    return _AxisTiling(height, max_tile_side), _AxisTiling(width, max_tile_side)


def _iter_tiles(
    rgb: Pixels, vertical: _AxisTiling, horizontal: _AxisTiling
) -> Iterator[tuple[int, int, Pixels]]:
    """Yield the top, the left and the pixels of each tile of `rgb`."""
    for top, left in product(vertical.tile_starts, horizontal.tile_starts):
        yield top, left, rgb[top : top + vertical.tile_side, left : left + horizontal.tile_side]


def _compute_max_tile_side(image_size: Size, max_pixels: int) -> int:
    """Return the side of a square of `max_pixels`, or more if the image is narrower than that square."""
    return max(math.isqrt(max_pixels), max_pixels // min(image_size))


class _TileSpan(NamedTuple):
    """The contribution of one tile to the merged logits, along one axis."""

    merged_slice: slice
    interpolation: InterpolationIndex  # From the tile's logits to `merged_slice`.
    weights: Floats  # The blending weight at each position of `merged_slice`.


class _AxisTiling:
    """Overlapping tiles of at most `max_tile_side` pixels that cover an axis of `length` pixels."""

    def __init__(self, length: int, max_tile_side: int) -> None:
        self._length = length
        self.tile_side, self.tile_starts = length, [0]
        if length > max_tile_side:
            # Aligning moves a tile, so the alignment must stay well below the overlap.
            alignment = min(_TILE_ALIGNMENT, 2 ** int(math.log2(max_tile_side / 16)))
            aligned_side = max_tile_side - max_tile_side % alignment
            tile_count = math.ceil((length / aligned_side - _OVERLAP_FRACTION) / (1 - _OVERLAP_FRACTION))
            min_side = length / (tile_count - (tile_count - 1) * _OVERLAP_FRACTION)
            self.tile_side = alignment * math.ceil(min_side / alignment)
            *starts, last_start = np.linspace(0, length - self.tile_side, tile_count).astype(int).tolist()
            self.tile_starts = [*(start - start % alignment for start in starts), last_start]

    def locate_tile(self, start: int, logits_length: int, merged_length: int) -> _TileSpan:
        """Return the span in `merged_length` logits of the `logits_length` of the tile at pixel `start`."""
        merged_positions = np.linspace(0, self._length - 1, merged_length)
        merged_slice = slice(*merged_positions.searchsorted([start, start + self.tile_side - 0.5]))
        offsets, overlap = merged_positions[merged_slice] - start, _OVERLAP_FRACTION * self.tile_side
        # Logits near an edge inside the image lack context, so their weight falls quadratically towards it.
        edge_distances = np.full_like(offsets, overlap)
        if start > 0:
            edge_distances = np.minimum(edge_distances, offsets + 1)
        if start + self.tile_side < self._length:
            edge_distances = np.minimum(edge_distances, self.tile_side - offsets)
        positions = offsets * (logits_length - 1) / max(1, self.tile_side - 1)
        return _TileSpan(
            merged_slice,
            InterpolationIndex.from_positions(positions, logits_length),
            ((edge_distances / overlap) ** 2).astype(np.float32),
        )
