"""The part of `predict` that images and videos share: inference on decoded frames, and writing results."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from robustseg.data.annotations.masks import MaskWriter
from robustseg.formats.images import ImagePage, Pixels
from robustseg.inference.inputs import InputFile
from robustseg.inference.manifest import ResultKey
from robustseg.inference.model import Model
from robustseg.inference.output_directory import OutputDirectory
from robustseg.inference.postprocess import Prediction
from robustseg.inference.writers import AnnotationWriterAdapter, FrameResult, ResultWriter
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched


class Frame(NamedTuple):
    """A decoded image, page or video frame of `file`."""

    file: InputFile
    frame_index: int | None  # None for a single image.
    rgb: Pixels
    pending_writers: dict[ResultKey, ResultWriter]  # The writers of the results that are missing or stale.


class FramePredictor(ABC):
    """Runs `model` on frames, and writes their masks and the results of `extra_writers` to `directory`."""

    def __init__(
        self, model: Model, directory: OutputDirectory, extra_writers: Sequence[ResultWriter]
    ) -> None:
        self._model, self._directory = model, directory
        self._mask_writer = AnnotationWriterAdapter(MaskWriter, model)
        self._writers = [self._mask_writer, *extra_writers]

    @abstractmethod
    def list_result_keys(self, file: InputFile) -> list[ResultKey]:
        """Return the keys of the results that `predict_files` may write for `file`."""

    @abstractmethod
    def predict_files(self, files: Sequence[InputFile], errors: list[str]) -> int:
        """Write the missing and stale results of `files`, and return the number of files that are complete.

        A message is appended to `errors` for each file that cannot be read in full.
        """

    def _find_pending_writers(
        self, file: InputFile, frame_index: int | None
    ) -> dict[ResultKey, ResultWriter]:
        frame_name = file.get_frame_name(frame_index)
        writers_by_key = {writer.get_key(frame_name): writer for writer in self._writers}
        return {
            key: writer
            for key, writer in writers_by_key.items()
            if self._directory.is_missing_or_stale(key, file.source)
        }

    def _predict_frames(self, frames: Iterable[Frame]) -> Generator[tuple[Frame, Pixels]]:
        """Yield each of `frames` with its mask, in order. Threads upsample and write during inference."""

        def write_results(item: tuple[Frame, Prediction]) -> tuple[Frame, Pixels]:
            frame, prediction = item
            frame_name = frame.file.get_frame_name(frame.frame_index)
            result = FrameResult(
                frame_name,
                ImagePage(frame.file.path, frame.frame_index),
                frame.rgb,
                prediction.mask(),
                prediction,
            )
            for key, writer in frame.pending_writers.items():
                self._directory.write_result(key, frame.file.source, writer.encode_result(result))
            return frame, result.mask

        predictions = self._model.predict_stream(frames, attrgetter("rgb"))
        return map_prefetched(write_results, predictions, IO_THREAD_COUNT)
