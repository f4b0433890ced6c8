"""The loss and the gradient of a batch that is split across processes and micro-batches."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from configs import make_config
from support import compute_relative_error
from torch import nn
from torch.nn import functional as F

from robustseg.distributed.communicator import Communicator
from robustseg.models.backbones.base import FeatureInfo
from robustseg.models.backbones.vit import VitSpec
from robustseg.models.heads.patch import PatchHead
from robustseg.models.layers.activation_checkpointing import run_checkpointed
from robustseg.models.layers.batch_noise import ChannelDropout
from robustseg.models.layers.norms import PartialInstanceNorm
from robustseg.objectives.consistency import ConsistencyLoss
from robustseg.objectives.cross_entropy import CrossEntropyLoss
from robustseg.objectives.dice import DiceLoss
from robustseg.objectives.distillation import DistillationLoss, Teacher
from robustseg.objectives.feature_distance import FeatureDistanceLoss
from robustseg.objectives.sites import WhiteningSite
from robustseg.objectives.whitening import WhiteningLoss
from robustseg.system.launch_env import DistributedEnv
from robustseg.training.micro_batches import MicroBatches

BATCH_SIZE = 7


class ThreadCommunicator(Communicator):
    """One rank of a job whose ranks are threads."""

    def __init__(self, rank, contributions, barrier):
        super().__init__(DistributedEnv(rank, barrier.parties))
        self._contributions, self._barrier = contributions, barrier

    def all_reduce_sum(self, tensor):
        self._contributions[self.rank] = tensor.clone()
        self._barrier.wait()
        tensor.copy_(sum(self._contributions))
        self._barrier.wait()
        return tensor


def run_on_threads(job, world_size):
    """Return the result of `job(communicator)` in each of `world_size` threads."""
    contributions, barrier = [None] * world_size, threading.Barrier(world_size, timeout=30)
    with ThreadPoolExecutor(world_size) as pool:
        return list(
            pool.map(job, [ThreadCommunicator(rank, contributions, barrier) for rank in range(world_size)])
        )


class SmallNetwork(nn.Module):
    """A stand-in for `Segmentor`, with dropout in both heads and batch norms in evaluation mode."""

    last_feature = aux_feature = "features"
    channel_count = 3

    def __init__(self):
        super().__init__()
        self.feature_channels = {"features": 6}
        backbone_spec = VitSpec(name="small", feature_info={"features": FeatureInfo(6, 8)})
        self.stem, self.head = nn.Conv2d(3, 6, 8, 8), PatchHead(backbone_spec, 3)
        self.aux_head = nn.Sequential(ChannelDropout(0.3), nn.Conv2d(6, 3, 1))
        self.head.eval()
        self.head.training, self.head.dropout = True, 0.5

    def forward(self, rgb_nhwc, output_names):
        x_nchw = rgb_nhwc.permute(0, 3, 1, 2) / 255
        features = self.stem(x_nchw)
        outputs = {"features": features, "logits": self.head(x_nchw, [features] * 3).logits}
        return outputs | ({"aux_logits": self.aux_head(features)} if "aux_logits" in output_names else {})


def make_batch():
    """Return images and labels that differ in brightness, classes and number of labelled pixels."""
    rng = torch.Generator().manual_seed(0)
    brightness_divisors = torch.arange(1, BATCH_SIZE + 1).view(-1, 1, 1, 1)
    images = torch.randint(256, (BATCH_SIZE, 16, 16, 3), generator=rng) // brightness_divisors
    labels = torch.randint(2, (BATCH_SIZE, 16, 16), generator=rng)
    labels[0, :9], labels[1], labels[3::2, 4:] = 2, 255, 255
    return images.byte(), labels.byte()


def compute_loss_and_gradient(network, objective, world_size, accumulate):
    """Return the sums over `world_size` ranks with `accumulate` micro-batches each."""
    data_config, batch = make_config(batch_size=BATCH_SIZE).data, make_batch()

    def run_step(communicator):
        modules, loss = copy.deepcopy(nn.ModuleList([network, objective])), 0
        local_network, local_objective = modules
        shard = tuple(map(communicator.shard, batch))
        micro_batches = MicroBatches(shard, accumulate, 3, data_config, local_network, communicator)
        for index in range(accumulate):
            with micro_batches.open_micro_batch(index) as micro_batch:
                outputs = local_network(micro_batch.rgb_nhwc, local_objective.wanted())
                loss += sum(local_objective(outputs, micro_batch).values())
        weights = [weight for weight in modules.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])

    return tuple(map(sum, zip(*run_on_threads(run_step, world_size), strict=True)))


def make_distillation_loss():
    teacher = SmallNetwork().eval()
    teacher.head.direct.weight.data.normal_()
    return DistillationLoss(Teacher(teacher, torch.tensor([2, 0, 1]), 1), 3, 5, 2, 0.05, [1, 2, 9])


@pytest.mark.parametrize(
    "make_objective",
    [
        lambda: CrossEntropyLoss(0.4, [1, 2, 9]),
        lambda: DiceLoss(2),
        make_distillation_loss,
        lambda: ConsistencyLoss(1, 0.05),
        lambda: FeatureDistanceLoss(1),
        lambda: WhiteningLoss({"features": WhiteningSite(6)}, 1),
    ],
    ids=["cross_entropy", "dice", "distillation", "consistency", "feature_distance", "whitening"],
)
def test_objective_matches_the_unsplit_batch(make_objective):
    torch.manual_seed(0)
    network, objective = SmallNetwork(), make_objective()
    objective.begin(network)
    for weight in (network.stem.weight, network.head.direct.weight):
        weight.data.normal_(std=0.3)
    expected_loss, expected_gradient = compute_loss_and_gradient(network, objective, 1, 1)
    for world_size, accumulate in (1, 3), (3, 1), (2, 2):
        loss, gradient = compute_loss_and_gradient(network, objective, world_size, accumulate)
        assert loss == pytest.approx(expected_loss, rel=1e-4)
        assert compute_relative_error(gradient, expected_gradient) < 1e-4


def test_channel_dropout_matches_torch():
    x, outputs = torch.randn(3, 8, 2, 2), []
    for layer in ChannelDropout(0.3), nn.Dropout2d(0.3):
        torch.manual_seed(0)
        outputs.append(layer(x))
    torch.testing.assert_close(*outputs)


def test_run_checkpointed_preserves_partial_instance_norm_gradients_and_statistics():
    torch.manual_seed(0)
    actual = nn.Sequential(nn.Conv2d(3, 4, 1), PartialInstanceNorm(4), nn.Tanh())
    expected, views = copy.deepcopy(actual), [torch.randn(2, 3, 5, 5) * scale + scale for scale in (1, 4)]
    sum(run_checkpointed(actual, x).square().sum() for x in views).backward()
    sum(expected(x).square().sum() for x in views).backward()
    torch.testing.assert_close(actual[0].weight.grad, expected[0].weight.grad)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_partial_instance_norm_uses_the_statistics_of_all_ranks(monkeypatch):
    x, thread_state = torch.randn(5, 4, 6, 6) * torch.arange(1, 6).view(-1, 1, 1, 1), threading.local()
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda tensor: thread_state.communicator.all_reduce_sum(tensor)
    )

    def normalize_shard(communicator):
        norm, thread_state.communicator = PartialInstanceNorm(4), communicator
        norm.is_synchronized = True
        return norm(communicator.shard(x))

    std, mean = torch.std_mean(x, (2, 3), correction=0, keepdim=True)
    expected = F.instance_norm(x) * (std * std.log().mean(0).exp()).sqrt() + (mean + mean.mean(0)) / 2
    torch.testing.assert_close(
        run_on_threads(normalize_shard, 2), [expected[0::2], expected[1::2]], atol=1e-4, rtol=1e-4
    )
