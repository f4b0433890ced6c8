"""Post-training INT8 quantisation with NNCF."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx

from robustseg.data.samples import Sample
from robustseg.data.subsampling import subsample_evenly
from robustseg.dataloading.cache import SampleCache
from robustseg.deploy.sensitivity import CalibrationSet, exclude_sensitive_layers
from robustseg.evaluation.loop import LabeledImage
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.onnx_file import LOGITS, NETWORK_INPUT
from robustseg.formats.sizes import get_size
from robustseg.inference.backends.sessions import import_without_telemetry
from robustseg.system.console import suppress_library_output
from robustseg.transforms.corruptions import CORRUPTIONS, apply_corruption

logger = logging.getLogger(__name__)

_MAX_CALIBRATION_SAMPLES = 36
_MAX_CROP_SIDE = 512
_SEVERITY_RANGE = (0.3, 0.9)
_INT8_OP_TYPES = ("Conv", "Relu", "Clip", "MaxPool", "Concat", "Add", "Resize")
_CLASSIFIER_OP_TYPES = ("Conv", "Add", "Resize", "Transpose")


def prepare_quantizer(
    metadata: ModelMetadata, train_samples: Sequence[Sample]
) -> Callable[[onnx.ModelProto], onnx.ModelProto]:
    """Return the function that quantises the traced network of the model that `metadata` describes.

    If it requires calibration, the calibration images are read from `train_samples` before this returns.
    """
    if metadata.architecture.is_transformer:
        # A transformer's activations have outliers so large that no static range resolves the other values.
        return _quantize_weights
    return partial(_quantize_weights_and_activations, read_calibration_set(train_samples, metadata))


def read_calibration_set(samples: Sequence[Sample], metadata: ModelMetadata) -> CalibrationSet:
    """Return random crops of evenly spaced `samples`, at the input resolution of `metadata`.

    Every second crop is corrupted, so that the calibrated ranges cover more than the source domain.
    """
    selected_samples = subsample_evenly(samples, _MAX_CALIBRATION_SAMPLES)
    corruption_names = list(CORRUPTIONS)
    image_count = min(_MAX_CALIBRATION_SAMPLES, max(len(selected_samples), 2 * len(corruption_names)))
    target_classes, rng, images = samples[0].classes, np.random.default_rng(0), []
    reader = SampleCache(target_classes, metadata.resize, metadata.input_format)
    for index in range(image_count):
        rgb, target = reader.read_sample(selected_samples[index % len(selected_samples)])
        top, left = (rng.integers(max(side - _MAX_CROP_SIDE, 0) + 1) for side in get_size(rgb))
        crop = np.s_[top : top + _MAX_CROP_SIDE, left : left + _MAX_CROP_SIDE]
        rgb, target = np.ascontiguousarray(rgb[crop]), np.ascontiguousarray(target[crop])
        if index % 2:
            corruption_name = corruption_names[index // 2 % len(corruption_names)]
            rgb = apply_corruption(rgb, corruption_name, rng.uniform(*_SEVERITY_RANGE), index)
        images.append(LabeledImage(rgb, target))
    return CalibrationSet(images, target_classes, metadata.classes)


def _quantize_weights(network: onnx.ModelProto) -> onnx.ModelProto:
    logger.info("Quantising only the weights, since the model is a transformer.")
    with suppress_library_output():
        nncf = import_without_telemetry("nncf")
        quantized: onnx.ModelProto = nncf.compress_weights(network, mode=nncf.CompressWeightsMode.INT8_SYM)
    return quantized


def _quantize_weights_and_activations(
    calibration: CalibrationSet, network: onnx.ModelProto
) -> onnx.ModelProto:
    """Return `network` in INT8, except for the layers that would change the `calibration` masks too much."""
    logger.info(f"Calibrating on {len(calibration.images)} images.")
    float_node_names = _list_float_nodes(network.graph)
    with suppress_library_output():
        nncf = import_without_telemetry("nncf")
        advanced_parameters = import_without_telemetry("nncf.quantization.advanced_parameters")
        quantized: onnx.ModelProto = nncf.quantize(
            copy.deepcopy(network),
            nncf.Dataset([{NETWORK_INPUT: image.rgb[None]} for image in calibration.images]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration.images),
            ignored_scope=nncf.Scope(names=float_node_names, validate=False),
            advanced_parameters=advanced_parameters.AdvancedQuantizationParameters(
                # 7-bit weights. With 8 bits, the accumulators saturate on CPUs without VNNI.
                overflow_fix=advanced_parameters.OverflowFix.ENABLE,
                backend_params={"compress_weights": False},  # Excluded layers need their float weights.
            ),
        )
    quantized = exclude_sensitive_layers(network, quantized, calibration, float_node_names)
    import_without_telemetry("nncf.onnx.graph.passes").compress_quantize_weights_transformation(quantized)
    _redirect_pooling_to_quantized_inputs(quantized.graph)
    return quantized


def _redirect_pooling_to_quantized_inputs(graph: onnx.GraphProto) -> None:
    """Make each ReduceMean read the quantised copy of its input, so that no float copy is materialised."""
    float_names_by_quantized = {
        node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"
    }
    dequantized_names_by_float: dict[str, str] = {}
    for node in graph.node:  # The nodes are in topological order.
        if node.op_type == "DequantizeLinear" and node.input[0] in float_names_by_quantized:
            dequantized_names_by_float.setdefault(float_names_by_quantized[node.input[0]], node.output[0])
        elif node.op_type == "ReduceMean":
            node.input[0] = dequantized_names_by_float.get(node.input[0], node.input[0])


def _list_float_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the nodes of `graph` that are never quantised.

    Only convolutions and the operators directly between them are faster in INT8. Normalisation would amplify
    the rounding error of low-variance channels. The first convolution receives the full range of input
    brightness, and the classifier must resolve small margins between logits, so both stay in floating point.
    """
    nodes_by_output = {output: node for node in graph.node for output in node.output}
    first_conv_name = next(node.name for node in graph.node if node.op_type == "Conv")

    def list_classifier_nodes(tensor_name: str) -> list[str]:
        """Return the nodes that compute `tensor_name`, back to the last convolution on each path."""
        node = nodes_by_output.get(tensor_name)
        if node is None or node.op_type not in _CLASSIFIER_OP_TYPES:
            return []
        input_names = [] if node.op_type == "Conv" else node.input
        return [
            node.name,
            *(name for input_name in input_names for name in list_classifier_nodes(input_name)),
        ]

    def is_faster_in_int8(node: onnx.NodeProto) -> bool:
        if node.op_type == "Add":
            return all(
                name in nodes_by_output and nodes_by_output[name].op_type in _INT8_OP_TYPES
                for name in node.input
            )
        return node.op_type in _INT8_OP_TYPES

    other_node_names = [node.name for node in graph.node if not is_faster_in_int8(node)]
    return [first_conv_name, *list_classifier_nodes(LOGITS), *other_node_names]
