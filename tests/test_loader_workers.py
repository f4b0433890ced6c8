"""The loader's worker processes, and the cache that they share."""

import errno
import multiprocessing
import os
import select
import shutil
import signal
import sys
import tempfile
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from configs import make_config
from support import TINY_PAPER_SETTINGS, load_batches, read_run_results

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.dataloading.cache import SampleCache
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.dataloading.workers import start_workers
from robustseg.errors import UserError
from robustseg.training.trainer import Trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are processes only on Linux")

SAMPLE_BYTES = 48 * 72 * 4


def make_loader(directory, **options):
    config = make_config("paper", crop=40, batch_size=4).data
    return TrainLoader(scan_datasets([Dataset(directory)]), config, **options)


def list_cached_indices(cache, samples, monkeypatch):
    """Return the indices of the `samples` that `cache` returns without decoding them."""
    with monkeypatch.context() as patch:
        patch.setattr(Sample, "read", Mock(side_effect=LookupError))
        cached_indices = []
        for index, sample in enumerate(samples):
            try:
                cache.read_sample(sample)
            except LookupError:
                continue
            cached_indices.append(index)
    return cached_indices


def make_filled_cache(directory, max_bytes):
    dataset = Dataset(directory)
    samples, cache = dataset.list_samples("train"), SampleCache(dataset.classes, None)
    cache.reserve_slots(dict.fromkeys(samples, (48, 72)), max_bytes)
    for sample in samples * 2:
        np.testing.assert_equal(cache.read_sample(sample), sample.read())
    return cache, samples


def test_sample_cache_respects_max_bytes_and_leaves_no_file(day_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache, samples = make_filled_cache(day_dataset, int(3.5 * SAMPLE_BYTES))
    assert list_cached_indices(cache, samples, monkeypatch) == [0, 1, 2]
    assert not list(tmp_path.iterdir())


def test_sample_cache_takes_at_most_half_of_the_free_space(day_dataset, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=5 * SAMPLE_BYTES))
    assert list_cached_indices(*make_filled_cache(day_dataset, 10**9), monkeypatch) == [0, 1]


@pytest.mark.parametrize("is_short_write", [False, True])
def test_sample_cache_returns_intact_samples_on_a_full_disk(is_short_write, day_dataset, monkeypatch):
    pwrite, max_offset = os.pwrite, int(2.5 * SAMPLE_BYTES)

    def write_until_full(descriptor, content, offset):
        if offset + len(content) > max_offset and (offset >= max_offset or not is_short_write):
            raise OSError(errno.ENOSPC, "full")
        return pwrite(descriptor, content[: max_offset - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_until_full)
    assert list_cached_indices(*make_filled_cache(day_dataset, 10**9), monkeypatch) == [0, 1]


def test_workers_share_the_cache_and_match_one_uncached_thread(day_dataset, monkeypatch):
    cv2.GaussianBlur(np.zeros((1000, 1000), np.uint8), (9, 9), 2)  # OpenCV's thread pool precedes the fork.
    loader = make_loader(day_dataset, workers=3)
    actual, expected = (
        [[tensor.numpy() for tensor in batch] for batch in load_batches(item, range(12))]
        for item in (loader, make_loader(day_dataset, workers=1, cache_gb=0))
    )
    np.testing.assert_equal(actual, expected)
    samples = [scanned.sample for scanned in loader.dataset.train]
    assert list_cached_indices(loader.cache, samples, monkeypatch) == list(range(8))
    assert not multiprocessing.active_children()


def test_workers_have_distinct_global_generators():
    def write_noise(step, arrays):
        arrays[0][:] = np.random.randint(256, size=16), torch.randint(256, (16,))

    first, second = np.empty((2, 2, 16), np.uint8)
    with start_workers(write_noise, [(2, 16)], 2) as write_batch:
        write_batch(0, [first])
        write_batch(1, [second])
    assert (first != second).any(1).all()


class UnpicklableError(Exception):
    def __init__(self, *, reason):
        super().__init__(reason)


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (UserError("cause"), UserError),
        (KeyError("cause"), KeyError),
        (UnpicklableError(reason="cause"), RuntimeError),
        (ValueError("cause", lambda: None), RuntimeError),
    ],
)
def test_start_workers_raises_a_workers_error(error, expected_type):
    with (
        start_workers(Mock(side_effect=error), [(1,)], 2) as write_batch,
        pytest.raises(expected_type, match="cause"),
    ):
        write_batch(0, [np.empty(1, np.uint8)])


def test_train_reports_a_dead_worker_and_resumes_exactly(day_dataset, tmp_path, monkeypatch):
    settings, run_step = TINY_PAPER_SETTINGS | {"steps": 10, "workers": 2}, Trainer.run_step
    expected = read_run_results(
        robustseg.train(day_dataset, tmp_path / "reference", **settings | {"workers": 1})
    )

    def signal_workers(trainer, step, *arguments):
        if step < 2:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGKILL if step else signal.SIGTERM)
        run_step(trainer, step, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", signal_workers)
        with pytest.raises(UserError, match=r"worker \(pid \d+\) died with exit code -9"):
            robustseg.train(day_dataset, tmp_path / "run", **settings)
    assert list((tmp_path / "run").glob("checkpoint-*.pt"))
    assert read_run_results(robustseg.train(day_dataset, tmp_path / "run", **settings)) == expected


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_exit_when_their_parent_is_killed():
    read_descriptor, write_descriptor = os.pipe()

    def start_workers_and_die():
        with start_workers(Mock(), [(1,)], 3):
            os.kill(os.getpid(), signal.SIGKILL)

    parent = multiprocessing.get_context("fork").Process(target=start_workers_and_die)
    parent.start()
    os.close(write_descriptor)  # The workers have inherited it, so the pipe ends when the last one exits.
    assert select.select([read_descriptor], [], [], 30)[0]
    os.close(read_descriptor)
    parent.join()
    assert parent.exitcode == -signal.SIGKILL
