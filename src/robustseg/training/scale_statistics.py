"""Fitting the regression with which a model chooses the input size for images of another size."""

import math
from collections.abc import Sequence
from itertools import batched
from statistics import median

import numpy as np
from numpy.typing import NDArray

from robustseg.data.subsampling import subsample_evenly
from robustseg.dataloading.loader import TrainLoader
from robustseg.formats.drift import Floats
from robustseg.formats.images import Pixels
from robustseg.formats.scale import (
    MAX_SAMPLE_SIDE,
    MAX_SIDE_RATIO,
    ScaleStatistics,
    compute_extent,
    crop_window,
    has_texture,
)
from robustseg.formats.sizes import Size, get_size
from robustseg.models.feature_names import EMBEDDING
from robustseg.objectives.base import TrainingContext
from robustseg.system.seeding import Stream, create_rng
from robustseg.transforms.corruptions import apply_random_weather
from robustseg.transforms.photometric import apply_color_jitter

_WINDOWS_PER_IMAGE, _IMAGES_PER_BATCH = 8, 8
# Every window is downscaled, so that its sharpness, which depends on the camera, does not reveal its extent.
_MAX_SAMPLE_RATIO = 0.7
_MIN_SAMPLE_SIDE = 32  # The stride of a convolutional backbone.
# The regression must ignore a domain shift. Blur is left out, since it would make a sharp image look wider.
_JITTER, _HUE = 0.6, 0.1
_JITTER_PROBABILITY, _WEATHER_PROBABILITY = 0.5, 0.2
_RIDGE_PENALTY = 0.05  # Per standardised channel.
_MIN_RELATIVE_STD = 0.1  # A floor on each channel's standard deviation, relative to their mean.
_FOLD_COUNT = 8
_MIN_WINDOW_COUNT = 32
_MIN_CORRELATION_Z_SCORE = 3


def compute_scale_statistics(
    loader: TrainLoader, window_count: int, context: TrainingContext
) -> ScaleStatistics | None:
    """Return the statistics of `window_count` windows of the training images of `loader`.

    The network of `context` computes the embeddings. Every rank must call this. The result is None if the
    model does not resize its inputs.
    """
    if not (resize := loader.config.resize):
        return None
    statistics = compute_size_statistics([scanned.stats.size for scanned in loader.dataset.train], resize)
    if loader.dataset.has_fixed_pitch:
        return statistics.model_copy(update={"has_fixed_pitch": True})
    image_count = window_count // _WINDOWS_PER_IMAGE
    samples = subsample_evenly(loader.dataset.train, image_count)

    def sample_windows(index: int) -> tuple[list[Pixels], list[float]]:
        rng = create_rng(loader.config.seed, Stream.SCALE, index)
        rgb = loader.cache.read_image(samples[index * len(samples) // image_count].sample)
        base_side = statistics.window_side * math.sqrt(resize / statistics.median_pixel_count)
        windows, extents = [], []
        for extent in (np.arange(_WINDOWS_PER_IMAGE) + rng.random()) / _WINDOWS_PER_IMAGE:
            side = min(base_side * MAX_SIDE_RATIO**extent, *get_size(rgb))
            window = crop_window(rgb, side, statistics.sample_side, rng)
            if rng.random() < _JITTER_PROBABILITY:
                window = apply_color_jitter(window, rng, _JITTER, _HUE)
            if rng.random() < _WEATHER_PROBABILITY:
                window = apply_random_weather(window, rng)
            windows.append(window)
            extents.append(compute_extent(side / base_side) if has_texture(window) else math.nan)
        return windows, extents

    local_results: list[tuple[Floats, list[float]]] = []
    for batch in batched(
        context.map_sharded(sample_windows, range(image_count)), _IMAGES_PER_BATCH, strict=False
    ):
        windows, extents = zip(*batch, strict=True)
        embeddings = context.observe(np.concatenate(windows), [EMBEDDING])[EMBEDDING].cpu().numpy()
        local_results += zip(np.split(embeddings, len(batch)), extents, strict=True)
    results = context.ranks.gather_shards(local_results)
    embeddings_nc, extents_n = map(np.concatenate, zip(*results, strict=True))
    is_valid = ~np.isnan(extents_n)
    if regression := fit_extent_regression(embeddings_nc[is_valid], extents_n[is_valid]):
        return statistics.model_copy(update={"weights": regression[0].tolist(), "bias": regression[1]})
    return statistics


def compute_size_statistics(image_sizes: Sequence[Size], resize: int) -> ScaleStatistics:
    """Return the statistics, without a regression, of native `image_sizes` that are resized to `resize`."""
    pixel_counts = [math.prod(size) for size in image_sizes]
    median_pixel_count = round(median(pixel_counts))
    short_side_ratio = median(math.sqrt(min(size) / max(size)) for size in image_sizes)
    window_side = short_side_ratio * math.sqrt(median_pixel_count) / MAX_SIDE_RATIO
    sample_side = round(_MAX_SAMPLE_RATIO * window_side * min(1, math.sqrt(resize / median_pixel_count)))
    return ScaleStatistics(
        min_pixel_count=min(pixel_counts),
        median_pixel_count=median_pixel_count,
        max_pixel_count=max(pixel_counts),
        window_side=window_side,
        sample_side=min(max(sample_side, _MIN_SAMPLE_SIDE), MAX_SAMPLE_SIDE),
    )


def fit_extent_regression(
    embeddings_nc: Floats, extents_n: NDArray[np.float64]
) -> tuple[NDArray[np.float64], float] | None:
    """Return the weights and the bias with which `embeddings_nc` predict `extents_n`, or None if they do not.

    Ridge regression shrinks its predictions towards the mean. The result is rescaled so that, in
    cross-validation, the mean prediction for an extent is that extent.
    """
    window_count = len(extents_n)
    if window_count < _MIN_WINDOW_COUNT or not np.isfinite(embeddings_nc).all():
        return None
    mean_c, std_c = embeddings_nc.mean(0, np.float64), embeddings_nc.std(0, np.float64)
    if not (std_c.any() and extents_n.std()):
        return None
    std_c = np.hypot(std_c, _MIN_RELATIVE_STD * std_c.mean())
    features_nc = (embeddings_nc - mean_c) / std_c
    targets_n = extents_n - extents_n.mean()
    gram_nn = features_nc @ features_nc.T + _RIDGE_PENALTY * len(std_c) * np.eye(window_count)
    precision_nn = np.linalg.inv(gram_nn)
    dual_weights_n = precision_nn @ targets_n
    # The closed form of the held-out residuals. Folds are contiguous, so that an image's windows share one.
    residuals = [
        np.linalg.solve(precision_nn[np.ix_(fold, fold)], dual_weights_n[fold])
        for fold in np.array_split(np.arange(window_count), _FOLD_COUNT)
    ]
    held_out_n = targets_n - np.concatenate(residuals)
    if not np.corrcoef(targets_n, held_out_n)[0, 1] * math.sqrt(window_count) > _MIN_CORRELATION_Z_SCORE:
        return None
    slope = targets_n @ held_out_n / (targets_n @ targets_n)
    weights_c = features_nc.T @ dual_weights_n / (slope * std_c)
    return weights_c, float(extents_n.mean() - mean_c @ weights_c)
