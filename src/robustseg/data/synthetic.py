"""Rendering synthetic scenes by day, at night, in fog and in rain, and writing data sets of them.

The renderers share no code with `transforms/corruptions.py`, which training uses, so they are unseen domains.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from robustseg.data.scenes import CLASSES, COLORS, FloatImage, Scene
from robustseg.data.schema import DATASET_CONFIG_FILENAME
from robustseg.formats.colors import create_palette_image
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import Size
from robustseg.formats.yaml_files import serialize_yaml
from robustseg.system.seeding import Stream, create_rng


def _blur_image(image: FloatImage, relative_sigma: float) -> FloatImage:
    """Blur with a standard deviation of `relative_sigma` times the image height."""
    return np.asarray(cv2.GaussianBlur(image, (0, 0), relative_sigma * len(image)), np.float32)


def _render_day(scene: Scene, rng: np.random.Generator) -> FloatImage:
    return scene.image


def _render_night(scene: Scene, rng: np.random.Generator) -> FloatImage:
    darkened = scene.image * rng.uniform(0.18, 0.3) * (0.75, 0.85, 1.2)
    emission = 0.35 * scene.emission + 0.25 * _blur_image(scene.emission, 0.02)
    return np.asarray(darkened + emission + rng.normal(0, 1.5, darkened.shape), np.float32)


def _render_fog(scene: Scene, rng: np.random.Generator) -> FloatImage:
    rows = np.linspace(0, 1, len(scene.image))[:, None, None]
    transmittance = rng.uniform(0.25, 0.4) * (1 + (rows - scene.horizon).clip(min=0))
    return np.asarray(
        transmittance * _blur_image(scene.image, 0.004) + (1 - transmittance) * (205, 208, 212), np.float32
    )


def _render_rain(scene: Scene, rng: np.random.Generator) -> FloatImage:
    height, width = scene.mask.shape
    desaturated = (0.45 * scene.image + 0.55 * scene.image.mean(2, keepdims=True)) * (0.55, 0.62, 0.72)
    streaks, slant = np.zeros_like(scene.image), rng.uniform(-0.3, 0.3)
    for x, y, length in rng.uniform(0, (width, height, 0.12 * height), (120, 3)):
        cv2.line(streaks, (int(x), int(y)), (int(x + slant * length), int(y + length)), (30, 32, 36))
    return _blur_image(np.asarray(desaturated + streaks, np.float32), 0.004)


RENDERERS_BY_CONDITION: dict[str, Callable[[Scene, np.random.Generator], FloatImage]] = {
    "day": _render_day,
    "night": _render_night,
    "fog": _render_fog,
    "rain": _render_rain,
}


def draw_scene(condition: str, index: int, size: Size) -> tuple[Pixels, Pixels]:
    """Return the RGB image and the mask of scene `index`, of `size`, rendered in `condition`.

    The layout depends only on `index` and `size`, so it is the same in every condition.
    """
    rng = create_rng(0, Stream.SCENE, index)
    scene = Scene(size, rng)
    return RENDERERS_BY_CONDITION[condition](scene, rng).clip(0, 255).astype(np.uint8), scene.mask


def write_synthetic_dataset(directory: Path, condition: str, splits: Mapping[str, range], size: Size) -> Path:
    """Write a data set to `directory`, and return that path.

    `splits` holds the scene indices of each split. The images have `size` and are rendered in `condition`.
    """
    for split, indices in splits.items():
        image_directory, mask_directory = directory / "images" / split, directory / "masks" / split
        image_directory.mkdir(parents=True)
        mask_directory.mkdir(parents=True)
        for index in indices:
            rgb, mask = draw_scene(condition, index, size)
            Image.fromarray(rgb).save(image_directory / f"{index:04}.png")
            create_palette_image(mask, list(COLORS.values())).save(mask_directory / f"{index:04}.png")
    config = {
        "images": "images/{split}",
        "masks": "masks/{split}",
        "classes": list(CLASSES),
        "colours": COLORS,
    }
    (directory / DATASET_CONFIG_FILENAME).write_text(
        serialize_yaml({"name": condition, **config}), encoding="utf-8"
    )
    return directory
