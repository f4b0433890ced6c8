"""Sampling the frames of videos into the cache directory, where training reads them in any order."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from robustseg.data.hashing import hash_file_cached
from robustseg.data.scan import get_cache_directory
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError
from robustseg.formats.atomic import atomic_write
from robustseg.formats.sizes import Size
from robustseg.formats.video import VideoReader
from robustseg.system.console import track_progress

logger = logging.getLogger(__name__)

MAX_FRAME_COUNT = 500  # Over all videos. Consecutive frames are highly redundant.
_JPEG_QUALITY = 95  # Without chroma subsampling, so that the loss is far below that of the video's codec.


class VideoFrame(NamedTuple):
    """The frame of `video` that `predict` numbers `frame_index`, stored as the image `file`."""

    video: Path
    frame_index: int
    file: Path

    def read_size(self) -> Size:
        """Return the frame's height and width, from the header of `file`."""
        with Image.open(self.file) as image:
            return image.height, image.width


def sample_video_frames(videos: Sequence[Path]) -> list[VideoFrame]:
    """Return about `MAX_FRAME_COUNT` evenly spaced frames of `videos`, and at least one of each.

    A video is decoded only if the cache lacks its frames. Raises UserError if it has no readable frame.
    """
    readers = [VideoReader(video) for video in videos]
    sampled_fraction = min(1, MAX_FRAME_COUNT / max(1, sum(reader.packet_count for reader in readers)))
    frames = []
    for reader in readers:
        frame_count = math.ceil(sampled_fraction * reader.packet_count)
        directory = get_cache_directory() / "frames" / f"{hash_file_cached(reader.path)[:32]}-{frame_count}"
        if not any(directory.glob("*.jpg")):
            _write_frames(reader, frame_count, directory)
        frames += sorted(VideoFrame(reader.path, int(file.stem), file) for file in directory.glob("*.jpg"))
    return frames


def _write_frames(reader: VideoReader, frame_count: int, directory: Path) -> None:
    """Write `frame_count` evenly spaced frames of `reader` to `directory`, one frame in memory at a time."""
    if not os.access(next(path for path in directory.absolute().parents if path.exists()), os.W_OK):
        raise UserError(
            f"The frames of {reader.path} cannot be cached in {directory.parent}. "
            "Set the environment variable ROBUSTSEG_CACHE to a writable directory."
        )
    positions = set(subsample_evenly(range(reader.packet_count), frame_count))
    frames = track_progress(reader.decode_frames(), f"Sampling {reader.path.name}", reader.packet_count)
    with atomic_write(directory) as temp_directory:
        temp_directory.mkdir()
        for position, (frame_index, rgb) in enumerate(frames):
            if position in positions:
                file = temp_directory / f"{frame_index:06}.jpg"
                Image.fromarray(rgb).save(file, quality=_JPEG_QUALITY, subsampling=0)
        try:
            reader.check_frames()
        except UserError:
            if not any(temp_directory.iterdir()):
                raise
            logger.warning(f"Warning: {reader.path} has damaged or missing frames. The others are used.")
