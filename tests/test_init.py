"""`robustseg.init`: detecting the layout, the annotation format and the classes."""

import json

import numpy as np
import pytest
from PIL import Image
from support import TINY_PAPER_SETTINGS, make_stub_model, save_image, snapshot_directory, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.data.synthetic import draw_scene

SCENES = [draw_scene("day", seed, (48, 72)) for seed in range(6)]
COLORS = np.random.default_rng(0).integers(256, size=(9, 3), dtype=np.uint8)


def write_scenes(root, image, mask, encode=lambda ids: ids, splits=("train", "val")):
    """Write four scenes to the first of `splits` and two to the second. Return the mask path of each image.

    `image` and `mask` are path templates, and `encode` converts class ids to the mask file's pixels.
    """
    masks = {}
    for index, (rgb, ids) in enumerate(SCENES):
        fields = {"n": index, "split": splits[index // 4], "drive": "abc"[index // 2]}
        masks[save_image(root / image.format(**fields), rgb)] = save_image(
            root / mask.format(**fields), encode(ids)
        )
    return masks


@pytest.mark.parametrize(
    ("image", "mask", "val_count"),
    [
        ("images/{split}/{n}.jpg", "masks/{split}/{n}.png", 2),
        ("{split}/img/{drive}/{n}.png", "{split}/ann/{drive}/{n}.png", 2),
        ("{split}_images/f{n}.jpg", "{split}_labels/f{n}_L.png", 2),
        ("{split}/{n}.png", "{split}annot/{n}.png", 2),
        ("frame{n}.jpg", "frame{n}_mask.png", 1),
        ("all/{n}.jpg", "all/{n}.png", 1),
        ("{drive}/rgb/rgb_{n}.png", "{drive}/seg/seg_{n}.png", 1),
        ("my photos/é {n}.v2.JPG", "my photos/labels/é {n}.v2.png", 1),
    ],
)
@pytest.mark.parametrize("encode", [lambda ids: 3 * ids, lambda ids: COLORS[ids]], ids=["ids", "colors"])
def test_init_pairs_files_and_lists_mask_values(image, mask, val_count, encode, tmp_path):
    masks = write_scenes(tmp_path, image, mask, encode, ("training", "valid"))
    result = robustseg.init(tmp_path)
    dataset = Dataset(tmp_path)
    assert {sample.image: sample.annotation.file for sample in dataset.list_samples("all")} == masks
    assert (len(dataset.list_samples("val")), len(dataset.classes)) == (val_count, 9)
    assert not robustseg.check(tmp_path).errors
    assert any("Rename each class" in warning for warning in result.doubts)


def test_init_output_trains_with_renamed_classes(tmp_path, run_cli):
    data = tmp_path / "data"
    write_scenes(data, "{n}.jpg", "{n}_mask.png", lambda ids: np.uint8(ids == 1) * 255)
    assert run_cli("init", data)[0] == 0
    text = (data / "dataset.yaml").read_text()
    write_text(data / "dataset.yaml", text.replace("background", "rest").replace("foreground", "thing"))
    assert run_cli("check", data)[0] == 0
    assert robustseg.load(robustseg.train(data, tmp_path / "run", **TINY_PAPER_SETTINGS)).classes == [
        "rest",
        "thing",
    ]


def test_init_ignores_255_in_multiclass_masks_with_warning(tmp_path):
    write_scenes(
        tmp_path, "i/{n}.jpg", "m/{n}.png", lambda ids: np.where(ids == 2, 255, ids).astype(np.uint8)
    )
    assert any("255" in warning for warning in robustseg.init(tmp_path).doubts)
    assert Dataset(tmp_path).label_mapping.indices[255] == 255


def test_init_reads_label_map_and_split_lists_of_cvat_export(tmp_path):
    write_scenes(tmp_path, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", lambda ids: COLORS[ids])
    write_scenes(tmp_path, "JPEGImages/{n}.jpg", "SegmentationObject/{n}.png")
    names = ["background", *"abcdefgh"]
    write_text(
        tmp_path / "labelmap.txt",
        "".join(f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(names, COLORS, strict=True)),
    )
    write_text(tmp_path / "ImageSets/Segmentation/train.txt", "1\n2\n3\n4\n5\n")
    write_text(tmp_path / "ImageSets/Segmentation/val.txt", "0\n")
    robustseg.init(tmp_path)
    dataset = Dataset(tmp_path)
    assert dataset.classes == names
    np.testing.assert_array_equal(dataset.list_samples("val")[0].read()[1], SCENES[0][1])


@pytest.mark.parametrize(
    ("images", "file"),
    [
        ("{split}", "{split}/_annotations.coco.json"),
        ("{split}2017", "annotations/instances_{split}2017.json"),
    ],
)
def test_init_detects_coco_export(images, file, tmp_path):
    for split in ("train", "val"):
        save_image(tmp_path / images.format(split=split) / "a.jpg", SCENES[0][0])
        content = {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 72, "height": 48}],
            "categories": [{"id": 1, "name": "car"}],
            "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]]}],
        }
        write_text(tmp_path / file.format(split=split), json.dumps(content))
    assert any("unannotated: ignore" in warning for warning in robustseg.init(tmp_path).doubts)
    splits = robustseg.check(tmp_path).splits
    assert [split.pixels for split in splits.values()] == [{"background": 48 * 72 - 81, "car": 81}] * 2


def test_init_does_not_overwrite_existing_config(day_dataset):
    original_files = snapshot_directory(day_dataset)
    with pytest.raises(UserError, match="already exists"):
        robustseg.init(day_dataset)
    assert snapshot_directory(day_dataset) == original_files


@pytest.mark.parametrize(
    ("mask", "encode", "message"),
    [
        ("m/{n}.jpg", lambda ids: ids, "JPEG alters labels"),
        ("m/{n}.png", lambda ids: 0 * ids, "Are they blank"),
        ("m/{n}.png", lambda ids: Image.fromarray(5 * ids).resize((288, 192), Image.BILINEAR), "smoothing"),
    ],
)
def test_init_reports_unusable_masks_without_writing_config(mask, encode, message, tmp_path):
    write_scenes(tmp_path, "i/{n}.jpg", mask, encode)
    with pytest.raises(UserError, match=message):
        robustseg.init(tmp_path)
    assert not (tmp_path / "dataset.yaml").exists()


def test_init_prefers_images_to_overlays(tmp_path):
    write_scenes(tmp_path, "vis/{n}.jpg", "masks/{n}.png")
    masks = write_scenes(tmp_path, "images/{n}.jpg", "masks/{n}.png")
    assert any("could also be vis/" in warning for warning in robustseg.init(tmp_path).doubts)
    assert [sample.image for sample in Dataset(tmp_path).list_samples("all")] == list(masks)


def test_init_includes_all_parts_and_reports_unused_images(tmp_path):
    for part in (1, 2):
        write_scenes(tmp_path, f"{{split}}_part{part}/i/{{n}}.jpg", f"{{split}}_part{part}/m/{{n}}.png")
    save_image(tmp_path / "extra/a.jpg", SCENES[0][0])
    assert any("1 in extra" in warning for warning in robustseg.init(tmp_path).doubts)
    assert len(Dataset(tmp_path).list_samples("all")) == 12


def test_init_lists_colors_if_palettes_conflict(tmp_path):
    rng = np.random.default_rng(0)

    def encode_with_shuffled_palette(ids):
        order = rng.permutation(9)
        image = Image.fromarray(np.uint8(order.argsort())[ids])
        image.putpalette(COLORS[order].tobytes())
        return image

    write_scenes(tmp_path, "i/{n}.jpg", "m/{n}.png", encode_with_shuffled_palette)
    robustseg.init(tmp_path)
    assert set(Dataset(tmp_path).label_mapping.indices) == {f"#{bytes(rgb).hex()}" for rgb in COLORS}
    write_text(tmp_path / "dataset.yaml", "images: i\nmasks: m\nclasses: [a, b, c, d, e, f, g, h, i]")
    assert "indices are not class ids" in robustseg.check(tmp_path).errors[0]
    with pytest.raises(UserError, match="indices are not class ids"):
        robustseg.evaluate(make_stub_model(["a", "b"], 0 * SCENES[0][1]), tmp_path, split="all")


def test_init_prefers_masks_to_coco_file_with_only_boxes(tmp_path):
    write_scenes(tmp_path, "i/{n}.jpg", "m/{n}.png")
    content = {
        "images": [{"id": 1, "file_name": "0.jpg", "width": 72, "height": 48}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": []}],
    }
    write_text(tmp_path / "boxes.json", json.dumps(content))
    robustseg.init(tmp_path)
    assert Dataset(tmp_path).config.masks == "m"


@pytest.mark.parametrize("level_count", [2, 40])
@pytest.mark.parametrize(
    ("image", "mask"), [("scans/{}.png", "gt/{}.png"), ("z/{}.png", "a/{}.png"), ("{}.png", "{}_m.png")]
)
def test_init_pairs_flat_images_with_their_masks(image, mask, level_count, tmp_path):
    rng, expected = np.random.default_rng(0), {}
    for index in range(3):
        ids = np.pad(np.ones((10, 30 + index), np.uint8), 15)
        ids[:5] = 2
        foreground = rng.integers(level_count, size=ids.shape, dtype=np.uint8) * np.uint8(255 // level_count)
        expected[save_image(tmp_path / image.format(index), 255 - foreground * (ids == 1))] = save_image(
            tmp_path / mask.format(index), ids
        )
    robustseg.init(tmp_path)
    assert {
        sample.image: sample.annotation.file for sample in Dataset(tmp_path).list_samples("all")
    } == expected


def test_init_reads_class_names_from_a_roboflow_export(tmp_path):
    write_scenes(tmp_path, "{split}/{n}.jpg", "{split}/{n}_mask.png", lambda ids: np.uint8(ids == 1))
    for split in ("train", "val"):
        write_text(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, thing\n")
    robustseg.init(tmp_path)
    assert Dataset(tmp_path).classes == ["background", "thing"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("bdd100k/images/10k/{split}/{n}.jpg", "bdd100k/labels/sem_seg/masks/{split}/{n}.png"),
        ("seg/images/{split}/0000000{n}-00000000.jpg", "seg/labels/{split}/0000000{n}-00000000_train_id.png"),
        ("RAND_CITYSCAPES/RGB/{n}.jpg", "RAND_CITYSCAPES/GT/LABELS/{n}.png"),
    ],
)
def test_init_prefers_custom_data_to_benchmark_in_subdirectory(image, mask, tmp_path):
    write_scenes(tmp_path, image, mask)
    save_image(tmp_path / "chart.png", SCENES[0][0])
    assert Dataset(tmp_path).config.benchmark
    expected = write_scenes(tmp_path, "images/{split}/{n}.jpg", "masks/{split}/{n}.png")
    with pytest.raises(UserError, match="robustseg init"):
        Dataset(tmp_path)
    robustseg.init(tmp_path)
    assert {
        sample.image: sample.annotation.file for sample in Dataset(tmp_path).list_samples("all")
    } == expected
