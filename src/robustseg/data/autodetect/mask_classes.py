"""Generating the class keys of a dataset config from mask values and a label map."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise

import numpy as np

from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.autodetect.label_files import LabelFile, find_label_files
from robustseg.data.autodetect.mask_values import MaskValueSummary, summarize_mask_values
from robustseg.data.label_mapping import BACKGROUND_LABELS, LabelValue
from robustseg.data.schema import IGNORE_KEYWORDS
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.images import ImagePage
from robustseg.formats.mask_ids import format_id
from robustseg.formats.mask_lossy import MIN_VALUE_DISTANCE, parse_rgb
from robustseg.formats.yaml_files import serialize_yaml

_INTEGER_MAXIMA = (2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_CONVENTIONAL_IGNORE_VALUES = (255, "#e0e0c0")  # The second is the colour of 255 in Pascal VOC.
_MIN_DISPLAY_LEVEL_GAP = 24  # Between grey levels that were chosen to be visible, such as 0, 128 and 255.
_VOID_LABEL_REGEX = re.compile("void|unlabell?ed|unknown|no.?data|ignore.*", re.IGNORECASE)
_BLACK_VALUES = (0, "#000000")


def generate_class_config(context: DetectionContext, masks: Sequence[ImagePage]) -> str:
    """Return YAML that assigns each value in `masks` to a class or to `ignore`.

    It refers to a label map in `context.directory` if that names every value, and lists `classes` otherwise.
    """
    label_files = find_label_files(context, {mask.file for mask in masks})
    get_summary = cache(partial(summarize_mask_values, masks))
    for label_file in label_files:
        with suppress(UserError):  # The masks may be unreadable only as colours.
            summary = _snap_to_named_values(get_summary(label_file.has_colors), label_file)
            named_values = label_file.named_values.values()
            ignored_values = _select_ignored_values(summary.pixel_counts, named_values)
            is_complete = summary.pixel_counts.keys() <= {*named_values, *ignored_values}
            if is_complete and (len(named_values) == 2 or "mask_threshold" not in summary.decoding_config):
                _warn_about_values(context, summary, ignored_values)
                return _generate_label_map_config(context, label_file, label_files, summary, ignored_values)
    summary = get_summary(False)
    ignored_values = _select_ignored_values(summary.pixel_counts, ())
    _warn_about_values(context, summary, ignored_values)
    values = sorted(summary.pixel_counts.keys() - ignored_values)
    names = _name_values(context, values, label_files)
    total_count = summary.pixel_counts.total()
    class_lines = [
        f"  {serialize_yaml({name: [_format_value(value)]}).strip()}"
        f"  # {100 * summary.pixel_counts[value] / total_count:.2g}% of the pixels\n"
        for name, value in zip(names, values, strict=True)
    ]
    return (
        (serialize_yaml(summary.decoding_config) if summary.decoding_config else "")
        + "classes:\n"
        + "".join(class_lines)
        + serialize_yaml({"ignore": [*map(_format_value, ignored_values)]})
    )


def _generate_label_map_config(
    context: DetectionContext,
    label_file: LabelFile,
    label_files: Sequence[LabelFile],
    summary: MaskValueSummary,
    ignored_values: Sequence[LabelValue],
) -> str:
    """Return YAML that refers to `label_file`, and warn about the other `label_files` that differ from it."""
    names = list(label_file.named_values)
    if conflicting := [
        other.name
        for other in label_files
        if other.has_keyword and other.named_values != label_file.named_values
    ]:
        context.warnings.append(
            f"Only {label_file.name} is used, and it differs from {format_truncated_list(conflicting)}."
        )
    if has_background := _has_background(names):
        context.warn_unannotated_background()
    else:
        first_name = min(names, key=label_file.named_values.__getitem__)
        context.warnings.append(
            f"{label_file.name} names no background, so {label_file.named_values[first_name]} is "
            f"'{first_name}'. If that value is the background, list the values under `classes` instead."
        )
    config = {"label_map": label_file.name, "unannotated": "background" if has_background else "ignore"}
    ignored_labels = _select_ignored_labels(label_file.named_values)
    context.warnings.extend(
        f"The label '{name}' is listed under `ignore`. If it is a class, remove it there."
        for name in ignored_labels
    )
    unused_names = [name for name in names if label_file.named_values[name] not in summary.pixel_counts]
    if len(unused_names) > 1:
        context.warnings.append(
            f"No mask has these labels of {label_file.name}: {format_truncated_list(unused_names)}. If the "
            "masks have other ids, such as `trainId`, list the values under `classes` instead."
        )
    ignored = [*map(_format_value, ignored_values), *ignored_labels]
    ignore_config = {"ignore": ignored} if ignored else {}
    return serialize_yaml(summary.decoding_config | config | ignore_config)


def _snap_to_named_values(summary: MaskValueSummary, label_file: LabelFile) -> MaskValueSummary:
    """Return `summary` with each value of lossy masks replaced by a similar value of `label_file`, if any."""
    if "lossy_masks" not in summary.decoding_config:
        return summary
    pixel_counts: Counter[LabelValue] = Counter()
    for value, count in summary.pixel_counts.items():
        errors = {
            named: np.abs(np.subtract(parse_rgb(named), parse_rgb(value))).max()
            for named in label_file.named_values.values()
        }
        nearest = min(errors, key=errors.__getitem__)
        pixel_counts[nearest if errors[nearest] < MIN_VALUE_DISTANCE / 2 else value] += count
    return summary._replace(pixel_counts=pixel_counts)


def _name_values(
    context: DetectionContext, values: Sequence[LabelValue], label_files: Sequence[LabelFile]
) -> list[str]:
    """Return a name for each of the sorted `values`: inferred from one of `label_files`, or a placeholder."""
    for label_file in label_files:
        if names := _infer_names(values, label_file.named_values):
            assignments = [f"{value} is '{name}'" for value, name in zip(values, names, strict=True)]
            context.warnings.append(
                f"{label_file.name} does not give the value of every class, so this is assumed: "
                f"{format_truncated_list(assignments)}. Check `classes`."
            )
            return names
    context.warnings.extend(
        f"{label_file.name} is not used, since it does not name every value in the masks."
        for label_file in label_files
        if label_file.has_keyword
    )
    if len(values) == 2 and values[0] in _BLACK_VALUES:  # The same names for sites that store 1 and 255.
        context.warnings.append(
            "Masks do not contain class names. Rename 'foreground', alike in each data set."
        )
        return [BACKGROUND_LABELS[0], "foreground"]
    context.warnings.append(
        "Masks do not contain class names. Rename each class, list values together to merge them, and move "
        "any that mean 'unlabelled' to `ignore`."
    )
    return [f"class_{str(_format_value(value)).lstrip('#')}" for value in values]


def _infer_names(values: Sequence[LabelValue], named_values: Mapping[str, LabelValue]) -> list[str] | None:
    """Return names for the sorted `values` if `named_values` lacks only a background, or has their order."""
    names_by_value = {value: name for name, value in named_values.items()}
    may_add_background = values[0] in _BLACK_VALUES and not _has_background(named_values)
    if may_add_background and values[0] not in names_by_value and names_by_value.keys() >= {*values[1:]}:
        return [BACKGROUND_LABELS[0], *(names_by_value[value] for value in values[1:])]
    first_id = 0 if 0 in names_by_value else 1
    if isinstance(values[0], str) or names_by_value.keys() != {
        *range(first_id, first_id + len(named_values))
    }:
        return None
    names = [names_by_value[value] for value in sorted(names_by_value)]
    if may_add_background and len(names) == len(values) - 1:
        return [BACKGROUND_LABELS[0], *names]
    # Two foreground classes do not name a binary mask, unless the first is the background.
    return names if len(names) == len(values) and first_id == 0 else None


def _has_background(names: Collection[str]) -> bool:
    return any(name.lower() in BACKGROUND_LABELS for name in names)


def _select_ignored_values(
    pixel_counts: Counter[LabelValue], named_values: Collection[LabelValue]
) -> list[LabelValue]:
    """Return the values that conventionally mark unlabelled pixels, except for `named_values`.

    At least two values remain, since 255 is the foreground of a binary mask.
    """
    ignored_values: list[LabelValue] = []
    conventional_values = () if _has_display_levels(pixel_counts) else _CONVENTIONAL_IGNORE_VALUES
    # No-data values are tested first, so that a binary mask with a no-data value keeps 255 as a class.
    for value in sorted(
        pixel_counts.keys() - named_values, key=lambda value: (value in conventional_values, value)
    ):
        is_no_data = isinstance(value, int) and (value < 0 or value in _INTEGER_MAXIMA)
        remaining_count = len(pixel_counts) - len(ignored_values)
        if remaining_count > 2 and (is_no_data or value in conventional_values):
            ignored_values.append(value)
    return ignored_values


def _select_ignored_labels(named_values: Mapping[str, LabelValue]) -> list[str]:
    """Return the names in `named_values` that mark unlabelled pixels, if at least two others remain."""
    names = [
        name
        for name, value in named_values.items()
        if name.lower().strip("_") in IGNORE_KEYWORDS
        or (value in _CONVENTIONAL_IGNORE_VALUES and _VOID_LABEL_REGEX.fullmatch(name))
    ]
    return names if len(named_values) - len(names) >= 2 else []


def _has_display_levels(values: Collection[LabelValue]) -> bool:
    """Return whether `values` are three or more widely spaced grey levels, of which 255 is one."""
    levels = sorted(value for value in values if isinstance(value, int) and 0 <= value <= 255)
    return (
        len(levels) > 2
        and levels[-1] == 255
        and all(high - low >= _MIN_DISPLAY_LEVEL_GAP for low, high in pairwise(levels))
    )


def _warn_about_values(
    context: DetectionContext, summary: MaskValueSummary, ignored_values: Sequence[LabelValue]
) -> None:
    """Append a warning for the decoding of `summary`, and for each value whose role is assumed."""
    pixel_counts = summary.pixel_counts
    if threshold := summary.decoding_config.get("mask_threshold"):
        context.warnings.append(
            f"{summary.lossy_cause} The masks are read as binary: levels of at least mask_threshold="
            f"{threshold} are 255, and the others 0."
        )
    elif summary.decoding_config:
        context.warnings.append(
            f"{summary.lossy_cause} Each pixel is read as the nearest listed value, or ignored if that is "
            "ambiguous; `check` counts those. Add any class that has only thin or tiny regions."
        )
    if _has_display_levels(pixel_counts):
        context.warnings.append(
            "The grey levels are widely spaced, so 255 is a class. If a level marks unlabelled pixels, move "
            "it to `ignore`."
        )
    context.warnings.extend(
        f"{_format_value(value)} ({100 * pixel_counts[value] / pixel_counts.total():.1f}% of the pixels) "
        "usually marks unlabelled pixels, and is listed under `ignore`. If it is a class, move it to "
        "`classes`."
        for value in ignored_values
    )


def _format_value(value: LabelValue) -> int | str:
    return value if isinstance(value, str) else format_id(value)
