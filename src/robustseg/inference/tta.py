"""Resizing to the input size, and test-time augmentation (TTA) over scales and horizontal flips."""

import math
from collections.abc import Sequence

from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import Size, compute_input_size, get_size, limit_size
from robustseg.inference.arrays import Array, create_zeros, get_namespace, offload_if_large, to_device_of
from robustseg.inference.backends.base import Backend, BackendWrapper
from robustseg.inference.interpolation import resize_bilinear
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction, get_device_embedding

_MAX_AVERAGED_PIXELS = (
    4_000_000  # The maximum resolution of the averaged logits, unless the network's is higher.
)


class TtaWrapper(BackendWrapper):
    """Averages the logits over `options.scales` of the input size and, with `options.flip`, flipped views.

    Each view is resampled once, from the original image, so this wrapper also applies `options.resize`.
    """

    def __init__(self, backend: Backend, options: InferenceOptions, metadata: ModelMetadata) -> None:
        super().__init__(backend, options, metadata)
        self._input_pixel_count = options.resolve_resize(metadata)
        self._scales, self._flip, self._view_count = options.scales, options.flip, options.tta_view_count

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        if self._view_count == 1:
            return self.backend.predict_batch(
                [self._resize_image(rgb, self._scales[0]) for rgb in images], output_size
            )
        return [self._average_views(rgb, output_size) for rgb in images]

    def get_batch_size(self, image_size: Size) -> int:
        if self._view_count > 1:
            return 1
        # A batch holds the original images too, so the larger of the two sizes sets the limit.
        input_size = self._compute_input_size(image_size, self._scales[0])
        return self.backend.get_batch_size(max(input_size, image_size, key=math.prod))

    def is_tiled(self, image_size: Size) -> bool:
        return self.backend.is_tiled(self._compute_input_size(image_size, max(self._scales)))

    def _compute_input_size(self, image_size: Size, scale: float) -> Size:
        pixel_count = self._input_pixel_count
        if scale != 1:
            pixel_count = round(scale**2 * (pixel_count or math.prod(image_size)))
        return compute_input_size(image_size, pixel_count)

    def _resize_image(self, rgb: Pixels, scale: float) -> Array:
        return self.backend.resize_image(rgb, self._compute_input_size(get_size(rgb), scale))

    def _average_views(self, rgb: Pixels, output_size: Size) -> Prediction:
        """Return the mean logits of all views, with the embedding of the unflipped view nearest scale 1."""
        max_size = limit_size(get_size(rgb), self._input_pixel_count)
        logits_sum, embeddings_by_scale = None, {}
        for scale in self._scales:
            view = self._resize_image(rgb, scale)
            for is_flipped in (True, False) if self._flip else (False,):
                [prediction] = self.backend.predict_batch(
                    [get_namespace(view).flip(view, (1,)) if is_flipped else view], output_size
                )
                if logits_sum is None:
                    network_pixel_count = round(math.prod(prediction.coarse_logits_hwc.shape[:2]) / scale**2)
                    logits_size = limit_size(max_size, max(_MAX_AVERAGED_PIXELS, network_pixel_count))
                logits = resize_bilinear(
                    offload_if_large(prediction.coarse_logits_hwc, logits_size), logits_size
                )
                if logits_sum is None:
                    logits_sum = create_zeros(logits.shape, logits)
                logits = to_device_of(logits, logits_sum)  # The sliding window may have offloaded one view.
                logits_sum += get_namespace(logits).flip(logits, (1,)) if is_flipped else logits
                del logits  # Free it before the next forward pass.
            embeddings_by_scale[scale] = get_device_embedding(prediction)
        assert logits_sum is not None
        logits_sum /= self._view_count
        nearest_scale = min(self._scales, key=lambda scale: abs(scale - 1))
        return Prediction(logits_sum, embeddings_by_scale[nearest_scale], output_size)
