"""The facts about the data and the devices from which automatic settings are resolved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray

from robustseg.data.invariances import RegionStats, measure_regions
from robustseg.data.subsampling import subsample_evenly
from robustseg.data.thickness import Thickness, compute_class_thicknesses, measure_thickness
from robustseg.dataloading.pooling import PooledDataset
from robustseg.formats.sizes import Size
from robustseg.system.device import DeviceContext
from robustseg.system.threads import map_prefetched

_REGION_IMAGES_PER_CLASS, _MAX_REGION_IMAGES = 48, 256
_THICKNESS_IMAGES_PER_CLASS, _MAX_THICKNESS_IMAGES = 16, 64


@dataclass(frozen=True)
class ComputeCapacity:
    """The compute capacity of a job."""

    flops: float  # Floating-point operations per second of one device: nominal, or from `measure_flops`.
    device_memory: int  # Bytes of one GPU, or 0 for other devices.
    process_count: int


@dataclass(frozen=True)
class DeviceInfo(ComputeCapacity):
    """The capacity of a job, with the device type and the precision that it uses."""

    device_type: str
    precision: str

    @classmethod
    def from_context(cls, device_context: DeviceContext, process_count: int) -> Self:
        """Describe a job of `process_count` processes, each with a device like that of `device_context`."""
        return cls(
            flops=device_context.estimate_flops(),
            device_memory=device_context.get_device_memory(),
            process_count=process_count,
            device_type=device_context.device.type,
            precision=device_context.precision,
        )


@dataclass(frozen=True)
class DatasetStats:
    """Statistics of the training split."""

    image_sizes: Sequence[Size]  # Native sizes.
    source_sizes: Sequence[int]  # Image count of each pooled data set.
    classes: Sequence[str]
    # Takes `resize`, and returns the region statistics by class index for each image of a subset. It is a
    # function because it decodes images, which is only needed if `flip` or `hue` is automatic.
    measure_regions: Callable[[int | None], Sequence[Mapping[int, RegionStats]]]
    # Returns the thickness of each class by name. The first call decodes a subset of the masks.
    measure_thicknesses: Callable[[], Mapping[str, Thickness]] = dict

    @classmethod
    def from_dataset(cls, dataset: PooledDataset, worker_count: int = 1) -> Self:
        """Return the statistics of `dataset`. Its measurements decode on `worker_count` threads."""
        return cls(
            image_sizes=[scanned.stats.size for scanned in dataset.train],
            source_sizes=dataset.source_sizes,
            classes=dataset.classes,
            measure_regions=partial(_measure_dataset_regions, dataset, worker_count),
            measure_thicknesses=cache(partial(_measure_dataset_thicknesses, dataset, worker_count)),
        )

    def compute_mean_pixel_count(self, resize: int | None) -> float:
        """Return the mean pixel count of an image after resizing to `resize` pixels."""
        return resize or fmean(map(prod, self.image_sizes))


def _measure_dataset_regions(
    dataset: PooledDataset, worker_count: int, resize: int | None
) -> list[dict[int, RegionStats]]:
    reader = dataset.create_cache(resize)
    indices = _select_images(dataset.class_pixels_ic, _REGION_IMAGES_PER_CLASS, _MAX_REGION_IMAGES)
    samples = [dataset.train[index].sample for index in indices]
    return list(
        map_prefetched(lambda sample: measure_regions(*reader.read_sample(sample)), samples, worker_count)
    )


def _measure_dataset_thicknesses(dataset: PooledDataset, worker_count: int) -> dict[str, Thickness]:
    indices = _select_images(dataset.class_pixels_ic, _THICKNESS_IMAGES_PER_CLASS, _MAX_THICKNESS_IMAGES)
    samples = [dataset.train[index].sample for index in indices]
    return compute_class_thicknesses(
        map_prefetched(
            lambda sample: measure_thickness(sample.read_mask(None), sample.classes), samples, worker_count
        )
    )


def _select_images(class_pixels_ic: NDArray[np.int64], count_per_class: int, max_count: int) -> list[int]:
    """Return up to `max_count` image indices: `count_per_class` for each class, the rarest classes first."""
    is_present_ic, selected = class_pixels_ic > 0, list[int]()
    for is_present in is_present_ic.T[np.argsort(is_present_ic.sum(0), kind="stable")]:
        missing_count = min(count_per_class - int(is_present[selected].sum()), max_count - len(selected))
        candidates = np.setdiff1d(np.flatnonzero(is_present), selected).tolist()
        selected += subsample_evenly(candidates, max(missing_count, 0))
    return sorted(selected)
