"""LabelMe JSON: one file of shapes for each image. Shapes cover the same pixels as in LabelMe's export."""

import base64
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.geometry import (
    Geometry,
    Patch,
    Points,
    clip_bitmap,
    compute_window,
    parse_points,
    serialize_points,
)
from robustseg.formats.images import Pixels
from robustseg.formats.json_files import read_json
from robustseg.formats.provenance import DIGEST_KEY, MODEL_LABELLED_TAG
from robustseg.formats.shape_records import (
    ImageRecord,
    LabelledShape,
    hash_shapes,
    parse_image_size,
    parse_shape,
)
from robustseg.formats.sizes import Size

MAX_BYTES = 100_000_000  # A file may embed its image.

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # In pixels.
_MIN_POINT_COUNTS = {
    "polygon": 3,
    "rectangle": 2,
    "oriented_rectangle": 4,
    "circle": 2,
    "line": 2,
    "linestrip": 2,
    "point": 1,
    "points": 1,
    "mask": 2,
}


@dataclass(frozen=True, eq=False)
class _VectorShape(Geometry):
    """Any shape but a mask. It includes the pixels that its outline touches."""

    shape_type: str
    points: Points

    def rasterize(self, size: Size) -> Patch:
        points, radius = self.points, float(_POINT_RADIUS)
        if self.shape_type == "circle":
            points, radius = points[:1], math.dist(points[0], points[1])
        has_margin = self.shape_type in ("circle", "point", "points", "line", "linestrip")
        window = compute_window(points, size, radius + 1 if has_margin else 0)
        points = points - (window.left, window.top)
        canvas = Image.new("1", (window.width, window.height))
        draw = ImageDraw.Draw(canvas)
        match self.shape_type:
            case "circle" | "point" | "points":
                for center in points.tolist():
                    draw.circle(center, radius, fill=1, outline=1)
            case "line" | "linestrip":
                draw.line([*map(tuple, points.tolist())], fill=1, width=_LINE_WIDTH, joint="curve")
            case "rectangle":
                draw.rectangle([*points.min(0), *points.max(0)], fill=1, outline=1)
            case _:
                draw.polygon(points.ravel().tolist(), fill=1, outline=1)
        return Patch(window, np.asarray(canvas))

    def serialize(self) -> bytes:
        return self.shape_type.encode() + serialize_points(self.points)


@dataclass(frozen=True)
class _MaskShape(Geometry):
    """A PNG file in base64, whose origin is at `left` and `top`."""

    left: int
    top: int
    png_base64: str

    def rasterize(self, size: Size) -> Patch:
        try:
            with Image.open(io.BytesIO(base64.b64decode(self.png_base64)), formats=["PNG"]) as image:
                if max(image.size) > max(size) + 1:
                    raise ValueError
                pixels = np.asarray(image.convert("L")) > 0
        except ValueError, OSError, SyntaxError, Image.DecompressionBombError:
            raise ValueError("`mask` is not a base64 PNG that fits in the image. Export it again.") from None
        return clip_bitmap(pixels, self.left, self.top, size)

    def serialize(self) -> bytes:
        return ascii((self.left, self.top, self.png_base64)).encode()


def read_labelme(path: Path) -> ImageRecord:
    """Return the record in the file at `path`. Raises UserError if it is not a LabelMe file."""
    content = read_json(path, MAX_BYTES)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise UserError(f"{path} is not a LabelMe file, since it has no list of `shapes`. Save it again.")
    return ImageRecord(
        path,
        [str(content["imagePath"])] if content.get("imagePath") else [],
        _parse_shapes(content["shapes"]),
        parse_image_size(content.get("imageHeight"), content.get("imageWidth")),
        digest=content.get(DIGEST_KEY),
    )


def encode_labelme(
    polygons: Sequence[tuple[str, Points]], size: Size, image_name: str, rgb: Pixels | None
) -> bytes:
    """Return the file for `image_name`, of `size`, with the label and points of each of `polygons`.

    `rgb` is embedded as a JPEG, so that LabelMe opens the file in any directory.
    """
    shapes = [
        {
            "label": label,
            "points": points.tolist(),
            "group_id": None,
            "description": MODEL_LABELLED_TAG,
            "shape_type": "polygon",
            "flags": {},
        }
        for label, points in polygons
    ]
    content = {
        "version": "5.0.0",
        "info": MODEL_LABELLED_TAG,
        DIGEST_KEY: hash_shapes(_parse_shapes(shapes)),
        "flags": {},
        "shapes": shapes,
        "imagePath": PurePosixPath(image_name).name,
        "imageHeight": size[0],
        "imageWidth": size[1],
        "imageData": None if rgb is None else _encode_jpeg_base64(rgb),
    }
    return json.dumps(content).encode() + b"\n"


def _encode_jpeg_base64(rgb: Pixels) -> str:
    buffer = io.BytesIO()
    Image.fromarray(get_rgb_channels(rgb)).save(buffer, "JPEG", quality=95)
    return base64.b64encode(buffer.getvalue()).decode()


def _parse_shapes(shapes: Sequence[Any]) -> list[LabelledShape]:
    return [
        parse_shape(
            shape.get("label") if isinstance(shape, dict) else None,
            f"shape {number}",
            partial(_parse_geometry, shape),
        )
        for number, shape in enumerate(shapes, 1)
    ]


def _parse_geometry(shape: dict[str, Any]) -> Geometry:
    shape_type = str(shape.get("shape_type") or "polygon")  # Early versions had only polygons.
    if shape_type not in _MIN_POINT_COUNTS:
        raise ValueError(
            f"unknown shape_type '{shape_type}'. {suggest_choice(shape_type, _MIN_POINT_COUNTS)}"
        )
    points = parse_points(shape["points"], _MIN_POINT_COUNTS[shape_type])
    if shape_type == "mask":
        return _MaskShape(round(points[0, 0]), round(points[0, 1]), str(shape["mask"]))
    return _VectorShape(shape_type, points)
