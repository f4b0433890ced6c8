"""Foreground mIoU after fine-tuning on ten frames that `select` has chosen with each strategy.

Alternate images of the target are the candidates, and the others are scored. The target's masks stand in for
corrected pre-labels.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from adaptation import score_run
from PIL import Image

import robustseg
from robustseg.data.dataset import Dataset

STRATEGIES = ("random", "informative")
FRAME_COUNT = 10


def measure_draw(base: Path, source: Path, target: Path, strategy: str, seed: int, **settings: Any) -> float:
    """Return the score on `target` of `base`, after fine-tuning on `source` and the frames of `strategy`."""
    dataset = Dataset(target)
    if dataset.classes != robustseg.load(base).classes:
        raise SystemExit(f"{target} must have the classes of {base}, in the same order.")
    samples = dataset.list_samples("val")
    with tempfile.TemporaryDirectory() as name:
        candidates, selected = Path(name, "candidates"), Path(name, "selected")
        candidates.mkdir()
        for index in range(0, len(samples), 2):
            shutil.copyfile(samples[index].image, candidates / f"{index:04}{samples[index].image.suffix}")
        robustseg.select(base, candidates, selected, FRAME_COUNT, strategy, seed=seed)
        for mask_path in (selected / "masks").glob("*.png"):
            Image.fromarray(samples[int(mask_path.stem)].read()[1]).save(mask_path)
        run = robustseg.train([source, selected], Path(name, "run"), weights=base, seed=seed, **settings)
        return score_run(run, samples[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "base", "source", "target":
        parser.add_argument(name, type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--steps", type=int, default=240)
    arguments = parser.parse_args()
    paths = arguments.base, arguments.source, arguments.target
    for strategy in STRATEGIES:
        scores = [
            measure_draw(*paths, strategy, seed, steps=arguments.steps) for seed in range(arguments.draws)
        ]
        print(
            f"{strategy}: {fmean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})", flush=True
        )


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
