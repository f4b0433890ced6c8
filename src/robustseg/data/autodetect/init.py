"""`robustseg.init`: generates a `dataset.yaml`, with a warning for each assumption that it makes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from robustseg.data.annotations import registry
from robustseg.data.autodetect.band_layout import detect_bands
from robustseg.data.autodetect.context import DirectoryIndex
from robustseg.data.autodetect.format_selection import open_draft_dataset, select_format
from robustseg.data.autodetect.split_names import detect_split_lists
from robustseg.data.benchmarks import detect_benchmark, find_benchmark_subdirectories
from robustseg.data.dataset import Dataset, SplitIndex
from robustseg.data.file_index import get_directory
from robustseg.data.schema import DATASET_CONFIG_FILENAME, SPLIT_PLACEHOLDER, ConfigContent
from robustseg.errors import UserError, format_truncated_list
from robustseg.formats.display import Block, Displayable
from robustseg.formats.images import IMAGE_SUFFIXES
from robustseg.formats.paths import PathLike
from robustseg.formats.yaml_files import serialize_yaml

_MIN_SPLIT_DIRECTORIES = 5
_MAX_DIRECTORY_FRACTION = 0.4  # Of the samples.


@dataclass(repr=False)
class Draft(Displayable):
    """The result of `init`.

    Attributes:
        file: The generated `dataset.yaml`.
        summary: The sample count of each split, or the name of the detected benchmark.
        doubts: Warnings about assumptions that the user should confirm in `file`.
    """

    file: Path
    summary: str = ""
    doubts: list[str] = field(default_factory=list)

    def _build_blocks(self) -> list[Block]:
        return [f"Wrote {self.file}: {self.summary}", *(f"- {warning}" for warning in self.doubts)]


def init(folder: PathLike) -> Draft:
    """Detect the layout, annotation format and classes of a data set, and write its `dataset.yaml`.

    Args:
        folder: The directory that contains the images and their annotations.

    Returns:
        The path of the new file, a summary, and the warnings that are also comments in the file.

    Raises:
        UserError: `folder` already has a `dataset.yaml`, or contains no usable images and annotations.
    """
    root = Path(folder)
    config_path = root / DATASET_CONFIG_FILENAME
    if not root.is_dir():
        raise UserError(f"{root} is not a directory. Pass the one that contains the images and their labels.")
    if config_path.exists():
        raise UserError(f"{config_path} already exists, and was not changed. Move it to generate a new one.")
    warnings: list[str] = []
    if benchmark := detect_benchmark(root):
        text = serialize_yaml({"benchmark": benchmark})
        summary = f"this is the benchmark {benchmark}, which also works without a {DATASET_CONFIG_FILENAME}."
    else:
        text, summary = _generate_config(root, warnings)
    comments = "".join(f"# {' '.join(warning.splitlines())}\n" for warning in warnings)
    with config_path.open("x", encoding="utf-8") as file:
        # The file may be passed on, so its comments contain no absolute path.
        file.write(comments.replace(f"{root.absolute()}{os.sep}", "") + text)
    return Draft(config_path, summary, warnings)


def _generate_config(root: Path, warnings: list[str]) -> tuple[str, str]:
    """Return the YAML and the summary for the data set in `root`, and append to `warnings`."""
    if benchmark_directories := find_benchmark_subdirectories(root):
        names = format_truncated_list(sorted(benchmark_directories))
        warnings.append(f"These directories contain a benchmark, and are not used: {names}.")
    directory = DirectoryIndex.from_root(root, benchmark_directories)
    if not directory.image_files:
        raise UserError(f"{root} contains no images ({', '.join(IMAGE_SUFFIXES)}).")
    source_class, context, layout = select_format(directory, warnings)
    if source_class not in registry.DEFAULT_SOURCE_CLASSES.values():
        layout |= {"annotation_format": source_class.format_name}
    if SPLIT_PLACEHOLDER not in str(layout):
        layout |= detect_split_lists(directory)

    dataset = open_draft_dataset(root, source_class, context.parsed_files, layout)
    if bands := detect_bands(dataset, warnings):
        layout |= bands
        dataset = open_draft_dataset(root, source_class, context.parsed_files, layout)
    if dataset.has_automatic_split and (split_config := _detect_directory_split(dataset, warnings)):
        layout |= split_config
        dataset = open_draft_dataset(root, source_class, context.parsed_files, layout)
    indexes = {split: dataset.index_split(split) for split in dataset.list_splits()}
    warnings.extend(_iterate_index_warnings(dataset, list(indexes.values()), directory))
    samples = [sample for index in indexes.values() for sample in index.samples]
    split_sizes = ", ".join(f"{len(index.samples):,} in '{split}'" for split, index in indexes.items())
    text = serialize_yaml(layout) + source_class.generate_label_config(context, samples)
    return text, f"{len(samples):,} samples ({split_sizes})."


def _detect_directory_split(dataset: Dataset, warnings: list[str]) -> ConfigContent:
    """Return `split_by` if the automatic split of `dataset` has enough directories to keep each one whole."""
    train_groups, val_groups = (dataset.list_directory_groups(split) for split in ("train", "val"))
    groups = Counter([*train_groups, *val_groups])
    if (
        len(groups) >= _MIN_SPLIT_DIRECTORIES
        and max(groups.values()) <= _MAX_DIRECTORY_FRACTION * groups.total()
    ):
        return {"split_by": "directory"} if max(groups.values()) > 1 else {}
    if len(groups) > 1 and (divided := sorted({*train_groups} & {*val_groups})):
        warnings.append(
            f"The directory '{divided[0]}' has images in both 'train' and 'val'. If it is one site or "
            "patient, set `split_by: directory`, or list the directories of each split under `splits`."
        )
    return {}


def _iterate_index_warnings(
    dataset: Dataset, indexes: Sequence[SplitIndex], directory: DirectoryIndex
) -> Iterator[str]:
    """Yield warnings for an automatic split, for errors in `indexes`, and for unused files in `directory`."""
    if dataset.has_automatic_split:
        unit = ", in whole directories" if dataset.config.split_by == "directory" else ""
        yield (
            f"No splits were found, so the last 20% of the samples, sorted by name, are 'val'{unit}. Change "
            "`val_share`, or name list files under `splits`."
        )
    elif dataset.list_splits() == ["train", "test"]:
        yield (
            "There is no 'val' split, so training is not validated. Score the model with "
            "`robustseg evaluate --split test` or, to validate on those images, "
            "name their directory as `val` under `splits`."
        )
    if errors := [error for index in indexes for error in index.errors]:
        yield f"Some files cannot be paired; `check` reports them. {errors[0]}"
    samples = [sample for index in indexes for sample in index.samples]
    used_paths = {path for sample in samples for path in (sample.image, *sample.annotation.list_files())}
    unused_counts = Counter(
        get_directory(file) or "."
        for file in directory.image_files
        if directory.root / file not in used_paths
    )
    if unused_counts:
        locations = [f"{count:,} in {name}" for name, count in unused_counts.most_common()]
        yield f"These images are in no split, and will not be used: {format_truncated_list(locations)}."
