"""Pre-processing and post-processing as ONNX nodes, so that an exported file needs no other code to run.

The nodes are written in ONNX's text syntax. The names of intermediate tensors start with an underscore, and
the types in `Cast<to=...>` are values of `onnx.TensorProto.DataType`.
"""

from collections.abc import Iterable
from itertools import cycle, islice

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from robustseg.formats.bands import InputFormat
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.onnx_file import DRIFT, EMBEDDING, IMAGE, LOGITS, MASK, NETWORK_INPUT, set_metadata

_IMAGE_SIZE_NODE = f"_image_size = Shape<start=1, end=3>({IMAGE})"

# The equivalent of `Prediction.mask`.
_MASK_NODES = f"""
    _coarse_logits = Transpose<perm=[0, 3, 1, 2]>({LOGITS})
    _batch_and_classes = Shape<end=2>(_coarse_logits)
    _full_shape = Concat<axis=0>(_batch_and_classes, _image_size)
    _full_logits = Resize<mode="linear", coordinate_transformation_mode="align_corners">(
        _coarse_logits, , , _full_shape
    )
    _class_indices = ArgMax<axis=1, keepdims=0>(_full_logits)
    {MASK} = Cast<to={TensorProto.UINT8}>(_class_indices)
"""

# The equivalent of `DriftStatistics.compute_score`.
_DRIFT_NODES = f"""
    _centered = Sub({EMBEDDING}, _drift_mean)
    _standardized = Div(_centered, _drift_scale)
    _coefficients = Gemm<transB=1>(_standardized, _drift_directions)
    _projection = MatMul(_coefficients, _drift_directions)
    _residual = Sub(_standardized, _projection)
    _channel_axis = Constant<value_ints=[1]>()
    {DRIFT} = ReduceL2<keepdims=0>(_residual, _channel_axis)
"""


def wrap_network(network: onnx.ModelProto, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return the traced `network` with the pre-processing and post-processing that `metadata` specifies.

    Its input is IMAGE. Its outputs are MASK, the coarse LOGITS and, if `metadata.drift` is set, DRIFT.
    """
    outputs = [f"uint8[n, height, width] {MASK}", f"float[n, ?, ?, {len(metadata.classes)}] {LOGITS}"]
    outputs += [f"float[n] {DRIFT}"] if metadata.drift else []
    input_format = metadata.input_format.pin_first_ranges()
    ranges = input_format.intensity_ranges
    element_type = onnx.helper.np_dtype_to_tensor_dtype(
        np.dtype(ranges[0].sample_type if ranges else "uint8")
    )
    channels = "channels" if ranges or input_format.bands else 3
    image_type = f"{TensorProto.DataType.Name(element_type).lower()}[n, height, width, {channels}]"
    preprocessing = onnx.parser.parse_graph(f"""
        robustseg ({image_type} {IMAGE}) => ({", ".join(outputs)}) {{
            {_IMAGE_SIZE_NODE}
            {_format_input_nodes(input_format)}
            {_format_resize_nodes(metadata.resize)}
        }}
    """)
    postprocessing = onnx.parser.parse_graph(
        f"postprocessing () => () {{ {_MASK_NODES} {_DRIFT_NODES if metadata.drift else ''} }}"
    )
    model = onnx.helper.make_model(
        preprocessing,
        opset_imports=network.opset_import,
        ir_version=network.ir_version,
        producer_name="robustseg",
    )
    model.graph.node.extend([*network.graph.node, *postprocessing.node])
    model.graph.initializer.extend(network.graph.initializer)
    model.graph.value_info.extend(
        value for value in (*network.graph.input, *network.graph.output) if value.name != LOGITS
    )
    if metadata.drift:
        table = metadata.drift.decoded_table
        constants = {"_drift_mean": table[0], "_drift_scale": table[1], "_drift_directions": table[2:]}
        model.graph.initializer.extend(
            numpy_helper.from_array(value, name) for name, value in constants.items()
        )
    set_metadata(model, metadata)
    return model


def _format_input_nodes(input_format: InputFormat) -> str:
    """Return the nodes from IMAGE to the uint8 `_rgb`, equivalent to reading it in `input_format`."""
    bands = input_format.bands
    ranges = input_format.intensity_ranges
    channel_count = input_format.channel_count

    def format_channel_values(values: Iterable[object]) -> str:
        return ", ".join(map(str, islice(cycle(values), channel_count)))

    selection_nodes = f"_bands = Identity({IMAGE})"
    if bands:
        selection_nodes = f"""
            _band_indices = Constant<value_ints=[{format_channel_values(band - 1 for band in bands)}]>()
            _bands = Gather<axis=3>({IMAGE}, _band_indices)
        """
    if not ranges:
        return f"{selection_nodes} _rgb = Identity(_bands)"
    steps = (item.get_span(np.dtype(item.sample_type)) / 256 for item in ranges)
    return f"""
        {selection_nodes}
        _samples = Cast<to={TensorProto.FLOAT}>(_bands)
        _low = Constant<value_floats=[{format_channel_values(f"{item.low:.9e}" for item in ranges)}]>()
        _step = Constant<value_floats=[{format_channel_values(f"{step:.9e}" for step in steps)}]>()
        _min_level = Constant<value_float=0.0>()
        _max_level = Constant<value_float=255.0>()
        _shifted = Sub(_samples, _low)
        _unbounded = Div(_shifted, _step)
        _is_positive = Greater(_unbounded, _min_level)
        _positive = Where(_is_positive, _unbounded, _min_level)
        _bounded = Min(_positive, _max_level)
        _floored = Floor(_bounded)
        _rgb = Cast<to={TensorProto.UINT8}>(_floored)
    """


def _format_resize_nodes(pixel_count: int | None) -> str:
    """Return the nodes from `_rgb` to NETWORK_INPUT, matching `compute_input_size` and `resize_image`."""
    if pixel_count is None:
        return f"{NETWORK_INPUT} = Identity(_rgb)"
    return f"""
        _zero = Constant<value_int=0>()
        _one = Constant<value_int=1>()
        _second_axis = Constant<value_ints=[1]>()
        _float_image_size = Cast<to={TensorProto.DOUBLE}>(_image_size)
        _image_pixel_count = ReduceProd(_float_image_size)
        _input_pixel_count = Constant<value=double[1] {{{pixel_count}}}>()
        _area_ratio = Div(_input_pixel_count, _image_pixel_count)
        _scale_factor = Sqrt(_area_ratio)
        _scaled_size = Mul(_float_image_size, _scale_factor)
        _rounded_size = Round(_scaled_size)
        _integer_size = Cast<to={TensorProto.INT64}>(_rounded_size)
        _input_size = Max(_integer_size, _one)
        _rgb_nchw = Transpose<perm=[0, 3, 1, 2]>(_rgb)
        _float_nchw = Cast<to={TensorProto.FLOAT}>(_rgb_nchw)
        _is_side_smaller = Less(_input_size, _image_size)
        _is_downscaling = Gather(_is_side_smaller, _zero)
        _resized = If(_is_downscaling) <
            then_branch = downscale () => (float[n, ?, ?, ?] _downscaled) {{
                {_format_area_downscale_nodes(2, "_float_nchw", "_downscaled_height")}
                {_format_area_downscale_nodes(3, "_downscaled_height", "_downscaled")}
            }},
            else_branch = upscale () => (float[n, ?, ?, ?] _upscaled) {{
                _batch_and_channels = Shape<end=2>(_float_nchw)
                _upscaled_shape = Concat<axis=0>(_batch_and_channels, _input_size)
                _upscaled = Resize<mode="cubic">(_float_nchw, , , _upscaled_shape)
            }}
        >
        _uint8_min = Constant<value_float=0.0>()
        _uint8_max = Constant<value_float=255.0>()
        _rounded = Round(_resized)
        _clipped = Clip(_rounded, _uint8_min, _uint8_max)
        _resized_uint8 = Cast<to={TensorProto.UINT8}>(_clipped)
        {NETWORK_INPUT} = Transpose<perm=[0, 2, 3, 1]>(_resized_uint8)
    """


def _format_area_downscale_nodes(axis: int, input_name: str, output_name: str) -> str:
    """Return the nodes of OpenCV's INTER_AREA along `axis` of the NCHW tensor `input_name`.

    Each element of `output_name` is the mean of the input interval that it covers. Positions are in units of
    1 / (input_length × output_length) of the side, which makes them integers. "@" prefixes local names.
    """
    size_index, weight_shape = ("_zero", "0, 0, 1") if axis == 2 else ("_one", "0, 0")
    return f"""
        @input_length = Gather(_image_size, {size_index})
        @output_length = Gather(_input_size, {size_index})
        @output_indices = Range(_zero, @output_length, _one)
        @output_index_column = Unsqueeze(@output_indices, _second_axis)
        @output_start = Mul(@output_index_column, @input_length)
        @output_end = Add(@output_start, @input_length)
        @length_ratio = Div(@input_length, @output_length)
        @two = Add(_one, _one)
        @tap_count = Add(@length_ratio, @two)
        @tap_offsets = Range(_zero, @tap_count, _one)
        @first_tap_index = Div(@output_start, @output_length)
        @tap_indices = Add(@first_tap_index, @tap_offsets)
        @tap_start = Mul(@tap_indices, @output_length)
        @tap_end = Add(@tap_start, @output_length)
        @overlap_start = Max(@tap_start, @output_start)
        @overlap_end = Min(@tap_end, @output_end)
        @signed_overlap = Sub(@overlap_end, @overlap_start)
        @overlap = Max(@signed_overlap, _zero)
        @float_overlap = Cast<to={TensorProto.FLOAT}>(@overlap)
        @float_input_length = Cast<to={TensorProto.FLOAT}>(@input_length)
        @weights = Div(@float_overlap, @float_input_length)
        @weight_shape = Constant<value_ints=[{weight_shape}]>()
        @reshaped_weights = Reshape(@weights, @weight_shape)
        @max_index = Sub(@input_length, _one)
        @clipped_indices = Min(@tap_indices, @max_index)
        @taps = Gather<axis={axis}>({input_name}, @clipped_indices)
        @weighted_taps = Mul(@taps, @reshaped_weights)
        @tap_axis = Constant<value_ints=[{axis + 1}]>()
        {output_name} = ReduceSum<keepdims=0>(@weighted_taps, @tap_axis)
    """.replace("@", f"_axis{axis}_")
