"""One optimisation step, with gradient accumulation, mixed precision and DistributedDataParallel (DDP)."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robustseg.config.sections import ModelConfig, OptimizerConfig, RuntimeConfig, ScheduleConfig, TrainConfig
from robustseg.dataloading.loader import TrainLoader
from robustseg.distributed.communicator import Communicator
from robustseg.errors import UserError
from robustseg.formats.images import Pixels
from robustseg.formats.paths import ensure_list
from robustseg.inference.arrays import upload_array
from robustseg.models.finetuning import set_training_mode
from robustseg.models.layers.norms import PartialInstanceNorm
from robustseg.models.layers.whitening import NewtonWhitening
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.base import MicroBatch, Objective, TrainingContext
from robustseg.objectives.config import LossConfig
from robustseg.system.device import DeviceContext
from robustseg.system.threads import count_usable_cores
from robustseg.training.loss_meter import LossMeter
from robustseg.training.memory import require_memory
from robustseg.training.micro_batches import MicroBatches, derive_torch_seed
from robustseg.training.optimizer import LrSchedule, WeightAverager, build_optimizer
from robustseg.transforms.config import DataConfig

# From this size on, a CPU run uses activation checkpointing and has its memory use checked in advance.
_LARGE_MICRO_BATCH_PIXEL_COUNT = 1_000_000
_MAX_CONSECUTIVE_SKIPS = 10


def seed_weight_initialization(seed: int) -> None:
    """Seed torch's default generator from the run's `seed`, before building modules."""
    torch.manual_seed(derive_torch_seed(seed))


def uses_sync_batch_norm(device_context: DeviceContext, world_size: int) -> bool:
    """Return whether `world_size` ranks in `device_context` use SyncBatchNorm, which requires CUDA."""
    return device_context.device.type == "cuda" and world_size > 1


def run_inference(
    network: Segmentor, device_context: DeviceContext, rgb_nhwc: Pixels, output_names: Collection[str]
) -> dict[str, Tensor]:
    """Return the outputs `output_names` for the images `rgb_nhwc`, computed in `device_context`.

    No gradients are recorded, and `network` stays in evaluation mode.
    """
    with torch.no_grad(), device_context.autocast():
        outputs: dict[str, Tensor] = network.eval()(
            upload_array(rgb_nhwc, device_context.device), output_names
        )
    return outputs


class ModelWithLosses(nn.Module):
    """`network` and its `objectives` as one module, so that DDP reduces the gradients of both."""

    def __init__(self, network: Segmentor, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.network, self.objectives = network, nn.ModuleDict(objectives)
        self._objective_list = list(objectives.values())

    def forward(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Return the float32 loss terms of `micro_batch`. Terms with the same name are added."""
        output_names = [
            name for objective in self._objective_list for name in ensure_list(objective.wanted())
        ]
        outputs = self.network(micro_batch.rgb_nhwc, output_names)
        losses: dict[str, Tensor] = {}
        for objective in self._objective_list:
            for name, loss in _validate_losses(objective, objective(outputs, micro_batch)).items():
                losses[name] = loss.float() + losses.get(name, 0)
        return losses


class Trainer:
    """Trains `network` and the parameters of `objectives` in `device_context`, one step at a time.

    The keyword arguments are the sections of a `TrainConfig`. Between steps, all ranks of `communicator`
    have the same state.
    """

    def __init__(
        self,
        network: Segmentor,
        objectives: Mapping[str, Objective],
        device_context: DeviceContext,
        communicator: Communicator | None = None,
        *,
        model: ModelConfig,
        loss: LossConfig,
        optimizer: OptimizerConfig,
        schedule: ScheduleConfig,
        data: DataConfig,
        runtime: RuntimeConfig,
    ) -> None:
        self.network, self.objectives = network, objectives
        self.device_context, self.communicator = device_context, communicator or Communicator()
        self.lr_schedule = LrSchedule.from_config(schedule)
        self.loss_meter = LossMeter(device_context.device)
        self.is_between_steps = True  # False after a failed step, which may have changed part of the state.
        self._model_config, self._optimizer_config = model, optimizer
        self._data_config, self._runtime_config = data, runtime

        for objective in objectives.values():
            objective.begin(network)
        self._limit_cpu_memory()
        self._synchronize_norm_layers()
        network.head.dropout = model.head_dropout
        # A user objective may request `aux_logits` at any step. Weights without a gradient are not updated.
        has_user_objective = any(map(_is_user_defined, objectives.values()))
        if network.aux_head is not None:
            network.aux_head.requires_grad_(loss.aux_weight > 0 or has_user_objective)

        self._module = ModelWithLosses(network, objectives).to(device_context.device).train()
        self._parameters = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        self._optimizer, self._base_lrs = build_optimizer(self._parameters, network, optimizer)
        # After `build_optimizer`, since finding a backbone's layer groups may reset its training mode.
        set_training_mode(network, model.freeze_norms)
        self._grad_scaler = torch.amp.GradScaler(
            device_context.device.type, enabled=device_context.precision == "float16"
        )
        self._ddp_module = None
        if self.communicator.world_size > 1:
            self._ddp_module = self._wrap_in_ddp(
                has_user_objective or network.backbone.spec.may_have_unused_parameters,
                has_user_objective or _is_user_defined(network.head),
            )
        self._norm_buffers = [
            buffer.view(-1) for name, buffer in network.named_buffers() if ".running_" in name
        ]
        self._weight_averager = WeightAverager([*self._parameters, *self._norm_buffers], optimizer.average)

    @classmethod
    def from_config(
        cls,
        network: Segmentor,
        objectives: Mapping[str, Objective],
        config: TrainConfig,
        device_context: DeviceContext,
        communicator: Communicator | None = None,
    ) -> Self:
        """Return a trainer with the sections of `config`.

        `network`, `objectives`, `device_context` and `communicator` go to the constructor.
        """
        return cls(
            network,
            objectives,
            device_context,
            communicator,
            model=config.model,
            loss=config.loss,
            optimizer=config.optimizer,
            schedule=config.schedule,
            data=config.data,
            runtime=config.runtime,
        )

    def run_step(self, step: int, batch: Sequence[Tensor], context: TrainingContext) -> None:
        """Train on `batch`, this rank's tensors from the loader for `step`. `context` goes to the objectives.

        If the gradient is not finite, the weights and the running statistics stay unchanged.
        """
        for objective in self.objectives.values():
            objective.before_step(step, context)
        self.is_between_steps = False
        lr_factor = self.lr_schedule.get_lr_factor(step)
        for group, base_lr in zip(self._optimizer.param_groups, self._base_lrs, strict=True):
            group["lr"] = base_lr * lr_factor
        previous_norm_statistics = torch.cat(self._norm_buffers) if self._norm_buffers else None
        with self.device_context.enable_cudnn_benchmark():
            losses = self._accumulate_gradients(step, batch)
        is_skipped = self._update_parameters(losses)
        if previous_norm_statistics is not None:
            self._sync_norm_buffers(previous_norm_statistics, is_skipped)
        self._weight_averager.update(step, self.lr_schedule)
        for objective in self.objectives.values():
            objective.after_step(self.network)
        self.loss_meter.update(losses, is_skipped)
        self.is_between_steps = True

    def run_inference(self, rgb_nhwc: Pixels, wanted: Collection[str]) -> dict[str, Tensor]:
        """Return the outputs named in `wanted` for the images `rgb_nhwc`, in evaluation mode.

        This is `context.observe` of the extension API, which fixes the parameter names.
        """
        try:
            return run_inference(self.network, self.device_context, rgb_nhwc, wanted)
        finally:
            set_training_mode(self.network, self._model_config.freeze_norms)

    def build_context(
        self, loader: TrainLoader, poll_checkpoint_and_signals: Callable[[], None] = lambda: None
    ) -> TrainingContext:
        """Return a context over the images of `loader`. Long tasks call `poll_checkpoint_and_signals`."""
        return TrainingContext(
            self._data_config.seed,
            loader.get_image_readers(),
            self.run_inference,
            self.communicator,
            loader.workers,
            poll_checkpoint_and_signals,
            self.objectives,
            loader.read_unlabelled_crop if loader.pairs_unlabelled else None,
            self.device_context,
        )

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the head at `step`."""
        return self._optimizer_config.lr * self.lr_schedule.get_lr_factor(step)

    def require_finite_gradients(self, step: int) -> None:
        """Raise UserError if too many steps up to `step` were skipped: consecutively, or in the whole run."""
        meter = self.loss_meter
        if meter.consecutive_skip_count >= _MAX_CONSECUTIVE_SKIPS or (
            step == self.lr_schedule.last_step and 2 * meter.skipped_step_count > step
        ):
            raise self._build_divergence_error(step)

    def require_finite_weights(self, step: int) -> None:
        """Raise UserError, which names `step`, if a weight or a buffer of the network is not finite."""
        if not torch.stack([tensor.sum().isfinite() for tensor in self.network.state_dict().values()]).all():
            raise self._build_divergence_error(step)

    def export_objective_state(self) -> dict[str, Tensor]:
        """Return the objectives' tensors that are saved with a model, keyed by `<objective>.<tensor>`."""
        return {
            f"{name}.{key}": tensor
            for name, objective in self.objectives.items()
            for key, tensor in objective.saved_state().items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return all the state that resuming needs."""
        return {key: component.state_dict() for key, component in self._get_stateful_components().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned, possibly for another precision or world size."""
        if sum(len(group["params"]) for group in state["optimiser"]["param_groups"]) < len(self._parameters):
            state = self._add_aux_head_state(state)
            set_training_mode(self.network, self._model_config.freeze_norms)
        for key, component in self._get_stateful_components().items():
            if state.get(key):  # The gradient scaler's state is empty unless the precision was float16.
                component.load_state_dict(state[key])

    def _limit_cpu_memory(self) -> None:
        """For large micro-batches on a CPU, checkpoint activations, and check that a step fits in memory."""
        data, runtime, env = self._data_config, self._runtime_config, self.communicator.env
        micro_batch_size = math.ceil(data.batch_size / (self.communicator.world_size * runtime.accumulate))
        is_large = micro_batch_size * data.crop**2 >= _LARGE_MICRO_BATCH_PIXEL_COUNT
        if is_large and self.device_context.device.type == "cpu":
            if self._model_config.tune == "all":
                self.network.backbone.enable_activation_checkpointing()
            require_memory(
                self.network, self.device_context, data, runtime, micro_batch_size, env.local_world_size
            )

    def _synchronize_norm_layers(self) -> None:
        world_size = self.communicator.world_size
        has_sync_batch_norm = uses_sync_batch_norm(self.device_context, world_size)
        if has_sync_batch_norm:
            # torch's own converter would drop the activations inside timm's norm layers.
            convert_sync_batchnorm(self.network)
        for layer in self.network.modules():
            if isinstance(layer, NewtonWhitening):
                layer.is_synchronized = has_sync_batch_norm
            elif isinstance(layer, PartialInstanceNorm):
                layer.is_synchronized = world_size > 1

    def _wrap_in_ddp(
        self, may_have_unused_parameters: bool, has_user_buffers: bool
    ) -> DistributedDataParallel:
        device = self.device_context.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if "OMP_NUM_THREADS" not in os.environ:
            core_count = count_usable_cores() // self.communicator.env.local_world_size
            torch.set_num_threads(max(1, min(torch.get_num_threads(), core_count)))
        # Without `find_unused_parameters`, DDP rebuilds its buckets after a process's first step. That
        # changes the rounding, so a resumed run would not be bit-exact. On CUDA, rounding varies anyway.
        find_unused_parameters = may_have_unused_parameters or device.type == "cpu"
        if find_unused_parameters:  # DDP prints a warning if it finds none.
            self._module.register_parameter("unused", nn.Parameter(torch.zeros(1, device=device)))
        # The built-in buffers are constant, or `_sync_norm_buffers` averages them.
        return DistributedDataParallel(
            self._module, find_unused_parameters=find_unused_parameters, forward_sync_buffers=has_user_buffers
        )

    def _accumulate_gradients(self, step: int, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        """Compute the gradient of the global batch, and return its loss terms."""
        communicator, module = self.communicator, self._ddp_module or self._module
        micro_batches = MicroBatches(
            [tensor.to(self.device_context.device, non_blocking=True) for tensor in batch],
            self._runtime_config.accumulate,
            step,
            self._data_config,
            self.network,
            communicator,
        )
        loss_vectors = []
        for index in range(micro_batches.count):
            with (
                micro_batches.open_micro_batch(index) as micro_batch,
                self._defer_gradient_sync(index < micro_batches.count - 1),
            ):
                with self.device_context.autocast():
                    losses = module(micro_batch)
                loss_vector = torch.stack(list(losses.values()))
                # The ranks' losses add up to that of the batch, but DDP averages their gradients.
                self._grad_scaler.scale(loss_vector.sum() * communicator.world_size).backward()
            loss_vectors.append(loss_vector.detach())
        return dict(zip(losses, communicator.all_reduce_sum(torch.stack(loss_vectors).sum(0)), strict=True))

    def _defer_gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        return self._ddp_module.no_sync() if self._ddp_module and enabled else nullcontext()

    def _update_parameters(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Return whether the update was skipped. The fused kernel decides that, without a host sync."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        gradient_norm = nn.utils.get_total_norm(gradients)
        is_skipped = ~gradient_norm.isfinite()
        if self._grad_scaler.is_enabled():
            # The scaler skips overflows itself. They indicate divergence only once the scale is down to 1.
            total_loss = torch.stack(list(losses.values())).sum()
            loss_scale = self._grad_scaler.scale(torch.ones_like(total_loss))
            is_skipped = ~total_loss.isfinite() | (is_skipped & (loss_scale <= 1))
            gradient_norm = gradient_norm / loss_scale
        else:
            self._optimizer.found_inf = is_skipped.float()  # type: ignore[attr-defined]
        if max_norm := self._optimizer_config.clip:
            nn.utils.clip_grads_with_norm_(self._parameters, max_norm, gradient_norm)
        self._grad_scaler.step(self._optimizer)
        self._grad_scaler.update()
        self._optimizer.zero_grad()
        return is_skipped

    def _sync_norm_buffers(self, previous_statistics: Tensor, is_skipped: Tensor) -> None:
        """Average the running statistics over the ranks, or restore `previous_statistics` if `is_skipped`."""
        communicator, buffers = self.communicator, self._norm_buffers
        mean_statistics = communicator.all_reduce_sum(torch.cat(buffers)) / communicator.world_size
        statistics = torch.where(is_skipped, previous_statistics, mean_statistics)
        torch._foreach_copy_(buffers, statistics.split([len(buffer) for buffer in buffers]))

    def _build_divergence_error(self, step: int) -> UserError:
        return UserError(
            f"Training diverged by step {step:,}: gradients or weights are not finite "
            f"({self.loss_meter.skipped_step_count:,} steps were skipped). Start a new run with an "
            f"`lr` below {self._optimizer_config.lr}."
        )

    def _get_stateful_components(self) -> dict[str, Any]:
        """Return the components by their keys in a checkpoint."""
        return {
            "network": self.network,
            "objectives": self._module.objectives,
            "optimiser": self._optimizer,
            "average": self._weight_averager,
            "precision": self._grad_scaler,
            "tally": self.loss_meter,
        }

    def _add_aux_head_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a checkpoint in which the auxiliary head was frozen, and so has no optimiser state."""
        assert self.network.aux_head is not None
        aux_weights = {
            parameter: state["network"][name]
            for name, parameter in self.network.aux_head.named_parameters("aux_head")
        }
        stored_parameters = [parameter for parameter in self._parameters if parameter not in aux_weights]
        stored_optimizer, _ = build_optimizer(stored_parameters, self.network, self._optimizer_config)
        stored_optimizer.load_state_dict(state["optimiser"])
        self._optimizer.state.update(stored_optimizer.state)
        converted_state = {**state, "optimiser": self._optimizer.state_dict()}
        if averager_state := state.get("average"):
            stored_means = iter(averager_state["means"])
            parameter_means = [
                aux_weights[parameter] if parameter in aux_weights else next(stored_means)
                for parameter in self._parameters
            ]
            converted_state["average"] = averager_state | {"means": [*parameter_means, *stored_means]}
        return converted_state


def _is_user_defined(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("robustseg.objectives.", "robustseg.models."))


def _validate_losses(objective: Objective, losses: object) -> Mapping[str, Tensor]:
    if isinstance(losses, Mapping) and all(
        isinstance(loss, Tensor) and loss.ndim == 0 for loss in losses.values()
    ):
        return losses
    raise UserError(
        f"{type(objective).__name__}.forward must return named tensors with one element and no dimensions, "
        f'as in {{"my_loss": losses.mean()}}; got {losses!r:.80}.'
    )
