"""Agreement between CUDA and the CPU, for every kind of network and objective."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from rank_jobs import run_training_steps
from support import (
    TINY_PAPER_SETTINGS,
    TINY_SETTINGS,
    TINY_VIT_SETTINGS,
    compute_relative_error,
    read_training_log,
    write_random_model,
)

import robustseg
from robustseg.data.synthetic import draw_scene
from robustseg.distributed.communicator import Communicator
from robustseg.inference.backends.cuda_graphs import GraphedFunction
from robustseg.system.device import DeviceContext
from robustseg.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SETTINGS_BY_VARIANT = {
    "isw": TINY_PAPER_SETTINGS,
    "sw": TINY_PAPER_SETTINGS | {"method": "sw"},
    "iternorm": TINY_PAPER_SETTINGS | {"method": "iternorm"},
    "robust-cnn": TINY_SETTINGS | {"recipe": "robust-cnn", "feature_distance_weight": 1, "average": 0.3},
    "transformer": TINY_VIT_SETTINGS | {"crop": 64},
    "student": TINY_SETTINGS | {"recipe": "edge", "backbone": "mobilenetv4_conv_small", "crop": 64},
}


def test_trainer_gradient_and_covariance_masks_match_the_cpu():
    expected = run_training_steps(Communicator())
    with DeviceContext.select_device("cuda", "float32").disable_tf32():
        actual = run_training_steps(Communicator(), "cuda")
    assert compute_relative_error(actual.gradient, expected.gradient) < 1e-2
    assert actual.losses == pytest.approx(expected.losses, rel=1e-3)
    for actual_mask, expected_mask in zip(actual.covariance_masks, expected.covariance_masks, strict=True):
        assert (actual_mask == expected_mask).mean() > 0.99


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("variant", SETTINGS_BY_VARIANT)
def test_train_reduces_the_loss_and_logits_match_the_cpu(
    variant, precision, trained_run, day_dataset, tmp_path
):
    overrides = {"device": "cuda", "precision": precision, "steps": 60, "batch_size": 4}
    teacher = trained_run if variant == "student" else None
    robustseg.train(day_dataset, tmp_path, teacher=teacher, **SETTINGS_BY_VARIANT[variant] | overrides)
    rows, image_path = read_training_log(tmp_path), day_dataset / "images/val/0008.png"
    assert rows[-1]["loss_main"] < rows[0]["loss_main"]

    def compute_logits(device, inference_precision):
        return torch.tensor(robustseg.load(tmp_path, device, inference_precision).logits(image_path))

    cpu_logits = compute_logits("cpu", "float32")
    assert compute_relative_error(compute_logits("cuda", "float32"), cpu_logits) < 1e-4
    assert compute_relative_error(compute_logits("cuda", precision), cpu_logits) < 0.05


def test_predict_stream_batches_match_the_cpu(trained_run, trained_model):
    images = [draw_scene("day", index, (96, 144))[0] for index in range(5)]
    cuda_model = robustseg.load(trained_run, "cuda", "float32")
    for rgb, prediction in cuda_model.predict_stream(images, lambda rgb: rgb):
        assert (prediction.mask() == trained_model.predict(rgb)).mean() > 0.999


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("variant", SETTINGS_BY_VARIANT)
def test_trainer_step_does_not_synchronize(variant, trained_run, day_dataset, tmp_path, monkeypatch):
    run_step, checked_steps = Trainer.run_step, []

    def run_checked_step(trainer, step, *arguments):
        if step < 3:  # The covariance mask is estimated, and kernels are selected.
            return run_step(trainer, step, *arguments)
        checked_steps.append(step)
        with forbid_synchronization():
            return run_step(trainer, step, *arguments)

    monkeypatch.setattr(Trainer, "run_step", run_checked_step)
    settings = SETTINGS_BY_VARIANT[variant] | {"device": "cuda", "steps": 5}
    robustseg.train(day_dataset, tmp_path, teacher=trained_run if variant == "student" else None, **settings)
    assert checked_steps == [3, 4]


ARCHITECTURES = [
    {"backbone": "resnet18", "norms": {"layer1": "instance"}},
    {"backbone": "resnet18", "norms": {"layer1": "switchable", "layer2": "iternorm"}},
    {"backbone": "mobilenetv4_conv_small", "head": "light"},
    {"backbone": "test_vit3"},
    {"backbone": "test_vit3", "head": "detail"},
    {"backbone": "eva02_tiny_patch14_224"},
    {"backbone": "swin_tiny_patch4_window7_224", "head": "light"},
]


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_graphed_predictions_match_the_cpu_from_several_threads(architecture, tmp_path):
    write_random_model(tmp_path / "model", resize=80 * 120, **architecture)
    cpu_model, model = (robustseg.load(tmp_path / "model", device, "float32") for device in ("cpu", "cuda"))
    images = [draw_scene("day", index, (80, 120) if index % 2 else (120, 80))[0] for index in range(12)]
    with ThreadPoolExecutor(3) as pool:
        for rgb, logits in zip(images, pool.map(model.logits, images), strict=True):
            assert compute_relative_error(torch.tensor(logits), torch.tensor(cpu_model.logits(rgb))) < 1e-3
    assert list(map(bool, model.backend._run_network._graphs.values())) == [True, True]


@pytest.mark.parametrize("options", [{}, {"flip": True, "scales": [0.75, 1.5]}, {"tile": 96 * 96}], ids=str)
def test_prediction_does_not_synchronize_and_matches_the_cpu(options, trained_run):
    cpu_model, model = (
        robustseg.load(trained_run, device, "float32", 144 * 216, **options) for device in ("cpu", "cuda")
    )
    rgb = draw_scene("day", 0, (200, 300))[0]
    for _ in range(3):  # Capturing a graph synchronises.
        model.predict(rgb)
    with forbid_synchronization():
        prediction = model.scores(rgb)
    assert (prediction.mask() == cpu_model.predict(rgb)).mean() > 0.995
    np.testing.assert_allclose(prediction.embedding, cpu_model.scores(rgb).embedding, atol=0.02)


def test_graphed_function_stays_eager_if_it_synchronizes():
    inputs = torch.arange(5.0, device="cuda").split(1)
    function = GraphedFunction(lambda x: [x * float(x.sum())])
    assert [float(function(x)[0]) for x in inputs] == [0, 1, 4, 9, 16]
    assert torch.rand(2, device="cuda").isfinite().all()
    function = GraphedFunction(lambda x: [2 * x])
    assert [float(function(x)[0]) for x in inputs] == [0, 2, 4, 6, 8]
