"""YOLO segmentation: one text file for each image, in which a line is a class index and x y pairs in 0..1."""

import csv
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.geometry import Geometry, InvalidGeometry, Points, Polygon, parse_points
from robustseg.formats.provenance import MODEL_LABELLED_TAG
from robustseg.formats.shape_records import (
    NO_AREA_HINT,
    ImageRecord,
    LabelledShape,
    normalize_label,
    parse_shape,
)
from robustseg.formats.sizes import Size
from robustseg.formats.text_files import read_text
from robustseg.formats.yaml_files import YAML_SUFFIXES, read_yaml, serialize_yaml

MAX_BYTES = 20_000_000
DATA_FILENAME = "data.yaml"
IMAGE_DIRECTORY, LABEL_DIRECTORY = "images", "labels"

_COORDINATE_TOLERANCE = 0.01  # Outside 0..1, as in Ultralytics.
_CLASS_INDEX_REGEX = re.compile(r"([0-9]{1,9})(\.0*)?")


def read_yolo(path: Path, names: Mapping[int, str] | None) -> ImageRecord:
    """Return the record in the file at `path`. Without `names`, the label of class index N is `class_N`."""
    shapes = [
        _parse_line(fields, f"line {line_number}", names)
        for line_number, line in enumerate(read_text(path, MAX_BYTES).splitlines(), 1)
        if (fields := _split_line(line)) and not fields[0].startswith(("#", "sep="))
    ]
    return ImageRecord(path, [], shapes)


def read_yolo_names(path: Path) -> dict[int, str] | None:
    """Return the class names by index in `path`: `names` of a YAML file, if any, or the lines of a list."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(filter(None, map(normalize_label, read_text(path, MAX_BYTES).splitlines()))))
    content = read_yaml(path)
    if "kpt_shape" in content:
        raise UserError(f"{path} has `kpt_shape`, so its labels are keypoints. Export them as polygons.")
    if not (names := content.get("names")):
        return None
    items: list[Any] = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(
        str(index).isdecimal() and isinstance(name, str) and name.strip() for index, name in items
    ):
        raise UserError(f"{path}: `names` must be a list of names, or lines such as `0: car`. Correct it.")
    return dict(sorted((int(index), normalize_label(name)) for index, name in items))


def encode_yolo(polygons: Sequence[tuple[int, Points]], size: Size) -> bytes:
    """Return the label file with the class index and points of each of `polygons`, in an image of `size`."""
    lines = [
        f"{index} {' '.join(f'{value:.6f}' for value in (points / size[::-1]).ravel())}\n"
        for index, points in polygons
    ]
    return "".join(lines).encode()


def encode_yolo_data(names: Sequence[str]) -> bytes:
    """Return the `data.yaml` for the classes `names`. It has the mark, since a label file has no comments."""
    content = {"train": IMAGE_DIRECTORY, "val": IMAGE_DIRECTORY, "names": dict(enumerate(names))}
    return f"# {MODEL_LABELLED_TAG}\n{serialize_yaml(content)}".encode()


def _split_line(line: str) -> list[str]:
    """Return the fields of `line`. A spreadsheet may have saved it with delimiters and decimal commas."""
    line = line.strip().rstrip(",;")
    if (delimiter := re.search(r"[\s,;]", line)) and delimiter[0] in ",;":
        fields = next(csv.reader([line], delimiter=delimiter[0], skipinitialspace=True))
    else:
        fields = line.replace('"', " ").split()
    return [field.strip().replace(",", ".") for field in fields]


def _parse_line(fields: Sequence[str], position: str, names: Mapping[int, str] | None) -> LabelledShape:
    if not (match := _CLASS_INDEX_REGEX.fullmatch(fields[0])):
        reason = "the line does not start with a class index. Write `INDEX x y x y x y ...`."
    elif label := f"class_{int(match[1])}" if names is None else names.get(int(match[1])):
        return parse_shape(label, position, partial(_parse_polygon, fields[1:]))
    else:
        reason = f"class index {match[1]} has no name. Correct it, or add it to `names` in {DATA_FILENAME}."
    return LabelledShape(None, position, InvalidGeometry(reason))


def _parse_polygon(coordinates: Sequence[str]) -> Geometry:
    if len(coordinates) == 4:
        raise ValueError(f"the line is a box, and not a polygon. {NO_AREA_HINT}")
    if len(coordinates) % 2:
        raise ValueError("the number of coordinates is odd. Write x y pairs, without a confidence.")
    points = parse_points([*zip(coordinates[::2], coordinates[1::2], strict=True)], 3)
    if np.abs(points - 0.5).max() > 0.5 + _COORDINATE_TOLERANCE:
        raise ValueError(
            "the shape is outside its image. Coordinates are fractions of the width and height, from 0 to 1."
        )
    return Polygon(points, is_relative=True)
