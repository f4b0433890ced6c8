"""Classifying a model's IoU relative to its source domain as "holds", "weakens" or "fails"."""

from collections.abc import Mapping, Sequence

from robustseg.reports.schema import ModelResult, RelativeResult, Verdict

# Thresholds on a target's IoU, in percent of the source's.
ROBUST_RELATIVE_IOU = 90  # At or above this, the verdict is "holds".
FAILING_RELATIVE_IOU = 70  # Below this, the verdict is "fails".
MIN_SOURCE_IOU = 10  # Below this IoU a class counts as not learnt, and a ratio to it is meaningless.
MIN_VERDICT_IMAGES = 5  # On each side of a comparison.


def assign_verdicts(model: ModelResult) -> None:
    """Set `model.largest_class`, and the `relative_iou` and `verdict` of each target and corruption."""
    source, *targets = model.domains.values()
    if len(source.confusion) > 1:
        model.largest_class = max(source.confusion, key=lambda name: sum(source.confusion[name].values()))
    for target in targets:
        image_count = min(len(source.images), len(target.images))
        _assign_verdict(target, source.iou_values, target.iou_values, model.largest_class, image_count)
    if benchmark := model.stress:
        for result in benchmark.conditions.values():
            _assign_verdict(result, benchmark.clean_iou, result.iou, model.largest_class, benchmark.images)


def _assign_verdict(
    result: RelativeResult,
    source_iou: Mapping[str, float],
    target_iou: Mapping[str, float],
    largest_class: str | None,
    image_count: int,
) -> None:
    result.relative_iou = _compute_relative_iou(source_iou, target_iou, largest_class)
    if result.relative_iou is not None and image_count >= MIN_VERDICT_IMAGES:
        result.verdict = _get_verdict(result.relative_iou)


def _get_verdict(relative_iou: float) -> Verdict:
    if relative_iou >= ROBUST_RELATIVE_IOU:
        return "holds"
    return "fails" if relative_iou < FAILING_RELATIVE_IOU else "weakens"


def _compute_relative_iou(
    source_iou: Mapping[str, float], target_iou: Mapping[str, float], largest_class: str | None
) -> float | None:
    """Return `100 * sum(target_iou) / sum(source_iou)`: the minimum with and without `largest_class`.

    A background class has a high IoU even if the model predicts nothing else. It is identified by its pixel
    count because its name is arbitrary.
    """

    def compute_ratio(classes: Sequence[str]) -> float:
        return 100 * sum(target_iou[name] for name in classes) / sum(source_iou[name] for name in classes)

    common_classes = [name for name in source_iou if name in target_iou]
    if sum(source_iou[name] for name in common_classes) < MIN_SOURCE_IOU * max(len(common_classes), 1):
        return None
    ratio = compute_ratio(common_classes)
    foreground_classes = [name for name in common_classes if name != largest_class]
    if any(source_iou[name] >= MIN_SOURCE_IOU for name in foreground_classes):
        return min(ratio, compute_ratio(foreground_classes))
    # Only the largest class was learnt. A drop in its IoU is informative, but a stable IoU is not.
    return ratio if ratio < ROBUST_RELATIVE_IOU else None
