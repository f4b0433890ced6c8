"""The section of the training config that controls sampling and augmentation. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Resolved sampling and augmentation settings. The field names are the keys in `docs/recipes.md`."""

    batch_size: int  # Over all processes and micro-batches.
    seed: int
    resize: int | None  # Input pixel count. None keeps the native size.
    crop: int  # Side length of a training crop, in pixels.
    scale: tuple[float, float]  # Minimum and maximum of the random scale factor.
    rotation: float  # Maximum angle of the random rotation, in degrees.
    flip: bool  # Random horizontal flip.
    vertical_flip: bool  # Random vertical flip.
    jitter: float  # Brightness, contrast and saturation are multiplied by 1 ± jitter.
    hue: float  # Maximum hue shift, as a fraction of the colour circle.
    blur: bool  # Random Gaussian blur.
    weather: float  # Probability of a weather corruption.
    see_through: float  # Probability of thin-structure label masking; see `mesh_gaps.py`.
    transforms: Mapping[str, Mapping[str, Any]]  # The settings of the user's transforms, by import path.
    rare_classes: float  # Fraction of the samples drawn by rare-class sampling.
    class_uniform: float  # Fraction of each epoch drawn by class-uniform sampling.
