"""The prediction for one image: coarse logits, and the full-size mask, logits and confidence from them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from robustseg.errors import format_argument
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import Size
from robustseg.inference.arrays import (
    Array,
    Download,
    get_namespace,
    is_on_cpu,
    is_small_tensor,
    take_indices,
    to_numpy,
)
from robustseg.inference.interpolation import (
    InterpolationIndex,
    build_resize_indices,
    lerp_in_place,
    resize_bilinear,
)
from robustseg.system.memory import translate_memory_errors

# Elements in one intermediate array. A CPU is fastest within its cache, an accelerator with few kernels.
_CPU_GATHER_ELEMENTS, _CPU_BAND_ELEMENTS = 1 << 17, 1 << 20
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 25


class Prediction:
    """A model's output for one image. `mask()`, `logits()` and `confidence()` upsample it to `size`.

    Upsampling is bilinear with the corners aligned, and runs on the device that holds the logits.

    Attributes:
        coarse_logits_hwc: The float32 logits at the network's output resolution, as a NumPy array or, on an
            accelerator, a torch tensor.
        size: The image's height and width.
    """

    def __init__(self, coarse_logits_hwc: Array, embedding: Array, size: Size) -> None:
        self.coarse_logits_hwc, self.size = coarse_logits_hwc, size
        self._embedding = embedding
        self._mask_download: Download | None = None
        self._embedding_download: Download | None = None

    @property
    def embedding(self) -> Floats:
        """The pooled feature vector from which the drift score is computed."""
        download = self._embedding_download
        return download.wait_for_array() if download else to_numpy(self._embedding)

    def __repr__(self) -> str:
        return f"Prediction(size={self.size}, class_count={self.coarse_logits_hwc.shape[2]})"

    def mask(self) -> Pixels:
        """Return the H × W uint8 indices of the classes with the highest logits."""
        if self._mask_download:
            return self._mask_download.wait_for_array()
        with self._translate_device_memory_errors():
            return to_numpy(_upsample_argmax(self.coarse_logits_hwc, self.size))

    def logits(self) -> Floats:
        """Return the classes × H × W float32 logits."""
        logits_chw = np.empty((self.coarse_logits_hwc.shape[2], *self.size), np.float32)
        with self._translate_device_memory_errors():
            for band, band_logits in _iter_upsampled_bands(self.coarse_logits_hwc, self.size):
                logits_chw[:, band] = to_numpy(band_logits)
        return logits_chw

    def confidence(self) -> Floats:
        """Return the H × W float32 softmax probabilities of the predicted classes."""
        xp, confidence = get_namespace(self.coarse_logits_hwc), np.empty(self.size, np.float32)
        with self._translate_device_memory_errors():
            for band, band_logits in _iter_upsampled_bands(self.coarse_logits_hwc, self.size):
                band_logits -= xp.amax(band_logits, 0)
                confidence[band] = to_numpy(1 / xp.exp(band_logits, out=band_logits).sum(0))
        return confidence

    def _translate_device_memory_errors(self) -> AbstractContextManager[None]:
        if is_on_cpu(self.coarse_logits_hwc):
            return nullcontext()
        return translate_memory_errors(f"Use {format_argument('device', 'cpu')}, or a smaller image.")


def start_download(prediction: Prediction) -> None:
    """Start copying the mask and the embedding of `prediction` from its device, without blocking."""
    prediction._embedding_download = Download(prediction._embedding)
    if is_small_tensor(prediction.coarse_logits_hwc, prediction.size):
        prediction._mask_download = Download(_upsample_argmax(prediction.coarse_logits_hwc, prediction.size))


def get_device_embedding(prediction: Prediction) -> Array:
    """Return the embedding of `prediction` on the device that computed it, which needs no synchronisation."""
    return prediction._embedding


def _upsample_argmax(logits_hwc: Array, size: Size) -> Array:
    """Return the uint8 argmax of `logits_hwc` after upsampling to `size`, on the same device.

    A cell is the area between four neighbouring logits. A class that is the argmax at all four corners is the
    argmax throughout the cell, so only the pixels in the remaining boundary cells are interpolated.
    Listing them would synchronise an accelerator, so a tensor is upsampled whole if that fits in memory.
    """
    if is_small_tensor(logits_hwc, size):
        return resize_bilinear(logits_hwc, size).permute(2, 0, 1).argmax(0).byte()
    xp, (height, width) = get_namespace(logits_hwc), size
    coarse_width, class_count = logits_hwc.shape[1:]
    rows, columns = (index.to_device_of(logits_hwc) for index in build_resize_indices(logits_hwc, size))
    coarse_mask = xp.asarray(logits_hwc.argmax(2), dtype=xp.uint8, device=logits_hwc.device)
    mask = take_indices(take_indices(coarse_mask, columns.lower, 1), rows.lower, 0)
    is_boundary = take_indices(_find_boundary_cells(coarse_mask), columns.lower, 1)

    flat_logits = logits_hwc.reshape(-1, class_count)
    band_height = _get_chunk_elements(logits_hwc, _CPU_BAND_ELEMENTS) // width
    chunk_pixel_count = _get_chunk_elements(logits_hwc, _CPU_GATHER_ELEMENTS) // class_count
    for band in _iter_slices(height, band_height):
        (pixel_indices,) = xp.where(take_indices(is_boundary, rows.lower[band], 0).ravel())
        for chunk in _iter_slices(len(pixel_indices), chunk_pixel_count):
            band_y = pixel_indices[chunk] // width
            y, x = band_y + band.start, pixel_indices[chunk] - band_y * width
            left, right, x_fraction = columns.lower[x], columns.upper[x], columns.fraction[x, None]
            top_logits, bottom_logits = (
                lerp_in_place(
                    take_indices(flat_logits, row_offset + left, 0),
                    take_indices(flat_logits, row_offset + right, 0),
                    x_fraction,
                )
                for row_offset in (rows.lower[y] * coarse_width, rows.upper[y] * coarse_width)
            )
            class_indices = lerp_in_place(top_logits, bottom_logits, rows.fraction[y, None]).argmax(1)
            mask[y, x] = xp.asarray(class_indices, dtype=xp.uint8, device=mask.device)
    return mask


def _find_boundary_cells(mask: Array) -> Array:
    """Return whether each element of `mask` differs from its right, lower or lower-right neighbour."""
    xp = get_namespace(mask)
    padded = xp.concatenate([mask, mask[-1:]], 0)
    padded = xp.concatenate([padded, padded[:, -1:]], 1)
    return (mask != padded[1:, :-1]) | (mask != padded[:-1, 1:]) | (mask != padded[1:, 1:])


def _iter_upsampled_bands(logits_hwc: Array, size: Size) -> Iterator[tuple[slice, Array]]:
    """Yield each band of output rows with its classes × rows × W logits, which the caller may overwrite."""
    if is_small_tensor(logits_hwc, size):
        yield slice(None), resize_bilinear(logits_hwc, size).permute(2, 0, 1)
        return
    xp, (height, width) = get_namespace(logits_hwc), size
    rows, columns = build_resize_indices(logits_hwc, size)
    band_height = _get_chunk_elements(logits_hwc, _CPU_BAND_ELEMENTS) // (width * logits_hwc.shape[2])
    for band in _iter_slices(height, band_height):
        first_row, last_row = rows.lower[band][0], rows.upper[band][-1]
        band_rows = InterpolationIndex(
            rows.lower[band] - first_row, rows.upper[band] - first_row, rows.fraction[band]
        )
        source_chw = xp.moveaxis(logits_hwc[first_row : last_row + 1], 2, 0)
        yield band, band_rows.interpolate_axis(columns.interpolate_axis(source_chw, 2), 1)


def _get_chunk_elements(array: Array, cpu_elements: int) -> int:
    return cpu_elements if is_on_cpu(array) else _ACCELERATOR_CHUNK_ELEMENTS


def _iter_slices(length: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(start, start + step) for start in range(0, length, step))
