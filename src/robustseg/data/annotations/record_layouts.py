"""Detecting `images`, `annotations` and `splits` for the export of a labelling tool."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath

from robustseg.data.autodetect.context import DetectionContext
from robustseg.data.autodetect.split_names import (
    build_split_config,
    find_split_directories,
    parametrize_split,
)
from robustseg.data.file_index import get_basename, get_directory, strip_image_extension
from robustseg.data.schema import SPLIT_PLACEHOLDER, ConfigContent
from robustseg.data.subsampling import subsample_evenly

DETECTION_SAMPLE_COUNT = 50  # The number of locations, and of images in each, that `init` searches for.

_DERIVED_DIRECTORY_REGEX = re.compile("mask|overlay|confidence|segmentation|vi[sz]ual", re.IGNORECASE)


def detect_record_layout(
    context: DetectionContext,
    names_by_location: Mapping[str, Sequence[str]],
    annotation_files: Collection[str],
) -> ConfigContent | None:
    """Return the config keys that locate the annotations and their images, or None if no image is found.

    `names_by_location` has some image names for each annotation file or directory. `annotation_files` are all
    files with the format's suffix. If images are missing, a message is appended to `context.file_errors`.
    """
    if not names_by_location:
        return None
    root, image_files = context.directory.root, context.directory.image_files
    files_by_stem = defaultdict(list)
    for file in image_files:
        files_by_stem[_get_stem(file)].append(file)
    pairs = {
        (location, get_directory(max(candidates, key=partial(_rank_image, location=location, name=name))))
        for location in subsample_evenly(list(names_by_location), DETECTION_SAMPLE_COUNT)
        for name in names_by_location[location]
        if (candidates := files_by_stem.get(_get_stem(name)))
    }
    if not pairs:
        location, names = next(iter(names_by_location.items()))
        context.file_errors.append(
            f"{root / location} labels images such as {names[0]}, which are not in {root}. "
            "Pass a directory that contains both."
        )
        return None
    images = merge_directories({directory for _, directory in pairs}, image_files)
    annotations = merge_directories({location for location, _ in pairs}, annotation_files)
    if SPLIT_PLACEHOLDER in annotations:
        splits = build_split_config(annotation_files, annotations)
    else:
        splits = build_split_config(image_files, images)
    return {"images": images, "annotations": annotations} | splits


def merge_paths(paths: Collection[str], files: Collection[str]) -> str:
    """Return one pattern that matches all `paths`, with `*` for each component in which they differ.

    The name of a split becomes `{split}` if that pattern matches `files` of several splits.
    """
    patterns = {parametrize_split(path)[0] for path in paths}
    if len(patterns) > 1 and not all(SPLIT_PLACEHOLDER in pattern for pattern in patterns):
        patterns = set(paths)
    pattern = _insert_wildcards(patterns)
    has_splits = SPLIT_PLACEHOLDER in pattern and len(find_split_directories(files, pattern)) > 1
    return pattern if has_splits else _insert_wildcards(paths)


def merge_directories(directories: Collection[str], files: Collection[str]) -> str:
    """Return `merge_paths(directories, files)` without trailing wildcards, since a search is recursive."""
    return re.sub(r"(^|/)\*(/\*)*$", "", merge_paths(directories, files)) or "."


def _insert_wildcards(paths: Collection[str]) -> str:
    components = [path.split("/") for path in paths]
    if len({len(parts) for parts in components}) > 1:
        return "/".join([*PurePosixPath(posixpath.commonpath(list(paths))).parts, "*"])
    return "/".join(names[0] if len(set(names)) == 1 else "*" for names in zip(*components, strict=True))


def _get_stem(name: str) -> str:
    return strip_image_extension(get_basename(name.replace("\\", "/")))


def _rank_image(file: str, location: str, name: str) -> tuple[int, ...]:
    """Return a key that is largest for the `file` that `name`, in `location`, most likely refers to."""
    directory = get_directory(file)
    shared_names = {*PurePosixPath(directory).parts} & {*PurePosixPath(location, name.lstrip("/")).parts}
    return (
        -len(_DERIVED_DIRECTORY_REGEX.findall(directory)),
        parametrize_split(directory)[1] == parametrize_split(f"{location}/{get_directory(name)}")[1],
        "image" in directory.lower(),
        len(shared_names),
        get_basename(file) == get_basename(name),
    )
