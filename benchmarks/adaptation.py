"""The gain of `adapt` in foreground mIoU, over the base model trained as much longer on its source.

Alternate images of a target are the unlabelled data, and the others are scored. Runs are kept in --out, so a
repeated command resumes them. With --steps, the control gets more steps, since each of them is cheaper.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from common import describe_machine
from domains import FAMILIES, Family

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.data.subsampling import subsample_evenly
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.evaluation.metrics import ClassMatcher
from robustseg.formats.metadata import read_metadata

# Each pair is named after its target.
PAIRS = {
    target: family for family in FAMILIES.values() for target in family.targets if target != "camvid-day"
}
ADAPTATION_TIME_FACTOR = 2


def find_dataset(name: str, roots: list[Path]) -> Path:
    """Return the directory `name` in the first of `roots` that has it."""
    if not (matches := [root / name for root in roots if (root / name).is_dir()]):
        raise SystemExit(f"No DATA directory contains '{name}'. Add one, or choose other --pairs.")
    return matches[0]


def score_run(run: Path, samples: list[Sample]) -> float | None:
    """Return the foreground mIoU of the model of `run` on `samples`."""
    model, classes = robustseg.load(run), samples[0].classes
    evaluator = Evaluator.from_model(model, classes)
    evaluator.process_images(
        LabeledImage(*sample.read(input_format=model.input_format)) for sample in samples
    )
    iou = evaluator.get_confusion().compute_iou_counts().iou
    return ClassMatcher(classes, model.classes, {}).compute_foreground_mean(iou)


def measure_pair(target: str, family: Family, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the step count and the score of each model for `target`, with the options in `arguments`."""
    source, directory = find_dataset(family.source, arguments.data), arguments.out / target
    samples = Dataset(find_dataset(target, arguments.data)).list_samples("val")
    (unlabelled := directory / "unlabelled").mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples[::2]):
        shutil.copyfile(sample.image, unlabelled / f"{index:04}{sample.image.suffix}")

    settings: dict[str, Any] = {"seed": arguments.seed, **dict(family.settings), **dict(arguments.set)}
    base_length = {"steps": arguments.steps} if arguments.steps else {"minutes": arguments.minutes}
    base = arguments.base or robustseg.train(source, arguments.out / family.source, **settings | base_length)
    length = base_length if arguments.steps else {"minutes": ADAPTATION_TIME_FACTOR * arguments.minutes}
    adapted = robustseg.adapt(base, source, directory / "adapted", unlabelled=unlabelled, **settings | length)

    recipe = read_metadata(adapted).recipe or {}
    if arguments.steps:
        length = {"steps": round(arguments.control_factor * arguments.steps)}
    sizes = {key: recipe[key] for key in ("crop", "batch_size", "blocks")}
    control = robustseg.train(source, directory / "control", weights=base, **settings | sizes | length)

    scored_samples = subsample_evenly(samples[1::2], arguments.limit)
    return {
        name: {"steps": read_metadata(run).step, "score": score_run(run, scored_samples)}
        for name, run in {"base": base, "control": control, "adapted": adapted}.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="Directories that contain the data sets.")
    parser.add_argument("--out", type=Path, required=True, help="The directory for the runs and scores.json.")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument(
        "--minutes", type=float, default=3, help="Of the base. Use 10 without native bfloat16."
    )
    parser.add_argument("--steps", type=int, help="Of the base and of adaptation, in place of --minutes.")
    parser.add_argument(
        "--control-factor", type=float, default=2.9, help="The control's multiple of --steps."
    )
    parser.add_argument("--base", type=Path, help="A trained base model, for a single pair.")
    parser.add_argument("--limit", type=int, help="The maximum number of scored images.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--set", action="append", default=[], type=lambda text: text.split("=", 1), metavar="KEY=VALUE"
    )
    arguments = parser.parse_args()
    if arguments.base and len(arguments.pairs) > 1:
        parser.error("--base needs exactly one of --pairs")
    rows = {target: measure_pair(target, PAIRS[target], arguments) for target in arguments.pairs}
    results = {"machine": describe_machine(), "pairs": rows}
    (arguments.out / "scores.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    gains = {target: row["adapted"]["score"] - row["control"]["score"] for target, row in rows.items()}
    print("| Target | Base | Trained longer | Adapted | Gain |\n|---|--:|--:|--:|--:|")
    for target, row in rows.items():
        cells = " | ".join(f"{entry['score']:.1f} ({entry['steps']:,} steps)" for entry in row.values())
        print(f"| {target} | {cells} | {gains[target]:+.1f} |")
    print(f"Mean gain: {fmean(gains.values()):+.1f}")


if __name__ == "__main__":
    robustseg.enable_heap_tuning()  # As the CLI does.
    main()
