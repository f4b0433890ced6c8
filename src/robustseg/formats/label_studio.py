"""Reading Label Studio's exports JSON and JSON-MIN: a list of tasks, with coordinates in percent."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.geometry import (
    Geometry,
    Polygon,
    build_ellipse,
    build_rectangle,
    parse_points,
    rotate_points,
)
from robustseg.formats.images import IMAGE_SUFFIXES
from robustseg.formats.json_files import read_json
from robustseg.formats.label_studio_brush import BrushRle
from robustseg.formats.provenance import DIGEST_KEY
from robustseg.formats.shape_records import (
    NO_AREA_HINT,
    ImageRecord,
    LabelledShape,
    RecordFile,
    parse_image_size,
    parse_shape,
)
from robustseg.formats.sizes import Size

MAX_BYTES = 250_000_000
UPLOAD_PREFIX_REGEX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to the name of an uploaded file.

Task = Mapping[str, Any]
_Region = Mapping[str, Any]  # The keys of a result and of its `value`.

_GEOMETRY_KEYS = {"points", "rle", "x", "vertices", "imageDataURL"}


def read_tasks(path: Path) -> list[Task]:
    """Return the tasks in the file at `path`, which may also be a single task."""
    content = read_json(path, MAX_BYTES)
    tasks = content if isinstance(content, list) else [content]
    if not all(isinstance(task, dict) for task in tasks):
        raise UserError(f"{path} is not a list of Label Studio tasks. Export the project as JSON.")
    return tasks


def list_image_names(task: Task) -> list[str]:
    """Return the path in the image URL of `task`, and that path without an upload prefix. It may be empty."""
    data = task["data"] if isinstance(task.get("data"), dict) else task
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str) and (name := _parse_url(value)).lower().endswith(IMAGE_SUFFIXES):
            path = PurePosixPath(name)
            return [name, str(path.parent / UPLOAD_PREFIX_REGEX.sub("", path.name))]
    return []


def read_label_studio(path: Path) -> RecordFile:
    """Return a record for each task at `path` that has an annotation; the latest one if it has several.

    If no task has an annotation, the predictions are read.
    """
    tasks = read_tasks(path)
    has_annotations = any(task.get("annotations") or task.get("completions") for task in tasks)
    records: dict[object, ImageRecord] = {}  # JSON-MIN repeats a task for each of its annotations.
    for number, task in enumerate(tasks, 1):
        task_name = f"task {task.get('id', number)}"
        try:
            if (regions := _find_regions(task, use_predictions=not has_annotations)) is not None:
                records[number if "data" in task else task_name] = _parse_task(task, regions, path, task_name)
        except AttributeError, LookupError, TypeError, ValueError:
            raise UserError(f"{path}, {task_name}: the structure is invalid. Export it as JSON.") from None
    return RecordFile(list(records.values()))


def parse_results(results: Sequence[Mapping[str, Any]]) -> list[LabelledShape]:
    """Return the shapes in `results`, the `result` list of an annotation or a prediction."""
    return list(_iterate_shapes(_merge_results(results), ""))


def _parse_url(url: str) -> str:
    """Return the file path in `url`. That of local storage is in the query parameter `d`."""
    if "://" not in url and not url.startswith("/data/"):
        return url.replace("\\", "/")
    parts = urlsplit(url.partition("://")[2] or url)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/")


def _find_regions(task: Task, use_predictions: bool) -> list[_Region] | None:
    """Return the regions of `task`, or None if it is unlabelled or was skipped."""
    if "data" not in task:  # JSON-MIN has a list of values under the name of each control tag.
        lists = [value for value in task.values() if isinstance(value, list)]
        items = [item for items in lists for item in items if isinstance(item, dict)]
        regions: list[_Region] = [item for item in items if not _GEOMETRY_KEYS.isdisjoint(item)]
        return regions if regions or task.get("annotation_id") else None
    candidates = (
        task.get("predictions") if use_predictions else task.get("annotations") or task.get("completions")
    )
    # An export may list only the ids of predictions.
    submitted = [
        item for item in candidates or () if isinstance(item, dict) and not item.get("was_cancelled")
    ]
    if not submitted:
        return None
    latest = max(reversed(submitted), key=lambda item: (bool(item.get("ground_truth")), item.get("id") or 0))
    return _merge_results(latest["result"])


def _merge_results(results: Sequence[Mapping[str, Any]]) -> list[_Region]:
    """Return one region for each id, since a shape and its labels may be separate results."""
    regions: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(results):
        region = {**result, **result.get("value", {})}
        key: object = result.get("id", index)
        if any(regions.get(key, region).get(name) != region.get(name) for name in _GEOMETRY_KEYS & {*region}):
            key = key, index  # Scripts that create predictions often repeat an id.
        regions.setdefault(key, {}).update(region)
    return list(regions.values())


def _parse_task(task: Task, regions: Sequence[_Region], path: Path, task_name: str) -> ImageRecord:
    if not (image_names := list_image_names(task)):
        raise UserError(
            f"{path}, {task_name}: `data` has no path or URL of a single image file. Add `image`."
        )
    return ImageRecord(
        path,
        image_names,
        list(_iterate_shapes(regions, f"{task_name}, ")),
        next(filter(None, map(_get_original_size, regions)), None),
        digest=(task.get("meta") or {}).get(DIGEST_KEY),
    )


def _get_original_size(region: _Region) -> Size | None:
    return parse_image_size(region.get("original_height"), region.get("original_width"))


def _iterate_shapes(regions: Sequence[_Region], position_prefix: str) -> Iterator[LabelledShape]:
    for number, region in enumerate(regions, 1):
        if not _GEOMETRY_KEYS.isdisjoint(region):  # Choices, text and relations have no geometry.
            labels = {label for key in region if key.endswith("labels") for label in region[key]}
            position = f"{position_prefix}region {region.get('id', number)}"
            yield parse_shape(
                labels.pop() if len(labels) == 1 else None, position, partial(_parse_geometry, region)
            )


def _parse_geometry(region: _Region) -> Geometry:
    if "rle" in region:
        return BrushRle(bytes(list(region["rle"])))
    if "points" in region:
        return Polygon(parse_points(region["points"], 3) / 100, is_relative=True)
    if "radiusX" not in region and "height" not in region:
        raise ValueError(f"the region is not a polygon, brush, rectangle or ellipse. {NO_AREA_HINT}")
    keys = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    origin, extent = parse_points([[region["x"], region["y"]], [region[key] for key in keys]], 2) / 100
    points = (
        build_ellipse(origin, extent) if "radiusX" in region else build_rectangle(origin, origin + extent)
    )
    if rotation := float(region.get("rotation") or 0):
        if (size := _get_original_size(region)) is None:
            raise ValueError("a rotated region requires `original_width` and `original_height`. Add them.")
        scale = np.array(size[::-1])
        points = rotate_points(points * scale, origin * scale, rotation) / scale
    return Polygon(points, is_relative=True)
