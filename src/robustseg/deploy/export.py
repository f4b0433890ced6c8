"""`robustseg.export`: writes a model as one ONNX file, verifies it, and optionally quantises it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from robustseg.data.dataset import Dataset, open_datasets
from robustseg.data.samples import Sample
from robustseg.data.subsampling import subsample_evenly
from robustseg.deploy.quantization_delta import QuantizationDelta, measure_quantization_deltas
from robustseg.deploy.summary import build_quantization_table
from robustseg.deploy.verification import verify_onnx_file
from robustseg.errors import UserError, format_argument, require_at_least, translate_import_errors
from robustseg.evaluation.datasets import index_datasets_by_name, match_classes
from robustseg.formats.atomic import atomic_write, require_replaceable
from robustseg.formats.bands import RGB_CHANNEL_COUNT
from robustseg.formats.display import Block, Displayable
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.metadata import ModelMetadata, find_model_directory, read_metadata
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.sizes import MIN_INPUT_PIXELS, Size, parse_size
from robustseg.inference.loading import ModelLike, load
from robustseg.inference.model import Model
from robustseg.inference.options import InferenceOptions

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger(__name__)

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # The size limit of an ONNX file, minus a margin for the graph.
# A target image is evaluated once, not once per corruption, so more of them take the same time.
_TARGET_LIMIT_FACTOR = 4


@dataclass(frozen=True, repr=False)
class Export(Displayable):
    """The result of `robustseg.export`.

    Attributes:
        file: The ONNX file.
        error: The maximum difference between the file's logits and the model's before INT8 quantisation, as a
            fraction of their range.
        changes: The effect of INT8 quantisation, by corruption and by target. It is empty without `int8`.
    """

    file: Path
    error: float
    changes: dict[str, QuantizationDelta]

    def _build_blocks(self) -> list[Block]:
        blocks: list[Block] = [build_quantization_table(self.changes)] if self.changes else []
        if names := [name for name, delta in self.changes.items() if delta.exceeds_tolerance]:
            blocks.append(f"INT8 loses over 1 mIoU, or changes over 5% of pixels, in: {', '.join(names)}.")
        size = f" ({self.file.stat().st_size / 1e6:,.1f} MB)" if self.file.is_file() else ""
        subject = "In float32, its" if self.changes else "Its"
        return [
            *blocks,
            f"Wrote {self.file}{size}. {subject} logits were within {self.error:.0e} of the model's.",
        ]


class _QuantizationData(NamedTuple):
    train_samples: list[Sample]  # For calibration.
    val_samples: list[Sample]  # Evaluated under each corruption.
    samples_by_target: dict[str, list[Sample]]


def export(
    model: ModelLike,
    out: PathLike,
    *,
    int8: bool = False,
    float16: bool = False,
    size: str | None = None,
    data: PathLike | None = None,
    targets: PathLike | Sequence[PathLike] = (),
    limit: int = 25,
    resize: int | str | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a model as one ONNX file, which includes its pre-processing and post-processing.

    Args:
        model: A model directory, a run directory, or a model loaded from one.
        out: The file to write, with the suffix ".onnx".
        int8: Whether to quantise the network to INT8, and measure the effect.
        float16: Whether to store and run the network in float16, for a GPU or an NPU.
        size: "WIDTHxHEIGHT", for a static graph that takes one image of that size. None accepts any.
        data: For `int8`, the source data set. Its training images are used for calibration, and its
            validation images are evaluated under each corruption.
        targets: For `int8`, further data sets to evaluate. They are never used for calibration.
        limit: The maximum number of validation images to evaluate. Each target has four times this limit.
        resize: The input resolution to store instead of the model's, as for `load`.
        overwrite: Whether to replace an existing `out`.

    Returns:
        The path of the file, the error of its logits, and the effect of quantisation.

    Raises:
        UserError: An argument is invalid, the network cannot be traced, or the file's outputs differ from
            the model's. No file is written then.
    """
    output_file, targets = Path(out), ensure_list(targets)
    _validate_arguments(output_file, int8, data is not None, bool(targets), limit)
    image_size = _parse_image_size(size)
    if int8 and float16:
        raise UserError(f"Choose one of {format_argument('int8')} and {format_argument('float16')}.")
    require_replaceable(output_file, overwrite)
    options = InferenceOptions()
    if isinstance(model, Model):
        _reject_tta_options(model)
        resize, options = resize or model.options.resize, model.options
    model_directory = find_model_directory(model.path if isinstance(model, Model) else Path(model))
    classes = read_metadata(model_directory).classes
    quantization_data = None if data is None else _list_quantization_data(classes, data, targets, limit)

    with translate_import_errors(), atomic_write(output_file) as temp_path:
        # These modules require torch and the optional [deploy] packages.
        from robustseg.deploy.graph_conversion import convert_to_float16, fix_input_shape
        from robustseg.deploy.onnx_export import trace_segmentor
        from robustseg.deploy.onnx_wrapper import wrap_network
        from robustseg.deploy.quantization import prepare_quantizer
        from robustseg.models.weights.serialization import load_for_inference

        reference_model = load(
            model_directory,
            "cpu",
            "float32",
            resize,
            head=options.head,
            bands=options.bands,
            intensity_range=options.intensity_range,
        )
        metadata = _build_export_metadata(reference_model.pin_resize() if size else reference_model)
        if float16 and metadata.architecture.has_newton_iteration:
            raise UserError(
                f"{model_directory} has whitening layers, whose Newton iteration requires float32."
            )
        # Reading the calibration images first reports an unreadable one before the slow tracing.
        quantize = prepare_quantizer(metadata, quantization_data.train_samples) if quantization_data else None
        segmentor = load_for_inference(model_directory, metadata)
        if sum(tensor.nbytes for tensor in segmentor.state_dict().values()) > _MAX_WEIGHT_BYTES:
            raise UserError(f"{model_directory} has over 2 GB of weights, the limit of a single ONNX file.")
        logger.info(f"Exporting {model_directory}.")
        network = trace_segmentor(segmentor, metadata.architecture.backbone)

        def write_network(network: ModelProto) -> None:
            wrapped = wrap_network(network, metadata)
            if image_size:
                wrapped = fix_input_shape(wrapped, image_size, max(metadata.bands or [RGB_CHANNEL_COUNT]))
            temp_path.write_bytes(wrapped.SerializeToString())

        write_network(convert_to_float16(network) if float16 else network)
        logits_error = verify_onnx_file(temp_path, reference_model, image_size, float16)
        if not (quantization_data and quantize):
            return Export(output_file, logits_error, {})

        float_model = load(temp_path, "cpu")
        write_network(quantize(network))
        deltas = measure_quantization_deltas(
            float_model,
            load(temp_path, "cpu"),
            quantization_data.val_samples,
            quantization_data.samples_by_target,
        )
        return Export(output_file, logits_error, deltas)


def _validate_arguments(output_file: Path, int8: bool, has_data: bool, has_targets: bool, limit: int) -> None:
    if output_file.suffix.lower() != ".onnx":
        raise UserError(f"{format_argument('out')} must have the suffix .onnx; got {output_file}.")
    if int8 and not has_data:
        raise UserError(
            f"{format_argument('int8', True)} requires {format_argument('data')}, the source data set whose "
            "images are used for calibration."
        )
    if not int8 and (has_data or has_targets):
        raise UserError(
            f"{format_argument('data')} and {format_argument('targets')} require "
            f"{format_argument('int8', True)}. Add it, or evaluate the file with `robustseg evaluate`."
        )
    require_at_least("limit", limit, 1)


def _parse_image_size(size: str | None) -> Size | None:
    image_size = None if size is None else parse_size(str(size))
    if size is not None and not (image_size and MIN_INPUT_PIXELS <= math.prod(image_size) <= MAX_PIXELS):
        raise UserError(
            f"{format_argument('size')} must be WIDTHxHEIGHT, as in 1280x720, with {MIN_INPUT_PIXELS:,} to "
            f"{MAX_PIXELS:,} pixels; got {size}."
        )
    return image_size


def _reject_tta_options(model: Model) -> None:
    if model.options.scales != [1] or model.options.flip:
        raise UserError(
            f"An ONNX file cannot include test-time augmentation; got scales={model.options.scales} and "
            f"flip={model.options.flip}. Export without them, and pass them when you load the file."
        )


def _list_quantization_data(
    classes: Sequence[str], data: PathLike, targets: Sequence[PathLike], limit: int
) -> _QuantizationData:
    """Return the samples of `data` and `targets`, each of which must share a class with `classes`."""
    source = Dataset(data)
    targets_by_name = index_datasets_by_name(open_datasets(targets) if targets else [])
    match_classes(classes, [source, *targets_by_name.values()], None)
    train_samples = val_samples = source.list_samples("train")
    if "val" in source.list_splits():
        val_samples = source.list_samples("val")
    else:
        logger.info(f"{source.name} has no 'val' split, so the corruptions are evaluated on training images.")
    samples_by_target = {
        name: subsample_evenly(target.list_samples("val"), _TARGET_LIMIT_FACTOR * limit)
        for name, target in targets_by_name.items()
    }
    return _QuantizationData(train_samples, subsample_evenly(val_samples, limit), samples_by_target)


def _build_export_metadata(model: Model) -> ModelMetadata:
    """Return the metadata of `model`, updated with the options that it was loaded with."""
    updates = {
        "resize": model.resize,
        "drift": model.drift_statistics,
        "scale": model.metadata.scale if model.selects_resize else None,
        "bands": model.input_format.bands,
        "intensity_ranges": model.input_format.intensity_ranges,
        "imported_command": None,
    }
    return model.metadata.model_copy(update=updates)
