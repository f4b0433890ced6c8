"""End-to-end training: logs, saved models, whitening methods, the optimiser and input validation."""

import copy
import hashlib

import numpy as np
import pytest
import torch
from configs import make_config
from safetensors.torch import load_file
from support import (
    TINY_PAPER_SETTINGS,
    TINY_SETTINGS,
    compute_relative_error,
    load_batches,
    make_metadata,
    read_model_json,
    read_training_log,
    save_image,
    write_dataset,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_backbones import TINY_RESNET
from torch.nn import functional as F

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.covariance import CovarianceSelector
from robustseg.objectives.whitening import MaskEstimationPlan
from robustseg.system.device import DeviceContext
from robustseg.training.initial_model import build_run_objectives
from robustseg.training.optimizer import LrSchedule
from robustseg.training.trainer import Trainer
from robustseg.transforms import photometric


def test_train_reduces_the_loss_and_logs_to_csv_and_tensorboard(trained_run):
    rows = read_training_log(trained_run)
    assert rows[-1]["loss_main"] < 0.8 * rows[0]["loss_main"]
    for row in rows:
        assert row["lr"] == pytest.approx(0.01 * (1 - (row["step"] - 1) / 30) ** 0.9)
    events = EventAccumulator(str(trained_run / "logs/tensorboard")).Reload()
    assert events.Scalars("loss")[-1].value == pytest.approx(rows[-1]["loss"])
    assert events.Images("predictions")[-1].step == 30


def test_train_saves_the_final_and_best_models_and_deletes_checkpoints(trained_run):
    validation_rows = [row for row in read_training_log(trained_run) if "val_miou" in row]
    best_row = max(validation_rows, key=lambda row: row["val_miou"])
    assert read_model_json(trained_run / "model")["step"] == 30
    assert read_model_json(trained_run / "best")["step"] == best_row["step"]
    assert not list(trained_run.glob("checkpoint*"))


def test_saved_model_contains_covariance_masks_and_training_image_hashes(trained_run, day_dataset):
    state = load_file(trained_run / "model/objectives.safetensors")
    for site in ("stem", "layer1", "layer2"):
        mask, variance = (state[f"whitening.{site}_norm.{name}"] for name in ("mask", "variance"))
        assert mask.any()
        assert not mask.tril().any()
        assert variance[mask].min() > variance[~mask].max()
    image_paths = (day_dataset / "images/train").iterdir()
    expected_hashes = {hashlib.sha256(path.read_bytes()).hexdigest() for path in image_paths}
    assert set(read_model_json(trained_run / "model")["training_images"]) == expected_hashes


@pytest.mark.parametrize(
    ("method", "backbone", "expected_norm", "expected_whitening_steps"),
    [
        ("baseline", TINY_RESNET, None, []),
        ("ibn", "mobilenetv2", "instance_affine", []),
        ("sw", TINY_RESNET, "switchable", []),
        ("iternorm", TINY_RESNET, "iternorm", []),
        ("iw", TINY_RESNET, "instance", [1, 2, 3, 4]),
        ("irw", "mobilenetv2", "instance", [1, 2, 3, 4]),
        ("isw", "shufflenetv2", "instance", [3, 4]),
    ],
)
def test_method_selects_the_norm_layers_and_the_whitening_loss(
    method, backbone, expected_norm, expected_whitening_steps, day_dataset, tmp_path
):
    settings = TINY_PAPER_SETTINGS | {"method": method, "backbone": backbone, "log_every": 1}
    if method == "isw":
        settings["mask_after"] = 0.5
    robustseg.train(day_dataset, tmp_path, **settings)
    assert robustseg.load(tmp_path).metadata.architecture.norms.get("layer1") == expected_norm
    whitening_steps = [row["step"] for row in read_training_log(tmp_path) if row.get("loss_whitening", 0) > 0]
    assert whitening_steps == expected_whitening_steps


def test_trainer_step_matches_reference_sgd(day_dataset):
    settings = {"lr": 0.05, "lr_power": 2, "momentum": 0.5, "weight_decay": 0.1, "aux_weight": 0}
    config = make_config("paper", method="baseline", **TINY_SETTINGS | settings)
    network = Segmentor(make_metadata(config.model.backbone, classes=9))
    reference = copy.deepcopy(network)
    device_context = DeviceContext.select_device("cpu", "float32")
    trainer = Trainer.from_config(network, build_run_objectives(config), config, device_context)
    loader = TrainLoader(scan_datasets([Dataset(day_dataset)]), config.data, workers=1)
    velocities = {}
    for step, (images, labels) in enumerate(load_batches(loader, range(3))):
        reference.load_state_dict(network.state_dict())  # Rounding errors would otherwise accumulate.
        trainer.run_step(step, (images, labels), None)
        logits = F.interpolate(
            reference(images)["logits"], labels.shape[1:], mode="bilinear", align_corners=True
        )
        reference.zero_grad()
        F.cross_entropy(logits, labels.long(), ignore_index=255).backward()
        for name in ("backbone.stem.weight", "head.classify.weight"):
            previous_weight = reference.get_parameter(name)
            gradient = previous_weight.grad + 0.1 * previous_weight.detach()
            velocities[name] = 0.5 * velocities.get(name, 0) + gradient
            update = (network.get_parameter(name) - previous_weight).detach()
            assert compute_relative_error(update, -0.05 * (1 - step / 4) ** 2 * velocities[name]) < 1e-3


def test_trainer_keeps_frozen_batch_norms_in_evaluation_mode():
    config = make_config(backbone="test_resnet", head="light", freeze_norms=True)
    network = Segmentor(make_metadata("test_resnet"))
    Trainer.from_config(network, {}, config, DeviceContext.select_device("cpu", "float32"))
    batch_norms = [layer for layer in network.backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert {layer.training for layer in batch_norms} == {False}
    assert network.head.training


def test_lr_schedule_revision_rescales_the_remaining_steps():
    lr_schedule = LrSchedule(steps=10, revisions={5: 25, 15: 20})
    assert [lr_schedule.get_progress(step) for step in (0, 5, 15, 20)] == [0, 0.5, 0.75, 1]
    assert lr_schedule.last_step == 20


def test_whitening_objective_receives_every_method_setting():
    def build_whitening_loss(**settings):
        config = make_config("paper", source_sizes=[100], image_size=(100, 100), **settings)
        return build_run_objectives(config)["whitening"]

    irw = build_whitening_loss(method="irw", margin=0.25, whitening_weight=0.3, sites="layer3")
    assert (irw.margin, irw.weight, list(irw.sites)) == (0.25, 0.3, ["layer3_norm"])
    assert (build_whitening_loss(method="irw").margin, build_whitening_loss(method="iw").margin) == (
        1 / 64,
        0,
    )
    isw = build_whitening_loss(
        clusters=7,
        mask_after=0.5,
        mask_trials=2,
        mask_images=9,
        insensitive=2,
        cluster_over="triangle",
        twin="blur",
    )
    expected_selector = CovarianceSelector(7, 2, triangle_only=True)
    assert isw.plan == MaskEstimationPlan(20_000, 2, 9, expected_selector, photometric.apply_random_blur)


def test_covariance_mask_grows_with_the_cluster_count(day_dataset, tmp_path):
    def count_masked_entries(cluster_count):
        settings = TINY_PAPER_SETTINGS | {"steps": 1, "clusters": cluster_count}
        run_directory = robustseg.train(day_dataset, tmp_path / str(cluster_count), **settings)
        return load_file(run_directory / "model/objectives.safetensors")["whitening.stem_norm.mask"].sum()

    assert count_masked_entries(2) < count_masked_entries(10)


def test_scan_datasets_rejects_duplicates_and_merges_class_names_that_differ_in_case(tmp_path):
    first = write_dataset(tmp_path / "first", {"a": [[0, 1]]}, "classes: [road, car]")
    second = write_dataset(tmp_path / "second", {"a": [[0, 1]]}, "classes: [Road, car]")
    with pytest.raises(UserError, match="given twice"):
        scan_datasets([Dataset(first), Dataset(first / "dataset.yaml")])
    assert scan_datasets([Dataset(first), Dataset(second)]).classes == ["road", "car"]


def test_scan_datasets_pools_classes_by_name(tmp_path):
    first = write_dataset(tmp_path / "first", {"a": [[0, 1]]}, "classes: [road, car]")
    second = write_dataset(tmp_path / "second", {"a": [[0, 1, 2]]}, "classes: [tree, car, road]")
    dataset = scan_datasets([Dataset(first), Dataset(second)])
    assert dataset.classes == ["road", "car", "tree"]
    cache = dataset.create_cache(resize=None)
    masks = [cache.read_sample(scanned.sample)[1].tolist() for scanned in dataset.train]
    assert masks == [[[0, 1]], [[2, 1, 0]]]


@pytest.mark.parametrize(
    ("settings", "mask", "expected_message"),
    [
        ({}, [[0, 9]], "contains 9"),
        ({}, [[255, 255]], "ignores every pixel"),
        ({"weights": "missing.pth"}, [[0, 1]], "missing.pth"),
        ({"sites": "layr1"}, [[0, 1]], "Did you mean 'layer1'"),
        ({"device": "tpu"}, [[0, 1]], "device.*'tpu'"),
    ],
)
def test_train_rejects_bad_input_before_creating_the_run_directory(
    settings, mask, expected_message, tmp_path
):
    dataset_directory = write_dataset(tmp_path / "data", {"a": mask}, "classes: [a, b]\nignore: 255")
    with pytest.raises(UserError, match=expected_message):
        robustseg.train(dataset_directory, tmp_path / "run", **TINY_PAPER_SETTINGS | settings)
    assert not (tmp_path / "run").exists()


def test_train_accepts_black_images_and_reports_a_missing_val_split(tmp_path, capsys):
    masks, black_image = {"a": np.eye(20), "b": np.full((20, 20), 9)}, np.zeros((20, 20, 3), np.uint8)
    dataset_directory = write_dataset(tmp_path / "data", masks, "classes: [a, b]\nignore: 9")
    for stem in masks:
        save_image(dataset_directory / f"images/train/{stem}.png", black_image)
    run_directory = robustseg.train(dataset_directory, tmp_path / "run", **TINY_PAPER_SETTINGS, resize=4096)
    assert "nothing was validated" in capsys.readouterr().err
    assert not (run_directory / "best").exists()
    model = robustseg.load(run_directory)
    assert model.resize == 4096
    assert np.isfinite(model.logits(black_image)).all()


@pytest.mark.parametrize(
    ("capabilities", "expected_precision"), [({"amx_bf16": True}, "bfloat16"), ({"avx2": True}, "float32")]
)
def test_device_context_selects_bfloat16_only_with_native_support(
    capabilities, expected_precision, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert DeviceContext.select_device("cpu").precision == expected_precision
