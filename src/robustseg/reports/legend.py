"""Display names for models and colours for classes, for output that shows several models together."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from robustseg.data.dataset import Dataset
from robustseg.data.subsampling import subsample_evenly
from robustseg.formats.colors import get_default_color
from robustseg.formats.metadata import BEST_MODEL_DIRECTORY, FINAL_MODEL_DIRECTORY, ROW_FILE, RUN_FILE
from robustseg.inference.model import Model

_MAX_NAME_COMPONENTS = 3
_MAX_PALETTE_MASKS = 20


def get_display_names(model_paths: Sequence[Path]) -> list[str]:
    """Return the shortest unique suffix of each of `model_paths` or, if there is none, a numbered name."""
    component_lists = [_get_name_components(path.resolve()) for path in model_paths]

    def find_unique_name(number: int, components: tuple[str, ...]) -> str:
        for length in range(1, _MAX_NAME_COMPONENTS + 1):
            if sum(other[-length:] == components[-length:] for other in component_lists) == 1:
                return "/".join(components[-length:])
        return f"{components[-1]} ({number})"

    return [find_unique_name(number, components) for number, components in enumerate(component_lists, 1)]


def assign_class_colors(
    models: Sequence[Model],
    class_map: Mapping[str, str],
    extra_classes: Iterable[str] = (),
    datasets: Sequence[Dataset] = (),
) -> dict[str, str]:
    """Return a colour for each class of `models`, renamed by `class_map`, and for each of `extra_classes`.

    A class takes the first colour that one of `datasets` defines or, failing that, a model stores, for it or
    for a class merged into it. If an earlier data set or model has assigned that colour to another class, it
    takes an unused default colour.
    """
    colors: dict[str, str] = {}

    def find_unused_color() -> str:
        used_colors = set(colors.values())
        return min(map(get_default_color, range(256)), key=used_colors.__contains__)

    palettes = [
        *map(_read_defined_colors, datasets),
        *(dict(zip(model.classes, model.colours, strict=True)) for model in models),
    ]
    for palette in palettes:
        is_first_palette = not colors
        for original_name, color in palette.items():
            if (name := class_map.get(original_name, original_name)) not in colors:
                has_conflict = not is_first_palette and color in colors.values()
                colors[name] = find_unused_color() if has_conflict else color
    for name in extra_classes:
        if name not in colors:
            colors[name] = find_unused_color()
    return colors


def _read_defined_colors(dataset: Dataset) -> dict[str, str]:
    """Return the colours that `dataset` defines: in its config, as mask values, or in its masks' palettes."""
    mapping, palette = dataset.label_mapping, dict[int, int]()
    if dataset.config.masks:
        for sample in subsample_evenly(dataset.list_samples("val"), _MAX_PALETTE_MASKS):
            sample.read_mask(None, palette)
    palette_colors = {mapping.get_class_index(value): f"#{rgb:06x}" for value, rgb in palette.items()}
    colors = {
        name: dataset.config.colours.get(name) or mapping.get_mask_color(index) or palette_colors.get(index)
        for index, name in enumerate(dataset.classes)
    }
    return {name: color for name, color in colors.items() if color}


def _get_name_components(path: Path) -> tuple[str, ...]:
    """Return the components of `path`, with a run's model named after the run and its study variant."""
    if path.name == BEST_MODEL_DIRECTORY and (path.parent / RUN_FILE).is_file():
        *parent_names, run_name = _get_name_components(path.parent)
        return (*parent_names, f"{run_name}/{BEST_MODEL_DIRECTORY}")
    path = path.parent if path.name == FINAL_MODEL_DIRECTORY else path
    if (variant_name_file := path.parent / ROW_FILE).is_file():
        return (*path.parent.parts[1:], f"{variant_name_file.read_text(encoding='utf-8')}, {path.name}")
    return path.parts[1:] or (
        FINAL_MODEL_DIRECTORY,
    )  # Without the root, so that no name is an absolute path.
