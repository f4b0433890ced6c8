"""The ONNX backend, which runs an exported network without torch."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from robustseg.errors import UserError, format_argument
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.onnx_file import get_static_size, has_grouped_convolutions, is_quantized
from robustseg.formats.sizes import Size, get_size, resize_image
from robustseg.inference.backends.base import Backend
from robustseg.inference.backends.onnx_statistics import split_statistics_graphs
from robustseg.inference.backends.sessions import Session, open_session
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction

INT8 = "int8"

_MAX_ACCELERATOR_BATCH_PIXELS = 4_500_000


class OnnxBackend(Backend):
    """Runs `network`, as `read_onnx_file` returns it, in the runtime that `options` selects.

    `path` names it in error messages. The `precision` of a quantised network is "int8", whatever the
    precision of its floating-point layers.
    """

    def __init__(
        self, path: Path, network: onnx.ModelProto, metadata: ModelMetadata, options: InferenceOptions
    ) -> None:
        has_int8_layers = is_quantized(network)
        precision = "auto" if has_int8_layers and options.precision == INT8 else options.precision
        # A runtime would also lower Newton's iteration to bfloat16, which is too inexact for it.
        # Grouped convolutions sum too few values to average out bfloat16's rounding error.
        if precision == "auto" and (
            metadata.architecture.has_newton_iteration or has_grouped_convolutions(network)
        ):
            precision = "float32"
        self.static_size = get_static_size(network)
        if self.static_size and (options.resize or options.tile or options.scales != [1]):
            raise UserError(
                f"{path} has a static size, so it takes no resize, tile or scales. Export it without a size."
            )
        self._path, self._network = path, network
        self._session_settings = options.runtime, options.device, precision
        self._session = self._open_session(network)
        self.runtime, self.device = self._session.runtime, self._session.device
        self.precision = INT8 if has_int8_layers else self._session.precision
        if self.device != "cpu" and not self.static_size:
            self.max_batch_pixels = _MAX_ACCELERATOR_BATCH_PIXELS

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        images = [resize_image(rgb, self.static_size or get_size(rgb)) for rgb in images]
        logits_nhwc, embeddings = self._session.run(np.array(images, order="C"))
        return [
            Prediction(logits_hwc, embedding, output_size)
            for logits_hwc, embedding in zip(logits_nhwc, embeddings, strict=True)
        ]

    def freeze_statistics(self, rgb: Pixels) -> Backend:
        producer_session, consumer_session = self._statistics_sessions
        _, _, *spatial_means = producer_session.run(rgb[None])
        return _FrozenStatisticsBackend(consumer_session, spatial_means, self.precision)

    @cached_property
    def _statistics_sessions(self) -> list[Session]:
        return [self._open_session(graph) for graph in split_statistics_graphs(self._network)]

    def _open_session(self, network: onnx.ModelProto) -> Session:
        try:
            return open_session(network.SerializeToString(), *self._session_settings)
        except UserError, ImportError, MemoryError:
            raise
        except Exception as error:  # Each runtime defines its own exception types.
            reason = str(error).strip().rpartition("\n")[2]
            raise UserError(
                f"{self._path} cannot be run: {reason} Try another {format_argument('runtime')}, or export "
                "it again."
            ) from error


class _FrozenStatisticsBackend(Backend):
    """Runs the consumer graph of `split_statistics_graphs` with fixed `spatial_means`."""

    def __init__(self, session: Session, spatial_means: Sequence[Floats], precision: str) -> None:
        self.runtime, self.device, self.precision = session.runtime, session.device, precision
        self._session, self._spatial_means = session, spatial_means

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        [rgb] = images
        logits_nhwc, _, embeddings = self._session.run(rgb[None], *self._spatial_means)
        return [Prediction(logits_nhwc[0], embeddings[0], output_size)]
