"""The training loop."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from robustseg.config.sections import RuntimeConfig
from robustseg.dataloading.loader import TrainLoader
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import ModelMetadata
from robustseg.system.console import ProgressBar
from robustseg.system.memory import HeapReuse
from robustseg.system.signals import StopRequest, build_signal_exception, defer_stop_signals
from robustseg.training.base_comparison import BaseComparison, SourceScores
from robustseg.training.callbacks import Callback, TrainingRun
from robustseg.training.embedding_statistics import compute_embedding_statistics
from robustseg.training.logger import MetricsLogger
from robustseg.training.model_selection import ModelSelector
from robustseg.training.run_directory import RunDirectory
from robustseg.training.run_writer import LoopState, RunWriter
from robustseg.training.time_budget import TimeBudgetController
from robustseg.training.timer import Timer
from robustseg.training.trainer import Trainer
from robustseg.training.validation import Validator

logger = logging.getLogger(__name__)


class TrainingLoop:
    """Runs `trainer` on the batches of `loader`, from `checkpoint` or from step 0 to the final model.

    Rank 0 writes logs, checkpoints and models with `metadata` to `run_directory`, at the intervals that
    `runtime` sets. `validator` selects the best model. Its embedding statistics use `drift_image_count`
    training images and `scale_window_count` windows. `time_budget` revises the step count of a timed run,
    which is then stored with the flat `config_values`. `base_comparison` scores the base model, if there is
    one. Rank 0 calls the `callbacks`.
    """

    def __init__(
        self,
        trainer: Trainer,
        loader: TrainLoader,
        run_directory: RunDirectory,
        metadata: ModelMetadata,
        *,
        config_values: Mapping[str, Any],
        validator: Validator,
        drift_image_count: int,
        scale_window_count: int,
        runtime: RuntimeConfig,
        base_comparison: BaseComparison,
        callbacks: Sequence[Callback] = (),
        time_budget: TimeBudgetController | None = None,
        checkpoint: Mapping[str, Any] | None = None,
    ) -> None:
        self._trainer, self._communicator, self._loader = trainer, trainer.communicator, loader
        self._run_directory, self._runtime, self._time_budget = run_directory, runtime, time_budget
        self._compute_statistics = partial(
            compute_embedding_statistics, loader, drift_image_count, scale_window_count
        )
        self._state = state = LoopState(**checkpoint["state"]) if checkpoint else LoopState()
        self._context = trainer.build_context(loader, self._poll_checkpoint_and_signals)
        self._writer = RunWriter(run_directory, trainer, state, metadata, config_values)
        self._selector = ModelSelector(validator, trainer, self._context, self._writer, state, time_budget)
        self._metrics_logger: MetricsLogger | None = None
        self._stop_request = StopRequest()
        if checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
            self._apply_revisions()
            logger.info(f"Resuming from step {state.step:,}.")
            self._selector.discard_incomparable_best_score()
        self._base_comparison = base_comparison
        self._callbacks = callbacks if self._communicator.is_rank_zero else ()
        self._run = TrainingRun(
            run_directory.path,
            copy.deepcopy(config_values),
            list(metadata.classes),
            state.step,
            trainer.lr_schedule.last_step,
        )
        self._timer = Timer(state.seconds)

    def run_training(self) -> None:
        """Train, and save the final and best models. SIGINT and SIGTERM raise after saving a checkpoint."""
        with defer_stop_signals() as self._stop_request, ExitStack() as stack:
            if self._communicator.is_rank_zero:
                self._metrics_logger = MetricsLogger(self._run_directory.log_directory, self._state.reported)
                stack.callback(self._metrics_logger.close)
            try:
                self._notify_callbacks(lambda callback: callback.on_start(self._run))
                self._score_base_model()
                self._run_steps()
                # A checkpoint of the last step may lack the final score.
                if self._selector.is_enabled and self._state.final_image_count is None:
                    self._selector.run_validation(self._log_preview)
                for objective in self._trainer.objectives.values():
                    objective.end(self._context)
                statistics = self._compute_statistics(self._context)
                self._selector.finalize_best_model(statistics, self._compute_statistics)
                if self._communicator.is_rank_zero and (scores := self._get_compared_scores()):
                    self._base_comparison.write_csv(*scores, self._run_directory.log_directory)
                self._writer.save_final_model(statistics)
            except Exception:
                self._save_emergency_checkpoint()
                raise
            finally:
                with suppress(Exception):  # The run directory stays locked until its last write has ended.
                    self._writer.background.wait_until_idle()
        if self._communicator.is_rank_zero:
            self._run_directory.checkpoints.delete_all()
            self._log_summary()
            self._notify_callbacks(lambda callback: callback.on_end(self._run))
        self._communicator.barrier()
        if self._stop_request.signal_number:
            raise build_signal_exception(self._stop_request.signal_number)

    def _notify_callbacks(self, call_hook: Callable[[Callback], None]) -> None:
        self._run.step, self._run.step_count = self._state.step, self._trainer.lr_schedule.last_step
        for callback in self._callbacks:
            call_hook(callback)

    def _score_base_model(self) -> None:
        """Score it before the first step, since it may be deleted before an interrupted run resumes."""
        if self._selector.is_enabled and self._state.base_mious is None:
            score = partial(self._base_comparison.score_base_model, self._trainer.device_context)
            self._state.base_mious = self._communicator.run_on_rank_zero(score)

    def _get_compared_scores(self) -> tuple[SourceScores, SourceScores] | None:
        base_scores, scores = self._state.base_mious, self._state.source_mious
        return (base_scores, scores) if base_scores and scores else None

    def _run_steps(self) -> None:
        trainer, state = self._trainer, self._state
        device_type, planned_steps = trainer.device_context.device.type, trainer.lr_schedule.last_step
        steps = count(state.step) if self._time_budget else range(state.step, planned_steps)
        with (
            self._loader.open_batches(steps, pin_memory=device_type == "cuda") as batches,
            closing(HeapReuse(enabled=device_type == "cpu")) as heap_reuse,
            ProgressBar("Training", planned_steps, state.step) as progress_bar,
        ):
            self._validate_and_log(progress_bar)  # The checkpoint may have been saved during validation.
            while state.step < trainer.lr_schedule.last_step:
                batch = next(batches)
                self._poll_checkpoint_and_signals()
                trainer.run_step(state.step, batch, self._context)
                heap_reuse.start()
                state.step += 1
                self._validate_and_log(progress_bar)
                self._revise_step_count()
                progress_bar.total = trainer.lr_schedule.last_step
                progress_bar.advance()

    def _validate_and_log(self, progress_bar: ProgressBar) -> None:
        trainer, state, loss_meter = self._trainer, self._state, self._trainer.loss_meter
        if state.reported == state.step:
            return
        state.seconds = self._timer.get_elapsed_seconds()
        is_validation_due = self._selector.is_validation_due()
        is_last_step = state.step == trainer.lr_schedule.last_step
        if is_last_step or is_validation_due or state.step % self._runtime.log_every == 0:
            trainer.require_finite_gradients(state.step)
            metrics = {"lr": trainer.get_learning_rate(state.step - 1), "seconds": round(state.seconds, 3)}
            if is_validation_due:
                scores = self._selector.run_validation(self._log_preview)
                if self._callbacks:  # They may read the best model.
                    self._writer.background.wait_until_idle()
                self._notify_callbacks(lambda callback: callback.on_validation(self._run, dict(scores)))
                metrics |= scores
            metrics |= loss_meter.compute_mean_losses() | {"skipped_steps": loss_meter.skipped_step_count}
            if self._metrics_logger:
                self._metrics_logger.log_metrics(state.step, metrics)
            self._notify_callbacks(lambda callback: callback.on_log(self._run, dict(metrics)))
            loss_meter.reset_losses()
            progress_bar.status_text = f"loss {metrics['loss']:.3f}  {self._selector.format_status()}"
        state.reported = state.step

    def _revise_step_count(self) -> None:
        time_budget, step, lr_schedule = self._time_budget, self._state.step, self._trainer.lr_schedule
        if time_budget and time_budget.is_measurement_due(step, lr_schedule):
            self._trainer.device_context.synchronize()
            revise = partial(time_budget.revise_step_count, step, lr_schedule.last_step)
            if step_count := self._communicator.run_on_rank_zero(revise):
                self._state.revisions[step] = step_count
                self._apply_revisions()

    def _apply_revisions(self) -> None:
        if revisions := dict(self._state.revisions):
            self._trainer.lr_schedule = replace(self._trainer.lr_schedule, revisions=revisions)

    def _poll_checkpoint_and_signals(self) -> None:
        """Save a checkpoint if one is due, and stop if any rank has received a signal. A collective."""
        step, runtime, writer = self._state.step, self._runtime, self._writer
        writer.background.raise_error()
        signal_number, is_time_due, is_stop_requested = self._communicator.all_reduce_max(
            self._stop_request.signal_number,
            writer.get_checkpoint_age() > 60 * runtime.checkpoint_minutes,
            self._run.is_stop_requested,
        )
        if is_stop_requested:
            self._end_after_next_step()
        is_step_due = step % runtime.checkpoint_every == 0 and step != writer.checkpoint_step
        if signal_number or ((is_time_due or is_step_due) and self._is_safe_to_checkpoint()):
            self._save_checkpoint()
        if signal_number:
            writer.background.wait_until_idle()
            self._log_resume_hint()
            self._communicator.barrier()  # A launcher may kill rank 0 as soon as another rank exits.
            raise build_signal_exception(signal_number)

    def _end_after_next_step(self) -> None:
        """Revise the step count, so that the run finishes, resumes and reproduces as any other does."""
        step = self._state.step
        if 0 < step < self._trainer.lr_schedule.last_step - 1:  # No revision can apply at step 0.
            logger.info(f"A callback requested a stop, so the run ends at step {step + 1:,}.")
            self._state.revisions[step] = step + 1
            self._apply_revisions()

    def _is_safe_to_checkpoint(self) -> bool:
        """After a skipped step the weights may have diverged, and must not replace a good checkpoint."""
        return self._trainer.loss_meter.consecutive_skip_count == 0

    def _save_checkpoint(self) -> None:
        self._state.seconds = self._timer.get_elapsed_seconds()
        self._writer.save_checkpoint()

    def _save_emergency_checkpoint(self) -> None:
        """After an error, save the steps since the last checkpoint if the trainer's state is consistent."""
        if self._trainer.is_between_steps and self._state.step != self._writer.checkpoint_step:
            with suppress(Exception):  # The original error is the one to report.
                if self._is_safe_to_checkpoint():
                    self._save_checkpoint()
        with suppress(Exception):
            self._writer.background.wait_until_idle()
        if self._writer.written_step:
            self._log_resume_hint()

    def _log_preview(self, rgb: Pixels) -> None:
        if self._metrics_logger:
            self._metrics_logger.log_image(self._state.step, "predictions", rgb)

    def _log_resume_hint(self) -> None:
        logger.info(
            f"Stopped. The same command resumes {self._run_directory.path} from step "
            f"{self._writer.written_step:,}."
        )

    def _log_summary(self) -> None:
        state = self._state
        logger.info(
            f"Trained in {state.seconds:,.0f} s, of which checkpoints took {state.saving_seconds:,.1f} s. "
            f"The final model is {self._run_directory.final_model_directory}."
        )
        if skipped_step_count := self._trainer.loss_meter.skipped_step_count:
            logger.info(f"Steps skipped because their gradient was not finite: {skipped_step_count:,}.")
        logger.info(self._selector.format_summary())
        if scores := self._get_compared_scores():
            logger.info(self._base_comparison.format_table(*scores))
