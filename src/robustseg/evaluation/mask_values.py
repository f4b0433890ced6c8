"""The values in predicted mask files, and the classes that they stand for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from robustseg.data.dataset import Dataset
from robustseg.errors import UserError, format_argument, format_truncated_list, suggest_choice
from robustseg.formats.class_names import find_background_index
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.label_maps import read_label_map
from robustseg.formats.mask_decoding import ColorMaskError, is_jpeg
from robustseg.formats.mask_ids import group_runs
from robustseg.formats.mask_palettes import find_palette_conflict
from robustseg.formats.masks import IGNORE_INDEX, MAX_CLASSES, MaskReader
from robustseg.formats.paths import PathLike

logger = logging.getLogger(__name__)

AUTO = "auto"
# The encodings that `mask_values` can name.
DESCRIPTIONS = {
    "indices": "class indices",
    "labels": "the data set's own label values",
    "colours": "the classes' colours",
    "binary": "background and foreground",
}

_BLACK = "#000000"
_MAX_VALUE_COUNT = 256
_SOFT_THRESHOLD = 128

type _Value = int | str  # An id, or a colour as '#rrggbb'.


class FileValues(NamedTuple):
    """The distinct values of one predicted mask."""

    page: ImagePage
    ids: list[int] | None  # Grey levels or palette indices. None for a mask of RGB colours.
    colors: list[int]  # As 0xRRGGBB. Empty for grey levels.
    palette: dict[int, int]


@dataclass(frozen=True)
class MaskEncoding:
    """Maps each mask value to an index into `classes`, or to None if it stands for no class."""

    name: str
    classes: Sequence[str]
    index_by_value: Mapping[_Value, int | None]

    @property
    def uses_colors(self) -> bool:
        """Whether the values are colours, and not ids."""
        return any(isinstance(value, str) for value in self.index_by_value)


class PredictedMaskReader:
    """Decodes the predicted masks `pages`, which are in `directory`."""

    def __init__(self, directory: Path, pages: Sequence[ImagePage]) -> None:
        self._directory = directory
        self._value_reader = MaskReader({}, directory, siblings=[page.file for page in pages])

    def scan_values(self, page: ImagePage) -> FileValues:
        """Return the distinct values of `page`. Raise UserError if it has too many to be a mask."""
        palette: dict[int, int] = {}
        try:
            values, has_ids = self._value_reader.read_values(page.file, False, palette, page.index), True
        except ColorMaskError:
            values, has_ids = self._value_reader.read_values(page.file, True, None, page.index), False
        except UserError as error:
            if "mask_threshold" not in str(error):  # That key applies only to the ground truth.
                raise
            raise UserError(
                f"{page} has fractional values, like a probability map. Threshold it, and save class indices."
            ) from None
        distinct_values = group_runs(values).distinct_values.tolist()
        if len(distinct_values) > _MAX_VALUE_COUNT:
            raise UserError(
                f"{page} has {len(distinct_values):,} distinct values, so it is an image, an overlay or a "
                "lossy copy of a mask. Pass a directory of PNG masks with one value for each class."
            )
        if has_ids:
            return FileValues(page, distinct_values, list(palette.values()), palette)
        return FileValues(page, None, distinct_values, {})

    def read_mask(self, page: ImagePage, encoding: MaskEncoding) -> Pixels:
        """Return `page` as indices into `encoding.classes`. Their count is the index of no class."""
        index_by_value = {
            value: len(encoding.classes) if index is None else index
            for value, index in encoding.index_by_value.items()
        }
        values = self._value_reader.read_values(page.file, encoding.uses_colors, None, page.index)
        return MaskReader(index_by_value, self._directory).map_values(values)


class ObservedValues:
    """The union of the values in `files`, with the first page that contains each."""

    def __init__(self, files: Sequence[FileValues]) -> None:
        self.ids: dict[_Value, ImagePage] = {}
        self.colors: dict[_Value, ImagePage] = {}
        for page, ids, colors, _ in files:
            for value in ids or ():
                self.ids.setdefault(value, page)
            for color in colors or [level * 0x010101 for level in ids or ()]:
                self.colors.setdefault(f"#{color:06x}", page)
        self.has_colors = any(file.colors for file in files)
        self.jpeg_page = next((file.page for file in files if is_jpeg(file.page.file)), None)
        # The reason why the files cannot be read as ids, if there is one.
        self.id_error = next(
            (f"{file.page} contains colours." for file in files if file.ids is None), None
        ) or find_palette_conflict((file.page, file.palette) for file in files)

    def list_class_indices(self, encoding: MaskEncoding) -> list[int | None]:
        """Return what `encoding`, which must fit, maps each observed value to."""
        return [
            encoding.index_by_value[value] for value in (self.colors if encoding.uses_colors else self.ids)
        ]

    def describe_mismatch(self, encoding: MaskEncoding) -> str | None:
        """Return a sentence that says why `encoding` cannot decode the files, or None if it can."""
        if self.jpeg_page and encoding.name != "binary":
            return f"{self.jpeg_page} is a JPEG, which alters labels."
        if self.id_error and not encoding.uses_colors:
            return self.id_error
        pages = self.colors if encoding.uses_colors else self.ids
        if unlisted := [value for value in pages if value not in encoding.index_by_value]:
            page = pages[unlisted[0]]
            values = [value for value in unlisted if pages[value] == page]
            return f"{page} contains {format_truncated_list(values)}, which stands for no class."
        return None


def validate_mask_values(mask_values: PathLike) -> None:
    """Raise `UserError` unless `mask_values` is "auto", a key of `DESCRIPTIONS` or an existing file."""
    if mask_values not in (choices := [AUTO, *DESCRIPTIONS]) and not Path(mask_values).is_file():
        raise UserError(
            f"{format_argument('mask_values', mask_values)} is neither an encoding nor a label map file. "
            f"{suggest_choice(str(mask_values), choices)}"
        )


def select_encoding(
    observed: ObservedValues, dataset: Dataset, mask_values: PathLike, known_classes: Sequence[str] | None
) -> MaskEncoding:
    """Return the encoding that `mask_values` names or, if it is "auto", the one that fits `observed`.

    `known_classes` are those of the model that wrote the masks, if `predict` did.
    """
    if mask_values == AUTO and known_classes is None:
        return _infer_encoding(observed, dataset)
    if mask_values == AUTO and known_classes is not None:
        encoding = _build_index_encoding(known_classes)
    elif mask_values not in DESCRIPTIONS:
        encoding = _read_label_map_encoding(Path(mask_values))
    elif (encodings := _build_encodings(observed, dataset)).keys() >= {mask_values}:
        encoding = encodings[str(mask_values)]
    else:
        requirement = "two classes" if mask_values == "binary" else "one mask file for each image"
        raise UserError(
            f"{format_argument('mask_values', mask_values)} requires a data set with {requirement}, "
            f"unlike {dataset.name}. Choose another encoding."
        )
    if mismatch := observed.describe_mismatch(encoding):
        raise UserError(
            f"The predicted masks cannot be read as {describe_encoding(encoding.name)}: {mismatch} "
            f"Correct the masks, or choose another {format_argument('mask_values')}."
        )
    return encoding


def describe_encoding(name: str) -> str:
    """Return a noun phrase for the `MaskEncoding.name` `name`."""
    return DESCRIPTIONS.get(name, f"the values in {name}")


def _infer_encoding(observed: ObservedValues, dataset: Dataset) -> MaskEncoding:
    """Return the valid encoding with the minimum count of unmapped values, if it is unambiguous."""
    encodings = _build_encodings(observed, dataset)
    if not _is_binary(observed):
        encodings.pop("binary", None)
    mismatches = {name: observed.describe_mismatch(encoding) for name, encoding in encodings.items()}
    indices = {
        name: observed.list_class_indices(encodings[name]) for name in encodings if not mismatches[name]
    }
    # Masks of 0 and 255 are binary. Any encoding that drops the 255 would lose their foreground.
    is_black_and_white = observed.ids.keys() == {0, 255} and not observed.has_colors
    indices = {
        name: values
        for name, values in indices.items()
        if set(values) != {None} and not (is_black_and_white and None in values)
    }
    values = format_truncated_list(sorted(observed.colors if observed.id_error else observed.ids), 8)
    argument = format_argument("mask_values")
    if not indices:
        reasons = "".join(f"\n  As {DESCRIPTIONS[name]}: {text}" for name, text in mismatches.items() if text)
        raise UserError(
            f"The values of the predicted masks ({values}) do not fit the {len(dataset.classes)} classes of "
            f"{dataset.name}. Pass {argument} with a label map that names each value's class.{reasons}"
        )
    if observed.has_colors and "colours" in indices:  # A palette's colours take precedence over its indices.
        names = ["colours"]
    else:
        min_count = min(values.count(None) for values in indices.values())
        names = [name for name in indices if indices[name].count(None) == min_count]
    if any(indices[name] != indices[names[0]] for name in names):
        choices = " or ".join(
            f"{format_argument('mask_values', name)} ({DESCRIPTIONS[name]})" for name in names
        )
        raise UserError(
            f"The values of the predicted masks ({values}) are ambiguous for {dataset.name}. Pass {choices}."
        )
    logger.info(
        f"{dataset.name}: the predicted values ({values}) fit best as {DESCRIPTIONS[names[0]]}. "
        f"{argument} overrides this."
    )
    return encodings[names[0]]


def _build_encodings(observed: ObservedValues, dataset: Dataset) -> dict[str, MaskEncoding]:
    """Return the encodings of `DESCRIPTIONS` that `dataset` has, whether or not they fit `observed`."""
    classes, mapping, config = dataset.classes, dataset.label_mapping, dataset.config
    encodings = [_build_index_encoding(classes)]
    labels: dict[_Value, int | None] = {}
    if not config.annotations and not config.has_class_masks:
        labels = {value: None if index == IGNORE_INDEX else index for value, index in mapping.indices.items()}
        encoding = MaskEncoding("labels", classes, labels)
        unlisted = (
            (observed.colors if encoding.uses_colors else observed.ids) if mapping.ignores_unlisted else ()
        )
        encodings.append(_build_encoding("labels", classes, dict.fromkeys(unlisted) | labels))

    background = find_background_index(classes)
    colors: dict[_Value, int | None] = {_BLACK: background}
    colors |= {dataset.get_class_color(name, index): index for index, name in enumerate(classes)}
    colors |= {value: index for value, index in labels.items() if isinstance(value, str)}
    encodings.append(MaskEncoding("colours", classes, colors))

    if len(classes) == 2:
        background = (labels.get(0) or labels.get(_BLACK) or 0) if background is None else background
        is_foreground = _threshold_values(observed)
        table = {value: 1 - background if is_foreground[value] else background for value in is_foreground}
        encodings.append(MaskEncoding("binary", classes, table))
    return {encoding.name: encoding for encoding in encodings}


def _is_binary(observed: ObservedValues) -> bool:
    """Return whether the masks have one foreground value, or are soft: lossy, smoothed or probabilities."""
    if observed.id_error:
        return len(observed.colors.keys() - {_BLACK}) == 1
    ids = set(map(int, observed.ids))
    is_soft = not observed.has_colors and len(ids) > 3 and _SOFT_THRESHOLD <= max(ids) <= 255
    return ids <= {0, 1} or ids <= {0, 255} or is_soft or bool(observed.jpeg_page)


def _threshold_values(observed: ObservedValues) -> dict[_Value, bool]:
    """Return whether each observed value is foreground."""
    if observed.id_error:
        return {color: color != _BLACK for color in observed.colors}
    ids = list(map(int, observed.ids))
    threshold = _SOFT_THRESHOLD if observed.jpeg_page or max(ids) >= _SOFT_THRESHOLD else 1
    return {value: value >= threshold for value in ids}


def _build_index_encoding(classes: Sequence[str]) -> MaskEncoding:
    return _build_encoding("indices", classes, {index: index for index in range(len(classes))})


def _read_label_map_encoding(path: Path) -> MaskEncoding:
    values = read_label_map(path)
    if not 0 < len(values) <= MAX_CLASSES or len(set(map(type, values.values()))) > 1:
        raise UserError(f"{path} must list 1 to {MAX_CLASSES} classes, all by id or all by colour.")
    return _build_encoding(
        path.name, list(values), {value: index for index, value in enumerate(values.values())}
    )


def _build_encoding(name: str, classes: Sequence[str], table: Mapping[_Value, int | None]) -> MaskEncoding:
    """Return the encoding of `table`, in which 255 or black stands for no class unless it is listed."""
    void_value = _BLACK if MaskEncoding(name, classes, table).uses_colors else IGNORE_INDEX
    return MaskEncoding(name, classes, {void_value: None, **table})
