"""Validation during training: the selection subset, the final score and the best model."""

import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from configs import make_config
from support import read_model_json, read_training_log

import robustseg
from robustseg.config.overhead_budget import ValidationPlan, plan_validation
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.training import step_count, timer, validation
from robustseg.training.trainer import Trainer

SETTINGS = {"backbone": "test_resnet", "head": "light", "weights": "none", "batch_size": 2, "crop": 64}
SETTINGS |= {"resize": "none", "device": "cpu", "precision": "float32"}
VAL_IMAGE_COUNT = 26


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    splits = {"train": range(4), "val": range(4, 4 + VAL_IMAGE_COUNT)}
    return write_synthetic_dataset(tmp_path_factory.mktemp("validation") / "day", "day", splits, (32, 32))


@pytest.mark.parametrize("steps", [1, 100, 40_000])
@pytest.mark.parametrize("split_size", [3, 20, 86])
def test_plan_validation_selects_on_at_least_20_images(steps, split_size):
    plan = plan_validation(make_config(steps=steps), split_size, 5e5)
    assert min(20, split_size) <= plan.image_count <= split_size


@pytest.mark.parametrize("resize", ["none", 9000])
def test_final_validation_of_a_short_run_matches_evaluate(resize, dataset_directory, tmp_path, capsys):
    robustseg.train(dataset_directory, tmp_path, **SETTINGS | {"resize": resize}, steps=4)
    model = robustseg.load(tmp_path, "cpu", "float32")
    expected_miou = robustseg.evaluate(model, dataset_directory).datasets["day"].miou
    assert read_training_log(tmp_path)[-1]["final_val_miou"] == pytest.approx(expected_miou, abs=0.01)
    assert f"on {VAL_IMAGE_COUNT} of {VAL_IMAGE_COUNT} validation images" in capsys.readouterr().err
    assert (
        read_model_json(tmp_path / "best")["drift"]
        == read_model_json(tmp_path / "model")["drift"]
        is not None
    )


@pytest.mark.parametrize(
    ("seconds_per_image", "expected_message"),
    [(0.3, "on 26 of 26"), (1.7, "on 2[0-5] of 26"), (4, "no time to score 20 validation images")],
)
def test_final_validation_of_a_timed_run_fits_in_its_minutes(
    seconds_per_image, expected_message, dataset_directory, tmp_path, monkeypatch, capsys
):
    fake_clock, run_inference = SimpleNamespace(seconds=0), Trainer.run_inference

    def run_fake_step(*_):
        fake_clock.seconds += 1

    def run_timed_inference(*arguments):
        fake_clock.seconds += seconds_per_image
        return run_inference(*arguments)

    monkeypatch.setattr(Trainer, "run_step", run_fake_step)
    monkeypatch.setattr(Trainer, "run_inference", run_timed_inference)
    for module in timer, step_count:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: fake_clock.seconds))
    robustseg.train(dataset_directory, tmp_path, **SETTINGS, minutes=1)
    assert fake_clock.seconds == pytest.approx(60, rel=0.1)
    assert re.search(expected_message, capsys.readouterr().err)
    assert read_model_json(tmp_path / "best")["drift"]


def test_model_selector_restores_a_best_score_only_for_the_same_subset(
    dataset_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(validation, "plan_validation", lambda *_: ValidationPlan(frozenset({2, 4}), 20))
    run_step, current_run, legacy_run = Trainer.run_step, tmp_path / "current", tmp_path / "legacy"

    def interrupt_third_step(trainer, step, *arguments):
        run_step(trainer, step, *arguments)
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        robustseg.train(dataset_directory, current_run, **SETTINGS, steps=4)
    (checkpoint_path,) = current_run.glob("checkpoint-*.pt")
    checkpoint = torch.load(checkpoint_path)
    checkpoint["state"]["best_miou"] = 101  # No later step can exceed it.
    torch.save(checkpoint, checkpoint_path)
    shutil.copytree(current_run, legacy_run)
    del checkpoint["state"]["best_image_count"], checkpoint["state"]["final_image_count"]
    torch.save(checkpoint, legacy_run / checkpoint_path.name)

    for run_directory in current_run, legacy_run:
        robustseg.train(dataset_directory, run_directory, **SETTINGS, steps=4)
    best_metadata = read_model_json(current_run / "best")
    assert (best_metadata["step"], read_model_json(legacy_run / "best")["step"]) == (2, 4)
    assert best_metadata["drift"] not in (None, read_model_json(current_run / "model")["drift"])
    last_row = read_training_log(current_run)[-1]
    assert (
        last_row["val_miou"]
        != last_row["final_val_miou"]
        == read_training_log(legacy_run)[-1]["final_val_miou"]
    )
