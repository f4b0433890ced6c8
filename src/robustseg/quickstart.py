"""`robustseg.demo`: training, evaluation and prediction on synthetic street scenes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from robustseg.config.loader import load_user_config
from robustseg.data.dataset import Dataset
from robustseg.data.synthetic import RENDERERS_BY_CONDITION, write_synthetic_dataset
from robustseg.evaluation.evaluate import evaluate
from robustseg.evaluation.results import Evaluation
from robustseg.formats.atomic import atomic_write, require_empty_directory
from robustseg.formats.colors import colorize_mask
from robustseg.formats.image_grid import build_image_grid
from robustseg.formats.paths import PathLike
from robustseg.inference.loading import load
from robustseg.inference.model import Model
from robustseg.training.api import train

logger = logging.getLogger(__name__)

PREDICTIONS_FILE = "predictions.png"

_DATA_DIRECTORY_NAME = "drawn-scenes"
_IMAGE_SIZE = (128, 192)
_TRAIN_INDICES, _VAL_INDICES = range(200), range(200, 230)


def demo(out: PathLike = "runs/demo", **settings: Any) -> dict[str, Evaluation]:
    """Train a baseline and ISW on synthetic daytime scenes, and evaluate both at night, in fog and in rain.

    Args:
        out: Directory for the data sets, both runs and `predictions.png`. A repeated call reuses the runs.
        **settings: Overrides of the `demo` recipe, for both models.

    Returns:
        The evaluation of each method, under "baseline" and "isw".

    Raises:
        UserError: A setting is invalid, or `out` holds other files.
    """
    output_directory, data_directory = Path(out), Path(out) / _DATA_DIRECTORY_NAME
    overrides: dict[str, dict[str, Any]] = {
        method: settings | {"method": method} for method in ("baseline", "isw")
    }
    # Loading validates the settings before any file is written.
    user_configs = {method: load_user_config("demo", overrides[method]) for method in overrides}
    if not data_directory.is_dir():
        require_empty_directory(output_directory)
        _write_datasets(data_directory)
    models = {}
    for method, user_config in user_configs.items():
        run_directory = train(
            data_directory / "day", output_directory / method, "demo", devices=1, **overrides[method]
        )
        models[method] = load(run_directory, user_config.device, user_config.precision)
    _save_prediction_grid(models, data_directory, output_directory / PREDICTIONS_FILE)
    datasets = [data_directory / condition for condition in RENDERERS_BY_CONDITION]
    return {method: evaluate(model, datasets) for method, model in models.items()}


def _write_datasets(data_directory: Path) -> None:
    logger.info("Generating synthetic street scenes in %s.", data_directory)
    with atomic_write(data_directory) as temp_path:
        for condition in RENDERERS_BY_CONDITION:
            splits = (
                {"train": _TRAIN_INDICES, "val": _VAL_INDICES}
                if condition == "day"
                else {"val": _VAL_INDICES}
            )
            write_synthetic_dataset(temp_path / condition, condition, splits, _IMAGE_SIZE)


def _save_prediction_grid(models: Mapping[str, Model], data_directory: Path, path: Path) -> None:
    rows, captions = [], []
    for index, condition in enumerate(RENDERERS_BY_CONDITION):
        rgb, target = Dataset(data_directory / condition).list_samples("val")[index].read()
        masks = [target, *(model.predict(rgb) for model in models.values())]
        rows.append([rgb, *(colorize_mask(mask, models["isw"].colours) for mask in masks)])
        captions += [condition] + [""] * len(masks)
    Image.fromarray(build_image_grid(rows, ["image", "ground truth", *models], captions)).save(path)
