"""Selects, by the device of the input, between a CPU kernel of this package and torch's operator."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from robustseg.models.cpu_kernels.attention import ChunkedAttentionMode
from robustseg.models.cpu_kernels.convolution import DilatedConvFunction


def select_attention_kernel(x: Tensor) -> AbstractContextManager[object]:
    """Return a context in which `scaled_dot_product_attention` uses the faster kernel for `x`'s device."""
    return ChunkedAttentionMode() if x.is_cpu and torch.is_autocast_enabled("cpu") else nullcontext()


def convolve_dilated(x_nchw: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Return the size-preserving convolution of `x_nchw` with the 3×3 `weight`, `bias` and `dilation`."""
    if x_nchw.is_cpu and torch.is_grad_enabled() and bias is None:
        y_nchw: Tensor = DilatedConvFunction.apply(x_nchw, weight.to(x_nchw.dtype), dilation)
        return y_nchw
    return F.conv2d(x_nchw, weight, bias, padding=dilation, dilation=dilation)


def normalize_channels(image_nhwc: Tensor, mean_c: Tensor, std_c: Tensor) -> Tensor:
    """Return `(image_nhwc - mean_c) / std_c`."""
    if not image_nhwc.is_cpu or torch.compiler.is_exporting():
        return (image_nhwc - mean_c).div_(std_c)
    # Broadcasting over whole rows is vectorised, and three times as fast as over three channels.
    width = image_nhwc.shape[2]
    return (image_nhwc.flatten(2) - mean_c.repeat(width)).div_(std_c.repeat(width)).view(image_nhwc.shape)


def compute_spatial_mean(x_nchw: Tensor) -> Tensor:
    """Return the mean of `x_nchw` over height and width, as N × C × 1 × 1 in float32."""
    if torch.compiler.is_exporting():
        return F.adaptive_avg_pool2d(x_nchw, 1)  # The exporter merges it with DeepLab's identical pooling.
    if x_nchw.is_cpu:  # In channels-last bfloat16, pooling each row first is 40 times as fast as `mean`.
        x_nchw = F.adaptive_avg_pool2d(x_nchw, (x_nchw.shape[2], 1))
    return x_nchw.mean((2, 3), keepdim=True, dtype=torch.float32)
