"""Reading the exports of LabelMe, YOLO, CVAT, Label Studio and Roboflow."""

import base64
import io
import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image
from support import make_noise_image, save_image, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.errors import LocatedMessage, group_errors
from robustseg.formats import cvat, label_studio, labelme, yolo

HEIGHT, WIDTH = 40, 50
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
Y, X = ROWS + 0.5, COLUMNS + 0.5  # Pixel centres.
BOX = (X > 10) & (X < 30) & (Y > 4) & (Y < 20)
YOLO_LINE = "0 0.2 0.1 0.6 0.1 0.6 0.5 0.2 0.5\n"
CVAT_POLYGON = '<polygon label="car" points="10,4;30,4;30,20;10,20"/>'
LABELME_POLYGON = {"label": "car", "points": [[10, 4], [29, 4], [29, 19], [10, 19]], "shape_type": "polygon"}
STUDIO_POLYGON = {"points": [[20, 10], [60, 10], [60, 50], [20, 50]], "polygonlabels": ["car"]}


def write_images(root, *names):
    for seed, name in enumerate(names):
        save_image(root / name, make_noise_image(HEIGHT, WIDTH, seed))


def write_labelme(path, shapes, **fields):
    content = {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH, "imageData": None}
    return write_text(path, json.dumps(content | fields))


def write_cvat(path, shapes_by_image, labels=("car",)):
    """Write the header on line 1, and each image on its own line. A key is the image's attributes."""
    declarations = "".join(f"<label><name>{name}</name></label>" for name in labels)
    lines = [
        f"<annotations><meta><job><labels>{declarations}</labels></job></meta>",
        *(
            f'<image {attributes} width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
            for attributes, shapes in shapes_by_image.items()
        ),
        "</annotations>",
    ]
    return write_text(path, "\n".join(lines))


def make_task(url, *values, **fields):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    results = [{"id": f"r{index}", "value": value, **size} for index, value in enumerate(values)]
    return {"data": {"image": url}, "annotations": [{"id": 1, "result": results}]} | fields


def encode_brush_rle(pixels):
    """Encode each pixel as a repeated run of 3 colour samples, and a literal run of its alpha sample."""
    bits = f"{4 * pixels.size:032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    bits += "".join(f"1{1:02b}{2:04b}{90:08b}0{0:02b}{0:03b}{255 * int(value):08b}" for value in pixels.flat)
    return np.packbits([int(bit) for bit in bits]).tolist()


def write_export(root, format_name, stems=("a", "b")):
    """Write images in which BOX is a car, and return the first annotation file."""
    write_images(root, *(f"images/{stem}.png" for stem in stems))
    match format_name:
        case "labelme":
            paths = [write_labelme(root / f"labels/{stem}.json", [LABELME_POLYGON]) for stem in stems]
        case "yolo":
            write_text(root / "data.yaml", "names: [car]")
            paths = [write_text(root / f"labels/{stem}.txt", YOLO_LINE) for stem in stems]
        case "cvat":
            paths = [write_cvat(root / "labels.xml", {f'name="{stem}.png"': CVAT_POLYGON for stem in stems})]
        case "label-studio":
            tasks = [make_task(f"/data/upload/3/0a1b2c3d-{stem}.png", STUDIO_POLYGON) for stem in stems]
            paths = [write_text(root / "labels.json", json.dumps(tasks))]
        case _:
            tasks = [{"id": task_id, "image": f"{stem}.png"} for task_id, stem in enumerate(stems, 7)]
            write_text(root / "tasks.json", json.dumps(tasks))
            paths = [write_brush(root, task_id, "car", BOX) for task_id in range(7, 7 + len(stems))]
    return paths[0]


def write_brush(root, task_id, label, pixels, annotation_id=1):
    name = f"task-{task_id}-annotation-{annotation_id}-by-1-tag-{label}-0.png"
    return save_image(root / "labels" / name, np.uint8(pixels) * 255)


def read_masks(root, split="all"):
    """Return each mask by its image's relative path. `init` generates the config if there is none."""
    if not (root / "dataset.yaml").exists():
        robustseg.init(root)
    samples = Dataset(root).list_samples(split)
    return {sample.image.relative_to(root).as_posix(): sample.read()[1] for sample in samples}


def assert_box_masks(root, names, split="all"):
    masks = read_masks(root, split)
    assert sorted(masks) == names
    np.testing.assert_array_equal(list(masks.values()), [BOX] * len(names))


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


TEXT_FORMATS = ["labelme", "yolo", "cvat", "label-studio"]
FORMATS = [*TEXT_FORMATS, "label-studio-brush"]
IMAGE_NAMES = ["images/a.png", "images/b.png"]


@pytest.mark.parametrize("format_name", FORMATS)
def test_init_detects_tool_export(format_name, tmp_path):
    write_export(tmp_path, format_name)
    assert_box_masks(tmp_path, IMAGE_NAMES)
    dataset = Dataset(tmp_path)
    assert (dataset.config.annotation_format, dataset.classes) == (format_name, ["background", "car"])
    assert robustseg.check(tmp_path).errors == []
    sample = pickle.loads(pickle.dumps(dataset.list_samples("val")[0]))
    np.testing.assert_array_equal(sample.read()[1], BOX)


@pytest.mark.parametrize(
    ("format_name", "annotations"),
    [
        ("labelme", "labels"),
        ("yolo", "labels"),
        ("yolo", "data.yaml"),
        ("cvat", "labels.xml"),
        ("label-studio", "labels.json"),
        ("label-studio-brush", "labels"),
    ],
)
def test_create_source_infers_format_from_annotations(format_name, annotations, tmp_path):
    write_export(tmp_path, format_name)
    write_text(
        tmp_path / "dataset.yaml", f"images: images\nannotations: {annotations}\nunannotated: background"
    )
    assert_box_masks(tmp_path, IMAGE_NAMES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_init_reads_files_saved_on_windows(format_name, encoding, tmp_path):
    write_export(tmp_path, format_name)
    for path in [path for path in tmp_path.rglob("*.*") if path.suffix != ".png"]:
        write_text(path, path.read_text().replace("\n", "\r\n"), encoding)
    assert_box_masks(tmp_path, IMAGE_NAMES)


@pytest.mark.parametrize(
    ("format_name", "limit"),
    list(
        zip(TEXT_FORMATS, [module.MAX_BYTES for module in (labelme, yolo, cvat, label_studio)], strict=True)
    ),
)
def test_dataset_rejects_file_above_size_limit(format_name, limit, tmp_path):
    path = write_export(tmp_path, format_name)
    robustseg.init(tmp_path)
    os.truncate(path, limit + 1)
    with pytest.raises(UserError, match=f"{path.name} is larger than the limit of {limit:,} bytes"):
        read_masks(tmp_path)


@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_check_reports_missing_images_once(format_name, tmp_path):
    write_export(tmp_path, format_name, "abcdefg")
    robustseg.init(tmp_path)
    for stem in "abcdg":
        (tmp_path / f"images/{stem}.png").unlink()
    (error,) = robustseg.check(tmp_path).errors
    assert "has no image" in error
    assert "occurs 5 times" in error


@pytest.mark.parametrize(
    ("format_name", "location"),
    [
        ("labelme", "a.json, shape 1"),
        ("yolo", "a.txt, line 1"),
        ("cvat", "labels.xml, line 2"),
        ("label-studio", "labels.json, task 1, region r0"),
    ],
)
def test_check_reports_unlisted_label_once(format_name, location, tmp_path):
    write_export(tmp_path, format_name, "abcdef")
    config = robustseg.init(tmp_path).file
    write_text(config, config.read_text() + "classes: {road: []}\n")
    (error,) = robustseg.check(tmp_path).errors
    assert f"{location}: {config} does not list the label 'car'" in error
    assert "occurs 6 times" in error


def test_check_reports_repeated_mask_error_once(tmp_path):
    write_images(tmp_path, *(f"images/{index}.png" for index in range(7)))
    for index in range(7):
        save_image(tmp_path / f"masks/{index}.png", np.uint8(BOX) * (9 if index else 5))
    write_text(tmp_path / "dataset.yaml", "images: images\nmasks: masks\nclasses: [a, b]")
    assert ["occurs 6 times" in error for error in robustseg.check(tmp_path).errors] == [False, True]


def test_group_errors_merges_pickled_messages_of_one_cause():
    errors = pickle.loads(pickle.dumps([LocatedMessage(f"{name}: bad.", name, "bad") for name in "abcde"]))
    assert group_errors(["other", *errors]) == [
        "other",
        "a: bad. This error occurs 5 times, also for b; c; d; and 1 more.",
    ]


def encode_png_base64(pixels):
    buffer = io.BytesIO()
    Image.fromarray(np.uint8(pixels)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def make_disc(x, y, radius):
    return np.hypot(COLUMNS - x, ROWS - y) <= radius + 0.4


@pytest.mark.parametrize(
    ("shape_type", "points", "expected", "min_iou"),
    [
        (None, LABELME_POLYGON["points"], BOX, 1),
        ("rectangle", [[29, 19], [10, 4]], BOX, 1),
        (
            "oriented_rectangle",
            [[25, 5], [35, 15], [25, 25], [15, 15]],
            abs(COLUMNS - 25) + abs(ROWS - 15) <= 10,
            1,
        ),
        ("circle", [[45, 20], [36, 32]], make_disc(45, 20, 15), 0.97),
        ("point", [[20, 20]], make_disc(20, 20, 5), 0.9),
        ("points", [[10, 10], [30, 30]], make_disc(10, 10, 5) | make_disc(30, 30, 5), 0.9),
        ("line", [[10, 20], [39, 20]], (abs(Y - 21) < 5) & (abs(X - 25) < 15), 1),
        ("linestrip", [[10, 20], [20, 20], [39, 20]], (abs(Y - 21) < 5) & (abs(X - 25) < 15), 0.95),
        ("mask", [[-2, 4], [29, 19]], BOX, 1),
    ],
)
def test_labelme_source_draws_shape_type(shape_type, points, expected, min_iou, tmp_path):
    shape = {"label": "car", "points": points, "shape_type": shape_type}
    if shape_type == "mask":
        shape["mask"] = encode_png_base64(np.pad(BOX[4:20, :30], ((0, 0), (2, 0))))
    write_images(tmp_path, "a.jpg")
    write_labelme(tmp_path / "a.json", [shape])
    assert compute_iou(read_masks(tmp_path)["a.jpg"] == 1, expected) >= min_iou


def test_labelme_source_draws_reserved_labels_in_file_order(tmp_path):
    write_images(tmp_path, "a.jpg")
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[left, 0], [WIDTH, HEIGHT]]}
        for label, left in [("sign", 45), ("car", 10), ("_background_", 20), ("__ignore__", 30)]
    ]
    write_labelme(tmp_path / "a.json", shapes)
    assert read_masks(tmp_path)["a.jpg"][0].tolist() == [0] * 10 + [1] * 10 + [0] * 10 + [255] * 20
    assert Dataset(tmp_path).classes == ["background", "car", "sign"]


def test_labelme_source_pairs_by_image_path_and_skips_other_files(tmp_path):
    write_images(tmp_path, "photos/a.jpg", "photos/unlabelled.jpg", "overlays/a.jpg")
    write_labelme(tmp_path / "json/renamed.json", [LABELME_POLYGON], imagePath="..\\photos\\a.jpg")
    write_text(tmp_path / "json/settings.json", "{}")
    assert_box_masks(tmp_path, ["photos/a.jpg"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"points": [[60, 4], [70, 4], [70, 9]]}, "outside its image"),
        ({"points": [[6, 4], [700, 4], [7, 9]]}, "outside its image"),
        ({"points": [[6, 4], [7, 4]]}, "at least 3 points"),
        ({"points": [[6, 4], [7, None], [8, 9]]}, "finite numbers"),
        ({"shape_type": "circel"}, "Did you mean 'circle'"),
        ({"shape_type": "mask", "mask": "abcd"}, "not a base64 PNG"),
        ({"label": None}, "exactly one label"),
    ],
)
def test_check_names_invalid_labelme_shape(fields, message, tmp_path):
    path = write_export(tmp_path, "labelme", "abc")
    config = robustseg.init(tmp_path).file
    assert robustseg.check(tmp_path).errors == []
    write_labelme(path, [LABELME_POLYGON, LABELME_POLYGON | fields])
    (error,) = robustseg.check(tmp_path).errors
    assert error.startswith(f"{path}, shape 2: ")
    assert message in error
    write_text(config, config.read_text() + "exclude: [a]\n")
    assert robustseg.check(tmp_path).errors == []


@pytest.mark.parametrize(
    ("image", "label", "train", "val"),
    [
        ("images/{}/a.jpg", "labels/{}/a.txt", "train", "val"),
        ("images/{}/a.jpg", "labels/{}/a.txt", "train2017", "val2017"),
        ("images/{}/site/a.jpg", "labels/{}/site/a.txt", "train", "val"),
        ("{}/images/a_jpg.rf.0f.jpg", "{}/labels/a_jpg.rf.0f.txt", "train", "valid"),
        ("images/{}/a.jpg", "labels/{}/a.txt", "north", "east"),
        ("{}/images/a.jpg", "{}/labels/a.txt", "north", "east"),
    ],
)
def test_init_detects_yolo_splits(image, label, train, val, tmp_path):
    for name in (train, val):
        write_images(tmp_path, image.format(name))
        write_text(tmp_path / label.format(name), YOLO_LINE)
    directory = image.rpartition("/")[0]
    text = f"train: ../{directory.format(train)}\nval: ../{directory.format(val)}\nnames:\n  1: bus\n  0: car"
    write_text(tmp_path / "data.yaml", text)
    assert_box_masks(tmp_path, [image.format(train)], "train")
    assert_box_masks(tmp_path, [image.format(val)], "val")
    assert Dataset(tmp_path).classes == ["background", "car", "bus"]


@pytest.mark.parametrize(("name_list", "class_name"), [("car\n", "car"), (None, "class_0")])
def test_yolo_source_reads_names_without_data_yaml(name_list, class_name, tmp_path):
    write_export(tmp_path, "yolo")
    (tmp_path / "data.yaml").unlink()
    if name_list:
        write_text(tmp_path / "labels/classes.txt", name_list)
    assert_box_masks(tmp_path, IMAGE_NAMES)
    assert Dataset(tmp_path).classes == ["background", class_name]


def test_yolo_source_draws_smaller_polygon_on_top_and_reads_negatives(tmp_path):
    path = write_export(tmp_path, "yolo")
    write_images(tmp_path, "images/negative.png")
    write_text(tmp_path / "data.yaml", "names: [car, road]")
    write_text(path, YOLO_LINE + "1 0 0 1 0 1 1 0 1")
    masks = read_masks(tmp_path)
    np.testing.assert_array_equal(masks["images/a.png"], np.where(BOX, 1, 2))
    assert not masks["images/negative.png"].any()


@pytest.mark.parametrize(
    "line",
    [
        "0,0.2,0.1,0.6,0.1,0.6,0.5,0.2,0.5,,,",
        "0;0,2;0,1;0,6;0,1;0,6;0,5;0,2;0,5;;",
        "0\t0,2\t0,1\t0,6\t0,1\t0,6\t0,5\t0,2\t0,5\t\t",
        '"0","0,2","0,1","0,6","0,1","0,6","0,5","0,2","0,5"',
        "\n 0.0  2E-01 .1 0.6 0.1 0.6 0.5 0.2 0.5 \n\n",
    ],
)
def test_yolo_source_reads_line_saved_by_spreadsheet(line, tmp_path):
    write_export(tmp_path, "yolo")
    for stem in "ab":
        write_text(tmp_path / f"labels/{stem}.txt", line)
    assert_box_masks(tmp_path, IMAGE_NAMES)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", "a box, and not a polygon"),
        ("0 10 4 30 4 30 20", "outside its image"),
        ("0 0.1 0.1 0.2 0.2 0.1 0.2 0.9", "odd"),
        ("3 0.1 0.1 0.2 0.2 0.1 0.2", "class index 3 has no name"),
        ("car 0.1 0.1 0.2 0.2 0.1 0.2", "does not start with a class index"),
    ],
)
def test_check_names_invalid_yolo_line(line, message, tmp_path):
    path = write_text(write_export(tmp_path, "yolo"), YOLO_LINE + line)
    robustseg.init(tmp_path)
    (error,) = robustseg.check(tmp_path).errors
    assert error.startswith(f"{path}, line 2: ")
    assert message in error


def test_init_rejects_yolo_boxes_unless_masks_exist(tmp_path):
    write_export(tmp_path, "yolo")
    for stem in "ab":
        write_text(tmp_path / f"labels/{stem}.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match=r"a\.txt, line 1: the line is a box"):
        robustseg.init(tmp_path)
    for stem in "ab":
        save_image(tmp_path / f"masks/{stem}.png", np.uint8(BOX))
    assert_box_masks(tmp_path, IMAGE_NAMES)


# The coordinates along and across an axis that is turned 30° clockwise around (25, 20).
ALONG = (X - 25) * np.cos(np.pi / 6) + (Y - 20) * np.sin(np.pi / 6)
ACROSS = (Y - 20) * np.cos(np.pi / 6) - (X - 25) * np.sin(np.pi / 6)
ROTATED_ELLIPSE = np.hypot(ALONG / 20, ACROSS / 8) < 1


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        ('box xtl="10" ytl="4" xbr="30" ybr="20"', BOX),
        ('box xtl="5" ytl="12" xbr="45" ybr="28" rotation="30"', (abs(ALONG) < 20) & (abs(ACROSS) < 8)),
        ('ellipse cx="25" cy="20" rx="20" ry="8" rotation="30"', ROTATED_ELLIPSE),
        (
            'mask rle="1, 3, 2" left="7" top="9" width="3" height="2"',
            np.isin(ROWS * 100 + COLUMNS, [908, 909, 1007]),
        ),
    ],
)
def test_cvat_source_draws_shape_type(element, expected, tmp_path):
    write_images(tmp_path, "images/a.png")
    write_cvat(tmp_path / "annotations.xml", {'name="a.png"': f'<{element} label="car"/><tag label="day"/>'})
    assert compute_iou(read_masks(tmp_path)["images/a.png"] == 1, expected) > 0.97


def test_cvat_source_draws_by_z_order(tmp_path):
    write_images(tmp_path, "images/a.png")
    shapes = CVAT_POLYGON + '<box label="road" xtl="0" ytl="0" xbr="50" ybr="40" z_order="-1"/>'
    write_cvat(tmp_path / "annotations.xml", {'name="a.png"': shapes}, labels=["road", "car"])
    np.testing.assert_array_equal(read_masks(tmp_path)["images/a.png"], 1 + BOX)


def test_cvat_source_matches_labels_across_unicode_forms(tmp_path):
    write_images(tmp_path, "images/a.png")
    shapes = {'name="a.png"': CVAT_POLYGON.replace("car", "caf\u00e9")}
    write_cvat(tmp_path / "annotations.xml", shapes, labels=["cafe\u0301"])
    assert_box_masks(tmp_path, ["images/a.png"])


def test_init_detects_cvat_project_subsets(tmp_path):
    subsets = ("Train", "Validation")
    write_images(tmp_path, *(f"images/{subset}/a.png" for subset in subsets))
    shapes = {f'name="a.png" subset="{subset}"': CVAT_POLYGON for subset in subsets}
    write_cvat(tmp_path / "annotations.xml", shapes)
    assert_box_masks(tmp_path, ["images/Validation/a.png"], "val")
    assert_box_masks(tmp_path, ["images/Train/a.png"], "train")


def test_init_detects_several_cvat_tasks(tmp_path):
    for task in ("east", "north"):
        write_images(tmp_path / task, "images/a.png")
        write_cvat(tmp_path / task / "annotations.xml", {'name="a.png"': CVAT_POLYGON})
    assert_box_masks(tmp_path, ["east/images/a.png", "north/images/a.png"])


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ('<polyline label="car" points="1,1;5,5"/>', "<polyline> has no area"),
        ('<polygon label="cars" points="1,1;5,5;1,5"/>', "'cars' is not in <labels>"),
        ('<polygon label="car"/>', "has no 'points'"),
        ('<mask label="car" rle="1, 3" left="7" top="9" width="3" height="2"/>', "does not add up"),
        ('<mask label="car" rle="1, 5" left="70" top="9" width="3" height="2"/>', "outside its image"),
    ],
)
def test_check_names_invalid_cvat_shape(element, message, tmp_path):
    write_images(tmp_path, *IMAGE_NAMES)
    path = write_cvat(tmp_path / "annotations.xml", {'name="a.png"': CVAT_POLYGON, 'name="b.png"': element})
    robustseg.init(tmp_path)
    (error,) = robustseg.check(tmp_path).errors
    assert error.startswith(f"'b.png' in {path}, line 3: ")
    assert message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "car">]><annotations>&e;</annotations>', "DOCTYPE is not allowed"),
        ("<annotations>" + "<a>" * 100, "nested more than 32 levels"),
        ("<annotations>\n<image>", "not valid XML.*line 2"),
        ("<annotations><track/></annotations>", "CVAT for images 1.1"),
    ],
)
def test_init_rejects_unsupported_xml(text, message, tmp_path):
    write_images(tmp_path, "a.jpg")
    write_text(tmp_path / "annotations.xml", text)
    with pytest.raises(UserError, match=message):
        robustseg.init(tmp_path)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"format": "rle", "rle": encode_brush_rle(BOX), "brushlabels": ["car"]}, BOX),
        (
            {"x": 50, "y": 50, "width": 40, "height": 25, "rotation": 30, "rectanglelabels": ["car"]},
            (abs(ALONG - 10) < 10) & (abs(ACROSS - 5) < 5),
        ),
        (
            {"x": 50, "y": 50, "radiusX": 40, "radiusY": 20, "rotation": 30, "ellipselabels": ["car"]},
            ROTATED_ELLIPSE,
        ),
    ],
)
def test_label_studio_source_draws_region_type(value, expected, tmp_path):
    write_images(tmp_path, "site 1/a.png")
    task = make_task("/data/local-files/?d=mount/site%201/a.png", value, {"choices": ["day"]})
    write_text(tmp_path / "export.json", json.dumps([task]))
    assert compute_iou(read_masks(tmp_path)["site 1/a.png"] == 1, expected) > 0.96


def test_label_studio_source_reads_only_latest_submitted_annotations(tmp_path):
    write_images(tmp_path, "a.png", "predicted.png", "skipped.png")
    shape = {"id": "r", "value": {"points": STUDIO_POLYGON["points"]}}
    labels = {"id": "r", "value": shape["value"] | {"labels": ["car"]}}
    skipped = {"id": 9, "was_cancelled": True, "result": []}
    annotations = [{"id": 5, "result": [shape, labels]}, {"id": 2, "result": []}, skipped]
    tasks = [
        make_task("s3://bucket/a.png?signature=1", annotations=annotations),
        make_task("predicted.png", annotations=[], predictions=[{"result": [labels]}]),
        make_task("skipped.png", annotations=[skipped]),
    ]
    write_text(tmp_path / "export.json", json.dumps(tasks))
    assert_box_masks(tmp_path, ["a.png"])


def test_label_studio_source_reads_json_min(tmp_path):
    write_images(tmp_path, "0a1b2c3d-a.png", "b.png")
    tasks = [
        {"id": 1, "image": "/data/upload/1/0a1b2c3d-a.png", "label": [STUDIO_POLYGON], "annotation_id": 1},
        {"id": 2, "image": "/data/upload/1/b.png"},
    ]
    write_text(tmp_path / "export.json", json.dumps(tasks))
    assert_box_masks(tmp_path, ["0a1b2c3d-a.png"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rle": encode_brush_rle(BOX)[:-9], "brushlabels": ["car"]}, "truncated"),
        ({"x": 5, "y": 5, "width": 1, "keypointlabels": ["car"]}, "not a polygon"),
        (STUDIO_POLYGON | {"polygonlabels": ["car", "bus"]}, "exactly one label"),
    ],
)
def test_check_names_invalid_label_studio_region(value, message, tmp_path):
    write_images(tmp_path, "a.png")
    write_text(tmp_path / "export.json", json.dumps([make_task("a.png", STUDIO_POLYGON, value, id=42)]))
    robustseg.init(tmp_path)
    (error,) = robustseg.check(tmp_path).errors
    assert "export.json, task 42, region r1: " in error
    assert message in error


def write_brush_export(root, columns_by_name, columns_by_task):
    """Write images with a bright BOX that is shifted by some columns, and brush files of such boxes."""
    for seed, (name, column) in enumerate(columns_by_name.items()):
        is_car = np.roll(BOX, column, 1)[..., None]
        save_image(root / name, np.uint8(make_noise_image(HEIGHT, WIDTH, seed) // 8 + 200 * is_car))
    for task_id, column in columns_by_task.items():
        write_brush(root, task_id, "car", np.roll(BOX, column, 1), annotation_id=2)


def test_brush_source_pairs_by_order_if_outlines_match(tmp_path):
    write_brush_export(
        tmp_path, {"images/f9.png": 0, "images/f10.png": 5, "images/f11.png": 9}, {9: 0, 11: 9}
    )
    write_brush(tmp_path, 9, "car", ~BOX)
    write_brush(tmp_path, 9, "wet-road", X > 0, annotation_id=2)
    assert any("confirm that order" in warning for warning in robustseg.init(tmp_path).doubts)
    masks = read_masks(tmp_path)
    assert (Dataset(tmp_path).classes, len(masks)) == (["background", "car", "wet-road"], 2)
    expected = [2 - BOX, np.roll(BOX, 9, 1)]
    np.testing.assert_array_equal([masks["images/f9.png"], masks["images/f11.png"]], expected)


@pytest.mark.parametrize(
    ("columns_by_task", "message"),
    [({1: 0, 2: 9, 3: 5}, "task 2 with b.png, task 3 with c.png"), ({1: 0, 3: 5}, "task 3 with c.png")],
    ids=["upload order", "deleted task"],
)
def test_brush_source_refuses_wrong_order(columns_by_task, message, tmp_path):
    write_brush_export(tmp_path, {"images/a.png": 0, "images/b.png": 5, "images/c.png": 9}, columns_by_task)
    with pytest.raises(UserError, match=rf"image names: {message}\..*tasks\.json"):
        robustseg.init(tmp_path)


def test_brush_source_refuses_order_without_evidence(tmp_path):
    write_images(tmp_path, *IMAGE_NAMES)
    write_brush(tmp_path, 1, "car", BOX)
    write_brush(tmp_path, 2, "car", BOX)
    with pytest.raises(UserError, match="do not confirm"):
        robustseg.init(tmp_path)


def test_brush_source_requires_task_list_if_counts_differ(tmp_path):
    write_images(tmp_path, *IMAGE_NAMES)
    write_brush(tmp_path, 1, "car", BOX)
    with pytest.raises(UserError, match=r"1 tasks, which cannot be paired with 2 images.*tasks\.json"):
        robustseg.init(tmp_path)
    write_text(tmp_path / "tasks.json", '[{"id": 1, "image": "b.png"}]')
    assert_box_masks(tmp_path, ["images/b.png"])


@pytest.mark.parametrize("format_name", ["masks", "coco"])
def test_init_reads_roboflow_export(format_name, tmp_path):
    write_text(tmp_path / "README.roboflow.txt", "Exported.")
    for split in ("train", "valid", "test"):
        stem = f"{split}_jpg.rf.0f3a"
        write_images(tmp_path / split, f"{stem}.jpg")
        if format_name == "masks":
            save_image(tmp_path / split / f"{stem}_mask.png", np.uint8(BOX))
            write_text(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, car")
            continue
        content = {
            "categories": [
                {"id": 0, "name": "cars", "supercategory": "none"},
                {"id": 1, "name": "car", "supercategory": "cars"},
            ],
            "images": [{"id": 0, "file_name": f"{stem}.jpg", "height": HEIGHT, "width": WIDTH}],
            "annotations": [
                {"image_id": 0, "category_id": 1, "segmentation": [[10, 4, 30, 4, 30, 20, 10, 20]]}
            ],
        }
        write_text(tmp_path / split / "_annotations.coco.json", json.dumps(content))
    assert_box_masks(tmp_path, ["valid/valid_jpg.rf.0f3a.jpg"], "val")
    dataset = Dataset(tmp_path)
    assert (dataset.classes, dataset.list_splits()) == (["background", "car"], ["train", "val", "test"])


def write_coco(path, stems, **fields):
    polygon = {"category_id": 1, "segmentation": [[10, 4, 30, 4, 30, 20, 10, 20]]}
    content = {
        "categories": [{"id": 1, "name": "car"}],
        "images": [{"id": index, "file_name": f"{stem}.png"} for index, stem in enumerate(stems)],
        "annotations": [{"image_id": index, **polygon, **fields} for index in range(len(stems))],
    }
    write_text(path, json.dumps(content))


@pytest.mark.parametrize(
    ("format_name", "mask_stems", "expected"),
    [("yolo", "ab", "masks"), ("labelme", "abc", "masks"), ("labelme", "ab", "labelme")],
)
def test_init_selects_between_export_and_masks(format_name, mask_stems, expected, tmp_path):
    write_export(tmp_path, format_name)
    for stem in mask_stems:
        write_images(tmp_path, f"images/{stem}.png")
        save_image(tmp_path / f"masks/{stem}.png", np.uint8(BOX))
    warnings = robustseg.init(tmp_path).doubts
    assert (Dataset(tmp_path).config.annotation_format or "masks") == expected
    assert any(f"read as {expected}, but are also in" in warning for warning in warnings)


def test_init_prefers_conversion_with_splits(tmp_path):
    write_export(tmp_path, "labelme")
    write_coco(tmp_path / "train.json", "b")
    write_coco(tmp_path / "val.json", "a")
    assert_box_masks(tmp_path, ["images/a.png"], "val")


def test_coco_attribute_does_not_select_label_studio(tmp_path):
    write_images(tmp_path, *IMAGE_NAMES)
    write_coco(tmp_path / "coco.json", "ab", attributes={"result": "ok"})
    assert_box_masks(tmp_path, IMAGE_NAMES)


def test_yolo_labels_are_not_split_lists(tmp_path):
    write_export(tmp_path, "yolo", ["train_1", "val_1"])
    assert_box_masks(tmp_path, ["images/train_1.png"], "train")


def test_yolo_source_reads_names_in_each_directory(tmp_path):
    for project in "ab":
        write_export(tmp_path / project, "yolo")
    robustseg.init(tmp_path)
    assert Dataset(tmp_path).classes == ["background", "car"]
    write_text(tmp_path / "b/data.yaml", "names: [bus, car]")
    with pytest.raises(UserError, match="different class names"):
        Dataset(tmp_path)


def test_labelme_file_does_not_label_image_in_another_directory(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png", "b/2.png")
    for name in ("a/1", "a/2", "b/1"):
        write_labelme(tmp_path / f"{name}.json", [LABELME_POLYGON], imagePath=f"{name[-1]}.png")
    robustseg.init(tmp_path)
    (error,) = Dataset(tmp_path).index_split("all").errors
    assert "2.json has no image" in error
