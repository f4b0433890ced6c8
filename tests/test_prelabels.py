"""The polygons that `predict` writes for labelling tools."""

import base64
import io
import json
import shutil
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from matplotlib.path import Path as PolygonPath
from PIL import Image
from scipy.ndimage import gaussian_filter
from support import make_noise_image, make_stub_model, save_image, snapshot_directory, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.data.samples import count_model_labelled
from robustseg.formats.polygon_tracing import trace_polygons

CLASSES = ["background", "cell", 'wall <&> "é"']
ROWS, COLUMNS = np.mgrid[:96, :128]
MASK = np.zeros((96, 128), np.uint8)
MASK[np.hypot(COLUMNS - 44, ROWS - 48) < 40] = 1
MASK[np.hypot(COLUMNS - 44, ROWS - 32) < 12] = 0
MASK[56:72, 30:56], MASK[:, 110:] = 2, 2
MASK[76:78, 44:46] = 0
OUTPUT_PATHS = {
    "labelme": ["labelme"],
    "yolo": ["labels", "data.yaml"],
    "cvat": ["cvat.xml"],
    "label-studio": ["label-studio.json"],
}


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


def fill_pixel_centers(points, size):
    centers = np.mgrid[: size[0], : size[1]][::-1].reshape(2, -1).T + 0.5
    return PolygonPath(points).contains_points(centers).reshape(size)


def fill_with_outline(points, size):
    return cv2.fillPoly(np.zeros(size, np.uint8), [points.astype(np.int32)], 1) > 0


@pytest.fixture
def images(tmp_path):
    for seed, name in enumerate(["a b.png", "site/é.png"]):
        save_image(tmp_path / "data/images" / name, make_noise_image(*MASK.shape, seed))
    return tmp_path / "data/images"


def predict(images, formats, mask=MASK, classes=CLASSES, **options):
    output_directory = images.parents[1] / "out"
    robustseg.predict(make_stub_model(classes, mask), images, output_directory, formats=formats, **options)
    return output_directory


@pytest.mark.parametrize("fill", [fill_pixel_centers, fill_with_outline])
def test_trace_polygons_simplifies_and_keeps_holes(fill):
    ((_, points),) = trace_polygons(MASK, [1])
    pixels = fill(points, MASK.shape)
    assert compute_iou(pixels, MASK == 1) >= 0.97
    for hole in (pixels[24:41, 44], pixels[57:71, 31:55], pixels[76:78, 44:46]):
        assert not hole.any()
    contours, _ = cv2.findContours(np.uint8(MASK == 1), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    assert len(points) < sum(map(len, contours)) / 4


@pytest.mark.parametrize("sigma", [0, 1, 3])
def test_trace_polygons_reproduces_irregular_regions(sigma):
    mask = np.uint8(gaussian_filter(np.random.default_rng(0).normal(size=(40, 56)), sigma) > -0.03)
    pixels = np.any(
        [fill_pixel_centers(points, mask.shape) for _, points in trace_polygons(mask, [1])], axis=0
    )
    assert compute_iou(pixels, mask == 1) >= 0.97


@pytest.mark.parametrize("format_name", OUTPUT_PATHS)
def test_predict_writes_polygons_that_init_reads(format_name, images):
    output_directory, root = predict(images, format_name), images.parent
    for name in OUTPUT_PATHS[format_name]:
        shutil.move(output_directory / name, root)
    robustseg.init(root)
    dataset = Dataset(root)
    samples = dataset.list_samples("all")
    assert (dataset.config.annotation_format, dataset.classes, len(samples)) == (format_name, CLASSES, 2)
    for sample in samples:
        assert min(compute_iou(sample.read()[1] == index, index == MASK) for index in range(3)) >= 0.97
    if format_name != "yolo":
        assert count_model_labelled(samples) == 2
        path = samples[0].annotation.file
        write_text(path, path.read_text().replace('"cell"', '"nucleus"', 1))
        assert count_model_labelled(Dataset(root).list_samples("all")) == 1


def test_predict_writes_what_each_tool_requires(images):
    output_directory = predict(images, list(OUTPUT_PATHS))
    content = json.loads((output_directory / "labelme/site/é.json").read_text())
    assert Image.open(io.BytesIO(base64.b64decode(content["imageData"]))).size == (128, 96)
    assert yaml.safe_load((output_directory / "data.yaml").read_text())["names"] == dict(
        enumerate(CLASSES[1:])
    )

    root = ElementTree.parse(output_directory / "cvat.xml").getroot()
    assert [name.text for name in root.iterfind("meta/task/labels/label/name")] == CLASSES[1:]
    assert [(image.get("id"), image.get("name")) for image in root.iter("image")] == [
        ("0", "a b.png"),
        ("1", "site/é.png"),
    ]

    task = json.loads((output_directory / "label-studio.json").read_text())[0]
    assert task["data"] == {"image": "/data/local-files/?d=images/a%20b.png"}
    result = task["predictions"][0]["result"][0]
    control = ElementTree.parse(output_directory / "label-studio.xml").find("PolygonLabels")
    assert (result["from_name"], result["to_name"]) == (control.get("name"), control.get("toName"))

    for name in ("labelme/a b.json", "data.yaml", "cvat.xml", "label-studio.json"):
        assert "Model-labelled by robustseg" in (output_directory / name).read_text()


def test_predict_resumes_without_inference(images):
    output_directory = predict(images, list(OUTPUT_PATHS), mask=np.zeros_like(MASK))
    expected = snapshot_directory(output_directory)
    predict(images, list(OUTPUT_PATHS), mask=lambda rgb: pytest.fail("A result was predicted again."))
    assert snapshot_directory(output_directory) == expected


@pytest.mark.parametrize(
    ("format_name", "filename", "original", "edited"),
    [
        ("labelme", "labelme/a b.json", '"cell"', '"edited"'),
        ("yolo", "labels/a b.txt", "0 ", "777 "),
        ("yolo", "data.yaml", "val: images", "val: edited"),
        ("cvat", "cvat.xml", 'label="cell"', 'label="edited"'),
        ("label-studio", "label-studio.json", '["cell"]', '["edited"]'),
    ],
)
def test_predict_keeps_edits_and_adds_images(format_name, filename, original, edited, images):
    path = predict(images, format_name) / filename
    write_text(path, path.read_text().replace(original, edited, 1))
    save_image(images / "new.png", make_noise_image(*MASK.shape, 5))
    predict(images, format_name, classes=[*CLASSES, "other"], overwrite=True)
    assert path.read_text().count(edited) == 1
    if format_name in ("cvat", "label-studio"):
        assert path.read_text().count("robustseg_sha256") == 3


def test_predict_replaces_class_lists_of_another_model(images):
    predict(images, list(OUTPUT_PATHS))
    output_directory = predict(images, ["yolo", "cvat"], classes=["sky", "road", "car"], overwrite=True)
    names = yaml.safe_load((output_directory / "data.yaml").read_text())["names"]
    assert list(names.values()) == ["sky", "road", "car"]
    assert "cell" not in (output_directory / "cvat.xml").read_text()
    assert not list(output_directory.glob("label-studio.*"))


@pytest.mark.parametrize(
    ("format_name", "filename", "text"),
    [("yolo", "data.yaml", "names: [a]"), ("cvat", "cvat.xml", "<annotations/>")],
)
def test_predict_refuses_to_replace_foreign_file(format_name, filename, text, images, tmp_path):
    path = write_text(tmp_path / "out" / filename, text)
    with pytest.raises(UserError, match="robustseg did not write"):
        predict(images, format_name)
    assert path.read_text() == text


def test_predict_refuses_reordered_yolo_names(images):
    path = predict(images, "yolo") / "data.yaml"
    names = list(yaml.safe_load(path.read_bytes())["names"].values())
    write_text(path, yaml.safe_dump({"names": [*names, "added"]}))
    predict(images, "yolo")
    write_text(path, yaml.safe_dump({"names": ["added", *names]}))
    with pytest.raises(UserError, match="at index 1, but new label files would have it at 0"):
        predict(images, "yolo")


def test_predict_keeps_emptied_yolo_labels(images):
    path = write_text(predict(images, "yolo") / "labels/a b.txt", "")
    predict(images, "yolo")
    assert not path.read_text()


@pytest.mark.parametrize(("format_name", "filename"), [("labelme", "labelme/a b.json"), ("cvat", "cvat.xml")])
def test_init_selects_edited_prelabels(format_name, filename, images, tmp_path):
    path = predict(images, [*OUTPUT_PATHS, "coco"]) / filename
    write_text(path, path.read_text().replace("cell", "edited"))
    robustseg.init(tmp_path)
    assert Dataset(tmp_path).config.annotation_format == format_name


def test_init_selects_edited_masks_beside_prelabels(images, tmp_path):
    path = predict(images, [*OUTPUT_PATHS, "coco"]) / "masks/a b.png"
    with Image.open(path) as mask:
        mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    robustseg.init(tmp_path)
    assert Dataset(tmp_path).config.masks == "out/masks"
