"""Foreground mIoU of the default recipe and of a U-Net, on the source and the targets of six image families.

Each finished row is added to the scores file, and is not run again. Delete a row there to repeat it.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from common import describe_machine
from unet_peer import UnetPeer

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.evaluation.metrics import ClassMatcher
from robustseg.system.device import DeviceContext


class Family(NamedTuple):
    """The directory names of a source and its targets, and the settings that its labels require."""

    source: str
    targets: list[str]
    settings: tuple[tuple[str, float], ...] = ()


FAMILIES = {
    "vessels": Family("vessels-hrf", ["vessels-chase"]),
    "cracks": Family("cracks-deepcrack", ["cracks-cfd"]),
    "polyps": Family("polyps-kvasir", ["polyps-clinicdb"]),
    "aerial": Family("aerial-dubai", ["aerial-dubai-suburbs"]),
    "night": Family("night-msrs-day", ["night-msrs-night"]),
    "streets": Family("idda", ["camvid-day", "camvid-dusk", "kitti"], (("see_through", 0.8),)),
}
METHODS = ("robustseg", "unet", "unet-long")
LONG_UNET_STEPS = 6000  # About ten times the default's budget, on any machine.


def score_unet(unet: UnetPeer, classes: list[str], dataset: Dataset) -> float:
    """Return the foreground mIoU on the `val` split of `dataset` of `unet`, which predicts `classes`."""
    evaluator = Evaluator.from_function(lambda image: unet.predict_mask(image.rgb), dataset.classes, classes)
    evaluator.process_images(LabeledImage(*sample.read()) for sample in dataset.list_samples("val"))
    iou = evaluator.get_confusion().compute_iou_counts().iou
    return ClassMatcher(dataset.classes, classes, {}).compute_foreground_mean(iou)


def run_robustseg(paths: list[Path], settings: dict[str, float]) -> tuple[int, list[float]]:
    """Train the default with `settings` on `paths[0]`. Return its step count and its score on each path."""
    with tempfile.TemporaryDirectory() as directory:
        model = robustseg.load(robustseg.train(paths[0], directory, device="cpu", **settings), "cpu")
        scores = [score.foreground_miou for score in robustseg.evaluate(model, paths).datasets.values()]
    return model.metadata.step, scores


def run_unet(paths: list[Path], seed: int, device: str, **budget: float) -> tuple[int, list[float]]:
    """Train the U-Net from `seed` on `device` within `budget`. Return as `run_robustseg` for `paths`."""
    datasets = [Dataset(path) for path in paths]
    classes = datasets[0].classes
    device_context = DeviceContext.select_device(device)
    unet = UnetPeer(len(classes), seed, device_context.device, device_context.precision == "bfloat16")
    step_count = unet.fit_samples([sample.read() for sample in datasets[0].list_samples("train")], **budget)
    return step_count, [score_unet(unet, classes, dataset) for dataset in datasets]


def measure_row(family: Family, method: str, arguments: argparse.Namespace) -> dict[str, object]:
    """Return the scores of `method` on `family`, with the data, budget and seed in `arguments`."""
    paths = []
    for name in (family.source, *family.targets):
        if not (matches := [root / name for root in arguments.data if (root / name).is_dir()]):
            raise SystemExit(f"No DATA directory contains '{name}'. Add one, or choose other --families.")
        paths.append(matches[0])
    if method == "robustseg":
        settings = {"minutes": arguments.minutes, "seed": arguments.seed, **dict(family.settings)}
        step_count, scores = run_robustseg(paths, settings)
    elif method == "unet":
        step_count, scores = run_unet(paths, arguments.seed, "cpu", seconds=60 * arguments.minutes)
    else:
        step_count, scores = run_unet(paths, arguments.seed, "auto", steps=LONG_UNET_STEPS)
    source_score, *target_scores = scores
    return {
        "steps": step_count,
        "source": round(source_score, 1),
        "target": round(fmean(target_scores), 1),
        "machine": describe_machine(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="Directories that contain the data sets.")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--minutes", type=float, default=3, help="Use 10 without native bfloat16.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_name("results") / "domains.json")
    arguments = parser.parse_args()
    rows = json.loads(arguments.scores.read_bytes()) if arguments.scores.exists() else {}
    for family_name in arguments.families:
        for method in arguments.methods:
            budget = f"{LONG_UNET_STEPS} steps" if method == "unet-long" else f"{arguments.minutes:g} minutes"
            if (key := f"{family_name}, {method}, {budget}, seed {arguments.seed}") not in rows:
                rows[key] = measure_row(FAMILIES[family_name], method, arguments)
                arguments.scores.write_text(
                    json.dumps(rows, indent=1, sort_keys=True) + "\n", encoding="utf-8"
                )
    print("| Run | Steps | Source | Target | Machine |\n|---|--:|--:|--:|---|")
    for key, row in sorted(rows.items()):
        print(f"| {key} | {row['steps']:,} | {row['source']} | {row['target']} | {row['machine']} |")


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
