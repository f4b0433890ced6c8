"""The corruption benchmark's input: synthetically corrupted images, as a proxy for unlabelled domains."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robustseg.data.samples import Sample
from robustseg.evaluation.loop import LabeledImage
from robustseg.formats.bands import RGB_FORMAT, InputFormat
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import get_size, limit_size, resize_image, resize_mask
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.system.threads import IO_THREAD_COUNT, map_prefetched
from robustseg.transforms.corruptions import WEATHER_CORRUPTIONS, apply_corruption


class Corruption(NamedTuple):
    """A `name` in `transforms.corruptions.CORRUPTIONS`, at a `severity` from 0 to 1."""

    name: str
    severity: float


CLEAN = Corruption("clean", 0)
SEVERITIES = (1 / 3, 2 / 3, 1.0)
IDENTICAL_AUGMENTATION = "the same corruption"  # The report's text for a corruption used in training.


def read_corrupted_images(
    samples: Sequence[Sample],
    corruptions: Sequence[Corruption],
    max_pixels: int | None,
    input_format: InputFormat = RGB_FORMAT,
) -> Iterator[LabeledImage]:
    """Yield each of `samples`, read in `input_format`, once for each of `corruptions`.

    An image's `group` is its corruption. Images are first downscaled to `max_pixels`, the model's input pixel
    count, because downscaling afterwards would attenuate noise and blur.
    """

    def read_sample(sample: Sample) -> tuple[Pixels, Pixels]:
        rgb, target = sample.read(input_format=input_format)
        size = limit_size(get_size(rgb), max_pixels)
        return resize_image(rgb, size), resize_mask(target, size)

    def corrupt_image(task: tuple[int, Pixels, Pixels, Corruption]) -> LabeledImage:
        sample_index, rgb, target, corruption = task
        if corruption != CLEAN:
            # The index is the random seed, so every model is evaluated on the same corrupted images.
            rgb = apply_corruption(rgb, corruption.name, corruption.severity, sample_index)
        return LabeledImage(rgb, target, group=corruption)

    tasks = (
        (sample_index, rgb, target, corruption)
        for sample_index, (rgb, target) in enumerate(map_prefetched(read_sample, samples, 1))
        for corruption in corruptions
    )
    return map_prefetched(corrupt_image, tasks, IO_THREAD_COUNT)


def find_similar_augmentations(recipe: StoredRecipe) -> dict[str, str]:
    """Return, by corruption name, a description of the most similar training augmentation in `recipe`."""
    has_augmented_views = recipe.consistency_weight or (recipe.teacher and recipe.styles)
    # In order of increasing similarity: for the same corruption, a later entry replaces an earlier one.
    augmentations = [
        (recipe.jitter, ("dark", "glare"), "changes of brightness"),
        (recipe.jitter, ("fog",), "changes of contrast"),
        (recipe.hue, ("colour cast",), "hue shifts"),
        (recipe.blur, ("blur",), "a milder blur"),
        (recipe.weather or has_augmented_views, ("noise",), "a milder noise"),
        (has_augmented_views and recipe.hue, ("colour cast",), "colour casts"),
        (recipe.weather, WEATHER_CORRUPTIONS, IDENTICAL_AUGMENTATION),
    ]
    return {
        name: description
        for is_enabled, corruption_names, description in augmentations
        if is_enabled
        for name in corruption_names
    }
