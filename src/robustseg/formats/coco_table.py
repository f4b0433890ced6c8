"""The `coco.json` that `predict` writes, as a table with an entry for each image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustseg.formats.class_names import BACKGROUND_CLASS
from robustseg.formats.coco import encode_regions
from robustseg.formats.images import Pixels
from robustseg.formats.json_files import read_json
from robustseg.formats.provenance import DIGEST_KEY, MODEL_LABELLED_TAG, hash_json
from robustseg.formats.result_tables import ResultTable


class CocoTable(ResultTable):
    """The header has the model's `classes`. Existing ids are kept, and categories are matched by name."""

    def _build_empty_content(self) -> dict[str, Any]:
        return {
            "info": {"description": MODEL_LABELLED_TAG},
            "licenses": [],
            "categories": [],
            "images": [],
            "annotations": [],
        }

    def _parse_entries(self) -> dict[str, Any]:
        annotations_by_image = _group_annotations(self._content)
        return {
            image["file_name"]: {
                "image": {key: image[key] for key in image if key not in ("id", "file_name")},
                "annotations": annotations_by_image[str(image["id"])],
            }
            for image in self._content["images"]
        }

    def _apply_changes(self, changes: Mapping[str, Any], header: Mapping[str, Any]) -> None:
        images, annotations, categories = (
            self._content[key] for key in ("images", "annotations", "categories")
        )
        next_image_id, next_annotation_id = _find_next_id(images), _find_next_id(annotations)
        changed_ids = {image["file_name"]: image["id"] for image in images if image["file_name"] in changes}
        removed_ids = set(map(str, changed_ids.values()))
        images[:] = [image for image in images if image["file_name"] not in changes]
        annotations[:] = [item for item in annotations if str(item["image_id"]) not in removed_ids]
        new_entries = {name: changes[name] for name in sorted(changes) if changes[name] is not None}
        if not (new_entries or images):
            categories[:] = [category for category in categories if category["name"] not in header["classes"]]
        category_ids = _add_categories(categories, header["classes"]) if new_entries else {}
        for name, entry in new_entries.items():
            image_id = changed_ids.get(name, next_image_id)
            next_image_id += name not in changed_ids
            images.append({"id": image_id, "file_name": name, **entry["image"]})
            for annotation in map(dict, entry["annotations"]):
                category_id = category_ids[annotation.pop("category")]
                annotations.append(
                    {"id": next_annotation_id, "image_id": image_id, "category_id": category_id, **annotation}
                )
                next_annotation_id += 1


def encode_coco_entry(mask: Pixels, classes: Sequence[str]) -> dict[str, Any]:
    """Return the CocoTable entry for `mask`, whose values are indices into `classes`."""
    present_indices = np.flatnonzero(np.bincount(mask.ravel())).tolist()
    class_indices = [index for index in present_indices if classes[index] != BACKGROUND_CLASS]
    annotations = [
        region | {"category": classes[index]}
        for index, region in zip(class_indices, encode_regions(mask, class_indices), strict=True)
    ]
    image = {"width": mask.shape[1], "height": mask.shape[0], DIGEST_KEY: _hash_annotations(annotations)}
    return {"image": image, "annotations": annotations}


def find_unedited_images(path: Path) -> set[str]:
    """Return each `file_name` in the valid COCO file `path` whose annotations are as `predict` wrote them."""
    content = read_json(path)
    annotations_by_image = _group_annotations(content)
    return {
        image["file_name"]
        for image in content["images"]
        if DIGEST_KEY in image
        and image[DIGEST_KEY] == _hash_annotations(annotations_by_image[str(image["id"])])
    }


def _group_annotations(content: Mapping[str, Any]) -> defaultdict[str, list[dict[str, Any]]]:
    """Return the annotations by `str(image_id)`, without their ids and with the name under `category`."""
    category_names = {category["id"]: category["name"] for category in content["categories"]}
    annotations_by_image = defaultdict(list)
    for annotation in content["annotations"]:
        fields = {key: annotation[key] for key in annotation if key not in ("id", "image_id", "category_id")}
        annotations_by_image[str(annotation["image_id"])].append(
            fields | {"category": category_names.get(annotation["category_id"])}
        )
    return annotations_by_image


def _hash_annotations(annotations: Iterable[Mapping[str, Any]]) -> str:
    """Hash the `category` and `segmentation` of one image's `annotations`, independently of their order."""
    return hash_json(sorted(hash_json([item["category"], item.get("segmentation")]) for item in annotations))


def _add_categories(categories: list[dict[str, Any]], classes: Sequence[str]) -> dict[str, Any]:
    """Append the missing `classes`, with id = class index + 1 if that is unused. Return the ids by name."""
    ids = {category["name"]: category["id"] for category in categories}
    for category_id, name in enumerate(classes, 1):
        if name != BACKGROUND_CLASS and name not in ids:
            is_id_used = any(str(category["id"]) == str(category_id) for category in categories)
            ids[name] = _find_next_id(categories) if is_id_used else category_id
            categories.append({"id": ids[name], "name": name, "supercategory": ""})
    return ids


def _find_next_id(items: Sequence[Mapping[str, Any]]) -> int:
    return 1 + max((int(item["id"]) for item in items if str(item.get("id")).isdecimal()), default=0)
