"""Images with any number of bands, from the file to training, prediction and export."""

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import TINY_SETTINGS, make_metadata, make_noise_image, read_model_json, save_image, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.dataloading.pooling import scan_datasets
from robustseg.formats.bands import InputFormat
from robustseg.formats.images import list_pages, load_pixels
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.sizes import resize_image
from robustseg.models.segmentor import Segmentor
from robustseg.transforms.corruptions import CORRUPTIONS, apply_corruption
from robustseg.transforms.geometric import apply_random_rotated_crop, apply_random_scaled_crop

SIZE = 48, 64
pytestmark = pytest.mark.filterwarnings("ignore:<tifffile.TiffWriter:DeprecationWarning")

# Each maps an H × W × bands array to the arguments of `tifffile.imwrite`.
LAYOUTS = {
    "interleaved": lambda samples: {"data": samples, "photometric": "minisblack", "planarconfig": "contig"},
    "planar": lambda samples: {
        "data": np.moveaxis(samples, 2, 0),
        "photometric": "minisblack",
        "planarconfig": "separate",
    },
    "default for H × W × bands": lambda samples: {"data": samples},
    "default for bands × H × W": lambda samples: {"data": np.moveaxis(samples, 2, 0)},
    "OME": lambda samples: {"data": np.moveaxis(samples, 2, 0), "ome": True, "photometric": "minisblack"},
}


def write_bands(path, samples, layout="interleaved"):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, **LAYOUTS[layout](samples))
    return path


def draw_bands(seed, band_count=5):
    """Return float noise whose last band alone shows a rectangle, in other units, and its mask."""
    rng, mask = np.random.default_rng(seed), np.zeros(SIZE, np.uint8)
    top, left = rng.integers(4, 20, 2)
    mask[top : top + 24, left : left + 36] = 1
    samples = rng.uniform(0, 4000, (*SIZE, band_count))
    samples[..., -1] = rng.normal(0.6 * mask - 0.3, 0.05)
    return samples.astype(np.float32), mask


def write_band_dataset(directory, band_count=5, layout="interleaved", extra_yaml="", image_count=8):
    for index in range(image_count):
        samples, mask = draw_bands(index, band_count)
        write_bands(directory / f"images/{index}.tif", samples, layout)
        save_image(directory / f"masks/{index}.png", mask)
    write_text(
        directory / "dataset.yaml", f"images: images\nmasks: masks\nclasses: [background, a]\n{extra_yaml}"
    )
    return directory


@pytest.fixture(scope="module")
def band_dataset(tmp_path_factory):
    return write_band_dataset(tmp_path_factory.mktemp("bands"))


@pytest.fixture(scope="module")
def band_run(band_dataset, tmp_path_factory):
    settings = TINY_SETTINGS | {"steps": 40, "lr": 0.01}
    return robustseg.train(band_dataset, tmp_path_factory.mktemp("runs") / "bands", **settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("band_count", [2, 4, 5, 16])
def test_load_pixels_selects_bands_in_every_tiff_layout(layout, band_count, tmp_path):
    rng = np.random.default_rng(band_count)
    samples, order = (
        rng.integers(4096, size=(20, 30, band_count), dtype=np.uint16),
        rng.permutation(band_count),
    )
    input_format = InputFormat((order + 1).tolist(), [IntensityRange(low=0, high=4095, is_fixed=True)])
    pixels = load_pixels(write_bands(tmp_path / "a.tif", samples, layout), input_format)
    np.testing.assert_array_equal(pixels, samples[..., np.resize(order, max(3, band_count))] // 16)


def test_convert_samples_keeps_the_range_of_one_outlying_band_and_not_of_another_sensor():
    samples = np.random.default_rng(0).integers(4096, size=(40, 40, 4), dtype=np.uint16)
    ranges = [IntensityRange(low=0, high=4095, band_index=index) for index in range(4)]
    input_format, bright_samples = InputFormat([1, 2, 3, 4], ranges), samples + np.uint16([0, 0, 0, 5000])
    assert (input_format.convert_samples(bright_samples)[..., 3] == 255).all()
    np.testing.assert_array_equal(input_format.convert_samples(samples * 16 + samples % 16), samples // 16)


@given(channel_count=st.integers(4, 16), seed=st.integers(0, 99), name=st.sampled_from(list(CORRUPTIONS)))
def test_transforms_treat_every_channel_like_an_rgb_channel(channel_count, seed, name):
    gray, mask = make_noise_image(24, 32, seed)[..., :1], np.zeros((24, 32), np.uint8)
    transforms = [
        lambda image: resize_image(image, (13, 17)),
        lambda image: apply_random_scaled_crop(image, mask, 16, (0.6, 1.6), np.random.default_rng(seed))[0],
        lambda image: apply_random_rotated_crop(image, mask, 16, (0.6, 1.6), 90, np.random.default_rng(seed))[
            0
        ],
        lambda image: apply_corruption(image, name, 0.5, seed),
    ]
    for transform in transforms:
        expected = transform(gray.repeat(3, 2)).take(range(channel_count), axis=2, mode="wrap")
        np.testing.assert_allclose(transform(gray.repeat(channel_count, 2)), expected, atol=1)


def test_segmentor_with_more_bands_starts_as_the_rgb_network():
    metadata, images = make_metadata("resnet_tiny"), torch.randint(256, (2, 32, 32, 6), dtype=torch.uint8)
    rgb_network = Segmentor(metadata).eval()
    band_network = Segmentor(metadata.model_copy(update={"bands": [1, 2, 3, 4, 5, 6]})).eval()
    band_network.load_state_dict(rgb_network.state_dict(), strict=False)
    torch.testing.assert_close(band_network(images)["logits"], rgb_network(images[..., :3])["logits"])


def test_train_learns_a_class_that_differs_only_in_the_fifth_band(band_run, band_dataset):
    assert read_model_json(band_run / "model")["bands"] == [1, 2, 3, 4, 5]
    [score] = robustseg.evaluate(band_run, band_dataset).datasets.values()
    assert score.iou["a"] > 80


def test_model_refuses_an_input_that_lacks_its_bands(band_run, trained_model, tmp_path):
    model, samples = robustseg.load(band_run), draw_bands(0)[0]
    with pytest.raises(UserError, match=r"a\.png has 3 bands, but bands 1,2,3,4,5 are required"):
        model.predict(save_image(tmp_path / "a.png", make_noise_image(*SIZE)))
    with pytest.raises(UserError, match="Expected an H × W × bands array"):
        model.predict(np.moveaxis(samples, 2, 0))
    with pytest.raises(UserError, match=r"`bands` selects 3 .* reads bands 1,2,3,4,5"):
        robustseg.load(band_run, bands="3,2,1")
    with pytest.raises(UserError, match="has 5 bands, but a grey or RGB image is required"):
        trained_model.predict(write_bands(tmp_path / "a.tif", samples))


def test_load_bands_renumbers_the_input(band_run, trained_run, trained_model, tmp_path):
    samples, rgb = draw_bands(0)[0], make_noise_image(*SIZE)
    expected = robustseg.load(band_run).logits(samples)
    np.testing.assert_array_equal(
        robustseg.load(band_run, bands="5,4,3,2,1").logits(samples[..., ::-1]), expected
    )
    path = write_bands(tmp_path / "a.tif", np.dstack([rgb[..., ::-1], rgb[..., :2]]))
    rgb_model = robustseg.load(trained_run, "cpu", "float32", bands=[3, 2, 1])
    np.testing.assert_array_equal(rgb_model.logits(path), trained_model.logits(rgb))


def test_predict_reads_pages_as_bands_and_writes_rgb_overlays(band_run, tmp_path):
    samples = draw_bands(20)[0]
    path = write_bands(tmp_path / "a.tif", samples, "default for bands × H × W")
    mask_paths = robustseg.predict(band_run, path, tmp_path / "out", formats="labelme")
    np.testing.assert_array_equal(Image.open(mask_paths[path]), robustseg.load(band_run).predict(samples))
    assert Image.open(tmp_path / "out/overlays/a.jpg").mode == "RGB"


@pytest.mark.usefixtures("_cached_onnx_registry")
def test_export_selects_and_scales_the_bands_in_the_graph(band_run, tmp_path):
    model, samples = (
        robustseg.load(band_run, bands=[6, 5, 4, 3, 2]),
        draw_bands(20, 6)[0][..., [0, 5, 4, 3, 2, 1]],
    )
    file = robustseg.export(model, tmp_path / "a.onnx").file
    [[mask]] = onnxruntime.InferenceSession(file).run(["mask"], {"image": samples[None]})
    assert 0.1 < mask.mean() < 0.9
    assert (mask == model.predict(samples)).mean() > 0.99
    assert (mask == robustseg.load(file).predict(samples)).mean() > 0.99


def test_distill_inherits_the_bands_of_the_teacher(band_run, tmp_path):
    data = write_band_dataset(tmp_path / "data", band_count=7)
    settings = TINY_SETTINGS | {"steps": 2, "consistency_weight": 1}
    run = robustseg.distill(band_run, data, tmp_path / "run", None, unlabelled=data / "images", **settings)
    assert read_model_json(run / "model")["bands"] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("is_transparency", "expected_bands"), [(True, None), (False, [1, 2, 3, 4])])
def test_scan_datasets_reads_a_band_flagged_as_alpha_unless_it_is_transparency(
    is_transparency, expected_bands, tmp_path
):
    write_band_dataset(tmp_path, image_count=3)
    for path in (tmp_path / "images").iterdir():
        samples = np.dstack([make_noise_image(*SIZE, seed) for seed in range(2)])[..., :4]
        if is_transparency:
            samples[..., 3] = 255 * (samples[..., 3] > 200)
        tifffile.imwrite(path, samples, photometric="rgb", extrasamples=["unassalpha"])
    assert scan_datasets([Dataset(tmp_path)]).input_format.bands == expected_bands


def test_scan_datasets_names_images_with_different_band_counts(tmp_path):
    write_bands(write_band_dataset(tmp_path / "a") / "images/3.tif", draw_bands(0, 6)[0])
    with pytest.raises(UserError, match=r"different numbers of bands: .* has 5, .*3\.tif has 6"):
        scan_datasets([Dataset(tmp_path / "a")])
    sources = [Dataset(write_band_dataset(tmp_path / str(count), count, image_count=3)) for count in (4, 6)]
    with pytest.raises(UserError, match="4 has bands 1,2,3,4, but 6 has bands 1,2,3,4,5,6"):
        scan_datasets(sources)


@pytest.mark.parametrize(
    ("bands", "message"),
    [("[0, 1]", "numbered from 1"), ("[2, 2]", "twice"), ("[9]", "has 5 bands, but band 9")],
)
def test_scan_datasets_rejects_invalid_bands(bands, message, tmp_path):
    with pytest.raises(UserError, match=message):
        scan_datasets([Dataset(write_band_dataset(tmp_path, extra_yaml=f"bands: {bands}", image_count=3))])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_init_drafts_the_bands(layout, tmp_path):
    (write_band_dataset(tmp_path, layout=layout) / "dataset.yaml").unlink()
    assert robustseg.init(tmp_path).summary.startswith("8 samples")
    assert bool(Dataset(tmp_path).bands) == (layout == "default for bands × H × W")
    result = robustseg.check(tmp_path)
    assert (result.errors, result.input_format.bands) == ([], [1, 2, 3, 4, 5])


def test_load_bands_take_precedence_over_the_data_set(band_run, band_dataset, tmp_path):
    reordered = write_band_dataset(tmp_path / "a", extra_yaml="bands: [5, 4, 3, 2, 1]")
    [expected], [actual], [overridden] = (
        robustseg.evaluate(robustseg.load(band_run, bands=bands), data).datasets.values()
        for data, bands in [(band_dataset, None), (reordered, "1,2,3,4,5"), (reordered, None)]
    )
    assert expected.iou == actual.iou != overridden.iou


def test_load_pixels_reads_hyperstack_channels_and_many_bands(tmp_path):
    samples = np.random.default_rng(0).integers(256, size=(90, 100, 20), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", samples)
    np.testing.assert_array_equal(
        load_pixels(tmp_path / "a.tif", InputFormat([20, 2, 1])), samples[..., [19, 1, 0]]
    )
    planes = np.moveaxis(samples, 2, 0).reshape(4, 5, 90, 100)
    tifffile.imwrite(tmp_path / "b.tif", planes, imagej=True, metadata={"axes": "ZCYX", "mode": "grayscale"})
    pages = list_pages(tmp_path / "b.tif")
    np.testing.assert_array_equal(np.dstack([page.decode([1, 2, 3, 4, 5]) for page in pages]), samples)
