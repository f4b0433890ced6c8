"""The labelled shapes of one image, as every labelling tool's parser returns them."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt, TypeAdapter, ValidationError

from robustseg.formats.geometry import Geometry, InvalidGeometry
from robustseg.formats.sizes import Size

NO_AREA_HINT = "Replace it with a polygon, or list its label under `ignore`."

_SIZE_ADAPTER = TypeAdapter(tuple[PositiveInt, PositiveInt])


class LabelledShape(NamedTuple):
    """One shape. If `label` is None, `geometry` is an InvalidGeometry that gives the reason."""

    label: str | None
    position: str  # For messages, as in "line 3".
    geometry: Geometry


@dataclass(frozen=True)
class ImageRecord:
    """The `shapes` of one image, which `file` stores."""

    file: Path
    image_names: Sequence[str]  # Paths that may identify the image, the most reliable first.
    shapes: Sequence[LabelledShape] = ()
    size: Size | None = None  # None if the file does not store it.
    error: str | None = None  # The message for a record that cannot be parsed.
    digest: str | None = None  # The result of `hash_shapes` when `predict` wrote the record.


class RecordFile(NamedTuple):
    """The `records` of an annotation file, and the `labels` that it declares apart from its shapes."""

    records: Sequence[ImageRecord]
    labels: Sequence[str] = ()


def normalize_label(label: str) -> str:
    """Return `label` without surrounding spaces, in the Unicode normal form NFC."""
    return unicodedata.normalize("NFC", label.strip())


def parse_shape(label: object, position: str, parse_geometry: Callable[[], Geometry]) -> LabelledShape:
    """Return the shape of `label` at `position`. An error of `parse_geometry` becomes an InvalidGeometry."""
    if not isinstance(label, str | int) or not (name := normalize_label(str(label))):
        return LabelledShape(None, position, InvalidGeometry("the shape requires exactly one label. Set it."))
    try:
        geometry = parse_geometry()
    except KeyError as error:
        geometry = InvalidGeometry(f"the shape has no {error}. Export it again.")
    except (ValueError, TypeError, OverflowError) as error:
        geometry = InvalidGeometry(str(error))
    return LabelledShape(name, position, geometry)


def parse_image_size(height: Any, width: Any) -> Size | None:
    """Return `height` and `width` as integers, or None unless both are positive integers."""
    try:
        return _SIZE_ADAPTER.validate_python((height, width))
    except ValidationError:
        return None


def hash_shapes(shapes: Iterable[LabelledShape]) -> str:
    """Return the hexadecimal SHA-256 of the label and the geometry of each of `shapes`."""
    digest = hashlib.sha256()
    for shape in shapes:
        digest.update(ascii(shape.label).encode() + hashlib.sha256(shape.geometry.serialize()).digest())
    return digest.hexdigest()
