"""The report's measurements of one model on labelled data: clean data sets and the corruption benchmark."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from robustseg.data.dataset import Dataset
from robustseg.data.samples import Sample
from robustseg.distributed.communicator import Communicator
from robustseg.evaluation.corruption import (
    CLEAN,
    SEVERITIES,
    Corruption,
    find_similar_augmentations,
    read_corrupted_images,
)
from robustseg.evaluation.datasets import (
    bind_samples,
    get_image_names,
    iter_dataset_results,
    require_iou_counts,
)
from robustseg.evaluation.intervals import bootstrap_iou
from robustseg.evaluation.loop import Evaluator, ImageResult, LabeledImage
from robustseg.formats.drift import DriftStatistics, Floats
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import format_size_keys
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.inference.model import Model
from robustseg.inference.quality import estimate_quality
from robustseg.reports.data_urls import ThumbnailEncoder
from robustseg.reports.schema import (
    ABSENT_FROM_MASKS,
    UNKNOWN_TO_MODEL,
    CorruptionBenchmarkResult,
    CorruptionResult,
    DomainResult,
    ExampleImage,
    ImageMetrics,
)
from robustseg.reports.unlabeled import summarize_drift
from robustseg.system.console import track_progress
from robustseg.transforms.corruptions import CORRUPTIONS


class Domain(NamedTuple):
    """The validation `samples` of `dataset`, with the information that all models share."""

    dataset: Dataset
    samples: Sequence[Sample]
    is_source: bool
    model_labeled_count: int


@dataclass(frozen=True, kw_only=True)
class ReportEvaluator:
    """Evaluates `model` for a report."""

    model: Model
    drift_statistics: DriftStatistics | None
    class_map: Mapping[str, str]
    example_count: int  # The number of highest-error images to keep per domain.
    thumbnail_encoder: ThumbnailEncoder

    def evaluate_domain(self, domain: Domain) -> DomainResult:
        """Return the data set metrics, the per-image metrics and the highest-error images of `domain`."""
        dataset, model = domain.dataset, bind_samples(self.model, domain.samples)
        qualities: list[float] = []

        def predict_masks(images: Iterable[LabeledImage]) -> Iterator[tuple[LabeledImage, Pixels, Floats]]:
            for image, prediction in model.predict_stream(images, attrgetter("rgb")):
                qualities.append(estimate_quality(prediction))
                yield image, prediction.mask(), prediction.embedding

        evaluator = Evaluator(predict_masks, dataset.classes, model.classes)
        results = iter_dataset_results(evaluator, self.model, dataset, domain.samples, Communicator())
        image_names = get_image_names(domain.samples)
        images, image_counts, train_overlap_count = [], [], 0
        worst_results: list[tuple[float, int, ImageResult]] = []
        for index, result in enumerate(results):
            image_counts.append(counts := result.confusion.compute_iou_counts(self.class_map))
            error_rate = counts.error_rate
            images.append(
                ImageMetrics(
                    name=image_names[index],
                    error=error_rate,
                    drift=self._compute_drift(result),
                    quality=qualities[index],
                    miou=counts.miou if counts.iou else None,
                )
            )
            train_overlap_count += result.image.is_training_image
            if error_rate:
                worst_results = heapq.nlargest(
                    self.example_count, [*worst_results, (error_rate, index, result)]
                )

        confusion = evaluator.get_confusion()
        total_counts = require_iou_counts(confusion, self.class_map, dataset)
        miou, iou = bootstrap_iou(total_counts, image_counts)
        confusion_rows = confusion.to_counters(self.class_map)
        return DomainResult(
            is_source=domain.is_source,
            miou=miou,
            iou=iou,
            unscored={
                name: ABSENT_FROM_MASKS if name in total_counts.intersections else UNKNOWN_TO_MODEL
                for name in total_counts.target_pixels
                if name not in iou
            },
            confusion={name: dict(confusion_rows[name].most_common()) for name in iou},
            trained_on=train_overlap_count,
            model_labelled=domain.model_labeled_count,
            drift=summarize_drift(images, self.drift_statistics) if self.drift_statistics else None,
            quality=median(qualities),
            selected_resizes=format_size_keys(model.selected_resizes),
            worst=[
                ExampleImage(**dict(images[index]), thumbnails=self._encode_thumbnails(result, dataset))
                for _, index, result in worst_results
            ],
            images=images,
        )

    def evaluate_corruptions(
        self, dataset: Dataset, samples: Sequence[Sample]
    ) -> CorruptionBenchmarkResult | None:
        """Return the metrics on `samples` of `dataset` under each corruption at each severity.

        Return None if `samples` contain none of the model's classes.
        """
        corruptions_by_name = {
            name: [Corruption(name, severity) for severity in SEVERITIES] for name in CORRUPTIONS
        }
        corruptions = [corruption for group in corruptions_by_name.values() for corruption in group]
        groups = [CLEAN, *corruptions]
        images = read_corrupted_images(samples, groups, self.model.resize, self.model.input_format)
        # The images are resized already.
        evaluator = Evaluator.from_model(self.model.pin_resize(), dataset.classes)
        evaluator.process_images(track_progress(images, "Stress test", len(samples) * len(groups)))
        iou = {
            group: evaluator.get_confusion(group).compute_iou_counts(self.class_map).iou for group in groups
        }
        if not iou[CLEAN]:
            return None
        miou = {group: fmean(iou[group].values()) for group in groups}
        similar_augmentations = find_similar_augmentations(StoredRecipe.from_metadata(self.model.metadata))
        return CorruptionBenchmarkResult(
            images=len(samples),
            clean_iou=iou[CLEAN],
            mean=fmean(miou[corruption] for corruption in corruptions),
            conditions={
                name: CorruptionResult(
                    miou=[miou[corruption] for corruption in (CLEAN, *by_severity)],
                    iou={
                        class_name: fmean(iou[corruption][class_name] for corruption in by_severity)
                        for class_name in iou[CLEAN]
                    },
                    in_training=similar_augmentations.get(name),
                )
                for name, by_severity in corruptions_by_name.items()
            },
        )

    def _compute_drift(self, result: ImageResult) -> float | None:
        if self.drift_statistics is None or result.embedding is None:
            return None
        return self.drift_statistics.compute_score(result.embedding)

    def _encode_thumbnails(self, result: ImageResult, dataset: Dataset) -> list[str]:
        """Return data URLs of the image, the ground truth and the prediction in `result`."""
        encoder = self.thumbnail_encoder
        return [
            encoder.encode_image(result.image.rgb),
            encoder.encode_mask(result.image.target, dataset.classes),
            encoder.encode_mask(result.mask, self.model.classes),
        ]
