"""Computing the step count that fits a run's time limit, from a short benchmark of its training step."""

import copy
import math
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, cycle
from statistics import fmean

from robustseg.config.auto_values import DEFAULT_MINUTES
from robustseg.config.inheritance import find_base_model
from robustseg.config.overhead_budget import (
    OVERHEAD_FRACTION,
    count_drift_images,
    count_scale_windows,
    get_embedding_cost_ratio,
    get_final_validation_seconds,
    get_mask_estimation_cost,
)
from robustseg.config.resolve import UntimedConfig
from robustseg.config.sections import TrainConfig
from robustseg.data.subsampling import subsample_evenly
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import PooledDataset, compute_mean_pixel_count
from robustseg.distributed.communicator import Communicator
from robustseg.formats.images import Pixels
from robustseg.models.feature_names import LOGITS
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.distillation import Teacher
from robustseg.system.device import DeviceContext
from robustseg.system.memory import HeapReuse
from robustseg.training.initial_model import build_run_objectives
from robustseg.training.scale_statistics import compute_size_statistics
from robustseg.training.time_budget import FinalizationSeconds
from robustseg.training.timer import Timer
from robustseg.training.trainer import Trainer
from robustseg.training.validation import Validator, list_tiles

MIN_STEPS, MAX_STEPS = 10, 100_000_000

# The benchmark runs for a fraction of `minutes`, up to a limit, or for the default time if that is not set.
_BENCHMARK_FRACTION, _MAX_BENCHMARK_SECONDS, _DEFAULT_BENCHMARK_SECONDS = 0.025, 30, 5
_WARMUP_STEP_COUNT, _MIN_TIMED_STEP_COUNT = 2, 2
_DECODED_SAMPLE_COUNT, _SIZE_SAMPLE_COUNT = 3, 64
_MAX_INFERENCE_REPEATS, _MAX_INFERENCE_SECONDS = 3, 0.5
_SAVE_BYTES_PER_SECOND = 2e8


@dataclass(frozen=True)
class StepTimings:
    """The benchmark's results for the slowest process, and the run times that follow from them."""

    step_seconds: float
    inference_seconds: float  # For one whole image.
    decode_seconds: float  # For one sample into the cache. Without a cache, `step_seconds` includes it.
    save_seconds: float  # For one checkpoint or model.
    process_count: int
    allows_validation: bool = True
    has_base_model: bool = False  # It is scored before the first step.

    def estimate_run_seconds(self, config: TrainConfig, loader: TrainLoader) -> float:
        """Return the time from the first step of `config` on `loader` until the final model is saved."""
        validator, runtime = Validator.from_config(loader, config), config.runtime
        training_seconds = self._estimate_training_seconds(config, loader.dataset)
        round_seconds = self._estimate_inference_seconds(validator.selection_count) + self.save_seconds
        round_count = max(len(validator.steps) - 1, 0) if self.allows_validation else 0
        # The loop skips the intermediate validation rounds that exceed OVERHEAD_FRACTION.
        validation_seconds = min(
            round_count * round_seconds, OVERHEAD_FRACTION * training_seconds + round_seconds
        )
        checkpoint_count = max(
            config.schedule.steps // runtime.checkpoint_every,
            training_seconds // (60 * runtime.checkpoint_minutes),
        )
        if self.has_base_model and self.allows_validation:
            validation_seconds += round_seconds
        finalization = self.estimate_finalization_seconds(config, loader)
        return (
            training_seconds
            + validation_seconds
            + checkpoint_count * self.save_seconds
            + (finalization.validation or 0)
            + finalization.saving
        )

    def estimate_finalization_seconds(self, config: TrainConfig, loader: TrainLoader) -> FinalizationSeconds:
        """Return the time that a run of `config` on `loader` needs after its last step."""
        validator = Validator.from_config(loader, config)
        # The best model needs its own embedding statistics if it is not the final one.
        statistics_count = 2 if self.allows_validation and len(validator.steps) > 1 else 1
        saved_model_count = 2 if validator.steps else 1
        saving_seconds = (
            statistics_count * self._estimate_statistics_seconds(config, loader.dataset)
            + saved_model_count * self.save_seconds
        )
        if not self.allows_validation:
            return FinalizationSeconds(None, saving_seconds)
        time_limit = get_final_validation_seconds(
            self._estimate_training_seconds(config, loader.dataset),
            config.schedule.steps,
            is_timed=config.schedule.minutes is not None,
        )
        min_seconds = self._estimate_inference_seconds(validator.selection_count)
        max_seconds = self._estimate_inference_seconds(validator.image_count)
        return FinalizationSeconds(min(max(time_limit, min_seconds), max_seconds), saving_seconds)

    def _estimate_training_seconds(self, config: TrainConfig, dataset: PooledDataset) -> float:
        step_count = config.schedule.steps
        pixels_per_image = compute_mean_pixel_count(dataset.train, config.data.resize)
        mask_cost = get_mask_estimation_cost(config, len(dataset.sources), pixels_per_image)
        decoded_count = min(len(dataset.train), step_count * config.data.batch_size / self.process_count)
        return self.step_seconds * (step_count + mask_cost) + self.decode_seconds * decoded_count

    def _estimate_statistics_seconds(self, config: TrainConfig, dataset: PooledDataset) -> float:
        pixels_per_image = compute_mean_pixel_count(dataset.train, config.data.resize)
        image_count = count_drift_images(config, len(dataset.train), pixels_per_image)
        if resize := config.data.resize:
            image_sizes = [
                scanned.stats.size for scanned in subsample_evenly(dataset.train, _SIZE_SAMPLE_COUNT)
            ]
            sample_side = compute_size_statistics(image_sizes, resize).sample_side
            image_count += round(count_scale_windows(config) * sample_side**2 / pixels_per_image)
        return self._estimate_inference_seconds(image_count) * get_embedding_cost_ratio(config)

    def _estimate_inference_seconds(self, image_count: int) -> float:
        return math.ceil(image_count / self.process_count) * self.inference_seconds


def benchmark_step(
    network: Segmentor,
    config: UntimedConfig,
    loader: TrainLoader,
    teacher: Teacher | None,
    device_context: DeviceContext,
    communicator: Communicator,
    timer: Timer,
) -> StepTimings:
    """Return the timings of training `network` as `config` specifies, on `loader` and with `teacher`.

    Every rank of `communicator` must call this, with its own `device_context`. It raises `UserError` as soon
    as `timer` shows that `minutes` is too short.

    The benchmark has its own trainer on a copy of `network`. The run's trainer cannot exist yet, because its
    learning rates and objectives depend on the step count, and a timed run must give the same weights as one
    that sets `steps`.
    """
    benchmark_config = _build_benchmark_config(config)
    objectives = build_run_objectives(benchmark_config, loader.dataset, teacher)
    trainer = Trainer.from_config(
        copy.deepcopy(network), objectives, benchmark_config, device_context, communicator
    )
    samples = [scanned.sample for scanned in subsample_evenly(loader.dataset.train, _DECODED_SAMPLE_COUNT)]
    decode_seconds = _time_call(lambda: list(map(loader.cache.read_sample, samples)), device_context)
    decode_seconds = decode_seconds / len(samples) / loader.workers if loader.fits_cache else 0
    with closing(HeapReuse(enabled=device_context.device.type == "cpu")) as heap:
        step_seconds = _time_steps(trainer, loader, heap, config.minutes, timer)
        tiles = list_tiles(loader.cache.read_image(samples[0]), loader, trainer.build_context(loader))
        pass_count = len(tiles) + (len(tiles) > 1)  # The sliding window adds a pass for its statistics.
        inference_seconds = pass_count * _time_inference(trainer, tiles[0])
    seconds_by_rank = communicator.all_gather((step_seconds, inference_seconds, decode_seconds))
    step_seconds, inference_seconds, decode_seconds = map(max, zip(*seconds_by_rank, strict=True))
    save_seconds = sum(tensor.nbytes for tensor in network.state_dict().values()) / _SAVE_BYTES_PER_SECOND
    timings = StepTimings(
        step_seconds,
        inference_seconds,
        decode_seconds,
        save_seconds,
        communicator.world_size,
        has_base_model=communicator.run_on_rank_zero(lambda: bool(find_base_model(config.model.weights))),
    )
    if not config.minutes:
        return timings
    # If the shortest run fits in `minutes` only without validation, it trains and reports no score.
    min_seconds = timings.estimate_run_seconds(config.with_steps(MIN_STEPS), loader)
    is_over_budget = timer.get_elapsed_seconds() + min_seconds > 60 * config.minutes
    return replace(timings, allows_validation=not any(communicator.all_reduce_max(is_over_budget)))


def compute_step_count(config: UntimedConfig, loader: TrainLoader, timings: StepTimings, timer: Timer) -> int:
    """Return the largest step count of `config` on `loader` that fits the time limit, by `timings`.

    The limit is what `timer` leaves of `minutes`. Without `minutes`, it is `DEFAULT_MINUTES`, and the result
    is at most the default step count.
    """

    def estimate_seconds(step_count: int) -> float:
        return timings.estimate_run_seconds(config.with_steps(step_count), loader)

    timer.require_time_left(config.minutes, estimate_seconds(MIN_STEPS))
    if config.minutes:
        time_limit, max_step_count = 60 * config.minutes - timer.get_elapsed_seconds(), MAX_STEPS
    else:
        time_limit, max_step_count = 60 * DEFAULT_MINUTES, config.default_step_count
    return max(bisect_right(range(1, max_step_count + 1), time_limit, key=estimate_seconds), MIN_STEPS)


def _build_benchmark_config(config: UntimedConfig) -> TrainConfig:
    """Return an open-ended run, in which ISW's mask estimation and weight averaging never start."""
    open_ended = config.with_steps(MAX_STEPS)
    return replace(
        open_ended,
        whitening=replace(open_ended.whitening, mask_after=0.5),
        optimizer=replace(open_ended.optimizer, average=0),
        schedule=replace(open_ended.schedule, revisions={}),
    )


def _time_steps(
    trainer: Trainer, loader: TrainLoader, heap: HeapReuse, minutes: float | None, timer: Timer
) -> float:
    """Return the mean time of a step after the warm-up, including the wait for its batch."""
    communicator, device_context = trainer.communicator, trainer.device_context
    target_seconds = (
        min(_BENCHMARK_FRACTION * 60 * minutes, _MAX_BENCHMARK_SECONDS)
        if minutes
        else _DEFAULT_BENCHMARK_SECONDS
    )
    # Without this reader, self-training skips its measurement of the class areas.
    context = replace(trainer.build_context(loader), read_unlabelled_crop=None)
    # A run reads a data set that fits the cache mostly from there, so the benchmark repeats cached batches.
    batch_indices = cycle(range(_WARMUP_STEP_COUNT)) if loader.fits_cache else count()
    durations: list[float] = []
    with loader.open_batches(batch_indices, pin_memory=device_context.device.type == "cuda") as batches:
        while True:
            durations.append(
                _time_call(lambda: trainer.run_step(len(durations), next(batches), context), device_context)
            )
            heap.start()
            # The first step includes one-time initialisation, so it does not predict the others.
            min_run_seconds = MIN_STEPS * min(durations) if len(durations) > 1 else 0
            communicator.run_on_rank_zero(partial(timer.require_time_left, minutes, min_run_seconds))
            timed = durations[_WARMUP_STEP_COUNT:]
            is_done = len(timed) >= _MIN_TIMED_STEP_COUNT and sum(timed) >= target_seconds
            if any(communicator.all_reduce_max(is_done)):
                return fmean(timed)


def _time_inference(trainer: Trainer, rgb: Pixels) -> float:
    """Return the shortest of a few timings of inference on `rgb`."""
    durations: list[float] = []
    while sum(durations) < _MAX_INFERENCE_SECONDS and len(durations) < _MAX_INFERENCE_REPEATS:
        durations.append(
            _time_call(lambda: trainer.run_inference(rgb[None], [LOGITS]), trainer.device_context)
        )
    return min(durations)


def _time_call(function: Callable[[], object], device_context: DeviceContext) -> float:
    start_time = time.monotonic()
    function()
    device_context.synchronize()
    return time.monotonic() - start_time
