"""Linear interpolation of NumPy arrays and torch tensors, one axis at a time."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from robustseg.formats.sizes import Size
from robustseg.inference.arrays import Array, get_namespace, is_small_tensor, take_indices, to_device_of


class InterpolationIndex(NamedTuple):
    """For each output position, `output = lerp(input[lower], input[upper], fraction)`."""

    lower: Array
    upper: Array
    fraction: Array

    @classmethod
    def from_positions(cls, positions: NDArray[np.float64], input_length: int) -> Self:
        """Return the index that samples an axis of `input_length` elements at the fractional `positions`."""
        lower = positions.astype(np.int64).clip(0, input_length - 1)
        return cls(lower, np.minimum(lower + 1, input_length - 1), (positions - lower).astype(np.float32))

    @classmethod
    def from_lengths(cls, input_length: int, output_length: int) -> Self:
        """Return the index that resizes an axis from `input_length` to `output_length`, corners aligned."""
        return cls.from_positions(np.linspace(0, input_length - 1, output_length), input_length)

    def to_device_of(self, reference: Array) -> Self:
        """Return this index as the array type of `reference`, on its device."""
        return type(self)(*(to_device_of(field, reference) for field in self))

    def interpolate_axis(self, values: Array, axis: int) -> Array:
        """Return a new array that holds `values`, sampled at this index's positions along `axis`."""
        lower, upper, fraction = self.to_device_of(values)
        fraction = fraction.reshape(-1, *[1] * (values.ndim - 1 - axis))
        return lerp_in_place(take_indices(values, lower, axis), take_indices(values, upper, axis), fraction)


def lerp_in_place(start: Array, end: Array, fraction: Array) -> Array:
    """Overwrite `end` with `start + fraction * (end - start)`, and return it."""
    end -= start
    end *= fraction
    end += start
    return end


def build_resize_indices(values_hwc: Array, size: Size) -> tuple[InterpolationIndex, InterpolationIndex]:
    """Return the row and column indices, as NumPy arrays, that resize `values_hwc` to `size`."""
    rows, columns = map(InterpolationIndex.from_lengths, values_hwc.shape[:2], size, strict=True)
    return rows, columns


def resize_bilinear(values_hwc: Array, size: Size) -> Array:
    """Return `values_hwc` resized to `size`, with the corners aligned."""
    if is_small_tensor(values_hwc, size):
        values_nchw = values_hwc.permute(2, 0, 1)[None].contiguous()
        interpolate = get_namespace(values_hwc).nn.functional.interpolate
        return interpolate(values_nchw, size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
    rows, columns = build_resize_indices(values_hwc, size)
    return rows.interpolate_axis(columns.interpolate_axis(values_hwc, 1), 0)
