"""The training augmentation of one sample: geometric transforms, then photometric ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from robustseg.formats.images import Pixels
from robustseg.transforms.config import DataConfig
from robustseg.transforms.corruptions import apply_random_weather
from robustseg.transforms.geometric import (
    Point,
    apply_random_rotated_crop,
    apply_random_scaled_crop,
    flip_horizontally,
    flip_vertically,
)
from robustseg.transforms.mesh_gaps import ignore_mesh_gaps
from robustseg.transforms.photometric import apply_color_jitter, apply_random_blur

# Maps a crop, its mask and a generator to a crop and a mask of the same shapes.
type SampleTransform = Callable[[Pixels, Pixels, np.random.Generator], tuple[Pixels, Pixels]]

_FLIP_PROBABILITY = 0.5
_JITTER_PROBABILITY = 0.5


@dataclass(frozen=True)
class AugmentationPipeline:
    """Applies the transforms that `config` enables. Their order of random draws determines seeded runs.

    `rarity_ranks` is the result of `rank_classes_by_rarity`, for thin-structure label masking.
    `user_transforms` are applied last.
    """

    config: DataConfig
    rarity_ranks: Pixels
    user_transforms: Sequence[SampleTransform] = ()

    def __call__(
        self, rgb: Pixels, mask: Pixels, rng: np.random.Generator, anchor: Point | None = None
    ) -> tuple[Pixels, Pixels]:
        """Return an augmented crop of `rgb` and `mask`, drawn from `rng`, that contains `anchor` if given."""
        config = self.config
        rgb, mask = self.apply_geometric(rgb, mask, rng, anchor)
        if rng.random() < _JITTER_PROBABILITY:
            rgb = apply_color_jitter(rgb, rng, config.jitter, config.hue)
        if config.blur:
            rgb = apply_random_blur(rgb, rng)
        if config.weather and rng.random() < config.weather:
            rgb = apply_random_weather(rgb, rng)
        if config.see_through and rng.random() < config.see_through:
            mask = ignore_mesh_gaps(mask, self.rarity_ranks)
        for transform in self.user_transforms:
            rgb, mask = transform(rgb, mask, rng)
        return rgb, mask

    def apply_geometric(
        self, rgb: Pixels, mask: Pixels, rng: np.random.Generator, anchor: Point | None = None
    ) -> tuple[Pixels, Pixels]:
        """Return a scaled, rotated and flipped crop of `rgb` and `mask`. `rng` and `anchor` are as above."""
        config = self.config
        if config.rotation:
            rgb, mask = apply_random_rotated_crop(
                rgb, mask, config.crop, config.scale, config.rotation, rng, anchor
            )
        else:
            rgb, mask = apply_random_scaled_crop(rgb, mask, config.crop, config.scale, rng, anchor)
        if config.flip and rng.random() < _FLIP_PROBABILITY:
            rgb, mask = flip_horizontally(rgb), flip_horizontally(mask)
        if config.vertical_flip and rng.random() < _FLIP_PROBABILITY:
            rgb, mask = flip_vertically(rgb), flip_vertically(mask)
        return rgb, mask
