"""How well the quality score ranks images by mIoU, its cost, and the coverage of `evaluate`'s interval."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from statistics import median

import numpy as np
from common import describe_machine, measure_seconds
from scipy.stats import spearmanr

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.data.subsampling import subsample_evenly
from robustseg.evaluation.datasets import bind_samples
from robustseg.evaluation.intervals import bootstrap_iou
from robustseg.evaluation.metrics import ConfusionMatrix, IouCounts
from robustseg.inference.quality import estimate_quality

DRAW_COUNT, FRAMES_PER_DRAW = 300, 10


def sum_counts(confusions: Sequence[ConfusionMatrix], dataset: Dataset, classes: Sequence[str]) -> IouCounts:
    """Return the total of `confusions`, between the classes of `dataset` and the predicted `classes`."""
    total = ConfusionMatrix(dataset.classes, classes)
    total.matrix += np.sum([confusion.matrix for confusion in confusions], 0)
    return total.compute_iou_counts()


def measure_coverage(
    confusions: Sequence[ConfusionMatrix], dataset: Dataset, classes: Sequence[str]
) -> float:
    """Return the fraction of random draws from `confusions` whose interval contains the mIoU of all."""
    rng, expected = np.random.default_rng(0), sum_counts(confusions, dataset, classes).miou
    hit_count = 0
    for _ in range(DRAW_COUNT):
        drawn = [confusions[index] for index in rng.choice(len(confusions), FRAMES_PER_DRAW, replace=False)]
        image_counts = [confusion.compute_iou_counts() for confusion in drawn]
        estimate, _ = bootstrap_iou(sum_counts(drawn, dataset, classes), image_counts)
        assert estimate.low is not None
        assert estimate.high is not None
        hit_count += estimate.low <= expected <= estimate.high
    return hit_count / DRAW_COUNT


def measure_dataset(model: robustseg.Model, dataset: Dataset, limit: int | None) -> str:
    """Return the results of `model` on up to `limit` validation images of `dataset`, as one line."""
    samples = subsample_evenly(dataset.list_samples("val"), limit)
    model = bind_samples(model, samples)
    qualities, confusions, cost_ratios = [], [], []
    for sample in samples:
        rgb, target = sample.read(input_format=model.input_format)
        start_time = time.perf_counter()
        prediction = model.predict_pixels(rgb)
        pass_seconds = time.perf_counter() - start_time
        cost_ratios.append(measure_seconds(partial(estimate_quality, prediction)) / pass_seconds)
        confusion = ConfusionMatrix(dataset.classes, model.classes)
        confusion.update(target, prediction.mask())
        if confusion.compute_miou() is not None:
            qualities.append(estimate_quality(prediction))
            confusions.append(confusion)
    counts = [confusion.compute_iou_counts() for confusion in confusions]
    miou_correlation = spearmanr(qualities, [item.miou for item in counts]).statistic
    reference_correlation = spearmanr(qualities, [item.reference_miou for item in counts]).statistic
    line = (
        f"{dataset.name}, {len(counts)} images: rank correlation {miou_correlation:.2f} with miou and "
        f"{reference_correlation:.2f} with reference_miou; the score adds {median(cost_ratios):.2%} to a pass"
    )
    if len(confusions) <= FRAMES_PER_DRAW:
        return line
    coverage = measure_coverage(confusions, dataset, model.classes)
    return f"{line}; the interval from {FRAMES_PER_DRAW} frames has {coverage:.0%} coverage"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+", help="Labelled data sets, whose `val` splits are used.")
    parser.add_argument("--limit", type=int, help="The maximum number of images per data set.")
    arguments = parser.parse_args()
    print(describe_machine())
    model = robustseg.load(arguments.model)
    for path in arguments.data:
        print(measure_dataset(model, Dataset(path), arguments.limit), flush=True)


if __name__ == "__main__":
    main()
