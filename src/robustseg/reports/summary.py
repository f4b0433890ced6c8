"""The sentences that summarise one model's results at the top of the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from robustseg.evaluation.corruption import IDENTICAL_AUGMENTATION
from robustseg.evaluation.model_labels import format_model_labeled_note
from robustseg.formats.metadata import format_adaptation_note
from robustseg.reports.schema import (
    UNKNOWN_TO_MODEL,
    CorruptionBenchmarkResult,
    DomainResult,
    ModelResult,
    UnlabeledResult,
    Verdict,
)
from robustseg.reports.verdicts import (
    FAILING_RELATIVE_IOU,
    MIN_SOURCE_IOU,
    MIN_VERDICT_IMAGES,
    ROBUST_RELATIVE_IOU,
)

_MAX_DEGRADED_CLASSES = 3


def summarize_model(model: ModelResult) -> list[str]:
    """Return the summary sentences of `model`, whose verdicts must already be assigned."""
    (_, source), *targets = model.domains.items()
    return [
        *_summarize_source(model),
        *(_summarize_target(name, target, source) for name, target in targets),
        *(_summarize_corruptions(model.stress) if model.stress else ()),
        *(_summarize_unlabeled(model.unlabelled) if model.unlabelled else ()),
        *_list_caveats(model),
    ]


def _summarize_source(model: ModelResult) -> Iterator[str]:
    name, source = next(iter(model.domains.items()))
    class_count = _format_count(len(source.iou), "class", "classes")
    note = f" Verdicts also count the score without {model.largest_class}." if model.largest_class else ""
    yield f"On its source, {name}, it scores {source.miou.value:.1f} mIoU over {class_count}.{note}"
    if low_iou_classes := [label for label, iou in source.iou_values.items() if iou < MIN_SOURCE_IOU]:
        yield f"Even there, its IoU is under {MIN_SOURCE_IOU} for {_join_names(low_iou_classes)}."
    unknown_classes = dict.fromkeys(
        label
        for domain in model.domains.values()
        for label, reason in domain.unscored.items()
        if reason == UNKNOWN_TO_MODEL
    )
    if unknown_classes:
        joined_names = _join_names([*unknown_classes])
        yield f"It does not know {joined_names}, so those pixels are in none of its scores."


def _summarize_target(name: str, target: DomainResult, source: DomainResult) -> str:
    if target.relative_iou is None:
        return f"On {name} it scores {target.miou.value:.1f} mIoU."
    if target.verdict is None:
        return (
            f"On {name} it scores {target.miou.value:.1f} mIoU. A verdict needs {MIN_VERDICT_IMAGES} images "
            f"of each domain: it has {len(target.images):,}, and the source has {len(source.images):,}."
        )
    threshold = FAILING_RELATIVE_IOU if target.verdict == "holds" else ROBUST_RELATIVE_IOU
    return (
        f"It {target.verdict} on {name}, with {target.miou.value:.1f} mIoU: "
        f"{target.relative_iou:.0f}% is kept."
        + _format_degraded_classes(source.iou_values, target.iou_values, threshold)
    )


def _summarize_corruptions(benchmark: CorruptionBenchmarkResult) -> Iterator[str]:
    results = benchmark.conditions
    relative_iou = {
        name: result.relative_iou for name, result in results.items() if result.relative_iou is not None
    }
    if not relative_iou:
        return
    image_count = _format_count(benchmark.images, "image", "images")
    if benchmark.images < MIN_VERDICT_IMAGES:
        yield f"The stress test has {image_count}, and a verdict needs {MIN_VERDICT_IMAGES}."
        return
    ranked_names = sorted(relative_iou, key=relative_iou.__getitem__)
    clauses = [
        f"{verdict} under {_join_names(names, len(ranked_names))}"
        for verdict in get_args(Verdict)
        if (names := [name for name in ranked_names if results[name].verdict == verdict])
    ]
    yield (
        f"In the stress test (a proxy from {image_count}, as the mean of its severities), "
        f"it {'; it '.join(clauses)}."
    )
    if names := [name for name in relative_iou if results[name].in_training == IDENTICAL_AUGMENTATION]:
        yield f"It was trained on the same synthetic {_join_names(names)}, so those scores are optimistic."
    if relative_iou[worst_name := ranked_names[0]] < ROBUST_RELATIVE_IOU:
        clean_miou, *_, severe_miou = results[worst_name].miou
        yield (
            f"The hardest is {worst_name}, which when severe takes it "
            f"from {clean_miou:.0f} to {severe_miou:.0f}."
            + _format_degraded_classes(benchmark.clean_iou, results[worst_name].iou, ROBUST_RELATIVE_IOU)
        )


def _summarize_unlabeled(result: UnlabeledResult) -> Iterator[str]:
    yield (
        f"In {result.name}, {result.drift.unusual:.0f}% of frames are outliers, against 5% in the source. "
        f"The median drift is {result.drift.median:.1f}, against 1 for the source."
    )
    if result.unreadable:
        yield f"Left out as unreadable: {_join_names(result.unreadable)}."


def _list_caveats(model: ModelResult) -> Iterator[str]:
    """Yield the reasons why the metrics of `model` may overestimate its generalisation."""
    for name, domain in model.domains.items():
        if domain.trained_on:
            yield f"It was trained on {domain.trained_on:,} images of {name}, so that score is optimistic."
        if domain.model_labelled:
            yield format_model_labeled_note(name, domain.model_labelled, len(domain.images))
    if model.adapted_to:
        yield format_adaptation_note(model.adapted_to)


def _format_degraded_classes(
    source_iou: Mapping[str, float], target_iou: Mapping[str, float], threshold: float
) -> str:
    """Return a sentence on the classes with the lowest relative IoU below `threshold`, or an empty string."""
    relative_iou = {
        name: 100 * target_iou[name] / iou
        for name, iou in source_iou.items()
        if name in target_iou and iou >= MIN_SOURCE_IOU
    }
    descriptions = [
        f"{name} (IoU {source_iou[name]:.0f} to {target_iou[name]:.0f})"
        for name in sorted(relative_iou, key=relative_iou.__getitem__)[:_MAX_DEGRADED_CLASSES]
        if relative_iou[name] < threshold
    ]
    return f" First to fail: {_join_names(descriptions)}." if descriptions else ""


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _join_names(names: Sequence[str], max_count: int = 6) -> str:
    """Return `names` as "a, b and c". If there are more than `max_count`, the last item is "N more"."""
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
