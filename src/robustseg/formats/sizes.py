"""Image sizes, and resizing to the model's input pixel count with the aspect ratio preserved."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import cv2
import numpy as np
from pydantic import AfterValidator, BeforeValidator

from robustseg.formats.bands import map_channel_triplets
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.images import Pixels

Size = tuple[int, int]  # Height, width.

MIN_INPUT_PIXELS = 64 * 64


def parse_size(text: str) -> Size | None:
    """Return the height and width in `text` of the form WIDTHxHEIGHT, or None for any other text."""
    match = re.fullmatch(r"(\d+)\s*[x×]\s*(\d+)", text)
    return (int(match[2]), int(match[1])) if match else None


def _parse_pixel_count(value: object) -> object:
    return math.prod(size) if isinstance(value, str) and (size := parse_size(value)) else value


def _validate_pixel_count(pixel_count: int) -> int:
    if not MIN_INPUT_PIXELS <= pixel_count <= MAX_PIXELS:
        raise ValueError(
            f"{pixel_count} is outside {MIN_INPUT_PIXELS:,} to {MAX_PIXELS:,}. The value is the total pixel "
            "count of an image, not one side: write 524288, or 1024x512."
        )
    return pixel_count


PixelCount = Annotated[int, BeforeValidator(_parse_pixel_count), AfterValidator(_validate_pixel_count)]


def compute_input_size(size: Size, pixel_count: int | None) -> Size:
    """Return `size` scaled to about `pixel_count` pixels, or unchanged if `pixel_count` is None."""
    if pixel_count is None:
        return size
    scale = math.sqrt(pixel_count / (size[0] * size[1]))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def limit_size(size: Size, max_pixels: int | None) -> Size:
    """Return `size`, scaled down to about `max_pixels` pixels if it has more."""
    return min(size, compute_input_size(size, max_pixels))


def describe_resize(pixel_count: int | None) -> str:
    """Return the `resize` value `pixel_count` as text for reports."""
    return f"{pixel_count:,} pixels" if pixel_count else "native size"


def format_size_keys(values_by_size: Mapping[Size, int]) -> dict[str, int]:
    """Return `values_by_size` in ascending order of size, keyed by "WIDTHxHEIGHT"."""
    return {f"{width}x{height}": value for (height, width), value in sorted(values_by_size.items())}


def get_size(array: Pixels) -> Size:
    """Return the height and width of the image or mask `array`."""
    return array.shape[0], array.shape[1]


def resize_image(rgb: Pixels, size: Size) -> Pixels:
    """Return `rgb` at `size`, downscaled by area averaging or upscaled by bicubic interpolation."""
    if size == get_size(rgb):
        return rgb
    interpolation = cv2.INTER_AREA if size[0] < rgb.shape[0] else cv2.INTER_CUBIC
    return map_channel_triplets(partial(cv2.resize, dsize=size[::-1], interpolation=interpolation), rgb)


def resize_mask(mask: Pixels, size: Size) -> Pixels:
    """Return `mask` at `size`, by nearest-neighbour interpolation."""
    if size == get_size(mask):
        return mask
    return np.asarray(cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
