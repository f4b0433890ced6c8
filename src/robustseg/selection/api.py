"""`robustseg.select`: the arguments, the two strategies, and the output directory."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from robustseg.errors import UserError, combine_errors, format_argument, group_errors
from robustseg.formats.atomic import TEMP_PREFIX, require_empty_directory, translate_disk_full_error
from robustseg.formats.images import ImagePage, iter_readable_pages
from robustseg.formats.metadata import write_versioned_json
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.selection import SELECTION_FILENAME, SelectedImage, Selection, Strategy, read_selection
from robustseg.formats.validation import validate_content
from robustseg.inference.loading import ModelLike, resolve_model
from robustseg.inference.model import Model
from robustseg.inference.quality import estimate_quality
from robustseg.selection.dataset_writer import IMAGE_DIRECTORY, DatasetWriter, require_label_format
from robustseg.selection.features import FrameFeatures, iter_features
from robustseg.selection.frames import FramePool
from robustseg.selection.informative import select_informative
from robustseg.system.console import track_progress

logger = logging.getLogger(__name__)


class _Arguments(BaseModel):
    count: PositiveInt
    strategy: Strategy
    seed: NonNegativeInt
    limit: PositiveInt | None
    val_share: Annotated[float, Field(ge=0, le=1)]


def select(
    model: ModelLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    count: int,
    strategy: Strategy = "random",
    format: str = "masks",
    *,
    seed: int = 0,
    exclude: PathLike | Sequence[PathLike] = (),
    limit: int | None = None,
    val_share: float = 0,
) -> Selection:
    """Select frames to label, and write them with the model's masks as a data set to correct.

    Args:
        model: A loaded model, or a path that `load` accepts.
        inputs: Images, videos, and directories that are searched recursively for both.
        out: A new or empty directory. It receives `images/`, the pre-labels, `dataset.yaml` and
            `selection.json`.
        count: The number of frames to select.
        strategy: "random" for a uniform sample, to evaluate on. "informative" for varied frames of low
            quality, to train on.
        format: The format of the pre-labels: "masks", "coco", "labelme", "yolo", "cvat" or "label-studio".
        seed: The seed of the "random" strategy.
        exclude: Output directories of earlier calls. Their frames are not selected again.
        limit: The number of evenly spaced frames that "informative" runs the model on. By default these are
            all images, and `max(500, 20 * count)` video frames.
        val_share: The fraction of the frames to hold out as `val`. With 0, `train` and `evaluate` use all.

    Returns:
        The contents of `selection.json`. It lists unreadable input files, which are skipped.

    Raises:
        UserError: An argument is invalid, `out` is not empty, or `inputs` have fewer than `count` frames.
    """
    arguments = {"count": count, "strategy": strategy, "seed": seed, "limit": limit, "val_share": val_share}
    options = validate_content(_Arguments, arguments, "select")
    _validate_limit(options)
    require_label_format(format)
    _require_unused_directory(output_directory := Path(out))
    earlier_selections = {Path(path): read_selection(Path(path)) for path in ensure_list(exclude)}
    excluded_keys = [
        (image.source_sha256, image.frame) for item in earlier_selections.values() for image in item.images
    ]
    model = resolve_model(model)
    pool = FramePool(ensure_list(inputs), output_directory, model.input_format, excluded_keys)
    candidate_count = pool.frame_count - pool.excluded_count
    _require_frame_count(options.count, candidate_count, pool)
    model = pool.bind_model(model)

    is_random = options.strategy == "random"
    if is_random:
        positions = np.random.default_rng(options.seed).permutation(pool.frame_count).tolist()
    else:
        candidates = pool.list_candidates(options.count, options.limit)
        features = {
            frame.position: item for frame, item in iter_features(model, pool, candidates, "Scoring frames")
        }
        _require_frame_count(options.count, candidate_count := len(features), pool)
        previous = _extract_selected_features(model, earlier_selections)
        positions = _select_informative_positions(model, features, options.count, previous)

    with _stage_directory(output_directory) as staging_directory:
        writer = DatasetWriter(staging_directory, model, format)
        selected_count = min(options.count, len(positions))
        images = _write_samples(writer, model, pool, positions, selected_count)
        _require_frame_count(selected_count, len(images), pool)
        writer.write_shared_files(options.val_share)
        selection = Selection(
            strategy=options.strategy,
            seed=options.seed if is_random else None,
            format=format,
            labels=writer.label_path,
            frame_count=pool.frame_count,
            candidate_count=candidate_count,
            errors=group_errors(pool.errors),
            images=images,
        )
        write_versioned_json(selection, staging_directory / SELECTION_FILENAME)
    pool.log_errors()
    return selection


def _validate_limit(options: _Arguments) -> None:
    if options.limit is None:
        return
    limit = format_argument("limit", options.limit)
    if options.strategy == "random":
        raise UserError(
            f"{limit} requires {format_argument('strategy', 'informative')}, since 'random' draws from all "
            "frames and runs the model only on the selected ones. Omit it."
        )
    if options.limit < options.count:
        raise UserError(f"{limit} is less than {format_argument('count', options.count)}. Raise it.")


def _require_frame_count(count: int, available_count: int, pool: FramePool) -> None:
    if count > available_count:
        excluded_note = f", besides {pool.excluded_count:,} excluded ones" if pool.excluded_count else ""
        error_note = f"\n{combine_errors(pool.errors)}" if pool.errors else ""
        raise UserError(
            f"{format_argument('count', count)} exceeds the number of available frames, which is "
            f"{available_count:,}{excluded_note}. Lower it, or add inputs.{error_note}"
        )


def _require_unused_directory(directory: Path) -> None:
    if (directory / SELECTION_FILENAME).exists():
        raise UserError(
            f"{directory} holds a selection, whose labels may have been corrected. Choose another "
            f"{format_argument('out')}, and pass {format_argument('exclude', str(directory))} to skip its "
            "frames."
        )
    require_empty_directory(directory)


def _extract_selected_features(model: Model, selections: Mapping[Path, Selection]) -> list[FrameFeatures]:
    """Return the features of those images of `selections`, keyed by directory, that are still readable."""
    pages = [ImagePage(path / image.image) for path, item in selections.items() for image in item.images]
    predictions = model.predict_stream(iter_readable_pages(pages, [], model.input_format), itemgetter(1))
    return [FrameFeatures.from_prediction(pixels, prediction) for (_, pixels), prediction in predictions]


def _select_informative_positions(
    model: Model, features: Mapping[int, FrameFeatures], count: int, previous: Sequence[FrameFeatures]
) -> list[int]:
    """Return the selected keys of `features`, and warn if there are fewer than `count` distinct frames."""
    positions = list(features)
    indices, near_duplicate_count = select_informative(
        list(features.values()), count, model.drift_statistics, previous
    )
    if not indices:
        raise UserError(
            f"All {len(features):,} candidate frames are blank or duplicates of excluded frames. Add inputs."
        )
    if len(indices) < count:
        logger.warning(
            f"Warning: only {len(indices):,} of {count:,} frames were selected, since all others are blank "
            "or exact duplicates."
        )
    if near_duplicate_count:
        logger.warning(
            f"Warning: the last {near_duplicate_count:,} of the selected frames resemble others, since the "
            "inputs have no more distinct frames. Label those last."
        )
    return [positions[index] for index in indices]


def _write_samples(
    writer: DatasetWriter, model: Model, pool: FramePool, positions: Sequence[int], count: int
) -> list[SelectedImage]:
    """Write the first `count` readable frames at `positions` in `pool`, and return them in that order."""
    predictions = model.predict_stream(pool.iter_first_frames(positions, count), attrgetter("pixels"))
    statistics = model.drift_statistics
    images_by_position = {
        frame.position: SelectedImage(
            image=writer.write_sample(frame, prediction.mask()),
            source=str(frame.file.path),
            frame=frame.frame_index,
            source_sha256=frame.file.source.digest,
            quality=round(estimate_quality(prediction), 1),
            drift=round(statistics.compute_score(prediction.embedding), 3) if statistics else None,
        )
        for frame, prediction in track_progress(predictions, "Writing pre-labels", count)
    }
    return [images_by_position[position] for position in positions if position in images_by_position]


@contextmanager
def _stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and move its entries into the empty `directory` on success.

    `atomic_write` would replace `directory` itself, which may be a mount point or the working directory.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_error(directory),
        tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=directory) as staging_name,
    ):
        yield Path(staging_name)
        _require_unused_directory(directory)
        # Of two concurrent calls, only one can rename its images; the other fails before it moves a label.
        for path in sorted(Path(staging_name).iterdir(), key=lambda path: path.name != IMAGE_DIRECTORY):
            path.rename(directory / path.name)
