"""COCO JSON: the schema, and conversion between segmentations and masks."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle
from pydantic import BaseModel, BeforeValidator, NonNegativeInt, PositiveInt

from robustseg.formats.images import Pixels
from robustseg.formats.json_files import parse_json, read_json
from robustseg.formats.sizes import Size
from robustseg.formats.validation import validate_content

Shape = tuple[int, Any]  # A class index and a COCO `segmentation`: polygons, or a run-length encoding (RLE).

_BBOX_TOLERANCE = 2  # In pixels.
_MAX_COORDINATE_FACTOR = 10  # Relative to the longer image side.

# With NumPy 2, the compiled code of pycocotools emits this warning for every mask.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, "pycocotools")

# Exporters write null, 0, -1 or "" for an unknown size.
_Dimension = Annotated[
    PositiveInt | None, BeforeValidator(lambda size: None if size in (0, -1, "") else size)
]


class CocoImage(BaseModel):
    """An element of `images`."""

    id: int | str
    file_name: str
    height: _Dimension = None
    width: _Dimension = None


class CocoCategory(BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """An element of `categories`."""

    id: NonNegativeInt
    name: str
    supercategory: Any = None


class CocoObject(BaseModel):
    """An element of `annotations`."""

    image_id: int | str
    category_id: int
    segmentation: Any = None
    bbox: Any = None

    def has_inconsistent_bbox(self) -> bool:
        """Return whether `segmentation` has two points that are not opposite corners of `bbox`.

        Some converters write a circle as its centre and a point on it, or a box as x, y, width, height.
        """
        # The pattern avoids a NumPy conversion for the common case of one long polygon.
        match self.segmentation:
            case [[_, _] | [_, _, _, _]] | [[_, _], [_, _]] | [_, _, _, _] if self.bbox:
                with suppress(ValueError, TypeError):  # `rasterize_shapes` reports a malformed shape.
                    corners = np.asarray(self.segmentation, float).reshape(2, 2)
                    box = [*corners.min(0), *np.ptp(corners, axis=0)]
                    return not np.allclose(box, self.bbox, atol=_BBOX_TOLERANCE)
        return False


class CocoFile(BaseModel):
    """The keys of a COCO file that semantic segmentation uses."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoObject]


def read_coco(path: Path) -> CocoFile:
    """Return the validated content of the file at `path`."""
    return validate_content(CocoFile, read_json(path), path)


def parse_coco(data: bytes, path: Path) -> CocoFile:
    """Return the validated content of `data`. Errors name `path`."""
    return validate_content(CocoFile, parse_json(data, path), path)


def rasterize_shapes(shapes: Sequence[Shape], size: Size, fill_value: int) -> Pixels:
    """Return a mask of `size` with the class index of each of `shapes`, and `fill_value` elsewhere.

    Where shapes overlap, the smaller one is on top. A malformed shape raises ValueError, TypeError,
    LookupError or OverflowError.
    """
    mask = np.full(size, fill_value, np.uint8, order="F")  # pycocotools is column-major.
    regions = [(class_index, _convert_to_rle(segmentation, size)) for class_index, segmentation in shapes]
    # Exports often contain a few zero-area polygons. If all shapes are empty, the coordinates are wrong.
    has_polygons = any(not isinstance(segmentation, dict) for _, segmentation in shapes)
    if has_polygons and not any(rle.area(region) for _, region in regions):
        raise ValueError("no shape covers a pixel; coordinates must be in pixels, and within the image")
    for class_index, region in sorted(regions, key=lambda item: -int(rle.area(item[1]))):
        np.copyto(mask, class_index, where=rle.decode(region).view(bool))
    return np.ascontiguousarray(mask)


def rasterize_polygon(coordinates: list[float], size: Size) -> NDArray[np.bool_]:
    """Return the pixels of an image of `size` whose centres are inside the polygon `coordinates`."""
    pixels: NDArray[np.uint8] = rle.decode(rle.frPyObjects([coordinates], *size)[0])
    return pixels.view(bool)


def encode_regions(mask: Pixels, class_indices: Sequence[int]) -> list[dict[str, Any]]:
    """Return the geometry keys of a COCO annotation for each of `class_indices` in `mask`."""
    column_major_mask = np.asfortranarray(mask)
    regions: list[Any] = [rle.encode((column_major_mask == index).view(np.uint8)) for index in class_indices]
    return [
        {
            "segmentation": {"size": region["size"], "counts": region["counts"].decode()},
            "area": int(rle.area(region)),
            "bbox": rle.toBbox(region).tolist(),
            "iscrowd": 1,  # COCO uses 1 for RLE, and 0 for polygons.
        }
        for region in regions
    ]


def _convert_to_rle(segmentation: Any, size: Size) -> Any:
    """Return `segmentation` as a compressed RLE of `size`, after validating it."""
    height, width = size
    if not segmentation:
        raise ValueError("it is a box or a point, with no `segmentation`")
    if not isinstance(segmentation, dict):
        polygons = _parse_polygons(segmentation, _MAX_COORDINATE_FACTOR * max(size))
        return rle.merge(rle.frPyObjects(polygons, height, width))
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"its RLE has the size {segmentation['size']}, and the image {list(size)}")
    counts = segmentation["counts"]
    run_lengths = _decompress_rle(counts) if isinstance(counts, str) else np.asarray(counts, np.int64)
    # pycocotools would leave the pixels after the last run uninitialised.
    if run_lengths.min() < 0 or run_lengths.sum() != height * width:
        raise ValueError("its RLE does not cover the image")
    return segmentation if isinstance(counts, str) else rle.frPyObjects(segmentation, height, width)


def _parse_polygons(segmentation: Any, max_coordinate: int) -> list[list[float]]:
    """Return flat x, y lists. `segmentation` is a polygon or a list of them, flat or as [x, y] pairs."""
    polygons = [np.asarray(item, float).ravel() for item in segmentation]
    if all(len(polygon) <= 2 for polygon in polygons):
        polygons = [np.concatenate(polygons)]
    # pycocotools allocates memory in proportion to a polygon's perimeter.
    if not all(len(polygon) % 2 == 0 and (np.abs(polygon) <= max_coordinate).all() for polygon in polygons):
        raise ValueError("its polygon is not a list of x, y pairs near the image")
    if max(map(len, polygons)) < 4:
        raise ValueError(f"its `segmentation`, {segmentation}, has fewer than 2 points")
    return [
        polygon.tolist() if len(polygon) >= 6 else _expand_to_rectangle(polygon)
        for polygon in polygons
        if len(polygon)
    ]


def _expand_to_rectangle(coordinates: NDArray[np.float64]) -> list[float]:
    """Return the bounding rectangle of 1 or 2 points, at least 1 pixel wide and high."""
    points = coordinates.reshape(-1, 2)
    left, top = points.min(0).tolist()
    right, bottom = np.maximum(points.max(0), points.min(0) + 1).tolist()
    return [left, top, right, top, right, bottom, left, bottom]


def _decompress_rle(counts: str) -> NDArray[np.int64]:
    """Return the run lengths in `counts`.

    Each is a signed variable-length integer with 5 bits per character; bit 5 marks a continuation. From the
    fourth on, run i is stored as its difference from run i − 2.
    """
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - ord("0")
    end_indices = np.flatnonzero(codes & 32 == 0)
    code_counts = np.diff(end_indices, prepend=-1)
    start_indices = end_indices - code_counts + 1
    shifts = 5 * (np.arange(len(codes)) - start_indices.repeat(code_counts))
    run_lengths: NDArray[np.int64] = np.add.reduceat((codes & 31) << shifts, start_indices)
    run_lengths -= (codes[end_indices] & 16) << (shifts[end_indices] + 1)
    run_lengths[1::2], run_lengths[2::2] = run_lengths[1::2].cumsum(), run_lengths[2::2].cumsum()
    return run_lengths
