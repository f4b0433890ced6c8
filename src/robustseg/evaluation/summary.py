"""The printed form of an `Evaluation`: its table and its notes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING

from robustseg.data.splits import ALL_SPLITS
from robustseg.errors import format_argument, format_truncated_list
from robustseg.evaluation.mask_values import describe_encoding
from robustseg.evaluation.model_labels import format_model_labeled_note
from robustseg.evaluation.protocols import MAPILLARY_CROP
from robustseg.formats.class_names import find_background_index, find_common_spellings
from robustseg.formats.metadata import format_adaptation_note
from robustseg.formats.sizes import describe_resize
from robustseg.formats.tables import MISSING_VALUE, Table, format_decimal

if TYPE_CHECKING:
    from robustseg.evaluation.results import DatasetScore, Evaluation, Protocol


def build_evaluation_table(result: Evaluation) -> Table:
    """Return the IoUs of `result` with a column for each data set, a row for each class, and the means."""
    scores = result.datasets.values()
    spellings = find_common_spellings([list(score.iou) for score in scores])
    columns = [{spellings[name]: iou for name, iou in score.iou.items()} for score in scores]
    class_rows = [
        [name, *(format_decimal(column.get(name)) for column in columns)]
        for name in dict.fromkeys(chain(*columns))
    ]
    footer_rows = []

    def add_row(name: str, format_score: Callable[[DatasetScore], str]) -> None:
        footer_rows.append([name, *map(format_score, scores)])

    add_row("mIoU", lambda score: format_decimal(score.miou))
    if any(score.miou_interval for score in scores):
        add_row("95% confidence interval", lambda score: _format_interval(score.miou_interval))
    if any(score.foreground_miou not in (None, score.miou) for score in scores):
        add_row("foreground mIoU", lambda score: format_decimal(score.foreground_miou))
    if any(score.reference_miou != score.miou for score in scores):
        add_row("reference mIoU", lambda score: format_decimal(score.reference_miou))
    add_row("mean Dice", lambda score: format_decimal(score.mean_dice))
    if any(score.foreground_miou not in (None, score.miou) for score in scores):
        add_row("foreground Dice", lambda score: format_decimal(_compute_foreground_dice(score)))
    if any(score.boundary_f1 for score in scores):
        add_row("boundary F1", lambda score: format_decimal(score.foreground_boundary_f1))
        add_row("HD95 (pixels)", lambda score: format_decimal(score.foreground_hd95))
    add_row("classes in mIoU", lambda score: str(len(score.classes)))
    add_row("images", lambda score: f"{score.images:,}")
    if any(score.model_labelled for score in scores):
        add_row("model-labelled masks", lambda score: f"{score.model_labelled:,}")
    return Table("IoU (%)", list(result.datasets), class_rows, footer_rows)


def _compute_foreground_dice(score: DatasetScore) -> float | None:
    background_index = find_background_index(score.classes)
    values = [score.dice[name] or 0 for index, name in enumerate(score.classes) if index != background_index]
    return fmean(values) if values else None


def build_miou_table(results: Mapping[str, Evaluation]) -> Table:
    """Return the mIoU of each model in `results` (rows) on each data set (columns)."""
    names = list(next(iter(results.values())).datasets)
    rows = [
        [model, *(format_decimal(result.datasets[name].miou) for name in names)]
        for model, result in results.items()
    ]
    return Table("mIoU (%)", names, rows)


def iter_evaluation_notes(result: Evaluation) -> Iterator[str]:
    """Yield the lines under the table of `result`: exclusions, overlaps and the protocol."""
    scores, protocol = result.datasets, result.protocol
    if len(scores) > 1:
        yield f"Mean mIoU over {len(scores)} data sets: {fmean(score.miou for score in scores.values()):.1f}"
    for name, score in scores.items():
        yield from (f"{name}: {note}" for note in _iter_dataset_notes(name, score, protocol))
        if score.model_labelled:
            yield format_model_labeled_note(name, score.model_labelled, score.images)
    if any(score.boundary_f1 for score in scores.values()):
        yield (
            "Boundary F1 and HD95 are means over the foreground classes. Where only one of an image's two "
            "masks has a class, they are 0 and the image diagonal."
        )
    if protocol.adapted_to:
        yield format_adaptation_note(protocol.adapted_to)
    yield _format_protocol(protocol)


def _iter_dataset_notes(name: str, score: DatasetScore, protocol: Protocol) -> Iterator[str]:
    if score.unknown_to_model:
        yield f"not scored, as the model has no such class: {', '.join(score.unknown_to_model)}."
        if len(score.classes) == 1:
            yield (
                f"WARNING: only '{score.classes[0]}' was scored, so the mIoU says little. If the model "
                f"names the other classes differently, match them with {format_argument('class_map')}."
            )
    if absent_classes := [key for key in score.iou if key not in (*score.classes, *score.unknown_to_model)]:
        yield f"not in the mIoU, as no mask has them: {', '.join(absent_classes)}."
    if score.view == MAPILLARY_CROP:
        yield "scored on the paper's central crop, 1536 pixels high."
    if score.divided_by_rule and protocol.split != ALL_SPLITS:
        argument = format_argument("split", ALL_SPLITS)
        yield f"it has no splits, so only a part was scored. `{argument}` scores all of it."
    if score.left_out:
        yield f"{score.left_out:,} excluded or known bad pairs were skipped."
    if score.tiled:
        yield f"{score.tiled:,} images exceeded the size limit, and were tiled (sliding window)."
    if resizes := [
        f"{size} at {describe_resize(resize)}"
        for size, resize in protocol.selected_resizes.get(name, {}).items()
        if resize != protocol.resize
    ]:
        yield f"scored as crops or mosaics: {format_truncated_list(resizes)}."
    if encoding_name := protocol.mask_values.get(name):
        yield f"the predicted masks were read as {describe_encoding(encoding_name)}."
    if score.resized:
        yield f"{score.resized:,} predicted masks had another size, and were stretched to the ground truth's."
    if score.excluded_trained_on:
        yield f"{score.excluded_trained_on:,} images that the model was trained on were excluded."
    if score.trained_on:
        yield _format_training_overlap(score)


def _format_training_overlap(score: DatasetScore) -> str:
    labelled_count = score.trained_on - score.trained_on_unlabelled
    advice = f" `{format_argument('exclude_trained_on', 'all')}` excludes them."
    return (
        f"the model was trained on {score.trained_on:,} of these images: {labelled_count:,} with labels and "
        f"{score.trained_on_unlabelled:,} without.{advice if score.trained_on < score.images else ''}"
    )


def _format_protocol(protocol: Protocol) -> str:
    prefix = f"Split '{protocol.split}', protocol '{protocol.name}'"
    class_map_note = ", with a class map" if protocol.class_map else ""
    if protocol.mask_values:
        return f"{prefix}{class_map_note}; predicted masks from {protocol.model}."
    size = describe_resize(protocol.resize)
    if protocol.scales != [1]:
        size += f" times {', '.join(f'{scale:g}' for scale in protocol.scales)}"
    size += ", with horizontal flips" * protocol.flip
    return (
        f"{prefix}, at {size}{class_map_note}; "
        f"{protocol.precision} on {protocol.device} with {protocol.runtime}."
    )


def _format_interval(interval: tuple[float, float] | None) -> str:
    return MISSING_VALUE if interval is None else "–".join(map(format_decimal, interval))
