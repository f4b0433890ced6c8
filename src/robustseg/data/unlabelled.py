"""Unlabelled data: a directory of images and videos, or one such file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robustseg.data.benchmarks import detect_benchmark
from robustseg.data.hashing import hash_file_cached, hash_page
from robustseg.data.schema import DATASET_CONFIG_FILENAME, SPLIT_ALIAS_PATTERN
from robustseg.data.video_frames import VideoFrame
from robustseg.errors import UserError, format_argument, format_truncated_list
from robustseg.formats.bands import RGB_FORMAT, InputFormat
from robustseg.formats.images import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    ImagePage,
    Pixels,
    find_images,
)
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.selection import SELECTION_FILENAME
from robustseg.formats.sizes import Size, get_size
from robustseg.formats.video import UNSUPPORTED_VIDEO_SUFFIXES, VIDEO_SUFFIXES

_GENERIC_NAME_REGEX = re.compile(f"images?|imgs?|frames|rgb|{SPLIT_ALIAS_PATTERN}", re.IGNORECASE)
_HOME_PARENTS = (Path("/home"), Path("/Users"), Path("C:/Users"))


@dataclass(frozen=True, eq=False)
class UnlabelledSample:
    """An image that a data loader reads like a `Sample`."""

    page: ImagePage
    size: Size
    classes: list[str]
    frame: VideoFrame | None = None  # Set if `page` is a copy of a video frame.
    # For a fixed pixel pitch: the image is resized by the same factor as a labelled one of this pixel count.
    reference_pixel_count: float | None = None

    def read(self, input_format: InputFormat = RGB_FORMAT) -> tuple[Pixels, Pixels]:
        """Return the image in `input_format`, and a mask filled with IGNORE_INDEX."""
        rgb = self.page.read(input_format)
        return rgb, np.full(get_size(rgb), IGNORE_INDEX, np.uint8)

    def list_hashes(self) -> list[str]:
        """Return the hashes by which a model records this image. A frame has its video's hash too."""
        if not self.frame:
            return [hash_page(self.page)]
        video, frame_index, _ = self.frame
        return [hash_file_cached(video), hash_page(ImagePage(video, frame_index))]


def find_unlabelled_files(path: Path) -> list[Path]:
    """Return the images and the videos in `path`, the value of `unlabelled`.

    Raises UserError if it is a labelled data set, has files in unsupported formats, or has no such file.
    """
    suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES
    unsupported_suffixes = UNSUPPORTED_IMAGE_SUFFIXES + UNSUPPORTED_VIDEO_SUFFIXES
    argument = format_argument("unlabelled")
    if path.is_file() and path.name.lower().endswith(suffixes):
        return [path]
    if not path.is_dir():
        reason = "is not a directory or a supported file" if path.exists() else "does not exist"
        raise UserError(f"{argument} is {path}, which {reason}. Pass a directory of images or videos.")
    selection_directories = find_selection_directories(path)
    if unsupported := find_images(path, unsupported_suffixes):
        raise UserError(
            f"{path} contains images or videos in unsupported formats: {format_truncated_list(unsupported)}. "
            "Convert or move them."
        )
    files = [path / name for name in find_images(path, suffixes)]
    if selection_directories:
        files = [file for file in files if selection_directories.isdisjoint(file.resolve().parents)]
    if not files:
        raise UserError(f"{path} contains no images or videos ({', '.join(suffixes)}). Check {argument}.")
    return files


def find_selection_directories(directory: Path) -> set[Path]:
    """Return the resolved outputs of `select` below `directory`, whose masks are not unlabelled images.

    Raises UserError if `directory` itself is a data set.
    """
    if (directory / DATASET_CONFIG_FILENAME).is_file() or detect_benchmark(directory):
        raise UserError(
            f"{directory} is a data set, whose masks would be read as images. "
            "Pass the directory of its images."
        )
    json_paths = (directory / name for name in find_images(directory, (SELECTION_FILENAME,)))
    return {path.parent.resolve() for path in json_paths if path.with_name(DATASET_CONFIG_FILENAME).is_file()}


def get_directory_display_name(directory: Path) -> str:
    """Return the name of `directory`, preceded by parents up to the first whose name is not generic.

    For example, it is "night/images" for "/data/night/images". It never includes a home directory.
    """
    path = directory.expanduser().resolve()
    base = path.parent
    while _GENERIC_NAME_REGEX.fullmatch(path.relative_to(base).parts[0] if path.name else ""):
        if base in (Path.home(), base.parent) or base.parent in _HOME_PARENTS:
            break
        base = base.parent
    return os.fsencode(path.relative_to(base).as_posix()).decode(errors="replace")


def get_target_name(target: object) -> str:
    """Return `target`, an objective's `adapts_to`, as text. An absolute path becomes its display name."""
    return get_directory_display_name(path) if (path := Path(str(target))).is_absolute() else str(target)
