"""Training data from user code: `transforms` by import path, and a torch `Dataset` as a source."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_SETTINGS, make_noise_image, read_model_json, write_text
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import Subset, TensorDataset

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.training.torch_sources import write_torch_sources
from robustseg.training.trainer import Trainer
from robustseg.training.user_transforms import build_user_transforms

TRANSFORMS_CODE = """
import numpy as np

def fill(rgb, mask, rng, level: int = 0):
    return np.full_like(rgb, level), mask

class Add:
    def __init__(self, amount: int):
        self.amount = amount

    def __call__(self, rgb, mask, rng):
        return rgb + self.amount, np.ones_like(mask)

def to_float(rgb, mask, rng):
    return rgb / 255, mask

def shift_labels(rgb, mask, rng):
    return rgb, mask + 9

def image_only(rgb):
    return rgb
"""
IMAGE, MASK = make_noise_image(20, 24), np.arange(20 * 24).reshape(20, 24) % 2


class Items(TorchDataset):
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def test_transforms_apply_in_order_and_never_come_from_a_stored_run(day_dataset, tmp_path, monkeypatch):
    write_text(tmp_path / "mine.py", TRANSFORMS_CODE)
    recipe = write_text(
        tmp_path / "mine.yaml", "transforms: {mine.py:fill: {level: 7}, mine.py:Add: {amount: 3}}"
    )
    batches, run_step = [], Trainer.run_step

    def record_batch(trainer, step, batch, context):
        batches.append(batch)
        run_step(trainer, step, batch, context)

    monkeypatch.setattr(Trainer, "run_step", record_batch)
    run = robustseg.train(day_dataset, tmp_path / "run", recipe, **TINY_SETTINGS)
    assert [(rgb.unique().tolist(), labels.unique().tolist()) for rgb, labels in batches] == [([10], [1])] * 4
    assert list(read_model_json(run / "model")["recipe"]["transforms"]) == ["mine.py:fill", "mine.py:Add"]

    write_text(tmp_path / "mine.py", "raise AssertionError")
    with pytest.raises(UserError, match=r"Cannot resume.*transforms="):
        robustseg.train(day_dataset, run, **TINY_SETTINGS)
    manifest = json.loads((run / "run.json").read_text())
    del manifest["settings"]["transforms"]
    (run / "run.json").write_text(json.dumps(manifest))
    assert robustseg.train(day_dataset, run, **TINY_SETTINGS) == run


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fill", {"levl": 1}, "unknown key 'levl'. Did you mean 'level'"),
        ("Add", {}, "'amount' is missing"),
        ("image_only", {}, r"cannot be called with \(rgb, mask, rng\)"),
        ("np", {}, "cannot be called"),
        ("to_float", {}, r"as \(uint8 \[20, 24, 3\], uint8 \[20, 24\]\); got \(float64"),
        ("shift_labels", {}, "returned the label 10"),
    ],
)
def test_build_user_transforms_explains_an_invalid_transform(name, settings, message, tmp_path):
    table = {f"{write_text(tmp_path / 'mine.py', TRANSFORMS_CODE)}:{name}": settings}
    with pytest.raises(UserError, match=message):
        build_user_transforms(table, 2)[0](IMAGE, np.uint8(MASK), np.random.default_rng(0))


def test_write_torch_sources_preserves_each_kind_of_item():
    tensor, gray = torch.tensor(IMAGE).permute(2, 0, 1), np.uint16(IMAGE[..., 0]) * 16
    bands = np.dstack([IMAGE, IMAGE[..., :2]])
    items = Items(
        (IMAGE, MASK),
        (tensor, torch.tensor(MASK)[None].bool()),
        {"image": tensor / 255, "mask": torch.tensor(MASK).float()},
        [Image.fromarray(IMAGE), Image.fromarray(np.uint8(MASK))],
    )
    others = Items((gray, np.where(MASK, -100, 1)), (bands, MASK))
    with write_torch_sources({"train": items, "val": others}, ["a", "b"]) as (directory,):
        train_samples, (gray_sample, band_sample) = map(Dataset(directory).list_samples, ("train", "val"))
        np.testing.assert_equal([sample.read() for sample in train_samples], [(IMAGE, MASK)] * 4)
        np.testing.assert_equal(gray_sample.page.decode()[..., 0], gray)
        np.testing.assert_equal(gray_sample.read_mask(None), np.where(MASK, 255, 1))
        np.testing.assert_equal(band_sample.page.decode(range(1, 6)), bands)
    assert not directory.exists()


def test_train_on_a_torch_dataset_matches_the_same_files(day_dataset, tmp_path):
    dataset = Dataset(day_dataset)
    images, masks = zip(*(sample.read() for sample in dataset.list_samples("train")), strict=True)
    tensors = TensorDataset(
        torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255, torch.tensor(np.stack(masks))
    )
    data, arguments = (
        {"train": tensors, "val": Subset(tensors, [0])},
        TINY_SETTINGS | {"classes": dataset.classes},
    )
    runs = [
        robustseg.train(data, tmp_path / "torch", **arguments),
        robustseg.train(day_dataset, tmp_path / "files", **TINY_SETTINGS),
    ]
    assert len({(run / "model/model.safetensors").read_bytes() for run in runs}) == 1
    assert robustseg.train(data, runs[0], **arguments) == runs[0]  # It recognises the same data.
    with write_torch_sources(tensors, dataset.classes) as (directory,):
        assert Dataset(directory).has_automatic_split


@pytest.mark.parametrize(
    ("data", "classes", "message"),
    [
        (Items((IMAGE, MASK)), None, "Items needs the name of each label"),
        (Items(), ["a"], "is empty"),
        (Items(IMAGE), ["a"], r"Items\[0\] is a ndarray"),
        (Items((IMAGE, MASK)), ["a"], r"Items\[0\] has the value 1, but there are 1 classes"),
        (Items((IMAGE / 128 - 1, MASK)), ["a", "b"], "has values from -1 to"),
        (Items((IMAGE, MASK.T)), ["a", "b"], r"image of \(20, 24\) and a mask of \(24, 20\)"),
        ({"test": Items()}, ["a"], "has the splits"),
        ([(IMAGE, MASK)], ["a", "b"], "contains a tuple"),
        ("directory", ["a"], "`classes` applies to a torch Dataset"),
    ],
)
def test_train_explains_an_invalid_torch_dataset(data, classes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        robustseg.train(data, tmp_path, classes=classes, **TINY_SETTINGS)
