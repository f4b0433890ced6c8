"""Drift scores, quality scores and active-learning candidates for unlabelled images and video."""

from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean, median

import numpy as np

from robustseg.data.dataset import Dataset
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError, combine_errors, format_argument
from robustseg.evaluation.datasets import bind_samples
from robustseg.evaluation.drift import MIN_FIT_IMAGES, fit_drift_statistics
from robustseg.formats.drift import DriftStatistics
from robustseg.formats.sizes import format_size_keys
from robustseg.inference.model import Model
from robustseg.reports.data_urls import ThumbnailEncoder
from robustseg.reports.schema import DriftSummary, ExampleImage, ImageMetrics, UnlabeledResult
from robustseg.selection.features import iter_features
from robustseg.selection.frames import FramePool
from robustseg.selection.informative import select_informative
from robustseg.system.console import track_progress
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

EXAMPLE_FRAME_COUNT = 12  # Of the lowest quality, and also of active-learning candidates.

_FIT_IMAGE_COUNT = 64


def fit_source_statistics(model: Model, source: Dataset) -> DriftStatistics:
    """Return drift statistics fitted to training images of `source`, for a `model` that stores none."""
    samples = subsample_evenly(source.list_samples("train"), _FIT_IMAGE_COUNT)
    images = map_prefetched(lambda sample: sample.read_image(model.input_format), samples, IO_THREAD_COUNT)
    predictions = bind_samples(model, samples).predict_stream(images, lambda pixels: pixels)
    tracked_predictions = track_progress(predictions, f"Embedding {source.name}", len(samples))
    statistics = fit_drift_statistics(np.stack([result.embedding for _, result in tracked_predictions]))
    if statistics is None:
        raise UserError(
            f"Drift statistics need at least {MIN_FIT_IMAGES} distinct training images, "
            f"and {source.name} has fewer. Add training images, or omit {format_argument('unlabelled')}."
        )
    return statistics


def evaluate_unlabeled(
    model: Model,
    statistics: DriftStatistics,
    name: str,
    pool: FramePool,
    limit: int | None,
    encoder: ThumbnailEncoder,
) -> UnlabeledResult:
    """Return the scores of up to `limit` frames of `pool`, called `name`, under `model` and its `statistics`.

    `encoder` makes the thumbnails. Unreadable frames are listed in the result; UserError is raised only if
    none is readable.
    """
    model, candidates = pool.bind_model(model), pool.list_candidates(EXAMPLE_FRAME_COUNT, limit)
    images: dict[int, ImageMetrics] = {}  # By position.
    all_features = []
    for frame, features in iter_features(model, pool, candidates, f"Scoring {name}"):
        drift = statistics.compute_score(features.embedding)
        images[frame.position] = ImageMetrics(name=frame.name, drift=drift, quality=features.quality)
        all_features.append(features)
    if not images:
        raise combine_errors(pool.errors)
    pool.log_errors()

    positions, qualities = list(images), [features.quality for features in all_features]
    lowest_positions = [
        positions[index] for index in np.argsort(qualities, stable=True)[:EXAMPLE_FRAME_COUNT]
    ]
    selected_indices, _ = select_informative(all_features, EXAMPLE_FRAME_COUNT, statistics)
    selected_positions = [positions[index] for index in selected_indices]
    # Predicting these again keeps the memory of the first pass independent of the frame count.
    frames = pool.iter_frames({*lowest_positions, *selected_positions})
    examples = {
        frame.position: ExampleImage(
            **dict(images[frame.position]),
            thumbnails=[
                encoder.encode_image(frame.pixels),
                encoder.encode_mask(prediction.mask(), model.classes),
            ],
        )
        for frame, prediction in model.predict_stream(frames, attrgetter("pixels"))
    }
    return UnlabeledResult(
        name=name,
        frame_count=pool.frame_count,
        drift=summarize_drift(list(images.values()), statistics),
        quality=median(qualities),
        selected_resizes=format_size_keys(model.selected_resizes),
        lowest_quality=[examples[position] for position in lowest_positions],
        label_next=[examples[position] for position in selected_positions],
        unreadable=pool.unreadable_names,
        images=list(images.values()),
    )


def summarize_drift(images: Sequence[ImageMetrics], statistics: DriftStatistics) -> DriftSummary:
    """Return the median drift score of `images`, and their outlier rate at the threshold of `statistics`."""
    scores = [image.drift or 0 for image in images]
    return DriftSummary(
        median=median(scores), unusual=100 * fmean(score > statistics.high for score in scores)
    )
