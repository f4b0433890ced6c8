"""The geometry of one labelled shape, and its rasterisation within its bounding box.

Coordinates are x, y pairs. The pixel in column x and row y is the square from (x, y) to (x + 1, y + 1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from robustseg.formats.coco import rasterize_polygon
from robustseg.formats.sizes import Size

Points = NDArray[np.float64]  # N × 2.
Bitmap = NDArray[np.bool_]

_ELLIPSE_VERTEX_COUNT = 128
_SERIALIZED_DECIMALS = 6


class Window(NamedTuple):
    """A rectangle of pixels within an image."""

    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index of the rectangle in an H × W array."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Patch(NamedTuple):
    """The `pixels` of `window` that a shape covers."""

    window: Window
    pixels: Bitmap


class Geometry(ABC):
    """The region of one shape."""

    @property
    def path(self) -> Path | None:
        """The file that stores only this region, if there is one."""
        return None

    @abstractmethod
    def rasterize(self, size: Size) -> Patch:
        """Return the covered pixels of an image of `size`. Raises ValueError with the cause and the fix."""

    @abstractmethod
    def serialize(self) -> bytes:
        """Return bytes that change whenever the region does."""


@dataclass(frozen=True)
class InvalidGeometry(Geometry):
    """A shape that cannot be rasterised. `reason` is reported if its image is read and its label is used."""

    reason: str

    def rasterize(self, size: Size) -> Patch:
        raise ValueError(self.reason)

    def serialize(self) -> bytes:
        return ascii(self.reason).encode()


@dataclass(frozen=True, eq=False)
class Polygon(Geometry):
    """Covers the pixels whose centres are inside `points`, by the even-odd rule."""

    points: Points
    is_relative: bool = False  # Whether `points` are fractions of the image's width and height.

    def rasterize(self, size: Size) -> Patch:
        points = self.points * size[::-1] if self.is_relative else self.points
        window = compute_window(points, size)
        coordinates = (points - (window.left, window.top)).ravel().tolist()
        return Patch(window, rasterize_polygon(coordinates, (window.height, window.width)))

    def serialize(self) -> bytes:
        return serialize_points(self.points)


def parse_points(value: Any, min_count: int) -> Points:
    """Return `value` as an array. Raises ValueError unless it has at least `min_count` finite x, y pairs."""
    message = f"the shape requires at least {min_count} points, each a pair of finite numbers. Correct it."
    try:
        points = np.asarray(value, np.float64)
    except ValueError, TypeError, OverflowError:
        raise ValueError(message) from None
    if points.shape[1:] != (2,) or len(points) < min_count or not np.isfinite(points).all():
        raise ValueError(message)
    return points


def serialize_points(points: Points) -> bytes:
    """Return the bytes of `points`, without the rounding errors that saving a file again may add."""
    return points.round(_SERIALIZED_DECIMALS).tobytes()


def compute_window(points: Points, size: Size, margin: float = 0) -> Window:
    """Return the bounding box of `points`, extended by `margin` and clipped to an image of `size`.

    Raises ValueError if the box misses the image, or crosses a border by more than the longer image side.
    """
    low, high, extent = points.min(0) - margin, points.max(0) + margin, np.array(size[::-1])
    is_disjoint = (low > extent).any() or (high < 0).any()
    if is_disjoint or max(-low.min(), (high - extent).max()) > max(*size, margin):
        raise ValueError("the shape is outside its image. Move or delete it.")
    left, top = np.clip(low, 0, extent - 1).astype(int).tolist()
    right, bottom = np.clip(high + 1, 1, extent).astype(int).tolist()
    return Window(left, top, right - left, bottom - top)


def clip_bitmap(pixels: Bitmap, left: int, top: int, size: Size) -> Patch:
    """Return the part of `pixels`, whose origin is at `left` and `top`, within an image of `size`."""
    height, width = pixels.shape
    corners = np.array([[left, top], [left + width, top + height]], np.float64)
    window = compute_window(corners + [[0.5], [-0.5]], size)  # noqa: RUF005 - This is array addition.
    return Patch(window, pixels[window._replace(left=window.left - left, top=window.top - top).slices])


def threshold_opacity(opacity: NDArray[Any], size: Size) -> Patch:
    """Return the pixels where `opacity`, an anti-aliased layer of `size`, exceeds half of its maximum."""
    if opacity.shape != size:
        raise ValueError("the brush mask has another size than its image. Export both at the same size.")
    pixels = opacity > opacity.max() / 2
    window = Window(*cv2.boundingRect(pixels.view(np.uint8)))
    return Patch(window, pixels[window.slices].copy())


def build_rectangle(corner: Points, opposite_corner: Points) -> Points:
    """Return the vertices of the axis-aligned rectangle from `corner` to `opposite_corner`."""
    (left, top), (right, bottom) = corner, opposite_corner
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def build_ellipse(center: Points, radii: Points) -> Points:
    """Return the vertices of a polygon that approximates the axis-aligned ellipse of `center` and `radii`."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.asarray(center + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1))


def rotate_points(points: Points, pivot: Points, degrees: float) -> Points:
    """Return `points` rotated around `pivot` by `degrees`, clockwise on the screen."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return parse_points(pivot + (points - pivot) @ np.array([[cosine, sine], [-sine, cosine]]), 1)
