"""Verification of an exported ONNX file against the model that it was exported from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robustseg.data.synthetic import draw_scene
from robustseg.errors import UserError
from robustseg.formats.bands import RGB_CHANNEL_COUNT, InputFormat, select_bands
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.images import Pixels
from robustseg.formats.intensity import SampleArray
from robustseg.formats.sizes import Size, get_size
from robustseg.inference.backends.sessions import open_session
from robustseg.inference.loading import load
from robustseg.inference.model import Model
from robustseg.inference.options import NO_RESIZE, InferenceOptions

_TEST_IMAGE_SIZES = ((97, 131), (226, 163))  # No side is a multiple of a network's stride.
_MAX_LOGITS_ERROR, _MAX_FLOAT16_LOGITS_ERROR = 2e-3, 3e-2  # As a fraction of the logits' range.
# The graph's resizing rounds some pixels differently from OpenCV's, and an untrained network amplifies that.
_MIN_MASK_AGREEMENT = 0.97


def verify_onnx_file(
    onnx_file: Path, reference_model: Model, static_size: Size | None = None, is_float16: bool = False
) -> float:
    """Compare `onnx_file`, run in ONNX Runtime, with `reference_model` on synthetic images.

    `static_size` is the image size of a static graph, and `is_float16` widens the tolerance.
    Return the maximum error of the logits as a fraction of their range. Raise a UserError if that error, or
    the fraction of mask pixels that differ, exceeds its tolerance.
    """
    channel_count = reference_model.input_format.channel_count
    images = [
        _draw_test_image(size, channel_count)
        for size in ([static_size] if static_size else _TEST_IMAGE_SIZES)
    ]
    logits_error = _measure_logits_error(onnx_file, reference_model, images, bool(static_size))
    mask_agreement = _measure_mask_agreement(onnx_file, reference_model, images[0], 1 if static_size else 2)
    max_logits_error = _MAX_FLOAT16_LOGITS_ERROR if is_float16 else _MAX_LOGITS_ERROR
    if not (logits_error <= max_logits_error and mask_agreement >= _MIN_MASK_AGREEMENT):
        raise UserError(
            f"The exported {reference_model.metadata.architecture.backbone} differs from the model: its "
            f"logits by {logits_error:.2%} of their range, and its mask in {1 - mask_agreement:.1%} of the "
            "pixels. No file was written."
        )
    return logits_error


def _measure_logits_error(
    onnx_file: Path, reference_model: Model, images: Sequence[Pixels], is_static: bool
) -> float:
    """Return the maximum relative error of the network alone, at the sizes of `images` unless `is_static`."""
    resize = None if is_static else NO_RESIZE
    options = InferenceOptions(resize=resize or reference_model.resize, tile=MAX_PIXELS)
    torch_model = Model(reference_model.path, reference_model.metadata, reference_model.backend, options)
    onnx_model = load(onnx_file, "cpu", "float32", resize, runtime="onnxruntime")
    errors = []
    for rgb in images:
        expected, actual = (model.predict_pixels(rgb).logits() for model in (torch_model, onnx_model))
        errors.append(float(np.abs(actual - expected).max() / max(np.ptp(expected), 1e-6)))
    return max(errors)


def _measure_mask_agreement(onnx_file: Path, reference_model: Model, rgb: Pixels, batch_size: int) -> float:
    """Return the fraction of equal mask pixels for the full graph, with `rgb` last of `batch_size`."""
    if reference_model.is_tiled(get_size(rgb)):  # The graph has no sliding window.
        return 1.0
    input_format = reference_model.input_format.pin_first_ranges()
    image = _convert_to_file_samples(rgb, input_format)
    expected_rgb = input_format.convert_samples(select_bands(image, input_format.bands, onnx_file))
    session = open_session(onnx_file.read_bytes(), "onnxruntime", "cpu")
    masks = session.run(np.stack([image[::-1], image][-batch_size:]))[0]
    return float((masks[-1] == reference_model.pin_resize().predict_pixels(expected_rgb).mask()).mean())


def _draw_test_image(size: Size, channel_count: int) -> Pixels:
    """Return a synthetic image of `size`, with another scene in each three of `channel_count` channels."""
    scenes = [draw_scene("day", index, size)[0] for index in range(0, channel_count, RGB_CHANNEL_COUNT)]
    return np.ascontiguousarray(np.dstack(scenes)[..., :channel_count])


def _convert_to_file_samples(pixels: Pixels, input_format: InputFormat) -> SampleArray:
    """Return an image for the graph's input that `input_format`, whose ranges are fixed, maps to `pixels`."""
    bands, ranges = input_format.bands or range(1, RGB_CHANNEL_COUNT + 1), input_format.intensity_ranges
    samples = np.zeros((*get_size(pixels), max(bands)), ranges[0].sample_type if ranges else np.uint8)
    for index, band in enumerate(bands):
        bounds = (ranges[index % len(ranges)].low, ranges[index % len(ranges)].high) if ranges else (0, 255)
        samples[..., band - 1] = np.interp(pixels[..., index], (0, 255), bounds)
    return samples
