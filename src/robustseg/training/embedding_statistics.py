"""The embedding statistics of the training images, which a model stores: drift and scale statistics."""

from typing import NamedTuple

import numpy as np

from robustseg.data.subsampling import subsample_evenly
from robustseg.dataloading.loader import TrainLoader
from robustseg.evaluation.drift import fit_drift_statistics
from robustseg.formats.drift import DriftStatistics, Floats
from robustseg.formats.images import Pixels
from robustseg.formats.scale import ScaleStatistics
from robustseg.models.feature_names import EMBEDDING
from robustseg.objectives.base import TrainingContext
from robustseg.training.scale_statistics import compute_scale_statistics
from robustseg.training.validation import list_tiles


class EmbeddingStatistics(NamedTuple):
    """The fields of `ModelMetadata` that are fitted with the trained network."""

    drift: DriftStatistics | None = None
    scale: ScaleStatistics | None = None


def compute_embedding_statistics(
    loader: TrainLoader, drift_image_count: int, scale_window_count: int, context: TrainingContext
) -> EmbeddingStatistics:
    """Return the statistics of `drift_image_count` images and `scale_window_count` windows of `loader`.

    The network of `context` computes the embeddings. Every rank must call this.
    """
    return EmbeddingStatistics(
        compute_drift_statistics(loader, drift_image_count, context),
        compute_scale_statistics(loader, scale_window_count, context),
    )


def compute_drift_statistics(
    loader: TrainLoader, image_count: int, context: TrainingContext
) -> DriftStatistics | None:
    """Return the statistics of `image_count` training images of `loader`, or None if they are too few.

    The network of `context` computes the embeddings. Every rank must call this.
    """
    if not image_count:
        return None
    samples = [scanned.sample for scanned in subsample_evenly(loader.dataset.train, image_count)]
    local_embeddings = [
        _compute_embedding(list_tiles(rgb, loader, context), context)
        for rgb in context.map_sharded(loader.cache.read_image, samples)
    ]
    return fit_drift_statistics(np.stack(context.ranks.gather_shards(local_embeddings)))


def _compute_embedding(tiles: list[Pixels], context: TrainingContext) -> Floats:
    """Return the mean embedding of `tiles`, which is how the sliding window embeds an image."""
    embeddings = [context.observe(tile[None], [EMBEDDING])[EMBEDDING][0].cpu().numpy() for tile in tiles]
    return np.asarray(np.mean(embeddings, axis=0))
