"""Writing checkpoints and models to the run directory during training."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from robustseg.formats.metadata import ModelMetadata, ValidationScore
from robustseg.models.layers.lora import get_merged_state_dict
from robustseg.models.weights.serialization import write_model
from robustseg.models.weights.tensor_files import copy_to_host
from robustseg.system.background import BackgroundWriter
from robustseg.training.embedding_statistics import EmbeddingStatistics
from robustseg.training.run_directory import RunDirectory
from robustseg.training.timer import Timer
from robustseg.training.trainer import Trainer


@dataclass
class LoopState:
    """The training loop's counters and scores. The field names are keys in checkpoints."""

    step: int = 0  # The number of completed steps.
    reported: int = 0  # The last step whose validation and logging, if due, are complete.
    seconds: float = 0.0  # The total time in the loop, including validation and saving.
    validation_seconds: float = 0.0
    saving_seconds: float = 0.0
    miou: float | None = None  # Of the latest validation.
    final_image_count: int | None = None  # Set once `miou` is the final score.
    best_miou: float | None = None
    best_image_count: int | None = None  # The size of the subset on which `best_miou` was measured.
    best_step: int | None = None
    # By source, on the selection subset: of the latest validation, and of the base model, if any.
    source_mious: list[float | None] | None = None
    base_mious: list[float | None] | None = None
    revisions: dict[int, int] = field(default_factory=dict)  # New step counts, by the step of the change.


class RunWriter:
    """Saves the current state of `trainer` and the loop's `state`, with `metadata`, in `run_directory`.

    `config_values` is the flat config, which is stored again if the step count is revised. Every rank calls
    the methods, and only rank 0 writes. It copies the state and writes it with `background`, in order.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        trainer: Trainer,
        state: LoopState,
        metadata: ModelMetadata,
        config_values: Mapping[str, Any],
    ) -> None:
        self.run_directory = run_directory
        self.background = BackgroundWriter()
        self.checkpoint_step = state.step  # Of the latest checkpoint, which may still be in memory.
        self.written_step = state.step  # Of the latest checkpoint on disk.
        self._trainer, self._state, self._metadata = trainer, state, metadata
        self._config_values = config_values
        self._is_rank_zero = trainer.communicator.is_rank_zero
        self._checkpoint_timer = Timer()

    def get_checkpoint_age(self) -> float:
        """Return the seconds since the last checkpoint, or since the start of this process's loop."""
        return self._checkpoint_timer.get_elapsed_seconds()

    def save_checkpoint(self) -> None:
        """Write a checkpoint of the current step. Raises UserError if the weights are not finite."""
        state, timer = self._state, Timer()
        if self._is_rank_zero:
            self._trainer.require_finite_weights(state.step)
            self.background.wait_until_idle()  # At most one copy of the state is in memory.
            checkpoint = {
                "trainer": self._trainer.state_dict(),
                "state": asdict(state),
                "metadata": self._build_metadata().model_dump(mode="json"),
            }
            parameters = self._trainer.network.named_parameters()
            frozen = {name: parameter for name, parameter in parameters if not parameter.requires_grad}
            write_files = self.run_directory.checkpoints.prepare_write(state.step, checkpoint, frozen)
            self.background.submit_task(partial(self._write_checkpoint, write_files, state.step))
        self.checkpoint_step, self._checkpoint_timer = state.step, Timer()
        state.saving_seconds += timer.get_elapsed_seconds()

    def save_model(self, model_directory: Path, statistics: EmbeddingStatistics | None = None) -> None:
        """Write the weights and `statistics` to `model_directory`. Raises UserError if not finite."""
        self._trainer.require_finite_weights(self._state.step)
        if self._is_rank_zero:
            update: dict[str, Any] = {"step": self._state.step} | (statistics._asdict() if statistics else {})
            if statistics and self._state.miou is not None and self._state.final_image_count:
                update["validation"] = ValidationScore(
                    miou=self._state.miou, images=self._state.final_image_count
                )
            metadata = self._build_metadata().model_copy(update=update)
            self.background.wait_until_idle()
            weights = copy_to_host(get_merged_state_dict(self._trainer.network))
            objective_state = copy_to_host(self._trainer.export_objective_state())
            self.background.submit_task(
                partial(write_model, model_directory, weights, metadata, objective_state)
            )

    def save_final_model(self, statistics: EmbeddingStatistics) -> None:
        """Record any step-count revisions, then finish the run by writing the model with `statistics`."""
        if self._state.revisions and self._is_rank_zero:
            self.run_directory.write_recipe(self._build_revised_config())
        self.save_model(self.run_directory.final_model_directory, statistics)
        self.background.wait_until_idle()

    def _write_checkpoint(self, write_files: Callable[[], None], step: int) -> None:
        write_files()
        self.written_step = step

    def _build_metadata(self) -> ModelMetadata:
        if not self._state.revisions:
            return self._metadata
        return self._metadata.model_copy(update={"recipe": self._build_revised_config()})

    def _build_revised_config(self) -> dict[str, Any]:
        revisions = {str(step): step_count for step, step_count in self._state.revisions.items()}
        return {**self._config_values, "revisions": revisions}
