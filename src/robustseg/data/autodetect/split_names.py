"""Detecting splits from the names of directories and files."""

import re
from collections.abc import Collection
from pathlib import Path

from robustseg.data.autodetect.context import DirectoryIndex
from robustseg.data.schema import (
    CLASS_PLACEHOLDER,
    SPLIT_ALIAS_PATTERN,
    SPLIT_ALIASES,
    SPLIT_PLACEHOLDER,
    STANDARD_SPLITS,
    ConfigContent,
)

_SPLIT_ALIAS_REGEX = re.compile(
    rf"(?<![a-z])({SPLIT_ALIAS_PATTERN})(?=annot|mask|label|im|[^a-z]|$)", re.IGNORECASE
)


def parametrize_split(path: str) -> tuple[str, str | None]:
    """Return `path` with its first split alias, such as "valid", replaced by `{split}`, and that alias."""
    if (first_match := _SPLIT_ALIAS_REGEX.search(path)) is None:
        return path, None
    alias = first_match[0]
    return _SPLIT_ALIAS_REGEX.sub(
        lambda match: SPLIT_PLACEHOLDER if match[0] == alias else match[0], path
    ), alias


def find_split_directories(paths: Collection[str], pattern: str) -> dict[str, str]:
    """Return, by split, the text that replaces `{split}` in those `paths` that start with `pattern`."""
    prefix_regex = (
        re.escape(pattern)
        .replace(re.escape(SPLIT_PLACEHOLDER), f"({SPLIT_ALIAS_PATTERN})")
        .replace(r"\*", "[^/]*")
    )
    regex = re.compile(prefix_regex + "(/|$)", re.IGNORECASE)
    aliases = {_get_standard_split(match[1]): match[1] for path in paths if (match := regex.match(path))}
    return {split: aliases[split] for split in STANDARD_SPLITS if split in aliases}


def build_split_config(paths: Collection[str], pattern: str) -> ConfigContent:
    """Return the `splits` key for the `paths` that match `pattern`; empty if they use the standard names."""
    aliases = find_split_directories(paths, pattern) if SPLIT_PLACEHOLDER in pattern else {}
    return {"splits": aliases} if any(split != alias for split, alias in aliases.items()) else {}


def add_split_keys(layout: ConfigContent, directories: Collection[str]) -> ConfigContent:
    """Return the mask `layout` with its `splits` key among `directories`.

    A suffix that contains a split's name, such as "_training", becomes a list with that of each split.
    """
    pattern = layout["masks" if SPLIT_PLACEHOLDER in layout["masks"] else "images"]
    if SPLIT_PLACEHOLDER not in pattern:
        return layout
    pattern = pattern.replace(CLASS_PLACEHOLDER, "*")
    content, aliases = dict(layout), find_split_directories(directories, pattern).values()
    for key, suffix in layout.items():
        if key.endswith("_suffix") and isinstance(suffix, str):
            template, alias = parametrize_split(suffix)
            if alias in aliases:
                content[key] = [template.replace(SPLIT_PLACEHOLDER, name) for name in aliases]
    return content | build_split_config(directories, pattern)


def detect_split_lists(directory: DirectoryIndex) -> ConfigContent:
    """Return the `splits` key for the list files in `directory`; empty without both "train" and "val"."""
    list_files: dict[str, str] = {}
    image_stems = {Path(file).stem for file in directory.image_files}  # As YOLO's label files have.
    # Pascal VOC has lists for several tasks.
    for name in sorted(
        directory.find_files((".txt", ".csv")), key=lambda name: ("Segmentation/" not in name, len(name))
    ):
        if (stem := Path(name).stem) not in image_stems and (alias := parametrize_split(stem)[1]):
            list_files.setdefault(_get_standard_split(alias), name)
    if not {"train", "val"} <= list_files.keys():
        return {}
    return {"splits": {split: list_files[split] for split in STANDARD_SPLITS if split in list_files}}


def _get_standard_split(alias: str) -> str:
    return next(split for split, aliases in SPLIT_ALIASES.items() if alias.lower() in aliases)
