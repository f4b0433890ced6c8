"""Prediction for video files. An interrupted video resumes from the masks that were written."""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain, groupby, starmap
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from robustseg.data.annotations.masks import MaskWriter
from robustseg.errors import UserError
from robustseg.formats.bands import select_bands
from robustseg.formats.colors import overlay_mask
from robustseg.formats.images import Pixels
from robustseg.formats.provenance import MODEL_LABELLED_TAG
from robustseg.formats.sizes import get_size, limit_size, resize_image
from robustseg.formats.video import VideoReader
from robustseg.formats.video_encoding import encode_video
from robustseg.inference.frame_predictor import Frame, FramePredictor
from robustseg.inference.inputs import FRAME_INDEX_DIGITS, InputFile
from robustseg.inference.manifest import ResultKey
from robustseg.inference.output_directory import ResultState
from robustseg.inference.writers import OverlayWriter
from robustseg.system.console import track_progress
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

logger = logging.getLogger(__name__)

_MAX_OVERLAY_PIXELS = 1280 * 720  # Encoding takes longer than a small model's inference.


class VideoPredictor(FramePredictor):
    """Writes the results of each frame of a video, and one overlay video."""

    def list_result_keys(self, file: InputFile) -> list[ResultKey]:
        # The frame indices are unknown until the video is decoded, so every existing frame file is included.
        keys = [_get_overlay_key(file)]
        for writer in self._writers:
            keys.append(first_key := writer.get_key(file.get_frame_name(0)))
            if first_key.entry_name is None:
                first_path = self._directory.path / first_key.path
                paths = first_path.parent.glob(f"{'[0-9]' * FRAME_INDEX_DIGITS}*{first_path.suffix}")
                frame_indices = [int(path.stem) for path in paths if path.stem.isdecimal()]
                keys += [writer.get_key(file.get_frame_name(index)) for index in frame_indices]
        return keys

    def predict_files(self, files: Sequence[InputFile], errors: list[str]) -> int:
        completed_count = 0
        for file in files:
            try:
                if not self._is_complete(file):
                    self._predict_video(file)
                completed_count += 1
            except UserError as error:
                errors.append(str(error))
        return completed_count

    def _is_complete(self, file: InputFile) -> bool:
        if not self._directory.is_complete(_get_overlay_key(file), file.source):
            return False
        paths = [PurePosixPath(key.path) for key in self._directory.list_recorded_keys(file.source.stem)]
        mask_directory = PurePosixPath(MaskWriter.directory, file.source.stem)
        frame_indices = [int(path.stem) for path in paths if path.parent == mask_directory]
        return not any(self._find_pending_writers(file, index) for index in frame_indices)

    def _predict_video(self, file: InputFile) -> None:
        video = VideoReader(file.path)
        with closing(video.decode_frames()) as decoded_frames:
            if (first_frame := next(decoded_frames, None)) is not None:
                with closing(
                    self._read_or_predict_masks(file, chain([first_frame], decoded_frames))
                ) as results:
                    tracked_results = track_progress(
                        results, f"Predicting {file.path.name}", video.packet_count
                    )
                    self._write_overlay_video(file, tracked_results, video.timing.frame_rate)
                self._directory.remove_stale_results(file.source)
        if message := video.check_frames():
            logger.info(message)
        self._directory.mark_complete(_get_overlay_key(file))

    def _read_or_predict_masks(
        self, file: InputFile, decoded_frames: Iterable[tuple[int, Pixels]]
    ) -> Generator[tuple[Frame, Pixels]]:
        """Yield each frame with its mask, which is read from the output directory if it is current there."""
        self._model, input_format = self._model.bind_inputs(), self._model.input_format

        def create_frame(index: int, rgb: Pixels) -> Frame:
            rgb = input_format.convert_samples(select_bands(rgb, input_format.bands, file.path))
            self._model.select_resize(rgb)  # The first frames decide, even if their masks exist already.
            return Frame(file, index, rgb, self._find_pending_writers(file, index))

        def get_mask_key(frame: Frame) -> ResultKey:
            return self._mask_writer.get_key(file.get_frame_name(frame.frame_index))

        def has_current_results(frame: Frame) -> bool:
            return not frame.pending_writers and (
                self._directory.get_state(get_mask_key(frame), file.source) is ResultState.CURRENT
            )

        for is_current, group in groupby(starmap(create_frame, decoded_frames), has_current_results):
            if not is_current:
                yield from self._predict_frames(group)
                continue
            for frame in group:
                with Image.open(self._directory.path / get_mask_key(frame).path) as mask:
                    yield frame, np.asarray(mask)

    def _write_overlay_video(
        self, file: InputFile, results: Iterable[tuple[Frame, Pixels]], frame_rate: float
    ) -> None:
        """Encode `results` as the overlay of `file`. They are consumed even if it is current or edited."""

        def draw_overlay(result: tuple[Frame, Pixels]) -> tuple[int, Pixels]:
            frame, mask = result
            size = limit_size(get_size(mask), _MAX_OVERLAY_PIXELS)
            return frame.frame_index or 0, resize_image(
                overlay_mask(frame.rgb, mask, self._model.colours, self._model.classes), size
            )

        key = _get_overlay_key(file)
        if not self._directory.is_missing_or_stale(key, file.source):
            deque(results, maxlen=0)
            return
        with (
            self._directory.write_file_atomically(key, file.source) as temp_path,
            closing(map_prefetched(draw_overlay, results, IO_THREAD_COUNT)) as overlays,
        ):
            encode_video(temp_path, overlays, frame_rate, MODEL_LABELLED_TAG)


def _get_overlay_key(file: InputFile) -> ResultKey:
    return ResultKey(f"{OverlayWriter.directory}/{file.source.stem}.mp4")
