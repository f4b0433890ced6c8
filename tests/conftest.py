import gc
import os
import sys
from functools import cache

# Two workers share two cores, and small networks gain nothing from threads. Child processes inherit it.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from fork_server import serve_forks
from hypothesis import settings

import robustseg
from robustseg.cli.app import main
from robustseg.data.synthetic import write_synthetic_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis looks for references with gc.get_referrers, which skips frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collectstart():
    import tiny_backbones  # noqa: F401 - not at the top, since xdist's controller would import torch too.


def pytest_collection_finish():
    gc.set_threshold(100_000)
    gc.freeze()  # Each full collection would otherwise traverse every object of the imported libraries.


def pytest_sessionfinish():
    gc.unfreeze()  # At exit, nanobind reports frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def _temporary_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("ROBUSTSEG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Fork each `python -m robustseg` from a preloaded process. `fork_server.PYTHON` starts a new one."""
    with serve_forks() as executable, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", executable)
        yield


@pytest.fixture(scope="session", autouse=True)
def _disabled_fsync():
    """Skip fsync, which is slow and matters only after a power loss."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def _cached_onnx_registry():
    """Build the exporter's operator table once. It would parse the source of every operator per export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture
def _zero_initial_weights(monkeypatch):
    """Skip the random initialisation of large networks whose weights are overwritten or only counted."""
    import torch

    for name in ("kaiming_normal_", "kaiming_uniform_"):
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, *_, **__: torch.nn.init.zeros_(tensor))


@pytest.fixture(scope="session")
def day_dataset(tmp_path_factory):
    splits = {"train": range(8), "val": range(8, 11)}
    return write_synthetic_dataset(tmp_path_factory.mktemp("data") / "day", "day", splits, (48, 72))


@pytest.fixture(scope="session")
def night_dataset(tmp_path_factory):
    return write_synthetic_dataset(
        tmp_path_factory.mktemp("data") / "night", "night", {"val": range(3)}, (48, 72)
    )


@pytest.fixture(scope="session")
def trained_run(day_dataset, tmp_path_factory):
    """A finished ISW run. Tests must not change it."""
    from support import TINY_PAPER_SETTINGS

    return robustseg.train(
        day_dataset, tmp_path_factory.mktemp("runs") / "isw", **TINY_PAPER_SETTINGS | {"steps": 30}
    )


@pytest.fixture(scope="session")
def trained_model(trained_run):
    return robustseg.load(trained_run, device="cpu", precision="float32")


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the CLI in this process, and returns (exit status, stdout, stderr)."""

    def invoke_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["robustseg", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        code = exit_info.value.code
        return (1, stdout, stderr + code) if isinstance(code, str) else (code or 0, stdout, stderr)

    return invoke_cli
