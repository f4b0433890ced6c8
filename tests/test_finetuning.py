"""Fine-tuning a trained robustseg model, which `weights` names."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from configs import make_config
from safetensors.torch import load_file
from support import TINY_PAPER_SETTINGS, read_model_json, write_dataset

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.dataloading.loader import TrainLoader
from robustseg.dataloading.pooling import scan_datasets
from robustseg.dataloading.source_weights import resolve_sampling_weights
from robustseg.training.setup import RunSetup

# With this learning rate, the trained weights equal the initial weights.
NO_UPDATE_SETTINGS = {"steps": 1, "batch_size": 2, "crop": 48, "lr": 1e-30, "device": "cpu"}


def load_final_weights(run_directory):
    return load_file(run_directory / "model/model.safetensors")


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data", {"a": [[0, 1, 2]] * 3}, "classes: [road, dog, sky]")


def test_finetuning_keeps_the_weights_of_classes_with_the_same_name(
    trained_run, trained_model, dataset, tmp_path
):
    tuned_run = robustseg.train(dataset, tmp_path / "tuned", weights=trained_run, **NO_UPDATE_SETTINGS)
    base_weights, tuned_weights = load_final_weights(trained_run), load_final_weights(tuned_run)
    base_rows = [trained_model.classes.index(name) for name in ("road", "sky")]
    # A run without an auxiliary loss has no auxiliary head.
    assert tuned_weights.keys() == {key for key in base_weights if not key.startswith("aux_head.")}
    for key in (key for key in tuned_weights if key.endswith(("weight", "bias"))):
        actual, expected = tuned_weights[key], base_weights[key]
        if actual.shape != expected.shape:  # A classifier, with one row per class.
            actual, expected = actual[[0, 2]], expected[base_rows]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-20)
    assert tuned_weights["head.classify.weight"].shape[0] == 3
    base, tuned = read_model_json(trained_run / "model"), read_model_json(tuned_run / "model")
    assert (tuned["architecture"], tuned["classes"]) == (base["architecture"], ["road", "dog", "sky"])
    assert set(tuned["training_images"]) > set(base["training_images"])


def test_finetuning_inherits_method_and_resize_unless_they_are_set(dataset, tmp_path, capsys):
    base_run = robustseg.train(
        dataset, tmp_path / "base", **TINY_PAPER_SETTINGS, method="baseline", resize=4096
    )
    tuned_run = robustseg.train(dataset, tmp_path / "tuned", weights=base_run, **NO_UPDATE_SETTINGS)
    metadata = read_model_json(tuned_run / "model")
    assert (metadata["recipe"]["method"], metadata["recipe"]["freeze_norms"]) == ("baseline", False)
    assert metadata["resize"] == 4096

    isw_run = robustseg.train(dataset, tmp_path / "isw", weights=base_run, method="isw", **NO_UPDATE_SETTINGS)
    assert "at layer1, layer2, stem" in capsys.readouterr().err
    torch.testing.assert_close(
        *(load_final_weights(run)["backbone.stem.weight"] for run in (isw_run, base_run))
    )

    shutil.rmtree(base_run)
    assert robustseg.train(dataset, tuned_run, weights=base_run, **NO_UPDATE_SETTINGS) == tuned_run


def test_finetuning_rejects_an_incompatible_base_model(trained_run, dataset, tmp_path):
    output_directory, backbone = tmp_path / "run", TINY_PAPER_SETTINGS["backbone"]
    with pytest.raises(UserError, match=f"has backbone='{backbone}', but backbone='resnet50' was requested"):
        robustseg.train(dataset, output_directory, "paper", weights=trained_run, **NO_UPDATE_SETTINGS)
    with pytest.raises(UserError, match="has head='deeplabv3plus', but head='light' was requested"):
        robustseg.train(dataset, output_directory, weights=trained_run, head="light", **NO_UPDATE_SETTINGS)
    weights_file = trained_run / "model/model.safetensors"
    with pytest.raises(UserError, match=r"model\.safetensors is one file of a model"):
        robustseg.train(dataset, output_directory, weights=weights_file, **NO_UPDATE_SETTINGS)
    assert not output_directory.exists()


def write_sources(directory, new_config=""):
    """Write 16 images of only class `a` and 1 of only class `b`, and return the two data sets."""
    old = write_dataset(directory / "old", {str(index): np.zeros((32, 32)) for index in range(16)})
    return old, write_dataset(
        directory / "new", {"0": np.ones((32, 32))}, f"classes: [a, b, c]\n{new_config}"
    )


@pytest.mark.parametrize(
    ("is_finetuning", "new_config", "expected_fraction"),
    [
        (False, "", 1 / 17),
        (True, "", 1 / 3),
        (True, "sampling_weight: 1", 1 / 17),
        (False, "sampling_weight: 48", 3 / 4),
    ],
)
def test_sampling_weights_set_the_fraction_of_a_small_source(
    is_finetuning, new_config, expected_fraction, tmp_path
):
    dataset = scan_datasets([Dataset(path) for path in write_sources(tmp_path, new_config)])
    dataset.sampling_weights = resolve_sampling_weights(dataset, is_finetuning)
    loader = TrainLoader(dataset, make_config(crop=32, rare_classes=0, weather=0, blur=False).data)
    assert np.mean([1 in loader[index][1] for index in range(500)]) == pytest.approx(
        expected_fraction, abs=0.05
    )


def test_sampling_weight_has_no_effect_on_a_single_source(tmp_path):
    dataset = scan_datasets([Dataset(write_sources(tmp_path, "sampling_weight: 5")[1])])
    assert resolve_sampling_weights(dataset, is_finetuning=True) is None


def test_finetuning_resumes_with_its_stored_sampling_weights(trained_run, tmp_path, monkeypatch):
    sources, run, settings = (
        write_sources(tmp_path),
        tmp_path / "run",
        NO_UPDATE_SETTINGS | {"weights": trained_run},
    )
    loader_weights, build_loader = [], RunSetup.build_loader

    def record_weights(setup, dataset, *arguments):
        loader_weights.append(dataset.sampling_weights)
        return build_loader(setup, dataset, *arguments)

    monkeypatch.setattr(RunSetup, "build_loader", record_weights)
    robustseg.train(sources, run, **settings)
    manifest = json.loads((run / "run.json").read_text())
    assert manifest.pop("sampling_weights") == [1, 8]
    (run / "run.json").write_text(json.dumps(manifest))  # As version 0.1.0 wrote it.
    robustseg.train(sources, run, **settings)
    assert loader_weights == [[1, 8], None]
    with pytest.raises(UserError, match=r"new has sampling_weight=none in run\.json, but sampling_weight=2"):
        robustseg.train(write_sources(tmp_path, "sampling_weight: 2"), run, **settings)


def test_finetuning_compares_with_the_base_model_on_each_source(trained_run, day_dataset, tmp_path, capsys):
    fog, rain = (
        write_synthetic_dataset(tmp_path / name, name, splits, (48, 72))
        for name, splits in [
            ("fog", {"train": range(20, 22), "val": range(22, 24)}),
            ("rain", {"train": range(30, 31)}),
        ]
    )
    settings = NO_UPDATE_SETTINGS | {"lr": 0.01, "steps": 3, "precision": "float32"}
    run = robustseg.train([day_dataset, fog, rain], tmp_path / "run", weights=trained_run, **settings)
    with (run / "logs/csv/base_comparison.csv").open() as file:
        *rows, rain_row = csv.DictReader(file)
    assert list(rain_row.values()) == ["rain", "0", "", ""]
    for column, path in (("base_miou", trained_run), ("miou", run)):
        expected = robustseg.evaluate(robustseg.load(path, "cpu", "float32"), [day_dataset, fog]).datasets
        assert {row["source"]: float(row[column]) for row in rows} == pytest.approx(
            {name: score.miou for name, score in expected.items()}, abs=0.05
        )
    assert re.search(
        rf"fog +2 +{float(rows[1]['base_miou']):.1f} +{float(rows[1]['miou']):.1f} ", capsys.readouterr().err
    )


def test_train_suggests_finetuning_to_lengthen_a_finished_run(trained_run, day_dataset):
    with pytest.raises(
        UserError, match=r"steps=60 was requested.*add weights='.*isw' and choose another `out`"
    ):
        robustseg.train(day_dataset, trained_run, **TINY_PAPER_SETTINGS | {"steps": 60})
