"""Converting an exported graph to float16, or to static shapes."""

from itertools import dropwhile

import onnx
from onnxscript.optimizer import optimize

from robustseg.deploy.onnx_export import MAX_FOLDED_ELEMENTS
from robustseg.formats.onnx_file import EMBEDDING, IMAGE, NETWORK_INPUT
from robustseg.formats.sizes import Size
from robustseg.inference.backends.sessions import import_without_telemetry
from robustseg.system.console import suppress_library_output


def convert_to_float16(network: onnx.ModelProto) -> onnx.ModelProto:
    """Return `network` with float16 weights and activations. Its outputs stay float32."""
    with suppress_library_output():
        converter = import_without_telemetry("onnxruntime.transformers.float16")
        graph_tools = import_without_telemetry("onnxruntime.transformers.onnx_model")
        converted = graph_tools.OnnxModel(converter.convert_float_to_float16(network, keep_io_types=True))
        converted.topological_sort(is_deterministic=True)  # The converter appends its casts.
    model: onnx.ModelProto = converted.model
    return model


def fix_input_shape(model: onnx.ModelProto, size: Size, band_count: int) -> onnx.ModelProto:
    """Return the wrapped `model` for one image of `size` and `band_count`, with all shapes as constants."""
    graph, output_count = model.graph, len(model.graph.output)
    for dimension, length in zip(
        graph.input[0].type.tensor_type.shape.dim, (1, *size, band_count), strict=True
    ):
        dimension.dim_value = length
    # As outputs, the boundaries of the network keep their names, by which loading extracts it.
    graph.output.extend(value for value in graph.value_info if value.name in (NETWORK_INPUT, EMBEDDING))
    del graph.value_info[:]
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    with suppress_library_output():
        static_model = optimize(
            model, input_size_limit=MAX_FOLDED_ELEMENTS, output_size_limit=MAX_FOLDED_ELEMENTS
        )
    # Without pre-processing, the optimiser connects the network directly to IMAGE.
    for node in dropwhile(lambda node: NETWORK_INPUT not in node.output, static_model.graph.node):
        if NETWORK_INPUT not in node.output:
            node.input[:] = [NETWORK_INPUT if name == IMAGE else name for name in node.input]
    static_model.graph.value_info.extend(static_model.graph.output[output_count:])
    del static_model.graph.output[output_count:]
    return static_model
