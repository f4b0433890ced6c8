"""The `cvat.xml` that `predict` writes, as a table with an `<image>` element for each image."""

from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, canonicalize, fromstring, indent, tostring

from robustseg.formats.class_names import BACKGROUND_CLASS
from robustseg.formats.cvat import MAX_BYTES
from robustseg.formats.geometry import Points, Polygon
from robustseg.formats.provenance import DIGEST_KEY, MODEL_LABELLED_TAG
from robustseg.formats.result_tables import ResultTable
from robustseg.formats.shape_records import LabelledShape, hash_shapes
from robustseg.formats.sizes import Size
from robustseg.formats.xml_files import read_xml

_PROLOG = f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {MODEL_LABELLED_TAG} -->\n'
_EMPTY_DOCUMENT = "<annotations><version>1.1</version><meta><task><labels/></task></meta></annotations>"


class CvatTable(ResultTable):
    """An entry is the canonical XML of an `<image>` without its `id`. The content has only `root`."""

    def _build_empty_content(self) -> dict[str, Any]:
        return {"root": None}

    def _read_content(self) -> dict[str, Any]:
        return {"root": read_xml(self.path, MAX_BYTES)}

    def _serialize_content(self) -> str:
        indent(root := self._content["root"])
        return _PROLOG + tostring(root, "unicode")

    def _parse_entries(self) -> dict[str, Any]:
        images = self._content["root"].findall("image") if self.exists else []
        return {image.attrib["name"]: _serialize_image(image) for image in images}

    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        root = self._content["root"] if self.exists else fromstring(_EMPTY_DOCUMENT)
        images = [image for image in root.iterfind("image") if image.get("name") not in changes]
        images += [fromstring(entry) for entry in changes.values() if entry is not None]
        # CVAT numbers the frames of a task in the order of their names.
        images.sort(key=lambda image: image.attrib["name"])
        for image_id, image in enumerate(images):
            image.set("id", str(image_id))
        root[:] = [*(element for element in root if element.tag != "image"), *images]
        if (labels := root.find("meta//labels")) is not None:
            declared_names = {BACKGROUND_CLASS, *(label.findtext("name") for label in labels)}
            for name in header["classes"]:
                if name not in declared_names:
                    SubElement(SubElement(labels, "label"), "name").text = name
        self._content["root"] = root if images else None


def encode_cvat_entry(polygons: Sequence[tuple[str, Points]], size: Size, image_name: str) -> str:
    """Return the CvatTable entry for `image_name`, of `size`, with the label and points of `polygons`."""
    digest = hash_shapes(LabelledShape(label, "", Polygon(points)) for label, points in polygons)
    image = Element("image", {DIGEST_KEY: digest}, name=image_name, width=str(size[1]), height=str(size[0]))
    for label, points in polygons:
        coordinates = ";".join(f"{x:.2f},{y:.2f}" for x, y in points.tolist())
        SubElement(
            image, "polygon", label=label, source="auto", occluded="0", points=coordinates, z_order="0"
        )
    return _serialize_image(image)


def _serialize_image(image: Element) -> str:
    without_id = Element(image.tag, {key: value for key, value in image.items() if key != "id"})
    without_id.extend(image)
    return canonicalize(tostring(without_id, "unicode"), strip_text=True)
