"""The run directory: its layout, its lock, and the checks that precede resuming it."""

import logging
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robustseg.config.schema import CODE_KEYS, DISTILLATION_PATH_KEYS, RUNTIME_KEYS, UserConfig
from robustseg.config.sections import TrainConfig
from robustseg.dataloading.pooling import PooledDataset
from robustseg.errors import UserError, format_argument, format_setting
from robustseg.formats.atomic import LOCK_FILE, TEMP_PREFIX, atomic_write, require_empty_directory
from robustseg.formats.metadata import (
    BEST_MODEL_DIRECTORY,
    FINAL_MODEL_DIRECTORY,
    RUN_FILE,
    read_versioned_json,
    write_versioned_json,
)
from robustseg.formats.validation import validate_content
from robustseg.formats.yaml_files import serialize_yaml
from robustseg.training.checkpoints import CheckpointStore
from robustseg.training.logger import METRICS_FILE
from robustseg.training.manifest import RunManifest, hash_code_files

logger = logging.getLogger(__name__)


class RunDirectory:
    """The files of the run at `path`. Only rank 0 accesses them, so nodes need not share a file system."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.final_model_directory = path / FINAL_MODEL_DIRECTORY
        self.best_model_directory = path / BEST_MODEL_DIRECTORY
        self.log_directory = path / "logs"
        self.checkpoints = CheckpointStore(path)
        self._manifest_path = path / RUN_FILE
        self._lock = ExitStack()

    @property
    def is_finished(self) -> bool:
        """Whether the final model has been written."""
        return self.final_model_directory.is_dir()

    def read_manifest(self) -> RunManifest | None:
        """Return the manifest, or None if there is no run to resume. Other content raises `UserError`."""
        if not self._manifest_path.is_file():
            require_empty_directory(self.path)
            return None
        manifest = read_versioned_json(RunManifest, self._manifest_path)
        # A run that failed before its first output, for example out of memory, may restart with any settings.
        outputs = [self.final_model_directory, self.best_model_directory, self.log_directory / METRICS_FILE]
        has_output = any(path.exists() for path in outputs) or self.checkpoints.list_files()
        return manifest if has_output else None

    def restore_config(self, manifest: RunManifest, user_config: UserConfig) -> UserConfig:
        """Return the resolved settings in `manifest`, with the runtime options and paths of `user_config`.

        Raise `UserError` if `user_config` asks for a different run.
        """
        self._reject_differences(manifest.iter_config_differences(user_config))
        current = user_config.model_dump(include=set(RUNTIME_KEYS | CODE_KEYS | DISTILLATION_PATH_KEYS))
        return validate_content(UserConfig, manifest.recipe | current, self._manifest_path)

    def lock_and_initialize(
        self, user_config: UserConfig, config: TrainConfig, dataset: PooledDataset
    ) -> None:
        """Lock the directory until `close`, for a run on `dataset` where `user_config` resolved to `config`.

        Write the manifest of a new run. Raise `UserError` if another process holds the lock, or if the
        directory contains a different run.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.enter_context(FileLock(self.path / LOCK_FILE).acquire(blocking=False))
        except Timeout:
            raise UserError(
                f"Another process is training in {self.path}. "
                f"Stop it, or choose another {format_argument('out')}."
            ) from None
        # Read it again: another process may have started a run here before the lock was acquired.
        if manifest := self.read_manifest():
            self._reject_differences(
                [*manifest.iter_config_differences(user_config), *manifest.iter_data_differences(dataset)]
            )
            self._reject_differences(manifest.iter_input_differences(dataset))
            self._check_code_edits(manifest, user_config)
        else:
            self._write_manifest(RunManifest.from_run(user_config, config, dataset))
            self.write_recipe(config.to_dict())
        for temp_directory in self.path.glob(f"**/{TEMP_PREFIX}*"):  # Left by a process that was killed.
            shutil.rmtree(temp_directory)

    def write_recipe(self, settings: Mapping[str, Any]) -> None:
        """Write the flat `settings` to `recipe.yaml`."""
        with atomic_write(self.path / "recipe.yaml") as temp_path:
            temp_path.write_text(serialize_yaml(settings), encoding="utf-8")

    def update_moved_paths(self, user_config: UserConfig) -> None:
        """Store the code and weights paths of `user_config` in the manifest, so that the run can resume.

        The caller must have verified that the files at the new paths have the same content.
        """
        if not self._manifest_path.exists():
            return
        manifest = read_versioned_json(RunManifest, self._manifest_path)
        settings = user_config.model_dump(mode="json", exclude_unset=True)
        keys = (CODE_KEYS | {"weights"}) & settings.keys() & manifest.settings.keys()
        if moved := {key: settings[key] for key in keys if settings[key] != manifest.settings[key]}:
            update = {"settings": manifest.settings | moved, "recipe": manifest.recipe | moved}
            self._write_manifest(manifest.model_copy(update=update))

    def close(self) -> None:
        """Release the lock, if it is held."""
        self._lock.close()

    def _check_code_edits(self, manifest: RunManifest, user_config: UserConfig) -> None:
        """Accept edited user code only in an unfinished run, where it may fix the error that stopped it."""
        edited_files = manifest.find_edited_code(user_config)
        if self.is_finished:
            self._reject_differences(f"{name} has been edited since the run started" for name in edited_files)
        elif edited_files:
            logger.info(f"{', '.join(edited_files)} has been edited. The remaining steps use the new code.")
            self._write_manifest(manifest.model_copy(update={"code_hashes": hash_code_files(user_config)}))

    def _write_manifest(self, manifest: RunManifest) -> None:
        with atomic_write(self._manifest_path, durable=True) as temp_path:
            write_versioned_json(manifest, temp_path)

    def _reject_differences(self, differences: Iterable[str]) -> None:
        if not (differences := list(differences)):
            return
        fix = f"Undo the change, or choose another {format_argument('out')}."
        if self.is_finished and any(text.startswith(("steps=", "minutes=")) for text in differences):
            fix = (
                "This run has finished its learning rate schedule. To train its model further, add "
                f"{format_setting('weights', self.path)} and choose another {format_argument('out')}."
            )
        raise UserError(f"Cannot resume '{self.path}': {';\n  '.join(differences)}. {fix}")
