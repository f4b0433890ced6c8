"""`robustseg.explain`: the RobustNet paper's analyses of a trained model, as figures.

A site is a named insertion point for a normalisation layer.
"""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullFormatter
from torch import Tensor

from robustseg.analysis.features import FeatureExtractor
from robustseg.analysis.reconstruction import ImageDecoder, train_image_decoder
from robustseg.data.dataset import ALL_SPLITS, Dataset
from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError, format_argument
from robustseg.formats.atomic import require_replaceable
from robustseg.formats.class_names import find_common_spellings
from robustseg.formats.colors import colorize_mask
from robustseg.formats.images import Pixels
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.sizes import compute_input_size, get_size, resize_image, resize_mask
from robustseg.inference.model import Model
from robustseg.objectives.covariance import create_upper_triangle_mask
from robustseg.reports.legend import assign_class_colors, get_display_names
from robustseg.reports.plotting import create_figure

FIGURE_NAMES = ("covariances", "reconstructions", "variances", "ordered", "predictions")

_MAX_SAMPLES_PER_DATASET = 48
_MAX_PIXEL_COUNT = 1024 * 512
_COVARIANCE_IMAGE_COUNT = 8
_SORTED_IMAGE_COUNT = 6
_CLUSTER_COUNTS = (2, 3, 5, 10, 20)

_ImageGrid = Sequence[Sequence[tuple[Pixels, str]]]  # Rows of (image, caption).


class _LoadedSample(NamedTuple):
    dataset: Dataset
    rgb: Pixels  # At the model's input size, limited to _MAX_PIXEL_COUNT.
    target: Pixels
    image_path: Path


def explain(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    baselines: PathLike | Sequence[PathLike] = (),
    targets: PathLike | Sequence[PathLike] = (),
    decoder_steps: int = 400,
    device: str = "auto",
    overwrite: bool = False,
) -> list[Path]:
    """Plot a model's feature covariances, their sensitivity to style, reconstructions and predictions.

    Args:
        model: The model or run directory to analyse.
        data: The source data set. Variances are estimated, and the image decoder is trained, on it alone.
        out: The output directory.
        baselines: Models with the same backbone, to show beside `model`. The image decoder is trained on
            the features of the first one, or of `model` if there is none.
        targets: Data sets from other domains, whose images are only displayed.
        decoder_steps: The number of training steps of the image decoder.
        device: The device that runs the models.
        overwrite: Whether to replace existing figures.

    Returns:
        The paths of the five PNG files.

    Raises:
        UserError: If a figure exists and `overwrite` is false, or a baseline has another backbone.
    """
    paths = {name: Path(out) / f"{name}.png" for name in FIGURE_NAMES}
    for path in paths.values():
        require_replaceable(path, overwrite)
    source = Dataset(data)
    extractors = _load_extractors([Path(path) for path in (*ensure_list(baselines), model)], device)
    main_extractor = extractors[-1]

    datasets = [source, *map(Dataset, ensure_list(targets))]
    samples_by_dataset = [_load_samples(dataset, "val", main_extractor.model) for dataset in datasets]
    all_samples = [sample for samples in samples_by_dataset for sample in samples]
    displayed_count = 3 if len(datasets) < 3 else 2
    displayed_samples = [
        sample for samples in samples_by_dataset for sample in subsample_evenly(samples, displayed_count)
    ]
    train_images = [sample.rgb for sample in _load_samples(source, "train", main_extractor.model)]
    variances = main_extractor.measure_variances(train_images)

    _plot_covariances(paths["covariances"], extractors, samples_by_dataset[0])
    _plot_variances(paths["variances"], main_extractor, variances)
    _plot_images_by_covariance(paths["ordered"], main_extractor, variances, all_samples)
    _plot_predictions(paths["predictions"], extractors, displayed_samples)
    decoder = train_image_decoder(extractors[0], train_images, max(1, decoder_steps))
    _plot_reconstructions(paths["reconstructions"], extractors, decoder, displayed_samples)
    return list(paths.values())


def _load_extractors(model_paths: Sequence[Path], device: str) -> list[FeatureExtractor]:
    """Load `model_paths`, which must all have the backbone of the last one."""
    extractors = [
        FeatureExtractor(path, display_name, device)
        for path, display_name in zip(model_paths, get_display_names(model_paths), strict=True)
    ]
    *baselines, main_extractor = extractors
    for baseline in baselines:
        if baseline.backbone != main_extractor.backbone:
            raise UserError(
                f"{baseline.label} has backbone='{baseline.backbone}', but {main_extractor.label} has "
                f"backbone='{main_extractor.backbone}'. Pass models with the same backbone as "
                f"{format_argument('baselines')}."
            )
    return extractors


def _load_samples(dataset: Dataset, split: str, model: Model) -> list[_LoadedSample]:
    """Read evenly spaced samples of `split`, or of the whole `dataset` if it has no such split."""
    samples = dataset.list_samples(split if split in dataset.list_splits() else ALL_SPLITS)
    loaded_samples = []
    for sample in subsample_evenly(samples, _MAX_SAMPLES_PER_DATASET):
        rgb, target = sample.read(input_format=model.input_format)
        size = compute_input_size(get_size(rgb), min(model.resize or target.size, _MAX_PIXEL_COUNT))
        loaded_samples.append(
            _LoadedSample(dataset, resize_image(rgb, size), resize_mask(target, size), sample.image)
        )
    return loaded_samples


def _plot_covariances(
    path: Path, extractors: Sequence[FeatureExtractor], samples: Sequence[_LoadedSample]
) -> None:
    sites = extractors[-1].sites[:3]
    images = [sample.rgb for sample in subsample_evenly(samples, _COVARIANCE_IMAGE_COUNT)]
    title = (
        f"Mean absolute covariance between standardised channels, over {len(images)} images of "
        f"{samples[0].dataset.name}. Dark entries are decorrelated."
    )
    with create_figure(path, title, max(6, 1.2 + 3.2 * len(sites)), 0.6 + 3.1 * len(extractors)) as figure:
        axes_grid = figure.subplots(len(extractors), len(sites), squeeze=False)
        for extractor, axes_row in zip(extractors, axes_grid, strict=True):
            for site, axes in zip(sites, axes_row, strict=True):
                magnitudes = extractor.compute_covariances(images, site).abs().mean(0)
                heatmap = axes.imshow(
                    magnitudes.numpy(), vmin=0, vmax=1, cmap="magma", interpolation="nearest"
                )
                mean = magnitudes[create_upper_triangle_mask(len(magnitudes))].mean()
                axes.set(
                    title=f"{_wrap_lines(extractor.label, 30)}\n{site}, off-diagonal mean: {mean:.3f}",
                    xlabel="channel",
                    ylabel="channel",
                )
        figure.colorbar(heatmap, ax=axes_grid, label="|covariance|", shrink=0.7)


def _plot_variances(
    path: Path, extractor: FeatureExtractor, measured_variances: Mapping[str, Tensor]
) -> None:
    """Plot the variances that ISW stored during training or, if there are none, `measured_variances`."""
    stored_variances = extractor.read_stored_variances()
    variances = stored_variances or measured_variances
    origin = "when its mask was estimated" if stored_variances else "on the source images"
    title = (
        f"Variance of each covariance entry of {extractor.label} under photometric augmentation, {origin}. "
        "With k clusters, one trial of ISW selects the entries to the left of k's line."
    )
    with create_figure(path, title, max(7, 3.8 * len(variances)), 3.9) as figure:
        axes_row = figure.subplots(1, len(variances), squeeze=False)[0]
        for (site, variance), axes in zip(variances.items(), axes_row, strict=True):
            values = variance[create_upper_triangle_mask(len(variance))].sort(descending=True).values
            axes.semilogy(values[values > 0].numpy(), color="black")
            for index, clusters in enumerate(_CLUSTER_COUNTS):
                selected_count = int(
                    extractor.create_selector(clusters).select_sensitive_entries(variance).sum()
                )
                label = f"k = {clusters}: {selected_count:,}"
                axes.axvline(selected_count, color=f"C{index}", linestyle="--", label=label)
            axes.set(title=site, xlabel="covariances, most sensitive first", ylabel="variance V")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.legend(title="entries selected", fontsize=8)


def _plot_images_by_covariance(
    path: Path, extractor: FeatureExtractor, variances: Mapping[str, Tensor], samples: Sequence[_LoadedSample]
) -> None:
    """Plot `samples` sorted by a style-sensitive covariance entry, and by an insensitive one."""
    site = extractor.sites[0]
    covariances = extractor.compute_covariances([sample.rgb for sample in samples], site)
    style_variance = variances[site]
    # The entry with the least style variance may be constant, and so define no order. Use the entry that
    # varies most between images, relative to its style variance.
    content_ratio = covariances.var(0, correction=0) / style_variance.clamp(min=1e-12) * (style_variance > 0)
    criteria = {"most sensitive": style_variance, "insensitive, but\nvaries by image": content_ratio}
    rows, row_labels = [], []
    for description, scores in criteria.items():
        first_channel, second_channel = divmod(int(scores.argmax()), len(scores))
        values = covariances[:, first_channel, second_channel].tolist()
        indices = subsample_evenly(np.argsort(values).tolist(), _SORTED_IMAGE_COUNT)
        rows.append(
            [
                (samples[index].rgb, f"{values[index]:+.2f} ({samples[index].dataset.name})")
                for index in indices
            ]
        )
        row_labels.append(f"{description}\nchannels {first_channel}, {second_channel}")
    title = (
        f"Images sorted by one covariance entry at site '{site}' of {extractor.label}: one that is sensitive "
        "to colour and blur, and one that is not."
    )
    with create_figure(path, title, *_compute_figure_size(rows)) as figure:
        _draw_image_grid(figure, rows, row_labels)


def _plot_predictions(
    path: Path, extractors: Sequence[FeatureExtractor], samples: Sequence[_LoadedSample]
) -> None:
    models = [
        extractor.model for extractor in reversed(extractors)
    ]  # The main model's colours take priority.
    spellings = find_common_spellings(
        [*(model.classes for model in models), *(sample.dataset.classes for sample in samples)]
    )
    colors = assign_class_colors(models, spellings, spellings.values())

    def colorize_classes(mask: Pixels, classes: Sequence[str]) -> Pixels:
        return colorize_mask(mask, [colors[spellings[name]] for name in classes])

    rows: list[list[tuple[Pixels, str]]] = []
    for sample in samples:
        row = [
            (sample.rgb, "image"),
            (colorize_classes(sample.target, sample.dataset.classes), "ground truth"),
        ]
        for extractor in extractors:
            mask = resize_mask(extractor.model.predict(sample.image_path), get_size(sample.rgb))
            row.append((colorize_classes(mask, extractor.model.classes), extractor.label))
        rows.append([(image, "") for image, _ in row] if rows else row)  # Only the first row has captions.
    width, height = _compute_figure_size(rows)
    legend_height = 0.2 * (2 + len(colors) // 6)
    with create_figure(path, "Predictions and ground truth", width, height + legend_height) as figure:
        _draw_image_grid(figure, rows, [sample.dataset.name for sample in samples])
        handles = [Patch(color=color) for color in (*colors.values(), "black")]
        figure.legend(handles, [*colors, "(ignored)"], loc="outside lower center", ncols=6, frameon=False)


def _plot_reconstructions(
    path: Path,
    extractors: Sequence[FeatureExtractor],
    decoder: ImageDecoder,
    samples: Sequence[_LoadedSample],
) -> None:
    rows = [[(sample.rgb, sample.dataset.name) for sample in samples]]
    for extractor in extractors:
        rows.append([(decoder.reconstruct_image(extractor, sample.rgb), "") for sample in samples])
    title = (
        "Images reconstructed from each model's early features by one decoder, trained on the features of "
        f"{extractors[0].label}. Missing detail is information that a model removes or encodes differently."
    )
    with create_figure(path, title, *_compute_figure_size(rows)) as figure:
        _draw_image_grid(figure, rows, ["image", *(extractor.label for extractor in extractors)])


def _wrap_lines(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def _compute_row_heights(rows: _ImageGrid) -> list[float]:
    """Return the height of each of `rows`, in inches."""
    return [min(3, 2.2 * max(rgb.shape[0] / rgb.shape[1] for rgb, _ in row)) for row in rows]


def _compute_figure_size(rows: _ImageGrid) -> tuple[float, float]:
    """Return the width and height of a figure for `rows`, in inches."""
    return max(7, 0.7 + 2.2 * len(rows[0])), 0.7 + sum(_compute_row_heights(rows)) + 0.2 * len(rows)


def _draw_image_grid(figure: Figure, rows: _ImageGrid, row_labels: Sequence[str]) -> None:
    axes_grid = figure.subplots(
        len(rows), len(rows[0]), squeeze=False, height_ratios=_compute_row_heights(rows)
    )
    for row, row_label, axes_row in zip(rows, row_labels, axes_grid, strict=True):
        for (rgb, caption), axes in zip(row, axes_row, strict=True):
            axes.imshow(rgb)
            axes.set(xticks=[], yticks=[])
            axes.set_title(_wrap_lines(caption, 28), fontsize=9)
        axes_row[0].set_ylabel(_wrap_lines(row_label, 18))
