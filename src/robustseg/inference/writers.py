"""The writers of `predict`: one for each type of result, such as masks, overlays and drift scores."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from robustseg.data.annotations.base import FileWriter, TableWriter
from robustseg.data.annotations.masks import MaskWriter
from robustseg.data.annotations.registry import get_writer_classes
from robustseg.data.street_labels import STREET_CLASSES
from robustseg.errors import UserError, format_argument, format_truncated_list, suggest_choice
from robustseg.formats.colors import overlay_mask
from robustseg.formats.geotiff import create_geotiff_mask
from robustseg.formats.images import ImagePage, Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.no_data_area import read_no_data_area
from robustseg.formats.provenance import MODEL_LABELLED_TAG, encode_png
from robustseg.formats.rasters import has_raster_grid, import_rasterio
from robustseg.formats.result_tables import DriftTable, QualityTable, ResultTable
from robustseg.formats.sizes import get_size
from robustseg.formats.video import is_video
from robustseg.inference.manifest import ResultKey
from robustseg.inference.model import Model
from robustseg.inference.postprocess import Prediction
from robustseg.inference.quality import estimate_quality


class FrameName(NamedTuple):
    """The names of an image, a page or a video frame."""

    name: str  # The key of its entries in JSON tables.
    stem: str  # The stem of its result files.


class FrameResult(NamedTuple):
    """A frame and the model's prediction for it."""

    frame_name: FrameName
    page: ImagePage  # The input file, and the index of its page or video frame.
    rgb: Pixels
    mask: Pixels
    prediction: Prediction


class ResultWriter(ABC):
    """Names and encodes one type of result of `model`. `OutputDirectory` stores the encoded value."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @abstractmethod
    def get_key(self, frame_name: FrameName) -> ResultKey:
        """Return the file, or the table entry, that holds the result for `frame_name`."""

    @abstractmethod
    def encode_result(self, result: FrameResult) -> Any:
        """Return `result` as the bytes of a file, or as the entry of a table. It must be thread-safe."""

    def encode_shared_files(self) -> dict[ResultKey, bytes]:
        """Return the content of the files that belong to no single input, such as a class list."""
        return {}

    def check_shared_files(self, output_directory: Path) -> None:
        """Raise UserError if an edit of the shared files in `output_directory` would mislabel new results."""
        return


class AnnotationWriterAdapter(ResultWriter):
    """Writes the masks of `model` in the annotation format of `writer_class`."""

    def __init__(self, writer_class: type[FileWriter | TableWriter], model: Model) -> None:
        super().__init__(model)
        self._writer = writer_class(model.classes, model.colours)

    def get_key(self, frame_name: FrameName) -> ResultKey:
        if isinstance(self._writer, TableWriter):
            return ResultKey(self._writer.filename, frame_name.name)
        return ResultKey(f"{self._writer.directory}/{frame_name.stem}{self._writer.suffix}")

    def encode_result(self, result: FrameResult) -> Any:
        return self._writer.encode_with_image(result.mask, result.frame_name.name, result.rgb)

    def encode_shared_files(self) -> dict[ResultKey, bytes]:
        return {ResultKey(path): content for path, content in self._writer.encode_shared_files().items()}

    def check_shared_files(self, output_directory: Path) -> None:
        self._writer.check_shared_files(output_directory)


class _ImageWriter(ResultWriter):
    directory: ClassVar[str]
    suffix: ClassVar[str] = ".png"

    @classmethod
    def get_stem_key(cls, stem: str) -> ResultKey:
        """Return the file that holds the result for the frame with `stem`."""
        return ResultKey(f"{cls.directory}/{stem}{cls.suffix}")

    def get_key(self, frame_name: FrameName) -> ResultKey:
        return self.get_stem_key(frame_name.stem)


class OverlayWriter(_ImageWriter):
    """Writes JPEG files that blend each image with its colourised mask."""

    directory, suffix = "overlays", ".jpg"

    def encode_result(self, result: FrameResult) -> bytes:
        return encode_overlay(overlay_mask(result.rgb, result.mask, self._model.colours, self._model.classes))


def encode_overlay(overlay: Pixels) -> bytes:
    """Return the RGB image `overlay` as a JPEG that is marked as model-labelled."""
    buffer = io.BytesIO()
    Image.fromarray(overlay).save(buffer, "JPEG", comment=MODEL_LABELLED_TAG, quality=90)
    return buffer.getvalue()


class GeoTiffWriter(_ImageWriter):
    """Writes GeoTIFF masks with the georeferencing and the no-data area of their images."""

    directory, suffix = "geotiff", ".tif"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        import_rasterio("The output format is GeoTIFF")

    def encode_result(self, result: FrameResult) -> bytes:
        model, mask = self._model, result.mask
        height, width = size = get_size(mask)
        window, raster_path = (slice(0, height), slice(0, width)), None
        if has_raster_grid(result.page.file, size):
            raster_path = result.page.file
        if not is_video(result.page.file):
            is_no_data = read_no_data_area(result.page, size, model.input_format.bands)
            mask = np.where(is_no_data, np.uint8(IGNORE_INDEX), mask)
        with TemporaryDirectory() as directory:
            path = Path(directory, f"mask{self.suffix}")
            with create_geotiff_mask(path, size, raster_path, model.classes, model.colours) as output:
                output.write_window(window, mask)
            return path.read_bytes()


class ConfidenceWriter(_ImageWriter):
    """Writes greyscale PNG files of each pixel's confidence, in which 255 is a probability of 1."""

    directory = "confidence"

    def encode_result(self, result: FrameResult) -> bytes:
        levels = (255 * result.prediction.confidence()).round().astype(np.uint8)
        return encode_png(Image.fromarray(levels), with_digest=False)


class CityscapesIdWriter(_ImageWriter):
    """Writes greyscale PNG files of label ids, the format of the Cityscapes evaluation server."""

    directory = "cityscapes"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if unknown_classes := [name for name in model.classes if name not in STREET_CLASSES]:
            raise UserError(
                f"{format_argument('formats', 'cityscapes')} requires Cityscapes classes, but {model.path} "
                f"has {format_truncated_list(unknown_classes)}."
            )
        self._label_ids = np.array([STREET_CLASSES[name].cityscapes for name in model.classes], np.uint8)

    def encode_result(self, result: FrameResult) -> bytes:
        return encode_png(Image.fromarray(np.take(self._label_ids, result.mask)))


class DriftWriter(ResultWriter):
    """Writes each frame's out-of-distribution score to one table."""

    filename = "drift.json"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._statistics = model.get_drift_statistics()

    def get_key(self, frame_name: FrameName) -> ResultKey:
        return ResultKey(self.filename, frame_name.name)

    def encode_result(self, result: FrameResult) -> float:
        return round(self._statistics.compute_score(result.prediction.embedding), 3)


class QualityWriter(ResultWriter):
    """Writes each frame's label-free quality score to one table."""

    filename = "quality.json"

    def get_key(self, frame_name: FrameName) -> ResultKey:
        return ResultKey(self.filename, frame_name.name)

    def encode_result(self, result: FrameResult) -> float:
        return round(estimate_quality(result.prediction), 1)


# The functions below read the annotation registry on each call, since formats can be registered after import.


def get_format_factory(format_name: str) -> Callable[[Model], ResultWriter]:
    """Return the function that creates the writer of `--format format_name` for a model."""
    factories: dict[str, Callable[[Model], ResultWriter]] = {
        "cityscapes": CityscapesIdWriter,
        "geotiff": GeoTiffWriter,
    }
    for name, writer_class in get_writer_classes().items():
        if writer_class is not MaskWriter:  # Masks are always written.
            factories[name] = partial(AnnotationWriterAdapter, writer_class)
    if format_name not in factories:
        raise UserError(f"Unknown format '{format_name}'. {suggest_choice(format_name, factories)}")
    return factories[format_name]


def get_table_classes() -> dict[str, type[ResultTable]]:
    """Return the class of each table that `predict` can write, by its filename."""
    table_writers = [writer for writer in get_writer_classes().values() if issubclass(writer, TableWriter)]
    return {writer.filename: writer.table_class for writer in table_writers} | {
        DriftWriter.filename: DriftTable,
        QualityWriter.filename: QualityTable,
    }


def list_result_directories() -> list[str]:
    """Return the names of the subdirectories in which `predict` can write result files."""
    file_writers = [writer for writer in get_writer_classes().values() if issubclass(writer, FileWriter)]
    image_writers = [OverlayWriter, ConfidenceWriter, CityscapesIdWriter, GeoTiffWriter]
    return [writer.directory for writer in file_writers] + [writer.directory for writer in image_writers]
