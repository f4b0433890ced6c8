"""The ONNX file that `export` writes: its tensor names and its metadata."""

import json
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from robustseg.errors import UserError
from robustseg.formats.json_files import parse_json
from robustseg.formats.metadata import ModelMetadata, validate_versioned_content
from robustseg.formats.sizes import Size

# The input and outputs of the file. LOGITS is an output too.
IMAGE, MASK, DRIFT = "image", "mask", "drift"
# The input and outputs of the network, which lies between the file's pre-processing and post-processing.
NETWORK_INPUT, LOGITS, EMBEDDING = "working", "logits", "signature"

_METADATA_KEY = "robustseg"
_TOP_LEVEL_FIELDS = {"classes", "colours", "resize", "adapted_to", "bands", "intensity_ranges"}


def set_metadata(model: onnx.ModelProto, metadata: ModelMetadata) -> None:
    """Store `metadata` in `model` as JSON: in full under one key, and the main fields under their own."""
    fields = {key: json.dumps(value) for key, value in metadata.model_dump(include=_TOP_LEVEL_FIELDS).items()}
    onnx.helper.set_model_props(model, fields | {_METADATA_KEY: metadata.model_dump_json()})


def read_onnx_file(path: Path) -> tuple[onnx.ModelProto, ModelMetadata]:
    """Return the network of the exported file `path`, as `extract_network` gives it, and its metadata."""
    corruption_error = UserError(f"{path} is damaged, or is not an ONNX file. Copy or export it again.")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise corruption_error from None
    if not model.graph.node:
        raise corruption_error
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if _METADATA_KEY not in properties:
        raise UserError(
            f"{path} was not written by `robustseg export`, or its metadata was removed, so its classes and "
            "its input format are unknown. Export a model directory."
        )
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise UserError(
            f"{path} stores weights in external files, which robustseg does not read. Export it again."
        )
    try:
        content = parse_json(properties[_METADATA_KEY].encode(), path)
        metadata = validate_versioned_content(ModelMetadata, content, path)
        return extract_network(model), metadata
    except KeyError, ValueError:
        raise corruption_error from None


def extract_network(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the subgraph of `model` from NETWORK_INPUT to LOGITS and EMBEDDING, without unused nodes."""
    return onnx.utils.Extractor(model).extract_model([NETWORK_INPUT], [LOGITS, EMBEDDING])


def get_static_size(model: onnx.ModelProto) -> Size | None:
    """Return the height and width of the input of `model`, or None if they are dynamic."""
    _, height, width, _ = (
        dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim
    )
    return (height, width) if height and width else None


def is_quantized(model: onnx.ModelProto) -> bool:
    """Return whether `model` has INT8 weights or activations."""
    return any(node.op_type == "DequantizeLinear" for node in model.graph.node)


def has_grouped_convolutions(model: onnx.ModelProto) -> bool:
    """Return whether `model` has a grouped convolution with padding, which implies a kernel above 1 × 1."""
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if (
            {"group", "pads"} <= attributes.keys()
            and attributes["group"].i > 1
            and any(attributes["pads"].ints)
        ):
            return True
    return False
