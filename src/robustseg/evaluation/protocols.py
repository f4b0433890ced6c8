"""Evaluation protocols: the transform applied to each image and its mask before evaluation."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.images import Pixels

if TYPE_CHECKING:
    from robustseg.data.dataset import Dataset

WHOLE_IMAGE = "whole"
MAPILLARY_CROP = "mapillary-crop"
PAPER_PROTOCOL = "paper"  # Selects one of the transforms above for each data set.

_MAPILLARY_CROP_SIDE = 1536


def _apply_mapillary_crop(rgb: Pixels, mask: Pixels) -> tuple[Pixels, Pixels]:
    """Resize `rgb` and `mask` to a height of 1536, and crop the central square.

    A portrait image stays narrower than the square, so that no padding is evaluated.
    """
    side = _MAPILLARY_CROP_SIDE
    width = max(1, rgb.shape[1] * side // rgb.shape[0])
    left = max(0, round((width - side) / 2))

    def resize_and_crop(pixels: Pixels, resampling: Image.Resampling) -> Pixels:
        resized = Image.fromarray(pixels).resize((width, side), resampling)
        return np.asarray(resized.crop((left, 0, min(width, left + side), side)))

    return resize_and_crop(rgb, Image.Resampling.BICUBIC), resize_and_crop(mask, Image.Resampling.NEAREST)


TRANSFORMS: dict[str, Callable[[Pixels, Pixels], tuple[Pixels, Pixels]]] = {
    WHOLE_IMAGE: lambda rgb, mask: (rgb, mask),
    MAPILLARY_CROP: _apply_mapillary_crop,
}
PROTOCOL_NAMES = (*TRANSFORMS, PAPER_PROTOCOL)


def transform_mask(transform_name: str, mask: Pixels) -> Pixels:
    """Return the result of `TRANSFORMS[transform_name]` for a `mask` that has no image."""
    return TRANSFORMS[transform_name](mask, mask)[1]


def validate_protocol(protocol: str) -> None:
    """Raise `UserError` unless `protocol` is one of `PROTOCOL_NAMES`."""
    if protocol not in PROTOCOL_NAMES:
        raise UserError(f"Unknown protocol '{protocol}'. {suggest_choice(protocol, PROTOCOL_NAMES)}")


def get_transform_name(protocol: str, dataset: Dataset) -> str:
    """Return the key in `TRANSFORMS` that `protocol` selects for `dataset`."""
    validate_protocol(protocol)
    if protocol == PAPER_PROTOCOL:
        return MAPILLARY_CROP if (dataset.config.benchmark or "").startswith("mapillary") else WHOLE_IMAGE
    return protocol
