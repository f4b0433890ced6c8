"""Structure thickness, the `resize` that follows from it, and forward passes over large images."""

import logging
import math

import cv2
import numpy as np
import pytest
from configs import CPU, make_config
from support import TINY_SETTINGS, TINY_VIT_SETTINGS, write_dataset, write_text

import robustseg
from robustseg.config import auto_values, inputs, overhead_budget
from robustseg.config.inputs import DatasetStats
from robustseg.config.loader import load_user_config
from robustseg.config.overhead_budget import count_drift_images, plan_validation
from robustseg.config.resolve import resolve_config
from robustseg.data.dataset import Dataset
from robustseg.data.thickness import Thickness, compute_class_thicknesses, measure_thickness
from robustseg.dataloading import loader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.inference import tiling
from robustseg.studies.plan import StudyPlan
from robustseg.training import setup, step_count
from robustseg.training.trainer import Trainer
from robustseg.training.validation import Validator

UHD_SIZE, UHD_PIXELS, STREET_SIZE = (2160, 3840), 2160 * 3840, (1024, 2048)


@pytest.fixture
def messages(monkeypatch):
    """The messages about thin structures."""
    logged = []
    logger = logging.getLogger("robustseg.config.structure_thickness")
    for level in ("info", "warning"):
        monkeypatch.setattr(logger, level, logged.append)
    return logged


def make_wire_mask(size=(120, 200), thickness=2):
    mask = np.zeros(size, np.uint8)
    for row in range(10, size[0] - 10, 31):
        mask[row : row + thickness] = 1
    return mask


def get_foreground_thickness(*masks):
    thickness = compute_class_thicknesses(measure_thickness(mask, "ab") for mask in masks).get("b")
    return thickness and thickness.pixels


def resolve_resize(image_sizes, thickness, classes=("b",), **settings):
    dataset_stats = DatasetStats(
        image_sizes, [len(image_sizes)], classes, lambda resize: [], lambda: {"b": thickness}
    )
    return resolve_config(load_user_config(None, {"head": None} | settings), dataset_stats, CPU).data.resize


@pytest.mark.parametrize("degrees", [0, 10, 30, 45, 90, 120])
@pytest.mark.parametrize("width", [1, 2, 3, 6, 12])
def test_thickness_is_the_width_of_a_line_at_any_angle(width, degrees):
    rows, columns = np.mgrid[-200:200, -200:200] + 0.25
    distances = rows * math.cos(math.radians(degrees)) + columns * math.sin(math.radians(degrees))
    actual = get_foreground_thickness((abs(distances) < width / 2).astype(np.uint8))
    assert actual == pytest.approx(width, abs=0 if degrees % 90 == 0 or width == 1 else 1)


def test_thickness_ignores_stray_pixels():
    mask = np.zeros((300, 300), np.uint8)
    mask[5::20, 5::20] = 1
    assert get_foreground_thickness(mask) is None
    mask[200, 100:140] = 1
    assert get_foreground_thickness(mask) is None
    mask[10:50, 10:50] = 1
    assert get_foreground_thickness(mask) > 20


def test_thickness_finds_the_thin_part_of_a_class_with_a_large_region():
    mask = make_wire_mask()
    mask[:, :30] = 1
    assert get_foreground_thickness(mask) == 2


def test_thickness_counts_many_small_dots():
    mask = np.zeros((100, 100), np.uint8)
    mask[:3, :3] = 1
    assert get_foreground_thickness(*[mask] * 16) == 2


def test_thickness_is_relative_to_the_image_size():
    images = [measure_thickness(make_wire_mask((side, side), side // 200 + 2), "ab") for side in (100, 400)]
    assert compute_class_thicknesses(images)["b"] == Thickness(4, 400 * 400)


def test_thickness_omits_ignored_pixels():
    histograms = measure_thickness(make_wire_mask() * IGNORE_INDEX, map(str, range(255)))
    assert list(histograms.counts_by_class) == ["0"]


@pytest.mark.parametrize(
    ("size", "pixels", "expected"),
    [
        (UHD_SIZE, 1, UHD_PIXELS),
        (UHD_SIZE, 2, UHD_PIXELS),
        (UHD_SIZE, 4, UHD_PIXELS // 4),
        (UHD_SIZE, 8, 600_000),
        (STREET_SIZE, 3, 932_068),
        (STREET_SIZE, 4, 600_000),
    ],
)
def test_resolve_config_keeps_two_pixels_up_to_the_native_size(size, pixels, expected, messages):
    assert resolve_resize([size], Thickness(pixels, math.prod(size))) == expected
    reason = f"resize={expected}, since 'b' has structures {pixels} px thick"
    assert [message.startswith(reason) for message in messages] == [True] * (expected != 600_000)


@pytest.mark.parametrize(
    ("size", "pixels", "settings", "expected"),
    [
        ((400, 400), 20, {}, 360_000),
        ((400, 400), 42, {}, 160_000),
        ((400, 400), 84, {}, 90_317),
        ((400, 400), 84, {"minutes": 60}, 170_755),
        ((400, 400), 84, {"backbone": "resnet18"}, 160_000),
        ((400, 400), 84, {"crop": 308}, 170_755),
        ((400, 400), 84, {"classes": ("b", "specks")}, 360_000),
        ((100, 100), 60, {}, 22_500),
        (UHD_SIZE, 168, {}, UHD_PIXELS // 16),
    ],
)
def test_resolve_config_lowers_resize_for_thick_structures(size, pixels, settings, expected, messages):
    assert resolve_resize([size], Thickness(pixels, math.prod(size)), **settings) == expected
    is_lowered = not settings.get("backbone") and expected < min(2.25 * math.prod(size), 600_000)
    assert [message.startswith(f"resize={expected} instead of") for message in messages] == [
        True
    ] * is_lowered


def test_resolve_config_keeps_native_sizes_if_the_median_size_erases_a_class(messages):
    sizes = [(800, 1000), (800, 1000), UHD_SIZE]
    assert resolve_resize(sizes, Thickness(4, UHD_PIXELS)) == 800_000
    assert resolve_resize(sizes, Thickness(2, UHD_PIXELS)) is None
    assert messages[-1].startswith("resize=none, since 'b'")


def test_resolve_config_only_warns_if_the_median_image_is_not_downscaled(messages):
    assert resolve_resize([(200, 200), (200, 200), UHD_SIZE], Thickness(2, UHD_PIXELS)) == 90_000
    assert [message[:21] for message in messages] == ["Warning: resize=90000"]


@pytest.mark.parametrize(("resize", "is_erased"), [(600_000, True), (UHD_PIXELS // 4, False), (None, False)])
def test_resolve_config_keeps_an_explicit_resize_and_warns_if_it_erases_a_class(resize, is_erased, messages):
    assert resolve_resize([UHD_SIZE], Thickness(2, UHD_PIXELS), resize=resize) == resize
    assert ["'b' (from 2 to 0.54 px)" in message for message in messages] == [True] * is_erased


@pytest.mark.parametrize("backbone", ["dinov2-small", "resnet18"])
def test_resolve_config_measures_no_thickness_without_downscaling(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "measure_thickness", None)
    dataset = scan_datasets([Dataset(write_dataset(tmp_path, {"0": make_wire_mask(thickness=1)}))])
    config = resolve_config(
        load_user_config(None, {"backbone": backbone, "head": None}), DatasetStats.from_dataset(dataset), CPU
    )
    assert config.data.resize == {"dinov2-small": 54_000, "resnet18": 24_000}[backbone]


def test_dataset_stats_measures_a_rare_class_of_a_pooled_source_in_a_bounded_sample(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        inputs, "measure_thickness", lambda *arguments: calls.append(1) or measure_thickness(*arguments)
    )
    plain = write_dataset(tmp_path / "plain", {str(index): np.zeros((8, 8)) for index in range(40)})
    wires = write_dataset(tmp_path / "wires", {"0": make_wire_mask()}, "classes: [a, wire]")
    dataset_stats = DatasetStats.from_dataset(scan_datasets([Dataset(plain), Dataset(wires)]))
    for _ in range(2):
        assert dataset_stats.measure_thicknesses()["wire"] == Thickness(2, 24_000)
    assert len(calls) == 16


def test_study_plan_pins_the_raised_resize_and_logs_its_reason(tmp_path, monkeypatch, messages):
    monkeypatch.setattr(auto_values, "_MAX_PIXELS", 5000)
    for split in ("train", "val"):
        data = write_dataset(tmp_path / "data", {split: make_wire_mask()}, split=split)
    variant = "backbone: test_resnet, head: light, weights: none, device: cpu, minutes: 1"
    study = write_text(
        tmp_path / "study.yaml", f"source: {data}\ntargets: {data}\nruns: {{a: {{{variant}}}}}"
    )
    plan = StudyPlan(study, tmp_path)
    plan.pin_hardware(1)
    assert plan.jobs[0].config.resize == 24_000
    assert [message[:23] for message in messages] == ["resize=24000, since 'b'"]


@pytest.mark.parametrize(
    ("backbone", "pixel_count", "expected"),
    [
        ("dinov2-base", 1_000_000, (20, 16)),
        ("dinov2-base", 4_000_000, (5, 4)),
        ("dinov2-base", UHD_PIXELS, (2, 0)),
        ("dinov2-base", 50_000_000, (1, 0)),
        ("resnet50", math.prod(STREET_SIZE), (20, 16)),
        ("resnet50", UHD_PIXELS, (6, 4)),
    ],
)
def test_overhead_budget_lowers_the_minimum_image_counts_for_large_images(backbone, pixel_count, expected):
    config = make_config(backbone=backbone, steps=100)
    validation_count = plan_validation(config, 500, pixel_count).image_count
    assert (validation_count, count_drift_images(config, 500, pixel_count)) == expected


@pytest.mark.parametrize("is_transformer", [True, False])
def test_train_tiles_large_images_as_predict_does(is_transformer, tmp_path, monkeypatch):
    max_pixels, divisor = 10_000, tiling._TRANSFORMER_PIXEL_DIVISOR if is_transformer else 1
    monkeypatch.setattr(auto_values, "_MAX_PIXELS", 5000)
    for name in ("_MAX_UNTILED_PIXELS", "_MAX_TILE_PIXELS"):
        monkeypatch.setattr(tiling, name, max_pixels * divisor)
    for name in ("_TRANSFORMER_PIXEL_LIMITS", "_CNN_PIXEL_LIMITS"):
        monkeypatch.setattr(loader, name, (max_pixels, 9000))
    pixel_counts, results = [], []
    run_inference, compute_scores = Trainer.run_inference, Validator.compute_scores

    def record_pixel_count(trainer, rgb_nhwc, output_names):
        pixel_counts.append(rgb_nhwc[0, ..., 0].size)
        return run_inference(trainer, rgb_nhwc, output_names)

    def record_result(*arguments):
        results.append(compute_scores(*arguments))
        return results[-1]

    monkeypatch.setattr(Trainer, "run_inference", record_pixel_count)
    monkeypatch.setattr(Validator, "compute_scores", record_result)
    write_dataset(tmp_path / "data", {str(index): make_wire_mask() for index in range(4)})
    data = write_dataset(tmp_path / "data", {"4": make_wire_mask()}, split="val")
    for path in (data / "images").rglob("*.png"):
        cv2.imwrite(path, cv2.imread(path) // np.linspace(1, 8, 200).astype(np.uint8)[:, None])
    settings = (TINY_VIT_SETTINGS if is_transformer else TINY_SETTINGS) | {"precision": "float32"}
    run_directory = robustseg.train(data, tmp_path / "run", **settings, method="isw", mask_after=0.5)

    model = robustseg.load(run_directory, precision="float32")
    assert model.resize == 24_000
    assert model.is_tiled((120, 200))
    assert max(pixel_counts) <= max_pixels
    assert results[-1].miou == pytest.approx(robustseg.evaluate(model, data).datasets["data"].miou, abs=0.05)
    if is_transformer:
        embeddings = [model.scores(path).embedding for path in (data / "images/train").iterdir()]
        mean = model.get_drift_statistics().decoded_table[0]
        np.testing.assert_allclose(mean, np.mean(embeddings, axis=0), atol=2e-3)


def test_train_logs_that_it_cannot_afford_drift_statistics(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(overhead_budget, "_MAX_PIXELS_AT_MIN_COUNT", 1000)
    data = write_dataset(tmp_path / "data", {str(index): make_wire_mask() for index in range(4)})
    assert robustseg.load(robustseg.train(data, tmp_path / "run", **TINY_SETTINGS)).drift_statistics is None
    assert "no drift statistics" in capsys.readouterr().err


def test_benchmark_step_times_one_tile_and_counts_all_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_UNTILED_PIXELS", 20_000)
    monkeypatch.setattr(tiling, "_MAX_TILE_PIXELS", 20_000)
    tile_sizes, timings = [], []

    def record_timings(config, train_loader, network, step_timings):
        timings.append(step_timings)
        raise InterruptedError

    monkeypatch.setattr(step_count, "_time_steps", lambda *arguments: 1)
    monkeypatch.setattr(step_count, "_time_inference", lambda _, rgb: tile_sizes.append(rgb.shape[:2]) or 1)
    monkeypatch.setattr(setup, "log_cost_estimate", record_timings)
    data = write_dataset(tmp_path / "data", {"0": make_wire_mask()})
    with pytest.raises(InterruptedError):
        robustseg.train(data, tmp_path / "run", **TINY_SETTINGS | {"steps": "auto"})
    assert tile_sizes == [(120, 120)]
    assert timings[0].inference_seconds == 3  # Two tiles and the mosaic.
