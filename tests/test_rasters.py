"""GeoTIFF output, and rasters that are read by windows. The size limits are lowered to keep files small."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from support import TINY_SETTINGS, make_noise_image, make_stub_model, read_model_json, save_image, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.dataloading.pooling import scan_datasets
from robustseg.formats import rasters, tiff
from robustseg.formats.sizes import get_size
from robustseg.training.distillation_inputs import read_unlabelled_samples

CRS, TRANSFORM = "EPSG:32633", rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000)
SIZE = 300, 410

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture
def _low_limits(monkeypatch):
    """Make an image of SIZE a raster that cannot be decoded whole."""
    monkeypatch.setattr(tiff, "MAX_UNSPLIT_PIXELS", 20_000)
    monkeypatch.setattr(tiff, "MAX_PIXELS", 50_000)
    monkeypatch.setattr(rasters, "_WINDOW_SIDE", 64)


def write_raster(path, samples, colormap=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    planes = np.moveaxis(np.atleast_3d(samples), 2, 0)
    profile = dict(zip(("count", "height", "width"), planes.shape, strict=True), dtype=planes.dtype)
    with rasterio.open(
        path, "w", "GTiff", **profile, **{"crs": CRS, "transform": TRANSFORM} | options
    ) as file:
        file.write(planes)
        if colormap:
            file.write_colormap(1, colormap)
    return path


def make_threshold_model():
    model = make_stub_model(["dark", "bright"], lambda rgb: rgb[..., 0] > 127)
    return robustseg.Model(
        model.path, model.metadata, model.backend, model.options.model_copy(update={"tile": 1 << 22})
    )


def draw_mask():
    return np.uint8(np.add.outer(np.arange(SIZE[0]) // 37, np.arange(SIZE[1]) // 150) % 2)


@given(height=st.integers(1, 3000), width=st.integers(1, 3000))
def test_get_window_covers_each_pixel_once(height, width):
    counts = np.zeros((height, width), np.uint8)
    for index in range(np.prod(rasters.count_windows((height, width)))):
        counts[rasters.get_window((height, width), index)] += 1
    assert (counts == 1).all()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("sample_type", "factor", "no_data", "options"),
    [
        ("uint8", 1, 0, {"nodata": 0, "tiled": True}),
        ("uint16", 16, 65535, {"nodata": 65535, "compress": "lzw"}),
        ("float32", 1 / 255, np.nan, {"interleave": "band"}),
    ],
)
def test_predict_geotiff_keeps_the_georeferencing_and_the_no_data_area(
    is_streamed, sample_type, factor, no_data, options, request, tmp_path
):
    if is_streamed:
        request.getfixturevalue("_low_limits")
    rgb = np.maximum(make_noise_image(*SIZE), 1)
    rgb[100:, 200:] = rgb[100:, 200:] // 8 + 1  # A range of its own would brighten the last tile.
    samples, expected = (rgb * float(factor)).astype(sample_type), np.uint8(rgb[..., 0] > 127)
    samples[:270, :260], expected[:270, :260] = no_data, 255
    path = write_raster(tmp_path / "scene.tif", samples, **options)
    mask_paths = robustseg.predict(make_threshold_model(), path, tmp_path / "out", formats="geotiff")
    assert mask_paths[path].suffix == (".tif" if is_streamed else ".png")
    with rasterio.open(tmp_path / "out/geotiff/scene.tif") as file:
        assert (file.crs, file.transform, file.nodata, file.block_shapes) == (
            CRS,
            TRANSFORM,
            255,
            [(256, 256)],
        )
        np.testing.assert_array_equal(file.read(1), expected)
    assert Image.open(tmp_path / "out/overlays/scene.jpg").size == SIZE[::-1]


def test_predict_geotiff_keeps_ground_control_points_and_accepts_plain_images(tmp_path):
    points = [
        GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in [(0, 0), (0, 9), (9, 0)]
    ]
    write_raster(tmp_path / "in/a.tif", make_noise_image(20, 30), transform=None, gcps=points)
    save_image(tmp_path / "in/b.bmp", make_noise_image(20, 30))
    robustseg.predict(make_threshold_model(), tmp_path / "in", tmp_path / "out", formats="geotiff")
    with (
        rasterio.open(tmp_path / "out/geotiff/a.tif") as first,
        rasterio.open(tmp_path / "out/geotiff/b.tif") as second,
    ):
        assert [(point.x, point.y) for point in first.gcps[0]] == [(10, 50), (19, 50), (10, 41)]
        assert (first.gcps[1], second.crs) == (CRS, None)
        np.testing.assert_array_equal(first.read(), second.read())


@pytest.mark.usefixtures("_low_limits")
def test_predict_raster_resumes_keeps_edits_and_refuses_other_formats(tmp_path):
    path, model = write_raster(tmp_path / "a.tif", make_noise_image(*SIZE)), make_threshold_model()
    mask_path = robustseg.predict(model, path, tmp_path / "out")[path]
    modification_time = mask_path.stat().st_mtime_ns
    robustseg.predict(model, path, tmp_path / "out")
    assert mask_path.stat().st_mtime_ns == modification_time
    edited_content = write_raster(mask_path, draw_mask()).read_bytes()
    (tmp_path / "out/overlays/a.jpg").unlink()
    robustseg.predict(model, path, tmp_path / "out")
    assert mask_path.read_bytes() == edited_content
    with pytest.raises(UserError, match="its only result is a GeoTIFF mask"):
        robustseg.predict(model, path, tmp_path / "other", formats="coco")


@pytest.mark.usefixtures("_low_limits")
def test_predict_truncated_raster_is_reported_and_leaves_no_mask(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise_image(*SIZE), tiled=True)
    path.write_bytes(path.read_bytes()[:-200_000])
    with pytest.raises(UserError, match=r"a\.tif cannot be read"):
        robustseg.predict(make_threshold_model(), path, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.tif"))


@pytest.mark.usefixtures("_low_limits")
@pytest.mark.parametrize(
    ("mask_options", "classes"),
    [
        ({}, "[a, b]"),
        ({"nbits": 1}, "[a, b]"),
        ({"colormap": {0: (9, 9, 9), 1: (200, 0, 0)}}, "[a, b]"),
        ({"colormap": {0: (9, 9, 9), 1: (200, 0, 0)}}, "{a: '#090909', b: '#c80000'}"),
    ],
)
def test_dataset_windows_reassemble_the_raster_and_its_mask(mask_options, classes, tmp_path):
    rgb, mask = make_noise_image(*SIZE), draw_mask()
    write_raster(tmp_path / "images/a.tif", rgb, tiled=True)
    write_raster(tmp_path / "masks/a.tif", mask, **mask_options)
    dataset = Dataset(
        write_text(tmp_path / "dataset.yaml", f"images: images\nmasks: masks\nclasses: {classes}")
    )
    train_samples, val_samples = (dataset.list_samples(split) for split in ("train", "val"))
    assert (len(train_samples), len(val_samples)) == (24, 6)
    windows = [np.dstack(sample.read()) for sample in train_samples + val_samples]
    rows = [np.hstack(windows[start : start + 6]) for start in range(0, 30, 6)]
    np.testing.assert_array_equal(np.vstack(rows), np.dstack([rgb, mask]))


@pytest.mark.usefixtures("_low_limits")
def test_dataset_reads_a_raster_whole_if_its_mask_has_no_windows(tmp_path):
    write_raster(tmp_path / "images/a.tif", make_noise_image(150, 200))
    save_image(tmp_path / "masks/a.png", np.zeros((150, 200), np.uint8))
    dataset = Dataset(write_text(tmp_path / "dataset.yaml", "images: images\nmasks: masks\nclasses: [a, b]"))
    [sample] = dataset.list_samples("all")
    assert get_size(sample.read()[0]) == (150, 200)
    with pytest.raises(UserError, match="too many to decode at once"):
        replace(sample, image=write_raster(tmp_path / "b.tif", make_noise_image(*SIZE))).read()


@pytest.mark.usefixtures("_low_limits")
def test_train_on_a_raster_predicts_it_at_the_training_scale(tmp_path):
    mask, rng = draw_mask(), np.random.default_rng(0)
    samples = rng.normal(1000 + mask[..., None] * [0, 0, 0, 0, 1500], 150).astype(np.uint16)
    path = write_raster(tmp_path / "data/images/a.tif", samples, tiled=True)
    write_raster(tmp_path / "data/masks/a.tif", mask)
    robustseg.init(tmp_path / "data")
    run = robustseg.train(tmp_path / "data", tmp_path / "run", **TINY_SETTINGS | {"steps": 40, "lr": 0.01})
    assert read_model_json(run / "model")["scale"]["has_fixed_pitch"]
    assert next(iter(robustseg.evaluate(run, tmp_path / "data").datasets.values())).images == 6
    with rasterio.open(robustseg.predict(run, path, tmp_path / "out")[path]) as file:
        assert (file.read(1) == mask).mean() > 0.9


@pytest.mark.usefixtures("_low_limits")
@pytest.mark.parametrize("no_data", [None, 0])
def test_dataset_windows_of_a_sparse_raster_share_one_range(no_data, tmp_path):
    samples = np.zeros((*SIZE, 3), np.uint16)
    samples[125:175, :200] = np.random.default_rng(0).integers(1, 16384, (50, 200, 3))
    samples[125:175, 200:] = np.random.default_rng(0).integers(1, 900, (50, 210, 3))
    write_raster(tmp_path / "images/a.tif", samples, nodata=no_data)
    write_raster(tmp_path / "masks/a.tif", draw_mask())
    dataset = Dataset(write_text(tmp_path / "dataset.yaml", "images: images\nmasks: masks\nclasses: [a, b]"))
    row = np.hstack([np.dstack(sample.read()) for sample in dataset.list_samples("all")[12:18]])
    np.testing.assert_array_equal(row[..., :3], samples[120:180] // 64)
    assert (row[:5, :, 3] == 255).all() == (no_data == 0)
    assert robustseg.check(tmp_path).splits["train"].images == 6


@pytest.mark.usefixtures("_low_limits")
def test_evaluate_keeps_a_raster_whole_for_a_model_that_resizes_scenes(tmp_path):
    write_raster(tmp_path / "images/val/a.tif", make_noise_image(150, 200))
    write_raster(tmp_path / "masks/val/a.tif", draw_mask()[:150, :200], {0: (0, 0, 0), 1: (9, 9, 200)})
    write_text(
        tmp_path / "dataset.yaml", "images: images/{split}\nmasks: masks/{split}\nclasses: [dark, bright]"
    )
    model = make_threshold_model()
    resizing_model = robustseg.Model(
        model.path, model.metadata.model_copy(update={"resize": 30_000}), model.backend
    )
    [split_score], [whole_score] = (
        robustseg.evaluate(item, tmp_path).datasets.values() for item in (model, resizing_model)
    )
    assert (split_score.images, whole_score.images) == (6, 1)
    assert split_score.iou == whole_score.iou


@pytest.mark.parametrize("axis", [0, 2])
def test_predict_geotiff_no_data_needs_nan_in_every_band(axis, tmp_path):
    samples = np.random.default_rng(0).random((30, 40, 5), np.float32)
    samples[:10], samples[20:, :, 0] = np.nan, np.nan
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(samples, 2, axis))
    model = make_threshold_model()
    model = robustseg.Model(
        model.path, model.metadata.model_copy(update={"bands": [1, 2, 3, 4, 5]}), model.backend
    )
    robustseg.predict(model, tmp_path / "a.tif", tmp_path / "out", formats="geotiff")
    assert (tifffile.imread(tmp_path / "out/geotiff/a.tif") == 255).sum(1).tolist() == [40] * 10 + [0] * 20


def test_unlabelled_images_of_a_georeferenced_source_keep_its_scale(tmp_path):
    for index in range(3):
        write_raster(tmp_path / f"data/images/{index}.tif", make_noise_image(40, 40, index))
        write_raster(tmp_path / f"data/masks/{index}.tif", draw_mask()[:40, :40])
    write_raster(tmp_path / "scenes/a.tif", make_noise_image(200, 120))
    config_path = write_text(tmp_path / "data/dataset.yaml", "images: images\nmasks: masks\nclasses: [a, b]")
    dataset = scan_datasets([Dataset(config_path)])
    [sample] = read_unlabelled_samples(str(tmp_path / "scenes"), dataset)
    assert get_size(dataset.create_cache(80 * 80).read_sample(sample)[0]) == (400, 240)
