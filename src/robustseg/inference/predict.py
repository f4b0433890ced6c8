"""`robustseg.predict`: masks and overlays for images, videos and directories."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from robustseg.data.annotations.masks import MaskWriter
from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.errors import UserError, combine_errors, format_argument, format_truncated_list
from robustseg.formats.metadata import format_adaptation_note
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.inference.frame_predictor import FramePredictor
from robustseg.inference.image_predictor import ImagePredictor
from robustseg.inference.inputs import InputFile, scan_inputs
from robustseg.inference.loading import ModelLike, resolve_model
from robustseg.inference.manifest import ManifestHeader
from robustseg.inference.output_directory import SHARED_SOURCE, open_output_directory
from robustseg.inference.output_validation import validate_planned_results
from robustseg.inference.raster_predictor import RasterPredictor, is_streamed
from robustseg.inference.video_predictor import VideoPredictor
from robustseg.inference.writers import (
    ConfidenceWriter,
    DriftWriter,
    GeoTiffWriter,
    QualityWriter,
    get_format_factory,
)

logger = logging.getLogger(__name__)


def predict(
    model: ModelLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    formats: str | Sequence[str] = (),
    confidence: bool = False,
    drift: bool = False,
    quality: bool = False,
    overwrite: bool = False,
) -> dict[Path, Path]:
    """Write `out/masks/STEM.png` and `out/overlays/STEM.jpg` for each input.

    Results accumulate in `out`, and a repeated call computes only the missing ones. A result that has been
    edited is never replaced.

    Args:
        model: A loaded model, or a path that `load` accepts.
        inputs: Images, videos, and directories that are searched recursively for both.
        out: The output directory.
        formats: Additional formats: "cityscapes" for label ids, "coco" for `coco.json`, "geotiff" for
            georeferenced masks, and "labelme", "yolo", "cvat" or "label-studio" for polygons that a labelling
            tool imports. A large raster is read by windows, and gets its GeoTIFF mask instead of a PNG.
        confidence: Whether to also write each pixel's confidence, as greyscale PNG files.
        drift: Whether to also write each frame's out-of-distribution score to `drift.json`.
        quality: Whether to also write each frame's label-free quality score to `quality.json`.
        overwrite: Whether to replace the results of another model, or of an input that has changed.

    Returns:
        The mask file of each input file or, for a video or a multi-page image, the directory of its masks.

    Raises:
        UserError: An argument is invalid, or the call conflicts with the content of `out`. Unreadable input
            files are reported in one error, after all other files have been predicted.
    """
    output_path = Path(out)
    writer_factories = [get_format_factory(name) for name in dict.fromkeys(ensure_list(formats))]
    if confidence:
        writer_factories.append(ConfidenceWriter)
    if drift:
        writer_factories.append(DriftWriter)
    if quality:
        writer_factories.append(QualityWriter)
    if (output_path / DATASET_CONFIG_FILENAME).exists():
        raise UserError(
            f"{output_path} is a data set, where predictions could be mistaken for labels. Choose another "
            f"{format_argument('out')}."
        )
    model = resolve_model(model)
    extra_writers = [create_writer(model) for create_writer in writer_factories]
    files, errors = scan_inputs(ensure_list(inputs), output_path, model.input_format.bands)
    file_count = len(files) + len(errors)

    has_other_writers = any(not isinstance(writer, GeoTiffWriter) for writer in extra_writers)
    rasters = [file for file in files if is_streamed(file, bool(extra_writers) and not has_other_writers)]
    if rasters and has_other_writers:
        raise UserError(
            f"{rasters[0].path} is too large to decode at once, so its only result is a GeoTIFF mask. "
            "Predict it in a separate call, without other formats or scores."
        )
    raster_paths = {file.path for file in rasters}
    images = [file for file in files if not file.is_video and file.path not in raster_paths]

    with open_output_directory(output_path) as directory:
        readers = [partial(page.read, model.input_format) for file in images for page in file.pages]
        jobs: list[tuple[FramePredictor | RasterPredictor, list[InputFile]]] = [
            (ImagePredictor(model.bind_inputs(readers), directory, extra_writers), images),
            (RasterPredictor(model, directory), rasters),
            (VideoPredictor(model, directory, extra_writers), [file for file in files if file.is_video]),
        ]
        sources_by_key = {
            key: file.source
            for predictor, job_files in jobs
            for file in job_files
            for key in predictor.list_result_keys(file)
        }
        shared_files = {
            key: data for writer in extra_writers for key, data in writer.encode_shared_files().items()
        }
        sources_by_key |= dict.fromkeys(shared_files, SHARED_SOURCE)
        header = ManifestHeader.from_model(model)
        validate_planned_results(directory, header, files, sources_by_key, overwrite)
        directory.start_writing(header)
        directory.write_shared_files(shared_files)
        for writer in extra_writers:
            writer.check_shared_files(output_path)
        if model.metadata.adapted_to:
            logger.info(format_adaptation_note(model.metadata.adapted_to))
        completed_count = sum(predictor.predict_files(job_files, errors) for predictor, job_files in jobs)

    if edited_results := sorted(map(str, directory.edited_keys)):
        logger.info(
            f"Kept the edited results in {output_path}: {format_truncated_list(edited_results)}. "
            "Delete a file to predict it again."
        )
    if errors:
        raise UserError(
            f"{combine_errors(errors)}\nAll masks were written for {completed_count:,} of {file_count:,} "
            "files. Every readable frame has its mask."
        )
    return {file.path: output_path / _get_mask_path(file, file.path in raster_paths) for file in files}


def _get_mask_path(file: InputFile, is_raster: bool) -> Path:
    """Return the relative path of the mask of `file`, or of the directory that holds its frames' masks."""
    if is_raster:
        return Path(GeoTiffWriter.get_stem_key(file.source.stem).path)
    suffix = MaskWriter.suffix if len(file.pages) == 1 else ""
    return Path(MaskWriter.directory, file.source.stem + suffix)
