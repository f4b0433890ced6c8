"""Deciding when to validate, and keeping the model with the best validation score."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from robustseg.config.overhead_budget import OVERHEAD_FRACTION, get_final_validation_seconds
from robustseg.formats.atomic import atomic_write
from robustseg.formats.images import Pixels
from robustseg.formats.metadata import METADATA_FILE, read_metadata, write_versioned_json
from robustseg.models.weights.serialization import load_segmentor
from robustseg.objectives.base import TrainingContext
from robustseg.training.embedding_statistics import EmbeddingStatistics
from robustseg.training.run_writer import LoopState, RunWriter
from robustseg.training.time_budget import TimeBudgetController
from robustseg.training.timer import Timer
from robustseg.training.trainer import Trainer, run_inference
from robustseg.training.validation import Validator


class ModelSelector:
    """Scores the network of `trainer` with `validator`, and has `writer` save the best one.

    The scores are kept in `state`. `time_budget` limits the final validation of a timed run. Every rank must
    call the same methods in the same order.
    """

    def __init__(
        self,
        validator: Validator,
        trainer: Trainer,
        context: TrainingContext,
        writer: RunWriter,
        state: LoopState,
        time_budget: TimeBudgetController | None,
    ) -> None:
        self.is_enabled = bool(validator.steps) and (time_budget is None or time_budget.allows_validation)
        self._validator, self._trainer, self._context = validator, trainer, context
        self._writer, self._state, self._time_budget = writer, state, time_budget
        self._communicator = trainer.communicator
        self._best_directory = writer.run_directory.best_model_directory

    def discard_incomparable_best_score(self) -> None:
        """Discard a restored `best_miou` if its subset differs, or if a kill left no best model."""
        state, validator = self._state, self._validator
        image_count = state.best_image_count or validator.legacy_selection_count
        is_comparable = image_count == validator.selection_count or state.final_image_count
        if not (is_comparable and self._communicator.run_on_rank_zero(self._best_directory.exists)):
            state.miou = state.final_image_count = state.best_miou = state.best_image_count = None

    def is_validation_due(self) -> bool:
        """Return whether to validate at the current step."""
        state, lr_schedule = self._state, self._trainer.lr_schedule
        if not self.is_enabled:
            return False
        if state.step == lr_schedule.last_step:
            return True
        if state.step not in self._validator.steps or state.step >= lr_schedule.steps:
            return False
        # The plan counts pixels, so a slow disk or a fast GPU could make it exceed its fraction of the time.
        is_over_budget = state.validation_seconds > OVERHEAD_FRACTION * state.seconds
        return not any(self._communicator.all_reduce_max(is_over_budget))

    def run_validation(self, log_preview: Callable[[Pixels], None]) -> dict[str, float]:
        """Score the network, save it if it is the best, and pass a grid of predictions to `log_preview`.

        Returns `val_miou`, which is comparable between steps, and at the last step `final_val_miou`.
        """
        state, validator, timer = self._state, self._validator, Timer()
        is_final = state.step == self._trainer.lr_schedule.last_step
        result = validator.compute_scores(
            self._context, self._start_final_countdown() if is_final else lambda: 0
        )
        if result.preview is not None:
            log_preview(result.preview)
        miou, image_count = result.selection_miou, validator.selection_count
        if state.best_miou is None:  # There is no earlier score to compare with, so all scored images count.
            miou, image_count = result.miou, result.image_count
        if state.best_miou is None or miou > state.best_miou:
            self._writer.save_model(self._best_directory)
            state.best_miou, state.best_step, state.best_image_count = miou, state.step, image_count
        state.miou, state.final_image_count = result.miou, result.image_count if is_final else None
        state.source_mious = result.source_mious
        state.validation_seconds += timer.get_elapsed_seconds()
        return {"val_miou": miou} | ({"final_val_miou": result.miou} if is_final else {})

    def finalize_best_model(
        self,
        final_statistics: EmbeddingStatistics,
        compute_statistics: Callable[[TrainingContext], EmbeddingStatistics],
    ) -> None:
        """Add `final_statistics` to the best model if it is the last one, and else `compute_statistics`.

        If the time budget allowed no validation, the final model is saved as the best.
        """
        directory, communicator = self._best_directory, self._communicator
        if not self.is_enabled:
            if self._validator.steps:
                self._writer.save_model(directory, final_statistics)
            return
        self._writer.background.wait_until_idle()
        metadata = communicator.run_on_rank_zero(lambda: read_metadata(directory))
        statistics = final_statistics
        if metadata.step != self._state.step:
            device_context = self._trainer.device_context
            network = communicator.run_on_rank_zero(lambda: load_segmentor(directory, metadata))
            run_best_model = partial(run_inference, network.to(device_context.device), device_context)
            statistics = compute_statistics(replace(self._context, observe=run_best_model))
        if communicator.is_rank_zero:
            with atomic_write(directory / METADATA_FILE, durable=True) as temp_path:
                write_versioned_json(metadata.model_copy(update=statistics._asdict()), temp_path)

    def format_status(self) -> str:
        """Return the latest score for the progress bar."""
        if not self._validator.steps:
            return ""
        return "not validated yet" if self._state.miou is None else f"val mIoU {self._state.miou:.1f}"

    def format_summary(self) -> str:
        """Return the final and best scores of a finished run, or the reason why there are none."""
        state, validator = self._state, self._validator
        if not validator.steps:
            return "No source has a 'val' split: nothing was validated, and there is no best model."
        if not self.is_enabled:
            return (
                f"`minutes` left no time to score {validator.selection_count:,} validation images, so "
                f"{self._best_directory} is a copy of the final model. Score it with `robustseg evaluate`."
            )
        best_count = state.best_image_count or validator.selection_count
        subset_note = "" if best_count == state.final_image_count else f" on a fixed subset of {best_count:,}"
        return (
            f"mIoU on {state.final_image_count:,} of {validator.split_size:,} validation images: "
            f"{state.miou:.1f}.\n"
            f"The best{subset_note} was {state.best_miou:.1f}, at step {state.best_step:,}: "
            f"{self._best_directory}."
        )

    def _start_final_countdown(self) -> Callable[[], float]:
        """Return a function that gives the seconds that remain for the final validation."""
        if self._time_budget:
            return self._time_budget.get_validation_seconds
        timer = Timer()
        limit_seconds = get_final_validation_seconds(self._state.seconds, self._state.step, is_timed=False)
        return lambda: limit_seconds - timer.get_elapsed_seconds()
