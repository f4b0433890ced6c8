"""Knowledge distillation, and the components of the `edge` and `robust-cnn` presets."""

import shutil

import numpy as np
import pytest
import torch
from configs import make_config
from safetensors.torch import load_file
from support import (
    TINY_SETTINGS,
    format_cli_options,
    make_noise_image,
    read_model_json,
    read_training_log,
    save_image,
    snapshot_directory,
    write_dataset,
)
from torch.nn import functional as F

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.distributed.communicator import Communicator
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.models.layers.norms import PartialInstanceNorm
from robustseg.objectives.base import MicroBatch
from robustseg.objectives.distillation import DistillationLoss
from robustseg.training.distillation_inputs import read_unlabelled_samples
from robustseg.training.trainer import Trainer
from robustseg.transforms.batched import randomize_batch_texture_and_color
from robustseg.transforms.mesh_gaps import ignore_mesh_gaps, rank_classes_by_rarity

STUDENT_SETTINGS = TINY_SETTINGS | {"backbone": "test_resnet", "crop": 64, "log_every": 1}


def test_distillation_loss_is_the_weighted_kl_divergence_from_the_teacher():
    teacher_logits, student_logits = torch.randn(2, 2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    shared_probability = torch.rand(2, 1, 5, 5)  # The teacher's total probability on the student's classes.
    teacher_outputs = teacher_logits.log_softmax(1) + shared_probability.log(), torch.zeros(2, 1, 1, 1)
    objective = DistillationLoss(
        lambda rgb: teacher_outputs, weight=1, feature_weight=0, view_count=0, hue=0, class_weights=[1, 2, 4]
    )
    objective.translate = {}  # No feature projections.
    labels = torch.zeros(2, 5, 5)
    micro_batch = MicroBatch(torch.zeros(2, 5, 5, 3), labels, 1, labels, Communicator(), None)
    actual = objective({"logits": student_logits}, micro_batch)["teacher"]

    pixel_weights = torch.einsum("nchw,c->nhw", teacher_logits.softmax(1), torch.tensor([1.0, 2, 4]))
    divergence = F.kl_div(student_logits.log_softmax(1), teacher_logits.softmax(1), reduction="none").sum(1)
    expected = (shared_probability[:, 0] * pixel_weights * divergence).sum() / pixel_weights.sum()
    assert actual == pytest.approx(float(expected))


def test_distill_matches_the_teacher_classes_by_name(trained_run, trained_model, day_dataset, tmp_path):
    dataset = shutil.copytree(day_dataset, tmp_path / "reversed")
    classes = ", ".join(
        f"{name}: [{index}]" for index, name in reversed(list(enumerate(trained_model.classes)))
    )
    (dataset / "dataset.yaml").write_text(
        f"images: images/{{split}}\nmasks: masks/{{split}}\nclasses: {{{classes}}}"
    )
    settings = {
        "steps": 40,
        "crop": 48,
        "batch_size": 4,
        "lr": 0.01,
        "backbone_lr": 0.01,
        "teacher_weight": 100,
        "resize": "none",
    }
    student_run = robustseg.distill(trained_run, dataset, tmp_path / "student", **STUDENT_SETTINGS | settings)
    student, rgb = robustseg.load(student_run), Dataset(day_dataset).list_samples("val")[0].read()[0]
    assert student.classes == trained_model.classes[::-1]
    student_names, teacher_names = (
        np.take(model.classes, model.predict(rgb)) for model in (student, trained_model)
    )
    assert (student_names == teacher_names).mean() > 0.6
    log = read_training_log(student_run)
    assert log[-1]["loss_teacher_features"] < 0.8 * log[0]["loss_teacher_features"]


def test_distill_with_unlabelled_images_marks_the_model_and_its_results_as_adapted(
    run_cli, trained_run, day_dataset, night_dataset, tmp_path
):
    student_run = tmp_path / "student"
    options = ["--unlabelled", night_dataset / "images", *format_cli_options(STUDENT_SETTINGS)]
    assert run_cli("distill", trained_run, day_dataset, "--out", student_run, *options)[0] == 0
    assert read_model_json(student_run / "model")["adapted_to"] == ["night/images"]
    stdout = run_cli("evaluate", student_run, night_dataset)[1]
    assert "trained on 3 of these images" in stdout
    assert "This is adaptation" in stdout
    second_run = robustseg.distill(student_run, day_dataset, tmp_path / "second", **STUDENT_SETTINGS)
    assert robustseg.evaluate(second_run, night_dataset).protocol.adapted_to == ["night/images"]


def test_train_loader_draws_unlabelled_share_of_its_samples_from_unlabelled_images(
    trained_run, day_dataset, night_dataset
):
    config = make_config(teacher=trained_run, unlabelled=night_dataset / "images", crop=32)
    dataset = scan_datasets([Dataset(day_dataset)])
    loader = TrainLoader(
        dataset,
        config.data,
        unlabelled=read_unlabelled_samples(config.distillation.unlabelled, dataset),
        unlabelled_fraction=config.distillation.unlabelled_share,
    )
    is_unlabelled = [(loader[index][1] == IGNORE_INDEX).all() for index in range(300)]
    assert np.mean(is_unlabelled) == pytest.approx(0.4, abs=0.08)


def test_distill_resumes_exactly_and_identifies_the_teacher_by_content(
    trained_run, day_dataset, tmp_path, monkeypatch
):
    settings, original_run_step = STUDENT_SETTINGS | {"checkpoint_every": 2}, Trainer.run_step

    def fail_at_step_3(trainer, step, *arguments):
        if step == 3:
            raise ZeroDivisionError
        original_run_step(trainer, step, *arguments)

    uninterrupted = robustseg.distill(trained_run, day_dataset, tmp_path / "uninterrupted", **settings)
    resumed = tmp_path / "resumed"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", fail_at_step_3)
        with pytest.raises(ZeroDivisionError):
            robustseg.distill(trained_run, day_dataset, resumed, **settings)
    with pytest.raises(UserError, match=r"Cannot resume .*teacher=SHA-256"):
        robustseg.distill(uninterrupted, day_dataset, resumed, **settings)
    moved_teacher = shutil.copytree(trained_run / "model", tmp_path / "moved")
    robustseg.distill(moved_teacher, day_dataset, resumed, **settings)
    actual, expected = ((run / "model/model.safetensors").read_bytes() for run in (resumed, uninterrupted))
    assert actual == expected


def test_distill_rejects_an_invalid_teacher_or_unlabelled_directory_before_writing(
    trained_run, day_dataset, tmp_path
):
    dog_dataset = write_dataset(tmp_path / "other", {"a": [[0, 1]]}, "classes: [road, dog]")
    (tmp_path / "empty").mkdir()
    save_image(tmp_path / "broken/a.png", make_noise_image(8, 8)).with_name("b.png").touch()
    output_directory, initial_files = tmp_path / "student", snapshot_directory(tmp_path)
    for dataset, unlabelled, message in (
        (dog_dataset, None, "has no class dog"),
        (day_dataset, day_dataset, "masks"),
        (day_dataset, tmp_path / "empty", "no images"),
        (day_dataset, tmp_path / "broken", "b.png is not an image"),
    ):
        with pytest.raises(UserError, match=message):
            robustseg.distill(
                trained_run, dataset, output_directory, unlabelled=unlabelled, **STUDENT_SETTINGS
            )
    with pytest.raises(UserError, match="need a teacher"):
        robustseg.train(day_dataset, output_directory, unlabelled=tmp_path / "broken", **STUDENT_SETTINGS)
    assert snapshot_directory(tmp_path) == initial_files


def test_edge_preset_needs_less_than_30_gmac_per_cityscapes_frame():
    costs = robustseg.cost(robustseg.recipe("edge")["backbone"], "512x256", head="light", rounds=1)
    assert costs["baseline"].gmac < 30 / 16  # 512×256 is a sixteenth of the frame's pixels.


def test_randomize_batch_texture_and_color_preserves_hue_if_hue_is_zero():
    torch.manual_seed(0)
    red_nhwc = torch.tensor(make_noise_image(16, 16) // 2 + 100)[None, ..., :1] * torch.tensor([1, 0.3, 0.3])
    views_nhwc = randomize_batch_texture_and_color(red_nhwc.byte().repeat(20, 1, 1, 1), hue=0)
    red, green, blue = views_nhwc.float().mean((1, 2)).T
    assert (red > green).all()
    assert (green - blue).abs().max() < 1.5
    assert red.std() > 20


def test_partial_instance_norm_preserves_a_typical_image_and_halves_a_shift_of_statistics():
    norm = PartialInstanceNorm(4)
    features = 3 * torch.randn(1, 4, 9, 9, generator=torch.Generator().manual_seed(0)) + 5
    torch.testing.assert_close(norm(features), features, atol=1e-4, rtol=0)
    mean = features.mean((2, 3), keepdim=True)
    shifted, expected = 4 * (features - mean) + mean + 6, 2 * (features - mean) + mean + 3
    torch.testing.assert_close(norm.eval()(shifted), expected, atol=1e-4, rtol=0)


def test_robust_cnn_preset_trains_with_selective_whitening(day_dataset, tmp_path):
    run_directory = robustseg.train(day_dataset, tmp_path, "robust-cnn", **TINY_SETTINGS | {"log_every": 1})
    architecture = read_model_json(run_directory / "model")["architecture"]
    assert architecture["after_norm"] == "blend"
    state = load_file(run_directory / "model/objectives.safetensors")
    covariance_masks = {key: mask for key, mask in state.items() if key.endswith(".mask")}
    assert (
        covariance_masks.keys() == {f"whitening.{site}_norm.mask" for site in architecture["norms"]} != set()
    )
    assert all(mask.any() for mask in covariance_masks.values())
    last_row = read_training_log(run_directory)[-1]
    assert last_row["loss_whitening"] > 0
    assert last_row["skipped_steps"] == 0


def test_ignore_mesh_gaps_ignores_only_the_gaps_in_a_mesh_of_a_rarer_class():
    mask = np.zeros((120, 240), np.uint8)
    mask[30:90:6, 20:80] = mask[30:85, 20:80:6] = 1  # A mesh.
    mask[30:90, 110:140] = mask[30:90, 143:173] = 1  # Two solid regions that nearly touch.
    mask[10:110, 205:207] = 1  # A line.
    is_changed = ignore_mesh_gaps(mask, rank_classes_by_rarity([1000, 10])) != mask
    assert is_changed[35:80, 25:70][mask[35:80, 25:70] == 0].all()
    assert not is_changed[:, 90:].any()
    assert not is_changed[mask == 1].any()
    assert (ignore_mesh_gaps(mask, rank_classes_by_rarity([10, 1000]))[mask == 0] == 0).all()
