"""Assertions that the tests of the PyTorch backend and the ONNX backend share."""

import numpy as np

from robustseg.data.synthetic import draw_scene


def compute_relative_distance(actual, expected):
    """Return the L2 distance between two NumPy arrays, relative to the norm of `expected`."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_uses_frozen_statistics(model):
    """Assert that `model.backend.freeze_statistics` applies one image's statistics to another.

    Instance norm cancels a change of brightness, unless it uses the statistics of the original image.
    """
    size = (64, 96)
    bright_rgb = draw_scene("day", 5, size)[0]
    images = bright_rgb, bright_rgb // 3
    bright, dim = (model.scores(rgb) for rgb in images)
    frozen_backend = model.backend.freeze_statistics(bright_rgb)
    frozen_bright, frozen_dim = (frozen_backend.predict_batch([rgb], size)[0] for rgb in images)
    assert compute_relative_distance(frozen_bright.coarse_logits_hwc, bright.coarse_logits_hwc) < 0.03
    assert compute_relative_distance(frozen_dim.coarse_logits_hwc, dim.coarse_logits_hwc) > 0.15
    assert compute_relative_distance(frozen_bright.embedding, bright.embedding) < 0.03
    assert compute_relative_distance(frozen_dim.embedding, frozen_bright.embedding) > 0.03
