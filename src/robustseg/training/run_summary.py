"""The messages that a run logs before its first step."""

import logging

from robustseg.config.schema import AUTOMATIC_KEYS
from robustseg.config.sections import TrainConfig
from robustseg.dataloading.loader import TrainLoader
from robustseg.errors import get_settings_label
from robustseg.formats.sizes import compute_input_size
from robustseg.models.segmentor import Segmentor
from robustseg.system.device import DeviceContext
from robustseg.training.step_count import StepTimings

logger = logging.getLogger(__name__)

# If the user has set all of these, the remaining automatic values are not worth a message.
_MAIN_AUTOMATIC_KEYS = ("backbone", "steps", "batch_size", "lr", "resize", "crop")


def log_automatic_settings(config: TrainConfig) -> None:
    """Log the values that the automatic keys of `config` have resolved to."""
    is_set = config.user_config.is_set
    if not all(map(is_set, _MAIN_AUTOMATIC_KEYS)):
        settings = " ".join(
            f"{key}={value}"
            for key, value in config.to_dict().items()
            if key in AUTOMATIC_KEYS and not is_set(key)
        )
        logger.info(
            f"Automatic settings for this data, device and time: {settings}. "
            f"Override any with {get_settings_label()}."
        )


def log_cost_estimate(
    config: TrainConfig, loader: TrainLoader, network: Segmentor, timings: StepTimings
) -> None:
    """Log the duration of `config` on `loader` by `timings`, and the size and the latency of `network`."""
    height, width = compute_input_size(loader.dataset.train[0].stats.size, config.data.resize)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    logger.info(
        f"Training will take about {timings.estimate_run_seconds(config, loader) / 60:,.1f} minutes. The "
        f"model has {parameter_count / 1e6:,.0f} million parameters, and inference on this device takes "
        f"about {1e3 * timings.inference_seconds:,.0f} ms per image at an input size of {width}×{height}."
    )


def log_run_start(
    config: TrainConfig, loader: TrainLoader, device_context: DeviceContext, world_size: int
) -> None:
    """Log what `config` trains on the data of `loader`, in `world_size` processes on `device_context`."""
    dataset = loader.dataset
    devices = f"{world_size} processes, each on {device_context}" if world_size > 1 else device_context
    logger.info(
        f"Training {config.model.backbone} ({config.whitening.method}) on {len(dataset.train):,} images of "
        f"{len(dataset.classes)} classes: {config.schedule.steps:,} steps of {config.data.batch_size} crops "
        f"of {config.data.crop}², on {devices}."
    )
    if config.distillation.teacher:
        logger.info(f"The teacher is {config.distillation.teacher}.")
    if loader.unlabelled:
        frame_count = sum(sample.frame is not None for sample in loader.unlabelled)
        frame_note = f", of which {frame_count:,} are video frames" if frame_count else ""
        logger.info(
            f"This is adaptation: training also uses {len(loader.unlabelled):,} unlabelled images"
            f"{frame_note}."
        )
