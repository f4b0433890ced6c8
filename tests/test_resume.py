"""Resuming after signals, crashes and I/O errors; divergence; and run directories that do not match."""

import errno
import os
import random
import resource
import shutil
import signal
import time
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from support import (
    TINY_PAPER_SETTINGS,
    TINY_VIT_SETTINGS,
    format_cli_options,
    read_model_json,
    read_run_results,
    read_training_log,
    save_image,
    snapshot_directory,
    start_cli_process,
    wait_until,
    write_text,
)
from torch.utils.tensorboard import SummaryWriter

import robustseg
from robustseg import UserError
from robustseg.dataloading.loader import TrainLoader
from robustseg.formats.atomic import LOCK_FILE
from robustseg.objectives.cross_entropy import CrossEntropyLoss
from robustseg.training import memory
from robustseg.training.checkpoints import CheckpointStore
from robustseg.training.trainer import Trainer

# The covariance mask is estimated after two steps, in two trials of three images.
SETTINGS = TINY_PAPER_SETTINGS | {
    "steps": 6,
    "mask_after": 1 / 3,
    "mask_trials": 2,
    "mask_images": 3,
    "log_every": 2,
}
BASELINE_SETTINGS = TINY_PAPER_SETTINGS | {"method": "baseline"}
TRAINED_RUN_SETTINGS = TINY_PAPER_SETTINGS | {"steps": 30}


@pytest.fixture(scope="module")
def expected_results(day_dataset, tmp_path_factory):
    """The weight hashes and losses of an uninterrupted run."""
    return read_run_results(robustseg.train(day_dataset, tmp_path_factory.mktemp("reference"), **SETTINGS))


@pytest.fixture
def spy_on_method(monkeypatch):
    """Return a function that records a method's calls in a list, and runs `hook` before call `call_index`."""

    def install_spy(owner, method_name, call_index=None, hook=None):
        calls, method = [], getattr(owner, method_name)

        def record_call(self, *arguments):
            calls.append(arguments)
            if len(calls) - 1 == call_index:
                hook()
            return method(self, *arguments)

        monkeypatch.setattr(owner, method_name, record_call)
        return calls

    return install_spy


@pytest.fixture
def crash_at_step(spy_on_method, day_dataset, tmp_path):
    """Return a function that aborts a run in `tmp_path` without saving, as a power failure would."""

    def train_until_crash(step):
        spy_on_method(Trainer, "run_step", step, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            robustseg.train(day_dataset, tmp_path, **SETTINGS, checkpoint_every=2)

    return train_until_crash


def list_checkpoint_steps(run_directory):
    return [int(path.stem.split("-")[1]) for path in CheckpointStore(run_directory).list_files()]


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def inject_nan_losses(monkeypatch, nan_steps):
    compute_losses, steps = CrossEntropyLoss.forward, count()

    def compute_corrupted_losses(self, *arguments):
        factor = float("nan") if next(steps) in nan_steps else 1
        return {name: loss * factor for name, loss in compute_losses(self, *arguments).items()}

    monkeypatch.setattr(CrossEntropyLoss, "forward", compute_corrupted_losses)


def edit_dataset_config(dataset_directory, old_text, new_text):
    config_path = dataset_directory / "dataset.yaml"
    write_text(config_path, config_path.read_text().replace(old_text, new_text))


@pytest.mark.parametrize(
    ("method_name", "call_index", "signal_number", "checkpoint_step"),
    [
        ("run_step", 0, signal.SIGINT, 1),
        ("run_step", 2, signal.SIGTERM, 2),  # In the first trial of the mask estimation.
        ("run_inference", 8, signal.SIGINT, 2),  # In its second trial.
        ("run_step", 4, signal.SIGTERM, 5),
        ("run_inference", 12, signal.SIGTERM, 6),  # In the validation after the last step.
        ("run_inference", 17, signal.SIGTERM, 6),  # In the drift statistics.
    ],
)
def test_train_saves_on_a_signal_and_resumes_exactly(
    method_name,
    call_index,
    signal_number,
    checkpoint_step,
    day_dataset,
    expected_results,
    spy_on_method,
    tmp_path,
):
    original_handler = signal.getsignal(signal_number)
    inference_calls = spy_on_method(Trainer, "run_inference")
    spy_on_method(Trainer, method_name, call_index, lambda: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit):
        robustseg.train(day_dataset, tmp_path, **SETTINGS)
    assert list_checkpoint_steps(tmp_path) == [checkpoint_step]
    assert signal.getsignal(signal_number) == original_handler
    with pytest.raises(UserError, match="has not finished"):
        robustseg.load(tmp_path)

    inference_calls.clear()
    sample_calls = spy_on_method(TrainLoader, "__getitem__")
    assert read_run_results(robustseg.train(day_dataset, tmp_path, **SETTINGS, workers=1)) == expected_results
    assert sample_calls == [(index,) for index in range(2 * checkpoint_step, 12)]
    if call_index == 8:
        # The first trial is not repeated: 3 images with their augmented views, 3 to validate, 6 for drift.
        assert len(inference_calls) == 15


def test_train_resumes_exactly_after_repeated_kills(day_dataset, expected_results, tmp_path):
    rng, exit_statuses = random.Random(0), []
    options = format_cli_options(SETTINGS | {"checkpoint_every": 1})
    for step in (1, 2, 4):
        with start_cli_process("train", day_dataset, "--out", tmp_path, *options) as process:
            wait_until(lambda step=step: max(list_checkpoint_steps(tmp_path), default=0) >= step, process)
            if step == 4:  # Kill it during a save.
                wait_until(lambda: any(tmp_path.glob(".partial-*")), process)
            else:
                time.sleep(rng.uniform(0, 0.05))
        exit_statuses.append(process.returncode)
    assert exit_statuses == [-signal.SIGKILL] * 3
    assert read_run_results(robustseg.train(day_dataset, tmp_path, **SETTINGS)) == expected_results
    assert not list(tmp_path.glob(".partial-*"))


def test_checkpoint_minutes_triggers_checkpoints(day_dataset, spy_on_method, tmp_path):
    save_calls = spy_on_method(CheckpointStore, "prepare_write")
    robustseg.train(day_dataset, tmp_path, **BASELINE_SETTINGS, checkpoint_minutes=1e-9)
    assert list(dict.fromkeys(step for step, *_ in save_calls)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("corrupt_file", "corrupted_steps", "expected_message"),
    [
        (truncate_file, [4], "from step 2"),
        (flip_one_bit, [4], "from step 2"),
        (truncate_file, [4, 2], "restarting from step 0"),
    ],
)
def test_checkpoint_store_reports_and_skips_corrupted_files(
    corrupt_file,
    corrupted_steps,
    expected_message,
    day_dataset,
    expected_results,
    crash_at_step,
    tmp_path,
    capsys,
):
    crash_at_step(5)
    assert list_checkpoint_steps(tmp_path) == [4, 2]
    for step in corrupted_steps:
        corrupt_file(tmp_path / f"checkpoint-{step:06}.pt")
    with (tmp_path / "logs/csv/metrics.csv").open("a") as csv_file:
        csv_file.write("1,0.")  # A truncated row.
    assert read_run_results(robustseg.train(day_dataset, tmp_path, **SETTINGS)) == expected_results
    stderr = capsys.readouterr().err
    assert "checkpoint-000004.pt is truncated or damaged" in stderr
    assert expected_message in stderr


def test_checkpoint_store_keeps_files_after_a_read_error(day_dataset, crash_at_step, tmp_path, monkeypatch):
    crash_at_step(5)
    monkeypatch.setattr(torch, "load", Mock(side_effect=OSError("Input/output error")))
    with pytest.raises(UserError, match="Input/output error"):
        robustseg.train(day_dataset, tmp_path, **SETTINGS)
    assert list_checkpoint_steps(tmp_path) == [4, 2]


def test_metrics_logger_loses_no_row_on_a_full_disk(day_dataset, expected_results, tmp_path, monkeypatch):
    def fail_at_second_row(summary_writer, name, value, step):
        if step == 4:
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(SummaryWriter, "add_scalar", fail_at_second_row)
        with pytest.raises(OSError, match=r"Free disk space.*logs"):
            robustseg.train(day_dataset, tmp_path, **SETTINGS)
    assert read_run_results(robustseg.train(day_dataset, tmp_path, **SETTINGS)) == expected_results


def test_checkpoint_store_keeps_the_last_file_on_a_full_disk(
    day_dataset, expected_results, crash_at_step, run_cli, tmp_path
):
    crash_at_step(3)
    checkpoint_bytes = (tmp_path / "checkpoint-000002.pt").read_bytes()
    options = format_cli_options(SETTINGS | {"checkpoint_every": 2})
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint_bytes) // 2, hard_limit))
    try:
        exit_status, _, stderr = run_cli("train", day_dataset, "--out", tmp_path, *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exit_status == 1
    assert stderr.endswith("checkpoint-000004.pt: File too large. Free disk space and rerun the command.")
    assert [path.read_bytes() for path in tmp_path.glob("**/*.pt")] == [checkpoint_bytes]
    assert read_run_results(robustseg.train(day_dataset, tmp_path, **SETTINGS)) == expected_results


@pytest.mark.parametrize("corrupt_file", [os.remove, truncate_file])
def test_train_names_an_unreadable_image_and_saves_the_completed_steps(
    corrupt_file, day_dataset, expected_results, spy_on_method, tmp_path
):
    dataset_copy, run_directory = shutil.copytree(day_dataset, tmp_path / "data"), tmp_path / "run"

    def corrupt_training_images():
        for path in (dataset_copy / "images/train").iterdir():
            corrupt_file(path)

    step_calls = spy_on_method(Trainer, "run_step", 1, corrupt_training_images)
    with pytest.raises(UserError, match=r"images/train/000\d\.png"):
        robustseg.train(dataset_copy, run_directory, **SETTINGS, cache_gb=0, workers=1)
    assert list_checkpoint_steps(run_directory) == [max(step for step, *_ in step_calls if step < 2) + 1]
    assert read_run_results(robustseg.train(day_dataset, run_directory, **SETTINGS)) == expected_results


def test_trainer_skips_and_counts_a_non_finite_step(day_dataset, tmp_path, monkeypatch, capsys):
    settings = BASELINE_SETTINGS | {"lr_power": 0}
    three_step_run = robustseg.train(day_dataset, tmp_path / "three_steps", **settings | {"steps": 3})
    inject_nan_losses(monkeypatch, [3])
    skipping_run = robustseg.train(day_dataset, tmp_path / "skipping", **settings)
    expected, actual = (load_file(run / "model/model.safetensors") for run in (three_step_run, skipping_run))
    assert all(torch.equal(actual[key], expected[key]) for key in expected if "num_batches" not in key)
    last_row = read_training_log(skipping_run)[-1]
    assert (last_row["skipped_steps"], last_row["loss"]) == (1, read_training_log(three_step_run)[-1]["loss"])
    assert "not finite: 1." in capsys.readouterr().err


def test_train_stops_after_ten_non_finite_steps_and_keeps_the_last_checkpoint(
    day_dataset, tmp_path, monkeypatch
):
    inject_nan_losses(monkeypatch, range(3, 100))
    settings = TINY_PAPER_SETTINGS | {"steps": 100, "log_every": 1, "checkpoint_every": 2}
    with pytest.raises(UserError, match=r"diverged by step 13.*10 steps were skipped.*`lr`"):
        robustseg.train(day_dataset, tmp_path, **settings)
    assert list_checkpoint_steps(tmp_path) == [2]


def test_grad_scaler_overflows_count_as_skipped_only_at_scale_one(day_dataset, tmp_path, monkeypatch):
    """Three overflows lower the scale from 8 to 1. The scale is restored from the checkpoint of step 2."""
    run_step, grad_scaler_class = Trainer.run_step, torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *_, **__: grad_scaler_class("cpu", init_scale=8))

    def run_step_with_nan_gradient(trainer, step, *arguments):
        with trainer.network.head.classify.bias.register_hook(lambda gradient: gradient * float("nan")):
            run_step(trainer, step, *arguments)
        if step == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", run_step_with_nan_gradient)
    settings = BASELINE_SETTINGS | {"steps": 20, "crop": 32, "log_every": 1}
    with pytest.raises(KeyboardInterrupt):
        robustseg.train(day_dataset, tmp_path, **settings)
    assert torch.load(tmp_path / "checkpoint-000002.pt")["trainer"]["precision"]["scale"] == 2
    with pytest.raises(UserError, match="diverged by step 13"):
        robustseg.train(day_dataset, tmp_path, **settings)


def test_train_saves_no_model_if_a_short_run_diverges(day_dataset, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        robustseg.train(day_dataset, tmp_path, **BASELINE_SETTINGS, lr=1e30)
    assert not list(tmp_path.glob("*/model.json"))


@pytest.mark.parametrize(
    "allocate_too_much", [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: np.empty(1 << 60, "u1")]
)
def test_train_explains_an_allocation_failure_and_allows_a_retry_with_other_settings(
    allocate_too_much, day_dataset, spy_on_method, tmp_path
):
    spy_on_method(CrossEntropyLoss, "forward", 0, allocate_too_much)
    with pytest.raises(UserError, match=r"Out of memory.*accumulate=2.*`batch_size` \(4\)"):
        robustseg.train(day_dataset, tmp_path, **TINY_PAPER_SETTINGS | {"batch_size": 4})
    robustseg.train(day_dataset, tmp_path, **TINY_PAPER_SETTINGS)
    assert read_model_json(tmp_path / "model")["recipe"]["batch_size"] == 2


def test_trainer_rejects_a_step_that_exceeds_host_memory(day_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory", lambda: 10**9)
    with pytest.raises(UserError, match=r"needs more than \d\.\d GB.* 1\.0.*`accumulate`"):
        robustseg.train(day_dataset, tmp_path, **TINY_PAPER_SETTINGS | {"batch_size": 32, "crop": 768})


def test_train_leaves_a_finished_run_unchanged_after_its_data_moves(trained_run, day_dataset, tmp_path):
    expected_files, moved_dataset = (
        snapshot_directory(trained_run),
        shutil.copytree(day_dataset, tmp_path / "moved"),
    )
    robustseg.train(moved_dataset, trained_run, **TRAINED_RUN_SETTINGS, seed=304, workers=1)
    assert snapshot_directory(trained_run) == expected_files


@pytest.mark.parametrize(
    ("modify_dataset", "expected_message"),
    [
        (
            lambda directory: save_image(directory / "masks/train/0001.png", np.zeros((48, 72), np.uint8)),
            r"changed.*masks/train/0001",
        ),
        (
            lambda directory: [path.unlink() for path in directory.glob("*/val/0008.png")],
            "'val' split of day has 3 samples in run.json, but 2",
        ),
        (lambda directory: edit_dataset_config(directory, "road", "street"), "classes.*day.*road.*street"),
        (
            lambda directory: edit_dataset_config(directory, "name:", "ignore: 99\nname:"),
            "maps the mask values 99 differently",
        ),
    ],
)
def test_train_rejects_changed_data_and_names_the_difference(
    modify_dataset, expected_message, trained_run, day_dataset, tmp_path
):
    expected_files, dataset_copy = (
        snapshot_directory(trained_run),
        shutil.copytree(day_dataset, tmp_path / "copy"),
    )
    modify_dataset(dataset_copy)
    with pytest.raises(UserError, match=expected_message):
        robustseg.train(dataset_copy, trained_run, **TRAINED_RUN_SETTINGS)
    assert snapshot_directory(trained_run) == expected_files


def test_train_rejects_changed_settings_and_names_the_difference(trained_run, day_dataset):
    expected_files = snapshot_directory(trained_run)
    with pytest.raises(UserError, match=r"steps=30 in run\.json, but steps=4"):
        robustseg.train(day_dataset, trained_run, **TINY_PAPER_SETTINGS)
    assert snapshot_directory(trained_run) == expected_files


def test_train_rejects_a_locked_or_non_empty_directory(day_dataset, tmp_path):
    with FileLock(tmp_path / LOCK_FILE), pytest.raises(UserError, match="Another process"):
        robustseg.train(day_dataset, tmp_path, **TINY_PAPER_SETTINGS)
    (tmp_path / "notes.txt").write_text("a user's file")
    with pytest.raises(UserError, match="already exists"):
        robustseg.train(day_dataset, tmp_path, **TINY_PAPER_SETTINGS)


def test_checkpoints_share_the_frozen_parameters_and_resume_exactly(day_dataset, spy_on_method, tmp_path):
    settings = TINY_VIT_SETTINGS | {"steps": 6, "rank": 1, "checkpoint_every": 1}
    expected = read_run_results(robustseg.train(day_dataset, tmp_path / "reference", **settings))
    spy_on_method(Trainer, "run_step", 3, Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        robustseg.train(day_dataset, run := tmp_path / "run", **settings)
    names = sorted(path.name for path in run.glob("*.pt"))
    assert names == ["checkpoint-000002.pt", "checkpoint-000003.pt", "frozen-000001.pt"]
    frozen, network = torch.load(run / names[2]), torch.load(run / names[1])["trainer"]["network"]
    assert "backbone.model.blocks.0.mlp.fc1.weight" in frozen
    assert all(network[key] == key for key in frozen)

    damaged_run = shutil.copytree(run, tmp_path / "damaged")
    flip_one_bit(damaged_run / names[2])
    assert CheckpointStore(damaged_run).load_latest() is None
    assert read_run_results(robustseg.train(day_dataset, run, **settings)) == expected
    assert not list(run.glob("*.pt"))


def test_checkpoint_store_writes_a_snapshot_and_notices_a_changed_frozen_parameter(tmp_path):
    store, frozen, trained = CheckpointStore(tmp_path), torch.zeros(3), torch.zeros(2)
    checkpoint = {"trainer": {"network": {"frozen": frozen, "trained": trained}, "objectives": {}}}
    for step in range(3):
        write_files = store.prepare_write(step, checkpoint, {"frozen": frozen})
        frozen += 1
        trained += 1
        write_files()
        network = CheckpointStore(tmp_path).load_latest()["trainer"]["network"]
        assert (network["frozen"].tolist(), network["trained"].tolist()) == ([step] * 3, [step] * 2)
    assert len(list(tmp_path.glob("frozen-*"))) == 2
