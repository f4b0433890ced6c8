"""The code paths of an accelerator, run on the CPU. `test_cuda.py` runs them on a GPU."""

import copy
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_PAPER_SETTINGS, TINY_SETTINGS, TINY_VIT_SETTINGS, make_metadata, read_training_log
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import robustseg
from robustseg.data.synthetic import draw_scene
from robustseg.formats.sizes import resize_image
from robustseg.inference.backends.device_resizing import resize_on_device
from robustseg.inference.backends.pytorch import TorchBackend
from robustseg.inference.options import InferenceOptions
from robustseg.inference.tiling import SlidingWindow
from robustseg.system.device import DeviceContext
from robustseg.training.trainer import Trainer

OPTIONS = [{}, {"flip": True, "scales": [0.75, 1.5]}, {"tile": 96 * 96}]


@pytest.fixture
def _accelerator(monkeypatch):
    monkeypatch.setattr(DeviceContext, "is_accelerator", True)


@contextmanager
def count_synchronizations():
    """Yield a counter of the calls that would block the host on an accelerator."""
    counts = Counter()

    class TransferCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            is_upload = name in ("tensor", "as_tensor", "asarray") and "device" in kwargs
            has_list_index = (
                name == "__getitem__" and isinstance(args[1], tuple) and list in map(type, args[1])
            )
            if name in ("cpu", "tolist") or is_upload or has_list_index:
                counts[name] += 1
            return function(*args, **kwargs)

    class DataDependenceCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.index.Tensor:
                is_blocking = any(index is not None and index.dtype == torch.bool for index in args[1])
            else:
                is_blocking = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                    *operator.tags
                }
            if is_blocking:
                counts[str(operator)] += 1
            return operator(*args, **kwargs or {})

    with TransferCounter(), DataDependenceCounter():
        yield counts


def test_count_synchronizations_detects_each_kind():
    values = torch.ones(2, 2)
    with count_synchronizations() as counts:
        values.cpu(), float(values.sum()), values[values > 0], values[:, [0]], torch.tensor(1, device="cpu")
    assert counts.total() == 5


@pytest.mark.parametrize(
    ("settings", "has_teacher"),
    [
        (TINY_PAPER_SETTINGS, False),
        (TINY_VIT_SETTINGS, False),
        (TINY_SETTINGS | {"recipe": "edge", "backbone": "test_resnet"}, True),
    ],
    ids=["isw", "transformer", "student"],
)
def test_trainer_step_has_no_synchronization(
    settings, has_teacher, trained_run, day_dataset, tmp_path, monkeypatch
):
    run_step, counts_by_step = Trainer.run_step, []

    def run_counted_step(trainer, *arguments):
        with count_synchronizations() as counts:
            run_step(trainer, *arguments)
        counts_by_step.append(counts)

    monkeypatch.setattr(Trainer, "run_step", run_counted_step)
    robustseg.train(
        day_dataset, tmp_path, teacher=trained_run if has_teacher else None, **settings | {"steps": 3}
    )
    assert counts_by_step[2:] == [{}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_predict_stream_synchronizes_only_to_read_each_mask(options, trained_run, request):
    images = [draw_scene("day", index, (200, 300))[0] for index in range(3)]
    expected = robustseg.load(trained_run, "cpu", "float32", 144 * 216, **options).predict(images)
    request.getfixturevalue("_accelerator")
    model = robustseg.load(trained_run, "cpu", "float32", 144 * 216, **options)
    with count_synchronizations() as counts:
        predictions = [prediction for _, prediction in model.predict_stream(images, lambda rgb: rgb)]
        assert not counts
        masks = [prediction.mask() for prediction in predictions]
    assert counts == {"cpu": len(images)}
    assert np.mean(np.equal(masks, expected)) > 0.995


@pytest.mark.usefixtures("_accelerator")
def test_predict_stream_queues_one_batch_ahead(trained_run, monkeypatch):
    model, predict_batch, events = robustseg.load(trained_run, "cpu"), TorchBackend.predict_batch, []
    model.backend.max_batch_pixels = 2 * 48 * 72

    def record_batch(backend, images, output_size):
        events.append(f"batch of {len(images)}")
        return predict_batch(backend, images, output_size)

    monkeypatch.setattr(TorchBackend, "predict_batch", record_batch)
    for index, _ in model.predict_stream(range(5), lambda index: np.full((48, 72, 3), index, np.uint8)):
        events.append(index)
    assert events == ["batch of 2", "batch of 2", 0, 1, "batch of 1", 2, 3, 4]


@pytest.mark.usefixtures("_accelerator")
def test_predict_stream_yields_the_queued_batch_before_an_error(trained_run):
    model, indices = robustseg.load(trained_run, "cpu"), []
    model.backend.max_batch_pixels = 0
    stream = model.predict_stream(range(4), ([np.zeros((48, 72, 3), np.uint8)] * 3).__getitem__)
    with pytest.raises(IndexError):
        indices.extend(index for index, _ in stream)
    assert indices == [0, 1, 2]


def test_train_with_batched_validation_and_mask_estimation_gives_the_same_results(
    day_dataset, tmp_path, request
):
    expected = read_training_log(robustseg.train(day_dataset, tmp_path / "single", **TINY_PAPER_SETTINGS))[-1]
    request.getfixturevalue("_accelerator")
    actual = read_training_log(robustseg.train(day_dataset, tmp_path / "batched", **TINY_PAPER_SETTINGS))[-1]
    for key in "loss", "final_val_miou":
        assert actual[key] == pytest.approx(expected[key], rel=1e-3)


@given(st.integers(8, 90), st.integers(8, 90), st.floats(0.15, 3), st.sampled_from([3, 5]))
def test_resize_on_device_matches_opencv(height, width, scale, channel_count):
    rgb = np.random.default_rng(0).integers(256, size=(height, width, channel_count), dtype=np.uint8)
    size = round(scale * height), round(scale * width)
    actual = resize_on_device(torch.from_numpy(rgb), size).numpy()
    np.testing.assert_allclose(actual.astype(int), resize_image(rgb, size), atol=1)


@pytest.mark.parametrize(
    ("device_memory", "is_tiled", "batch_size"), [(80e9, False, 4), (4e9, False, 1), (2e9, True, 1)]
)
def test_sliding_window_limits_follow_the_device_memory(device_memory, is_tiled, batch_size, trained_model):
    backend = copy.copy(trained_model.backend)
    backend.device_memory, backend.max_batch_pixels = int(device_memory), 9_000_000
    window = SlidingWindow(backend, InferenceOptions(), make_metadata("test_vit3"))
    assert (window.is_tiled((1024, 2048)), window.get_batch_size((1024, 2048))) == (is_tiled, batch_size)
