"""The default recipe's optimiser and weight averaging, and resuming with all optional losses enabled."""

import copy
import signal

import pytest
import torch
from configs import make_config
from support import (
    TINY_SETTINGS,
    TINY_VIT_SETTINGS,
    compute_relative_error,
    load_batches,
    make_metadata,
    read_run_results,
)
from torch.nn import functional as F

import robustseg
from robustseg.data.dataset import Dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.factory import build_objectives
from robustseg.system.device import DeviceContext
from robustseg.training.optimizer import LrSchedule, WeightAverager
from robustseg.training.trainer import Trainer


def test_weight_averager_replaces_weights_with_the_mean_of_the_last_steps():
    weight, schedule = torch.zeros(1), LrSchedule(10)
    averager = WeightAverager([weight], 0.3)
    for step in range(10):
        weight.fill_(step**2)
        averager.update(step, schedule)
    assert float(weight) == pytest.approx((49 + 64 + 81) / 3)


def test_trainer_matches_adamw_with_warmup_clipping_and_layer_decay(day_dataset):
    settings = {"backbone": "test_vit3", "lr": 1e-3, "backbone_lr": 1e-4, "layer_decay": 0.5, "warmup": 0.5}
    settings |= {"dice_weight": 0, "clip": 0.01, "weight_decay": 10, "lr_power": 1, "head_dropout": 0}
    config = make_config(**TINY_SETTINGS | settings)
    network = Segmentor(make_metadata("test_vit3", classes=9))
    reference, initial = copy.deepcopy(network), copy.deepcopy(network)
    device_context = DeviceContext.select_device("cpu", "float32")
    objectives = build_objectives(
        config.loss, config.whitening, config.distillation, backbone="test_vit3", step_count=4, hue=0
    )
    trainer = Trainer.from_config(network, objectives, config, device_context)
    base_lrs = {
        "head.classify.weight": 1e-3,
        "head.classify.bias": 1e-3,
        "backbone.model.blocks.8.mlp.fc1.weight": 1e-4,
        "backbone.model.blocks.6.mlp.fc1.weight": 2.5e-5,
    }
    lr_factors = (0.5, 0.75, 0.5)
    optimizer = torch.optim.AdamW(
        {"params": reference.get_parameter(name), "lr": lr, "weight_decay": 10 * name.endswith("weight")}
        for name, lr in base_lrs.items()
    )
    loader = TrainLoader(scan_datasets([Dataset(day_dataset)]), config.data, workers=1)
    for step, (images, labels) in enumerate(load_batches(loader, range(3))):
        # The reference optimises only the parameters in `base_lrs`, and copies the others.
        copied_state = {key: value for key, value in network.state_dict().items() if key not in base_lrs}
        reference.load_state_dict(copied_state, strict=False)
        trainer.run_step(step, (images, labels), None)
        logits = F.interpolate(
            reference(images)["logits"], labels.shape[1:], mode="bilinear", align_corners=True
        )
        reference.zero_grad()
        F.cross_entropy(logits, labels.long(), ignore_index=255).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        for group, base_lr in zip(optimizer.param_groups, base_lrs.values(), strict=True):
            group["lr"] = base_lr * lr_factors[step]
        optimizer.step()
    for name in base_lrs:
        actual_update, expected_update = (
            trained.get_parameter(name).detach() - initial.get_parameter(name).detach()
            for trained in (network, reference)
        )
        assert compute_relative_error(actual_update, expected_update) < 1e-2, name


@pytest.mark.parametrize(
    ("backbone", "tune", "site"), [("test_vit3", "adapters", "head"), ("test_convnext", "last", "level3")]
)
def test_train_resumes_exactly_with_all_optional_losses(
    backbone, tune, site, day_dataset, tmp_path, monkeypatch
):
    settings = TINY_VIT_SETTINGS | {"backbone": backbone, "tune": tune, "log_every": 1}
    settings |= {"average": 0.75, "consistency_weight": 1, "feature_distance_weight": 1}
    settings |= {"method": "isw", "sites": site, "mask_after": 0.25}
    expected = read_run_results(robustseg.train(day_dataset, tmp_path / "uninterrupted", **settings))
    run_step = Trainer.run_step

    def run_step_and_interrupt(trainer, step, *arguments):
        run_step(trainer, step, *arguments)
        if step in (0, 2):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", run_step_and_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            robustseg.train(day_dataset, tmp_path / "resumed", **settings)
    assert read_run_results(robustseg.train(day_dataset, tmp_path / "resumed", **settings)) == expected
