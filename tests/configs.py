"""Resolved configs for tests of single components, which need neither a data set nor a timing run."""

from robustseg.config.inputs import DatasetStats, DeviceInfo
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import resolve_config

CPU = DeviceInfo(flops=2e11, device_memory=0, process_count=1, device_type="cpu", precision="float32")
# Fixed values for the keys that would otherwise depend on the data or the device.
FIXED_SETTINGS = {
    "backbone": "dinov2-base",
    "steps": 1000,
    "batch_size": 4,
    "crop": 224,
    "resize": None,
    "flip": True,
    "hue": 0.05,
}


def make_dataset_stats(source_sizes=(8,), image_size=(48, 72), class_count=2):
    """Return the statistics of sources of `source_sizes` images of `image_size`, in `class_count` classes."""
    classes = [f"class{index}" for index in range(class_count)]
    return DatasetStats([image_size], source_sizes, classes, measure_regions=lambda resize: [])


def make_config(preset=None, *, source_sizes=(8,), image_size=(48, 72), **settings):
    """Return the `TrainConfig` of `preset` and `settings` for `source_sizes` images of `image_size`."""
    user_config = load_user_config(preset, settings).with_defaults(**FIXED_SETTINGS)
    untimed_config = resolve_config(user_config, make_dataset_stats(source_sizes, image_size), CPU)
    return untimed_config.with_steps(untimed_config.steps)
