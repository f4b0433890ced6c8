"""The input files of `predict`, and the names under which their results are written."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from robustseg.data.hashing import hash_file
from robustseg.errors import UserError, combine_errors, format_truncated_list
from robustseg.formats.images import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    ImagePage,
    find_images,
    list_pages,
)
from robustseg.formats.paths import PathLike
from robustseg.formats.video import UNSUPPORTED_VIDEO_SUFFIXES, VIDEO_SUFFIXES, is_video
from robustseg.inference.manifest import Source
from robustseg.inference.writers import FrameName, list_result_directories
from robustseg.system.console import track_progress
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

FRAME_INDEX_DIGITS = 6

_SUPPORTED_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (*UNSUPPORTED_IMAGE_SUFFIXES, *UNSUPPORTED_VIDEO_SUFFIXES)


class InputFile(NamedTuple):
    """An image or video file to predict."""

    path: Path
    name: str  # The path relative to the input directory.
    source: Source
    pages: list[ImagePage]  # Empty for a video.

    @property
    def is_video(self) -> bool:
        """Whether the file is a video, and not an image."""
        return not self.pages

    def get_frame_name(self, index: int | None) -> FrameName:
        """Return the names of the page or video frame at `index`, which is None for a single image."""
        if index is None:
            return FrameName(self.name, self.source.stem)
        stem = f"{self.source.stem}/{index:0{FRAME_INDEX_DIGITS}}"
        return FrameName(f"{stem}.png", stem)


def scan_inputs(
    inputs: Sequence[PathLike], output_directory: Path, bands: Sequence[int] | None = None
) -> tuple[list[InputFile], list[str]]:
    """Return the files in `inputs`, and an error message for each file that is unsupported or unreadable.

    The results in `output_directory` are skipped. `bands` are those that the model reads.
    """
    names = {
        file: name for path in inputs for file, name in _find_files(Path(path), output_directory).items()
    }
    if not names:
        raise UserError("inputs is empty. Pass at least one image, video or directory.")
    errors = []
    for file in [file for file in names if file.name.lower().endswith(_UNSUPPORTED_SUFFIXES)]:
        errors.append(f"{file} is not in a supported format. Convert it to PNG, TIFF or MP4, or move it.")
        del names[file]
    if _find_duplicate_names(list(names.values())):
        root = os.path.commonpath([file.parent for file in names])
        names = {file: file.relative_to(root).as_posix() for file in names}
    scans_by_file = {}
    scans = track_progress(
        map_prefetched(partial(_scan_file, bands), names, IO_THREAD_COUNT), "Scanning inputs", len(names)
    )
    for file, scan in zip(names, scans, strict=True):
        if isinstance(scan, str):
            errors.append(scan)
        else:
            scans_by_file[file] = scan
    if not scans_by_file:
        raise combine_errors(errors)
    stems = _choose_stems(names, [file for file, (_, pages) in scans_by_file.items() if len(pages) != 1])
    return [
        InputFile(file, names[file], Source(stems[file], digest), pages)
        for file, (digest, pages) in scans_by_file.items()
    ], errors


def _scan_file(bands: Sequence[int] | None, file: Path) -> tuple[str, list[ImagePage]] | str:
    """Return the file's digest and pages, or an error message."""
    try:
        return hash_file(file), [] if is_video(file) else list_pages(file, bands, split_rasters=False)
    except OSError as error:
        return f"{file} cannot be read: {error.strerror}. Replace or remove it."


def _choose_stems(names: Mapping[Path, str], sequences: Collection[Path]) -> dict[Path, str]:
    """Return each of `names` without its suffix, unless that would make two of them collide.

    `sequences` are the videos and the multi-page images.
    """
    stems = {file: name.removesuffix(file.suffix) for file, name in names.items()}
    colliding_stems = _find_duplicate_names(list(stems.values()))
    # A sequence's stem names the directory of its masks, and extracted frames often use that name too.
    directories = {
        str(parent).casefold() for stem in stems.values() for parent in PurePosixPath(stem).parents
    }
    colliding_stems |= directories & {stems[file].casefold() for file in sequences}
    stems = {
        file: names[file] if stem.casefold() in colliding_stems else stem for file, stem in stems.items()
    }
    if colliding_stems := {stem for stem, count in Counter(stems.values()).items() if count > 1}:
        raise UserError(
            f"Several images would be written as {format_truncated_list(sorted(colliding_stems))}. "
            "Rename one of them."
        )
    return stems


def _find_files(path: Path, output_directory: Path) -> dict[Path, str]:
    """Return the path relative to `path` of each image or video, by its absolute path."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Pass an image, a video or a directory of them.")
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would replace a link's name.
    if not path.is_dir():
        return {absolute_path: absolute_path.name}
    # The input directory may contain the results of an earlier call.
    result_directories = [output_directory.resolve() / name for name in list_result_directories()]
    resolved_path = absolute_path.resolve()
    skipped_prefixes = tuple(
        f"{directory.relative_to(resolved_path).as_posix()}/"
        for directory in result_directories
        if directory.is_relative_to(resolved_path)
    )
    all_names = find_images(path, _SUPPORTED_SUFFIXES + _UNSUPPORTED_SUFFIXES)
    if names := [name for name in all_names if not name.startswith(skipped_prefixes)]:
        return {absolute_path / name: name for name in names}
    raise UserError(f"{path} holds no images or videos ({', '.join(_SUPPORTED_SUFFIXES)}).")


def _find_duplicate_names(names: Sequence[str]) -> set[str]:
    """Return the case-folded `names` that occur twice. The file systems of macOS and Windows ignore case."""
    return {name for name, count in Counter(name.casefold() for name in names).items() if count > 1}
