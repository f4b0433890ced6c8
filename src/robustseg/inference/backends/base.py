"""The interface of an inference backend, and the base class of the wrappers around one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import Size, get_size, resize_image
from robustseg.inference.arrays import Array
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction

if TYPE_CHECKING:
    from torch import nn


class Backend(ABC):
    """Runs a network. A subclass sets `runtime`, `device` and `precision`, and defines `predict_batch`."""

    runtime: str
    device: str
    precision: str
    max_batch_pixels: int = 0  # The pixel count of the largest batch. 0 disables batching.
    device_memory: int = 0  # The bytes of a GPU's own memory, or 0 if the network runs in host memory.
    is_asynchronous: bool = False  # Whether `predict_batch` returns before the device has finished.
    static_size: Size | None = None  # The size to which it resizes every image, if its graph has one.

    @abstractmethod
    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        """Return a prediction of `output_size` for each of the H × W × 3 `images`, which have one size."""

    def resize_image(self, rgb: Pixels, size: Size) -> Array:
        """Return `rgb` at `size`, as an array or a tensor that `predict_batch` accepts."""
        return resize_image(rgb, size)

    def compute_embeddings(self, images: Sequence[Pixels]) -> Floats:
        """Return the N × C embeddings of the small `images`, which have one size."""
        size = get_size(images[0])
        batches = batched(images, self.get_batch_size(size), strict=False)
        return np.stack([result.embedding for batch in batches for result in self.predict_batch(batch, size)])

    def compute_features(self, rgb: Pixels) -> dict[str, Floats]:
        """Return the backbone's C × h × w feature maps of `rgb` by name."""
        raise UserError("An exported file has no feature maps. Load the model directory instead.")

    def create_module(self, resize: int | None) -> nn.Module:
        """Return a copy of the network as a module that resizes its input to `resize` pixels."""
        raise UserError("An exported file has no torch module. Load the model directory instead.")

    def freeze_statistics(self, rgb: Pixels) -> Backend:
        """Return a backend, for one image per call, that uses the spatial statistics of `rgb`.

        These are the means and variances of instance norm and global pooling. `Prediction.embedding` is still
        pooled from each image. The default suits a network that has no such statistics.
        """
        return self

    def get_batch_size(self, image_size: Size) -> int:
        """Return the maximum number of images of `image_size` to pass to `predict_batch` at once."""
        return max(1, self.max_batch_pixels // math.prod(image_size))

    def is_tiled(self, image_size: Size) -> bool:
        """Return whether `predict_batch` splits an image of `image_size` into tiles."""
        return False


class BackendWrapper(Backend):
    """A wrapper around `backend`, configured by `options` and `metadata`. Its other methods delegate.

    To add one, subclass this and list the subclass in `robustseg.inference.model.WRAPPERS`. Handle resized
    images and logits with `robustseg.inference.arrays`, so that they stay on the backend's device.
    """

    def __init__(self, backend: Backend, options: InferenceOptions, metadata: ModelMetadata) -> None:
        self.backend = backend
        self.runtime, self.device, self.precision = backend.runtime, backend.device, backend.precision
        self.device_memory, self.is_asynchronous = backend.device_memory, backend.is_asynchronous

    def resize_image(self, rgb: Pixels, size: Size) -> Array:
        return self.backend.resize_image(rgb, size)

    def freeze_statistics(self, rgb: Pixels) -> Backend:
        frozen = copy.copy(self)
        frozen.backend = self.backend.freeze_statistics(rgb)
        return frozen

    def get_batch_size(self, image_size: Size) -> int:
        return self.backend.get_batch_size(image_size)

    def is_tiled(self, image_size: Size) -> bool:
        return self.backend.is_tiled(image_size)
