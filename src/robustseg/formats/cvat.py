"""Reading the XML format "CVAT for images 1.1"."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.geometry import (
    Geometry,
    InvalidGeometry,
    Patch,
    Polygon,
    build_ellipse,
    build_rectangle,
    clip_bitmap,
    parse_points,
    rotate_points,
)
from robustseg.formats.provenance import DIGEST_KEY
from robustseg.formats.shape_records import (
    NO_AREA_HINT,
    ImageRecord,
    LabelledShape,
    RecordFile,
    normalize_label,
    parse_image_size,
    parse_shape,
)
from robustseg.formats.sizes import Size
from robustseg.formats.xml_files import get_line_number, read_xml

MAX_BYTES = 250_000_000


@dataclass(frozen=True)
class _RleMask(Geometry):
    """A box whose rows `run_lengths` encodes, starting with a run of uncovered pixels."""

    left: int
    top: int
    width: int
    height: int
    run_lengths: str

    def rasterize(self, size: Size) -> Patch:
        if not (0 < self.height <= size[0] + 1 and 0 < self.width <= size[1] + 1):
            raise ValueError("the mask is empty, or outside its image. Move or delete it.")
        texts = [text.strip() for text in self.run_lengths.split(",")]
        if not all(map(str.isdecimal, texts)) or sum(map(int, texts)) != self.width * self.height:
            raise ValueError("`rle` does not add up to the mask's width × height. Export it again.")
        pixels = (np.arange(len(texts)) % 2 == 1).repeat([*map(int, texts)])
        return clip_bitmap(pixels.reshape(self.height, self.width), self.left, self.top, size)

    def serialize(self) -> bytes:
        return ascii((self.left, self.top, self.width, self.height, self.run_lengths)).encode()


def read_cvat(path: Path) -> RecordFile:
    """Return the records in the file at `path`, with the shapes of each in ascending `z_order`."""
    root = read_xml(path, MAX_BYTES)
    if root.tag != "annotations" or root.find("track") is not None:
        raise UserError(
            f"{path} has video tracks, or is not a CVAT file. Export it as 'CVAT for images 1.1'."
        )
    label_elements = {
        name: label
        for label in root.iterfind("meta//label")
        if (name := normalize_label(label.findtext("name", "")))
    }
    records = [_parse_image(image, path, label_elements) for image in root.iterfind("image")]
    # A tag labels an image, and a label with a parent is a point of a skeleton.
    labels = [
        name
        for name, label in label_elements.items()
        if label.findtext("type") != "tag" and not label.findtext("parent")
    ]
    return RecordFile(records, labels)


def _parse_image(image: Element, path: Path, declared_labels: Collection[str]) -> ImageRecord:
    if not (name := image.get("name")):
        raise UserError(f"{path}, line {get_line_number(image)}: <image> has no `name`. Export it again.")
    try:
        elements = sorted(image, key=lambda element: int(element.get("z_order", 0)))
    except ValueError:
        raise UserError(
            f"{path}, line {get_line_number(image)}: a `z_order` of '{name}' is not an integer. Correct it."
        ) from None
    return ImageRecord(
        path,
        # The export of a project has a directory of images for each subset.
        [f"{subset}/{name}" if (subset := image.get("subset")) else name],
        [_parse_element(element, declared_labels) for element in elements if element.tag != "tag"],
        parse_image_size(image.get("height"), image.get("width")),
        digest=image.get(DIGEST_KEY),
    )


def _parse_element(element: Element, declared_labels: Collection[str]) -> LabelledShape:
    label, position = normalize_label(element.get("label", "")), f"line {get_line_number(element)}"
    if label and declared_labels and label not in declared_labels:
        reason = f"the label '{label}' is not in <labels>. {suggest_choice(label, declared_labels)}"
        return LabelledShape(None, position, InvalidGeometry(reason))
    return parse_shape(label, position, partial(_parse_geometry, element.tag, element.attrib))


def _parse_geometry(tag: str, attributes: Mapping[str, str]) -> Geometry:
    rotation = float(attributes.get("rotation", 0))
    match tag:
        case "polygon":
            return Polygon(parse_points([pair.split(",") for pair in attributes["points"].split(";")], 3))
        case "box":
            corners = parse_points(
                [[attributes[f"x{end}"], attributes[f"y{end}"]] for end in ("tl", "br")], 2
            )
            return Polygon(rotate_points(build_rectangle(*corners), corners.mean(0), rotation))
        case "ellipse":
            center, radii = parse_points([[attributes[f"{key}x"], attributes[f"{key}y"]] for key in "cr"], 2)
            return Polygon(rotate_points(build_ellipse(center, radii), center, rotation))
        case "mask":
            left, top, width, height = (
                int(float(attributes[key])) for key in ("left", "top", "width", "height")
            )
            return _RleMask(left, top, width, height, attributes["rle"])
    raise ValueError(f"<{tag}> has no area. {NO_AREA_HINT}")
