"""Running the network on whole images during a run, and scoring it on the validation split."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Self

import numpy as np
import torch

from robustseg.config.overhead_budget import ValidationPlan, count_legacy_selection_images, plan_validation
from robustseg.config.sections import TrainConfig
from robustseg.data.samples import Sample
from robustseg.data.subsampling import subsample_evenly
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import compute_mean_pixel_count
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.evaluation.metrics import ConfusionMatrix
from robustseg.formats.colors import colorize_mask
from robustseg.formats.image_grid import build_image_grid
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import Size, get_size
from robustseg.inference.backends.base import Backend
from robustseg.inference.backends.pytorch import DeviceBackend
from robustseg.inference.batching import BatchKey, predict_in_batches
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction
from robustseg.inference.tiling import SlidingWindow
from robustseg.models.feature_names import LOGITS
from robustseg.models.statistics import SharedStatistics
from robustseg.objectives.base import TrainingContext
from robustseg.training.timer import Timer

_PREVIEW_IMAGE_COUNT = 4
_MIN_SECONDS_PER_IMAGE = 1e-6


class _LogitsBackend(DeviceBackend):
    """Computes logits, and no embedding, with the network of `context`."""

    def __init__(self, context: TrainingContext) -> None:
        self.configure_device(context.device_context)
        self._context = context
        self._statistics_mode: AbstractContextManager[object] = nullcontext()

    def predict_batch(self, images: Sequence[Pixels], output_size: Size) -> list[Prediction]:
        with self._statistics_mode:
            logits_nchw = self._context.observe(np.stack(images), [LOGITS])[LOGITS]
        return self.create_predictions(logits_nchw, torch.empty(len(images), 0), output_size)

    def freeze_statistics(self, rgb: Pixels) -> Backend:
        frozen = copy.copy(self)
        frozen._statistics_mode = SharedStatistics()
        frozen.predict_batch([rgb], get_size(rgb))  # The first forward pass records the statistics.
        return frozen


def list_tiles(rgb: Pixels, loader: TrainLoader, context: TrainingContext) -> list[Pixels]:
    """Return the tiles in which the network of `context` predicts `rgb`, or `[rgb]`, given its `loader`."""
    backend = _build_backend(context, loader)
    return backend.list_tiles(rgb) if isinstance(backend, SlidingWindow) else [rgb]


@dataclass(frozen=True)
class ValidationResult:
    """The scores of one validation, summed over all ranks."""

    selection_miou: float  # On the selection subset, so comparable between steps.
    miou: float  # On `image_count` images, which include that subset.
    image_count: int
    source_mious: list[float | None]  # On each source's part of the selection subset.
    preview: Pixels | None  # A grid of some of this rank's images, with their targets and predictions.


class Validator:
    """Scores the validation `samples`, which it reads through the cache of `loader`.

    `plan` gives the steps at which to validate, and the size of the fixed subset that selects the best model.
    `legacy_selection_count` is that size in a checkpoint of version 0.1.0, which does not store it.
    """

    def __init__(
        self,
        loader: TrainLoader,
        samples: Sequence[Sample],
        plan: ValidationPlan,
        legacy_selection_count: int = 0,
    ) -> None:
        self._loader, self._samples = loader, samples
        self.image_count, self.split_size = len(samples), len(loader.dataset.val)
        sources = loader.dataset.sources
        source_indices = {
            scanned.sample: index for index, source in enumerate(sources) for scanned in source.val
        }
        self._source_indices = [source_indices[sample] for sample in samples]
        self._selection_indices = self._select_indices(plan.image_count)
        self.steps, self.selection_count = plan.steps, len(self._selection_indices)
        self.legacy_selection_count = legacy_selection_count

    @classmethod
    def from_config(cls, loader: TrainLoader, config: TrainConfig) -> Self:
        """Return a validator for the labelled validation images of `loader`, planned for `config`."""
        scanned_samples = [scanned for scanned in loader.dataset.val if scanned.stats.pixel_counts]
        if not scanned_samples:
            return cls(loader, [], ValidationPlan(frozenset(), 0))
        image_count = len(scanned_samples)
        pixel_count = compute_mean_pixel_count(scanned_samples, config.data.resize)
        return cls(
            loader,
            [scanned.sample for scanned in scanned_samples],
            plan_validation(config, image_count, pixel_count),
            count_legacy_selection_images(config, image_count, pixel_count),
        )

    def list_selection_samples(self) -> list[list[Sample]]:
        """Return the samples of each source that are in the selection subset."""
        return [
            [self._samples[index] for index in indices]
            for indices in self._group_by_source(self._selection_indices)
        ]

    def compute_scores(
        self, context: TrainingContext, get_remaining_seconds: Callable[[], float]
    ) -> ValidationResult:
        """Return the scores of the network in `context`. Every rank must call this.

        After the selection subset, it scores as many other images as fit in `get_remaining_seconds()`.
        """
        classes = self._loader.dataset.classes
        backend = _build_backend(context, self._loader)
        evaluator = Evaluator(partial(_predict_masks, backend), classes, classes)
        timer, indices = Timer(), self._selection_indices
        preview = self._score_images(evaluator, context, indices, _PREVIEW_IMAGE_COUNT)
        selection_miou, source_mious = self._compute_mious(evaluator, context)
        remaining_indices = sorted(set(range(self.image_count)).difference(indices))
        while remaining_indices:
            # Each chunk is timed to size the next, which at most doubles the number of scored images.
            seconds_per_image = max(timer.get_elapsed_seconds() / len(indices), _MIN_SECONDS_PER_IMAGE)
            max_chunk_size = context.ranks.all_gather(int(get_remaining_seconds() / seconds_per_image))[0]
            if max_chunk_size < 1:
                break
            chunk_size = min(max_chunk_size, self.image_count - len(remaining_indices))
            timer, indices = Timer(), subsample_evenly(remaining_indices, chunk_size)
            self._score_images(evaluator, context, indices)
            remaining_indices = sorted(set(remaining_indices).difference(indices))
        miou, _ = self._compute_mious(evaluator, context)
        scored_count = self.image_count - len(remaining_indices)
        return ValidationResult(selection_miou, miou, scored_count, source_mious, preview)

    def _select_indices(self, count: int) -> list[int]:
        """Return `count` evenly spaced indices. Weighted sources get equal parts, so none is missed."""
        indices = range(self.image_count)
        if not (self._loader.dataset.sampling_weights and indices):
            return subsample_evenly(indices, count)
        groups = list(filter(None, self._group_by_source(indices)))
        return [
            index for group in groups for index in subsample_evenly(group, math.ceil(count / len(groups)))
        ]

    def _group_by_source(self, indices: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = [[] for _ in self._loader.dataset.sources]
        for index in indices:
            groups[self._source_indices[index]].append(index)
        return groups

    def _compute_mious(
        self, evaluator: Evaluator, context: TrainingContext
    ) -> tuple[float, list[float | None]]:
        """Return the mIoU of the images that all ranks have added to `evaluator`, in total and by source."""
        dataset = self._loader.dataset
        confusions = [
            evaluator.all_reduce_confusion(context.ranks, index) for index in range(len(dataset.sources))
        ]
        total = ConfusionMatrix(dataset.classes, dataset.classes)
        for confusion in confusions:
            total.matrix += confusion.matrix
        return total.compute_miou() or 0.0, [confusion.compute_miou() for confusion in confusions]

    def _read_image(self, index: int) -> LabeledImage:
        rgb, target = self._loader.cache.read_for_scoring(self._samples[index])
        return LabeledImage(rgb, target, group=self._source_indices[index])

    def _score_images(
        self, evaluator: Evaluator, context: TrainingContext, indices: Sequence[int], preview_count: int = 0
    ) -> Pixels | None:
        """Add this rank's shard of `indices` to `evaluator`, and return a grid of `preview_count` of them."""
        colors = list(self._loader.dataset.colors.values())
        images = context.map_sharded(self._read_image, indices)
        preview_indices = subsample_evenly(range(len(context.ranks.shard(indices))), preview_count)
        preview_rows = [
            [result.image.rgb, colorize_mask(result.image.target, colors), colorize_mask(result.mask, colors)]
            for index, result in enumerate(evaluator.iter_results(images))
            if index in preview_indices
        ]
        return (
            build_image_grid(preview_rows, ["image", "ground truth", "prediction"]) if preview_rows else None
        )


def _build_backend(context: TrainingContext, loader: TrainLoader) -> Backend:
    """Return a backend for `context`, with `predict`'s sliding window for the architecture of `loader`."""
    backend = _LogitsBackend(context)
    if not loader.architecture:
        return backend
    metadata = ModelMetadata(architecture=loader.architecture, classes=["any"], colours=["#000000"])
    return SlidingWindow(backend, InferenceOptions(), metadata)


def _predict_masks(
    backend: Backend, images: Iterable[LabeledImage]
) -> Iterator[tuple[LabeledImage, Pixels, None]]:
    def get_key(image: LabeledImage) -> BatchKey:
        return BatchKey(get_size(image.rgb), get_size(image.target))

    for image, prediction in predict_in_batches(images, attrgetter("rgb"), get_key, lambda _: backend):
        yield image, prediction.mask(), None
