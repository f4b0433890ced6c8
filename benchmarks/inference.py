"""Latency from image to mask of each model, against plain PyTorch and segmentation_models.pytorch.

MODEL should be the paper's ResNet-50, trained: masks of noise take longer to upsample than real ones.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
from common import describe_machine
from plain import PlainNetwork, normalize_image

import robustseg
from robustseg.data.synthetic import draw_scene
from robustseg.formats.images import read_image


def build_eager_predictor(network: torch.nn.Module, device: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an RGB image to its mask that runs `network` in eager float32 on `device`."""
    network = network.to(device).eval()

    @torch.no_grad()
    def predict(rgb: np.ndarray) -> np.ndarray:
        logits = network(normalize_image(rgb)[None].to(device))
        return (logits[0] if isinstance(logits, tuple) else logits).argmax(1)[0].cpu().numpy()

    return predict


def measure_directory_overhead(model: robustseg.Model, rgb: np.ndarray, count: int) -> float:
    """Return the time of `predict` on `count` copies of `rgb`, relative to decode + `model` + encode."""
    with tempfile.TemporaryDirectory() as directory_size:
        files = [Path(directory_size, f"{index}.png") for index in range(count)]
        for file in files:
            cv2.imwrite(str(file), rgb[..., ::-1])
        start_time = time.perf_counter()
        for file in files:
            mask = model.predict(image := cv2.imread(str(file), cv2.IMREAD_COLOR_RGB))
            cv2.imencode(".png", mask), cv2.imencode(".jpg", image)
        sequential_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
        robustseg.predict(model, files, Path(directory_size, "out"))
        return (time.perf_counter() - start_time) / sequential_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="Model directories, runs and exported files.")
    parser.add_argument("--image", type=Path, help="Default: a synthetic scene.")
    parser.add_argument("--size", type=int, nargs=2, default=(2048, 1024), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory-size", type=int, default=0, help="Also time `predict` on N files.")
    arguments = parser.parse_args()
    rgb = read_image(arguments.image) if arguments.image else draw_scene("day", 0, (512, 1024))[0]
    rgb = cv2.resize(rgb, arguments.size, interpolation=cv2.INTER_CUBIC)
    peer = smp.DeepLabV3Plus("resnet50", encoder_weights=None, classes=19)
    variants = {
        "plain": build_eager_predictor(PlainNetwork(), arguments.device),
        "smp DeepLabV3+": build_eager_predictor(peer, arguments.device),
    }
    models = {
        str(path): robustseg.load(path, arguments.device, arguments.precision, "none")
        for path in arguments.models
    }
    variants |= {name: model.predict for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in variants}
    for round_index in range(arguments.rounds + 1):
        for name, predict in variants.items():
            # Round 0 is a warm-up, for which the slow CPU variants take a small image.
            image = (
                rgb if round_index or name in models or arguments.device != "cpu" else rgb[:64, :64].copy()
            )
            start_time = time.perf_counter()
            predict(image)
            times[name].append(time.perf_counter() - start_time)
    print(describe_machine() if arguments.device == "cpu" else torch.cuda.get_device_name())
    for name, (_, *durations) in times.items():
        speedup = median(times["plain"][1:]) / median(durations)
        line = f"{name}: {1e3 * median(durations):,.1f} ms, {speedup:.1f}× plain"
        if arguments.directory_size and name in models:
            overhead = measure_directory_overhead(models[name], rgb, arguments.directory_size)
            line += f"; a directory takes {overhead:.2f}× its parts"
        print(line)


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
