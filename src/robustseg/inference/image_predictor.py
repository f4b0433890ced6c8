"""Prediction for image files, including multi-page images."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

from robustseg.formats.images import iter_readable_pages
from robustseg.inference.frame_predictor import Frame, FramePredictor
from robustseg.inference.inputs import InputFile
from robustseg.inference.manifest import ResultKey
from robustseg.inference.model import Model
from robustseg.inference.output_directory import OutputDirectory
from robustseg.inference.writers import OverlayWriter, ResultWriter
from robustseg.system.console import track_progress


class ImagePredictor(FramePredictor):
    """Writes the results of each page of an image file, including an overlay image."""

    def __init__(
        self, model: Model, directory: OutputDirectory, extra_writers: Sequence[ResultWriter]
    ) -> None:
        super().__init__(model, directory, [*extra_writers, OverlayWriter(model)])

    def list_result_keys(self, file: InputFile) -> list[ResultKey]:
        frame_names = [file.get_frame_name(page.index) for page in file.pages]
        return [writer.get_key(frame_name) for frame_name in frame_names for writer in self._writers]

    def predict_files(self, files: Sequence[InputFile], errors: list[str]) -> int:
        unread_pages = {
            page: (file, writers)
            for file in track_progress(files, "Checking results", len(files))
            for page in file.pages
            if (writers := self._find_pending_writers(file, page.index))
        }
        pages = list(unread_pages)

        def read_frames() -> Iterator[Frame]:
            for page, rgb in iter_readable_pages(pages, errors, self._model.input_format):
                file, writers = unread_pages.pop(page)
                yield Frame(file, page.index, rgb, writers)

        with closing(self._predict_frames(read_frames())) as results:
            deque(track_progress(results, "Predicting", len(pages)), maxlen=0)
        completed_files = [file for file in files if not any(page in unread_pages for page in file.pages)]
        for file in completed_files:
            self._directory.remove_stale_results(file.source)
        return len(completed_files)
