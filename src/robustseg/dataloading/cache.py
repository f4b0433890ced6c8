"""Reading samples at the input size, through an optional cache of the decoded arrays."""

import math
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from robustseg.data.samples import Sample
from robustseg.data.unlabelled import UnlabelledSample
from robustseg.dataloading.cache_file import CacheFile, open_cache_file
from robustseg.distributed.communicator import Communicator
from robustseg.formats.bands import RGB_FORMAT, InputFormat
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.sizes import Size, compute_input_size, get_size, resize_image, resize_mask

type AnySample = Sample | UnlabelledSample


class SampleCache:
    """Reads samples at the input pixel count `resize`, and caches those that `reserve_slots` has selected.

    Labels are remapped to indices into `classes`. Images are read in `input_format`. It is thread-safe, and
    forked processes share its entries.
    """

    def __init__(
        self, classes: Sequence[str], resize: int | None, input_format: InputFormat = RGB_FORMAT
    ) -> None:
        self._classes, self._resize, self._input_format = classes, resize, input_format
        self._file: CacheFile | None = None
        self._slots: dict[AnySample, tuple[int, Size]] = {}  # The index in the file, and the input size.

    def reserve_slots(
        self, native_sizes: Mapping[AnySample, Size], max_bytes: int, communicator: Communicator | None = None
    ) -> bool:
        """Cache as many of the first samples in `native_sizes` as fit in `max_bytes`. Return whether all do.

        Every rank of `communicator` must call this, and those of a node share the cache. Nothing is evicted:
        samples are read in random order, so no eviction policy would raise the hit rate.
        """
        sizes = [self._compute_input_size(sample, size) for sample, size in native_sizes.items()]
        slot_sizes = [math.prod(size) * (self._input_format.channel_count + 1) for size in sizes]
        self._file = open_cache_file(slot_sizes, max_bytes, communicator or Communicator())
        slot_count = self._file.slot_count if self._file else 0
        self._slots = dict(zip(native_sizes, enumerate(sizes[:slot_count]), strict=False))
        return slot_count == len(sizes)

    def read_sample(self, sample: AnySample) -> tuple[Pixels, Pixels]:
        """Return the image and mask of `sample` at the input size. The arrays may be read-only."""
        if entry := self._find_entry(sample):
            return entry
        return self._resize_and_store(sample, *sample.read(input_format=self._input_format))

    def read_image(self, sample: Sample) -> Pixels:
        """Return the image of `sample` at the input size."""
        return self.read_sample(sample)[0]

    def read_for_scoring(self, sample: Sample) -> tuple[Pixels, Pixels]:
        """Return the image of `sample` at the input size, and its mask at native size, as in `evaluate`."""
        if not self._resize:
            return self.read_sample(sample)
        if entry := self._find_entry(sample):
            native_mask = sample.read_mask(None)
        else:
            native_rgb, native_mask = sample.read(input_format=self._input_format)
            entry = self._resize_and_store(sample, native_rgb, native_mask)
        return entry[0], self._remap_labels(native_mask, sample.classes)

    def _find_entry(self, sample: AnySample) -> tuple[Pixels, Pixels] | None:
        if not (self._file and (slot := self._slots.get(sample))):
            return None
        index, size = slot
        if (content := self._file.read_slot(index)) is None:
            return None
        pixel_count = math.prod(size)
        return content[pixel_count:].reshape(*size, -1), content[:pixel_count].reshape(size)

    def _resize_and_store(
        self, sample: AnySample, native_rgb: Pixels, native_mask: Pixels
    ) -> tuple[Pixels, Pixels]:
        size = self._compute_input_size(sample, get_size(native_mask))
        rgb = resize_image(native_rgb, size)
        mask = self._remap_labels(resize_mask(native_mask, size), sample.classes)
        index, slot_size = self._slots.get(sample, (0, None))
        if self._file and size == slot_size:  # The size differs if the file has changed since the scan.
            self._file.write_slot(index, [mask, rgb])
        return rgb, mask

    def _compute_input_size(self, sample: AnySample, native_size: Size) -> Size:
        resize = self._resize
        if resize and isinstance(sample, UnlabelledSample) and sample.reference_pixel_count:
            resize = round(resize * math.prod(native_size) / sample.reference_pixel_count)
        return compute_input_size(native_size, resize)

    def _remap_labels(self, mask: Pixels, mask_classes: Sequence[str]) -> Pixels:
        if mask_classes == self._classes:
            return mask
        lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
        lookup_table[: len(mask_classes)] = [self._classes.index(name) for name in mask_classes]
        return np.asarray(cv2.LUT(mask, lookup_table), np.uint8)
