"""Class colours in `#rrggbb` notation, and the rendering of masks with them."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Annotated

import cv2
import numpy as np
from PIL import Image
from pydantic import StringConstraints

from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.class_names import find_background_index
from robustseg.formats.images import Pixels

HexColor = Annotated[str, StringConstraints(pattern=r"^#[0-9a-fA-F]{6}$", to_lower=True)]

_PALETTE_SIZE = 256
_FIRST_DEFAULT_RGB = [62, 126, 222]


def get_default_color(index: int) -> str:
    """Return the `#rrggbb` colour of the class `index`, for a class that has no configured colour."""
    return _generate_default_colors()[index]


@cache
def _generate_default_colors() -> list[str]:
    """Return distinguishable colours, by farthest-point sampling of an RGB grid in CIELAB space."""
    rgb = np.array(list(product(range(30, 256, 32), repeat=3)), np.uint8)
    lab = cv2.cvtColor(rgb[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    selected_indices, min_distances = [rgb.tolist().index(_FIRST_DEFAULT_RGB)], np.full(len(rgb), np.inf)
    while len(selected_indices) < _PALETTE_SIZE:
        min_distances = np.minimum(min_distances, np.linalg.norm(lab - lab[selected_indices[-1]], axis=1))
        selected_indices.append(int(min_distances.argmax()))
    return [f"#{rgb[index].tobytes().hex()}" for index in selected_indices]


def build_palette(colors: Sequence[str]) -> Pixels:
    """Return `colors` as a 256 × 3 RGB table, padded with black."""
    return pad_palette(b"".join(bytes.fromhex(color[1:]) for color in colors))


def pad_palette(rgb_bytes: bytes) -> Pixels:
    """Return the RGB triples in `rgb_bytes` as a 256 × 3 table, padded with black."""
    return np.frombuffer(rgb_bytes.ljust(_PALETTE_SIZE * 3, b"\0"), np.uint8).reshape(_PALETTE_SIZE, 3)


def colorize_mask(mask: Pixels, colors: Sequence[str]) -> Pixels:
    """Return an RGB image in which each class index of `mask` has its entry of `colors`."""
    return np.asarray(cv2.LUT(cv2.cvtColor(mask, cv2.COLOR_GRAY2RGB), build_palette(colors)[None]), np.uint8)


def overlay_mask(
    rgb: Pixels, mask: Pixels, colors: Sequence[str], classes: Sequence[str] = (), opacity: float = 0.5
) -> Pixels:
    """Return `rgb` with `mask` blended in `colors` at `opacity`, except for the background of `classes`."""
    rgb = get_rgb_channels(rgb)
    overlay = np.asarray(cv2.addWeighted(rgb, 1 - opacity, colorize_mask(mask, colors), opacity, 0), np.uint8)
    if (background_index := find_background_index(classes)) is not None:
        cv2.copyTo(rgb, (mask == background_index).view(np.uint8), overlay)
    return overlay


def create_palette_image(mask: Pixels, colors: Sequence[str]) -> Image.Image:
    """Return an image whose pixel values are the class indices of `mask` and whose palette is `colors`."""
    image = Image.fromarray(mask)
    image.putpalette(build_palette(colors).tobytes())
    return image
