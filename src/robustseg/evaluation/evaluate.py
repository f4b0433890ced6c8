"""`robustseg.evaluate`: the overlap and boundary metrics of a model, or of mask files, on data sets."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from robustseg.data.dataset import Dataset, open_datasets
from robustseg.data.samples import Sample, count_model_labelled
from robustseg.data.subsampling import subsample_evenly
from robustseg.distributed.communicator import Communicator
from robustseg.distributed.launcher import run_distributed
from robustseg.errors import UserError, format_argument, require_at_least
from robustseg.evaluation.datasets import (
    index_datasets_by_name,
    match_classes,
    match_raster_splitting,
    require_iou_counts,
)
from robustseg.evaluation.image_scores import (
    average_boundary_scores,
    compute_miou_interval,
    score_image,
)
from robustseg.evaluation.image_table import ScoredImages, write_image_table
from robustseg.evaluation.mask_directory import StoredPredictions, is_mask_directory
from robustseg.evaluation.mask_values import AUTO, validate_mask_values
from robustseg.evaluation.metrics import ClassMatcher
from robustseg.evaluation.predictions import ModelPredictions, Predictions, SamplesByDataset
from robustseg.evaluation.protocols import WHOLE_IMAGE, get_transform_name, validate_protocol
from robustseg.evaluation.results import DatasetScore, Evaluation, Protocol
from robustseg.evaluation.training_overlap import TrainingImages, validate_exclusion
from robustseg.formats.atomic import atomic_write, require_replaceable
from robustseg.formats.class_maps import ClassMapSource
from robustseg.formats.metadata import BEST_MODEL_DIRECTORY, FINAL_MODEL_DIRECTORY, write_versioned_json
from robustseg.formats.paths import PathLike
from robustseg.inference.loading import ModelLike, build_model_loader, resolve_model
from robustseg.inference.model import Model
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched


@dataclass(frozen=True, kw_only=True)
class _Request:
    """The arguments of `evaluate`, which each rank receives."""

    source: Callable[[], Model] | Path  # A function that loads the model, or a directory of masks.
    data: PathLike | Sequence[PathLike]
    split: str
    class_map: ClassMapSource | None
    protocol: str
    limit: int | None
    exclude_trained_on: str | None
    mask_values: PathLike
    boundary: bool
    json_path: PathLike | None
    csv_path: PathLike | None


def evaluate(
    model: ModelLike,
    data: PathLike | Sequence[PathLike],
    *,
    split: str = "val",
    class_map: ClassMapSource | None = None,
    protocol: str = WHOLE_IMAGE,
    limit: int | None = None,
    exclude_trained_on: str | None = None,
    mask_values: PathLike = AUTO,
    boundary: bool = False,
    devices: int | None = 1,
    json: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Compute a model's IoU, Dice, precision and recall, by class and as means, on one or more data sets.

    Args:
        model: A loaded model, or the path of a run, a model directory or an ONNX file. Or a directory
            of predicted masks that are named after the images, from `predict` or from another tool.
        data: A data set, or a list of data sets with distinct names.
        split: The split to evaluate, or "all".
        class_map: A mapping or a file that renames, merges or ignores classes of both the model and the data
            sets. Classes are then matched by name.
        protocol: The evaluation transform: "whole", "mapillary-crop", or "paper", which crops only Mapillary.
        limit: The maximum number of images per data set. They are evenly spaced.
        exclude_trained_on: Which of the model's training images to exclude, before `limit` applies:
            "labelled", or "all", which includes those that it was adapted to without labels.
        mask_values: For a directory of masks, what their values are: "indices" into the data set's classes,
            its own "labels", its "colours", "binary", or the path of a label map. "auto" infers it.
        boundary: Whether to also compute the boundary F1 and the 95th-percentile Hausdorff distance (HD95).
        devices: The number of processes among which the images are sharded. None uses the processes that
            torchrun or srun started.
        json: A file to which the result is also written.
        per_image: A CSV file to which the metrics of each image are written.
        overwrite: Whether to replace an existing `json` or `per_image` file.

    Returns:
        The metrics of each data set, and the settings that produced them.

    Raises:
        UserError: If an argument or a sample is invalid, a data set has no class in common with the model,
            a predicted mask is missing, or `json` or `per_image` exists and `overwrite` is false.
    """
    require_at_least("limit", limit, 1)
    validate_protocol(protocol)
    validate_mask_values(mask_values)
    if exclude_trained_on is not None:
        validate_exclusion(exclude_trained_on)
    _require_output_paths(json, per_image, overwrite)
    request = _Request(
        source=_resolve_source(model, devices),
        data=data,
        split=split,
        class_map=class_map,
        protocol=protocol,
        limit=limit,
        exclude_trained_on=exclude_trained_on,
        mask_values=mask_values,
        boundary=boundary,
        json_path=json,
        csv_path=per_image,
    )
    _require_applicable_arguments(request)
    return run_distributed(partial(_evaluate_on_rank, request), devices)


def _resolve_source(model: ModelLike, devices: int | None) -> Callable[[], Model] | Path:
    if not isinstance(model, Model):
        return Path(model) if is_mask_directory(Path(model)) else partial(resolve_model, model)
    # With several ranks, each loads the model on its own device.
    return partial(resolve_model, model) if devices in (None, 1) else build_model_loader(model)


def _require_applicable_arguments(request: _Request) -> None:
    if isinstance(request.source, Path) and request.exclude_trained_on:
        raise UserError(
            f"{request.source} is a directory of masks, whose training images are unknown. "
            f"Remove {format_argument('exclude_trained_on')}, or evaluate the model."
        )
    if not isinstance(request.source, Path) and request.mask_values != AUTO:
        raise UserError(
            f"{format_argument('mask_values')} requires a directory of predicted masks. Remove it."
        )


def _require_output_paths(json_path: PathLike | None, csv_path: PathLike | None, overwrite: bool) -> None:
    paths = [Path(path) for path in (json_path, csv_path) if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError(
            f"{format_argument('json')} and {format_argument('per_image')} are both {paths[0]}. "
            "Choose two different files."
        )
    for path in paths:
        require_replaceable(path, overwrite)


def _evaluate_on_rank(request: _Request, communicator: Communicator) -> Evaluation:
    datasets = list(index_datasets_by_name(open_datasets(request.data)).values())
    split_indices = {dataset: dataset.index_split(request.split).require_valid() for dataset in datasets}
    source = request.source if isinstance(request.source, Path) else request.source()
    if isinstance(source, Model) and any(
        sample.page_index for index in split_indices.values() for sample in index.samples
    ):
        match_raster_splitting(datasets, [source])
        split_indices = {dataset: dataset.index_split(request.split) for dataset in datasets}
    split_samples: SamplesByDataset = {dataset: index.samples for dataset, index in split_indices.items()}
    if isinstance(source, Model):
        split_samples = _exclude_training_images(split_samples, source, request.exclude_trained_on)
    samples = {dataset: subsample_evenly(split_samples[dataset], request.limit) for dataset in datasets}
    predictions = (
        ModelPredictions(source, samples, communicator)
        if isinstance(source, Model)
        else StoredPredictions(source, split_samples, samples, request.mask_values, communicator)
    )
    class_map = _match_predicted_classes(predictions, datasets, request.class_map)

    scores, scored_images = {}, {}
    for dataset, index in split_indices.items():
        score, images = _evaluate_dataset(
            predictions, dataset, samples[dataset], request, class_map, communicator
        )
        skipped_counts = {
            "left_out": index.excluded_count,
            "excluded_trained_on": len(index.samples) - len(split_samples[dataset]),
        }
        scores[dataset.name] = score.model_copy(update=skipped_counts)
        if request.csv_path is not None:
            scored_images[dataset.name] = images
    evaluation = Evaluation(
        datasets=scores,
        protocol=Protocol(
            name=request.protocol,
            model=_redact_model_path(predictions.path),
            split=request.split,
            class_map=class_map,
            limit=request.limit,
            exclude_trained_on=request.exclude_trained_on,
            **predictions.gather_settings(),
        ),
    )
    if request.json_path is not None and communicator.is_rank_zero:
        with atomic_write(Path(request.json_path)) as temp_path:
            write_versioned_json(evaluation, temp_path)
    if request.csv_path is not None and communicator.is_rank_zero:
        write_image_table(Path(request.csv_path), scored_images, request.boundary)
    return evaluation


def _exclude_training_images(
    split_samples: SamplesByDataset, model: Model, exclusion: str | None
) -> SamplesByDataset:
    training_images, remaining_samples = TrainingImages(model.metadata), {}
    for dataset, samples in split_samples.items():
        remaining_samples[dataset] = training_images.filter_samples(samples, exclusion)
        if not remaining_samples[dataset]:
            raise UserError(
                f"{model.path} was trained on all {len(samples):,} images of this split of {dataset.name}, "
                f"so {format_argument('exclude_trained_on', exclusion)} leaves none. Evaluate other images."
            )
    return remaining_samples


def _match_predicted_classes(
    predictions: Predictions, datasets: Sequence[Dataset], class_map: ClassMapSource | None
) -> dict[str, str]:
    """Return `match_classes` for `predictions`, whose classes may differ between `datasets`."""
    class_lists = [
        names for dataset in datasets for names in (dataset.classes, predictions.get_classes(dataset))
    ]
    renames: dict[str, str] = {}
    for dataset in datasets:
        renames |= match_classes(predictions.get_classes(dataset), [dataset], class_map, class_lists)
    return renames


def _evaluate_dataset(
    predictions: Predictions,
    dataset: Dataset,
    samples: Sequence[Sample],
    request: _Request,
    class_map: Mapping[str, str],
    communicator: Communicator,
) -> tuple[DatasetScore, ScoredImages]:
    local_samples, boundary = communicator.shard(samples), request.boundary
    transform_name = get_transform_name(request.protocol, dataset)
    evaluator = predictions.create_evaluator(dataset)
    matcher = ClassMatcher(dataset.classes, predictions.get_classes(dataset), class_map)
    local_counts = Counter(model_labelled=count_model_labelled(local_samples))
    results = predictions.iter_results(evaluator, dataset, local_samples, transform_name, local_counts)

    score_result = partial(score_image, matcher=matcher, boundary=boundary)
    # Threads compute the boundary metrics during the inference of the following images.
    local_scores = list(
        map_prefetched(score_result, results, IO_THREAD_COUNT) if boundary else map(score_result, results)
    )
    image_counts = sum(communicator.all_gather(local_counts), Counter[str]())
    counts = require_iou_counts(evaluator.all_reduce_confusion(communicator), class_map, dataset)
    image_scores = communicator.gather_shards(local_scores)  # The bootstrap depends on their order.
    iou = counts.iou
    boundary_f1, hd95 = average_boundary_scores(image_scores, matcher) if boundary else ({}, {})

    def fill_classes(values: Mapping[str, float]) -> dict[str, float | None]:
        return {name: values.get(name) for name in counts.target_pixels}

    score = DatasetScore(
        miou=counts.miou,
        reference_miou=counts.reference_miou,
        iou=fill_classes(iou),
        pixels=counts.target_pixels,
        images=len(samples),
        classes=list(iou),
        only_predicted=counts.only_predicted,
        unknown_to_model=counts.unknown_to_model,
        view=transform_name,
        divided_by_rule=dataset.has_automatic_split and dataset.config.val_share > 0,
        left_out=0,  # The caller counts the samples that it skipped.
        tiled=image_counts["tiled"],
        resized=image_counts["resized"],
        trained_on=image_counts["trained_on"],
        trained_on_unlabelled=image_counts["trained_on_unlabelled"],
        model_labelled=image_counts["model_labelled"],
        dice=fill_classes(counts.dice),
        precision=fill_classes(counts.precision),
        recall=fill_classes(counts.recall),
        mean_dice=fmean(counts.dice.values()),
        foreground_miou=matcher.compute_foreground_mean(iou),
        miou_interval=compute_miou_interval(image_scores, matcher),
        boundary_f1=fill_classes(boundary_f1) if boundary else None,
        hd95=fill_classes(hd95) if boundary else None,
        foreground_boundary_f1=matcher.compute_foreground_mean(boundary_f1),
        foreground_hd95=matcher.compute_foreground_mean(hd95),
    )
    return score, ScoredImages(samples, image_scores, matcher)


def _redact_model_path(path: Path) -> str:
    """Return `path` unchanged if it is below the working directory, and else as `NAME` or `RUN/model`."""
    if not path.is_absolute() and ".." not in path.parts:
        return path.as_posix()
    resolved_path = path.resolve()
    is_in_run_directory = resolved_path.name in (FINAL_MODEL_DIRECTORY, BEST_MODEL_DIRECTORY)
    return Path(resolved_path.parent.name if is_in_run_directory else "", resolved_path.name).as_posix()
