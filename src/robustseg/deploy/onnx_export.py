"""Tracing of a segmentor to an ONNX graph with dynamic batch size, height and width."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript.optimizer import optimize
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.padding import get_same_padding
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.errors import UserError
from robustseg.formats import onnx_file
from robustseg.models.feature_names import EMBEDDING, LOGITS
from robustseg.models.function_mode import FunctionCall, FunctionInterceptor
from robustseg.models.segmentor import Segmentor
from robustseg.system.console import suppress_library_output

OPSET_VERSION = 18

MAX_FOLDED_ELEMENTS = 1 << 26  # The largest tensor that constant folding reads or writes.
_EXAMPLE_INPUT_NHW = 2, 203, 283  # No side is a multiple of a stride, so tracing takes no special case.
_ONNX_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the collector. It would spend a fifth of the tracing time scanning long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def trace_segmentor(segmentor: Segmentor, backbone_name: str) -> onnx.ModelProto:
    """Return the graph of `segmentor` from NETWORK_INPUT to LOGITS and EMBEDDING.

    `segmentor` is modified in place. `backbone_name` is used in the error if it cannot be traced.
    """
    _replace_dynamic_padding(segmentor)
    try:
        with suppress_library_output(), torch.no_grad():
            program = torch.onnx.export(
                _ExportModule(segmentor).eval(),
                (torch.zeros((*_EXAMPLE_INPUT_NHW, segmentor.channel_count), dtype=torch.uint8),),
                input_names=[onnx_file.NETWORK_INPUT],
                output_names=[onnx_file.LOGITS, onnx_file.EMBEDDING],
                dynamic_shapes=(dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),),
                opset_version=OPSET_VERSION,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"backbone='{backbone_name}' cannot be exported with a dynamic image size: {reason}"
        ) from error
    assert program is not None
    # Constant folding turns sliced or transposed weights into initialisers, which NNCF can quantise.
    with suppress_library_output():
        optimize(program.model, input_size_limit=MAX_FOLDED_ELEMENTS, output_size_limit=MAX_FOLDED_ELEMENTS)
    network: onnx.ModelProto = program.model_proto
    graph = network.graph
    messages: list[Any] = [graph, *graph.node, *graph.value_info, *graph.input, *graph.output]
    for message in messages:
        message.ClearField("metadata_props")  # It holds stack traces, with the paths of local source files.
    return network


class _ExportModule(nn.Module):
    """Gives `network` the signature of the exported graph: a tuple of NHWC logits and embeddings."""

    def __init__(self, network: Segmentor) -> None:
        super().__init__()
        self.network = network

    def forward(self, rgb_nhwc: Tensor) -> tuple[Tensor, Tensor]:
        with _InterpolateRewriter():
            outputs = self.network(rgb_nhwc, [LOGITS, EMBEDDING])
        return outputs[LOGITS].permute(0, 2, 3, 1), outputs[EMBEDDING]


class _InterpolateRewriter(FunctionInterceptor):
    """Replaces calls of `F.interpolate` that would export incorrectly or slowly."""

    def handle_call(self, call: FunctionCall) -> Any:
        function, args, kwargs = call
        if function is not F.interpolate:
            return call.call_function()
        if kwargs.get("antialias") and kwargs.get("mode") == "bicubic":
            # timm resizes position embeddings this way. Runtimes ignore or misinterpret `antialias`.
            return _resize_bicubic_antialiased(args[0], kwargs["size"])
        if kwargs.get("mode") in _ONNX_RESIZE_MODES and not kwargs["antialias"]:
            size, scale_factor = kwargs["size"], kwargs["scale_factor"]
            if isinstance(size, Sequence) or isinstance(scale_factor, int):
                size = size or [side * scale_factor for side in args[0].shape[2:]]
                return _emit_resize_node(args[0], size, kwargs["mode"], kwargs["align_corners"])
        return call.call_function()


def _emit_resize_node(x_nchw: Tensor, size: Sequence[int], mode: str, align_corners: bool | None) -> Tensor:
    """Emit the ONNX node directly, since tracing `F.interpolate` runs its slow decomposition."""
    shape = [*x_nchw.shape[:2], *size]
    sizes = torch.stack([torch.scalar_tensor(length, dtype=torch.int64) for length in shape])
    attributes: dict[str, Any] = {
        "mode": _ONNX_RESIZE_MODES[mode],
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
    }
    return torch.onnx.ops.symbolic(
        "Resize",
        (x_nchw, None, None, sizes),
        attributes,
        dtype=x_nchw.dtype,
        shape=shape,
        version=OPSET_VERSION,
    )


def _resize_bicubic_antialiased(x_nchw: Tensor, size: Sequence[int]) -> Tensor:
    """Return `x_nchw` resized to `size` by one matrix product for each axis."""
    row_matrix, column_matrix = map(_build_bicubic_matrix, size, x_nchw.shape[2:], strict=True)
    x_nhcw = torch.einsum("nchw,yh->nywc", x_nchw, row_matrix).transpose(2, 3)
    return x_nhcw.matmul(column_matrix.T).transpose(1, 2)


def _build_bicubic_matrix(output_length: int, input_length: int) -> Tensor:
    """Return the `output_length` × `input_length` weights of Pillow's antialiased bicubic filter.

    Pixel centres are computed as integers, so that they stay exact in a runtime with reduced precision.
    """
    input_centers = (2 * torch.arange(input_length) + 1) * output_length
    output_centers = (2 * torch.arange(output_length)[:, None] + 1) * input_length
    x = (input_centers - output_centers).abs() / (2 * max(input_length, output_length))
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (2 - x).clamp(min=0) ** 2)
    return weights / weights.sum(1, keepdim=True)


def _replace_dynamic_padding(segmentor: Segmentor) -> None:
    """Replace TensorFlow-style "same" padding in `segmentor` by constant padding.

    Size-dependent padding takes many minutes to trace symbolically. The backbone resizes its input to a
    multiple of its maximum stride, so the padding is the same for every image.
    """
    for parent in list(segmentor.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, Conv2dSame):
                height_padding, width_padding = map(
                    get_same_padding,
                    layer.stride,
                    layer.kernel_size,
                    layer.stride,
                    layer.dilation,
                    strict=True,
                )
                left, top = width_padding // 2, height_padding // 2
                padding = nn.ZeroPad2d((left, width_padding - left, top, height_padding - top))
                layer.__class__ = nn.Conv2d  # type: ignore[assignment]
                setattr(parent, name, nn.Sequential(padding, layer))
