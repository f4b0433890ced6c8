"""Rendering a report as a self-contained HTML page that also works without JavaScript."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.ticker import MaxNLocator

from robustseg.formats.class_names import find_background_index
from robustseg.reports.schema import DomainResult, ImageMetrics, ModelResult, Report, UnlabeledResult
from robustseg.reports.verdicts import FAILING_RELATIVE_IOU, MIN_VERDICT_IMAGES, ROBUST_RELATIVE_IOU

# One per model, up to the report's maximum of 12. Each is legible on both a white and a black background.
_MODEL_COLORS = (
    *("#3e7ede", "#e07b1a", "#2f9e62", "#c8438c", "#8a63d2", "#1fa3b3"),
    *("#a8782f", "#d9453a", "#7d8a1f", "#7a8591", "#e0a0c0", "#9cc0f0"),
)
_HISTOGRAM_BIN_COUNT = 30
_MAX_CONFUSION_MATRIX_CLASSES = 30


class _DriftHistograms(NamedTuple):
    """Histograms with common axes, each of which ends at its last tick."""

    percentages: list[list[float]]  # For each set of images, the percentage in each bin.
    x_ticks: list[float]
    y_ticks: list[float]


def render_html(report: Report) -> str:
    """Return the HTML page of `report`. All names in it are escaped."""
    environment = Environment(
        loader=PackageLoader("robustseg.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report,
        model_colors=_MODEL_COLORS,
        class_colors={name: color for model in report.models for name, color in model.colours.items()},
        robust_relative_iou=ROBUST_RELATIVE_IOU,
        failing_relative_iou=FAILING_RELATIVE_IOU,
        min_verdict_images=MIN_VERDICT_IMAGES,
        max_confusion_matrix_classes=_MAX_CONFUSION_MATRIX_CLASSES,
        selected_resizes=list(_iter_selected_resizes(report)),
        find_background_index=find_background_index,
        list_domain_classes=_list_domain_classes,
        compute_drift_histograms=_compute_drift_histograms,
    )


def _iter_selected_resizes(report: Report) -> Iterator[tuple[str, str, str, int]]:
    """Yield the model's name, the domain's name, the image size and the pixel count of each selection."""
    for model in report.models:
        results: list[tuple[str, DomainResult | UnlabeledResult]] = list(model.domains.items())
        if model.unlabelled:
            results.append((model.unlabelled.name, model.unlabelled))
        for name, result in results:
            for size, pixel_count in result.selected_resizes.items():
                yield model.name, name, size, pixel_count


def _list_domain_classes(models: Sequence[ModelResult], domain_name: str) -> list[str]:
    """Return the classes that `models` list for `domain_name`, including those without an IoU."""
    results = (model.domains[domain_name] for model in models)
    return list(dict.fromkeys(name for result in results for name in (*result.iou, *result.unscored)))


def _compute_drift_histograms(
    image_sets: Sequence[Sequence[ImageMetrics]], threshold: float
) -> _DriftHistograms:
    """Return a histogram of the drift scores of each of `image_sets`, on an x-axis that exceeds `threshold`.

    The last bin also has the scores beyond the axis, which are at most 1%.
    """
    score_lists = [[image.drift or 0 for image in images] for images in image_sets]
    x_ticks = _compute_ticks(1.05 * max(threshold, *(np.quantile(scores, 0.99) for scores in score_lists)), 7)
    percentages = [
        100
        / len(scores)
        * np.histogram(np.minimum(scores, x_ticks[-1]), _HISTOGRAM_BIN_COUNT, (0, x_ticks[-1]))[0]
        for scores in score_lists
    ]
    return _DriftHistograms(
        np.array(percentages).tolist(), x_ticks, _compute_ticks(float(np.max(percentages)), 3)
    )


def _compute_ticks(max_value: float, max_interval_count: int) -> list[float]:
    """Return round values from 0 to at least `max_value`."""
    return list(MaxNLocator(max_interval_count, steps=[1, 2, 5, 10]).tick_values(0, max_value))
