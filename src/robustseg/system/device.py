"""Selecting the device and the precision, and the torch settings that depend on them."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from robustseg.errors import UserError, format_argument, format_setting
from robustseg.system.device_names import validate_precision
from robustseg.system.launch_env import get_distributed_env
from robustseg.system.threads import count_usable_cores

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_FLOPS_PER_MULTIPROCESSOR = {"bfloat16": 2e12, "float16": 1e12, "float32": 2e11}
_MAX_BATCH_PIXELS = 9_000_000  # Four images of 2048×1024.
_CUDNN_LOCK = threading.RLock()  # cuDNN's settings are global to the process.


@dataclass(frozen=True)
class DeviceContext:
    """A `device`, and the `precision` (a key of `DTYPES`) in which networks run on it."""

    device: torch.device
    precision: str

    @classmethod
    def select_device(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Return the context for the user's `device` and `precision`, with "auto" resolved to the fastest."""
        _limit_thread_count()
        torch_device = _resolve_device(device)
        if precision == "auto":
            precision = _get_fastest_precision(torch_device)
        validate_precision(precision)
        if precision == "float16" and torch_device.type == "cpu":
            raise UserError("precision='float16' needs a GPU. Use auto, bfloat16 or float32 on the CPU.")
        return cls(torch_device, precision)

    @property
    def is_accelerator(self) -> bool:
        """Whether the device runs asynchronously, and gains from large batches."""
        return self.device.type != "cpu"

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled for float32."""
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "float32")

    def disable_tf32(self) -> AbstractContextManager[None]:
        """Return a context in which float32 convolutions are not rounded to TF32 (relative error 1e-3)."""
        if self.device.type != "cuda" or self.precision != "float32":
            return nullcontext()
        return _override_cudnn_setting(torch.backends.cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]

    def enable_cudnn_benchmark(self) -> AbstractContextManager[None]:
        """Return a context in which cuDNN times its kernels for each new shape. Use it if shapes repeat."""
        if self.device.type != "cuda":
            return nullcontext()
        return _override_cudnn_setting(torch.backends.cudnn, "benchmark", True)

    def fork_rng(self) -> AbstractContextManager[None]:
        """Return a context that restores torch's random state on exit."""
        device_type = self.device.type
        device_count = 0 if device_type == "cpu" else torch.get_device_module(device_type).device_count()
        return torch.random.fork_rng(range(device_count), device_type=device_type)

    def estimate_flops(self) -> float:
        """Return the nominal FLOP/s of the GPU, or of all usable CPU cores."""
        if self.device.type == "cuda":
            multiprocessor_count = torch.cuda.get_device_properties(self.device).multi_processor_count
            return multiprocessor_count * _FLOPS_PER_MULTIPROCESSOR[self.precision]
        if self.device.type == "mps":
            return 4e12
        return count_usable_cores() * (3e11 if self.precision == "bfloat16" else 1e11)

    def get_device_memory(self) -> int:
        """Return the total memory of a CUDA device in bytes, or 0 for any other device."""
        if self.device.type != "cuda":
            return 0
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def get_max_batch_pixels(self) -> int:
        """Return the pixel count of the largest batch for inference, or 0 where batches gain nothing."""
        return _MAX_BATCH_PIXELS if self.is_accelerator else 0

    def synchronize(self) -> None:
        """Block until the device has finished all queued kernels."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return f"{name} in {self.precision}"


def get_compute_dtype(x: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product of `x` runs under the current autocast state."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def require_devices(name: str, count: int) -> None:
    """Raise `UserError` unless each of `count` processes can have its own device of the kind `name`."""
    device_type, gpu_count = _resolve_device(name).type, torch.cuda.device_count()
    if count > 1 and device_type != "cpu" and (":" in name or count > gpu_count):
        raise UserError(
            f"{format_argument('devices', count)} needs as many CUDA devices and device=auto; {gpu_count} "
            f"are visible. Choose them with CUDA_VISIBLE_DEVICES, or use {format_setting('device', 'cpu')}."
        )


@contextmanager
def _override_cudnn_setting(namespace: object, name: str, value: object) -> Iterator[None]:
    with _CUDNN_LOCK:
        previous_value = getattr(namespace, name)
        setattr(namespace, name, value)
        try:
            yield
        finally:
            setattr(namespace, name, previous_value)


@cache  # Runs once, so that it does not override a later `torch.set_num_threads` by the caller.
def _limit_thread_count() -> None:
    """Lower torch's thread count to the CPU quota. Its default is the host's core count."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > count_usable_cores():
        torch.set_num_threads(count_usable_cores())


def _resolve_device(name: str) -> torch.device:
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    # Each rank takes its own GPU, or the only one that the scheduler makes visible to it.
    index = get_distributed_env().local_rank % max(1, torch.cuda.device_count())
    resolved_name = {"auto": available_names[index], "cuda": f"cuda:{index}"}.get(str(name), str(name))
    if resolved_name not in available_names:
        raise UserError(f"There is no device '{name}' here. Choose from: auto, {', '.join(available_names)}.")
    return torch.device(resolved_name)


def _get_fastest_precision(device: torch.device) -> str:
    """Select bfloat16 only where it is native, because its emulation is slower than float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        features = torch.cpu.get_capabilities()
        if features.get("avx512_bf16") or features.get("amx_bf16"):
            return "bfloat16"
    return "float32"
