"""A trained network as an ordinary `nn.Module`, from float images to full-size logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.errors import UserError
from robustseg.formats.sizes import Size, compute_input_size
from robustseg.models.feature_names import LOGITS
from robustseg.models.segmentor import Segmentor


class ImageModule(nn.Module):
    """Resizes images to `resize` pixels, runs `network` in its own precision, and upsamples the logits."""

    def __init__(self, network: Segmentor, resize: int | None) -> None:
        super().__init__()
        self.network, self.resize = network, resize
        self._convolution = [next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))]

    def forward(self, images_nchw: Tensor) -> Tensor:
        """Return the float32 N × classes × H × W logits of `images_nchw`, whose values are from 0 to 1."""
        channel_count = self.network.channel_count
        if (
            not images_nchw.is_floating_point()
            or images_nchw.ndim != 4
            or images_nchw.shape[1] not in (1, channel_count)
        ):
            raise UserError(
                f"Expected a float N × {channel_count} × H × W tensor with values from 0 to 1; got "
                f"dtype={images_nchw.dtype}, shape={tuple(images_nchw.shape)}."
            )
        size = images_nchw.shape[2], images_nchw.shape[3]
        levels_nchw = _resize_images(255 * images_nchw.float(), compute_input_size(size, self.resize))
        levels_nhwc = levels_nchw.expand(-1, channel_count, -1, -1).permute(0, 2, 3, 1).contiguous()
        dtype = self._convolution[0].weight.dtype
        with torch.autocast(levels_nhwc.device.type, dtype, enabled=dtype != torch.float32):
            logits_nchw = self.network(levels_nhwc)[LOGITS]
        return F.interpolate(logits_nchw.float(), size, mode="bilinear", align_corners=True)


def _resize_images(levels_nchw: Tensor, size: Size) -> Tensor:
    """Return `levels_nchw` at `size`, as `formats.sizes.resize_image` gives it, but differentiably."""
    height, width = levels_nchw.shape[2:]
    if size == (height, width):
        return levels_nchw
    if size[0] >= height:
        return F.interpolate(levels_nchw, size, mode="bicubic").clamp(0, 255)
    for axis, length in zip((2, 3), size, strict=True):
        levels_nchw = _average_intervals(levels_nchw.movedim(axis, 0), length).movedim(0, axis)
    return levels_nchw


def _average_intervals(values: Tensor, length: int) -> Tensor:
    """Return the means of `length` equal intervals along the first of the four axes of `values`."""
    width, device = len(values) / length, values.device
    starts = width * torch.arange(length, device=device)
    total = values.new_zeros(())
    for offset in range(int(width) + 2):
        indices = starts.floor() + offset
        overlaps = (torch.minimum(indices + 1, starts + width) - torch.maximum(indices, starts)).clamp(min=0)
        total = total + overlaps[:, None, None, None] * values[indices.long().clamp(max=len(values) - 1)]
    return total / width
