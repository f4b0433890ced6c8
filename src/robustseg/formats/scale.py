"""The stored statistics from which a model tells a scene in other pixels from a crop or a mosaic.

A window is a square of an image. Its extent is the part of a scene that it shows: 0 for a third of a training
image's shorter side, and 1 for all of that side, on a logarithmic scale. A linear regression on the window's
embedding estimates the extent. `training.scale_statistics` fits it, and `inference.resize_selection` uses it.
"""

import math
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from robustseg.formats.images import Pixels
from robustseg.formats.sizes import get_size, resize_image

MAX_SIDE_RATIO = 3  # Between the windows of extent 1 and 0.
MAX_SAMPLE_SIDE = 84  # Six patches of DINOv2.

_MIN_WINDOW_STD = 1.5  # In 8-bit levels. A more uniform window looks the same at any scale.


class ScaleStatistics(BaseModel, frozen=True, allow_inf_nan=False):
    """The native sizes of the training images, and the regression from an embedding to a window's extent."""

    min_pixel_count: PositiveInt
    median_pixel_count: PositiveInt
    max_pixel_count: PositiveInt
    window_side: PositiveFloat  # Of a window of extent 0, in pixels of a median training image.
    sample_side: Annotated[int, Field(ge=1, le=MAX_SAMPLE_SIDE)]  # The side to which a window is resized.
    weights: list[float] = []  # One for each channel. Empty if the embedding does not predict the extent.
    bias: float = 0
    has_fixed_pitch: bool = (
        False  # The images were geospatial, so an image of any size has their pixel pitch.
    )


def compute_extent(side_ratio: float) -> float:
    """Return the extent of a window that is `side_ratio` times as wide as one of extent 0, from 0 to 1."""
    return min(max(math.log(side_ratio, MAX_SIDE_RATIO), 0), 1)


def crop_window(rgb: Pixels, side: float, sample_side: int, rng: np.random.Generator) -> Pixels:
    """Return a square of `rgb` with `side`, at a position drawn from `rng`, resized to `sample_side`."""
    size = get_size(rgb)
    side = max(1, min(round(side), *size))
    top, left = (rng.integers(length - side + 1) for length in size)
    return resize_image(np.ascontiguousarray(rgb[top : top + side, left : left + side]), (sample_side,) * 2)


def has_texture(window: Pixels) -> bool:
    """Return whether `window` varies enough to show its scale."""
    return bool(window.std((0, 1)).max() >= _MIN_WINDOW_STD)
