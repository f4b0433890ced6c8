"""Fitting the drift statistics."""

import numpy as np
import pytest

from robustseg.evaluation.drift import fit_drift_statistics
from robustseg.formats.drift import DriftStatistics


def test_drift_score_is_calibrated_and_detects_a_small_shift_outside_the_principal_components():
    rng = np.random.default_rng(0)
    components = rng.normal(size=(3, 40))
    embeddings = np.float32(10 * rng.normal(size=(1200, 3)) @ components + rng.normal(size=(1200, 40)))
    statistics = DriftStatistics.model_validate_json(fit_drift_statistics(embeddings[:200]).model_dump_json())
    held_out_scores = np.array([statistics.compute_score(embedding) for embedding in embeddings[200:]])
    assert np.median(held_out_scores) == pytest.approx(1, abs=0.05)
    assert (held_out_scores > statistics.high).mean() == pytest.approx(0.05, abs=0.035)
    shifted_embeddings = embeddings[-50:] + 3 * rng.normal(size=(50, 40))
    assert min(map(statistics.compute_score, shifted_embeddings)) > statistics.high


def test_fit_drift_statistics_returns_none_for_too_few_or_identical_embeddings():
    assert fit_drift_statistics(np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)) is None
    assert fit_drift_statistics(np.ones((9, 4), np.float32)) is None
