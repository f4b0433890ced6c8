"""`Model`, post-processing, the backend wrappers and the PyTorch backend."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inference_support import assert_uses_frozen_statistics
from PIL import Image
from support import make_metadata, make_noise_image, write_random_model
from tiny_backbones import TINY_RESNET
from torch.nn import functional as F

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import draw_scene
from robustseg.inference import model as model_module
from robustseg.inference import postprocess
from robustseg.inference.backends.base import Backend, BackendWrapper
from robustseg.inference.loading import build_model_loader
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction
from robustseg.inference.tiling import build_patch_mosaic, run_sliding_window
from robustseg.models.weights.serialization import load_for_inference, load_segmentor
from robustseg.system.device import DeviceContext

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))
TTA_AND_TILING_OPTIONS = InferenceOptions(scales=[0.5, 1], flip=True, tile=64 * 64)


class IdentityBackend(Backend):
    """Returns each image as the logits of three classes, converted by `convert_array`."""

    runtime, device, precision = "mock", "cpu", "float32"

    def __init__(self, convert_array=np.asarray, max_batch_pixels=0):
        self.convert_array, self.max_batch_pixels = convert_array, max_batch_pixels
        self.batch_sizes = []

    def predict_batch(self, images, output_size):
        self.batch_sizes.append(len(images))
        return [
            Prediction(self.convert_array(np.float32(rgb)), rgb.mean((0, 1)), output_size) for rgb in images
        ]


def build_model(backend, options=None):
    return robustseg.Model(Path("mock"), make_metadata("resnet18"), backend, options)


def assert_prediction_matches_interpolate(coarse_size, size, class_count):
    coarse_logits = torch.randn(class_count, *coarse_size, generator=torch.Generator().manual_seed(0))
    coarse_logits[0, : coarse_size[0] // 2] += 5  # Creates uniform cells in addition to boundary cells.
    expected = F.interpolate(coarse_logits[None], size, mode="bilinear", align_corners=True)[0]
    logits_hwc = coarse_logits.permute(1, 2, 0).contiguous()
    masks = []
    for array in (logits_hwc.numpy(), logits_hwc):
        prediction = Prediction(array, None, size)
        np.testing.assert_allclose(prediction.logits(), expected, atol=2e-4)
        np.testing.assert_allclose(prediction.confidence(), expected.softmax(0).amax(0), atol=2e-4)
        masks.append(prediction.mask())
    for mask in masks:
        assert mask.dtype == np.uint8
        predicted_class_logits = expected.gather(0, torch.from_numpy(mask).long()[None])[0]
        assert (expected.amax(0) - predicted_class_logits).max() < 2e-4


@given(SIZES, SIZES, st.integers(1, 6))
def test_prediction_matches_torch_interpolate(coarse_size, size, class_count):
    assert_prediction_matches_interpolate(coarse_size, size, class_count)


@pytest.mark.parametrize("uses_cpu_chunks", [True, False])
def test_prediction_matches_torch_interpolate_on_a_large_image(uses_cpu_chunks, monkeypatch):
    monkeypatch.setattr(postprocess, "is_on_cpu", lambda array: uses_cpu_chunks)
    assert_prediction_matches_interpolate((40, 30), (1100, 1201), 5)


@pytest.mark.parametrize("size", [(1, 1), (33, 47), (3, 200)])
def test_model_returns_consistent_mask_and_logits_at_the_image_size(trained_model, size):
    rgb = make_noise_image(*size)[:, ::-1]
    logits, mask = trained_model.logits(rgb), trained_model.predict(Image.fromarray(rgb))
    assert (logits.shape, logits.dtype, mask.shape) == ((9, *size), np.float32, size)
    np.testing.assert_array_equal(mask, logits.argmax(0))


def test_predict_stream_batches_images_of_equal_size_and_preserves_order():
    backend = IdentityBackend(max_batch_pixels=3 * 8 * 8)
    images = [make_noise_image(side, side, seed) for seed, side in enumerate([8, 8, 8, 8, 5, 5, 20, 20, 8])]
    results = list(build_model(backend).predict_stream(range(9), images.__getitem__))
    assert backend.batch_sizes == [3, 1, 2, 1, 1, 1]
    assert [index for index, _ in results] == list(range(9))
    for index, prediction in results:
        np.testing.assert_array_equal(prediction.mask(), images[index].argmax(2))


@pytest.mark.parametrize(
    ("options", "expected_batch_sizes"),
    [
        ({}, [4]),
        ({"resize": 128 * 128}, [1] * 4),
        ({"tile": 2 * 64 * 64}, [2, 2]),
        ({"flip": True}, [1] * 8),
    ],
)
def test_predict_stream_limits_the_batch_size_by_the_options(options, expected_batch_sizes):
    backend = IdentityBackend(max_batch_pixels=4 * 64 * 64)
    model = build_model(backend, InferenceOptions(**options))
    list(model.predict_stream(range(4), lambda seed: make_noise_image(64, 64, seed)))
    assert backend.batch_sizes == expected_batch_sizes


def test_load_requires_only_the_weights_and_model_json(trained_run, trained_model, tmp_path):
    for name in ("model.json", "model.safetensors"):
        shutil.copy(trained_run / "model" / name, tmp_path)
    rgb = make_noise_image(20, 30)
    copied_model = robustseg.load(tmp_path, "cpu", "float32")
    np.testing.assert_array_equal(copied_model.logits(rgb), trained_model.logits(rgb))


def test_load_resize_changes_the_input_size_but_not_the_output_size(trained_run, trained_model):
    small_rgb, _ = draw_scene("day", 99, (64, 96))
    large_rgb = small_rgb.repeat(3, 0).repeat(3, 1)
    logits = robustseg.load(trained_run, "cpu", "float32", resize="96x64").logits(large_rgb)
    assert logits.shape == (9, 192, 288)
    corners = np.ix_(range(9), [0, -1], [0, -1])
    np.testing.assert_allclose(logits[corners], trained_model.logits(small_rgb)[corners], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resize": 512}, "^load: resize: 512 is outside"),
        ({"resize": "large"}, "^load: resize is 'large'"),
        ({"tile": "none"}, "^load: tile is 'none'"),
        ({"intensity_range": "9,1"}, "^load: intensity_range: "),
    ],
)
def test_inference_options_name_the_argument_of_an_invalid_value(arguments, message):
    with pytest.raises(UserError, match=message):
        InferenceOptions.from_arguments(**arguments)


def test_build_model_loader_preserves_the_options_through_pickling(trained_run):
    model = robustseg.load(
        trained_run, torch.device("cpu"), resize="none", scales="0.5,1", intensity_range="0,99"
    )
    reloaded = pickle.loads(pickle.dumps(build_model_loader(model)))()
    rgb = make_noise_image(20, 30)
    assert reloaded.input_format == model.input_format
    np.testing.assert_array_equal(reloaded.logits(rgb), model.logits(rgb))


def test_wrappers_give_the_same_prediction_for_numpy_arrays_and_torch_tensors():
    rgb = make_noise_image(90, 140)
    expected, actual = (
        build_model(IdentityBackend(convert_array), TTA_AND_TILING_OPTIONS).scores(rgb)
        for convert_array in (np.asarray, torch.from_numpy)
    )
    np.testing.assert_allclose(actual.logits(), expected.logits(), atol=1e-3)
    np.testing.assert_array_equal(actual.mask(), expected.mask())


@pytest.mark.parametrize("options", [{"scales": [1, 1.5]}, {"tile": 5000}], ids=["tta", "sliding-window"])
def test_wrappers_accumulate_large_logits_on_the_host(options, monkeypatch):
    model = build_model(IdentityBackend(torch.from_numpy), InferenceOptions(**options))
    on_device = model.scores(rgb := make_noise_image(90, 140)).coarse_logits_hwc
    monkeypatch.setattr("robustseg.inference.arrays._MAX_DEVICE_ACCUMULATOR_ELEMENTS", 100)
    on_host = model.scores(rgb).coarse_logits_hwc
    assert (type(on_device), type(on_host)) == (torch.Tensor, np.ndarray)
    np.testing.assert_allclose(on_host, on_device, atol=2e-3)


def test_wrappers_keep_the_logits_on_the_backend_device():
    """A tensor on the meta device has no data, so any copy to the host raises an error."""
    backend = IdentityBackend(lambda logits: torch.from_numpy(logits).to("meta"))
    model = build_model(backend, TTA_AND_TILING_OPTIONS)
    assert model.is_tiled((90, 140))
    assert model.scores(make_noise_image(90, 140)).coarse_logits_hwc.is_meta


@pytest.mark.parametrize("wrapper_index", [0, 1, 2])
def test_backend_wrapper_composes_at_any_position(wrapper_index, monkeypatch):
    class InvertImages(BackendWrapper):
        def predict_batch(self, images, output_size):
            return self.backend.predict_batch([255 - rgb for rgb in images], output_size)

    rgb = make_noise_image(90, 140)
    expected = 255 - build_model(IdentityBackend(), TTA_AND_TILING_OPTIONS).logits(rgb)
    wrappers = list(model_module.WRAPPERS)
    wrappers.insert(wrapper_index, InvertImages)
    monkeypatch.setattr(model_module, "WRAPPERS", wrappers)
    np.testing.assert_allclose(
        build_model(IdentityBackend(), TTA_AND_TILING_OPTIONS).logits(rgb), expected, atol=1
    )


@pytest.mark.parametrize("flip", [False, True])
def test_tta_averages_the_logits_of_all_views(flip, trained_run):
    rgb = make_noise_image(64, 96)
    models = [robustseg.load(trained_run, "cpu", "float32", resize) for resize in (64 * 96, 128 * 192)]
    view_logits = [model.logits(rgb) for model in models]
    if flip:
        view_logits += [model.logits(rgb[:, ::-1])[:, :, ::-1] for model in models]
    tta_model = robustseg.load(trained_run, "cpu", "float32", scales="1, 2", flip=flip)
    np.testing.assert_allclose(tta_model.logits(rgb), np.mean(view_logits, 0), atol=0.02)
    np.testing.assert_array_equal(tta_model.predict(rgb), tta_model.logits(rgb).argmax(0))


def test_tta_options_are_recorded_in_the_evaluation_protocol(trained_run, night_dataset, run_cli, tmp_path):
    arguments, json_path = ("evaluate", trained_run, night_dataset), tmp_path / "evaluation.json"
    _, stdout, _ = run_cli(*arguments, "--scales", "0.75,1", "--flip", "--json", json_path)
    assert "at native size times 0.75, 1, with horizontal flips" in stdout
    protocol = json.loads(json_path.read_text())["protocol"]
    assert (protocol["scales"], protocol["flip"]) == ([0.75, 1], True)
    _, _, stderr = run_cli(*arguments, "--scales", "0,1")
    assert "--scales: scales is '0'" in stderr


@given(st.integers(1, 700), st.integers(1, 700), st.integers(4096, 60_000))
def test_run_sliding_window_preserves_pixel_positions(height, width, max_tile_pixels):
    x_gradient, y_gradient = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    gradients = np.dstack([x_gradient, y_gradient, np.zeros((height, width))])
    rgb = gradients.round().astype(np.uint8)
    pixel_counts = [build_patch_mosaic(rgb, max_tile_pixels)[..., 0].size]

    def compute_logits(tile):
        pixel_counts.append(tile[..., 0].size)
        return tile.astype(np.float32)

    logits = Prediction(
        run_sliding_window(compute_logits, rgb, max_tile_pixels), None, (height, width)
    ).logits()
    # An axis of up to 4 pixels has a single merged logit, which cannot represent a gradient.
    channels = [channel for channel, side in enumerate((width, height)) if side > 4]
    np.testing.assert_allclose(logits[channels], gradients.transpose(2, 0, 1)[channels], atol=1)
    assert max(pixel_counts) <= max_tile_pixels


def test_sliding_window_approximates_the_untiled_mask(tmp_path):
    rgb, _ = draw_scene("day", 99, (448, 896))
    model_directory = write_random_model(tmp_path / "model", backbone="test_resnet", head="light")
    untiled, tiled = (
        robustseg.load(model_directory, "cpu", "float32", tile=tile) for tile in (None, "512x512")
    )
    assert 0.9 < (tiled.predict(rgb) == untiled.predict(rgb)).mean() < 1


def test_sliding_window_images_are_counted_in_the_evaluation(trained_run, trained_model, night_dataset):
    upscaling_model = robustseg.load(trained_run, "cpu", "float32", resize=20_000, tile=16_384)
    assert robustseg.evaluate(upscaling_model, night_dataset).datasets["night"].tiled == 3
    assert robustseg.evaluate(trained_model, night_dataset).datasets["night"].tiled == 0


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_torch_backend_uses_frozen_statistics(precision, trained_run):
    assert_uses_frozen_statistics(robustseg.load(trained_run, "cpu", precision))


def test_torch_backend_in_bfloat16_agrees_with_float32(trained_run, trained_model):
    rgb, _ = draw_scene("day", 99, (96, 144))
    bfloat16_model = robustseg.load(trained_run, "cpu", "bfloat16")
    assert (bfloat16_model.predict(rgb) == trained_model.predict(rgb)).mean() > 0.98


def test_torch_backend_auto_precision_avoids_bfloat16_for_depthwise_convolutions(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    dense_directory = write_random_model(tmp_path / "dense", backbone=TINY_RESNET)
    depthwise_directory = write_random_model(
        tmp_path / "depthwise", backbone="test_efficientnet", head="light"
    )
    assert robustseg.load(dense_directory, "cpu").backend.precision == "bfloat16"
    assert robustseg.load(depthwise_directory, "cpu").backend.precision == "float32"
    assert robustseg.load(depthwise_directory, "cpu", "bfloat16").backend.precision == "bfloat16"


@pytest.mark.parametrize("initial_precision", ["tf32", "ieee"])
def test_torch_backend_disables_tf32_and_restores_the_setting(initial_precision, trained_model, monkeypatch):
    """The setting can be changed without a GPU, so the CUDA branch runs around a network on the CPU."""
    cudnn_conv, observed_precisions = torch.backends.cudnn.conv, []
    cuda_context, disable_tf32 = DeviceContext(torch.device("cuda"), "float32"), DeviceContext.disable_tf32
    monkeypatch.setattr(DeviceContext, "disable_tf32", lambda self: disable_tf32(cuda_context))
    hook = trained_model.backend._segmentor.register_forward_hook(
        lambda *_: observed_precisions.append(cudnn_conv.fp32_precision)
    )
    original_precision, cudnn_conv.fp32_precision = cudnn_conv.fp32_precision, initial_precision
    try:
        assert trained_model.predict(make_noise_image(8, 8)).shape == (8, 8)
        assert (observed_precisions, cudnn_conv.fp32_precision) == (["ieee"], initial_precision)
    finally:
        hook.remove()
        cudnn_conv.fp32_precision = original_precision


@pytest.mark.parametrize(
    ("architecture", "unfolded_norm_count"),
    [
        ({"backbone": TINY_RESNET, "norms": {"stem": "instance"}}, 0),
        ({"backbone": "test_efficientnet", "head": "light"}, 0),
        ({"backbone": "test_vit3", "head": "patches"}, 0),
        (
            {"backbone": "resnetv2_18"},
            8,
        ),  # These norms read a residual sum, or a tensor that a shortcut reads.
    ],
)
def test_load_for_inference_folds_batch_norm_and_preserves_outputs(
    architecture, unfolded_norm_count, tmp_path
):
    model_directory = write_random_model(tmp_path / "model", **architecture)
    metadata = robustseg.load(model_directory, "cpu").metadata
    original, folded = (
        load_segmentor(model_directory, metadata),
        load_for_inference(model_directory, metadata),
    )
    rgb_nhwc, output_names = torch.tensor(draw_scene("day", 50, (70, 90))[0])[None], ["logits", "signature"]
    with torch.no_grad():
        actual, expected = folded(rgb_nhwc, output_names), original(rgb_nhwc, output_names)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
    assert sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules()) == unfolded_norm_count
