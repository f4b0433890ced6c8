"""The grid of images with mask overlays that `check` saves."""

from collections.abc import Sequence
from itertools import batched

from robustseg.data.dataset import Dataset
from robustseg.data.scan import ScannedSample
from robustseg.data.subsampling import subsample_evenly
from robustseg.formats.bands import InputFormat
from robustseg.formats.colors import overlay_mask
from robustseg.formats.image_grid import append_legend, build_image_grid, compute_cell_size
from robustseg.formats.images import Pixels, decode_preview
from robustseg.formats.sizes import resize_image, resize_mask
from robustseg.system.threads import count_usable_cores, map_prefetched

_COLUMN_COUNT = 4
_MAX_IMAGE_COUNT = 16


def render_overlay_grid(
    dataset: Dataset, scanned_samples: Sequence[ScannedSample], input_format: InputFormat
) -> Pixels:
    """Return an RGB grid of some `scanned_samples` of `dataset`, with a legend of the class colours.

    Images are read in `input_format`.
    """
    colors = {name: dataset.get_class_color(name, index) for index, name in enumerate(dataset.classes)}

    def render_overlay(scanned: ScannedSample) -> Pixels:
        size = compute_cell_size(scanned.stats.size)
        rgb = input_format.convert_samples(
            decode_preview(scanned.sample.page, min(size), input_format.bands)[1]
        )
        mask = scanned.sample.annotation.read()
        return overlay_mask(
            resize_image(rgb, size), resize_mask(mask, size), list(colors.values()), dataset.classes
        )

    selected = _select_samples(scanned_samples)
    overlays = map_prefetched(render_overlay, selected, count_usable_cores())
    captions = [scanned.sample.image.name + scanned.sample.page.page_suffix for scanned in selected]
    grid = build_image_grid(list(batched(overlays, _COLUMN_COUNT, strict=False)), captions=captions)
    return append_legend(grid, colors | {"(ignored)": "#000000"})


def _select_samples(scanned_samples: Sequence[ScannedSample]) -> list[ScannedSample]:
    """Return the sample with the most pixels of each class, rarest class first, then evenly spaced ones."""
    maxima: dict[int, tuple[int, int]] = {}  # By class index: the pixel count and the sample index.
    for sample_index, scanned in enumerate(scanned_samples):
        for class_index, pixel_count in scanned.stats.pixel_counts.items():
            maxima[class_index] = max(maxima.get(class_index, (0, 0)), (pixel_count, sample_index))
    indices = [sample_index for _, sample_index in sorted(maxima.values())]
    indices += subsample_evenly(range(len(scanned_samples)), _MAX_IMAGE_COUNT)
    return [scanned_samples[index] for index in list(dict.fromkeys(indices))[:_MAX_IMAGE_COUNT]]
