"""`robustseg.report`: an HTML report of how well models generalise beyond their source domain."""

from collections.abc import Sequence
from pathlib import Path

from robustseg.data.dataset import Dataset, open_datasets
from robustseg.data.samples import count_model_labelled
from robustseg.data.subsampling import subsample_evenly
from robustseg.data.unlabelled import get_directory_display_name
from robustseg.errors import UserError, require_at_least
from robustseg.evaluation.corruption import SEVERITIES
from robustseg.evaluation.datasets import index_datasets_by_name, match_classes, match_raster_splitting
from robustseg.formats.atomic import atomic_write, require_replaceable
from robustseg.formats.class_maps import ClassMapSource, resolve_class_names
from robustseg.formats.metadata import write_versioned_json
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.sizes import describe_resize
from robustseg.inference.loading import ModelLike, resolve_model
from robustseg.inference.model import Model
from robustseg.reports.data_urls import ThumbnailEncoder
from robustseg.reports.html import render_html
from robustseg.reports.legend import assign_class_colors, get_display_names
from robustseg.reports.measure import Domain, ReportEvaluator
from robustseg.reports.schema import ModelResult, Report
from robustseg.reports.summary import summarize_model
from robustseg.reports.unlabeled import EXAMPLE_FRAME_COUNT, evaluate_unlabeled, fit_source_statistics
from robustseg.reports.verdicts import assign_verdicts
from robustseg.selection.frames import FramePool

HTML_FILENAME = "index.html"
JSON_FILENAME = "report.json"

_MAX_MODELS = 12
_MAX_TARGETS = 16
_MAX_EXAMPLES_PER_DOMAIN = 4
_MAX_TOTAL_EXAMPLES = 60
_FRAMES_PER_EXAMPLE = 2  # The thumbnail of an unlabelled frame has half the pixels of an example.
_MAX_THUMBNAIL_PIXELS = 160_000
_MAX_TOTAL_THUMBNAIL_PIXELS = 5_000_000  # Limits the HTML file to a few megabytes.


def report(
    models: ModelLike | Sequence[ModelLike],
    data: PathLike,
    out: PathLike,
    *,
    targets: PathLike | Sequence[PathLike] = (),
    unlabelled: PathLike | None = None,
    class_map: ClassMapSource | None = None,
    limit: int | None = None,
    stress_limit: int = 20,
    overwrite: bool = False,
) -> Report:
    """Evaluate models on their source domain, on target domains and under corruptions, and write a report.

    Args:
        models: From 1 to 12 loaded models, or paths of runs, model directories or ONNX files.
        data: The source data set. Its `val` split is evaluated.
        out: The output directory, which receives `index.html` and the same metrics as `report.json`.
        targets: Up to 16 target data sets. Their `val` splits are evaluated.
        unlabelled: A video, or a directory of unlabelled images and videos, for drift and quality scores and
            active-learning candidates.
        class_map: A mapping or a file that renames, merges or ignores classes, as for `evaluate`.
        limit: The maximum number of images per data set and from `unlabelled`. They are evenly spaced.
            Without it, at most 500 video frames are scored.
        stress_limit: The number of source images in the corruption benchmark (stress test); 0 skips it.
        overwrite: Whether to replace an existing report in `out`.

    Returns:
        The contents of `report.json`.

    Raises:
        UserError: If an argument or a sample is invalid, a data set has no class in common with a model, or
            the report exists and `overwrite` is false.
    """
    model_arguments: list[ModelLike] = ensure_list(models)
    target_paths: list[PathLike] = ensure_list(targets)
    _validate_counts(len(model_arguments), len(target_paths), limit, stress_limit)
    for filename in (HTML_FILENAME, JSON_FILENAME):
        require_replaceable(Path(out, filename), overwrite)
    datasets = list(index_datasets_by_name(open_datasets([data, *target_paths])).values())
    loaded_models = [resolve_model(model) for model in model_arguments]
    match_raster_splitting(datasets, loaded_models)
    domains = [_build_domain(dataset, limit, is_source=dataset is datasets[0]) for dataset in datasets]
    source = domains[0]
    user_renames, all_renames = _match_all_classes(loaded_models, datasets, class_map)
    pools = [
        None if unlabelled is None else FramePool([unlabelled], Path(out), model.input_format)
        for model in loaded_models
    ]
    class_colors = assign_class_colors(loaded_models, all_renames, datasets=datasets)
    example_count, max_thumbnail_pixels = _plan_thumbnails(len(loaded_models), len(domains))

    def evaluate_model(display_name: str, model: Model, pool: FramePool | None) -> ModelResult:
        statistics = model.drift_statistics
        if pool and statistics is None:
            statistics = fit_source_statistics(model, source.dataset)
        class_names = (all_renames.get(name, name) for name in model.classes)
        model_colors = {name: class_colors[name] for name in class_names}
        evaluator = ReportEvaluator(
            model=model,
            drift_statistics=statistics,
            class_map=all_renames,
            example_count=example_count,
            thumbnail_encoder=ThumbnailEncoder(all_renames, model_colors, max_thumbnail_pixels),
        )
        result = ModelResult(
            name=display_name,
            description=_describe_model(model),
            colours=model_colors,
            adapted_to=model.metadata.adapted_to,
            has_recipe=model.metadata.recipe is not None,
            high_drift=statistics.high if statistics else None,
            domains={domain.dataset.name: evaluator.evaluate_domain(domain) for domain in domains},
            stress=evaluator.evaluate_corruptions(
                source.dataset, subsample_evenly(source.samples, stress_limit)
            ),
            unlabelled=None,
        )
        if unlabelled is not None and pool and statistics:
            name = get_directory_display_name(Path(unlabelled))
            encoder = ThumbnailEncoder(all_renames, model_colors, max_thumbnail_pixels // _FRAMES_PER_EXAMPLE)
            result.unlabelled = evaluate_unlabeled(model, statistics, name, pool, limit, encoder)
        assign_verdicts(result)
        result.summary = summarize_model(result)
        return result

    display_names = get_display_names([model.path for model in loaded_models])
    result = Report(
        source=source.dataset.name,
        class_map=user_renames,
        limit=limit,
        severities=[0, *SEVERITIES],
        models=list(map(evaluate_model, display_names, loaded_models, pools, strict=True)),
    )
    _write_report(result, Path(out))
    return result


def _validate_counts(model_count: int, target_count: int, limit: int | None, stress_limit: int) -> None:
    if not 1 <= model_count <= _MAX_MODELS or target_count > _MAX_TARGETS:
        raise UserError(
            f"A report takes 1 to {_MAX_MODELS} models and up to {_MAX_TARGETS} targets; got {model_count} "
            f"models and {target_count} targets. Use `robustseg compare` for larger tables."
        )
    require_at_least("limit", limit, 1)
    require_at_least("stress_limit", stress_limit, 0)


def _build_domain(dataset: Dataset, limit: int | None, is_source: bool) -> Domain:
    samples = subsample_evenly(dataset.list_samples("val"), limit)
    return Domain(dataset, samples, is_source, count_model_labelled(samples))


def _match_all_classes(
    models: Sequence[Model], datasets: Sequence[Dataset], class_map: ClassMapSource | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the renames in `class_map`, and those extended to give each class a single spelling.

    A single spelling makes the per-class results comparable across `datasets` and `models`.
    """
    model_class_lists = [model.classes for model in models]
    for model in models:  # Each call validates one model, and all return the same mapping.
        user_renames = match_classes(model.classes, datasets, class_map, model_class_lists)
    class_lists = [*(dataset.classes for dataset in datasets), *model_class_lists]
    resolved_names = resolve_class_names(class_lists, user_renames)
    return user_renames, {old: new for old, new in resolved_names.items() if new != old}


def _plan_thumbnails(model_count: int, domain_count: int) -> tuple[int, int]:
    """Return the number of example images per model and domain, and the maximum pixel count of each."""
    section_count = model_count * domain_count
    example_count = min(max(_MAX_TOTAL_EXAMPLES // section_count, 1), _MAX_EXAMPLES_PER_DOMAIN)
    frame_count = 2 * EXAMPLE_FRAME_COUNT * model_count
    total_example_count = example_count * section_count + frame_count // _FRAMES_PER_EXAMPLE
    return example_count, min(_MAX_TOTAL_THUMBNAIL_PIXELS // total_example_count, _MAX_THUMBNAIL_PIXELS)


def _describe_model(model: Model) -> str:
    view_count = model.options.tta_view_count
    tta_note = f" in {view_count} views" if view_count > 1 else ""
    return (
        f"{model.metadata.architecture.backbone} at {describe_resize(model.resize)}"
        f"{' per scene' * model.selects_resize}{tta_note}, "
        f"in {model.backend.precision} with {model.backend.runtime}"
    )


def _write_report(result: Report, output_directory: Path) -> None:
    with (
        atomic_write(output_directory / JSON_FILENAME) as json_path,
        atomic_write(output_directory / HTML_FILENAME) as html_path,
    ):
        write_versioned_json(result, json_path)
        # A file name that is not valid UTF-8 contains surrogates, which cannot be encoded.
        html_path.write_text(render_html(result), encoding="utf-8", errors="replace")
