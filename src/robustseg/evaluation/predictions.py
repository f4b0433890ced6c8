"""The predictions that `evaluate` scores: the interface, and its implementation for a model."""

from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.distributed.communicator import Communicator
from robustseg.evaluation.datasets import bind_samples, iter_dataset_results
from robustseg.evaluation.loop import Evaluator, ImageResult
from robustseg.formats.sizes import format_size_keys, get_size
from robustseg.inference.model import Model

type SamplesByDataset = Mapping[Dataset, Sequence[Sample]]


class Predictions(ABC):
    """The predicted masks of the samples that an evaluation has selected."""

    path: Path  # Of the model, or of the directory of masks.

    @abstractmethod
    def get_classes(self, dataset: Dataset) -> Sequence[str]:
        """Return the class names that the predicted masks of `dataset` index."""

    @abstractmethod
    def create_evaluator(self, dataset: Dataset) -> Evaluator:
        """Return a new evaluator for `iter_results`."""

    @abstractmethod
    def iter_results(
        self,
        evaluator: Evaluator,
        dataset: Dataset,
        samples: Sequence[Sample],
        transform_name: str,
        counts: Counter[str],
    ) -> Iterator[ImageResult]:
        """Yield the results of `samples`, this rank's shard of `dataset`.

        `counts` receives the image counts that only this source knows, by field name of `DatasetScore`.
        """

    @abstractmethod
    def gather_settings(self) -> dict[str, Any]:
        """Return the fields of `Protocol` that depend on this source. Every rank calls it at the end."""


class ModelPredictions(Predictions):
    """Runs `model` on `samples_by_dataset`, on each rank of `communicator`."""

    def __init__(
        self, model: Model, samples_by_dataset: SamplesByDataset, communicator: Communicator
    ) -> None:
        self.path, self._model, self._communicator = model.path, model, communicator
        self._bound_models = {
            dataset: bind_samples(model, samples) for dataset, samples in samples_by_dataset.items()
        }

    def get_classes(self, dataset: Dataset) -> Sequence[str]:
        return self._model.classes

    def create_evaluator(self, dataset: Dataset) -> Evaluator:
        return Evaluator.from_model(self._bound_models[dataset], dataset.classes)

    def iter_results(
        self,
        evaluator: Evaluator,
        dataset: Dataset,
        samples: Sequence[Sample],
        transform_name: str,
        counts: Counter[str],
    ) -> Iterator[ImageResult]:
        model = self._bound_models[dataset]
        for result in iter_dataset_results(
            evaluator, model, dataset, samples, self._communicator, transform_name
        ):
            counts["tiled"] += model.is_tiled(get_size(result.image.rgb))
            counts["trained_on"] += result.image.is_training_image
            counts["trained_on_unlabelled"] += result.image.training_use == "unlabelled"
            yield result

    def gather_settings(self) -> dict[str, Any]:
        model, selected_resizes = self._model, {}
        for dataset, bound_model in self._bound_models.items():
            if resize_by_size := ChainMap(*self._communicator.all_gather(bound_model.selected_resizes)):
                selected_resizes[dataset.name] = format_size_keys(resize_by_size)
        return {
            "resize": model.resize,
            "selected_resizes": selected_resizes,
            "scales": model.options.scales,
            "flip": model.options.flip,
            "adapted_to": model.metadata.adapted_to,
            "runtime": model.backend.runtime,
            "device": model.backend.device,
            "precision": model.backend.precision,
        }
