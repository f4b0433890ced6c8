"""The entry points `train`, `distill` and `adapt`, and the stages of a run from top to bottom."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from robustseg.config.checks import check_user_config
from robustseg.config.inputs import DatasetStats, DeviceInfo
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import resolve_config
from robustseg.config.schema import UserConfig
from robustseg.data.dataset import open_datasets
from robustseg.dataloading.loader import get_worker_count
from robustseg.distributed.communicator import Communicator
from robustseg.distributed.launcher import run_distributed
from robustseg.errors import UserError, format_argument
from robustseg.formats.hub import download_if_on_hub
from robustseg.formats.paths import PathLike
from robustseg.inference.loading import ModelLike
from robustseg.inference.model import Model
from robustseg.objectives.custom_head import register_custom_head
from robustseg.system.device import DeviceContext, require_devices
from robustseg.system.launch_env import get_distributed_env
from robustseg.system.memory import translate_memory_errors
from robustseg.training.callbacks import Callback, validate_callbacks, wrap_for_workers
from robustseg.training.distillation_inputs import load_teacher
from robustseg.training.initial_model import build_run_objectives, restore_model
from robustseg.training.memory import format_memory_advice
from robustseg.training.run_directory import RunDirectory
from robustseg.training.setup import RunSetup
from robustseg.training.throughput import apply_measured_flops
from robustseg.training.timer import Timer
from robustseg.training.torch_sources import Source, write_torch_sources
from robustseg.training.trainer import seed_weight_initialization

logger = logging.getLogger(__name__)


def train(
    data: Source | Sequence[Source],
    out: PathLike,
    recipe: PathLike | None = None,
    *,
    devices: int | None = None,
    nodes: int | None = None,
    since: float | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    classes: Sequence[str] | None = None,
    **settings: object,
) -> Path:
    """Train a segmentation model. Repeating a call resumes its run from the last checkpoint.

    Args:
        data: A data set, or several, which are pooled by class name. Each is a path, a map-style
            `torch.utils.data.Dataset` of `(image, mask)`, or a dict with such a "train" and "val" split.
        out: The run directory. It must be empty or missing, or contain a run of the same settings and data.
        recipe: The name of a preset, or the path of a YAML file.
        devices: The number of devices on each node. The default is one, or the number of processes that
            torchrun or srun started.
        nodes: The number of nodes, with the same default.
        since: The `time.time()` from which `minutes` counts. The default is the time of this call.
        callbacks: `Callback` instances, which follow the run and can stop it early.
        classes: The name of each label of a `torch.utils.data.Dataset` in `data`.
        **settings: Overrides of the keys in `recipe`.

    Returns:
        `out` as a path.

    Raises:
        UserError: If the settings, the data or the weights are invalid, or `out` contains anything else.
    """
    start_time = since or time.time()
    starts_workers = (devices or 1) * (nodes or 1) > get_distributed_env().world_size
    if isinstance(head := settings.get("head"), type):
        if starts_workers:
            raise UserError(f"Worker processes need an import path, as in head='file.py:{head.__name__}'.")
        settings["head"] = register_custom_head(head)
    user_config = load_user_config(recipe, settings)
    if get_distributed_env().world_size == 1:
        require_devices(user_config.device, devices or 1)
    callbacks = validate_callbacks(callbacks)
    if callbacks and starts_workers:
        callbacks = wrap_for_workers(callbacks)
    with write_torch_sources(data, classes) as paths:
        job = partial(_train_on_rank, paths, Path(out), user_config, start_time, callbacks)
        run_distributed(job, devices, nodes)
    return Path(out)


def distill(
    teacher: ModelLike,
    data: Source | Sequence[Source],
    out: PathLike,
    recipe: PathLike | None = "edge",
    *,
    unlabelled: PathLike | None = None,
    **arguments: Any,
) -> Path:
    """Train a student to match a teacher's predictions on strongly augmented views.

    Args:
        teacher: A loaded model, a model directory or a run directory.
        data: A labelled data set, or several. The teacher must know all their classes.
        out: The run directory.
        recipe: The student's preset or YAML file.
        unlabelled: A directory of images and videos, or one video, for the teacher to pseudo-label. The
            student is then marked as adapted to them.
        **arguments: The other arguments of `train`, and overrides of the keys in `recipe`.

    Returns:
        `out` as a path.

    Raises:
        UserError: As `train` does, and if the teacher lacks a class or an unlabelled image is unreadable.
    """
    if unlabelled is not None:
        arguments["unlabelled"] = _get_absolute_path(unlabelled)
    return train(data, out, recipe, teacher=_get_model_path(teacher), **arguments)


def adapt(
    model: ModelLike,
    data: Source | Sequence[Source],
    out: PathLike,
    recipe: PathLike | None = None,
    *,
    unlabelled: PathLike,
    **arguments: Any,
) -> Path:
    """Adapt a model to a new domain by self-training on unlabelled images, beside its labelled data.

    Args:
        model: A loaded model, a model directory or a run directory. The run inherits its architecture, its
            input size and its crop size.
        data: The labelled data that the model was trained on, or other data with the same classes.
        out: The run directory.
        recipe: A preset or a YAML file.
        unlabelled: A directory of images and videos of the new domain, or one video.
        **arguments: The other arguments of `train`, and overrides of the keys in `recipe`.

    Returns:
        `out` as a path. Its model is marked as adapted to `unlabelled`.

    Raises:
        UserError: As `train` does, and if the classes of `data` differ from the model's, or `unlabelled` is
            empty or has an unreadable file.
    """
    if not unlabelled:
        raise UserError(
            f"{format_argument('unlabelled')} is empty. Pass images or a video of the new domain."
        )
    if conflicts := sorted(arguments.keys() & {"weights", "teacher"}):
        raise UserError(f"`adapt` starts from its model, which is also the teacher. Remove `{conflicts[0]}`.")
    paths: dict[str, Any] = {
        "weights": _get_model_path(model),
        "unlabelled": _get_absolute_path(unlabelled),
    }
    return train(data, out, recipe, teacher=None, **paths, **arguments)


def _get_model_path(model: ModelLike) -> Path:
    return _get_absolute_path(model.path if isinstance(model, Model) else download_if_on_hub(model))


def _get_absolute_path(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _train_on_rank(
    data: PathLike | Sequence[PathLike],
    output_directory: Path,
    user_config: UserConfig,
    start_time: float,
    callbacks: Sequence[Callback],
    communicator: Communicator,
) -> None:
    """Run this process's part of the job. Nothing is written until all checks have passed."""
    if isinstance(user_config.head, str) and ":" in user_config.head:  # The run stores no import path.
        user_config = user_config.model_copy(update={"head": register_custom_head(user_config.head)})
    device_context = DeviceContext.select_device(user_config.device, user_config.precision)
    nominal_device_info = DeviceInfo.from_context(device_context, communicator.world_size)
    run_directory, run_on_rank_zero = RunDirectory(output_directory), communicator.run_on_rank_zero
    setup = RunSetup(run_directory, device_context, communicator, Timer(time.time() - start_time))

    with ExitStack() as stack:
        stack.enter_context(device_context.fork_rng())
        stack.enter_context(translate_memory_errors(format_memory_advice(user_config.accumulate)))
        stack.callback(run_directory.close)

        # 1. Check the settings, then scan the data. `manifest` is None unless the run resumes.
        datasets = open_datasets(data)
        manifest = run_on_rank_zero(run_directory.read_manifest)
        effective_config = setup.load_effective_config(user_config, manifest)
        device_info = run_on_rank_zero(
            lambda: apply_measured_flops(nominal_device_info, effective_config, device_context)
        )
        check_user_config(effective_config, device_info)
        dataset, unlabelled = setup.scan_data(datasets, effective_config, manifest)
        setup.require_matching_ranks(user_config, dataset)

        # 2. Resolve the config, on rank 0 because the capacity of the ranks' devices may differ.
        worker_count = get_worker_count(effective_config.workers, communicator.env.local_world_size)
        dataset_stats = DatasetStats.from_dataset(dataset, worker_count)
        untimed_config = run_on_rank_zero(
            lambda: resolve_config(effective_config, dataset_stats, device_info)
        )
        memory_advice = format_memory_advice(untimed_config.runtime.accumulate, untimed_config.data)
        stack.enter_context(translate_memory_errors(memory_advice))

        # 3. Build. A resumed run may no longer have the weights that it started from.
        loader = setup.build_loader(dataset, unlabelled, untimed_config)
        model = None if manifest else setup.build_model(untimed_config, loader)
        teacher = load_teacher(effective_config.teacher, dataset, untimed_config.data.resize, device_context)

        # 4. Time the steps. A resumed run keeps its stored step count, so that it reproduces its results.
        config, time_budget = setup.benchmark_and_set_step_count(untimed_config, model, loader, teacher)
        seed_weight_initialization(config.data.seed)
        objectives = build_run_objectives(config, dataset, teacher)

        # 5. Lock the run directory.
        run_on_rank_zero(lambda: run_directory.lock_and_initialize(user_config, config, dataset))
        if run_on_rank_zero(lambda: run_directory.is_finished):
            run_on_rank_zero(run_directory.checkpoints.delete_all)
            logger.info(
                f"{run_directory.path} is already finished. "
                f"Its final model is {run_directory.final_model_directory}."
            )
            return

        # 6. Train, from the latest checkpoint if there is one.
        if checkpoint := run_on_rank_zero(run_directory.checkpoints.load_latest):
            model = restore_model(checkpoint, config.model)
        else:
            model = (model or setup.build_model(untimed_config, loader)).with_run_metadata(config, objectives)
        setup.build_loop(config, model, objectives, loader, checkpoint, time_budget, callbacks).run_training()
