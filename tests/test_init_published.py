"""`robustseg.init` on lossy masks, several sets of masks, site directories and files of class names."""

import json

import cv2
import numpy as np
import pytest
from published_support import (
    COLUMNS,
    IGNORED,
    ROWS,
    SIZE,
    draw_disc,
    draw_ids,
    encode_binary,
    find_interior,
    read_masks,
    smooth_edges,
    write_files,
)
from support import make_noise_image, make_stub_model, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset

IDS = np.array([draw_ids(index) for index in range(4)])
COLORS = np.uint8([[0, 0, 0], [200, 30, 30], [30, 60, 220]])


def run_init(root):
    """Return the data set that `init` configures in `root`, and its warnings as one text."""
    warnings = "\n".join(robustseg.init(root).doubts)
    assert str(root) not in (root / "dataset.yaml").read_text()
    return Dataset(root), warnings


def draw_field_of_view(index):
    return draw_disc(48, 52 + 7 * index, 46)


def draw_fundus(index):
    return make_noise_image(*SIZE, index) * draw_field_of_view(index)[..., None]


def draw_flat_image(index):
    return np.uint8(30 + 20 * IDS[index] + 8 * (COLUMNS // 8))


@pytest.mark.parametrize(
    ("template", "encode"),
    [
        ("m/{}.jpg", lambda pixels, _: pixels),
        ("m/{}.png", lambda pixels, _: smooth_edges(pixels)),
        ("m/{}.png", lambda pixels, _: cv2.blur(pixels, (2, 2))),
        ("m/{}.tif", lambda pixels, index: smooth_edges(pixels) if index == 2 else pixels),
    ],
)
def test_init_drafts_mask_threshold_for_binary_masks(template, encode, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, template, lambda index: encode(encode_binary(IDS[index] > 0), index))
    dataset, _ = run_init(tmp_path)
    assert (dataset.config.mask_threshold, len(dataset.classes)) == (128, 2)
    assert (read_masks(dataset) == (IDS > 0)).mean() > 0.99


def test_init_drafts_mask_threshold_for_thin_jpeg_lines(tmp_path):
    lines = (ROWS + COLUMNS // 4) % 90 < 2
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.jpg", lambda _: encode_binary(lines))
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), [lines] * 4)


@pytest.mark.parametrize("values", [np.uint8([0, 128, 255]), COLORS[[0, 2, 1]]], ids=["grey", "colors"])
@pytest.mark.parametrize(("template", "encode"), [("m/{}.jpg", np.copy), ("m/{}.png", smooth_edges)])
def test_init_recovers_classes_of_lossy_masks(template, encode, values, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, template, lambda index: encode(values[IDS[index]]))
    dataset, _ = run_init(tmp_path)
    interior = np.array([find_interior(ids, 3) for ids in IDS])
    assert len(dataset.classes) == 3
    np.testing.assert_array_equal(read_masks(dataset)[interior], IDS[interior])


def test_init_names_lossy_colors_from_label_map(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.jpg", lambda index: COLORS[IDS[index]])
    write_text(tmp_path / "labelmap.txt", "background:0,0,0\ncat:200,30,30\ndog:30,60,220\n")
    assert run_init(tmp_path)[0].classes == ["background", "cat", "dog"]


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 245, 255]])
def test_init_refuses_jpeg_masks_with_similar_values(values, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.jpg", lambda index: np.uint8(values)[IDS[index]])
    with pytest.raises(UserError, match="JPEG alters labels"):
        robustseg.init(tmp_path)


def test_init_keeps_255_among_widely_spaced_levels(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.png", lambda index: np.uint8([0, 128, 255])[IDS[index]])
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), IDS)


@pytest.mark.parametrize(
    ("image", "first", "second", "field_of_view"),
    [
        ("images/Eye_0{}L.jpg", "obs1/Eye_0{}L_1stAB.png", "obs2/Eye_0{}L_2ndAB.png", "masks/mask_0{}L.png"),
        ("images/{}_x.jpg", "truth/{}_a.gif", "truth/{}_b.gif", "mask/{}_x_mask.gif"),
        ("i/{}.jpg", "x/{}.png", "y/{}.png", "a/{}.jpg"),
        ("./{}.jpg", "./{}_1stAB.png", "./{}_2ndAB.png", "./{}_fov.png"),
    ],
)
def test_init_separates_field_of_view_and_annotators(image, first, second, field_of_view, tmp_path):
    write_files(tmp_path, image, draw_fundus)
    write_files(tmp_path, first, lambda index: encode_binary(IDS[index] > 0))
    write_files(tmp_path, second, lambda index: encode_binary(np.roll(IDS[index], 3) > 0))
    write_files(tmp_path, field_of_view, lambda index: encode_binary(draw_field_of_view(index)))
    dataset, warnings = run_init(tmp_path)
    expected = [np.where(draw_field_of_view(index), IDS[index] > 0, IGNORED) for index in range(4)]
    np.testing.assert_array_equal(read_masks(dataset), expected)
    assert f"could also be {second.split('/')[0]}/" in warnings
    assert "second annotator" in warnings


def test_init_detects_fixed_field_of_view_around_multiclass_masks(tmp_path):
    region = draw_disc(48, 64, 50)
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "z/{}.png", draw_ids)
    write_files(tmp_path, "masks/{}.png", lambda _: region)
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), np.where(region, IDS, IGNORED))


def test_init_warns_if_only_masks_are_a_field_of_view(tmp_path):
    write_files(tmp_path, "i/{}.jpg", draw_fundus)
    write_files(tmp_path, "m/{}.png", draw_field_of_view)
    assert "may mark the field of view" in run_init(tmp_path)[1]


def test_init_pairs_suffixes_that_name_the_split(tmp_path):
    for split, indices in (("training", range(2)), ("test", range(2, 4))):
        write_files(tmp_path, f"{split}/images/{{}}_{split}.tif", draw_fundus, indices)
        write_files(tmp_path, f"{split}/manual/{{}}_manual1.gif", lambda index: IDS[index] > 0, indices)
        write_files(tmp_path, f"{split}/mask/{{}}_{split}_mask.gif", draw_field_of_view, indices)
    dataset, warnings = run_init(tmp_path)
    expected = [np.where(draw_field_of_view(index), IDS[index] > 0, IGNORED) for index in range(4)]
    np.testing.assert_array_equal(read_masks(dataset), expected)
    assert "no 'val' split" in warnings


@pytest.mark.parametrize(
    "templates",
    [
        ("masks/cat/{}.png", "masks/dog/{}.png"),
        ("cat/{}.jpg", "dog/{}.jpg"),
        ("m/{}_cat.png", "m/{}_dog.png"),
        ("i/{}_mask_cat.png", "i/{}_mask_dog.png"),
        ("m/catMask/{}.png", "m/dogMask/{}.png"),
        ("m/{}_is_a_cat.png", "m/{}_is_a_dog.png"),
        ("gt/cat/{}_C.tif", "gt/dog/{}_D.tif"),
    ],
)
def test_init_detects_one_file_for_each_class(templates, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, templates[0], lambda index: encode_binary(IDS[index] == 1))
    write_files(tmp_path, templates[1], lambda index: encode_binary(IDS[index] == 2), range(3))
    dataset, warnings = run_init(tmp_path)
    assert dataset.classes == ["background", "cat", "dog"]
    np.testing.assert_array_equal(read_masks(dataset), [*IDS[:3], IDS[3] == 1])
    assert "in no split" not in warnings


def test_init_detects_nested_classes_inside_field_of_view(tmp_path):
    outer, inner = draw_disc(48, 64, 20), draw_disc(48, 64, 12)
    write_files(tmp_path, "i/{}.jpg", draw_fundus)
    for name, draw in (("disc", lambda _: outer), ("cup", lambda _: inner), ("roi", draw_field_of_view)):
        write_files(tmp_path, f"m/{name}/{{}}.png", draw)
    expected = [np.where(draw_field_of_view(index), 2 * outer - inner, IGNORED) for index in range(4)]
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), expected)


def test_init_does_not_take_class_masks_for_flat_images(tmp_path):
    write_files(tmp_path, "scans/{}.png", draw_flat_image)
    write_files(tmp_path, "cat/{}.png", lambda index: IDS[index] == 1)
    write_files(tmp_path, "dog/{}.png", lambda index: IDS[index] == 2)
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), IDS)


@pytest.mark.parametrize("directory", ["masks", "roofs"])
def test_init_does_not_read_edge_maps_as_a_class(directory, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, f"{directory}/{{}}.png", lambda index: IDS[index] > 0)
    write_files(tmp_path, "edges/{}.png", lambda index: ~find_interior(IDS[index], 1))
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), IDS > 0)


@pytest.mark.parametrize(("image", "mask"), [("images/{}.png", "masks/{}.jpg"), ("z/{}.jpg", "a/{}.png")])
def test_init_pairs_flat_images_and_masks_if_one_is_jpeg(image, mask, tmp_path):
    write_files(tmp_path, image, draw_flat_image)
    write_files(tmp_path, mask, lambda index: encode_binary(IDS[index] > 0))
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), IDS > 0)


@pytest.mark.parametrize(("patient_count", "split_by"), [(3, "file"), (6, "directory")])
def test_init_keeps_directories_whole_or_warns(patient_count, split_by, tmp_path):
    for patient in range(patient_count):
        write_files(tmp_path, f"i/p{patient}/{{}}.jpg")
        write_files(tmp_path, f"m/p{patient}/{{}}.png", draw_ids)
    dataset, warnings = run_init(tmp_path)
    assert dataset.config.split_by == split_by
    assert ("'p2' has images in both" in warnings) == (split_by == "file")


NAMES = ["background", "cat", "dog"]


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("labels.txt", "background\ncat\ndog\n"),
        ("obj.names", "cat\ndog\n"),
        ("key.csv", "id;name\n1;cat\n2;dog\n"),
        ("classes.json", json.dumps(NAMES)),
        ("classes.yaml", "- background\n- cat\n- dog\n"),
        ("data.yaml", "nc: 3\nnames:\n  0: background\n  1: cat\n  2: dog\n"),
        ("config.json", json.dumps({"size": 3, "id2label": dict(enumerate(NAMES))})),
        ("dataset.json", json.dumps({"name": "x", "labels": {"background": 0, "cat": 1, "dog": 2}})),
        ("m/meta.json", json.dumps({"categories": [{"id": 2, "name": "dog"}, {"id": 1, "name": "cat"}]})),
    ],
)
def test_init_reads_class_names_from_any_file(filename, text, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.png", draw_ids)
    write_text(tmp_path / filename, text)
    write_text(tmp_path / "README.txt", "A title\nSome text\nMore text\n")
    write_text(tmp_path / "image_labels.csv", "0.jpg,0\n1.jpg,1\n2.jpg,2\n")
    dataset, _ = run_init(tmp_path)
    assert dataset.classes == NAMES
    np.testing.assert_array_equal(read_masks(dataset), IDS)


def test_init_reads_class_colors_from_json(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.png", lambda index: COLORS[IDS[index]])
    classes = [{"title": "cat", "color": "#C81E1E"}, {"title": "dog", "color": [30, 60, 220]}]
    write_text(tmp_path / "meta.json", json.dumps({"classes": classes}))
    dataset, _ = run_init(tmp_path)
    np.testing.assert_array_equal(np.array(dataset.classes)[read_masks(dataset)], np.array(NAMES)[IDS])


def test_init_names_binary_masks_from_a_list(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.jpg", lambda index: encode_binary(IDS[index] > 0))
    write_text(tmp_path / "classes.txt", "background\npolyp\n")
    dataset, warnings = run_init(tmp_path)
    assert dataset.classes == ["background", "polyp"]
    assert "255 is 'polyp'" in warnings
    np.testing.assert_array_equal(read_masks(dataset), IDS > 0)


@pytest.mark.parametrize("classes", [NAMES, ["road", "car", "sky", "absent"]])
def test_init_reads_class_names_of_predictions(classes, tmp_path):
    write_files(tmp_path, "photos/{}.jpg")
    robustseg.predict(make_stub_model(classes, IDS[0]), tmp_path / "photos", tmp_path / "predictions")
    dataset, _ = run_init(tmp_path)
    assert (dataset.config.images, dataset.classes) == ("photos", classes)
    np.testing.assert_array_equal(read_masks(dataset), [IDS[0]] * 4)


def test_init_does_not_read_sparse_ids_as_field_of_view(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/fine/{}.png", draw_ids)
    write_files(tmp_path, "m/weak/{}.png", lambda index: np.uint8(np.where(ROWS % 16 < 6, IDS[index], 255)))
    np.testing.assert_array_equal(read_masks(run_init(tmp_path)[0]), IDS)


@pytest.mark.parametrize(("name", "value"), [("ignore", 3), ("void", 255)])
def test_init_ignores_label_for_unlabelled_pixels(name, value, tmp_path):
    write_files(tmp_path, "imagesTr/case_{}_0000.png")
    write_files(tmp_path, "labelsTr/case_{}.png", lambda index: np.uint8([0, 1, value])[IDS[index]])
    write_text(tmp_path / "dataset.json", json.dumps({"labels": {"background": 0, "cat": 1, name: value}}))
    dataset, _ = run_init(tmp_path)
    assert dataset.classes == ["background", "cat"]
    np.testing.assert_array_equal(read_masks(dataset), np.where(IDS == 2, IGNORED, IDS))


def test_init_warns_about_unused_labels(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.png", draw_ids)
    write_text(tmp_path / "labels.json", json.dumps([*NAMES, "road", "sky"]))
    assert "No mask has these labels of labels.json: road, sky" in run_init(tmp_path)[1]


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        (
            "labels.json",
            [{"name": name, "id": index, "trainId": 2 - index} for index, name in enumerate("abc")],
        ),
        ("settings.yaml", {"min": 0, "low": 1, "max_value": 2}),
    ],
)
def test_init_takes_no_names_from_an_ambiguous_or_unrelated_file(filename, content, tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/{}.png", draw_ids)
    write_text(tmp_path / filename, json.dumps(content))
    assert run_init(tmp_path)[0].classes == ["class_0", "class_1", "class_2"]


def test_class_mask_with_two_foreground_levels_is_an_error(tmp_path):
    write_files(tmp_path, "i/{}.jpg")
    write_files(tmp_path, "m/cat/{}.png", lambda index: np.uint8([0, 1, 255])[IDS[index]])
    write_text(tmp_path / "dataset.yaml", "images: i\nmasks: m/{class}\nunannotated: background")
    with pytest.raises(UserError, match="levels 1 and 255"):
        read_masks(Dataset(tmp_path))
