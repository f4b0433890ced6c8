"""Parsing `dataset.yaml`, and pairing images with masks."""

import numpy as np
import pytest
from support import make_noise_image, save_image, write_dataset

from robustseg import UserError
from robustseg.data.dataset import Dataset

PATH_KEYS = "images: images/{split}\nmasks: masks/{split}\n"
MASK = [[0, 1], [2, 1]]


def open_dataset(tmp_path, text, encoding="utf-8"):
    (tmp_path / "dataset.yaml").write_bytes(text.encode(encoding))
    return Dataset(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dataset_config_reads_windows_encodings_and_yaml_keywords_as_names(encoding, tmp_path):
    text = PATH_KEYS + "classes:\n  no: 010\n  1: [1, 2]\n  null: [3]\n  grün: 4\nignore: 255\n"
    dataset = open_dataset(tmp_path, text.replace("\n", "\r\n").replace("/", "\\"), encoding)
    assert dataset.classes == ["no", "1", "null", "grün"]
    assert dataset.label_mapping.indices == {10: 0, 1: 1, 2: 1, 3: 2, 4: 3, 255: 255}
    assert (dataset.name, dataset.config.images) == (tmp_path.name, "images/{split}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clases: [a, b]", "unknown key 'clases'. Did you mean 'classes'"),
        ("classes:\n  a: 0\n  a: 1", "line 5: 'a' is given twice"),
        ("classes: [a, b, a]", "'a' is listed twice"),
        ("classes: {a: [0, 1], b: [1]}", "1 is listed under both 'a' and 'b'"),
        ("classes: [a, b]\nignore: [1]", "1 is listed under both 'b' and 'ignore'"),
        ("classes:\n  a: #804080\n  b: '#000000'", "needs quotes"),
        ("classes:\n  a: [#804080]\n  b: ['#000000']", "needs quotes"),
        ("classes: {a: 0, b: '#ffffff'}", "both ids and colours"),
        ("classes: {a: 0, b: 0.5}", "'0.5' is neither an integer id"),
        ("classes: [a]", "and has 1"),
        ("classes: {0: road, 1: car}", "name: .values"),
        ("classes: [a, b]\nignore: #000000", "needs quotes"),
        ("classes: [a, b]\nroot: {split}/x", "needs quotes"),
        ("classes: [a, b]\nannotations: a.json", "either `masks`"),
        ("label_map: labelmap.txt", "`unannotated: background`.*`unannotated: ignore`"),
        ("classes:\n\ta: 0", "spaces, not tabs"),
        ("classes: [a, b]\ncolours: {c: '#ffffff'}", "no class 'c'"),
    ],
)
def test_dataset_config_error_names_file_and_cause(text, message, tmp_path):
    with pytest.raises(UserError, match=f"(?s)dataset.yaml.*{message}"):
        open_dataset(tmp_path, PATH_KEYS + text)


def test_dataset_pairs_files_by_relative_path_and_stem(tmp_path):
    write_dataset(tmp_path, {"x/a.1": MASK, "y/a.1": MASK})
    save_image(tmp_path / "images/train/caf\u00e9 b.JPG", make_noise_image(2, 2))
    save_image(tmp_path / "masks/train/cafe\u0301 b.png", np.uint8(MASK))
    samples = Dataset(tmp_path / "dataset.yaml").list_samples("train")
    assert [(sample.image.name, sample.annotation.file.parent.name) for sample in samples] == [
        ("caf\u00e9 b.JPG", "train"),
        ("a.1.png", "x"),
        ("a.1.png", "y"),
    ]


def test_dataset_supports_mask_directory_inside_image_directory(tmp_path):
    save_image(tmp_path / "a.jpg", make_noise_image(2, 2))
    save_image(tmp_path / "masks/a.png", np.uint8(MASK))
    (sample,) = open_dataset(tmp_path, "images: .\nmasks: masks\nclasses: [a, b, c]").list_samples("all")
    assert sample.read()[1].tolist() == MASK


def test_dataset_reports_each_unpaired_or_duplicate_file(tmp_path):
    write_dataset(tmp_path, dict.fromkeys("abc", MASK))
    (tmp_path / "masks/train/a.png").unlink()
    (tmp_path / "images/train/b.png").unlink()
    save_image(tmp_path / "images/train/c.jpg", make_noise_image(2, 2))
    with pytest.raises(
        UserError, match=r"(?s)3 problems.*same stem.*a\.png has no mask.*b\.png has no image"
    ):
        Dataset(tmp_path).list_samples("train")


def test_dataset_reports_missing_or_empty_split(tmp_path):
    dataset = Dataset(write_dataset(tmp_path, {"a": MASK}))
    with pytest.raises(UserError, match="no 'val' split"):
        dataset.list_samples("val")
    (tmp_path / "images/val").mkdir()
    with pytest.raises(UserError, match="val contains no images"):
        dataset.list_samples("val")
