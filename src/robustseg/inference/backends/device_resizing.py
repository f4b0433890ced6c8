"""`resize_image` on an accelerator. It agrees with OpenCV to within one 8-bit level."""

import torch
from torch import Tensor
from torch.nn import functional as F

from robustseg.formats.sizes import Size


def resize_on_device(rgb_hwc: Tensor, size: Size) -> Tensor:
    """Return the uint8 `rgb_hwc` at `size`, by area averaging if that is smaller, and else bicubically."""
    if size == rgb_hwc.shape[:2]:
        return rgb_hwc
    if size[0] < len(rgb_hwc):
        resized_hwc = _average_areas(_average_areas(rgb_hwc, size[0], 0), size[1], 1)
    else:
        image_nchw = rgb_hwc.permute(2, 0, 1)[None].to(torch.float32, memory_format=torch.contiguous_format)
        resized_hwc = F.interpolate(image_nchw, size, mode="bicubic")[0].permute(1, 2, 0).clamp_(0, 255)
    return resized_hwc.round_().to(torch.uint8, memory_format=torch.contiguous_format)


def _average_areas(values: Tensor, length: int, axis: int) -> Tensor:
    """Return the float32 means of `values` over `length` equal, fractional intervals along `axis`.

    torch's "area" mode rounds the intervals to whole pixels, which differs from training's resampling.
    """
    input_length = values.shape[axis]
    # The positions are in units of 1 / length pixels, so that they are integers.
    starts = input_length * torch.arange(length, device=values.device)[:, None]
    indices = starts // length + torch.arange(-(-input_length // length) + 1, device=values.device)
    overlaps = ((indices + 1) * length).minimum(starts + input_length) - (indices * length).maximum(starts)
    weights = (overlaps.clamp_(min=0) / input_length).view(*indices.shape, *[1] * (values.ndim - 1 - axis))
    taps = values.index_select(axis, indices.clamp(max=input_length - 1).flatten())
    return torch.sum(taps.unflatten(axis, indices.shape) * weights, axis + 1)
