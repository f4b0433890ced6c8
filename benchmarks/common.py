"""Helpers that the benchmarks share: synthetic data, timing, and the description of the machine."""

import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

from robustseg.config.inputs import DatasetStats, DeviceInfo
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import resolve_config
from robustseg.data.dataset import Dataset
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.formats.yaml_files import read_yaml, serialize_yaml
from robustseg.system.device import DeviceContext


def write_cityscapes_like_dataset(directory: Path, image_count: int) -> Path:
    """Write `image_count` synthetic 2048×1024 PNGs with 19 classes to `directory`, and return that path."""
    write_synthetic_dataset(directory, "day", {"train": range(image_count)}, (1024, 2048))
    config_file = directory / "dataset.yaml"
    config = read_yaml(config_file)
    config["classes"] += [f"unused {index}" for index in range(len(config["classes"]), 19)]
    config_file.write_text(serialize_yaml(config), encoding="utf-8")
    return directory


def build_paper_loader(dataset: Dataset, cache_gb: float, workers: int | None = None) -> TrainLoader:
    """Return a loader of `dataset` with the paper's augmentation, a cache of `cache_gb` and `workers`."""
    pooled_dataset = scan_datasets([dataset])
    device_info = DeviceInfo.from_context(DeviceContext.select_device("cpu"), 1)
    config = resolve_config(load_user_config("paper"), DatasetStats.from_dataset(pooled_dataset), device_info)
    return TrainLoader(pooled_dataset, config.data, cache_gb=cache_gb, workers=workers)


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function`, and return its wall time."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def describe_machine() -> str:
    """Return the processor's name, its bfloat16 support, the thread count and torch's version."""
    features = torch.cpu.get_capabilities()
    bfloat16 = [name for name in ("avx512_bf16", "amx_bf16") if features.get(name)] or ["no native bfloat16"]
    name = features.get("cpu_name", platform.machine())
    return f"{name} ({', '.join(bfloat16)}), {torch.get_num_threads()} threads, torch {torch.__version__}"
