"""A loaded model: a backend, the steps that wrap it, and the model's metadata."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, overload

import numpy as np

from robustseg.data.hashing import get_file_fingerprint, hash_file
from robustseg.errors import UserError, format_argument, format_truncated_list
from robustseg.formats.display import Block, Displayable
from robustseg.formats.drift import DriftStatistics, Floats
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import WEIGHTS_FILE, ModelMetadata
from robustseg.formats.model_card import summarize_metadata
from robustseg.formats.sizes import Size, compute_input_size, get_size, resize_image
from robustseg.formats.tables import Table
from robustseg.inference.backends.base import Backend, BackendWrapper
from robustseg.inference.batching import BatchKey, predict_in_batches
from robustseg.inference.image_batches import ImageInput, ImageList, read_input, split_batch
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction
from robustseg.inference.quality import estimate_quality
from robustseg.inference.resize_selection import ImageReader, ResizeGroups, ResizeSelector
from robustseg.inference.tiling import SlidingWindow
from robustseg.inference.tta import TtaWrapper
from robustseg.system.memory import translate_memory_errors
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

if TYPE_CHECKING:
    from torch import nn

# The steps around a backend, from the innermost to the outermost.
WRAPPERS: list[type[BackendWrapper]] = [SlidingWindow, TtaWrapper]

_MAX_PRINTED_CLASSES = 20


def _format_memory_hint() -> str:
    return (
        f"Lower the input resolution, as in {format_argument('resize', '2048x1024')}, or the tile size, as "
        f"in {format_argument('tile', '1024x1024')}."
    )


class Model(Displayable):
    """A model that is ready for inference. `robustseg.load` creates one.

    An `image` is a path, a file's bytes, a PIL image, an H × W × C or H × W array, or a C × H × W tensor. A
    list of them gives a list of results. An N × C × H × W tensor or an N × H × W × C array gives one array.

    Attributes:
        path: The model directory or ONNX file.
        metadata: The content of `model.json`.
        backend: The backend that runs the network, without its wrappers.
        options: The options that the model was loaded with.
        classes: The class names, which a mask's values index.
        colours: The colour of each class, as "#rrggbb".
        resize: The input pixel count of a whole scene, or None if images keep their size.
        input_format: The `bands` that the model reads, and the `intensity_ranges` that map them to 8 bits.
        drift_statistics: The embedding statistics of the training images, or None if they are unavailable.
    """

    def __init__(
        self, path: Path, metadata: ModelMetadata, backend: Backend, options: InferenceOptions | None = None
    ) -> None:
        options = options or InferenceOptions()
        self.path, self.metadata, self.backend, self.options = path, metadata, backend, options
        self.classes, self.colours = metadata.classes, metadata.colours
        self.resize = options.resolve_resize(metadata)
        self.input_format = metadata.input_format.override(options.bands, options.intensity_range)
        self.input_format = replace(self.input_format, pins_bands=bool(options.bands))
        # At any other resolution, even a training image would get a high drift score.
        has_training_resolution = self.resize == metadata.resize and 1 in options.scales
        self.drift_statistics = metadata.drift if has_training_resolution else None
        self._weights_file = path.absolute() if path.is_file() else path.absolute() / WEIGHTS_FILE
        self._weights_fingerprint = self._get_weights_fingerprint()
        self._default_backend = self._wrap_backend(options)
        self._resize_selector = None
        if options.resize is None and metadata.resize and metadata.scale:
            self._resize_selector = ResizeSelector(backend, metadata.scale, metadata.resize)
        self._resize_groups: ResizeGroups | None = None

    @property
    def selects_resize(self) -> bool:
        """Whether an image that is far from the training size may get another pixel count than `resize`."""
        return self._resize_selector is not None

    @property
    def selected_resizes(self) -> dict[Size, int]:
        """For a result of `bind_inputs`, the pixel count that it has selected for each height and width."""
        return dict(self._resize_groups.resize_by_size) if self._resize_groups else {}

    @property
    def keeps_pixel_pitch(self) -> bool:
        """Whether the model predicts a part of a raster at the scale at which it predicts all of it."""
        return self.resize is None or bool(self.metadata.scale and self.metadata.scale.has_fixed_pitch)

    def get_training_scale(self) -> float:
        """Return the factor by which training resized a median image, or 1 if that is unknown."""
        statistics = self.metadata.scale
        return math.sqrt(self.resize / statistics.median_pixel_count) if self.resize and statistics else 1

    def bind_inputs(self, readers: Sequence[ImageReader] = ()) -> Self:
        """Return a copy that selects the input pixel count once for each image size, and keeps it.

        Args:
            readers: Functions that return the 8-bit RGB images of one data set. A few of them decide for
                their sizes, and the first image of any other size decides for that.
        """
        model = copy.copy(self)
        if self._resize_selector:
            model._resize_groups = ResizeGroups(self._resize_selector, readers)
        return model

    def select_resize(self, rgb: Pixels) -> int | None:
        """Return the input pixel count of the 8-bit RGB array `rgb`, or None if it keeps its size."""
        if not self._resize_selector:
            return self.resize
        return (self._resize_groups or ResizeGroups(self._resize_selector)).select_resize(rgb)

    def pin_resize(self, pixel_count: int | None = None) -> Self:
        """Return a copy that resizes every image to `pixel_count` pixels, or by default to `resize`."""
        model = copy.copy(self)
        model.resize = pixel_count or self.resize
        model._default_backend = self._get_backend(model.resize)
        model._resize_selector = model._resize_groups = None
        return model

    @cached_property
    def weights_digest(self) -> str:
        """The SHA-256 of the weights file or, if the file has changed since loading, its fingerprint then."""
        is_unchanged = (
            self._weights_fingerprint and self._get_weights_fingerprint() == self._weights_fingerprint
        )
        return hash_file(self._weights_file) if is_unchanged else self._weights_fingerprint

    @cached_property
    def module(self) -> nn.Module:
        """A copy of the network, from float N × C × H × W images in 0..1 to N × classes × H × W logits.

        It resizes to `resize` and normalises, but has no sliding window or test-time augmentation. Its batch
        norms are folded and its parameters frozen. Gradients reach the input.
        """
        return self.backend.create_module(self.resize)

    @overload
    def predict(self, image: ImageList) -> list[Pixels]: ...
    @overload
    def predict(self, image: ImageInput) -> Pixels: ...
    def predict(self, image: ImageInput | ImageList) -> Any:
        """Return the mask of `image`, as H × W uint8 indices into `classes`."""
        return self._map_predictions(image, Prediction.mask)

    @overload
    def logits(self, image: ImageList) -> list[Floats]: ...
    @overload
    def logits(self, image: ImageInput) -> Floats: ...
    def logits(self, image: ImageInput | ImageList) -> Any:
        """Return the classes × H × W float32 logits of `image`."""
        return self._map_predictions(image, Prediction.logits)

    @overload
    def confidence(self, image: ImageList) -> list[Floats]: ...
    @overload
    def confidence(self, image: ImageInput) -> Floats: ...
    def confidence(self, image: ImageInput | ImageList) -> Any:
        """Return the H × W softmax probabilities of the classes that are predicted for `image`."""
        return self._map_predictions(image, Prediction.confidence)

    @overload
    def drift(self, image: ImageList) -> list[float]: ...
    @overload
    def drift(self, image: ImageInput) -> float: ...
    def drift(self, image: ImageInput | ImageList) -> Any:
        """Return the out-of-distribution score of `image`, which is about 1 for a training image.

        Raises:
            UserError: The model has no drift statistics for its input resolution.
        """
        statistics = self.get_drift_statistics()
        return self._map_predictions(image, lambda prediction: statistics.compute_score(prediction.embedding))

    @overload
    def estimate_quality(self, image: ImageList) -> list[float]: ...
    @overload
    def estimate_quality(self, image: ImageInput) -> float: ...
    def estimate_quality(self, image: ImageInput | ImageList) -> Any:
        """Return a label-free score from 0 to 100, which is higher where the mask of `image` is likely right.

        It ranks the images of one domain, and is not an estimate of their mIoU.
        """
        return self._map_predictions(image, estimate_quality)

    def scores(self, image: ImageInput) -> Prediction:
        """Return the prediction for one `image`, which gives its mask, logits and confidence."""
        return self.predict_pixels(read_input(image, self.input_format))

    def extract_features(self, image: ImageInput) -> dict[str, Floats]:
        """Return the backbone's float32 C × h × w feature maps of one `image` by name, from shallow to deep.

        Raises:
            UserError: The model is an exported file.
        """
        pixels = read_input(image, self.input_format)
        size = compute_input_size(get_size(pixels), self.select_resize(pixels))
        with translate_memory_errors(_format_memory_hint()):
            return self.backend.compute_features(resize_image(pixels, size))

    def predict_pixels(self, pixels: Pixels) -> Prediction:
        """Return the prediction for the 8-bit array `pixels`, which is already in `input_format`."""
        [(_, prediction)] = self._iter_predictions([pixels], lambda image: image)
        return prediction

    def predict_stream[Item](
        self, items: Iterable[Item], get_image: Callable[[Item], Pixels]
    ) -> Iterator[tuple[Item, Prediction]]:
        """Yield each of `items`, in order, with the prediction for the 8-bit array `get_image(item)`.

        Images of the same size get the same input pixel count. Consecutive ones are batched, if the backend
        supports batching. On a GPU, `items` is read up to two batches ahead, so each needs its own array.
        """
        return (self if self._resize_groups else self.bind_inputs())._iter_predictions(items, get_image)

    def is_tiled(self, image_size: Size) -> bool:
        """Return whether an image of `image_size` is predicted with a sliding window."""
        resize = self._resize_groups.resize_by_size.get(image_size) if self._resize_groups else None
        return self._get_backend(resize or self.resize).is_tiled(image_size)

    def get_drift_statistics(self) -> DriftStatistics:
        """Return `drift_statistics`, or raise a UserError if it is None."""
        if self.drift_statistics is None:
            raise UserError(
                f"{self.path} has no drift statistics at this resolution. Use a run's final model without "
                f"{format_argument('resize')}, or `robustseg report --unlabelled`, which computes them from "
                "its source data."
            )
        return self.drift_statistics

    def _map_predictions(self, images: ImageInput | ImageList, convert: Callable[[Prediction], Any]) -> Any:
        """Return `convert` of the prediction for one image, or its results for a list or a batch."""
        if (batch := split_batch(images)) is None:
            return convert(self.scores(cast(ImageInput, images)))
        # Threads decode and upsample during inference.
        decoded = map_prefetched(partial(read_input, input_format=self.input_format), batch, IO_THREAD_COUNT)
        predictions = (prediction for _, prediction in self._iter_predictions(decoded, lambda image: image))
        results = list(map_prefetched(convert, predictions, IO_THREAD_COUNT))
        return results if isinstance(images, list | tuple) else np.array(results)

    def _iter_predictions[Item](
        self, items: Iterable[Item], get_image: Callable[[Item], Pixels]
    ) -> Iterator[tuple[Item, Prediction]]:
        def get_key(item: Item) -> BatchKey:
            rgb = get_image(item)
            return BatchKey(get_size(rgb), get_size(rgb), self.select_resize(rgb))

        with translate_memory_errors(_format_memory_hint()):
            yield from predict_in_batches(
                items, get_image, get_key, lambda key: self._get_backend(key.resize)
            )

    def _build_blocks(self) -> list[Block]:
        backend = self.backend
        fields = {
            "Path": self.path,
            "Classes": format_truncated_list(self.classes, _MAX_PRINTED_CLASSES),
            **summarize_metadata(self.metadata.model_copy(update={"resize": self.resize})),
            "Runtime": f"{backend.runtime} on {backend.device}, in {backend.precision}",
        }
        return [Table.from_fields("Model", fields)]

    def _get_backend(self, resize: int | None) -> Backend:
        if resize == self.resize:
            return self._default_backend
        return self._wrap_backend(self.options.model_copy(update={"resize": resize}))

    def _wrap_backend(self, options: InferenceOptions) -> Backend:
        backend = self.backend
        for wrapper_class in WRAPPERS:
            backend = wrapper_class(backend, options, self.metadata)
        return backend

    def _get_weights_fingerprint(self) -> str:
        return get_file_fingerprint(self._weights_file) if self._weights_file.is_file() else ""
