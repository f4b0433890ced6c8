"""Gradient accumulation: one rank's shard of a batch, split into `accumulate` micro-batches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from robustseg.distributed.communicator import Communicator
from robustseg.errors import UserError
from robustseg.models.feature_names import LOGITS
from robustseg.models.layers.activation_checkpointing import preserve_buffers
from robustseg.models.layers.batch_noise import BatchSlice, use_batch_slice
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.base import MicroBatch
from robustseg.system.seeding import Stream, create_rng
from robustseg.transforms.config import DataConfig


def derive_torch_seed(seed: int, *indices: int) -> int:
    """Return a seed for torch that depends only on the run's `seed` and on `indices`, such as the step."""
    return int(create_rng(seed, Stream.NETWORK, *indices).integers(2**63))


class MicroBatches:
    """This rank's images and labels (`shard`) for `step`, split into `count` micro-batches for `network`.

    In self-training, `shard` also has the unlabelled crops and their padding masks.
    Opening a micro-batch resets its random state, so a second forward pass reproduces the first. This class
    implements the `Accumulation` protocol of the objectives.
    """

    def __init__(
        self,
        shard: Sequence[Tensor],
        count: int,
        step: int,
        data: DataConfig,
        network: Segmentor,
        communicator: Communicator,
    ) -> None:
        self.count = count
        rgb_nhwc, self._shard_labels_nhw, *unlabelled = shard
        self._unlabelled = list(zip(*(tensor.tensor_split(count) for tensor in unlabelled), strict=True))
        self._images, self._labels = rgb_nhwc.tensor_split(count), self._shard_labels_nhw.tensor_split(count)
        self._step, self._seed, self._batch_size = step, data.seed, data.batch_size
        self._network, self._communicator = network, communicator
        self._cache: dict[object, object] = {}

    @contextmanager
    def open_micro_batch(self, index: int) -> Iterator[MicroBatch]:
        """Seed torch for micro-batch `index`, and yield it."""
        communicator, labels_nhw = self._communicator, self._labels[index]
        global_index = communicator.rank + index * communicator.world_size
        torch.manual_seed(derive_torch_seed(self._seed, self._step, global_index))
        with use_batch_slice(self._build_batch_slice(index)):
            yield MicroBatch(
                self._images[index],
                labels_nhw,
                len(labels_nhw) / self._batch_size,
                self._shard_labels_nhw,
                communicator,
                self._run_network,
                index,
                self,
                self._unlabelled[index] if self._unlabelled else None,
            )

    def compute_once[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        """Return the result of `compute`, which is cached under `key` for the rest of the step."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]  # type: ignore[return-value]

    def map_remaining[Value](self, function: Callable[[MicroBatch], Value]) -> list[Value]:
        """Return `function` of every micro-batch but the first, without gradients or buffer updates."""
        results: list[Value] = []
        if self.count > 1:
            device = self._shard_labels_nhw.device
            forked_rng = torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            )
            with torch.no_grad(), forked_rng, preserve_buffers(self._network):
                for index in range(1, self.count):
                    with self.open_micro_batch(index) as micro_batch:
                        results.append(function(micro_batch))
        return results

    def _run_network(self, rgb_nhwc: Tensor, wanted: Collection[str] = (LOGITS,)) -> dict[str, Tensor]:
        """Implement `piece.network` of the extension API, which fixes the parameter names."""
        channel_count = self._network.channel_count
        if rgb_nhwc.dtype != torch.uint8 or rgb_nhwc.ndim != 4 or rgb_nhwc.shape[3] != channel_count:
            raise UserError(
                f"piece.network takes N × H × W × {channel_count} uint8 images, not {rgb_nhwc.dtype} of "
                f"shape {tuple(rgb_nhwc.shape)}."
            )
        outputs: dict[str, Tensor] = self._network(rgb_nhwc, wanted)
        return outputs

    def _build_batch_slice(self, index: int) -> BatchSlice | None:
        """Return None for an unsplit batch, whose default generator has the same seed as a slice's."""
        world_size = self._communicator.world_size
        if world_size * self.count == 1:
            return None
        start = sum(map(len, self._labels[:index]))
        indices = self._communicator.shard(range(self._batch_size))[start : start + len(self._labels[index])]
        generator = torch.Generator(self._shard_labels_nhw.device)
        generator.manual_seed(derive_torch_seed(self._seed, self._step, 0))
        return BatchSlice(slice(indices[0], indices[-1] + 1, world_size), self._batch_size, generator)
