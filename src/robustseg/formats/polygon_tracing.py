"""Converting a mask to simplified polygons that keep their holes."""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from robustseg.formats.coco import rasterize_polygon
from robustseg.formats.geometry import Bitmap, Points, Window
from robustseg.formats.images import Pixels

_TOLERANCES = (1.5, 1.0, 0.85, 0.75, 0.65, 0.55, 0.4)  # Of the Douglas–Peucker algorithm, in pixels.
_MAX_TOLERANCE_PER_PERIMETER = 0.04  # It prevents a small hole in a large region from collapsing.
_MIN_IOU = 0.98


def trace_polygons(mask: Pixels, class_indices: Iterable[int]) -> list[tuple[int, Points]]:
    """Return the class index and the polygon of each connected region of `class_indices` in `mask`.

    Larger regions are first. No labelling tool has polygons with holes, so each hole is joined to the outline
    by a cut of zero width. Coordinates are multiples of 0.25.
    """
    pixel_counts = np.bincount(mask.ravel(), minlength=256)
    regions = [
        (int(pixels.sum()), class_index, _trace_region(pixels) + np.array([window.left, window.top]))
        for class_index in class_indices
        if pixel_counts[class_index]
        for window, pixels in _iterate_regions(mask == class_index)
    ]
    return [(class_index, points) for _, class_index, points in sorted(regions, key=lambda item: -item[0])]


def _iterate_regions(pixels: Bitmap) -> Iterator[tuple[Window, Bitmap]]:
    count, labels, stats, _ = cv2.connectedComponentsWithStats(pixels.view(np.uint8), connectivity=8)
    for label in range(1, count):
        window = Window(*stats[label, :4].tolist())
        yield window, labels[window.slices] == label


def _trace_region(pixels: Bitmap) -> Points:
    """Return the polygon of the largest tolerance that reproduces the connected region `pixels`."""
    # At twice the resolution, vertices are a quarter of a pixel inside the region. They give the same mask in
    # tools that test pixel centres, and in tools that truncate coordinates and also draw the outline.
    upsampled = pixels.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(upsampled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour.reshape(-1, 2).astype(np.float64) + 0.5) / 2 for contour in contours]
    outline, *holes = sorted(rings, key=lambda ring: -cv2.contourArea(ring.astype(np.float32)))
    for tolerance in _TOLERANCES:
        polygon = _join_holes(
            _simplify_ring(outline, tolerance), [_simplify_ring(hole, tolerance) for hole in holes]
        )
        if polygon is not None and _compute_min_iou(polygon, pixels) >= _MIN_IOU:
            return polygon
    polygon = _join_holes(outline, holes)
    assert polygon is not None
    return polygon


def _simplify_ring(ring: Points, tolerance: float) -> Points:
    curve = ring.astype(np.float32)
    tolerance = min(tolerance, _MAX_TOLERANCE_PER_PERIMETER * cv2.arcLength(curve, closed=True))
    simplified = cv2.approxPolyDP(curve, tolerance, closed=True).reshape(-1, 2)
    return simplified.astype(np.float64) if len(simplified) >= 3 else ring


def _join_holes(outline: Points, holes: Sequence[Points]) -> Points | None:
    """Return `outline` with a vertical cut to the top of each of `holes`, or None if one is outside it.

    Holes are joined from top to bottom, so a cut crosses no other hole.
    """
    polygon = outline
    for hole in sorted(holes, key=lambda hole: hole[:, 1].min()):
        ring = np.roll(hole, -hole[:, 1].argmin(), axis=0)
        x, y = ring[0]
        ends = np.roll(polygon, -1, axis=0)
        edge_indices = np.flatnonzero((polygon[:, 0] <= x) != (ends[:, 0] <= x))
        (start_x, start_y), (end_x, end_y) = polygon[edge_indices].T, ends[edge_indices].T
        crossing_y = start_y + (x - start_x) * (end_y - start_y) / (end_x - start_x)
        if not (is_above := crossing_y <= y).any():
            return None
        nearest = np.where(is_above, crossing_y, -np.inf).argmax()
        junction = [[x, round(4 * crossing_y[nearest]) / 4]]
        index = edge_indices[nearest] + 1
        polygon = np.concatenate([polygon[:index], junction, ring, ring[:1], junction, polygon[index:]])
    return polygon


def _compute_min_iou(polygon: Points, pixels: Bitmap) -> float:
    """Return the IoU of `polygon` and `pixels`, by the less favourable of the two rasterisation rules."""
    coordinates, (height, width) = polygon.ravel().tolist(), pixels.shape
    with_outline = Image.new("1", (width, height))
    ImageDraw.Draw(with_outline).polygon(coordinates, fill=1, outline=1)
    return min(
        float(np.count_nonzero(filled & pixels) / np.count_nonzero(filled | pixels))
        for filled in (rasterize_polygon(coordinates, (height, width)), np.asarray(with_outline))
    )
