"""Training samples per second from 2048×1024 PNGs with the paper's augmentation, against plain Pillow.

Both get one thread and produce a normalised float32 tensor. In training, robustseg normalises on the device.
The last lines give the throughput of the worker processes, on a set that is larger than the cache.
"""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import cv2
import torch
from common import build_paper_loader, describe_machine, measure_seconds, write_cityscapes_like_dataset
from plain import MEAN, STD, load_plain_sample

from robustseg.data.dataset import Dataset
from robustseg.models.cpu_kernels.dispatch import normalize_channels
from robustseg.system.threads import count_usable_cores


def build_sample_function(dataset: Dataset, cache_gb: float) -> Callable[[int], object]:
    """Return a function from an index to a normalised crop of `dataset`, with a cache of `cache_gb`."""
    loader = build_paper_loader(dataset, cache_gb)
    mean, std = 255 * torch.tensor(MEAN), 255 * torch.tensor(STD)
    for index in range(4 * len(dataset.list_samples("train")) if cache_gb else 0):  # Fills the cache.
        loader[index]
    return lambda index: normalize_channels(torch.from_numpy(loader[index][0])[None], mean, std)


def compare_loaders(dataset: Dataset, sample_count: int) -> None:
    """Print the throughput of each loader over `sample_count` samples of `dataset`."""
    samples = dataset.list_samples("train")
    variants = {
        "plain": lambda index: load_plain_sample(
            samples[index % len(samples)].image, samples[index % len(samples)].annotation.file, 768
        ),
        "robustseg, first pass": build_sample_function(dataset, cache_gb=0),
        "robustseg, cached": build_sample_function(dataset, cache_gb=4),
    }
    seconds = dict.fromkeys(variants, 0.0)
    for index in range(sample_count):  # Interleaved, so that load on the machine affects all alike.
        for variant, load_sample in variants.items():
            start_time = time.perf_counter()
            load_sample(index)
            seconds[variant] += time.perf_counter() - start_time
    print(f"{describe_machine()}; {len(samples)} images, {sample_count} samples")
    for variant, total_seconds in seconds.items():
        print(
            f"{variant:<22} {sample_count / total_seconds:6.1f} samples/s  "
            f"{seconds['plain'] / total_seconds:5.1f}× plain"
        )


def compare_worker_counts(dataset: Dataset, batches_per_worker: int) -> None:
    """Print the throughput of 1, 2, 4, ... workers on `dataset`, with `batches_per_worker` each."""
    rates = {}
    for worker_count in (2**power for power in range(min(count_usable_cores(), 16).bit_length())):
        loader = build_paper_loader(dataset, cache_gb=0.01, workers=worker_count)
        with loader.open_batches(range(batch_count := batches_per_worker * worker_count)) as batches:
            seconds = measure_seconds(lambda: deque(batches, maxlen=0))
        rates[worker_count] = rate = batch_count * loader.config.batch_size / seconds
        print(
            f"{worker_count:>2} workers: {rate:6.1f} samples/s, {rate / rates[1] / worker_count:.2f}× linear"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data set with id masks, instead of synthetic images")
    parser.add_argument("--samples", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as directory:
        dataset = Dataset(arguments.data or write_cityscapes_like_dataset(Path(directory), 16))
        compare_loaders(dataset, arguments.samples)
        compare_worker_counts(dataset, 8)
