"""The interface between the trainer and the terms of the loss."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor, nn

from robustseg.distributed.communicator import Communicator
from robustseg.formats.images import Pixels
from robustseg.models.segmentor import Segmentor
from robustseg.system.device import DeviceContext
from robustseg.system.threads import map_prefetched


@dataclass(frozen=True)
class TrainingContext:
    """The parts of a training run that an objective may use between steps."""

    seed: int
    # For each source data set, one function per training image that reads it without augmentation.
    # Of an image that is too large for one forward pass, it reads a window.
    image_readers: Sequence[Sequence[Callable[[], Pixels]]]
    # observe(rgb_nhwc, output_names) runs the network in evaluation mode, without gradients.
    observe: Callable[[Pixels, Collection[str]], Mapping[str, Tensor]]
    ranks: Communicator = field(default_factory=Communicator)
    workers: int = 1  # Number of loading threads.
    # A collective call that saves a checkpoint if one is due, and raises if a stop signal has arrived.
    poll_checkpoint_and_signals: Callable[[], None] = lambda: None
    objectives: Mapping[str, Objective] = field(default_factory=dict)  # All objectives of the run, by name.
    # In self-training, returns the unlabelled crop of a sample index, as in `MicroBatch.unlabelled`.
    read_unlabelled_crop: Callable[[int], tuple[Pixels, Pixels]] | None = None
    device_context: DeviceContext = DeviceContext(torch.device("cpu"), "float32")  # noqa: RUF009 - frozen.

    def map_sharded[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(item)` for this process's shard of `items`, prefetched in the loading threads.

        Every process calls `poll_checkpoint_and_signals` once per item of the largest shard.
        """
        with closing(map_prefetched(function, self.ranks.shard(items), self.workers)) as results:
            for _ in range(0, len(items), self.ranks.world_size):
                yield from islice(results, 1)
                self.poll_checkpoint_and_signals()


class Accumulation(Protocol):
    """Access to the other micro-batches that this process runs in the same step."""

    def compute_once[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        """Return the result of `compute`, which runs in the first micro-batch and is cached under `key`."""

    def map_remaining[Value](self, function: Callable[[MicroBatch], Value]) -> list[Value]:
        """Return `function` of every micro-batch but the first, without gradients or buffer updates."""


class _NoAccumulation:
    def compute_once[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        return compute()

    def map_remaining[Value](self, function: Callable[[MicroBatch], Value]) -> list[Value]:
        return []


class MicroBatch:
    """The part of the global batch that one forward pass of one process receives.

    Args:
        rgb_nhwc: Its uint8 images.
        labels_nhw: Its uint8 labels.
        share: Its fraction of the global batch's images.
        local_labels_nhw: The labels of all of this process's micro-batches.
        communicator: The communicator of the run's processes.
        network: `network(rgb_nhwc, output_names)` returns outputs for further images, with gradients.
        index: Its position among this process's micro-batches.
        accumulation: Access to the other local micro-batches, or None if there are none.
        unlabelled: In self-training, one unlabelled crop for each image, without photometric augmentation,
            and masks that are 255 where those crops are padded.
    """

    def __init__(
        self,
        rgb_nhwc: Tensor,
        labels_nhw: Tensor,
        share: float,
        local_labels_nhw: Tensor,
        communicator: Communicator,
        network: Callable[[Tensor, Collection[str]], Mapping[str, Tensor]],
        index: int = 0,
        accumulation: Accumulation | None = None,
        unlabelled: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.rgb_nhwc, self.labels_nhw, self.share, self.network = rgb_nhwc, labels_nhw, share, network
        self.index, self.accumulation = index, accumulation or _NoAccumulation()
        self.unlabelled = unlabelled
        self._local_labels_nhw, self._communicator = local_labels_nhw, communicator

    def count_over_batch(self, count_labels: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the sum over all processes of `count_labels`, applied to each one's N × H × W labels."""
        return self._communicator.all_reduce_sum(count_labels(self._local_labels_nhw))

    def sum_over_batch(self, local_values: Sequence[Tensor]) -> Tensor:
        """Return the sum over all processes of `local_values`, which has one tensor per micro-batch."""
        return self._communicator.all_reduce_sum(torch.stack(list(local_values)).sum(0))


class Objective(nn.Module):
    """Base class for terms of the training loss. A subclass implements `wanted` and `forward`.

    Its parameters are trained with the network, and its state is saved with the model.

    Attributes:
        adapts_to: The name of any target-domain data that the objective reads. If it is set, the model and
            its results are labelled as domain adaptation.
    """

    adapts_to: str | None = None

    def begin(self, network: Segmentor) -> None:
        """Set up the objective. Called once, before the first step and before a checkpoint is restored.

        Args:
            network: The network that will be trained.
        """

    def saved_state(self) -> dict[str, Tensor]:
        """Select the state to export with the model. A checkpoint always has the whole `state_dict`.

        Returns:
            Tensors by name; by default the `state_dict`.
        """
        return self.state_dict()

    def before_step(self, step: int, context: TrainingContext) -> None:
        """Prepare for a step. If the run is interrupted during this call, it is repeated on resuming.

        Args:
            step: The index of the next step, from 0.
            context: The run's seed, data, communicator and other objectives.
        """

    def after_step(self, network: Segmentor) -> None:
        """Update the objective's state after the optimiser's step. No checkpoint separates the two.

        Args:
            network: The network, with its updated weights.
        """

    def end(self, context: TrainingContext) -> None:
        """Inspect the trained network. Called in every process after the last step.

        Args:
            context: As in `before_step`.
        """

    def wanted(self) -> Collection[str]:
        """Declare the network outputs that `forward` requires in the next step.

        Returns:
            Output names, such as "logits" or "layer1_norm".
        """
        raise NotImplementedError

    def forward(self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Compute the loss terms of one micro-batch. The trainer passes both arguments by position.

        Args:
            outputs: The network outputs by name, including those that `wanted` returned.
            micro_batch: The images and labels of this forward pass.

        Returns:
            Weighted scalar terms by name. Their sums over all micro-batches are the global batch's loss.
        """
        raise NotImplementedError
