"""Callbacks, through which user code follows a run and can stop it early."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robustseg.errors import UserError
from robustseg.formats.paths import ensure_list


@dataclass
class TrainingRun:
    """A run in progress, as its callbacks see it.

    Attributes:
        directory: The run directory.
        settings: The resolved value of every recipe key.
        classes: The class names.
        step: The number of completed steps. In `on_start`, it is above 0 if the run resumes.
        step_count: The planned number of steps. `minutes` and `request_stop` may change it.
    """

    directory: Path
    settings: Mapping[str, Any]
    classes: Sequence[str]
    step: int
    step_count: int
    is_stop_requested: bool = field(default=False, init=False)

    def request_stop(self) -> None:
        """Make the next step the last one. The run then validates and saves its final model as usual."""
        self.is_stop_requested = True


class Callback:
    """Base class for the `callbacks` of `train`, `distill` and `adapt`. Override any of its methods.

    They are called in the process of rank 0 only. An exception interrupts the run, which can be resumed.
    """

    def on_start(self, run: TrainingRun) -> None:
        """Called before the first step, and again when an interrupted run resumes.

        Args:
            run: The run.
        """

    def on_log(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        """Called for each row of the log: every `log_every` steps, at each validation and at the last step.

        Args:
            run: The run.
            metrics: The row's values, such as `loss`, `lr` and, after a validation, `val_miou`.
        """

    def on_validation(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        """Called after each validation, before `on_log`.

        Args:
            run: The run.
            metrics: `val_miou`, which is comparable between steps, and at the last step `final_val_miou`.
        """

    def on_end(self, run: TrainingRun) -> None:
        """Called once the final model is saved. It is not called for an interrupted run.

        Args:
            run: The run. `robustseg.load(run.directory)` returns its model.
        """


def validate_callbacks(callbacks: Callback | Sequence[Callback]) -> list[Callback]:
    """Return `callbacks` as a list. Raise `UserError` if one is not an instance of `Callback`."""
    for callback in (callback_list := ensure_list(callbacks)):
        if not isinstance(callback, Callback):
            raise UserError(
                f"`callbacks` contains {callback!r:.80}. Pass instances of subclasses of robustseg.Callback."
            )
    return callback_list


def wrap_for_workers(callbacks: Sequence[Callback]) -> list[Callback]:
    """Return `callbacks` in a form that worker processes can unpickle, even from a script or a notebook."""
    from joblib import wrap_non_picklable_objects  # Slow to import.

    wrapped_callbacks = [wrap_non_picklable_objects(callback, keep_wrapper=False) for callback in callbacks]
    for callback, wrapped_callback in zip(callbacks, wrapped_callbacks, strict=True):
        try:
            pickle.dumps(wrapped_callback)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"The callback {type(callback).__name__} cannot be sent to worker processes: {error}. "
                "Open files and connections in its `on_start`."
            ) from None
    return wrapped_callbacks
