"""The `label-studio.json` that `predict` writes, as a table with a task for each image, and its interface."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Comment, Element, SubElement, indent, tostring

from robustseg.formats.geometry import Points
from robustseg.formats.label_studio import Task, list_image_names, parse_results, read_tasks
from robustseg.formats.provenance import DIGEST_KEY, MODEL_LABELLED_TAG
from robustseg.formats.result_tables import ResultTable
from robustseg.formats.shape_records import hash_shapes
from robustseg.formats.sizes import Size

_IMAGE_PREFIX = "images/"  # Local storage must be a subdirectory of Label Studio's document root.
_CONTROL_NAME, _IMAGE_NAME = "label", "image"  # The names in Label Studio's polygon template.
_PERCENT_DECIMALS = 4


class LabelStudioTable(ResultTable):
    """The file is the list under the content's `tasks`."""

    def _build_empty_content(self) -> dict[str, Any]:
        return {"tasks": []}

    def _read_content(self) -> dict[str, Any]:
        return {"tasks": read_tasks(self.path)}

    def _serialize_content(self) -> str:
        return json.dumps(self._content["tasks"])

    def _parse_entries(self) -> dict[str, Any]:
        return {_get_entry_name(task): task for task in self._content["tasks"]}

    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        self._content["tasks"] = [
            *(task for task in self._content["tasks"] if _get_entry_name(task) not in changes),
            *(changes[name] for name in sorted(changes) if changes[name] is not None),
        ]


def encode_task(polygons: Sequence[tuple[str, Points]], size: Size, image_name: str) -> dict[str, Any]:
    """Return the task for `image_name`, of `size`, with the label and points of `polygons`."""
    results = [
        {
            "id": f"polygon{number}",
            "type": "polygonlabels",
            "from_name": _CONTROL_NAME,
            "to_name": _IMAGE_NAME,
            "original_width": size[1],
            "original_height": size[0],
            "image_rotation": 0,
            "value": {
                "points": (100 * points / size[::-1]).round(_PERCENT_DECIMALS).tolist(),
                "closed": True,
                "polygonlabels": [label],
            },
        }
        for number, (label, points) in enumerate(polygons, 1)
    ]
    url_path = quote(_IMAGE_PREFIX + image_name, errors="surrogateescape")
    return {
        "meta": {
            "info": MODEL_LABELLED_TAG,
            "name": image_name,
            DIGEST_KEY: hash_shapes(parse_results(results)),
        },
        "data": {_IMAGE_NAME: f"/data/local-files/?d={url_path}"},
        "predictions": [{"model_version": MODEL_LABELLED_TAG, "result": results}],
    }


def encode_labeling_config(colors_by_label: Mapping[str, str]) -> bytes:
    """Return the XML of a labelling interface that shows the tasks, with the labels of `colors_by_label`."""
    view = Element("View")
    view.append(Comment(f" {MODEL_LABELLED_TAG} "))
    SubElement(view, "Image", name=_IMAGE_NAME, value=f"${_IMAGE_NAME}", zoom="true")
    control = SubElement(view, "PolygonLabels", name=_CONTROL_NAME, toName=_IMAGE_NAME)
    for label, color in colors_by_label.items():
        SubElement(control, "Label", value=label, background=color)
    indent(view)
    return f"{tostring(view, 'unicode')}\n".encode()


def _get_entry_name(task: Task) -> str:
    """Return the name in `meta`, which stays valid if the user changes the URL, or else the URL's path."""
    match task:
        case {"meta": {"name": str(name)}}:
            return name
    return list_image_names(task)[0].removeprefix(_IMAGE_PREFIX)
