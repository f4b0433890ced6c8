"""Building the augmentations that the key `transforms` names by import path."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from robustseg.errors import UserError
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.objectives.user_code import convert_arguments, import_object
from robustseg.transforms.pipeline import SampleTransform

_SAMPLE_PARAMETER_COUNT = 3  # rgb, mask and rng.


def build_user_transforms(
    settings_by_path: Mapping[str, Mapping[str, object]], class_count: int
) -> list[SampleTransform]:
    """Return the transform of each import path in `settings_by_path`, for masks of `class_count` classes.

    A class is instantiated with its settings. A function receives them as keyword arguments.
    """
    transforms: list[SampleTransform] = []
    for import_path, settings in settings_by_path.items():
        transform: Any = import_object(import_path)
        if isinstance(transform, type):
            transform = transform(**convert_arguments(transform, settings, import_path))
        elif callable(transform):
            arguments = convert_arguments(transform, settings, import_path, _SAMPLE_PARAMETER_COUNT)
            transform = partial(transform, **arguments)
        try:
            inspect.signature(transform).bind(*range(_SAMPLE_PARAMETER_COUNT))
        except TypeError, ValueError:
            raise UserError(
                f"transforms: {import_path} cannot be called with (rgb, mask, rng). Name a function of those "
                "arguments, or a class whose instances take them."
            ) from None
        transforms.append(_CheckedTransform(transform, import_path, class_count))
    return transforms


@dataclass(frozen=True)
class _CheckedTransform:
    transform: SampleTransform
    import_path: str
    class_count: int

    def __call__(self, rgb: Pixels, mask: Pixels, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
        result: object = self.transform(rgb, mask, rng)
        expected, actual = _describe_arrays((rgb, mask)), _describe_arrays(result)
        if actual != expected or not isinstance(result, tuple | list):
            raise UserError(
                f"transforms: {self.import_path} must return the image and the mask as {expected}; "
                f"got {actual}."
            )
        new_rgb, new_mask = result
        if (max_label := new_mask[new_mask != IGNORE_INDEX].max(initial=0)) >= self.class_count:
            raise UserError(
                f"transforms: {self.import_path} returned the label {max_label}, which is neither one of the "
                f"{self.class_count} class indices nor {IGNORE_INDEX}. Resample masks by nearest neighbour."
            )
        return np.ascontiguousarray(new_rgb), np.ascontiguousarray(new_mask)


def _describe_arrays(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_arrays, value))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
