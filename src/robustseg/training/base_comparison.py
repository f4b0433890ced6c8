"""The base model's validation score beside the new model's, for each source of a fine-tuning run."""

import logging
from collections.abc import Sequence
from pathlib import Path

from robustseg.config.inheritance import find_base_model
from robustseg.data.samples import Sample
from robustseg.dataloading.pooling import PooledDataset
from robustseg.errors import UserError, format_truncated_list
from robustseg.evaluation.datasets import bind_samples
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.formats.atomic import atomic_write
from robustseg.formats.class_names import match_class_names
from robustseg.formats.metadata import read_metadata
from robustseg.formats.tables import MISSING_VALUE, Table, format_decimal
from robustseg.inference.loading import load
from robustseg.models.registry import get_head_class
from robustseg.system.console import track_progress
from robustseg.system.device import DeviceContext
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched

logger = logging.getLogger(__name__)

COMPARISON_FILE = "csv/base_comparison.csv"

type SourceScores = Sequence[float | None]  # The mIoU of each source, or None where there is none.


class BaseComparison:
    """Compares a run with the model that `weights` names, on the `samples_by_source` of `dataset`."""

    def __init__(
        self, weights: str, dataset: PooledDataset, samples_by_source: Sequence[Sequence[Sample]]
    ) -> None:
        self._weights, self._dataset, self._samples_by_source = weights, dataset, samples_by_source

    def score_base_model(self, device_context: DeviceContext) -> list[float | None] | None:
        """Return the base model's mIoU on each source as `evaluate` computes it, on `device_context`.

        The result is None if there is no base model, or if it cannot read the images.
        """
        if not (directory := find_base_model(self._weights)):
            return None
        architecture = read_metadata(directory).architecture
        head_class = get_head_class(architecture.backbone, architecture.head)  # It may be the user's.
        model = load(directory, str(device_context.device), device_context.precision, head=head_class)
        classes = self._dataset.classes
        if new_classes := [
            name for name in match_class_names(classes, model.classes) if name not in model.classes
        ]:
            logger.info(f"The base model's mIoU omits {format_truncated_list(new_classes)}, which it lacks.")

        def read_image(sample: Sample) -> LabeledImage:
            return LabeledImage(*sample.read(input_format=model.input_format))

        scores = []
        for source, samples in zip(self._dataset.sources, self._samples_by_source, strict=True):
            images = map_prefetched(read_image, samples, IO_THREAD_COUNT)
            try:
                evaluator = Evaluator.from_model(bind_samples(model, samples), source.dataset.classes)
                evaluator.process_images(track_progress(images, "Scoring the base model", len(samples)))
            except UserError as error:  # Fine-tuning may change the number of bands.
                logger.info(f"The base model is not scored: {error}")
                return None
            scores.append(evaluator.get_confusion().compute_miou())
        return scores

    def write_csv(self, base_scores: SourceScores, scores: SourceScores, log_directory: Path) -> None:
        """Write `base_scores` and the new model's `scores` to `COMPARISON_FILE` in `log_directory`."""
        rows = [list(row) for row in self._list_rows(base_scores, scores)]
        with atomic_write(log_directory / COMPARISON_FILE) as temp_path:
            table = Table("source", ["images", "base_miou", "miou"], rows)
            temp_path.write_text(table.to_csv(), encoding="utf-8", errors="backslashreplace", newline="")

    def format_table(self, base_scores: SourceScores, scores: SourceScores) -> str:
        """Return `base_scores`, the new model's `scores` and their differences as a text table."""
        rows = [
            [
                name,
                f"{image_count:,}",
                format_decimal(base_score),
                format_decimal(score),
                MISSING_VALUE if base_score is None or score is None else f"{score - base_score:+.1f}",
            ]
            for name, image_count, base_score, score in self._list_rows(base_scores, scores)
        ]
        return Table("Validation mIoU", ["Images", "Base model", "This model", "Change"], rows).to_text()

    def _list_rows(
        self, base_scores: SourceScores, scores: SourceScores
    ) -> list[tuple[str, int, float | None, float | None]]:
        names = [source.dataset.name for source in self._dataset.sources]
        return list(zip(names, map(len, self._samples_by_source), base_scores, scores, strict=True))
