"""Images with more than 8 bits: decoding, the intensity range, and its use by models."""

import cv2
import numpy as np
import onnx
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TINY_SETTINGS, make_metadata, read_model_json, save_image

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import draw_scene
from robustseg.deploy.onnx_wrapper import wrap_network
from robustseg.formats.bands import InputFormat
from robustseg.formats.images import load_pixels, read_image
from robustseg.formats.intensity import IntensityRange, fit_intensity_range, measure_intensity
from robustseg.inference.backends.sessions import open_session

RGB = draw_scene("day", 0, (48, 72))[0]
RANGE_12_BIT = IntensityRange(low=0, high=4095, sample_type="uint16")
SETTINGS = TINY_SETTINGS | {"backbone": "test_efficientnet", "head": "light", "steps": 2, "crop": 32}


def add_low_bits(levels, depth):
    """Return the 8-bit `levels` extended to `depth` bits, with random low bits as sensor noise."""
    low_bits = np.random.default_rng(0).integers(1 << (depth - 8), size=levels.shape)
    return (levels.astype(np.uint16) << (depth - 8) | low_bits).astype(np.uint16)


def write_thermal_dataset(directory, extra_yaml=""):
    """Write a dataset set whose samples span 29,000 to about 31,000, with `extra_yaml` in dataset.yaml."""
    for index in range(5):
        rgb, mask = draw_scene("day", index, (32, 48))
        save_image(directory / f"images/{index}.png", 29_000 + add_low_bits(rgb[..., 1], 11))
        save_image(directory / f"masks/{index}.png", (mask == 0).astype(np.uint8))
    (directory / "dataset.yaml").write_text(
        f"images: images\nmasks: masks\nclasses: [ground, sky]\n{extra_yaml}"
    )
    return directory


@given(
    depth=st.integers(9, 16),
    brightness=st.floats(0.15, 1),
    is_shifted=st.booleans(),
    ranges=st.sampled_from([[], [RANGE_12_BIT]]),
)
def test_load_pixels_restores_an_8_bit_image_from_any_depth(depth, brightness, is_shifted, ranges):
    rgb = (RGB * brightness).astype(np.uint8)
    factor = 2 ** (depth - 8) if is_shifted else (2**depth - 1) / 255
    np.testing.assert_array_equal(
        load_pixels(np.rint(rgb * float(factor)).astype(np.uint16), InputFormat(None, ranges)), rgb
    )


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
def test_load_pixels_infers_the_depth_of_sensor_data_despite_a_hot_pixel(depth):
    samples, expected = add_low_bits(RGB, depth), RGB.copy()
    samples[0, 0, 0], expected[0, 0, 0] = 65_534, 255
    np.testing.assert_array_equal(load_pixels(samples), expected)


@pytest.mark.parametrize("full_scale", [1, 255])
def test_load_pixels_restores_float_samples(full_scale):
    np.testing.assert_array_equal(
        load_pixels(np.float32(RGB / 255 * full_scale), InputFormat(None, [RANGE_12_BIT][: full_scale == 1])),
        RGB,
    )


@pytest.mark.parametrize(
    ("sample_type", "offset", "gain", "no_data"),
    [
        ("uint16", 29_000, 3, 0),
        ("int16", -1000, 7, -32768),
        ("float32", 280, 0.1, np.nan),
        ("float64", -2, 0.01, -9999),
    ],
)
def test_load_pixels_stretches_a_narrow_or_signed_range(sample_type, offset, gain, no_data):
    gray = RGB[..., 1].astype(float)
    samples = (offset + gain * gray).astype(sample_type)
    samples[:4] = no_data
    levels = load_pixels(samples)[..., 0]
    assert not levels[:4].any()
    assert np.ptp(levels[4:]) == 255
    assert np.corrcoef(levels[4:].ravel(), gray[4:].ravel())[0, 1] > 0.999


@pytest.mark.parametrize("divisor", [5, 20])
def test_stored_range_keeps_a_dark_frame_dark(divisor):
    np.testing.assert_array_equal(
        load_pixels(add_low_bits(RGB // divisor, 12), InputFormat(None, [RANGE_12_BIT])), RGB // divisor
    )


@pytest.mark.parametrize(("stored_high", "depth"), [(4095, 16), (4095, 14), (65_535, 12), (65_535, 10)])
def test_stored_range_is_not_applied_to_another_depth(stored_high, depth):
    np.testing.assert_array_equal(
        load_pixels(add_low_bits(RGB, depth), InputFormat(None, [IntensityRange(low=0, high=stored_high)])),
        RGB,
    )


@pytest.mark.parametrize(
    ("sample_type", "offset", "fill_value"),
    [
        ("float32", 295, -3.4e38),
        ("float32", 295, 9.96921e36),
        ("float32", 2950, 0),
        ("int16", 1000, -32767),
        ("uint16", 7000, 16383),
    ],
)
def test_intensity_stats_exclude_an_isolated_fill_value(sample_type, offset, fill_value):
    samples = (RGB.astype(int) + offset).astype(sample_type)
    samples[:6] = fill_value
    stats = measure_intensity(samples)
    assert offset <= stats.low < stats.high <= offset + 255


def test_fit_intensity_range_ignores_a_blank_frame():
    frame = 29_000 + add_low_bits(RGB, 9)
    stats = [measure_intensity(samples) for samples in (frame, 0 * frame)]
    assert fit_intensity_range(stats) == fit_intensity_range(stats[:1])


def test_stored_range_is_not_applied_to_a_frame_that_it_would_saturate():
    levels = load_pixels(
        29_450 + add_low_bits(RGB, 9), InputFormat(None, [IntensityRange(low=29_000, high=29_548)])
    )
    assert np.corrcoef(levels.ravel(), RGB.ravel())[0, 1] > 0.999


def test_load_pixels_keeps_the_bit_depth_of_an_opened_png(tmp_path):
    cv2.imwrite(tmp_path / "a.png", add_low_bits(RGB, 12)[..., ::-1])
    with Image.open(tmp_path / "a.png") as image:
        np.testing.assert_array_equal(load_pixels(image), RGB)


def test_check_warns_about_low_contrast_from_per_image_offsets(tmp_path):
    write_thermal_dataset(tmp_path)
    for index in range(5):
        save_image(
            tmp_path / f"images/{index}.png", 20_000 + 3000 * index + add_low_bits(RGB[:32, :48, 1], 8)
        )
    assert any("of the 256 levels" in warning for warning in robustseg.check(tmp_path).warnings)


def test_fine_tuning_inherits_a_fixed_range_and_pooling_rejects_fixed_with_measured(tmp_path):
    fixed_dataset = write_thermal_dataset(tmp_path / "a", "intensity_range: [28000, 32000]")
    base_run, measured_dataset = (
        robustseg.train(fixed_dataset, tmp_path / "base", **SETTINGS),
        write_thermal_dataset(tmp_path / "b"),
    )
    run = robustseg.train(measured_dataset, tmp_path / "run", **SETTINGS | {"weights": base_run})
    assert (
        read_model_json(run / "model")["intensity_ranges"]
        == read_model_json(base_run / "model")["intensity_ranges"]
    )
    with pytest.raises(UserError, match="sets intensity_range"):
        robustseg.train([fixed_dataset, measured_dataset], tmp_path / "pooled", **SETTINGS)


def test_fit_intensity_range_ignores_one_outlier_image():
    images = [add_low_bits(RGB, 12)] * 60 + [add_low_bits(RGB, 16)]
    assert fit_intensity_range([measure_intensity(image) for image in images]) == RANGE_12_BIT


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb"},
        {"photometric": "rgb", "compression": "lzw", "byteorder": ">"},
        {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16)},
        {"photometric": "rgb", "planarconfig": "separate"},
    ],
)
def test_read_image_decodes_12_bit_color_tiffs(options, tmp_path):
    samples = add_low_bits(RGB, 12)
    is_planar = options.get("planarconfig") == "separate"
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(samples, 2, 0) if is_planar else samples, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("suffix", ["png", "ppm", "jp2"])
def test_read_image_decodes_12_bit_color_in_other_formats(suffix, tmp_path):
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == "jp2")
    cv2.imwrite(tmp_path / f"a.{suffix}", add_low_bits(RGB, 12)[..., ::-1], lossless)
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), RGB)


def test_check_prints_the_measured_or_the_fixed_range(run_cli, tmp_path):
    [measured] = robustseg.check(write_thermal_dataset(tmp_path / "a")).input_format.intensity_ranges
    assert 29_000 < measured.low < 29_400 < 30_600 < measured.high < 31_048
    fixed_dataset = write_thermal_dataset(tmp_path / "b", "intensity_range: [28000, 32000]")
    assert "Intensity range: 28000 to 32000" in run_cli("check", fixed_dataset)[1]


@pytest.mark.parametrize(("value", "message"), [("[5, 5]", "less than"), ("4095", "two sample values")])
def test_dataset_config_rejects_an_invalid_intensity_range(value, message, tmp_path):
    with pytest.raises(UserError, match=message):
        robustseg.check(write_thermal_dataset(tmp_path, f"intensity_range: {value}"))


def test_model_applies_its_training_range_in_predict_and_evaluate(tmp_path):
    dataset = write_thermal_dataset(tmp_path / "source")
    model = robustseg.load(robustseg.train(dataset, tmp_path / "run", **SETTINGS), "cpu", "float32")
    (stored_range,) = read_model_json(model.path)["intensity_ranges"]
    samples = 29_300 + add_low_bits(RGB[..., 1], 9)  # This image's range is a quarter of the training set's.
    levels = np.floor(
        256 * (samples - stored_range["low"]) / (stored_range["high"] - stored_range["low"] + 1)
    ).clip(0, 255)
    expected = model.logits(Image.fromarray(levels.astype(np.uint8)))
    path = save_image(tmp_path / "target/images/a.png", samples)
    np.testing.assert_array_equal(model.logits(path), expected)
    assert not np.allclose(model.logits(load_pixels(samples)), expected)

    batches, run_backend = [], model.backend.predict_batch
    model.backend.predict_batch = lambda images, size: (
        batches.append(np.stack(images)) or run_backend(images, size)
    )
    save_image(tmp_path / "target/masks/a.png", np.zeros(samples.shape, np.uint8))
    (tmp_path / "target/dataset.yaml").write_text((dataset / "dataset.yaml").read_text())
    model.predict(path)
    robustseg.evaluate(model, tmp_path / "target", split="all")
    robustseg.predict(model, path, tmp_path / "out")
    assert len(batches) == 3
    assert all((images == batches[0]).all() for images in batches)


@pytest.mark.parametrize(("sample_type", "channel_count"), [("uint16", 1), ("int16", 3), ("float32", 3)])
def test_exported_graph_maps_raw_samples_as_the_library_does(sample_type, channel_count):
    network = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        network (uint8[n, h, w, 3] working) => (float[n, h, w, 3] logits) { logits = Cast<to=1>(working) }""")
    fixed_range = IntensityRange(low=300, high=2900, sample_type=sample_type, is_fixed=True)
    graph = wrap_network(
        network, make_metadata("resnet18").model_copy(update={"intensity_ranges": [fixed_range]})
    )
    samples = add_low_bits(RGB, 12)[..., :channel_count].astype(sample_type)
    if sample_type == "float32":
        samples[0] = np.nan
    _, levels = open_session(graph.SerializeToString(), "onnxruntime", "cpu").run(samples[None])
    np.testing.assert_array_equal(levels[0], load_pixels(samples, InputFormat(None, [fixed_range])))
