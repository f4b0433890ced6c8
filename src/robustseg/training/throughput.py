"""Measuring a CPU's training throughput, from which a time-limited run chooses its model size."""

import time
from dataclasses import replace

import torch
from timm.models.vision_transformer import Block

from robustseg.config.inputs import DeviceInfo
from robustseg.config.schema import UserConfig
from robustseg.models.cpu_kernels.dispatch import select_attention_kernel
from robustseg.system.device import DTYPES, DeviceContext

# One frozen block of dinov2-base, on the tokens of the smallest default batch: 4 crops of 224².
_CHANNEL_COUNT, _HEAD_COUNT, _CROP_COUNT, _TOKEN_COUNT = 768, 12, 4, 257
_MIN_PASS_COUNT, _MIN_SECONDS = 2, 0.5


def apply_measured_flops(
    device_info: DeviceInfo, user_config: UserConfig, device_context: DeviceContext
) -> DeviceInfo:
    """Return `device_info` with the measured speed of `device_context`, if `user_config` needs it.

    A run with `steps` has no time limit, so it keeps the nominal speed, and trains the same model on a busy
    machine as on an idle one. So does a run with a `backbone`, and one on an accelerator, where so short a
    pass would measure the kernel launches.
    """
    if user_config.is_set("backbone") or user_config.is_set("steps") or device_info.device_type != "cpu":
        return device_info
    return replace(device_info, flops=measure_flops(device_context))


def measure_flops(device_context: DeviceContext) -> float:
    """Return the FLOP/s of `device_context` in the fastest of a few passes through a transformer block."""
    device, dtype = device_context.device, DTYPES[device_context.precision]
    with device_context.fork_rng():
        block = Block(_CHANNEL_COUNT, _HEAD_COUNT).requires_grad_(False).to(device)
        tokens = torch.randn(_CROP_COUNT, _TOKEN_COUNT, _CHANNEL_COUNT, device=device, requires_grad=True)
    for layer in (block.attn, block.mlp):
        layer.to(dtype)  # Training caches its frozen weights in this type.
    durations: list[float] = []
    while len(durations) < _MIN_PASS_COUNT or sum(durations[1:]) < _MIN_SECONDS:
        start_time = time.perf_counter()
        with device_context.autocast(), select_attention_kernel(tokens):
            total = block(tokens).sum()
        total.backward()
        durations.append(time.perf_counter() - start_time)
    # The linear layers run forwards and backwards. Attention has two products forwards and four backwards.
    return tokens.numel() * (48 * _CHANNEL_COUNT + 12 * _TOKEN_COUNT) / min(durations)
