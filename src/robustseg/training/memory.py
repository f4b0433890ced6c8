"""Estimating whether a CPU training step fits in memory. Linux's OOM killer would give no error message."""

import torch
from torch import Tensor

from robustseg.config.sections import RuntimeConfig
from robustseg.errors import UserError, format_setting
from robustseg.models.feature_names import AUX_LOGITS, LOGITS
from robustseg.models.layers.activation_checkpointing import preserve_buffers
from robustseg.models.segmentor import Segmentor
from robustseg.system.device import DeviceContext
from robustseg.system.memory import get_host_memory
from robustseg.transforms.config import DataConfig

# Activations are told from weights by their first dimension. Only a classifier of three classes has a weight
# with three rows, and its size is negligible.
_PROBE_BATCH_SIZE, _PROBE_SIDE = 3, 96
_PREFETCHED_BATCH_COUNT = 3


def format_memory_advice(accumulate: int, data: DataConfig | None = None) -> str:
    """Return the fixes for an out-of-memory error, quoting `accumulate` and, if it is resolved, `data`."""
    batch_size, crop = (f" ({data.batch_size})", f" ({data.crop})") if data else ("", "")
    return (
        f"To resume this run, raise `accumulate` ({accumulate}), as in "
        f"{format_setting('accumulate', 2 * accumulate)}, or lower `cache_gb`. For a new run, lower "
        f"`batch_size`{batch_size} or `crop`{crop}, or set `resize` to fewer pixels."
    )


def measure_activation_bytes_per_pixel(network: Segmentor, device_context: DeviceContext) -> float:
    """Return the bytes per input pixel that `network` saves for the backward pass on `device_context`."""
    activations: dict[int, Tensor] = {}  # By storage address, so that views count once.

    def record_activation(tensor: Tensor) -> None:
        if tensor.ndim in (3, 4) and len(tensor) in (1, _PROBE_BATCH_SIZE):
            activations[tensor.untyped_storage().data_ptr()] = tensor.detach()

    shape = _PROBE_BATCH_SIZE, _PROBE_SIDE, _PROBE_SIDE, network.channel_count
    rgb_nhwc = torch.zeros(shape, dtype=torch.uint8, device=device_context.device)
    hooks = torch.autograd.graph.saved_tensors_hooks(record_activation, lambda packed: packed)
    with preserve_buffers(network), device_context.autocast(), hooks:
        network(rgb_nhwc, [LOGITS] if network.aux_head is None else [LOGITS, AUX_LOGITS])
    return (
        sum(tensor.untyped_storage().nbytes() for tensor in activations.values()) / rgb_nhwc[..., 0].numel()
    )


def require_memory(
    network: Segmentor,
    device_context: DeviceContext,
    data: DataConfig,
    runtime: RuntimeConfig,
    micro_batch_size: int,
    process_count: int,
) -> None:
    """Raise `UserError` if training `network` on `device_context` cannot fit in the host's memory.

    Each of the host's `process_count` processes runs `micro_batch_size` crops of `data` at a time, and
    prefetches batches of `runtime.accumulate` micro-batches.
    """
    bytes_per_pixel = measure_activation_bytes_per_pixel(network, device_context)
    bytes_per_pixel += _PREFETCHED_BATCH_COUNT * (network.channel_count + 1) * runtime.accumulate
    required_bytes = bytes_per_pixel * micro_batch_size * data.crop**2 * process_count
    if required_bytes > (host_bytes := get_host_memory()):
        raise UserError(
            f"Out of memory: a step needs more than {required_bytes / 1e9:,.1f} GB, and the host has "
            f"{host_bytes / 1e9:,.1f} GB. {format_memory_advice(runtime.accumulate, data)}"
        )
