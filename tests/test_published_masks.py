"""The dataset config keys for lossy masks, one file for each class, valid masks and splits by directory."""

import hashlib
import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from published_support import (
    COLUMNS,
    IGNORED,
    SIZE,
    draw_disc,
    draw_ids,
    encode_binary,
    find_interior,
    open_dataset,
    read_masks,
    smooth_edges,
    write_files,
)
from support import make_noise_image, save_image, write_text

import robustseg
from robustseg import UserError
from robustseg.data.annotations.masks import MaskWriter
from robustseg.data.samples import count_model_labelled

PATHS = "images: i\nmasks: m\n"
IDS = np.array([draw_ids(index) for index in range(4)])
RAMP = np.uint8(2 * COLUMNS)
FIELD_OF_VIEW = draw_disc(48, 64, 46)
COLORS = np.uint8([[0, 0, 0], [200, 30, 30], [30, 60, 220]])
COLOR_CLASSES = "classes: {a: ['#000000'], b: ['#c81e1e'], c: ['#1e3cdc']}"


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path, "i/{}.png")
    return tmp_path


@pytest.mark.parametrize("classes", ["[a, b]", "{a: [0], b: [255]}"])
@pytest.mark.parametrize(
    ("suffix", "pixels", "threshold"),
    [
        ("png", RAMP, 100),
        ("png", np.dstack([RAMP, 0 * RAMP, 0 * RAMP]), 100),
        ("png", np.dstack([0 * RAMP] * 3 + [RAMP]), 100),
        ("png", RAMP * np.uint16(256), 25_600),
        ("png", RAMP >= 100, 128),
        ("png", np.uint8(RAMP >= 100), 128),
        ("gif", RAMP, 100),
        ("tif", np.float32(RAMP / 200), 0.5),
    ],
)
def test_mask_threshold_selects_levels_at_or_above_it(suffix, pixels, threshold, classes, root):
    write_files(root, "m/{}." + suffix, lambda _: pixels)
    dataset = open_dataset(root, f"{PATHS}classes: {classes}\nmask_threshold: {threshold}")
    np.testing.assert_array_equal(read_masks(dataset), [COLUMNS >= 50] * 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classes: [a, b]\nmask_threshold: 0.5", "levels up to 254.*mask_threshold=0.5"),
        ("classes: [a, b, c]\nmask_threshold: 128", "requires two classes"),
        ("classes: [a, b]\nmask_threshold: 0", "greater than 0"),
        ("classes: [a, b]\nmask_threshold: 9\nlossy_masks: true", "not both"),
        ("classes: [a, b]\nlossy_masks: true", "lists 0 and 1, which are less than 16 levels apart"),
        ("classes: [a, b]\nvalid_masks: m", "valid_mask_suffix"),
        ("classes: [a, b]\nvalid_masks: missing", "is not a mask file, or a directory"),
        ("classes: [a, b]\nsplit_by: directory", "at least two directories"),
        ("classes: [a, b]\nsplits: {train: site}", "'site', which is not a list file"),
    ],
)
def test_dataset_reports_invalid_mask_keys(text, message, root):
    write_files(root, "m/{}.png", lambda _: RAMP)
    with pytest.raises(UserError, match=message):
        read_masks(open_dataset(root, PATHS + text), "train")


@pytest.mark.parametrize(
    ("values", "classes"),
    [(COLORS, COLOR_CLASSES), (np.uint8([0, 255, 128]), "classes: {a: [0], b: [255], c: [128]}")],
)
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_lossy_mask_has_no_false_class_and_counts_ignored_pixels(suffix, values, classes, root):
    write_files(root, "m/{}." + suffix, lambda index: smooth_edges(values[IDS[index]]))
    masks = read_masks(open_dataset(root, PATHS + classes + "\nlossy_masks: true" * (suffix == "png")))
    for mask, ids in zip(masks, IDS, strict=True):
        interior = find_interior(ids, 4)
        np.testing.assert_array_equal(mask[interior], ids[interior])
        assert not (mask[:44] == 2).any()  # The edge of class 1 passes through the level of class 2.
    assert 0 < (ignored_count := (masks == IGNORED).sum()) < 0.03 * masks.size
    assert any(f"{ignored_count:,} pixels" in warning for warning in robustseg.check(root).warnings)


def test_lossy_mask_reports_unlisted_region(root):
    write_files(root, "m/{}.jpg", lambda index: np.uint8([0, 255, 60])[IDS[index]])
    text = PATHS + "classes: {a: [0], b: [255]}"
    with pytest.raises(UserError, match=r"0\.jpg has a region of about (59|6[01])"):
        read_masks(open_dataset(root, text))
    mask, interior = read_masks(open_dataset(root, text + "\nignore: rest"))[0], find_interior(IDS[0], 3)
    np.testing.assert_array_equal(mask[interior], np.uint8([0, 1, IGNORED])[IDS[0]][interior])


@pytest.mark.parametrize(
    ("template", "keys"),
    [
        ("m/LABEL/{}.png", "masks: m/{class}"),
        ("LABEL/{}.gif", "masks: '{class}'"),
        ("m/{}_LABEL.png", "masks: m\nmask_suffix: _{class}"),
        ("i/{}_LABEL_gt.png", "masks: i\nmask_suffix: _{class}_gt.png"),
        ("m/LABEL_{}.png", "masks: m\nmask_prefix: '{class}_'"),
        ("m/LABEL/{}-LABEL.tif", "masks: m/{class}\nmask_suffix: -{class}"),
    ],
)
def test_class_masks_combine_with_smaller_region_on_top(template, keys, root):
    outer, inner = draw_disc(40, 60, 30), draw_disc(40, 60, 10)
    write_files(root, template.replace("LABEL", "optic_disc"), lambda _: encode_binary(outer))
    write_files(root, template.replace("LABEL", "cup"), lambda _: np.uint8(inner), range(3))
    dataset = open_dataset(root, f"images: i\n{keys}\nunannotated: background")
    assert dataset.classes == ["background", "cup", "optic_disc"]
    np.testing.assert_array_equal(read_masks(dataset), [2 * outer - inner] * 3 + [2 * outer])


def test_class_masks_report_unlisted_label_once_and_image_without_masks(root):
    for label, class_index in (("a", 1), ("b", 2)):
        write_files(
            root, f"m/{label}/{{}}.png", lambda index, value=class_index: IDS[index] == value, range(3)
        )
    text = "images: i\nmasks: m/{class}\nunannotated: background\nclasses: {thing: [a]}"
    unlisted, unpaired = open_dataset(root, text).index_split("all").errors
    assert "the label 'b' (3 file(s))" in unlisted
    assert "3.png has no mask" in unpaired


@pytest.mark.parametrize(
    ("template", "keys"),
    [
        ("fov/{}.png", "valid_masks: fov"),
        ("i/fov/{}.gif", "valid_masks: i/fov"),
        ("m/{}_fov.tif", "valid_masks: m\nvalid_mask_suffix: _fov"),
        ("i/fov.png", "valid_masks: i/fov.png"),
    ],
)
def test_valid_masks_ignore_pixels_outside_them(template, keys, root):
    write_files(root, "m/{}.png", draw_ids)
    write_files(root, template, lambda _: encode_binary(FIELD_OF_VIEW))
    dataset = open_dataset(root, f"{PATHS}classes: [a, b, c]\n{keys}")
    np.testing.assert_array_equal(read_masks(dataset), np.where(FIELD_OF_VIEW, IDS, IGNORED))


def test_valid_masks_apply_to_coco_annotations(root):
    content = {
        "images": [{"id": 1, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 64, 0, 64, 96, 0, 96]]}],
    }
    write_text(root / "a.json", json.dumps(content))
    save_image(root / "fov/0.png", FIELD_OF_VIEW)
    dataset = open_dataset(root, "images: i\nannotations: a.json\nunannotated: background\nvalid_masks: fov")
    np.testing.assert_array_equal(read_masks(dataset), [np.where(FIELD_OF_VIEW, COLUMNS < 64, IGNORED)])


def test_valid_masks_apply_to_each_page_of_a_stack(tmp_path):
    regions = np.array([10 * index < COLUMNS for index in range(4)])
    stacks = {
        "i": make_noise_image(4 * SIZE[0], SIZE[1])[..., 0].reshape(IDS.shape),
        "m": IDS,
        "v": np.uint8(regions),
    }
    for name, pages in stacks.items():
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", pages, photometric="minisblack")
    dataset = open_dataset(tmp_path, PATHS + "classes: [a, b, c]\nvalid_masks: v")
    np.testing.assert_array_equal(read_masks(dataset), np.where(regions, IDS, IGNORED))


def test_valid_masks_keep_model_labelled_count(root):
    write_files(root, "fov/{}.png", lambda _: FIELD_OF_VIEW)
    write_files(root, "m/{}.png", draw_ids)
    (root / "m/0.png").write_bytes(
        MaskWriter("abc", ["#102030", "#ff0000", "#00ff00"]).encode(IDS[0], "0.png")
    )
    dataset = open_dataset(root, PATHS + "classes: [a, b, c]\nvalid_masks: fov")
    assert count_model_labelled(dataset.list_samples("all")) == 1


def test_valid_masks_report_missing_files_once_and_wrong_size(root):
    write_files(root, "m/{}.png", draw_ids)
    save_image(root / "fov/0.png", Image.new("L", (5, 4), 255))
    index = open_dataset(root, PATHS + "classes: [a, b, c]\nvalid_masks: fov").index_split("all")
    (error,) = index.errors
    assert "no valid mask for 3 image(s)" in error
    with pytest.raises(UserError, match=r"0\.png is 5×4"):
        index.samples[0].read()


def test_scan_and_hashes_follow_mask_keys_only_if_set(root):
    write_files(root, "m/{}.png", lambda _: RAMP)
    write_files(root, "fov/{}.png", lambda _: COLUMNS < 100)

    def scan(keys):
        dataset = open_dataset(root, f"{PATHS}classes: [a, b]\n{keys}")
        pixel_count = robustseg.check(root).splits["val"].pixels["b"]
        return pixel_count // SIZE[0], dataset.list_samples("val")[0].annotation.compute_hash()

    results = [scan("ignore: rest"), scan("mask_threshold: 100"), scan("mask_threshold: 120")]
    results.append(scan("mask_threshold: 120\nvalid_masks: fov"))
    write_files(root, "fov/{}.png", lambda _: COLUMNS < 90)
    results.append(scan("mask_threshold: 120\nvalid_masks: fov"))
    column_counts, hashes = zip(*results, strict=True)
    assert (column_counts, len(set(hashes))) == ((0, 78, 68, 40, 30), 5)
    assert hashes[0] == hashlib.sha256((root / "m/3.png").read_bytes()).hexdigest()
    assert (
        open_dataset(root, PATHS + "classes: [a, b]").serialize_label_mapping()
        == '[["a", "b"], [[0, 0], [1, 1]], false]'
    )


@pytest.mark.parametrize(
    ("keys", "train_sites", "val_sites"),
    [
        ("images: '*/i'\nmasks: '*/m'\nsplit_by: directory", "s1 s2", "s10"),
        ("images: '*/i'\nmasks: '*/m'\nsplits: {train: [s1, s10], val: s2}", "s1 s10", "s2"),
        ("images: '*/i'\nmasks: '*/m'\nsplits: {train: 's1*', val: s2/}", "s1 s10", "s2"),
        ("images: '{split}/i'\nmasks: '{split}/m'\nsplits: {train: [s2, s10], val: s1}", "s10 s2", "s1"),
    ],
)
def test_splits_keep_directories_whole(keys, train_sites, val_sites, tmp_path):
    for site in ("s1", "s2", "s10"):
        write_files(tmp_path, site + "/i/{}.png", draw_ids)
        write_files(tmp_path, site + "/m/{}.png", draw_ids)
    dataset = open_dataset(tmp_path, keys + "\nclasses: [a, b, c]")
    for split, sites in (("train", train_sites), ("val", val_sites)):
        actual = sorted(sample.image.parts[-3] for sample in dataset.list_samples(split))
        assert actual == sorted(4 * sites.split())
