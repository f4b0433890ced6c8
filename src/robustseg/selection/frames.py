"""The images, pages and video frames of some input files, as one sequence that is decoded on demand."""

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from robustseg.data.subsampling import subsample_evenly
from robustseg.data.unlabelled import find_selection_directories
from robustseg.errors import UserError, combine_errors
from robustseg.formats.bands import InputFormat, select_bands
from robustseg.formats.images import Pixels, iter_readable_pages, list_pages
from robustseg.formats.paths import PathLike
from robustseg.formats.video import VideoReader
from robustseg.inference.inputs import InputFile, scan_inputs
from robustseg.inference.model import Model

logger = logging.getLogger(__name__)

# The SHA-256 of a file, and a page or frame index. It identifies a frame even if its file is renamed.
type FrameKey = tuple[str, int | None]

_MIN_VIDEO_CANDIDATES, _VIDEO_CANDIDATES_PER_SELECTION = 500, 20


class PoolFrame(NamedTuple):
    """A decoded image, page, raster window or video frame of `file`."""

    position: int  # In its `FramePool`.
    file: InputFile
    frame_index: int | None  # None for a single image.
    pixels: Pixels  # In the pool's input format.
    video_rgb: Pixels | None = None  # A video frame as it was decoded.

    @property
    def name(self) -> str:
        """The file's path relative to its input directory, followed by `[frame_index]` if there is one."""
        return _format_frame_name(self.file, self.frame_index)


class FramePool:
    """The frames of `inputs`, in `input_format`. Each has a position: first all images, and then each video.

    Frames whose keys are in `excluded_keys` have a position, but are never yielded. Results of `predict` in
    `output_directory`, and earlier selections below an input directory, are not inputs.

    Attributes:
        frame_count: The number of positions. It includes video frames that turn out to be undecodable.
        excluded_count: The number of those that are in `excluded_keys`.
        errors: The messages for the files that could not be read so far.
        unreadable_names: The names of the images and videos among them that could not be decoded.
    """

    def __init__(
        self,
        inputs: Sequence[PathLike],
        output_directory: Path,
        input_format: InputFormat,
        excluded_keys: Collection[FrameKey] = (),
    ) -> None:
        self._input_format, self._excluded_keys = input_format, frozenset(excluded_keys)
        bands = input_format.bands
        files, self.errors = _scan_unlabeled_files([Path(path) for path in inputs], output_directory, bands)
        self.unreadable_names: list[str] = []
        # Unlike `file.pages`, this splits a large raster into windows that a person can label.
        self._pages = [(file, page) for file in files if file.pages for page in list_pages(file.path, bands)]
        self._videos: list[tuple[InputFile, VideoReader, range]] = []
        self.frame_count = len(self._pages)
        for file in (file for file in files if file.is_video):
            try:
                video = VideoReader(file.path)
            except UserError as error:
                self._record_video_error(file, error)
                continue
            self._videos.append((file, video, range(self.frame_count, self.frame_count + video.packet_count)))
            self.frame_count += video.packet_count
        if not self.frame_count:
            raise combine_errors(self.errors or [f"{inputs[0]} has no frames. Pass other images or videos."])
        digests = {file.source.digest for file in files}
        self.excluded_count = sum(digest in digests for digest, _ in self._excluded_keys)

    def bind_model(self, model: Model) -> Model:
        """Return a copy of `model` that keeps one input pixel count for each frame size in this pool."""
        return model.bind_inputs([partial(page.read, self._input_format) for _, page in self._pages])

    def list_candidates(self, count: int, limit: int | None) -> list[int]:
        """Return the ascending positions of the frames to score, in order to select `count` of them.

        These are `limit` evenly spaced frames or, by default, all images and a sample of the video frames.
        """
        if limit is not None:
            return subsample_evenly(range(self.frame_count), limit)
        page_count = len(self._pages)
        video_limit = max(_MIN_VIDEO_CANDIDATES, _VIDEO_CANDIDATES_PER_SELECTION * count)
        video_positions = range(page_count, self.frame_count)
        return [*range(page_count), *subsample_evenly(video_positions, video_limit + self.excluded_count)]

    def iter_frames(self, positions: Iterable[int]) -> Iterator[PoolFrame]:
        """Yield the readable frames at `positions`, in ascending order."""
        ordered = sorted(positions)

        def get_positions_in(span: range) -> list[int]:
            return ordered[bisect_left(ordered, span.start) : bisect_left(ordered, span.stop)]

        yield from self._iter_pages(get_positions_in(range(len(self._pages))))
        for file, video, span in self._videos:
            if video_positions := set(get_positions_in(span)):
                yield from self._iter_video_frames(file, video, span.start, video_positions)

    def iter_first_frames(self, positions: Iterable[int], count: int) -> Iterator[PoolFrame]:
        """Yield, in any order, the first `count` frames at `positions` that are readable and not excluded."""
        remaining_positions = iter(positions)
        while batch := list(islice(remaining_positions, count)):
            for frame in self.iter_frames(batch):
                count -= 1
                yield frame

    def log_errors(self) -> None:
        """Log a warning that lists `errors`, if there are any."""
        if self.errors:
            logger.warning(f"Warning: unreadable frames were skipped. {combine_errors(self.errors)}")

    def _iter_pages(self, positions: Sequence[int]) -> Iterator[PoolFrame]:
        unread_pages = {}
        for position in positions:
            file, page = self._pages[position]
            if (file.source.digest, page.index) not in self._excluded_keys:
                unread_pages[page] = position, file
        for page, pixels in iter_readable_pages(list(unread_pages), self.errors, self._input_format):
            position, file = unread_pages.pop(page)
            yield PoolFrame(position, file, page.index, pixels)
        self.unreadable_names += [
            _format_frame_name(file, page.index) for page, (_, file) in unread_pages.items()
        ]

    def _iter_video_frames(
        self, file: InputFile, video: VideoReader, first_position: int, positions: Collection[int]
    ) -> Iterator[PoolFrame]:
        """Decode `video` from its start, since seeking is not frame-accurate in every container."""
        input_format, last_position = self._input_format, max(positions)
        try:
            with closing(video.decode_frames()) as frames:
                for position, (index, rgb) in enumerate(frames, first_position):
                    if position in positions and (file.source.digest, index) not in self._excluded_keys:
                        pixels = input_format.convert_samples(
                            select_bands(rgb, input_format.bands, file.path)
                        )
                        yield PoolFrame(position, file, index, pixels, rgb)
                    if position == last_position:
                        return
            video.check_frames()
        except UserError as error:
            self._record_video_error(file, error)

    def _record_video_error(self, file: InputFile, error: UserError) -> None:
        self.errors.append(str(error))
        self.unreadable_names.append(file.name)


def _format_frame_name(file: InputFile, frame_index: int | None) -> str:
    return file.name if frame_index is None else f"{file.name}[{frame_index}]"


def _scan_unlabeled_files(
    paths: Sequence[Path], output_directory: Path, bands: Sequence[int] | None
) -> tuple[list[InputFile], list[str]]:
    """Return the result of `scan_inputs`, without the files of earlier selections below `paths`."""
    selection_directories = set[Path]().union(*map(find_selection_directories, filter(Path.is_dir, paths)))
    files, errors = scan_inputs(paths, output_directory, bands)
    if selection_directories:
        files = [file for file in files if selection_directories.isdisjoint(file.path.resolve().parents)]
    return files, errors
