"""A run's checkpoint files: the latest, and its predecessor in case the latest is corrupted.

Frozen parameters are written once, to a file that the checkpoints share. In their place, a checkpoint has
their keys in that file.
"""

import logging
import zipfile
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robustseg.formats.atomic import atomic_write
from robustseg.models.weights.tensor_files import copy_to_host, read_tensor_file

logger = logging.getLogger(__name__)

_RETAINED_CHECKPOINT_COUNT = 2
_MODULE_KEYS = ("network", "objectives")  # The state dicts in the trainer's state.


class CheckpointStore:
    """Saves, loads and rotates the checkpoints in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # The file names of each checkpoint that this process has verified or written; oldest first.
        self._valid_names: dict[Path, set[str]] = {}
        self._frozen_name: str | None = None
        self._frozen_sums: dict[str, float] = {}  # They detect an objective that changes a frozen parameter.

    def list_files(self) -> list[Path]:
        """Return the paths of the checkpoints, newest first."""
        paths = self._directory.glob("checkpoint-*.pt")
        return sorted(paths, key=lambda path: (len(path.name), path), reverse=True)

    def load_latest(self) -> dict[str, Any] | None:
        """Return the newest valid checkpoint with its frozen parameters, or None if there is none."""
        paths = self.list_files()
        for path in paths:
            damaged_path = path
            if _has_valid_checksums(path):
                checkpoint = read_tensor_file(path)
                if not (frozen_name := checkpoint.pop("frozen", None)):
                    self._valid_names = {path: {path.name}}
                    return checkpoint
                damaged_path = frozen_path = self._directory / Path(frozen_name).name
                if frozen_path.is_file() and _has_valid_checksums(frozen_path):
                    self._valid_names = {path: {path.name, frozen_path.name}}
                    return _insert_frozen_parameters(checkpoint, read_tensor_file(frozen_path))
            path.replace(path.with_suffix(".damaged"))  # Not deleted, since the read error may be transient.
            fallback = "restarting from step 0" if path == paths[-1] else "trying the previous checkpoint"
            logger.warning(
                f"Warning: {damaged_path} is truncated or damaged, so {path.name} is renamed to .damaged; "
                f"{fallback}."
            )
        return None

    def prepare_write(
        self, step: int, checkpoint: Mapping[str, Any], frozen_parameters: Mapping[str, Tensor]
    ) -> Callable[[], None]:
        """Copy the `checkpoint` of `step`, which includes `frozen_parameters`, to the host.

        Return a function that writes it atomically, and deletes all others but the previous valid one.
        """
        files: dict[str, Any] = {}
        sums = [parameter.detach().sum() for parameter in frozen_parameters.values()]
        frozen_sums = dict(zip(frozen_parameters, torch.stack(sums).tolist() if sums else [], strict=True))
        if frozen_sums != self._frozen_sums:
            self._frozen_sums, self._frozen_name = frozen_sums, f"frozen-{step:06}.pt"
            files[self._frozen_name] = copy_to_host(frozen_parameters)
        keys_by_view = {_get_view_key(parameter): key for key, parameter in frozen_parameters.items()}
        checkpoint = _map_module_states(
            checkpoint, lambda value: keys_by_view.get(_get_view_key(value), value)
        )
        path = self._directory / f"checkpoint-{step:06}.pt"
        files[path.name] = copy_to_host(checkpoint | {"frozen": self._frozen_name})
        return partial(self._write_files, files, path, {path.name, self._frozen_name or path.name})

    def delete_all(self) -> None:
        """Delete all checkpoints, including those renamed to .damaged."""
        self._delete_all_except([])
        for path in self._directory.glob("checkpoint-*.damaged"):
            path.unlink()

    def _write_files(self, files: dict[str, Any], path: Path, required_names: set[str]) -> None:
        for name in list(files):
            with atomic_write(path.with_name(name), durable=True) as temp_path, temp_path.open("wb") as file:
                try:
                    torch.save(files.pop(name), file)
                except RuntimeError as error:  # After a failed write, closing the archive fails too.
                    raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        checkpoints = list((self._valid_names | {path: required_names}).items())
        self._valid_names = dict(checkpoints[-_RETAINED_CHECKPOINT_COUNT:])
        self._delete_all_except(set().union(*self._valid_names.values()))

    def _delete_all_except(self, retained_names: Collection[str]) -> None:
        for path in *self.list_files(), *self._directory.glob("frozen-*.pt"):
            if path.name not in retained_names:
                path.unlink()


def _get_view_key(value: object) -> object:
    """Return a key that is equal for tensors of the same memory, such as a parameter and its alias."""
    return (value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else None


def _insert_frozen_parameters(checkpoint: Mapping[str, Any], frozen: Mapping[str, Tensor]) -> dict[str, Any]:
    return _map_module_states(checkpoint, lambda value: frozen[value] if isinstance(value, str) else value)


def _map_module_states(checkpoint: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Return `checkpoint` with `convert` applied to the tensors of the network and of the objectives."""
    trainer_state = dict(checkpoint["trainer"])
    for module_key in _MODULE_KEYS:
        trainer_state[module_key] = {
            key: value if key.endswith("_extra_state") else convert(value)
            for key, value in trainer_state[module_key].items()
        }
    return {**checkpoint, "trainer": trainer_state}


def _has_valid_checksums(path: Path) -> bool:
    """Verify the zip archive's CRCs, which `torch.load` ignores."""
    with path.open("rb") as file:  # A file that cannot be opened raises OSError instead of being renamed.
        try:
            return zipfile.ZipFile(file).testzip() is None
        except zipfile.BadZipFile, EOFError, NotImplementedError, ValueError:
            return False
