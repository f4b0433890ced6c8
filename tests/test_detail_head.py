"""The full-resolution head, and its selection for a thin foreground."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from configs import CPU, make_dataset_stats
from safetensors.torch import load_file
from scipy import ndimage
from support import TINY_SETTINGS, make_noise_image, read_model_json, save_image, write_dataset
from tiny_backbones import SHALLOW_VIT

import robustseg
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import pin_capacity_settings, resolve_config
from robustseg.data.thickness import Thickness
from robustseg.inference import tta
from robustseg.models.heads.detail import normalize_local_contrast

SETTINGS = TINY_SETTINGS | {"backbone": SHALLOW_VIT}
LINE_SETTINGS = SETTINGS | {"steps": 60, "lr": 0.01, "blur": False, "scale": (1, 1), "resize": None}
TWO_CORES = replace(CPU, flops=6e11)


def draw_lines(seed, size=(48, 48)):
    """Return an image and a mask with dark rows of one pixel."""
    mask = np.zeros(size, np.uint8)
    mask[np.random.default_rng(seed).random(size[0]) < 0.15] = 1
    return make_noise_image(*size, seed) // 16 + np.uint8([180, 60])[mask, None], mask


def make_thickness_stats(*thicknesses, size=(400, 400)):
    by_name = {
        f"class{index}": Thickness(pixels, math.prod(size)) for index, pixels in enumerate(thicknesses)
    }
    stats = make_dataset_stats(image_size=size, class_count=len(by_name))
    return replace(stats, measure_thicknesses=lambda: by_name)


@pytest.fixture(scope="module")
def line_dataset(tmp_path_factory):
    samples = {str(seed): draw_lines(seed) for seed in range(8)}
    data = write_dataset(
        tmp_path_factory.mktemp("lines"),
        {stem: mask for stem, (_, mask) in samples.items()},
        "classes: [a, b]",
    )
    for stem, (rgb, _) in samples.items():
        save_image(data / f"images/train/{stem}.png", rgb)
    return data


@pytest.fixture(scope="module")
def line_run(line_dataset, tmp_path_factory):
    return robustseg.train(line_dataset, tmp_path_factory.mktemp("runs") / "lines", **LINE_SETTINGS)


@pytest.mark.parametrize("options", [{}, {"tile": 96 * 96}, {"flip": True}])
def test_detail_head_resolves_lines_of_one_pixel(options, line_run, monkeypatch):
    monkeypatch.setattr(tta, "_MAX_AVERAGED_PIXELS", 1000)
    model, (rgb, expected) = robustseg.load(line_run, "cpu", "float32", **options), draw_lines(99, (144, 144))
    assert model.metadata.architecture.head == "detail"
    assert model.is_tiled(expected.shape) == ("tile" in options)
    mask = model.predict(rgb)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.8


def test_finetuning_keeps_the_head_of_the_base_model(line_run, line_dataset, day_dataset, tmp_path):
    patch_run = robustseg.train(line_dataset, tmp_path / "patches", **SETTINGS, head="none")
    for base_run, data, expected in ((line_run, day_dataset, "detail"), (patch_run, line_dataset, "patches")):
        run_directory = robustseg.train(
            data, tmp_path / f"from-{expected}", **SETTINGS | {"weights": base_run}
        )
        assert read_model_json(run_directory / "model")["architecture"]["head"] == expected


def test_train_refuses_to_resume_an_automatic_head_as_none(line_run, line_dataset):
    with pytest.raises(robustseg.UserError, match=r"head=detail in run\.json, but head=none was requested"):
        robustseg.train(line_dataset, line_run, **LINE_SETTINGS, head="none")


def test_isw_whitens_the_pixel_branch(line_dataset, tmp_path):
    run_directory = robustseg.train(line_dataset, tmp_path, **SETTINGS, method="isw", mask_after=0.5)
    state = load_file(run_directory / "model/objectives.safetensors")
    [mask] = [tensor for key, tensor in state.items() if key.endswith("mask")]
    assert mask.shape == (32, 32)
    assert 0 < mask.sum() < 32 * 31 / 2


def test_normalize_local_contrast_matches_a_reference():
    image = np.random.default_rng(0).normal(size=(3, 56, 84))

    def compute_local_mean(planes, block):
        means = planes.reshape(len(planes), 56 // block, block, 84 // block, block).mean((2, 4))
        sums, counts = (ndimage.uniform_filter(x, (1, 3, 3), mode="constant") for x in (means, means * 0 + 1))
        return ndimage.zoom(sums / counts, (1, block, block), order=1, mode="nearest", grid_mode=True)

    centered = image - compute_local_mean(image, 7)
    expected = centered / (np.sqrt(compute_local_mean((centered**2).mean(0)[None], 14)) + 0.05)
    np.testing.assert_allclose(
        normalize_local_contrast(torch.tensor(image)[None], 14)[0], expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("thicknesses", "settings", "expected"),
    [
        ((90, 3), {}, ("dinov2-base", "detail")),
        ((90, 6, 2), {}, ("dinov2-base", "detail")),
        ((90, 3), {"minutes": 0.5}, ("dinov2-small", "detail")),
        ((90, 7), {}, ("dinov2-base", None)),
        ((90, 7), {"resize": "none"}, ("dinov2-base", "detail")),
        ((90, 40, 2, 2), {}, ("dinov2-base", None)),
        ((90,), {}, ("dinov2-base", None)),
        ((90, 3), {"head": "none"}, ("dinov2-base", None)),
        ((90, 3), {"backbone": "resnet18"}, ("resnet18", None)),
    ],
)
def test_resolve_config_selects_the_detail_head_for_a_thin_foreground(thicknesses, settings, expected):
    user_config, stats = load_user_config(None, {"minutes": 3} | settings), make_thickness_stats(*thicknesses)
    config = resolve_config(user_config, stats, TWO_CORES)
    assert (config.model.backbone, config.model.head) == expected
    assert config.architecture.head == (expected[1] or config.architecture.head)
    assert (
        resolve_config(pin_capacity_settings(user_config, stats, TWO_CORES), stats, CPU).model == config.model
    )
