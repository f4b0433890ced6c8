"""Choosing the input pixel count for images whose size differs from that of the training images.

Such an image shows either a whole scene in another number of pixels, which the model's `resize` suits, or
another part of a scene at the training images' pixel pitch, as a crop or a mosaic does. The extent of its
windows (see `formats.scale`) decides between the two.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from robustseg.data.subsampling import subsample_evenly
from robustseg.errors import UserError, format_argument
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.images import Pixels
from robustseg.formats.scale import ScaleStatistics, compute_extent, crop_window, has_texture
from robustseg.formats.sizes import MIN_INPUT_PIXELS, Size, get_size
from robustseg.inference.backends.base import Backend
from robustseg.system.seeding import Stream, create_rng

logger = logging.getLogger(__name__)

type ImageReader = Callable[[], Pixels]

_NEAR_SIDE_RATIO = 1.6  # The default scale augmentation covers this, so either choice would work.
_MAX_WINDOW_RATIO = 8  # A window that is downscaled further no longer shows the scene's structures.
_WINDOWS_PER_IMAGE, _MAX_REFERENCE_IMAGES = 16, 8
# The extent must differ from that of a whole scene by this much, which a domain shift rarely causes.
_MIN_EXTENT_DIFFERENCE = 0.4
# It must also cover this fraction of the gap to the other choice. The windows of a small image overlap, so
# its estimate is noisier.
_MOSAIC_GAP_FRACTION, _CROP_GAP_FRACTION = 0.5, 0.65
_MAX_LOGGED_CHOICES = 5


class ResizeSelector:
    """Chooses between the model's `resize` and the pixel count that keeps the training pixel pitch.

    It estimates extents with the regression in `statistics`, on the embeddings of `backend`.
    """

    def __init__(self, backend: Backend, statistics: ScaleStatistics, resize: int) -> None:
        self._backend, self._statistics, self._resize = backend, statistics, resize
        self._logged_choices: set[tuple[Size, int]] = set()

    @property
    def default_resize(self) -> int:
        """The choice for a whole scene."""
        return self._resize

    def is_near_training_size(self, size: Size) -> bool:
        """Return whether an image of `size` gets `default_resize` whatever it shows."""
        statistics = self._statistics
        return (
            min(statistics.min_pixel_count, statistics.median_pixel_count / _NEAR_SIDE_RATIO**2)
            <= math.prod(size)
            <= max(statistics.max_pixel_count, statistics.median_pixel_count * _NEAR_SIDE_RATIO**2)
        )

    def sample_windows(self, rgb: Pixels) -> list[Pixels]:
        """Return the windows of `rgb` that have texture. Equal images give equal windows."""
        side, rng = self._compute_window_side(get_size(rgb)), create_rng(0, Stream.SCALE)
        sample_side = self._statistics.sample_side
        windows = (crop_window(rgb, side, sample_side, rng) for _ in range(_WINDOWS_PER_IMAGE))
        return list(filter(has_texture, windows))

    def select_resize(self, size: Size, windows: Sequence[Pixels]) -> int:
        """Return and log the input pixel count for images of `size`, given their `windows`."""
        side_ratio = self._compute_side_ratio(size)
        pitch_resize = min(max(round(self._resize * side_ratio**2), MIN_INPUT_PIXELS), MAX_PIXELS)
        content = "mosaics" if side_ratio > 1 else "crops"
        if has_training_pitch := self._detect_training_pitch(size, windows):
            resize = pitch_resize
            reason = (
                f"they look like {content} of training scenes. For whole scenes, pass "
                f"{format_argument('resize', self._resize)}"
            )
        else:
            resize, verb = self._resize, "are taken as" if has_training_pitch is None else "look like"
            reason = (
                f"they {verb} whole scenes. For {content}, pass {format_argument('resize', pitch_resize)}"
            )
        if (size, resize) not in self._logged_choices and len(self._logged_choices) < _MAX_LOGGED_CHOICES:
            self._logged_choices.add((size, resize))
            logger.info(f"Images of {size[1]}×{size[0]} get resize={resize}, since {reason}.")
        return resize

    def _detect_training_pitch(self, size: Size, windows: Sequence[Pixels]) -> bool | None:
        """Return whether images of `size` have the training pixel pitch, or None if `windows` cannot tell."""
        statistics = self._statistics
        if statistics.has_fixed_pitch:
            return True
        window_ratio = self._compute_window_side(size) / statistics.window_side
        scene_extent = compute_extent(window_ratio / self._compute_side_ratio(size))
        gap = compute_extent(window_ratio) - scene_extent
        if not statistics.weights or abs(gap) < _MIN_EXTENT_DIFFERENCE:
            return None
        embedding_c = self._backend.compute_embeddings(windows).mean(0)
        if len(embedding_c) != len(statistics.weights):
            raise UserError(
                f"The model's `scale.weights` has {len(statistics.weights)} values, but its embedding has "
                f"{len(embedding_c)}. Restore its model.json, or pass {format_argument('resize')}."
            )
        extent = float(np.dot(embedding_c, statistics.weights)) + statistics.bias
        gap_fraction = _MOSAIC_GAP_FRACTION if gap > 0 else _CROP_GAP_FRACTION
        return (extent - scene_extent) / gap > max(gap_fraction, _MIN_EXTENT_DIFFERENCE / abs(gap))

    def _compute_side_ratio(self, size: Size) -> float:
        return math.sqrt(math.prod(size) / self._statistics.median_pixel_count)

    def _compute_window_side(self, size: Size) -> float:
        """Return the side that has extent 0 under the choice with more downscaling, for `size`."""
        window_ratio = min(max(self._compute_side_ratio(size), 1), _MAX_WINDOW_RATIO)
        return min(window_ratio * self._statistics.window_side, *size)


class ResizeGroups:
    """The choices of `selector` for one set of inputs: one for each group of equal-sized images.

    `readers` decode all the inputs, so that a choice does not depend on which of them this process predicts.
    A few evenly spaced ones decide for their sizes. For another size, its first image with texture decides.
    """

    def __init__(self, selector: ResizeSelector, readers: Sequence[ImageReader] = ()) -> None:
        self._selector = selector
        self._reference_images = _iter_readable_images(subsample_evenly(readers, _MAX_REFERENCE_IMAGES))
        self._unscanned_images = _iter_readable_images(readers)
        self.resize_by_size: dict[Size, int] = {}

    def select_resize(self, rgb: Pixels) -> int:
        """Return the input pixel count of `rgb`. Nothing is computed if it is near the training size."""
        selector, size = self._selector, get_size(rgb)
        if not selector.is_near_training_size(size):
            self._add_choices(self._reference_images)
            images = chain(self._unscanned_images, [rgb])
            while size not in self.resize_by_size and (image := next(images, None)) is not None:
                self._add_choices([image])
        return self.resize_by_size.get(size, selector.default_resize)

    def _add_choices(self, images: Iterable[Pixels]) -> None:
        selector, windows_by_size = self._selector, dict[Size, list[Pixels]]()
        for rgb in images:
            size = get_size(rgb)
            if size not in self.resize_by_size and not selector.is_near_training_size(size):
                windows_by_size.setdefault(size, []).extend(selector.sample_windows(rgb))
        for size, windows in windows_by_size.items():
            if windows:
                self.resize_by_size[size] = selector.select_resize(size, windows)


def _iter_readable_images(readers: Iterable[ImageReader]) -> Iterator[Pixels]:
    for read_image in readers:
        with suppress(UserError):  # It is reported when the caller reads that image.
            yield read_image()
