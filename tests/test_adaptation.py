"""`adapt`: self-training, its bounds on the class areas, and unlabelled videos."""

import hashlib
import shutil

import cv2
import numpy as np
import pytest
import torch
from configs import make_config
from support import (
    TINY_SETTINGS,
    TINY_VIT_SETTINGS,
    load_batches,
    read_model_json,
    read_training_log,
    snapshot_directory,
    write_dataset,
    write_text,
)
from torch import nn

import robustseg
from robustseg import UserError
from robustseg.data import video_frames
from robustseg.data.dataset import Dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.distributed.communicator import Communicator
from robustseg.formats.images import read_image
from robustseg.formats.video import VideoReader
from robustseg.objectives import self_training
from robustseg.objectives.base import MicroBatch, TrainingContext
from robustseg.objectives.class_areas import AreaBounds
from robustseg.objectives.self_training import SelfTrainingLoss, SelfTrainingPlan
from robustseg.training.api import adapt
from robustseg.training.distillation_inputs import read_unlabelled_samples
from robustseg.training.trainer import Trainer
from robustseg.transforms.batched import sample_class_mix_masks

SETTINGS = {"steps": 4, "batch_size": 2, "device": "cpu", "precision": "float32", "log_every": 1}


class PixelClassifier(nn.Module):
    """A stand-in for `Segmentor` whose logits are an image's channels, times `gain`, plus `bias`."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.05), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(3))

    def forward(self, rgb_nhwc, output_names):
        return {"logits": (self.gain * rgb_nhwc + self.bias).permute(0, 3, 1, 2)}


def make_objective(network, class_mix=0):
    objective = SelfTrainingLoss(
        SelfTrainingPlan(teacher_decay=0.75, probe_interval=10, probe_crop_count=4),
        weight=2,
        class_mix=class_mix,
        hue=0,
        classes=["a", "b", "c"],
        class_pixels=[1, 1, 1],
        class_weights=[1.0, 2.0, 4.0],
    )
    objective.begin(network)
    return objective


def write_video(path, levels):
    """Write a video in which frame `index` has the uniform grey level `levels[index]`."""
    path.parent.mkdir(exist_ok=True)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (72, 48))
    for level in levels:
        video.write(np.full((48, 72, 3), level, np.uint8))
    video.release()
    return path


def test_self_training_loss_is_the_weighted_cross_entropy_of_the_mixed_crops(monkeypatch):
    monkeypatch.setattr(self_training, "randomize_batch_texture_and_color", lambda rgb_nhwc, hue: rgb_nhwc)
    rng, network = np.random.default_rng(0), PixelClassifier()
    source, target = rng.integers(256, size=(2, 2, 6, 6, 3), dtype=np.uint8)
    labels, padding = rng.integers(3, size=(2, 6, 6), dtype=np.uint8), np.zeros((2, 6, 6), np.uint8)
    padding[0, 4:] = 255
    is_pasted = labels == 1
    monkeypatch.setattr(self_training, "sample_class_mix_masks", lambda *_: torch.tensor(is_pasted))
    objective = make_objective(network)
    network.bias.data = torch.tensor([1.0, 0, -1])  # The teacher keeps its bias of 0.
    source_nhwc, labels_nhw, *unlabelled = map(torch.tensor, (source, labels, target, padding))
    micro_batch = MicroBatch(
        source_nhwc, labels_nhw, 0.5, labels_nhw, Communicator(), network, unlabelled=unlabelled
    )
    actual = objective({}, micro_batch)["pseudo_labels"].item()

    def compute_softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)

    crop_losses = []
    for index in range(2):
        teacher, is_valid = compute_softmax(0.05 * target[index]), padding[index] == 0
        confident_fraction = (teacher.max(-1) > 0.9)[is_valid].mean()
        total = total_weight = 0
        for pixel in zip(*np.nonzero(is_valid | is_pasted[index]), strict=True):
            image, label, factor = target, teacher[pixel].argmax(), confident_fraction
            if is_pasted[index][pixel]:
                image, label, factor = source, 1, 1
            probability = compute_softmax(0.05 * image[index][pixel] + [1, 0, -1])[label]
            total -= factor * 2**label * np.log(probability)
            total_weight += 2**label
        crop_losses.append(total / total_weight)
    assert actual == pytest.approx(2 * 0.5 * np.mean(crop_losses), rel=1e-5)


def test_self_training_teacher_is_a_moving_average_that_shares_frozen_parameters():
    objective = make_objective(network := PixelClassifier())
    network.bias.data.fill_(16)
    for _ in range(2):
        objective.after_step(network)
    assert objective.teacher.bias.tolist() == [16 * (1 - 0.75**2)] * 3
    assert objective.teacher.gain is network.gain
    assert network.bias.requires_grad


def test_self_training_restores_a_vanished_class_to_the_pseudo_labels_and_reports_it(capsys):
    crops = np.random.default_rng(0).integers(256, size=(4, 24, 24, 3), dtype=np.uint8)
    objective = make_objective(network := PixelClassifier())
    context = TrainingContext(
        0,
        [],
        lambda rgb, names: {"logits": network(torch.tensor(rgb), names)["logits"].detach()},
        read_unlabelled_crop=lambda index: (crops[index], np.zeros((24, 24), np.uint8)),
    )
    for step in (0, 10):
        objective.before_step(step, context)
    objective.end(context)
    assert not objective.logit_biases.any()
    assert not capsys.readouterr().err

    objective.teacher.bias.data[2] = network.bias.data[2] = -20
    objective.before_step(20, context)
    pseudo_labels = (0.05 * crops + [0, 0, -20] + objective.logit_biases.numpy()).argmax(3)
    assert (pseudo_labels == 2).mean() == pytest.approx(1 / 6, abs=0.02)
    objective.end(context)
    assert "may have collapsed. Of the unlabelled pixels, 'c' went from 3" in capsys.readouterr().err


def test_area_bounds_limit_a_class_that_takes_over():
    logits_nc = np.random.default_rng(0).normal(size=(4000, 4)) + np.array([0, 0, 0, 6])
    bounds = AreaBounds.from_areas(np.array([0.5, 0.35, 0.1, 0.05]), np.array([0.4, 0.4, 0.1, 0.1]))
    labels = (logits_nc + bounds.fit_logit_biases(logits_nc)).argmax(1)
    areas = np.bincount(labels) / len(labels)
    assert areas[3] <= 0.205
    assert (areas[:3] >= [0.195, 0.17, 0.045]).all()


def test_sample_class_mix_masks_selects_half_of_the_labelled_classes():
    torch.manual_seed(0)
    labels = torch.tensor([[0, 0, 3], [7, 9, 255]], dtype=torch.uint8).repeat(200, 1, 1)
    masks = sample_class_mix_masks(labels, 0.5)
    selections = [frozenset(labels[0][mask].tolist()) for mask in masks]
    assert {len(selection) for selection in selections} == {0, 2}
    assert len(set(selections)) == 1 + 6
    assert masks.any((1, 2)).float().mean() == pytest.approx(0.5, abs=0.1)
    assert (masks[:, 0, 0] == masks[:, 0, 1]).all()
    assert not masks[:, 1, 2].any()


def test_train_loader_pairs_each_unchanged_sample_with_an_unlabelled_crop(day_dataset, tmp_path):
    dataset, config = scan_datasets([Dataset(day_dataset)]), make_config(crop=64, scale=(1, 1)).data
    cv2.imwrite(tmp_path / "grey.png", np.full((48, 72, 3), 90, np.uint8))
    unlabelled = read_unlabelled_samples(str(tmp_path), dataset)
    loader = TrainLoader(
        dataset, config, unlabelled=unlabelled, unlabelled_fraction=0.4, pairs_unlabelled=True
    )
    [(*labelled, crops, padding)] = load_batches(loader, [3])
    [expected] = load_batches(TrainLoader(dataset, config), [3])
    torch.testing.assert_close(labelled, list(expected))
    assert (crops[padding == 0] == 90).all()
    assert (padding == 255).float().mean() == 16 / 64


def test_sample_video_frames_spaces_frames_evenly_and_decodes_once(tmp_path, monkeypatch):
    monkeypatch.setattr(video_frames, "MAX_FRAME_COUNT", 6)
    videos = [
        write_video(tmp_path / "a.mp4", range(20, 220, 5)),
        write_video(tmp_path / "b.mp4", range(20, 120, 5)),
    ]
    frames = video_frames.sample_video_frames(videos)
    assert [(frame.video.stem, frame.frame_index) for frame in frames] == [
        *[("a", index) for index in (0, 13, 26, 39)],
        *[("b", index) for index in (0, 19)],
    ]
    for frame in frames:
        assert read_image(frame.file).mean() == pytest.approx(20 + 5 * frame.frame_index, abs=5)
    monkeypatch.delattr(VideoReader, "decode_frames")
    assert video_frames.sample_video_frames(videos) == frames


def test_adapt_on_images_and_video_marks_the_model_and_inherits_its_sizes(
    trained_run, day_dataset, night_dataset, tmp_path, capsys
):
    field = shutil.copytree(night_dataset / "images/val", tmp_path / "field")
    video = write_video(field / "drive.mp4", [40, 80])
    run = adapt(robustseg.load(trained_run), day_dataset, tmp_path / "run", unlabelled=field, **SETTINGS)
    base, adapted = read_model_json(trained_run / "model"), read_model_json(run / "model")
    assert adapted["adapted_to"] == ["field"]
    assert [adapted[key] for key in ("architecture", "resize")] == [base["architecture"], base["resize"]]
    assert (adapted["recipe"]["crop"], adapted["recipe"]["scale"]) == (48, [0.5, 2])
    hashes = {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in field.iterdir()}
    second_frame_hash = hashlib.sha256(f"{hashes[video]} 1".encode()).hexdigest()
    assert set(adapted["unlabelled_images"]) == {*hashes.values(), second_frame_hash}
    assert any(row["loss_pseudo_labels"] > 0 for row in read_training_log(run))
    stderr = capsys.readouterr().err
    assert "5 unlabelled images, of which 2 are video frames" in stderr
    assert "Base model" in stderr

    student = robustseg.distill(
        run, day_dataset, tmp_path / "student", None, unlabelled=video, **TINY_SETTINGS
    )
    assert read_model_json(student / "model")["adapted_to"] == ["drive.mp4", "field"]


def test_adapt_resumes_exactly_without_its_base_model(day_dataset, night_dataset, tmp_path, monkeypatch):
    base = robustseg.train(day_dataset, tmp_path / "base", **TINY_VIT_SETTINGS)
    monkeypatch.setattr(self_training, "_MIN_PROBE_INTERVAL", 2)
    monkeypatch.setattr("robustseg.objectives.class_areas._AREA_FACTOR", 1)  # So that the biases matter.
    settings = SETTINGS | {"unlabelled": night_dataset / "images", "steps": 5, "lr": 0.02}
    uninterrupted, run_step = (
        adapt(base, day_dataset, tmp_path / "uninterrupted", **settings),
        Trainer.run_step,
    )

    def fail_at_step_3(trainer, step, *arguments):
        if step == 3:
            raise ZeroDivisionError
        run_step(trainer, step, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", fail_at_step_3)
        with pytest.raises(ZeroDivisionError):
            adapt(base, day_dataset, tmp_path / "resumed", **settings)
    shutil.rmtree(base)
    resumed = adapt(base, day_dataset, tmp_path / "resumed", **settings)
    for name in ("model/model.safetensors", "logs/csv/base_comparison.csv"):
        assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes()


def test_adapt_loss_does_not_depend_on_accumulate_or_devices(
    trained_run, day_dataset, night_dataset, tmp_path
):
    # Running statistics in every batch norm remove the dependence of the forward pass on the split.
    code = write_text(
        tmp_path / "frozen.py",
        """
import torch, robustseg
class FrozenNorms(robustseg.Objective):
    def begin(self, network):
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eval().train = lambda mode: None
    def wanted(self):
        return []
    def forward(self, outputs, piece):
        return {}
""",
    )
    settings = SETTINGS | {"steps": 3, "batch_size": 4, "method": "baseline", "optimiser": "sgd", "lr": 1e-3}
    settings |= {"unlabelled": night_dataset / "images", "objectives": f"{code}:FrozenNorms"}
    expected, *actual_curves = (
        [row["loss_pseudo_labels"] for row in read_training_log(run)]
        for run in (
            adapt(trained_run, day_dataset, tmp_path / str(index), **settings, **split)
            for index, split in enumerate([{}, {"accumulate": 2}, {"devices": 2}])
        )
    )
    assert min(expected) > 0
    for actual in actual_curves:
        assert actual == pytest.approx(expected, rel=1e-3)


def test_adapt_rejects_invalid_inputs_before_writing(trained_run, day_dataset, night_dataset, tmp_path):
    images = night_dataset / "images"
    dog_dataset = write_dataset(tmp_path / "dog", {"a": [[0, 1]]}, "classes: [road, dog]")
    road_dataset = write_dataset(tmp_path / "road", {"a": [[0, 1]]}, "classes: [road, sky]")
    (tmp_path / "empty").mkdir()
    broken_video, wmv = write_text(tmp_path / "a.mp4", "text"), write_text(tmp_path / "wmv/a.wmv", "text")
    initial_files = snapshot_directory(tmp_path)
    for model, dataset, unlabelled, message in (
        (trained_run, dog_dataset, images, "it has no class dog"),
        (trained_run, road_dataset, images, "the labelled data has no class .*would lose"),
        (trained_run, day_dataset, tmp_path / "empty", "contains no images or videos"),
        (trained_run, day_dataset, tmp_path / "missing", "does not exist"),
        (trained_run, day_dataset, broken_video, r"a\.mp4 is damaged"),
        (trained_run, day_dataset, wmv.parent, r"unsupported formats: a\.wmv"),
        (tmp_path / "no-model", day_dataset, images, "no-model does not exist"),
    ):
        with pytest.raises(UserError, match=message):
            adapt(model, dataset, tmp_path / "run", unlabelled=unlabelled, **SETTINGS)
    assert snapshot_directory(tmp_path) == initial_files
