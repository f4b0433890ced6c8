"""The runtimes of the ONNX backend, OpenVINO and ONNX Runtime, behind one interface."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from robustseg.errors import UserError, format_argument, suggest_choice
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.system.launch_env import get_distributed_env
from robustseg.system.threads import count_usable_cores

_OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_ONNX_RUNTIME_PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "mps": "CoreMLExecutionProvider",
    "cpu": "CPUExecutionProvider",
}


@dataclass(frozen=True)
class Session:
    """An ONNX model that a runtime has compiled. No field has the value "auto"."""

    runtime: str
    device: str
    precision: str
    run: Callable[..., Sequence[Floats]]  # Maps all inputs of the graph, in order, to all of its outputs.


def open_session(
    serialized_model: bytes, runtime: str = "auto", device: str = "auto", precision: str = "auto"
) -> Session:
    """Return a session that runs `serialized_model` in `runtime`, on `device` and in `precision`.

    `runtime="auto"` prefers ONNX Runtime on an NVIDIA GPU, then OpenVINO, then ONNX Runtime on the CPU.
    """
    if runtime == "auto":
        if device == "auto" and find_spec("onnxruntime") and "cuda" in _list_onnx_runtime_devices():
            device = "cuda"
        runtime = "openvino" if device in ("auto", "cpu") and find_spec("openvino") else "onnxruntime"
    if runtime not in RUNTIMES:
        raise UserError(
            f"runtime='{runtime}' cannot run an ONNX file. {suggest_choice(runtime, ['auto', *RUNTIMES])}"
        )
    return RUNTIMES[runtime](serialized_model, device, precision)


def import_without_telemetry(module_name: str) -> Any:
    """Import and return `module_name`, with the telemetry of OpenVINO, ONNX Runtime and NNCF disabled.

    All three send usage data by default, and the first two do so on import.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # If this import fails, OpenVINO and NNCF use their own stubs.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module(module_name)


def _get_thread_count() -> int:
    return max(1, count_usable_cores() // get_distributed_env().local_world_size)


def _open_openvino_session(serialized_model: bytes, device: str, precision: str) -> Session:
    if device not in ("auto", "cpu"):
        raise UserError(
            f"runtime='openvino' requires device='cpu'; got device='{device}'. Use "
            f"{format_argument('runtime', 'onnxruntime')}."
        )
    core = import_without_telemetry("openvino").Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    native_precisions = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    if precision == "auto":
        precision = native_precisions[-1]
    if precision not in native_precisions:
        raise UserError(
            f"OpenVINO does not support precision='{precision}' on this CPU. "
            f"Choose from: auto, {', '.join(native_precisions)}."
        )
    config = {"INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[precision], "ENABLE_CPU_PINNING": False}
    if _get_thread_count() < (os.process_cpu_count() or 1):  # Several processes on the node, or a CPU quota.
        config["INFERENCE_NUM_THREADS"] = _get_thread_count()
    request = core.compile_model(core.read_model(serialized_model), "CPU", config).create_infer_request()
    request_lock = threading.Lock()  # An inference request holds one input at a time.

    def run_request(*inputs: Pixels | Floats) -> Sequence[Floats]:
        with request_lock:
            return list(request.infer([np.ascontiguousarray(array) for array in inputs]).values())

    return Session("openvino", "cpu", precision, run_request)


def _list_onnx_runtime_devices() -> list[str]:
    available_providers = import_without_telemetry("onnxruntime").get_available_providers()
    return [device for device, provider in _ONNX_RUNTIME_PROVIDERS.items() if provider in available_providers]


def _open_onnx_runtime_session(serialized_model: bytes, device: str, precision: str) -> Session:
    onnxruntime, available_devices = import_without_telemetry("onnxruntime"), _list_onnx_runtime_devices()
    if device == "auto":
        device = "cuda" if "cuda" in available_devices else "cpu"
    device_type, _, device_index = device.partition(":")
    if device_type not in available_devices or (device_index and not device_index.isdecimal()):
        raise UserError(
            f"The installed ONNX Runtime does not support device='{device}'. "
            f"Choose from: auto, {', '.join(available_devices)}."
        )
    if precision not in ("auto", "float32"):
        raise UserError(f"ONNX Runtime does not support precision='{precision}'. Choose from: auto, float32.")
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = _get_thread_count()
    session_options.log_severity_level = 3  # Errors only.
    # Threads that spin-wait between forward passes would take CPU time from the I/O threads.
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = _ONNX_RUNTIME_PROVIDERS[device_type]
    provider_options: dict[str, int] = {}
    if device_type == "cuda":
        # A scheduler may restrict each process to its own GPU, which then has index 0.
        has_one_visible_gpu = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        default_index = 0 if has_one_visible_gpu else get_distributed_env().local_rank
        provider_options = {"device_id": int(device_index or default_index), "use_tf32": 0}
    session = onnxruntime.InferenceSession(serialized_model, session_options, [(provider, provider_options)])
    if provider not in session.get_providers():  # ONNX Runtime falls back to the CPU without an error.
        raise UserError(
            f"ONNX Runtime failed to initialise device='{device}'. Check its drivers, or use "
            f"{format_argument('device', 'cpu')}."
        )
    input_names = [graph_input.name for graph_input in session.get_inputs()]

    def run_session(*inputs: Pixels | Floats) -> Sequence[Floats]:
        return list(session.run(None, dict(zip(input_names, inputs, strict=True))))

    return Session("onnxruntime", device_type, "float32", run_session)


# By runtime name: the function from (serialized_model, device, precision) to a session.
RUNTIMES: dict[str, Callable[[bytes, str, str], Session]] = {
    "openvino": _open_openvino_session,
    "onnxruntime": _open_onnx_runtime_session,
}
