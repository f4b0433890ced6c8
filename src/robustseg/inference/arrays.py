"""The operations that differ between NumPy arrays and torch tensors, implemented without importing torch.

With these, code that handles logits is written once and runs on the device that holds them.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A NumPy array, or a torch tensor on any device. The type checker knows no common base type.
type Array = Any

_MAX_DEVICE_ACCUMULATOR_ELEMENTS = 1 << 27  # 512 MB of float32.


def get_namespace(array: Array) -> Any:
    """Return the module, `numpy` or `torch`, that `array` belongs to. By convention it is bound to `xp`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_device_of(values: Array, reference: Array) -> Array:
    """Return `values` as the array type of `reference`, on its device. The dtype is unchanged."""
    if isinstance(reference, np.ndarray):
        return to_numpy(values)
    return upload_array(values, reference.device)


def upload_array(values: Array, device: Any) -> Array:
    """Return `values` as a tensor on the torch `device`. To CUDA, the copy does not block the host."""
    torch = sys.modules["torch"]
    if not isinstance(values, np.ndarray):
        return values.to(device)
    dtype = getattr(torch, values.dtype.name)
    staged = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.copyto(staged.numpy(), values)
    return staged.to(device, non_blocking=device.type == "cuda")


class Download:
    """A copy of `array` to the host. From CUDA it is asynchronous, and does not wait for later kernels."""

    def __init__(self, array: Array) -> None:
        self._array, self._event = array, None
        if getattr(array, "is_cuda", False):
            self._array = array.to("cpu", non_blocking=True)
            self._event = get_namespace(array).cuda.current_stream(array.device).record_event()

    def wait_for_array(self) -> NDArray[Any]:
        """Block until the copy is complete, and return it as a new array."""
        if self._event is not None:
            self._event.synchronize()
        return to_numpy(self._array).copy()


def to_numpy(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array, copied only if it is on an accelerator."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu())


def offload_if_large(logits_hwc: Array, accumulator_size: tuple[int, int]) -> Array:
    """Return `logits_hwc`, as a NumPy array if accumulating them at `accumulator_size` takes over 512 MB.

    Device memory then depends on the size of one forward pass, and not on that of the image.
    """
    element_count = math.prod(accumulator_size) * logits_hwc.shape[2]
    return to_numpy(logits_hwc) if element_count > _MAX_DEVICE_ACCUMULATOR_ELEMENTS else logits_hwc


def create_zeros(shape: tuple[int, ...], reference: Array) -> Array:
    """Return zeros of `shape`, with the array type, dtype and device of `reference`."""
    return get_namespace(reference).zeros(shape, dtype=reference.dtype, device=reference.device)


def take_indices(array: Array, indices: Array, axis: int) -> Array:
    """Return a copy of the slices of `array` at the one-dimensional `indices` along `axis`."""
    return array.take(indices, axis) if isinstance(array, np.ndarray) else array.index_select(axis, indices)


def is_small_tensor(logits_hwc: Array, size: tuple[int, int]) -> bool:
    """Return whether `logits_hwc` is a tensor that torch may upsample to `size` in one operation."""
    element_count = math.prod(size) * logits_hwc.shape[2]
    return not isinstance(logits_hwc, np.ndarray) and element_count <= _MAX_DEVICE_ACCUMULATOR_ELEMENTS


def is_on_cpu(array: Array) -> bool:
    """Return whether `array` is in host memory."""
    return str(array.device) == "cpu"
