"""Graph rewrites that expose an exported network's spatial means, so that tiles can share them."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The names of the initialisers that the rewrite adds.
_SPATIAL_AXES, _EPSILON = "_pixel_axes", "_epsilon"


def split_statistics_graphs(network: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Return two copies of `network`: the producer of its spatial means, and their consumer.

    The producer has the means as additional outputs. The consumer has them, in the same order, as additional
    inputs, and has a third output: the embedding pooled from its own image.
    """
    producer, consumer = onnx.ModelProto(), onnx.ModelProto()
    producer.CopyFrom(network)
    nodes = [part for node in network.graph.node for part in _decompose_instance_norm(node)]
    is_float16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in network.graph.initializer)
    element_type = onnx.TensorProto.FLOAT16 if is_float16 else onnx.TensorProto.FLOAT
    constants = {
        _SPATIAL_AXES: np.array([2, 3]),
        _EPSILON: np.array(1e-5, helper.tensor_dtype_to_np_dtype(element_type)),
    }
    producer.graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in constants.items()
    )
    del producer.graph.node[:]
    consumer.CopyFrom(producer)
    spatial_axes_names = {
        tensor.name
        for tensor in producer.graph.initializer
        if tensor.data_type == onnx.TensorProto.INT64
        and sorted(numpy_helper.to_array(tensor).ravel() % 4) == [2, 3]
    }
    for node in nodes:
        producer.graph.node.append(node)
        keeps_dims = all(attribute.i for attribute in node.attribute if attribute.name == "keepdims")
        if node.op_type == "ReduceMean" and node.input[-1] in spatial_axes_names and keeps_dims:
            mean = helper.make_tensor_value_info(node.output[0], element_type, [1, None, 1, 1])
            producer.graph.output.append(mean)
            consumer.graph.input.append(mean)
        else:
            consumer.graph.node.append(node)
    _append_tile_embedding(consumer.graph, nodes)
    return producer, consumer


def _append_tile_embedding(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Add to `graph` a copy of the `nodes` from the pooling to the embedding, and its result as an output.

    The original nodes read the shared means, so they give the same embedding for every tile.
    """
    nodes_by_output = {output: node for node in nodes for output in node.output}

    def copy_subgraph(output_name: str) -> str:
        node = copy.deepcopy(nodes_by_output[output_name])
        if node.op_type not in ("ReduceMean", "GlobalAveragePool"):
            data_input_count = len(node.input) if node.op_type == "Concat" else 1
            node.input[:data_input_count] = map(copy_subgraph, node.input[:data_input_count])
        node.name = node.output[0] = f"{output_name}/tile"
        graph.node.append(node)
        return str(node.name)

    embedding_output = copy.deepcopy(graph.output[1])
    embedding_output.name = copy_subgraph(embedding_output.name)
    graph.output.append(embedding_output)


def _decompose_instance_norm(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes with explicit means that equal an InstanceNormalization `node`, or else `[node]`."""
    if node.op_type != "InstanceNormalization":
        return [node]
    parts = onnx.parser.parse_graph(f"""norm () => () {{
        mean = ReduceMean(x, {_SPATIAL_AXES})
        centered = Sub(x, mean)
        squares = Mul(centered, centered)
        variance = ReduceMean(squares, {_SPATIAL_AXES})
        stable_variance = Add(variance, {_EPSILON})
        std = Sqrt(stable_variance)
        axes = Constant<value_ints=[1, 2]>()
        weight_chw = Unsqueeze(weight, axes)
        bias_chw = Unsqueeze(bias, axes)
        gain = Div(weight_chw, std)
        scaled = Mul(centered, gain)
        y = Add(scaled, bias_chw)
    }}""").node
    external_names = dict(zip(("x", "weight", "bias", "y"), (*node.input, *node.output), strict=True))
    external_names |= {_SPATIAL_AXES: _SPATIAL_AXES, _EPSILON: _EPSILON}
    for part in parts:
        for names in (part.input, part.output):
            names[:] = [external_names.get(name, f"{node.output[0]}/{name}") for name in names]
    return list(parts)
