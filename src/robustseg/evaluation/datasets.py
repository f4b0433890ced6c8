"""Data sets as the input of an evaluation: checking their names and classes, and reading their samples."""

import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.distributed.communicator import Communicator
from robustseg.errors import UserError, format_argument, format_truncated_list
from robustseg.evaluation.loop import Evaluator, ImageResult, LabeledImage
from robustseg.evaluation.metrics import ConfusionMatrix, IouCounts
from robustseg.evaluation.protocols import TRANSFORMS, WHOLE_IMAGE
from robustseg.evaluation.training_overlap import TrainingImages
from robustseg.formats.class_maps import ClassMapSource, read_class_map, resolve_class_names
from robustseg.formats.mask_palettes import find_palette_conflict
from robustseg.inference.model import Model
from robustseg.system.console import track_progress
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched


def index_datasets_by_name(datasets: Sequence[Dataset]) -> dict[str, Dataset]:
    """Return `datasets` keyed by name, and raise UserError if two have the same name."""
    datasets_by_name: dict[str, Dataset] = {}
    for dataset in datasets:
        if (first := datasets_by_name.setdefault(dataset.name, dataset)) is not dataset:
            raise UserError(
                f"{first.config_path} and {dataset.config_path} are both named '{dataset.name}'. "
                "Set another `name` in one of them."
            )
    return datasets_by_name


def match_classes(
    model_classes: Sequence[str],
    datasets: Sequence[Dataset],
    class_map: ClassMapSource | None,
    other_class_lists: Sequence[Sequence[str]] = (),
) -> dict[str, str]:
    """Return `class_map` as a dict from old to new name, for each class that it renames.

    Raise UserError if one of `datasets` then has no class in common with `model_classes`.
    `class_map` may also name classes in `other_class_lists`, such as those of other models.
    """
    class_lists = [*(dataset.classes for dataset in datasets), *other_class_lists, model_classes]
    renames = {} if class_map is None else read_class_map(class_map, class_lists)
    for dataset in datasets:
        resolved_names = resolve_class_names([dataset.classes, model_classes], renames)
        model_names = {resolved_names[name] for name in model_classes}
        if model_names.isdisjoint(resolved_names[name] for name in dataset.classes):
            raise UserError(
                f"{dataset.config_path} lists none of the model's classes "
                f"({format_truncated_list(model_classes, 20)}). Classes are matched by name: "
                f"map equivalent names to each other with {format_argument('class_map')}."
            )
    return renames


def match_raster_splitting(datasets: Sequence[Dataset], models: Sequence[Model]) -> None:
    """Make `datasets` keep rasters whole, where possible, if one of `models` resizes a whole scene."""
    for dataset in datasets:
        dataset.splits_rasters = all(model.keeps_pixel_pitch for model in models)


def bind_samples(model: Model, samples: Sequence[Sample]) -> Model:
    """Return a copy of `model` that selects the input pixel count for each image size from `samples`."""
    if (
        model.resize
        and not model.options.resize
        and samples  # A source of a fine-tuning run may have no validation images.
        and (window := samples[0].page.find_window())
        and all(sample.page.find_window() for sample in samples)
    ):
        pixel_count = math.prod(axis.stop - axis.start for axis in window)
        return model.pin_resize(round(pixel_count * model.get_training_scale() ** 2))  # As `predict` does.
    return model.bind_inputs([partial(sample.read_image, model.input_format) for sample in samples])


def iter_dataset_results(
    evaluator: Evaluator,
    model: Model,
    dataset: Dataset,
    samples: Sequence[Sample],
    communicator: Communicator,
    transform_name: str = WHOLE_IMAGE,
) -> Iterator[ImageResult]:
    """Yield the results of `evaluator` on `samples`, this rank's shard of `dataset`, with a progress bar.

    Threads decode the samples in `model`'s input format, and apply `TRANSFORMS[transform_name]`.
    """
    training_images = TrainingImages(model.metadata)

    def read_image(sample: Sample, palette: dict[int, int]) -> LabeledImage:
        rgb, target = TRANSFORMS[transform_name](*sample.read(palette, model.input_format))
        return LabeledImage(rgb, target, training_use=training_images.find_use(sample))

    return iter_sample_results(evaluator, dataset, samples, communicator, read_image)


def iter_sample_results(
    evaluator: Evaluator,
    dataset: Dataset,
    samples: Sequence[Sample],
    communicator: Communicator,
    read_image: Callable[[Sample, dict[int, int]], LabeledImage],
) -> Iterator[ImageResult]:
    """Yield the results of `evaluator` on `read_image(sample, palette)`, which runs in threads.

    `read_image` fills `palette` as `Sample.read` does. After the last of `samples`, this rank's shard of
    `dataset`, every rank of `communicator` raises UserError if the masks' palettes conflict.
    """
    palettes: dict[str, dict[int, int]] = {}

    def read_sample(sample: Sample) -> LabeledImage:
        return read_image(sample, palettes.setdefault(str(sample.annotation), {}))

    results = evaluator.iter_results(map_prefetched(read_sample, samples, IO_THREAD_COUNT))
    yield from track_progress(results, f"Evaluating {dataset.name}", len(samples))
    if conflict := find_palette_conflict(sorted(ChainMap(*communicator.all_gather(palettes)).items())):
        raise UserError(f"{conflict} List the classes by their colours in {dataset.config_path}.")


def get_image_names(samples: Sequence[Sample]) -> list[str]:
    """Return the image path of each of `samples` relative to their common directory, with its page index."""
    paths = [sample.image.absolute() for sample in samples]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [
        path.relative_to(root).as_posix() + sample.page.page_suffix
        for path, sample in zip(paths, samples, strict=True)
    ]


def require_iou_counts(
    confusion: ConfusionMatrix, class_map: Mapping[str, str], dataset: Dataset
) -> IouCounts:
    """Return the counts of `confusion` under `class_map`. Raise UserError if `dataset` has no IoU in them."""
    counts = confusion.compute_iou_counts(class_map)
    if not counts.iou:
        raise UserError(
            f"No mask of {dataset.name} contains any of the model's classes. "
            f"Check the classes in {dataset.config_path}."
        )
    return counts
