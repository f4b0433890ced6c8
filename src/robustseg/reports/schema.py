"""The result of `report`. The field names are the keys of `report.json`, documented in `docs/report.md`."""

from typing import Literal

from pydantic import BaseModel, Field

from robustseg.evaluation.intervals import Estimate
from robustseg.formats.display import Block, Displayable
from robustseg.formats.tables import Table, format_decimal

# The values of `DomainResult.unscored`: the reasons why a class has no IoU.
ABSENT_FROM_MASKS = "in no mask"
UNKNOWN_TO_MODEL = "unknown to the model"

Verdict = Literal["holds", "weakens", "fails"]


class ImageMetrics(BaseModel):
    """The metrics of one image."""

    name: str
    error: float | None = None  # The percentage of evaluated pixels that are misclassified.
    drift: float | None = None  # The out-of-distribution score.
    quality: float | None = None  # The label-free quality score.
    miou: float | None = None


class ExampleImage(ImageMetrics):
    """An image that the HTML report displays."""

    # Data URLs of the image, and of each mask to draw over it. They are not in the JSON file.
    thumbnails: list[str] = Field(default=[], exclude=True, repr=False)


class DriftSummary(BaseModel):
    """The distribution of the drift scores of a set of images."""

    median: float
    unusual: float  # The outlier rate: the percentage of images above `ModelResult.high_drift`.


class RelativeResult(BaseModel):
    """A comparison with the source domain. Both fields are None for the source, or if its IoU is too low."""

    relative_iou: float | None = None  # In percent of the source's IoU.
    verdict: Verdict | None = None  # Also None if there are too few images.


class DomainResult(RelativeResult):
    """The metrics of one model on one labelled data set."""

    is_source: bool
    miou: Estimate
    iou: dict[str, Estimate]
    unscored: dict[str, str]  # The data set's classes that are not in `iou`, each with the reason.
    confusion: dict[str, dict[str, int]]  # Pixel counts as `confusion[target_class][predicted_class]`.
    trained_on: int  # The number of evaluated images that are among the model's training images.
    model_labelled: int = 0  # The number of ground-truth masks that are unedited outputs of `predict`.
    drift: DriftSummary | None
    quality: float | None = None  # The median over the images.
    selected_resizes: dict[str, int] = {}  # As in `Protocol.selected_resizes`, for this data set.
    worst: list[ExampleImage]  # The images with the highest error rates.
    images: list[ImageMetrics]

    @property
    def iou_values(self) -> dict[str, float]:
        """`iou` without the confidence intervals."""
        return {name: estimate.value for name, estimate in self.iou.items()}


class CorruptionResult(RelativeResult):
    """The metrics of one model under one corruption."""

    miou: list[float]  # One value for each of `Report.severities`.
    iou: dict[str, float]  # Per class, the mean over the severities above 0.
    in_training: str | None  # A description of the most similar training augmentation, if there is one.


class CorruptionBenchmarkResult(BaseModel):
    """The metrics of one model on corrupted source images. The report calls this the stress test."""

    images: int  # The number of source images.
    clean_iou: dict[str, float]
    mean: float  # The mean mIoU over all corruptions and the severities above 0.
    conditions: dict[str, CorruptionResult]  # By corruption name.


class UnlabeledResult(BaseModel):
    """The drift and quality scores of one model on unlabelled images or video."""

    name: str
    frame_count: int | None = None  # In the inputs. `images` has those that were scored.
    drift: DriftSummary
    quality: float | None = None  # The median over the images.
    selected_resizes: dict[str, int] = {}
    lowest_quality: list[ExampleImage] = []  # In ascending order of quality.
    label_next: list[ExampleImage]  # Active-learning candidates, in order of selection.
    unreadable: list[str]
    images: list[ImageMetrics]


class ModelResult(BaseModel):
    """All results of one model."""

    name: str
    description: str
    colours: dict[str, str]  # By class name.
    adapted_to: list[str]
    has_recipe: bool  # False if the training config is unknown, as for imported weights.
    high_drift: float | None  # The outlier threshold of the drift score.
    largest_class: str | None = None  # The source's class with the most pixels, if it has several classes.
    summary: list[str] = []
    domains: dict[str, DomainResult]  # By data set name. The source is first.
    stress: CorruptionBenchmarkResult | None
    unlabelled: UnlabeledResult | None


class Report(Displayable, BaseModel):
    """The result of `robustseg.report`, which is also the schema of `report.json`.

    Attributes:
        source: The name of the source data set.
        class_map: The new name of each class that the class map renames.
        limit: The maximum number of evaluated images per data set, or None.
        severities: The corruption severities, starting with 0 for the clean images.
        models: For each model, its `summary` sentences and its results on the labelled `domains`, in the
            corruption benchmark (`stress`) and on the `unlabelled` images.
    """

    source: str
    class_map: dict[str, str]
    limit: int | None
    severities: list[float]
    models: list[ModelResult]

    def _build_blocks(self) -> list[Block]:
        models = self.models
        rows = [
            [name, *(_format_domain(model.domains[name]) for model in models)] for name in models[0].domains
        ]
        if any(model.stress for model in models):
            means = (model.stress.mean if model.stress else None for model in models)
            rows.append(["stress test", *map(format_decimal, means)])
        names = [model.name for model in models]
        tables: list[Block] = [Table("mIoU (95% confidence interval)", names, rows, alignment="left")]
        if results := [model.unlabelled for model in models if model.unlabelled]:
            rows = [
                ["median quality", *(format_decimal(result.quality) for result in results)],
                ["median drift", *(format_decimal(result.drift.median) for result in results)],
            ]
            tables.append(Table(results[0].name, names, rows))
        return tables


def _format_domain(result: DomainResult) -> str:
    value, low, high = map(format_decimal, (result.miou.value, result.miou.low, result.miou.high))
    interval = "" if result.miou.low is None else f"({low}–{high})"
    return " ".join(filter(None, [value, interval, result.verdict]))
