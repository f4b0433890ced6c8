"""`robustseg.check`, the dataset scan and its cache."""

import os
import re
import shutil
from io import BytesIO
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support import TINY_PAPER_SETTINGS, make_noise_image, save_image, write_dataset, write_text

import robustseg
from robustseg import UserError
from robustseg.data import scan
from robustseg.data.dataset import Dataset
from robustseg.data.duplicates import find_near_duplicates
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.formats.masks import MaskReader

MASK = [[0, 1], [2, 1]]


@pytest.fixture
def invalid_dataset(tmp_path):
    """A data set in which each of the samples a to g has a different error."""
    data = write_dataset(tmp_path / "data", dict.fromkeys("acdefgh", MASK) | {"b": [[0, 9]], "g": [[0, 1]]})
    images, masks = data / "images/train", data / "masks/train"
    save_image(images / "a.png", make_noise_image(3, 5))
    (images / "c.png").write_text("not an image")
    (images / "d.png").unlink()
    (masks / "e.png").unlink()
    (masks / "f.png").write_bytes((masks / "f.png").read_bytes()[:45])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(images / "g.png", make_noise_image(1, 2), exif=exif)
    return data


EXPECTED_ERRORS_REGEX = (
    r"(?s)d\.png has no image.*e\.png has no mask.*a\.png is 5×3, but its mask.*2×2.*b\.png contains 9"
    r".*c\.png is not an image.*f\.png cannot be read.*g\.png is 1×2.*EXIF"
)


def test_check_reports_all_errors(invalid_dataset, run_cli):
    status, stdout, _ = run_cli("check", invalid_dataset)
    assert (status, stdout.count("Error: ")) == (1, 7)
    assert re.search(EXPECTED_ERRORS_REGEX, stdout)


def test_train_reports_all_errors_before_creating_run_directory(invalid_dataset, tmp_path):
    with pytest.raises(UserError, match=EXPECTED_ERRORS_REGEX):
        robustseg.train(invalid_dataset, tmp_path / "run", **TINY_PAPER_SETTINGS)
    assert not (tmp_path / "run").exists()


def test_scan_samples_returns_same_results_with_processes_and_threads(invalid_dataset, tmp_path, monkeypatch):
    dataset = Dataset(invalid_dataset)
    samples = dataset.index_split("train").samples
    expected = scan.scan_samples(dataset, samples, 2)
    monkeypatch.setenv("ROBUSTSEG_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setattr(scan, "_MIN_SAMPLES_FOR_PROCESSES", 0)
    assert scan.scan_samples(dataset, samples, 2) == expected


def test_check_counts_pixels_and_sizes_and_warns_of_missing_classes(tmp_path, run_cli):
    classes = "classes: [a, b, c]\nignore: 9"
    write_dataset(tmp_path, {"x": MASK, "y": [[0, 0, 9, 9]]}, classes)
    write_dataset(tmp_path, {"z": [[0, 1, 1]]}, classes, "val")
    result = robustseg.check(tmp_path)
    train = result.splits["train"]
    assert (train.pixels, train.images_with) == ({"a": 3, "b": 2, "c": 1}, {"a": 2, "b": 1, "c": 1})
    assert (train.sizes, train.ignored_pixels, result.errors) == ({(2, 2): 1, (1, 4): 1}, 2, [])
    assert result.warnings == ["No mask of 'val' contains c, which therefore cannot be evaluated on it."]
    status, stdout, _ = run_cli("check", tmp_path)
    assert status == 0
    assert ["a", "37.50", "2", "33.33", "1"] in map(str.split, stdout.splitlines())


def test_check_saves_overlay_grid_without_overwriting(tmp_path):
    write_dataset(tmp_path, {"x": np.ones((9, 9))}, "classes: [a, b]\ncolours: {b: '#ff0000'}")
    save_image(tmp_path / "images/train/x.png", np.full((9, 9, 3), (0, 0, 200), np.uint8))
    grid_path = robustseg.check(tmp_path, tmp_path / "grid.png").sheet
    np.testing.assert_allclose(np.asarray(Image.open(grid_path))[150, 150], (128, 0, 100), atol=1)
    with pytest.raises(UserError, match="already exists"):
        robustseg.check(tmp_path, grid_path)


def test_check_reports_exact_and_near_duplicates_across_splits(tmp_path):
    data = write_synthetic_dataset(
        tmp_path / "day", "day", {"train": range(12), "val": range(12, 18)}, (96, 144)
    )
    shutil.copy(data / "images/train/0003.png", data / "images/val/0012.png")
    Image.open(data / "images/train/0005.png").point(lambda level: 0.9 * level).save(
        file := BytesIO(), "JPEG"
    )
    Image.open(file).save(data / "images/val/0013.png")
    exact_warning, near_warning = (text for text in robustseg.check(data).warnings if "the same as" in text)
    assert re.search(r"0012\.png in 'val' is the same as .*0003\.png in 'train'", exact_warning)
    assert re.search(r"0013\.png in 'val' is nearly the same as .*0005\.png", near_warning)


@given(st.integers(0, 1000), st.sets(st.integers(0, 255), max_size=15))
def test_find_near_duplicates_matches_exhaustive_search(seed, flipped_bits):
    rng = np.random.default_rng(seed)
    *reference_hashes, unrelated_hash = (int.from_bytes(rng.bytes(32)) for _ in range(50))
    query_hash = reference_hashes[7] ^ sum(1 << bit for bit in flipped_bits)
    assert list(find_near_duplicates(reference_hashes, [unrelated_hash, query_hash])) == [(1, 7)]


def test_scan_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", {"a": MASK, "b": MASK})
    robustseg.train(data, tmp_path / "run", **TINY_PAPER_SETTINGS)
    with monkeypatch.context() as patch:
        patch.setattr(MaskReader, "read_values", Mock(side_effect=AssertionError))
        robustseg.train(data, tmp_path / "run", **TINY_PAPER_SETTINGS)
    original_stat = (data / "masks/train/b.png").stat()
    save_image(data / "masks/train/b.png", np.uint8([[0, 1], [2, 9]]))
    os.utime(data / "masks/train/b.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(UserError, match=r"b\.png contains 9"):
        robustseg.train(data, tmp_path / "another", **TINY_PAPER_SETTINGS)


def test_scan_cache_is_discarded_if_corrupt_or_if_classes_change(tmp_path):
    data = write_dataset(tmp_path, {"a": MASK})
    assert not robustseg.check(data).errors
    for file in (scan.get_cache_directory() / "surveys").iterdir():
        write_text(file, "{")
    assert not robustseg.check(data).errors
    write_text(data / "dataset.yaml", (data / "dataset.yaml").read_text().replace(", c", ""))
    assert "contains 2" in robustseg.check(data).errors[0]
