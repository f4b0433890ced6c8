"""The time of `predict` on a list, of `model.module` and of the quality score, relative to a loop."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from common import describe_machine

import robustseg
from robustseg.data.synthetic import draw_scene

ROUND_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="RGB models.")
    parser.add_argument("--images", type=int, default=4)
    arguments = parser.parse_args()
    images = [draw_scene("day", index, (312, 640))[0] for index in range(arguments.images)]
    tensors = (torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255).split(1)
    print(describe_machine())
    for path in arguments.models:
        model = robustseg.load(path, "cpu").pin_resize()
        variants = {
            "loop": lambda model=model: [model.predict(image) for image in images],
            "list": lambda model=model: model.predict(images),
            "module": lambda model=model: [model.module(tensor).shape for tensor in tensors],
            "quality": lambda model=model: [model.estimate_quality(image) for image in images],
        }
        seconds = dict.fromkeys(variants, np.inf)
        for _ in range(ROUND_COUNT):
            for name, run_variant in variants.items():
                start_time = time.perf_counter()
                run_variant()
                seconds[name] = min(seconds[name], time.perf_counter() - start_time)
        ratios = ", ".join(f"{name} {value / seconds['loop']:.2f}×" for name, value in seconds.items())
        print(
            f"{model.metadata.architecture.backbone}: {1e3 * seconds['loop'] / len(images):.0f} ms; {ratios}"
        )


if __name__ == "__main__":
    main()
