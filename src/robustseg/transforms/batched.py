"""Augmentation of a whole batch on its device, for the consistency, distillation and self-training losses.

The formulas differ from those in `photometric.py`, which augments single images on the CPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from robustseg.formats.masks import IGNORE_INDEX
from robustseg.models.layers.batch_noise import sample_per_image


def randomize_batch_color(rgb_nhwc: Tensor, hue: float) -> Tensor:
    """Return `rgb_nhwc` as uint8 with a random gamma, saturation, exposure, colour cast and noise per image.

    `hue` scales the colour cast. With hue=0, hues are preserved.
    """

    def sample_factors(max_log_factor: float, channel_count: int = 1) -> Tensor:
        return _sample_uniform(rgb_nhwc, -max_log_factor, max_log_factor, channel_count).exp()

    image = rgb_nhwc / 255
    # The gamma curve acts on the maximum channel and scales all channels equally, which preserves hue.
    image = image * image.amax(3, keepdim=True).clamp(min=1 / 255) ** (sample_factors(0.7) - 1)
    gray = image.mean(3, keepdim=True)
    image = (
        (gray + (image - gray) * sample_factors(0.8))
        * sample_factors(0.5)
        * sample_factors(3 * hue, image.shape[3])
    )
    noise = 2 * sample_factors(1) * _sample_normal(image, *image.shape[1:])
    return (255 * image + noise).clamp(0, 255).round().byte()


def randomize_batch_texture_and_color(rgb_nhwc: Tensor, hue: float) -> Tensor:
    """Return `rgb_nhwc` after a random 3 × 3 filter, uneven lighting and `randomize_batch_color` with `hue`.

    Depending on its weights, an image's filter sharpens, blurs or embosses it.
    """
    image_count, height, width, _ = rgb_nhwc.shape
    with torch.autocast(rgb_nhwc.device.type, enabled=False):
        kernels = 0.25 * _sample_normal(rgb_nhwc, 1, 3, 3) * _sample_uniform(rgb_nhwc, 0, 1)
        kernels += _sample_uniform(rgb_nhwc, -0.15, 0.11)
        kernels[:, :, 1, 1] += 1 - kernels.sum((2, 3))
        planes_cnhw = F.pad(rgb_nhwc.permute(3, 0, 1, 2).float(), [1] * 4, mode="replicate")
        filtered = F.conv2d(planes_cnhw, kernels, groups=image_count).permute(1, 2, 3, 0)
        coarse_gains = (0.6 * _sample_normal(rgb_nhwc, 1, 4, 4) * _sample_uniform(rgb_nhwc, 0, 1)).exp()
        gains = F.interpolate(coarse_gains, (height, width), mode="bilinear").permute(0, 2, 3, 1)
        return randomize_batch_color((filtered * gains).clamp(0, 255), hue).contiguous()


def sample_class_mix_masks(labels_nhw: Tensor, probability: float) -> Tensor:
    """Return ClassMix's N × H × W masks: the pixels of a random half of the classes in each of `labels_nhw`.

    An image gets such a mask with `probability`, and otherwise an empty one. The half is rounded down.
    """
    label_count, labels_np = IGNORE_INDEX + 1, labels_nhw.flatten(1).long()
    is_present_nc = labels_np.new_zeros(len(labels_np), label_count).scatter_(1, labels_np, 1).bool()
    is_present_nc[:, IGNORE_INDEX] = False
    priorities_nc = _sample_uniform(labels_nhw, 0, 1, label_count)[:, 0, 0].masked_fill(~is_present_nc, 2)
    is_selected_nc = priorities_nc.argsort(1).argsort(1) < is_present_nc.sum(1, keepdim=True) // 2
    is_selected_nc &= _sample_uniform(labels_nhw, 0, 1)[:, 0, 0] < probability
    return is_selected_nc.gather(1, labels_np).view_as(labels_nhw)


def resize_labels(labels_nhw: Tensor, size: Sequence[int]) -> Tensor:
    """Return the elements of `labels_nhw` that are nearest to a grid of logits of `size`, corners aligned."""
    for axis, length in enumerate(size, 1):
        centers = torch.linspace(0, labels_nhw.shape[axis] - 1, length, device=labels_nhw.device)
        labels_nhw = labels_nhw.index_select(axis, centers.round().long())
    return labels_nhw


def _sample_uniform(batch_nhwc: Tensor, low: float, high: float, channel_count: int = 1) -> Tensor:
    """Return N × 1 × 1 × `channel_count` values between `low` and `high`, on the device of `batch_nhwc`."""

    def sample_rows(row_count: int, generator: torch.Generator | None) -> Tensor:
        values = torch.empty(row_count, 1, 1, channel_count, device=batch_nhwc.device)
        return values.uniform_(low, high, generator=generator)

    return sample_per_image(len(batch_nhwc), sample_rows)


def _sample_normal(batch_nhwc: Tensor, *shape: int) -> Tensor:
    """Return N × `shape` standard normal values, on the device of `batch_nhwc`."""

    def sample_rows(row_count: int, generator: torch.Generator | None) -> Tensor:
        return torch.randn(row_count, *shape, device=batch_nhwc.device, generator=generator)

    return sample_per_image(len(batch_nhwc), sample_rows)
