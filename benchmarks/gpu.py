"""Every CUDA test and GPU timing, on generated data and random weights. It takes a few minutes."""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from unittest.mock import patch

import cv2
import segmentation_models_pytorch as smp
import torch
from common import describe_machine, measure_seconds, write_cityscapes_like_dataset
from inference import build_eager_predictor
from loader import compare_worker_counts
from plain import PlainNetwork
from train_step import run_plain_steps

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.formats.metadata import ModelMetadata
from robustseg.models.registry import create_architecture
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import save_model

SECTIONS = ("tests", "inference", "training", "loader")
CITYSCAPES_SIZE, FRAME_SIZE = (2048, 1024), (640, 312)
ISW_NORMS = dict.fromkeys(("stem", "layer1", "layer2"), "instance")
# By name: the architecture, the input pixel count and the image size.
MODELS = {
    "ResNet-50": (create_architecture("resnet50", norms=ISW_NORMS), None, CITYSCAPES_SIZE),
    "Default": (create_architecture("dinov2-base"), 449_280, FRAME_SIZE),
    "fast": (create_architecture("dinov2-small"), 200_000, FRAME_SIZE),
    "edge": (create_architecture("mobilenetv4_conv_small", head="light"), 449_280, FRAME_SIZE),
}
DEFAULT_SETTINGS = {
    "backbone": "dinov2-base",
    "tune": "adapters",
    "blocks": 8,
    "crop": 308,
    "resize": 600_000,
}
TRAINING_SETTINGS = {
    "paper, 16 × 768²": {"recipe": "paper", "mask_after": 0, "mask_trials": 1, "mask_images": 2},
    "paper, uncached": {
        "recipe": "paper",
        "mask_after": 0,
        "mask_trials": 1,
        "mask_images": 2,
        "cache_gb": 0,
    },
    "Default, 16 × 308²": DEFAULT_SETTINGS,
}
BATCH_SIZE, STEPS_PER_INTERVAL, FILE_COUNT = 16, 25, 200


def measure_median_ms(function: Callable[[], object], count: int = 20) -> float:
    """Return the median time of `count` calls of `function`, after four that warm it up."""
    return 1e3 * median([measure_seconds(function) for _ in range(4 + count)][4:])


def time_inference(dataset: Dataset, directory: Path) -> None:
    """Print the time from an image of `dataset` to its mask, with the models and outputs in `directory`."""
    sample = dataset.list_samples("train")[0]
    rgb = sample.read()[0]
    print("| Model | Image | One image, ms | In a list, ms | Speed-up over plain |\n|---|---|--:|--:|--:|")
    peer = smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=len(dataset.classes))
    plain_predictor = build_eager_predictor(PlainNetwork(), "cuda")
    plain_ms = {
        size: measure_median_ms(partial(plain_predictor, cv2.resize(rgb, size)))
        for size in (CITYSCAPES_SIZE, FRAME_SIZE)
    }
    peer_ms = measure_median_ms(partial(build_eager_predictor(peer, "cuda"), rgb))
    for size, ms in plain_ms.items():
        print(f"| ResNet-50, plain | {size} | {ms:.1f} | | 1 |")
    print(f"| smp | {CITYSCAPES_SIZE} | {peer_ms:.1f} | | {plain_ms[CITYSCAPES_SIZE] / peer_ms:.1f} |")
    for name, (architecture, resize, size) in MODELS.items():
        colours = ["#808080"] * len(dataset.classes)
        metadata = ModelMetadata(
            architecture=architecture, classes=dataset.classes, colours=colours, resize=resize
        )
        save_model(directory / name, Segmentor(metadata), metadata)
        model, image = robustseg.load(directory / name, "cuda"), cv2.resize(rgb, size)
        ms = measure_median_ms(partial(model.predict, image))
        list_ms = measure_median_ms(partial(model.predict, [image] * 60), 3) / 60
        print(f"| {name} | {size} | {ms:.1f} | {list_ms:.1f} | {plain_ms[size] / ms:.1f} |", flush=True)

    for kind, file in {"images": sample.image, "masks": sample.annotation.file}.items():
        (dataset.root / kind / "val").mkdir()
        for index in range(FILE_COUNT):
            shutil.copyfile(file, dataset.root / kind / f"val/{index}.png")
    model = robustseg.load(directory / "ResNet-50", "cuda")
    model.predict([rgb] * 16)
    commands = {
        "evaluate": partial(robustseg.evaluate, model, dataset.root),
        "predict": partial(robustseg.predict, model, dataset.root / "images/val", directory / "predictions"),
    }
    for name, command in commands.items():
        print(f"{name}, ResNet-50, {FILE_COUNT} PNGs: {FILE_COUNT / measure_seconds(command):.0f} images/s")
    for kind in "images", "masks":
        shutil.rmtree(dataset.root / kind / "val")


def time_training(dataset: Dataset, directory: Path) -> None:
    """Print the step time of `train` on `dataset`, from its loader and with a batch resident on the GPU."""
    open_batches, loaded_step_count = TrainLoader.open_batches, 3 * STEPS_PER_INTERVAL

    @contextmanager
    def open_then_repeat(loader: TrainLoader, _: object, **options: bool) -> Iterator[Iterator[object]]:
        with open_batches(loader, range(loaded_step_count + loader.workers), **options) as batches:
            resident_batch = [tensor.cuda() for tensor in next(batches)]
            yield chain(islice(batches, loaded_step_count), repeat(resident_batch))

    print("| Recipe | ms per step | Resident data | Ratio | Peak GB | Warm-up, s |\n|---" + "|--:" * 5 + "|")
    for name, settings in TRAINING_SETTINGS.items():
        torch.cuda.reset_peak_memory_stats()
        with patch.object(TrainLoader, "open_batches", open_then_repeat):
            run = robustseg.train(
                dataset.root,
                directory / name,
                weights="none",
                device="cuda",
                batch_size=BATCH_SIZE,
                steps=5 * STEPS_PER_INTERVAL,
                log_every=STEPS_PER_INTERVAL,
                **settings,
            )
        with (run / "logs/csv/metrics.csv").open() as log:
            seconds = [float(row["seconds"]) for row in csv.DictReader(log)]
        ms, resident_ms = (1e3 * (seconds[end] - seconds[end - 1]) / STEPS_PER_INTERVAL for end in (2, 4))
        peak_gb = torch.cuda.max_memory_allocated() / 1e9
        print(
            f"| {name} | {ms:.1f} | {resident_ms:.1f} | {resident_ms / ms:.0%} | "
            f"{peak_gb:.1f} | {seconds[0]:.1f} |",
            flush=True,
        )
    options = {"data": dataset.root, "device": "cuda", "steps": 24, "batch_size": BATCH_SIZE, "crop": 768}
    end_times = run_plain_steps(argparse.Namespace(**options))
    print(f"| paper, plain | {1e3 * (end_times[-1] - end_times[3]) / (len(end_times) - 4):.1f} | | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    sections, start_time = parser.parse_args().sections, time.perf_counter()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    if "tests" in sections:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "tests/test_cuda.py",
            "tests/test_ranks.py",
            "-k",
            "cuda or gpu",
        ]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    print(f"{torch.cuda.get_device_name()}; {describe_machine()}")
    with tempfile.TemporaryDirectory() as name:
        dataset = Dataset(write_cityscapes_like_dataset(Path(name, "data"), 4))
        if "inference" in sections:
            time_inference(dataset, Path(name, "inference"))
        if "training" in sections:
            time_training(dataset, Path(name, "training"))
        if "loader" in sections:
            compare_worker_counts(dataset, 4)
    print(f"Finished in {time.perf_counter() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
