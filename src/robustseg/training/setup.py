"""The stages that prepare a run for its training loop. `api.py` calls them in order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustseg.config.inheritance import apply_inherited_settings, find_base_model, read_source_models
from robustseg.config.overhead_budget import count_drift_images, count_scale_windows
from robustseg.config.resolve import UntimedConfig
from robustseg.config.schema import UserConfig
from robustseg.config.sections import TrainConfig
from robustseg.data.dataset import Dataset
from robustseg.data.unlabelled import UnlabelledSample, find_unlabelled_files
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import (
    PooledDataset,
    compute_mean_pixel_count,
    list_pooled_classes,
    scan_datasets,
)
from robustseg.dataloading.source_weights import resolve_sampling_weights
from robustseg.distributed.communicator import Communicator
from robustseg.errors import UserError
from robustseg.formats.bands import RGB_FORMAT, InputFormat
from robustseg.formats.provenance import hash_json
from robustseg.objectives.base import Objective
from robustseg.objectives.distillation import Teacher
from robustseg.system.device import DeviceContext
from robustseg.training.base_comparison import BaseComparison
from robustseg.training.callbacks import Callback
from robustseg.training.distillation_inputs import (
    check_base_classes,
    check_teacher_classes,
    read_unlabelled_samples,
)
from robustseg.training.initial_model import InitialModel, build_initial_model
from robustseg.training.loop import TrainingLoop
from robustseg.training.manifest import RunManifest, SourceFingerprint, get_identifying_settings
from robustseg.training.run_directory import RunDirectory
from robustseg.training.run_summary import log_automatic_settings, log_cost_estimate, log_run_start
from robustseg.training.step_count import benchmark_step, compute_step_count
from robustseg.training.time_budget import TimeBudgetController
from robustseg.training.timer import Timer
from robustseg.training.trainer import Trainer
from robustseg.training.user_transforms import build_user_transforms
from robustseg.training.validation import Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSetup:
    """One process's view of a run that is being prepared.

    The methods use collective operations, so every rank must call them in the same order. `timer` measures
    the time that counts against `minutes`.
    """

    run_directory: RunDirectory
    device_context: DeviceContext
    communicator: Communicator
    timer: Timer

    def load_effective_config(self, user_config: UserConfig, manifest: RunManifest | None) -> UserConfig:
        """Return the config stored in `manifest`, or without one, `user_config` and what it inherits."""
        return self.communicator.run_on_rank_zero(
            lambda: (
                self.run_directory.restore_config(manifest, user_config)
                if manifest
                else apply_inherited_settings(user_config)
            )
        )

    def scan_data(
        self, datasets: Sequence[Dataset], config: UserConfig, manifest: RunManifest | None
    ) -> tuple[PooledDataset, list[UnlabelledSample]]:
        """Check every sample of `datasets` and every unlabelled image of `config`, and return both.

        `manifest` is that of the run, if it resumes.
        """
        inherited_format = self.communicator.run_on_rank_zero(lambda: _get_inherited_format(config, manifest))
        bands = (inherited_format or RGB_FORMAT).bands
        splits_rasters = not manifest or manifest.splits_rasters
        datasets = [dataset.inherit_settings(bands, splits_rasters) for dataset in datasets]
        if config.unlabelled:  # Fail before the scan, which may be long.
            find_unlabelled_files(Path(config.unlabelled).expanduser())
        if config.is_self_training and not manifest:
            self.communicator.run_on_rank_zero(
                lambda: check_base_classes(config.weights, list_pooled_classes(datasets))
            )
        with self.communicator.local_rank_zero_first():  # The other ranks then read its scan cache.
            if config.teacher:
                check_teacher_classes(config.teacher, list_pooled_classes(datasets))
            dataset = scan_datasets(datasets, config.workers, inherited_format)
            unlabelled = read_unlabelled_samples(config.unlabelled, dataset, self.timer)
        dataset.sampling_weights = self.communicator.run_on_rank_zero(
            lambda: (
                manifest.sampling_weights
                if manifest and len(manifest.sources) == len(datasets)
                else resolve_sampling_weights(dataset, is_finetuning=bool(find_base_model(config.weights)))
            )
        )
        return dataset, unlabelled

    def require_matching_ranks(self, user_config: UserConfig, dataset: PooledDataset) -> None:
        """Raise `UserError` unless all ranks have the same `user_config`, `dataset` and kind of device.

        Each node has its own command line, and may have its own copy of the data.
        """
        device_kind = f"{self.device_context.device.type} in {self.device_context.precision}"
        if len(device_kinds := sorted(set(self.communicator.all_gather(device_kind)))) > 1:
            raise UserError(
                f"This job mixes {' and '.join(device_kinds)}. "
                "Give every node the same `device` and `precision`."
            )
        sources = [
            SourceFingerprint.from_source(source).model_dump(include={"values", "train", "val"})
            for source in dataset.sources
        ]
        digest = hash_json([get_identifying_settings(user_config), sources])
        if len(set(self.communicator.all_gather(digest))) > 1:
            raise UserError(
                "The processes of this job have different data or settings. Give every node the same."
            )

    def build_loader(
        self, dataset: PooledDataset, unlabelled: Sequence[UnlabelledSample], config: UntimedConfig
    ) -> TrainLoader:
        """Return the loader that `config` specifies for `dataset` and the `unlabelled` images."""
        return TrainLoader(
            dataset,
            config.data,
            workers=config.runtime.workers,
            cache_gb=config.runtime.cache_gb,
            communicator=self.communicator,
            unlabelled=unlabelled,
            unlabelled_fraction=config.distillation.unlabelled_share,
            pairs_unlabelled=config.distillation.is_self_training,
            architecture=config.architecture,
            user_transforms=build_user_transforms(config.data.transforms, len(dataset.classes)),
        )

    def build_model(self, config: UntimedConfig, loader: TrainLoader) -> InitialModel:
        """Build the model of `config` for the data of `loader` on rank 0, and return it on every rank."""
        self.communicator.run_on_rank_zero(lambda: self.timer.require_time_left(config.minutes))
        with self.device_context.fork_rng():  # The objectives' initial weights must not depend on this call.
            return self.communicator.run_on_rank_zero(
                lambda: build_initial_model(config, loader.dataset, loader.unlabelled, self.timer)
            )

    def benchmark_and_set_step_count(
        self, config: UntimedConfig, model: InitialModel | None, loader: TrainLoader, teacher: Teacher | None
    ) -> tuple[TrainConfig, TimeBudgetController | None]:
        """Return `config` with its step count, and the controller that enforces `minutes` if that is set.

        The step count is measured with `model`, `loader` and `teacher`. A resumed run passes no `model`.
        """
        if model is None:
            assert config.steps, "a stored config has a step count"
            return config.with_steps(config.steps), None
        # With `steps` but an automatic backbone, the benchmark still runs, to report what that choice costs.
        if config.steps and config.user_config.is_set("backbone"):
            train_config = config.with_steps(config.steps)
            log_automatic_settings(train_config)
            return train_config, None
        timings = benchmark_step(
            model.network, config, loader, teacher, self.device_context, self.communicator, self.timer
        )
        step_count = config.steps or self.communicator.run_on_rank_zero(
            lambda: compute_step_count(config, loader, timings, self.timer)
        )
        train_config = config.with_steps(step_count)
        log_automatic_settings(train_config)
        log_cost_estimate(train_config, loader, model.network, timings)
        if not config.minutes:
            return train_config, None
        finalization = timings.estimate_finalization_seconds(train_config, loader)
        return train_config, TimeBudgetController(
            self.timer, config.minutes, finalization, train_config.mask_step
        )

    def build_loop(
        self,
        config: TrainConfig,
        model: InitialModel,
        objectives: Mapping[str, Objective],
        loader: TrainLoader,
        checkpoint: Mapping[str, Any] | None,
        time_budget: TimeBudgetController | None,
        callbacks: Sequence[Callback] = (),
    ) -> TrainingLoop:
        """Return the loop that trains `model` with `objectives` on `loader`, as `config` specifies.

        It starts from `checkpoint` if there is one, `time_budget` adjusts its step count, and it calls the
        `callbacks`.
        """
        trainer = Trainer.from_config(
            model.network, objectives, config, self.device_context, self.communicator
        )
        log_run_start(config, loader, self.device_context, self.communicator.world_size)
        train_samples = loader.dataset.train
        pixels_per_image = compute_mean_pixel_count(train_samples, config.data.resize)
        if not (drift_image_count := count_drift_images(config, len(train_samples), pixels_per_image)):
            logger.info(
                "The model gets no drift statistics: they would take too long for this step count "
                "and this input size. `robustseg report --unlabelled` computes them from its source data."
            )
        validator = Validator.from_config(loader, config)
        return TrainingLoop(
            trainer,
            loader,
            self.run_directory,
            model.metadata,
            config_values=config.to_dict(),
            validator=validator,
            drift_image_count=drift_image_count,
            scale_window_count=count_scale_windows(config),
            runtime=config.runtime,
            base_comparison=BaseComparison(
                config.model.weights, loader.dataset, validator.list_selection_samples()
            ),
            callbacks=callbacks,
            time_budget=time_budget,
            checkpoint=checkpoint,
        )


def _get_inherited_format(config: UserConfig, manifest: RunManifest | None) -> InputFormat | None:
    """Return the input format of the base model, or else of the teacher, or None if there is neither.

    A resumed run takes it from its `manifest`, because its base model may have been deleted.
    """
    origin = manifest or next(iter(read_source_models(config.weights, config.teacher)), None)
    return InputFormat(origin.bands, origin.intensity_ranges) if origin else None
