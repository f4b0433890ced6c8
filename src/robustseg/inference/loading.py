"""`robustseg.load`: reads a model and selects the backend that runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from robustseg.errors import UserError, format_argument, translate_import_errors
from robustseg.formats.hub import download_if_on_hub
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.metadata import ModelMetadata, find_model_directory, read_metadata
from robustseg.formats.paths import PathLike
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.inference.backends.base import Backend
from robustseg.inference.model import Model
from robustseg.inference.options import InferenceOptions

ModelLike = Model | PathLike


def load(
    path: PathLike,
    device: str = "auto",
    precision: str = "auto",
    resize: int | str | None = None,
    *,
    scales: Sequence[float] | float | str = 1,
    flip: bool = False,
    tile: int | str | None = None,
    runtime: str = "auto",
    head: type | str | None = None,
    bands: Sequence[int] | str | None = None,
    intensity_range: Sequence[float] | str | IntensityRange | None = None,
) -> Model:
    """Load a model for inference.

    Args:
        path: A model directory, a run directory (for its final model) or an ONNX file from `export`.
            "hf://user/model" downloads one from the Hugging Face Hub.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        precision: "auto", "float32", "bfloat16" or "float16".
        resize: The input resolution: a pixel count, a size such as "1024x512" whose pixel count is used, or
            "none" for each image's own size. None uses the resolution that the model stores, except for
            images that look like crops or mosaics of training scenes, which keep the training scale.
        scales: The multiples of the input size over which test-time augmentation averages the logits.
        flip: Whether test-time augmentation also averages over horizontal flips.
        tile: The maximum pixel count of one forward pass. A larger image is predicted with a sliding window.
            None derives the limit from the memory of the GPU, or else of the host.
        runtime: "auto" or, for an ONNX file, "openvino" or "onnxruntime".
        head: For a model with a custom head, its class or its import path.
        bands: The numbers, from 1, of the images' bands that correspond to the model's, or to red, green
            and blue. None uses the numbers that the model stores.
        intensity_range: The `(low, high)` values that map to black and white in images of more than 8 bits.
            None uses the ranges that the model stores.

    Returns:
        The loaded model.

    Raises:
        UserError: `path` is not a model, or an option is invalid or unavailable on this machine.
    """
    options = InferenceOptions.from_arguments(
        device=device,
        precision=precision,
        resize=resize,
        scales=scales,
        flip=flip,
        tile=tile,
        runtime=runtime,
        head=head,
        bands=bands,
        intensity_range=intensity_range,
    )
    return load_model(path, options)


def load_model(path: PathLike, options: InferenceOptions) -> Model:
    """Return the model at `path`, loaded with `options`. `load` describes both."""
    path = download_if_on_hub(path)
    is_onnx_file = path.suffix.lower() == ".onnx" and path.is_file()
    if not is_onnx_file:
        path = find_model_directory(path)
    with translate_import_errors():
        metadata, backend = (_load_onnx_backend if is_onnx_file else _load_torch_backend)(path, options)
    if options.flip and StoredRecipe.from_metadata(metadata).flip is False:
        raise UserError(
            f"{path} was trained with flip=false, so a horizontal flip may change a class. Remove "
            f"{format_argument('flip', True)}."
        )
    return Model(path, metadata, backend, options)


def resolve_model(model: ModelLike) -> Model:
    """Return `model` if it is loaded, or else the model at that path with the default options."""
    return model if isinstance(model, Model) else load(model)


def build_model_loader(model: Model) -> Callable[[], Model]:
    """Return a picklable function that loads `model` with the same settings on the calling rank's device."""
    backend = model.backend
    resolved_options = {
        "device": backend.device.partition(":")[0],
        "precision": backend.precision,
        "runtime": backend.runtime,
    }
    return partial(load_model, model.path, model.options.model_copy(update=resolved_options))


# The backends are imported on demand, since an installation may have only torch or only an ONNX runtime.


def _load_torch_backend(directory: Path, options: InferenceOptions) -> tuple[ModelMetadata, Backend]:
    if options.runtime not in ("auto", "torch"):
        raise UserError(
            f"runtime='{options.runtime}' requires an ONNX file, but {directory} is a model directory, which "
            "runs in torch. Write a file with `robustseg export`."
        )
    metadata = read_metadata(directory)

    from robustseg.inference.backends.pytorch import TorchBackend

    return metadata, TorchBackend(directory, metadata, options)


def _load_onnx_backend(file: Path, options: InferenceOptions) -> tuple[ModelMetadata, Backend]:
    from robustseg.formats.onnx_file import read_onnx_file
    from robustseg.inference.backends.onnx_model import OnnxBackend

    network, metadata = read_onnx_file(file)
    return metadata, OnnxBackend(file, network, metadata, options)
