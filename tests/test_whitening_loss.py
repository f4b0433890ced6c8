"""Feature covariances, the whitening loss, and ISW's estimation of covariance masks."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compute_relative_error, make_noise_image
from torch.nn import functional as F

from robustseg.distributed.communicator import Communicator
from robustseg.objectives.base import MicroBatch, TrainingContext
from robustseg.objectives.covariance import (
    CovarianceSelector,
    compute_whitening_loss,
    covariance,
    create_upper_triangle_mask,
)
from robustseg.objectives.mask_estimation import estimate_variances
from robustseg.objectives.whitening import MaskEstimationPlan, SelectiveWhiteningLoss


def test_covariance_matches_numpy_and_the_autograd_gradient():
    features = F.instance_norm(torch.randn(2, 5, 6, 7)).requires_grad_()
    expected = np.stack([np.cov(image.flatten(1).detach().numpy()) for image in features])
    np.testing.assert_allclose(covariance(features).detach(), expected, atol=1e-5)
    output_gradient, flattened = torch.randn(2, 5, 5), features.flatten(2)
    results = covariance(features), flattened @ flattened.mT / 41
    torch.testing.assert_close(
        *(torch.autograd.grad(result, features, output_gradient) for result in results)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_covariance_is_accurate_for_16_bit_features(dtype):
    features = F.instance_norm(torch.randn(1, 1, 384, 384) + torch.randn(1, 8, 384, 384))
    with torch.autocast("cpu", dtype):
        actual = covariance(features.to(dtype, memory_format=torch.channels_last))
    assert actual.dtype == torch.float32
    assert compute_relative_error(actual, covariance(features)) < 4e-3


def test_whitening_loss_subtracts_the_margin_per_image():
    correlated = torch.tensor([[1.0, -1, 1, -1], [1, -1, 1, -1]])  # Covariance 4/3.
    uncorrelated = torch.tensor([[1.0, -1, 1, -1], [1, 1, -1, -1]])  # Covariance 0.
    features = torch.stack([correlated, uncorrelated]).view(2, 2, 2, 2)
    loss = compute_whitening_loss(features, create_upper_triangle_mask(2), margin=1)
    assert loss.item() == pytest.approx((4 / 3 - 1) / 2)


@given(st.integers(0, 1000), st.integers(2, 4))
def test_covariance_selector_matches_exhaustive_k_means(seed, clusters):
    variance = torch.randn(5, 5, generator=torch.Generator().manual_seed(seed)).exp().triu(1)
    sorted_values = np.sort(variance.flatten().numpy())
    squared_errors = {
        (start, stop): sorted_values[start:stop].var() * (stop - start)
        for start, stop in combinations(range(26), 2)
    }
    best_boundaries = min(
        combinations(range(1, 25), clusters - 1),
        key=lambda boundaries: sum(squared_errors[interval] for interval in pairwise((0, *boundaries, 25))),
    )
    expected = variance >= float(sorted_values[best_boundaries[0]])
    assert torch.equal(CovarianceSelector(clusters).select_sensitive_entries(variance), expected)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (CovarianceSelector(3), [10, 11, 20, 21, 30, 31]),
        (CovarianceSelector(3, insensitive=1, triangle_only=True), [20, 21, 30, 31]),
        (CovarianceSelector(3, insensitive=2, triangle_only=True), [30, 31]),
    ],
)
def test_covariance_selector_applies_triangle_only_and_insensitive(selector, expected):
    variance = torch.zeros(4, 4)
    variance[create_upper_triangle_mask(4)] = torch.tensor([10.0, 11, 20, 21, 30, 31])
    assert variance[selector.select_sensitive_entries(variance)].tolist() == expected


def test_covariance_selector_never_selects_zeros():
    variance = torch.zeros(4, 4)
    assert not CovarianceSelector(3).select_sensitive_entries(variance).any()
    variance[0, 1] = 1
    assert torch.equal(CovarianceSelector(20).select_sensitive_entries(variance), variance > 0)


@pytest.mark.parametrize("max_batch_pixels", [0, 2 * 8 * 8])
def test_estimate_variances_weights_processes_by_their_image_counts(max_batch_pixels):
    view_pairs = [(make_noise_image(8, 8, seed), make_noise_image(8, 8, seed + 10)) for seed in range(3)]

    def extract_features(rgb_nhwc):
        return {"site": F.instance_norm(torch.tensor(rgb_nhwc).permute(0, 3, 1, 2).float())}

    contributions = []

    def gather_contributions(contribution):
        contributions.append(contribution)
        return contributions

    # Simulates three processes in turn. The last has no images, and receives all three contributions.
    for shard in view_pairs[:2], view_pairs[2:], []:
        actual = estimate_variances(shard, extract_features, gather_contributions, max_batch_pixels)
    covariances = np.array(
        [
            [np.cov(extract_features(rgb[None])["site"][0].flatten(1).numpy()) for rgb in pair]
            for pair in view_pairs
        ]
    )
    expected = np.triu(covariances.var(axis=1, ddof=1).mean(0), 1)
    np.testing.assert_allclose(actual["site"].numpy(), expected, atol=1e-6)


def run_mask_estimation(run_inference, image_readers):
    """Return an ISW objective with one four-channel site, after the step that estimates its mask."""
    plan = MaskEstimationPlan(step=3, trial_count=2, images_per_trial=3, selector=CovarianceSelector(2))
    objective = SelectiveWhiteningLoss({"site": 4}, 1.0, plan)
    context = TrainingContext(seed=0, image_readers=image_readers, observe=run_inference)
    objective.before_step(2, context)
    assert not objective.wanted()
    objective.before_step(3, context)
    return objective


def test_selective_whitening_loss_selects_entries_that_are_sensitive_in_every_source():
    orthogonal_features = torch.linalg.qr(torch.randn(64, 4))[0].T.reshape(1, 4, 8, 8) * 8
    originals_by_height = {8: make_noise_image(8, 8), 9: make_noise_image(9, 8)}

    def run_inference(rgb_nhwc, output_names):
        """Augmentation correlates channels 0 and 1 and, in the source of height 9, channels 2 and 3."""
        features, height = orthogonal_features.clone(), rgb_nhwc.shape[1]
        if not np.array_equal(rgb_nhwc[0], originals_by_height[height]):
            features[:, 1] = features[:, 0]
            if height == 9:
                features[:, 3] = features[:, 2]
        return {"site": features}

    def list_selected_entries(*image_readers):
        return run_mask_estimation(run_inference, image_readers).sites["site"].mask.nonzero().tolist()

    first_source, second_source = ([lambda rgb=rgb: rgb] * 5 for rgb in originals_by_height.values())
    assert list_selected_entries(second_source) == [[0, 1], [2, 3]]
    assert list_selected_entries(first_source, second_source) == [[0, 1]]


def test_selective_whitening_loss_warns_and_is_zero_for_an_empty_mask(capsys):
    outputs = {"site": torch.randn(1, 4, 8, 8)}
    objective = run_mask_estimation(lambda *_: outputs, [[lambda: make_noise_image(8, 8)]])
    assert "the mask is empty at site" in capsys.readouterr().err
    assert objective(outputs, MicroBatch(None, None, 1, None, Communicator(), None))["whitening"] == 0
