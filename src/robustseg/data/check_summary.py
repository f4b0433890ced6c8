"""The printed form of a `Check`: its class balance and its notes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from robustseg.errors import format_truncated_list
from robustseg.formats.bands import InputFormat, format_bands
from robustseg.formats.tables import Table

if TYPE_CHECKING:
    from robustseg.data.check import Check


def build_class_balance_table(result: Check) -> Table:
    """Return each class's pixel percentage and image count, for each split of `result`."""
    class_rows = {name: [name] for name in next(iter(result.splits.values())).pixels}
    column_names, ignored_row = [], ["ignored"]
    for split_name, split in result.splits.items():
        total_count = max(1, sum(split.pixels.values()) + split.ignored_pixels)
        column_names += [f"{split_name}: % of pixels", f"{split_name}: images"]
        for name, row in class_rows.items():
            row += [_format_pixel_fraction(split.pixels[name], total_count), f"{split.images_with[name]:,}"]
        ignored_row += [_format_pixel_fraction(split.ignored_pixels, total_count), ""]
    return Table("class", column_names, list(class_rows.values()), [ignored_row])


def iter_check_notes(result: Check) -> Iterator[str]:
    """Yield the sample counts, image sizes, intensity range, warnings and errors of `result`."""
    for name, split in result.splits.items():
        sizes = [f"{width}×{height} ({count:,})" for (height, width), count in split.sizes.most_common()]
        excluded_note = f"; {split.left_out:,} excluded or known bad" if split.left_out else ""
        yield (
            f"{name}: {split.images:,} valid pairs{excluded_note}. "
            f"Sizes: {format_truncated_list(sizes) or 'none'}."
        )
    counts = {name: split.unannotated_count for name, split in result.splits.items()}
    if None not in counts.values():
        by_split = ", ".join(f"{count:,} in '{name}'" for name, count in counts.items())
        yield f"Images without any annotation: {sum(filter(None, counts.values())):,} ({by_split})."
    yield from _iter_input_notes(result.input_format)
    yield from (f"Warning: {text}" for text in result.warnings)
    yield from (f"Error: {text}" for text in result.errors)
    if result.sheet:
        yield f"Sample overlays: {result.sheet}"
    yield f"{result.name}: errors {len(result.errors):,}, warnings {len(result.warnings):,}."


def _iter_input_notes(input_format: InputFormat) -> Iterator[str]:
    bands = input_format.bands
    if bands:
        yield f"Bands: {format_bands(bands)}."
    if not input_format.intensity_ranges:
        yield "Intensity range: 0 to 255 (8-bit images)."
    for item in input_format.intensity_ranges:
        subject = f" of band {bands[item.band_index]}" if bands and item.band_index is not None else ""
        origin = "set in dataset.yaml" if item.is_fixed else "measured; `intensity_range` overrides it"
        yield f"Intensity range{subject}: {item} ({item.sample_type} samples, {origin})."


def _format_pixel_fraction(pixel_count: int, total_count: int) -> str:
    return "<0.01" if 0 < pixel_count < total_count / 10_000 else f"{100 * pixel_count / total_count:.2f}"
