"""Fitting a model's drift statistics."""

import numpy as np

from robustseg.formats.drift import DriftStatistics, Floats, compute_pca_residuals

MIN_FIT_IMAGES = 4

_MAX_COMPONENTS = 8
_IMAGES_PER_COMPONENT = 3
_MAX_FOLDS = 8
# A floor on each channel's scale, relative to the mean standard deviation of all channels. Without it,
# a nearly constant channel would dominate the score.
_MIN_RELATIVE_SCALE = 0.1


def fit_drift_statistics(embeddings_nc: Floats) -> DriftStatistics | None:
    """Return the statistics of `embeddings_nc`, with the score's scale calibrated by cross-validation.

    Return None if there are fewer than `MIN_FIT_IMAGES` embeddings, or they are identical or not finite.
    """
    image_count, channel_count = embeddings_nc.shape
    if image_count < MIN_FIT_IMAGES or not np.isfinite(embeddings_nc).all():
        return None
    component_count = min(_MAX_COMPONENTS, image_count // _IMAGES_PER_COMPONENT, channel_count // 2)
    # Folds are contiguous, since adjacent video frames are near-duplicates that would leak between folds.
    folds = np.array_split(np.arange(image_count), min(image_count, _MAX_FOLDS))
    fold_tables = [_fit_pca_table(np.delete(embeddings_nc, fold, 0), component_count) for fold in folds]
    if not all(scale.all() for _, scale, *_ in fold_tables):
        return None
    held_out_residuals = [
        compute_pca_residuals(table, embeddings_nc[fold])
        for table, fold in zip(fold_tables, folds, strict=True)
    ]
    held_out_scores = np.linalg.norm(np.concatenate(held_out_residuals), axis=1)
    median_score, threshold = np.quantile(held_out_scores, [0.5, 0.95])
    if not median_score > 0:
        return None
    table = _fit_pca_table(embeddings_nc, component_count)
    table[1] *= median_score  # Row 1 is the scale, so this divides every score by the median.
    return DriftStatistics.from_table(table, image_count, float(threshold / median_score))


def _fit_pca_table(embeddings_nc: Floats, component_count: int) -> Floats:
    """Return the mean, the scale and the first `component_count` principal components, as rows."""
    mean, std = embeddings_nc.mean(0), embeddings_nc.std(0)
    scale = np.hypot(std, _MIN_RELATIVE_SCALE * std.mean())
    standardized = (embeddings_nc - mean) / np.where(scale > 0, scale, 1)
    return np.vstack([mean, scale, np.linalg.svd(standardized, full_matrices=False).Vh[:component_count]])
