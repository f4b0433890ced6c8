"""What is kept of each candidate frame after its forward pass."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

import cv2

from robustseg.data.duplicates import compute_perceptual_hash
from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.inference.model import Model
from robustseg.inference.postprocess import Prediction
from robustseg.inference.quality import estimate_quality
from robustseg.selection.frames import FramePool, PoolFrame
from robustseg.system.console import track_progress

_MAX_BLANK_RANGE = 12  # The 8-bit intensity range of a frame without content, as from a covered lens.
_OVERLAY_FRACTION = 1 / 6  # Of an image side: the margin in which a camera draws a timestamp bar or a logo.


class FrameFeatures(NamedTuple):
    """The inputs of `select_informative` for one frame."""

    embedding: Floats
    quality: float
    perceptual_hash: int
    is_blank: bool

    @classmethod
    def from_prediction(cls, pixels: Pixels, prediction: Prediction) -> Self:
        """Return the features of the frame `pixels`, for which a model computed `prediction`."""
        rgb = get_rgb_channels(pixels)
        return cls(
            prediction.embedding, estimate_quality(prediction), compute_perceptual_hash(rgb), _is_blank(rgb)
        )


def iter_features(
    model: Model, pool: FramePool, positions: Sequence[int], description: str
) -> Iterator[tuple[PoolFrame, FrameFeatures]]:
    """Yield each readable frame at `positions` in `pool`, with its features under `model`.

    `description` labels the progress bar.
    """
    predictions = model.predict_stream(pool.iter_frames(positions), attrgetter("pixels"))
    for frame, prediction in track_progress(predictions, description, len(positions)):
        yield frame, FrameFeatures.from_prediction(frame.pixels, prediction)


def _is_blank(rgb: Pixels) -> bool:
    """Return whether `rgb` is uniform apart from horizontal, or vertical, overlays at its edges."""
    denoised = cv2.blur(rgb[::2, ::2], (5, 5))
    height, width = denoised.shape[:2]
    top, left = int(_OVERLAY_FRACTION * height), int(_OVERLAY_FRACTION * width)
    regions = denoised[top : height - top], denoised[:, left : width - left]
    # Reducing over the rows first keeps NumPy's inner loop contiguous.
    return any((region.max(0).max(0) - region.min(0).min(0)).max() <= _MAX_BLANK_RANGE for region in regions)
