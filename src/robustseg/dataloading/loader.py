"""The stream of augmented training batches.

A sample depends on the seed and its index only. So the stream is the same for any number of workers and
processes, and a resumed run continues it exactly.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustseg.data.regions import ClassCentroid
from robustseg.data.samples import Sample
from robustseg.data.scan import ScannedSample
from robustseg.data.unlabelled import UnlabelledSample
from robustseg.dataloading.cache import AnySample
from robustseg.dataloading.pooling import PooledDataset
from robustseg.dataloading.samplers import ClassUniformSampler, RareClassSampler
from robustseg.dataloading.source_weights import compute_source_fractions
from robustseg.dataloading.workers import start_workers
from robustseg.distributed.communicator import Communicator
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import Architecture
from robustseg.formats.sizes import Size, compute_input_size, get_size
from robustseg.system.memory import get_host_memory
from robustseg.system.seeding import Stream, create_rng
from robustseg.system.threads import count_usable_cores, map_prefetched
from robustseg.transforms.config import DataConfig
from robustseg.transforms.geometric import Point
from robustseg.transforms.mesh_gaps import rank_classes_by_rarity
from robustseg.transforms.pipeline import AugmentationPipeline, SampleTransform

_MAX_DEFAULT_WORKERS = 16
_DEFAULT_CACHE_MEMORY_FRACTION = 0.25
# The pixel counts of the largest image that an objective reads whole, and of its window of a larger one.
# Unlike the sliding window's limits, they do not depend on the host's memory, since they affect the weights.
_CNN_PIXEL_LIMITS, _TRANSFORMER_PIXEL_LIMITS = (20_000_000, 9_000_000), (1_666_666, 750_000)
_WINDOW_OFFSET_STEPS = 0.7549, 0.5698  # The R2 low-discrepancy sequence, for the row and the column.


def get_worker_count(workers: int | None, local_world_size: int = 1) -> int:
    """Return `workers` or, for None, the cores per process if `local_world_size` share this machine."""
    return workers or min(max(1, count_usable_cores() // local_world_size), _MAX_DEFAULT_WORKERS)


def count_window_pixels(pixel_count: float, is_transformer: bool) -> float:
    """Return how many of an image's `pixel_count` pixels an objective reads, given `is_transformer`."""
    max_whole_pixels, window_pixels = _TRANSFORMER_PIXEL_LIMITS if is_transformer else _CNN_PIXEL_LIMITS
    return pixel_count if pixel_count <= max_whole_pixels else window_pixels


class _SamplingPool(NamedTuple):
    """Training images that are sampled together: one source, or all of them if they have no weights."""

    samples: Sequence[ScannedSample]
    rare_class_sampler: RareClassSampler
    class_uniform_sampler: ClassUniformSampler


class TrainLoader:
    """Samples, reads and augments the training images of `dataset` as `config` specifies.

    `workers` is the number of loading processes, and `cache_gb` is the cache size of this node. None selects
    a default. Every rank of `communicator` must construct one, and gets its shard of each batch.
    With probability `unlabelled_fraction`,
    a sample is drawn from `unlabelled` instead. With `pairs_unlabelled`, each sample comes with an unlabelled
    crop. `architecture` is that of the network, which limits the size of one forward pass outside the
    training steps; None sets no limit. `user_transforms` follow the built-in augmentation.
    """

    def __init__(
        self,
        dataset: PooledDataset,
        config: DataConfig,
        *,
        workers: int | None = None,
        cache_gb: float | None = None,
        communicator: Communicator | None = None,
        unlabelled: Sequence[UnlabelledSample] = (),
        unlabelled_fraction: float = 0,
        pairs_unlabelled: bool = False,
        architecture: Architecture | None = None,
        user_transforms: Sequence[SampleTransform] = (),
    ) -> None:
        self.dataset, self.config, self.architecture = dataset, config, architecture
        self._communicator = communicator or Communicator()
        self.workers = get_worker_count(workers, self._communicator.env.local_world_size)
        self.unlabelled, self._unlabelled_fraction = unlabelled, unlabelled_fraction
        self.pairs_unlabelled = pairs_unlabelled

        cache_bytes = (
            _DEFAULT_CACHE_MEMORY_FRACTION * get_host_memory() if cache_gb is None else 1e9 * cache_gb
        )
        native_sizes: dict[AnySample, Size] = {item.sample: item.stats.size for item in dataset.train}
        native_sizes.update((sample, sample.size) for sample in unlabelled)
        native_sizes.update((item.sample, item.stats.size) for item in dataset.val)
        self.cache = dataset.create_cache(config.resize)
        self.fits_cache = self.cache.reserve_slots(native_sizes, int(cache_bytes), self._communicator)

        pool_sizes = dataset.source_sizes if dataset.sampling_weights else [len(dataset.train)]
        self._pools = [
            self._build_pool(slice(start, stop))
            for start, stop in pairwise(accumulate(pool_sizes, initial=0))
        ]
        self._augment = AugmentationPipeline(
            config, rank_classes_by_rarity(dataset.class_pixels), user_transforms
        )

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        """Return the augmented image crop and mask crop of sample `index`."""
        rng = create_rng(self.config.seed, Stream.SAMPLE, index)
        pool, anchor = self._sample_pool(index), None
        if unlabelled_sample := self._sample_unlabelled(index):
            rgb, mask = self.cache.read_sample(unlabelled_sample)
        elif rare_class_draw := pool.rare_class_sampler[index]:
            image_index, class_index = rare_class_draw
            rgb, mask = self.cache.read_sample(pool.samples[image_index].sample)
            anchor = _sample_class_pixel(mask, class_index, rng)
        else:
            image_index, anchor = pool.class_uniform_sampler[index]
            rgb, mask = self.cache.read_sample(pool.samples[image_index].sample)
        return self._augment(rgb, mask, rng, anchor)

    def read_unlabelled_crop(self, index: int) -> tuple[Pixels, Pixels]:
        """Return the unlabelled crop that is paired with sample `index`, with geometric augmentation only.

        Its mask is `IGNORE_INDEX` where the crop is padded, and 0 elsewhere.
        """
        rng = create_rng(self.config.seed, Stream.UNLABELLED, index)
        rgb, _ = self.cache.read_sample(self.unlabelled[int(rng.integers(len(self.unlabelled)))])
        return self._augment.apply_geometric(rgb, np.zeros(get_size(rgb), np.uint8), rng)

    @contextmanager
    def open_batches(
        self, steps: Iterable[int], *, pin_memory: bool = False
    ) -> Iterator[Iterator[Sequence[Tensor]]]:
        """Start the workers, and yield an iterator over this rank's prefetched shard for each of `steps`.

        A shard is uint8 images (N × H × W × C) and labels (N × H × W). With `pairs_unlabelled`, the
        unlabelled crops and their padding masks follow. `pin_memory` page-locks the tensors.
        """
        crop, image_count = self.config.crop, len(self._communicator.shard(range(self.config.batch_size)))
        label_shape = image_count, crop, crop
        shapes = [(*label_shape, self.dataset.input_format.channel_count), label_shape]
        shapes *= 2 if self.pairs_unlabelled else 1

        def load_batch(step: int) -> list[Tensor]:
            batch = [torch.empty(shape, dtype=torch.uint8, pin_memory=pin_memory) for shape in shapes]
            write_batch(step, [tensor.numpy() for tensor in batch])
            return batch

        with (  # The workers are stopped first, which unblocks the threads that wait for them.
            closing(map_prefetched(load_batch, steps, self.workers)) as batches,
            start_workers(self._write_batch, shapes, self.workers) as write_batch,
        ):
            yield batches

    def get_image_readers(self) -> list[list[Callable[[], Pixels]]]:
        """Return, for each source, one function per training image that reads it without augmentation.

        Of an image that is too large for one forward pass, it reads a window.
        """
        return [
            [partial(self._read_window, scanned.sample, index) for index, scanned in enumerate(source.train)]
            for source in self.dataset.sources
        ]

    def _write_batch(self, step: int, arrays: Sequence[Pixels]) -> None:
        indices = range(step * self.config.batch_size, (step + 1) * self.config.batch_size)
        for row, index in enumerate(self._communicator.shard(indices)):
            crops = self[index] + self.read_unlabelled_crop(index) if self.pairs_unlabelled else self[index]
            for array, crop in zip(arrays, crops, strict=True):
                array[row] = crop

    def _build_pool(self, image_indices: slice) -> _SamplingPool:
        dataset, config = self.dataset, self.config
        samples = dataset.train[image_indices]
        centroids = [self._map_centroids(scanned) if config.class_uniform else [] for scanned in samples]
        return _SamplingPool(
            samples,
            RareClassSampler(dataset.class_pixels_ic[image_indices], config.rare_classes, config.seed),
            ClassUniformSampler(centroids, len(dataset.classes), config.class_uniform, config.seed),
        )

    def _sample_pool(self, index: int) -> _SamplingPool:
        if not (weights := self.dataset.sampling_weights):
            return self._pools[0]
        fractions = compute_source_fractions(self.dataset.source_sizes, weights)
        rng = create_rng(self.config.seed, Stream.SOURCE, index)
        return self._pools[int(rng.choice(len(fractions), p=fractions))]

    def _read_window(self, sample: Sample, image_index: int) -> Pixels:
        """Return the image of `sample`, or a window of it whose position varies with `image_index`."""
        rgb = self.cache.read_image(sample)
        size = get_size(rgb)
        if not self.architecture:
            return rgb
        pixel_count = count_window_pixels(math.prod(size), self.architecture.is_transformer)
        height, width = window_size = compute_input_size(size, round(pixel_count))
        top, left = (
            round((0.5 + image_index * step) % 1 * (length - window_length))
            for step, length, window_length in zip(_WINDOW_OFFSET_STEPS, size, window_size, strict=True)
        )
        return np.ascontiguousarray(rgb[top : top + height, left : left + width])

    def _sample_unlabelled(self, index: int) -> UnlabelledSample | None:
        """Return the unlabelled image of sample `index`, or None if that sample is a labelled one."""
        if not self.unlabelled or self.pairs_unlabelled:
            return None
        rng = create_rng(self.config.seed, Stream.UNLABELLED, index)
        if rng.random() >= self._unlabelled_fraction:
            return None
        return self.unlabelled[int(rng.integers(len(self.unlabelled)))]

    def _map_centroids(self, scanned: ScannedSample) -> list[ClassCentroid]:
        """Return the centroids of `scanned` with pooled class indices, in coordinates of the input size."""
        native_height, native_width = scanned.stats.size
        height, width = compute_input_size(scanned.stats.size, self.config.resize)
        return [
            (
                self.dataset.classes.index(scanned.sample.classes[class_index]),
                row * height // native_height,
                column * width // native_width,
            )
            for class_index, row, column in scanned.stats.centroids
        ]


def _sample_class_pixel(mask: Pixels, class_index: int, rng: np.random.Generator) -> Point | None:
    """Return a random pixel of `class_index` in `mask`, or None if downscaling removed all of them."""
    flat_indices = np.flatnonzero(mask == class_index)
    return divmod(int(rng.choice(flat_indices)), mask.shape[1]) if len(flat_indices) else None
