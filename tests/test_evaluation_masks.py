"""`evaluate` on a directory of predicted masks, and its handling of training images."""

import csv
import hashlib
import json
import subprocess

import numpy as np
import pytest
from fork_server import PYTHON
from PIL import Image
from sklearn.metrics import jaccard_score
from support import make_stub_model, save_image, write_dataset, write_text

import robustseg
from robustseg.errors import UserError

STEMS = ("a", "b", "c")
LABEL_IDS = np.uint8([7, 8, 26])
COLORS = np.uint8([[128, 64, 128], [70, 70, 70], [0, 0, 142]])
CONFIG = """name: x
classes: {road: [7], wall: [8], car: [26]}
ignore: rest
colours: {road: '#804080', wall: '#464646', car: '#00008e'}"""


def make_masks(seed, class_count=3):
    """Return 16×24 masks by stem, which consist of 8×8 blocks."""
    blocks = np.random.default_rng(seed).integers(class_count, size=(len(STEMS), 2, 3), dtype=np.uint8)
    return dict(zip(STEMS, blocks.repeat(8, 1).repeat(8, 2), strict=True))


TARGETS, PREDICTIONS = make_masks(0), make_masks(1)


def compute_ious(targets, predictions, class_count=3):
    flat_masks = (np.ravel(list(masks.values())) for masks in (targets, predictions))
    return pytest.approx(100 * jaccard_score(*flat_masks, labels=range(class_count), average=None))


def get_ious(result, name="x"):
    return list(result.datasets[name].iou.values())


def write_masks(directory, masks=PREDICTIONS, encode=lambda mask: mask, name="{}.png"):
    for stem, mask in masks.items():
        save_image(directory / name.format(stem), encode(mask))
    return directory


def make_palette_image(indices, colors):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colors).tobytes())
    return image


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    masks = {stem: LABEL_IDS[mask] for stem, mask in TARGETS.items()}
    return write_dataset(tmp_path_factory.mktemp("data"), masks, CONFIG, "val")


@pytest.mark.parametrize(
    ("encode", "encoding"),
    [
        (lambda mask: mask, "indices"),
        (lambda mask: mask.astype(np.uint16), "indices"),
        (lambda mask: make_palette_image(mask, [[0, 0, 0], [128, 0, 0], [0, 128, 0]]), "indices"),
        (lambda mask: LABEL_IDS[mask], "labels"),
        (lambda mask: COLORS[mask], "colours"),
        (lambda mask: make_palette_image(2 - mask, COLORS[::-1]), "colours"),
    ],
)
def test_evaluate_infers_the_encoding_of_predicted_masks(encode, encoding, data, tmp_path):
    result = robustseg.evaluate(write_masks(tmp_path, encode=encode), data)
    assert get_ious(result) == compute_ious(TARGETS, PREDICTIONS)
    assert result.protocol.mask_values == {"x": encoding}


@pytest.mark.parametrize("classes", ["{background: [0], crack: [1]}", "{crack: [1], other: [0]}"])
@pytest.mark.parametrize(
    ("encode", "name"),
    [
        (lambda mask: mask * np.uint8(255), "{}.png"),
        (lambda mask: mask * np.uint8(255), "{}.jpg"),
        (lambda mask: np.uint8(mask * 150 + np.arange(24) * 4), "{}.png"),
        (lambda mask: np.uint8([[0, 0, 0], [200, 0, 0]])[mask], "{}.png"),
    ],
)
def test_evaluate_reads_binary_masks(encode, name, classes, tmp_path):
    targets, predictions = make_masks(0, 2), make_masks(1, 2)
    data = write_dataset(tmp_path / "x", targets, f"classes: {classes}", "val")
    iou = robustseg.evaluate(write_masks(tmp_path / "out", predictions, encode, name), data).datasets["x"].iou
    assert [iou.get("background", iou.get("other")), iou["crack"]] == compute_ious(targets, predictions, 2)


def test_evaluate_counts_pixels_without_a_class_as_false_negatives(data, tmp_path):
    predictions = {stem: np.where(mask == 1, np.uint8(255), mask) for stem, mask in PREDICTIONS.items()}
    assert get_ious(robustseg.evaluate(write_masks(tmp_path, predictions), data)) == compute_ious(
        TARGETS, predictions
    )


def test_evaluate_requires_mask_values_for_ambiguous_masks(tmp_path):
    data = write_dataset(tmp_path / "x", {"a": [[1, 2, 3]]}, "classes: {a: [1], b: [2], c: [3]}", "val")
    masks = write_masks(tmp_path / "out", {"a": np.uint8([[1, 2, 2]])})
    with pytest.raises(UserError, match=r"ambiguous.*mask_values='indices'.*mask_values='labels'"):
        robustseg.evaluate(masks, data)
    assert get_ious(robustseg.evaluate(masks, data, mask_values="labels")) == [100, 50, 0]
    assert get_ious(robustseg.evaluate(masks, data, mask_values="indices")) == [0, 0, 50]


def test_evaluate_names_predicted_classes_by_a_label_map(data, tmp_path):
    masks = write_masks(tmp_path / "out", encode=lambda mask: 30 - mask)
    label_map = write_text(tmp_path / "labels.txt", "30: Road\n29: wall\n28: vehicle\n")
    result = robustseg.evaluate(masks, data, mask_values=label_map, class_map={"vehicle": "car"})
    assert get_ious(result) == compute_ious(TARGETS, PREDICTIONS)


@pytest.mark.parametrize("subdirectory", ["", "masks", "masks/val"])
def test_evaluate_scores_the_output_of_predict_like_its_model(subdirectory, data, tmp_path):
    model = make_stub_model(["car", "sky", "road"], lambda rgb: rgb[..., 0] % 3)
    robustseg.predict(model, data / "images", tmp_path, confidence=True)
    expected = robustseg.evaluate(model, data, boundary=True).datasets
    assert robustseg.evaluate(tmp_path / subdirectory, data, boundary=True).datasets == expected


@pytest.mark.parametrize("name", ["val/{}.png", "run 1/{}_pred.png", "pred_{}.bmp", "{}.png.png"])
def test_evaluate_matches_predicted_masks_by_stem(name, data, tmp_path):
    result = robustseg.evaluate(write_masks(tmp_path, name=name), data)
    assert get_ious(result) == compute_ious(TARGETS, PREDICTIONS)


def test_evaluate_matches_equal_stems_by_directory(data, tmp_path):
    other_data = write_dataset(tmp_path / "y", TARGETS, split="val")
    with pytest.raises(UserError, match=r"a\.png matches both"):
        robustseg.evaluate(write_masks(tmp_path / "flat"), [data, other_data])
    write_masks(tmp_path / "out/x/val")
    write_masks(tmp_path / "out/x/train", TARGETS)
    write_masks(tmp_path / "out/y", make_masks(2))
    result = robustseg.evaluate(tmp_path / "out", [data, other_data])
    assert get_ious(result) == compute_ious(TARGETS, PREDICTIONS)
    assert get_ious(result, "y") == compute_ious(TARGETS, make_masks(2))


def test_evaluate_matches_the_pages_of_a_stack(tmp_path):
    def save_stack(path, masks):
        first, *others = map(Image.fromarray, masks.values())
        save_image(path, first, save_all=True, append_images=others)

    for directory in ("images", "masks"):
        save_stack(tmp_path / "x" / directory / "val/stack.tif", TARGETS)
    write_text(
        tmp_path / "x/dataset.yaml", "images: images/{split}\nmasks: masks/{split}\nclasses: [a, b, c]"
    )
    save_stack(tmp_path / "tiff/stack.tif", PREDICTIONS)
    write_masks(tmp_path / "pages", dict(enumerate(PREDICTIONS.values())), name="stack/{:06}.png")
    for name in ("tiff", "pages"):
        assert get_ious(robustseg.evaluate(tmp_path / name, tmp_path / "x")) == compute_ious(
            TARGETS, PREDICTIONS
        )


@pytest.mark.parametrize(("name", "step"), [("a.tif", 1), ("a.png", 1), ("a.tif", 2)])
def test_evaluate_cuts_the_windows_of_a_raster_from_one_mask(name, step, tmp_path, monkeypatch):
    monkeypatch.setattr("robustseg.formats.tiff.MAX_UNSPLIT_PIXELS", 50)
    monkeypatch.setattr("robustseg.formats.rasters._WINDOW_SIDE", 8)
    for directory in ("images", "masks"):
        save_image(tmp_path / "x" / directory / "val/a.tif", TARGETS["a"])
    write_text(
        tmp_path / "x/dataset.yaml", "images: images/{split}\nmasks: masks/{split}\nclasses: [a, b, c]"
    )
    save_image(tmp_path / "out" / name, PREDICTIONS["a"][::step, ::step])
    score = robustseg.evaluate(tmp_path / "out", tmp_path / "x").datasets["x"]
    assert score.images == 6
    assert score.reference_miou == pytest.approx(
        100 * jaccard_score(TARGETS["a"].ravel(), PREDICTIONS["a"].ravel(), average="macro")
    )


def test_evaluate_resizes_masks_and_names_surplus_files(data, tmp_path, run_cli):
    write_masks(tmp_path, PREDICTIONS | {"surplus": TARGETS["a"]}, lambda mask: mask[::2, ::4])
    _, stdout, stderr = run_cli("evaluate", tmp_path, data, "--json", tmp_path / "scores.json")
    score = json.loads((tmp_path / "scores.json").read_text())["datasets"]["x"]
    assert (list(score["iou"].values()), score["resized"]) == (compute_ious(TARGETS, PREDICTIONS), 3)
    assert "3 predicted masks had another size" in stdout
    assert "surplus.png" in stderr


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"masks": {"a": TARGETS["a"], "c": TARGETS["c"]}}, [], "b.png has no predicted mask"),
        ({"name": "train/{}.png"}, [], "read as a directory of predicted masks"),
        ({"encode": np.transpose}, [], "Rotate the prediction"),
        ({"encode": lambda mask: np.uint8(255) * (mask > 0)}, [], "(0, 255) do not fit the 3 classes"),
        ({"name": "{}.jpg"}, [], "is a JPEG"),
        ({"encode": lambda mask: mask + 1}, ["--mask-values", "indices"], "contains 3"),
        ({}, ["--mask-values", "binary"], "two classes"),
        ({}, ["--mask-values", "colors"], "Did you mean 'colours'"),
        ({}, ["--flip"], "no model runs"),
        ({}, ["--exclude-trained-on", "all"], "training images are unknown"),
    ],
)
def test_evaluate_refuses_unusable_masks(options, arguments, message, data, tmp_path, run_cli):
    status, _, stderr = run_cli("evaluate", write_masks(tmp_path, **options), data, *arguments)
    assert status == 1
    assert message in stderr


def test_evaluate_scores_masks_without_torch(data, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from robustseg.cli.app import main; main()"
    arguments = [
        "evaluate",
        write_masks(tmp_path / "out", TARGETS),
        data,
        "--boundary",
        "--per-image",
        "rows.csv",
    ]
    process = subprocess.run([PYTHON, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["image"], row["miou"], row["foreground_hd95"]) for row in csv.DictReader(file)]
    assert rows == [(f"{stem}.png", "100.0", "0.0") for stem in STEMS]


@pytest.mark.parametrize(
    ("exclusion", "stems", "expected_counts"),
    [(None, "abc", (2, 1, 0)), ("labelled", "bc", (1, 1, 1)), ("all", "c", (0, 0, 2))],
)
def test_evaluate_counts_and_excludes_training_images(exclusion, stems, expected_counts, data):
    hashes = [hashlib.sha256((data / f"images/val/{stem}.png").read_bytes()).hexdigest() for stem in STEMS]
    model = make_stub_model(["road", "wall", "car"], PREDICTIONS["a"])
    model.metadata = model.metadata.model_copy(
        update={"training_images": hashes[:1], "unlabelled_images": hashes[1:2]}
    )
    score = robustseg.evaluate(model, data, exclude_trained_on=exclusion).datasets["x"]
    assert (score.trained_on, score.trained_on_unlabelled, score.excluded_trained_on) == expected_counts
    assert (
        list(score.pixels.values())
        == np.bincount(np.ravel([TARGETS[stem] for stem in stems]), minlength=3).tolist()
    )


def test_evaluate_refuses_to_exclude_every_image(trained_model, day_dataset):
    with pytest.raises(UserError, match="trained on all 8 images"):
        robustseg.evaluate(trained_model, day_dataset, split="train", exclude_trained_on="labelled")
