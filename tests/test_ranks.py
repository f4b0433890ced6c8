"""Multi-process training and evaluation: agreement with one process, launchers, signals and failures."""

import json
import shutil
import socket
import sys
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from fork_server import PYTHON
from rank_jobs import run_training_steps
from support import (
    TINY_PAPER_SETTINGS,
    compute_relative_error,
    format_cli_options,
    read_run_results,
    read_training_log,
    start_cli_process,
    wait_until,
)

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.distributed.communicator import Communicator
from robustseg.distributed.launcher import run_distributed

SETTINGS = TINY_PAPER_SETTINGS | {"batch_size": 4, "steps": 6, "log_every": 1}
ENDLESS_SETTINGS = SETTINGS | {"steps": 10**6}
# For a new interpreter, in which resnet_tiny is not registered.
PORTABLE_SETTINGS = SETTINGS | {"backbone": "test_resnet", "head": "light"}
SINGLE_THREAD_ENV = {"OMP_NUM_THREADS": 1}  # As torchrun sets it. Rounding depends on the thread count.
requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


class ProcessSpec(NamedTuple):
    """The extra CLI arguments of one process, and its keyword arguments for `start_cli_process`."""

    cli_arguments: list
    start_options: dict


def build_node_specs(port):
    endpoint = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [ProcessSpec(["--nodes", 2], endpoint | {"NODE_RANK": node_rank}) for node_rank in (0, 1)]


def build_slurm_specs(port):
    job_env = {"SLURM_NTASKS": 2, "SLURM_NNODES": 1, "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": port}
    # Task 0 is a new interpreter, which tests the imports and the shutdown that a fork skips.
    return [
        ProcessSpec([], job_env | {"SLURM_PROCID": task_id, "SLURM_LOCALID": task_id, "python": executable})
        for task_id, executable in enumerate((PYTHON, sys.executable))
    ]


def build_torchrun_specs(port):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    return [ProcessSpec([], {"launcher": torchrun, "PYTHON_EXEC": sys.executable})]


def start_training(dataset_directory, run_directory, settings, *cli_arguments, **start_options):
    arguments = [dataset_directory, "--out", run_directory, *format_cli_options(settings), *cli_arguments]
    return start_cli_process("train", *arguments, **SINGLE_THREAD_ENV | start_options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def count_logged_steps(run_directory):
    csv_path = run_directory / "logs/csv/metrics.csv"
    return len(csv_path.read_text().splitlines()) - 1 if csv_path.exists() else 0


def find_worker_processes():
    """Return the workers by rank. They are the fork server's descendants, since the launcher is a fork."""
    descendants = psutil.Process().children(recursive=True)
    running = [child for child in descendants if child.status() != psutil.STATUS_ZOMBIE]
    return {int(child.environ()["RANK"]): child for child in running if "RANK" in child.environ()}


@pytest.fixture(scope="module")
def two_process_run(day_dataset, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        return robustseg.train(day_dataset, tmp_path_factory.mktemp("two"), devices=2, **PORTABLE_SETTINGS)


@pytest.fixture(scope="module")
def unsplit_results():
    return run_training_steps(Communicator())


@pytest.fixture
def _without_fork_server(monkeypatch):
    """CUDA cannot be initialised in a fork of a process that has queried it."""
    monkeypatch.setattr(sys, "executable", PYTHON)


@pytest.mark.parametrize(("process_count", "accumulate"), [(2, 1), (3, 1), (1, 3)])
def test_trainer_gradient_and_covariance_masks_match_the_unsplit_batch(
    process_count, accumulate, unsplit_results
):
    expected = unsplit_results
    actual = run_distributed(partial(run_training_steps, accumulate=accumulate), process_count)
    assert compute_relative_error(actual.gradient, expected.gradient) < 1e-4
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    assert expected.losses["loss_whitening"] > 0
    np.testing.assert_equal(actual.covariance_masks, expected.covariance_masks)


def test_trainer_state_is_identical_on_all_ranks():
    job = partial(run_training_steps, freeze_batch_norm=False, step_count=2)
    rank_zero_hash, rank_one_hash = run_distributed(job, 2).state_hashes
    assert rank_zero_hash == rank_one_hash


@requires_two_gpus
@pytest.mark.usefixtures("_without_fork_server")
def test_sync_batch_norm_matches_one_gpu():
    job = partial(run_training_steps, device="cuda", freeze_batch_norm=False)
    assert compute_relative_error(run_distributed(job, 2).gradient, job(Communicator()).gradient) < 0.1


@requires_two_gpus
@pytest.mark.usefixtures("_without_fork_server")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_train_resumes_from_the_saved_weights_on_two_gpus(precision, day_dataset, tmp_path):
    settings = PORTABLE_SETTINGS | {"device": "cuda", "precision": precision, "steps": 200}
    with start_training(day_dataset, tmp_path, settings, "--devices", 2) as process:
        wait_until(lambda: count_logged_steps(tmp_path) >= 100, process)
        process.terminate()
        process.communicate()
    resume_step = count_logged_steps(tmp_path)
    robustseg.train(day_dataset, tmp_path, devices=2, **settings)
    losses = [row["loss_main"] for row in read_training_log(tmp_path)]
    assert np.mean(losses[resume_step : resume_step + 3]) < 0.8 * np.mean(losses[:3])


def test_train_rejects_nodes_with_different_precisions(day_dataset, tmp_path):
    with ExitStack() as stack:
        processes = []
        for spec, precision in zip(build_node_specs(find_free_port()), ("float32", "bfloat16"), strict=True):
            settings = SETTINGS | {"precision": precision}
            process = start_training(
                day_dataset, tmp_path, settings, *spec.cli_arguments, **spec.start_options
            )
            processes.append(stack.enter_context(process))
        for process in processes:
            assert "cpu in bfloat16 and cpu in float32" in process.communicate()[1]


def test_train_uses_the_same_steps_and_learning_rates_in_two_processes(
    two_process_run, day_dataset, tmp_path
):
    expected_rows = read_training_log(robustseg.train(day_dataset, tmp_path, **PORTABLE_SETTINGS))
    rows = read_training_log(two_process_run)
    assert [(row["step"], row["lr"]) for row in rows] == [(row["step"], row["lr"]) for row in expected_rows]
    # The loss differs a little, since each rank's batch norm sees half of the batch.
    assert rows[0]["loss"] == pytest.approx(expected_rows[0]["loss"], rel=0.1)


@pytest.mark.parametrize("build_specs", [build_node_specs, build_slurm_specs, build_torchrun_specs])
def test_train_gives_identical_results_with_every_launcher(
    build_specs, two_process_run, day_dataset, tmp_path
):
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                start_training(
                    day_dataset, tmp_path, PORTABLE_SETTINGS, *spec.cli_arguments, **spec.start_options
                )
            )
            for spec in build_specs(find_free_port())
        ]
        stderr = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * len(processes), stderr
    assert stderr.count("on 2 processes") == 1
    assert read_run_results(tmp_path) == read_run_results(two_process_run)


def test_train_saves_on_sigterm_and_resumes_in_two_processes_or_one(day_dataset, tmp_path):
    settings = SETTINGS | {"steps": 12, "mask_after": 0}
    reference_run, resumed_run, single_process_run = (tmp_path / name for name in ("reference", "two", "one"))
    # The reference job runs concurrently, which checks that two jobs can share a host.
    with start_training(day_dataset, reference_run, settings, "--devices", 2) as reference_process:
        with start_training(day_dataset, resumed_run, settings, "--devices", 2) as process:
            wait_until(lambda: count_logged_steps(resumed_run) >= 2, process)
            process.terminate()
            stderr = process.communicate()[1]
        assert (process.returncode, stderr.count("The same command resumes")) == (143, 1)
        shutil.copytree(resumed_run, single_process_run)
        with start_training(day_dataset, resumed_run, settings, "--devices", 2) as process:
            assert "Resuming from step" in process.communicate()[1]
        reference_process.communicate()
    assert read_run_results(resumed_run) == read_run_results(reference_run)
    rows = read_training_log(robustseg.train(day_dataset, single_process_run, **settings))
    assert [row["lr"] for row in rows] == [row["lr"] for row in read_training_log(reference_run)]


@pytest.mark.parametrize("target", ["rank_zero", "rank_one", "launcher"])
def test_launcher_and_workers_all_exit_when_one_is_killed(target, day_dataset, tmp_path):
    with start_training(day_dataset, tmp_path, ENDLESS_SETTINGS, "--devices", 2) as launcher:
        wait_until(lambda: count_logged_steps(tmp_path) >= 1, launcher)
        workers = find_worker_processes()
        {"rank_zero": workers[0], "rank_one": workers[1], "launcher": launcher}[target].kill()
        stderr = launcher.communicate(timeout=60)[1]  # Returns once no process holds the pipes.
    assert launcher.returncode != 0
    assert "Traceback" not in stderr
    assert target == "launcher" or "killed by SIGKILL" in stderr


def test_launcher_reports_a_workers_user_error_once(day_dataset, tmp_path):
    dataset_copy, run_directory = shutil.copytree(day_dataset, tmp_path / "data"), tmp_path / "run"
    settings = ENDLESS_SETTINGS | {"cache_gb": 0}
    with start_training(dataset_copy, run_directory, settings, "--devices", 2) as launcher:
        wait_until(lambda: count_logged_steps(run_directory) >= 1, launcher)
        (dataset_copy / "images/train/0003.png").unlink()
        stderr = launcher.communicate(timeout=60)[1]
    assert (launcher.returncode, stderr.count("Error"), stderr.count("0003.png does not exist")) == (1, 1, 1)
    assert "Traceback" not in stderr
    assert list(run_directory.glob("checkpoint-*"))


def test_evaluate_counts_the_same_pixels_in_one_two_and_three_processes(trained_run, run_cli, tmp_path):
    dataset_directory = write_synthetic_dataset(tmp_path / "fog", "fog", {"val": range(5)}, (96, 144))
    tables, results = set(), []
    for process_count in (1, 2, 3):
        json_path = tmp_path / f"{process_count}.json"
        tables.add(
            run_cli(
                "evaluate", trained_run, dataset_directory, "--devices", process_count, "--json", json_path
            )[1]
        )
        results.append(json.loads(json_path.read_text()))
    assert results[0] == results[1] == results[2]
    fog_result = results[0]["datasets"]["fog"]
    assert (fog_result["images"], sum(fog_result["pixels"].values())) == (5, 5 * 96 * 144)
    assert len(tables) == 1


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"devices": 2}, "batch_size=2 .* 2 device"),
        ({"accumulate": 2}, "`batch_size` of 4 or more"),
        ({"devices": 0}, "must be from 1"),
        ({"nodes": 2}, "needs MASTER_ADDR"),
    ],
)
def test_train_rejects_an_invalid_topology_before_writing(settings, expected_message, day_dataset, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        robustseg.train(day_dataset, tmp_path / "run", **TINY_PAPER_SETTINGS | settings)
    assert not (tmp_path / "run").exists()
