"""Automatic `flip` and `hue`, class pooling, and the settings that models store and inherit."""

import colorsys
import json

import cv2
import numpy as np
import pytest
from support import TINY_SETTINGS, read_model_json, save_image

import robustseg
from robustseg.config.augmentation import resolve_flip_and_hue
from robustseg.config.inheritance import apply_inherited_settings
from robustseg.config.inputs import DatasetStats
from robustseg.config.schema import UserConfig
from robustseg.data.dataset import Dataset
from robustseg.data.synthetic import draw_scene, write_synthetic_dataset
from robustseg.dataloading.pooling import scan_datasets
from robustseg.formats.metadata import read_metadata

SETTINGS = TINY_SETTINGS | {"backbone": "test_efficientnet", "head": "light", "steps": 1, "crop": 32}
ARROW = np.array([(-8, -7), (10, 0), (-8, 7)])


def draw_discs(*labelled_centers):
    mask = np.zeros((48, 96), np.uint8)
    for label, center in labelled_centers:
        cv2.circle(mask, tuple(map(int, center)), 6, label, -1)
    return mask


def draw_left_right_pair(rng, index):
    center = rng.integers((25, 10), (70, 38))
    return draw_discs((1, center - (10, 0)), (2, center + np.array((10, 0))))


def draw_alternating_sides(rng, index):
    return draw_discs((1 + index % 2, rng.integers((10, 10), (35, 38)) + np.array((50 * (index % 2), 0))))


def draw_mirrored_arrows(rng, index):
    outline = ARROW * (1 - 2 * (index % 2), 1) + rng.integers((12, 10), (84, 38))
    return cv2.fillPoly(np.zeros((48, 96), np.uint8), [outline], 1 + index % 2)


def draw_random_positions(rng, index):
    return draw_discs(*((label, rng.integers((8, 8), (88, 40))) for label in (1, 2)))


def write_shape_dataset(
    directory, draw_mask, hues=(0.0, 0.5), classes="[ground, first, second]", image_count=20
):
    """Write the masks `draw_mask(rng, index)`, with images that show classes 1 and 2 in `hues`."""
    rng = np.random.default_rng(0)
    colors = np.uint8([(90, 90, 90), *(np.multiply(colorsys.hsv_to_rgb(hue, 0.8, 0.8), 255) for hue in hues)])
    for index in range(image_count):
        mask = draw_mask(rng, index)
        save_image(directory / f"images/{index}.png", colors[mask])
        save_image(directory / f"masks/{index}.png", mask)
    (directory / "dataset.yaml").write_text(f"images: images\nmasks: masks\nclasses: {classes}")
    return directory


def resolve_augmentation(directory, **settings):
    dataset_stats = DatasetStats.from_dataset(scan_datasets([Dataset(directory)]))
    return resolve_flip_and_hue(UserConfig(**settings), dataset_stats, resize=None)


@pytest.mark.parametrize(
    ("draw_mask", "image_count", "expected"),
    [
        (draw_left_right_pair, 20, False),
        (draw_left_right_pair, 5, False),
        (draw_alternating_sides, 20, False),
        (draw_mirrored_arrows, 20, False),
        (draw_random_positions, 20, True),
        (lambda rng, index: np.minimum(draw_scene("day", index, (48, 96))[1], 2), 20, True),
    ],
)
def test_auto_flip_is_disabled_only_if_flipping_swaps_classes(draw_mask, image_count, expected, tmp_path):
    assert (
        resolve_augmentation(write_shape_dataset(tmp_path, draw_mask, image_count=image_count)).flip
        is expected
    )


@pytest.mark.parametrize(("hues", "expected"), [((0.98, 0.04), 0), ((0, 0.3), 0.05), ((0.1, 0.1), 0.05)])
def test_auto_hue_is_zero_only_if_a_shift_confuses_classes(hues, expected, tmp_path):
    assert resolve_augmentation(write_shape_dataset(tmp_path, draw_random_positions, hues)).hue == expected


def test_auto_flip_is_enabled_for_few_images_with_many_classes(tmp_path):
    assert resolve_augmentation(write_synthetic_dataset(tmp_path, "day", {"train": range(4)}, (48, 72))).flip


def test_resolve_flip_and_hue_keeps_explicit_values(tmp_path):
    resolved = resolve_augmentation(
        write_shape_dataset(tmp_path, draw_left_right_pair, (0, 0.05)), flip=True, hue=0.1
    )
    assert (resolved.flip, resolved.hue) == (True, 0.1)
    assert UserConfig().see_through == 0


def test_scan_datasets_pools_classes_that_differ_in_spelling(tmp_path):
    spellings = {"a": "[ground, left_lung, other]", "b": "[Ground, Other, Left Lung]"}
    datasets = [
        Dataset(
            write_shape_dataset(tmp_path / key, draw_left_right_pair, classes=spellings[key], image_count=2)
        )
        for key in "ab"
    ]
    pooled = scan_datasets(datasets)
    assert pooled.classes == ["ground", "left_lung", "other"]
    sample = pooled.sources[1].train[0].sample
    np.testing.assert_array_equal(
        pooled.create_cache(None).read_sample(sample)[1], np.array([0, 2, 1])[sample.read()[1]]
    )


def test_distill_inherits_flip_and_hue_and_stores_no_absolute_path(tmp_path, capsys):
    teacher_data = write_shape_dataset(
        tmp_path / "teacher_data", draw_left_right_pair, (0, 0.05), image_count=6
    )
    teacher = robustseg.train(teacher_data, tmp_path / "teacher", **SETTINGS)
    assert "flip=false, since the masks show 'first' and 'second'" in capsys.readouterr().err
    student_data = write_shape_dataset(
        tmp_path / "data", draw_random_positions, classes="[Ground, First, Second]", image_count=3
    )
    student = robustseg.distill(
        teacher, student_data, tmp_path / "student", unlabelled=teacher_data / "images", **SETTINGS
    )
    stored = read_model_json(student / "model")
    assert (stored["recipe"]["flip"], stored["recipe"]["hue"]) == (False, 0)
    assert str(tmp_path) not in json.dumps(stored)
    finetuning_config = apply_inherited_settings(UserConfig(weights=str(student)))
    assert (finetuning_config.flip, finetuning_config.hue) == (False, 0)


def test_read_metadata_strips_the_paths_that_version_1_stored(tmp_path):
    content = {"architecture": {"backbone": "resnet18"}, "classes": ["a"], "colours": ["#000000"]}
    content["recipe"] = {
        "teacher": "C:\\Users\\me\\big",
        "objectives": {"/home/me/a.py:A": {"to": ["/home/me/x"]}},
    }
    content |= {
        "adapted_to": ["/home/me/night", "dusk/images"],
        "imported_command": "train.py --ckpt=/home/me/c",
    }
    (tmp_path / "model.json").write_text(json.dumps(content))
    metadata = read_metadata(tmp_path)
    assert metadata.recipe == {"teacher": "big", "objectives": {"a.py:A": {"to": ["x"]}}}
    assert (metadata.adapted_to, metadata.imported_command) == (["night", "dusk/images"], "train.py --ckpt=c")
