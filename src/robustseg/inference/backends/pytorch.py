"""The PyTorch backend, which runs a model directory."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from robustseg.errors import UserError, select_wording
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import CUSTOM_HEAD_PREFIX, ModelMetadata
from robustseg.formats.sizes import Size, get_size
from robustseg.inference.arrays import Array, upload_array
from robustseg.inference.backends.base import Backend
from robustseg.inference.backends.cuda_graphs import GraphedFunction
from robustseg.inference.backends.device_resizing import resize_on_device
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction
from robustseg.models.feature_names import EMBEDDING, LOGITS
from robustseg.models.image_module import ImageModule
from robustseg.models.optimize import prepare_for_inference
from robustseg.models.segmentor import Segmentor
from robustseg.models.statistics import SharedStatistics
from robustseg.models.weights.serialization import load_for_inference
from robustseg.objectives.custom_head import register_custom_head
from robustseg.system.device import DTYPES, DeviceContext
from robustseg.system.memory import get_host_memory, reuse_heap

_BYTES_PER_UPLOADED_SAMPLE = 64  # Larger images are resized and tiled on the host.


class DeviceBackend(Backend):
    """The part of a torch backend that depends only on its device. It is shared with validation."""

    runtime = "torch"

    def configure_device(self, device_context: DeviceContext) -> None:
        """Set the attributes that describe the device and the precision of `device_context`."""
        self.device, self.precision = str(device_context.device), device_context.precision
        self.device_memory, self.is_asynchronous = (
            device_context.get_device_memory(),
            device_context.is_accelerator,
        )
        self.max_batch_pixels = device_context.get_max_batch_pixels()
        self._device_context = device_context

    def create_predictions(
        self, logits_nchw: Tensor, embeddings_nc: Tensor, output_size: Size
    ) -> list[Prediction]:
        """Return a prediction of `output_size` for each image of `logits_nchw` and `embeddings_nc`.

        On the CPU they hold NumPy arrays, so that post-processing threads do not use torch's thread pool.
        """
        logits_nhwc = logits_nchw.detach().permute(0, 2, 3, 1).float()
        if self.is_asynchronous:
            return [
                Prediction(*arrays, output_size) for arrays in zip(logits_nhwc, embeddings_nc, strict=True)
            ]
        arrays_by_image = zip(logits_nhwc.contiguous().numpy(), embeddings_nc.numpy(), strict=True)
        return [Prediction(*arrays, output_size) for arrays in arrays_by_image]


class TorchBackend(DeviceBackend):
    """Runs the model in `directory`, which `metadata` describes, on the device that `options` selects."""

    def __init__(self, directory: Path, metadata: ModelMetadata, options: InferenceOptions) -> None:
        device_context = DeviceContext.select_device(options.device, options.precision)
        _register_head(directory, metadata.architecture.head, options.head)
        segmentor = load_for_inference(directory, metadata)
        if options.precision == "auto" and _has_grouped_convolutions(segmentor):
            # These sum too few values to average out bfloat16's rounding error, which changes 1% of a mask.
            precision = "float16" if device_context.device.type == "cuda" else "float32"
            device_context = DeviceContext.select_device(options.device, precision)
        self.configure_device(device_context)
        self._segmentor = prepare_for_inference(segmentor, device_context.device, DTYPES[self.precision])
        self._run_network: Callable[[Tensor], Sequence[Tensor]] = partial(_run_network, self._segmentor)
        # A custom head may synchronise, or have Python state.
        if device_context.device.type == "cuda" and not metadata.architecture.head.startswith(
            CUSTOM_HEAD_PREFIX
        ):
            self._run_network = GraphedFunction(self._run_network)

    def resize_image(self, rgb: Pixels, size: Size) -> Array:
        sample_count = max(rgb.size, math.prod(size) * rgb.shape[2])
        max_sample_count = (self.device_memory or get_host_memory()) // _BYTES_PER_UPLOADED_SAMPLE
        if not self.is_asynchronous or sample_count > max_sample_count:
            return super().resize_image(rgb, size)
        return resize_on_device(upload_array(rgb, self._device_context.device), size)

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        with self._enter_inference(images) as rgb_nhwc:
            logits_nchw, embeddings_nc = self._run_network(rgb_nhwc)
        return self.create_predictions(logits_nchw, embeddings_nc, output_size)

    def compute_embeddings(self, images: Sequence[Pixels]) -> Floats:
        with self._enter_inference(images) as rgb_nhwc:
            return np.asarray(self._segmentor(rgb_nhwc, [EMBEDDING])[EMBEDDING].cpu())

    def compute_features(self, rgb: Pixels) -> dict[str, Floats]:
        with self._enter_inference([rgb]) as rgb_nhwc:
            features = self._segmentor(rgb_nhwc, list(self._segmentor.feature_channels))
        return {name: feature[0].float().cpu().numpy() for name, feature in features.items()}

    def create_module(self, resize: int | None) -> nn.Module:
        return ImageModule(copy.deepcopy(self._segmentor), resize).eval()

    def freeze_statistics(self, rgb: Pixels) -> Backend:
        frozen = copy.copy(self)
        frozen._run_network = partial(_run_network, self._segmentor, mode=SharedStatistics())
        frozen.predict_batch([rgb], get_size(rgb))  # The first forward pass records the statistics.
        return frozen

    @contextmanager
    def _enter_inference(self, images: Sequence[Pixels]) -> Iterator[Tensor]:
        """Yield `images` as one tensor on the device, with the modes of a forward pass enabled."""
        device_context = self._device_context
        rgb_nhwc = torch.stack([upload_array(rgb, device_context.device) for rgb in images])
        heap_context: AbstractContextManager[None] = reuse_heap() if rgb_nhwc.is_cpu else nullcontext()
        with heap_context, torch.inference_mode(), device_context.autocast(), device_context.disable_tf32():
            yield rgb_nhwc


def _run_network(
    segmentor: Segmentor, rgb_nhwc: Tensor, mode: SharedStatistics | None = None
) -> tuple[Tensor, Tensor]:
    """Return the logits and the embeddings. `mode` does not apply to the embedding's pooling."""
    with mode or nullcontext():
        outputs = segmentor(rgb_nhwc, [LOGITS, *segmentor.get_required_features([EMBEDDING])])
    return outputs[LOGITS], segmentor.compute_embedding(outputs)


def _register_head(directory: Path, stored_name: str, head: object) -> None:
    """Register the caller's `head` for the model in `directory`, if `stored_name` is a custom one."""
    if not stored_name.startswith(CUSTOM_HEAD_PREFIX):
        return
    if head is None:
        class_name = stored_name.removeprefix(CUSTOM_HEAD_PREFIX)
        argument = select_wording(cli=f"--head FILE.py:{class_name}", python=f"head={class_name} to `load`")
        raise UserError(
            f"{directory} has the custom head {class_name}, whose code is not stored. Pass {argument}."
        )
    register_custom_head(head, stored_name)


def _has_grouped_convolutions(segmentor: Segmentor) -> bool:
    convolutions = (layer for layer in segmentor.modules() if isinstance(layer, nn.Conv2d))
    return any(conv.groups > 1 and max(conv.kernel_size) > 1 for conv in convolutions)
