"""The label-free quality score."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.metrics import jaccard_score

from robustseg.inference.postprocess import Prediction
from robustseg.inference.quality import estimate_quality


def score_logits(logits_hwc):
    return estimate_quality(Prediction(logits_hwc, np.zeros(1, np.float32), logits_hwc.shape[:2]))


def make_disc_logits(radius, slope, side=64):
    """Return two-class logits whose margin grows by `slope` per cell from the outline of a disc."""
    distances = np.hypot(*(np.mgrid[:side, :side] - side / 2 + 0.3))
    return np.float32(np.dstack([np.zeros((side, side)), slope * (radius - distances)]))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_estimate_quality_matches_the_iou_against_sampled_ground_truth(convert):
    rng = np.random.default_rng(0)
    logits = np.float32(2 * rng.normal(size=(90, 110, 3)))
    original = logits.copy()
    target = (logits / 0.7 + rng.gumbel(size=logits.shape)).argmax(2)  # A sample of the softmax.
    expected = 100 * jaccard_score(target.ravel(), logits.argmax(2).ravel(), average="macro")
    assert score_logits(convert(logits)) == pytest.approx(expected, abs=1)
    np.testing.assert_array_equal(logits, original)


def test_estimate_quality_ranks_images_by_miou():
    rng, scores, true_scores = np.random.default_rng(0), [], []
    for radius, slope in rng.uniform((3, 0.2), (25, 2), (20, 2)):
        logits = make_disc_logits(radius, slope)
        target = rng.random((64, 64)) < softmax(logits, 2)[..., 1]
        scores.append(score_logits(logits))
        true_scores.append(jaccard_score(target.ravel(), logits.argmax(2).ravel(), average="macro"))
    assert spearmanr(scores, true_scores).statistic > 0.9


def test_estimate_quality_is_low_for_a_narrowly_missed_object_and_ignores_absent_classes():
    found = make_disc_logits(12, 1)
    missed = np.minimum(found, np.array([0, -0.5], np.float32))
    assert not missed.argmax(2).any()
    assert score_logits(missed) < 55 < 85 < score_logits(found)
    with_absent_classes = np.dstack([found, np.full((64, 64, 100), -15, np.float32)])
    assert score_logits(with_absent_classes) == pytest.approx(score_logits(found), abs=0.01)


def test_estimate_quality_does_not_depend_on_the_logit_resolution():
    coarse, fine = (make_disc_logits(12 * scale, 0.5 / scale, 64 * scale) for scale in (1, 9))
    assert score_logits(fine) == pytest.approx(score_logits(coarse), abs=1)


@pytest.mark.parametrize(("logits", "expected"), [([1e4, -1e4], 100), ([3], 100), ([np.nan, 0], 0)])
def test_estimate_quality_handles_extreme_logits(logits, expected):
    assert score_logits(np.array([[logits]], np.float32)) == expected
