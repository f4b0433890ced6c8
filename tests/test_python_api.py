"""The Python interface: batches, tensors, bytes, the module, features, overlays, printing and the Hub."""

import io
import json
import re
import shutil
import sys
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import cv2
import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_plugins.linear_head import LinearHead
from PIL import Image
from support import (
    TINY_SETTINGS,
    compute_relative_error,
    make_metadata,
    make_noise_image,
    make_stub_model,
    read_training_log,
    write_dataset,
)

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import draw_scene
from robustseg.formats.metadata import ValidationScore
from robustseg.formats.model_card import render_model_card
from robustseg.models import registry
from robustseg.models.image_module import _resize_images

IMAGES = [draw_scene("day", index, (48, 72))[0] for index in range(3)]


def convert_to_tensor(images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255


def test_version_is_that_of_the_distribution():
    assert robustseg.__version__ == version("robustseg")


@pytest.mark.parametrize("method", ["predict", "logits", "confidence", "drift", "estimate_quality"])
def test_model_methods_give_the_results_of_a_loop_for_a_batch(method, trained_model):
    function, mixed_images = getattr(trained_model, method), [IMAGES[0], make_noise_image(30, 40), IMAGES[1]]
    results = function(mixed_images)
    assert isinstance(results, list)
    for actual, image in zip(results, mixed_images, strict=True):
        np.testing.assert_array_equal(actual, function(image))
    for batch in (np.stack(IMAGES), convert_to_tensor(IMAGES)):
        np.testing.assert_array_equal(function(batch), [function(image) for image in IMAGES])
    assert function([]) == []


def test_model_reads_bytes_and_tensors_like_arrays(trained_model):
    dark_image, inputs = IMAGES[0] // 8, []
    for image_format in ("PNG", "TIFF", "BMP"):
        Image.fromarray(dark_image).save(buffer := io.BytesIO(), image_format)
        inputs.append(buffer.getvalue())
    tensor = convert_to_tensor([dark_image])[0]
    inputs += [tensor.double().requires_grad_(), (255 * tensor).round().byte()]
    for actual in trained_model.logits(inputs):
        np.testing.assert_array_equal(actual, trained_model.logits(dark_image))
    gray = IMAGES[0][..., 0]
    np.testing.assert_array_equal(trained_model.logits(torch.tensor(gray)), trained_model.logits(gray))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"text", "The image of 4 bytes is not an image"),
        (io.BytesIO(b"text"), "The image of 4 bytes is not an image"),
        (".", "is a directory or a video"),
        (iter([]), "Expected one image"),
        (torch.zeros(48, 72, 3), "Expected a C × H × W"),
        (torch.linspace(-2, 2, 300).view(3, 10, 10), "as if it were normalised"),
    ],
)
def test_model_predict_names_the_fault_of_an_input(image, message, trained_model):
    with pytest.raises(UserError, match=message):
        trained_model.predict(image)


@pytest.mark.parametrize("resize", ["none", 9000, 4096])
def test_model_module_gives_the_logits_and_a_gradient(resize, trained_run):
    model, images = (
        robustseg.load(trained_run, "cpu", "float32", resize),
        [draw_scene("day", 0, (70, 100))[0]],
    )
    tensor = convert_to_tensor(images).requires_grad_()
    logits = model.module(tensor)
    assert compute_relative_error(logits.detach()[0], torch.tensor(model.logits(images[0]))) < 0.03
    logits.square().sum().backward()
    assert tensor.grad.abs().sum() > 0
    with pytest.raises(UserError, match="Expected a float N × 3"):
        model.module(tensor.byte())


@given(height=st.integers(1, 30), width=st.integers(1, 40))
def test_resize_images_matches_area_averaging_in_opencv(height, width):
    image = make_noise_image(31, 43).astype(np.float32)
    actual = _resize_images(torch.tensor(image).permute(2, 0, 1)[None], (height, width))[0].permute(1, 2, 0)
    np.testing.assert_allclose(
        actual, cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), atol=0.3
    )


def test_extract_features_equals_the_outputs_of_the_backbone(trained_model):
    features, outputs = trained_model.extract_features(IMAGES[0]), {}
    network = trained_model.module.network
    with network.backbone.register_forward_hook(lambda module, inputs, result: outputs.update(result)):
        trained_model.module(convert_to_tensor(IMAGES[:1]))
    assert list(features) == list(network.backbone.feature_info)
    np.testing.assert_allclose(features[network.last_feature], outputs[network.last_feature][0], atol=1e-3)


def test_draw_overlay_leaves_the_background_unpainted():
    model, image = make_stub_model(["object", "Background"], None), np.full((1, 2, 3), 100, np.uint8)
    overlay = robustseg.draw_overlay(image, np.array([[0, 1]]), model)
    assert np.asarray(overlay).tolist() == [[[58, 66, 74], [100, 100, 100]]]
    with pytest.raises(UserError, match="mask contains 2"):
        robustseg.draw_overlay(image, np.array([[0, 2]]), model)
    with pytest.raises(UserError, match=r"shape=\(2, 1\)"):
        robustseg.draw_overlay(image, np.zeros((2, 1)), model)


def test_predict_quality_writes_the_score_of_each_image(trained_model, day_dataset, tmp_path):
    robustseg.predict(trained_model, day_dataset / "images/val", tmp_path, quality=True)
    expected = {
        path.name: round(trained_model.estimate_quality(path), 1)
        for path in (day_dataset / "images/val").iterdir()
    }
    assert json.loads((tmp_path / "quality.json").read_text())["quality"] == expected


def test_model_prints_its_classes_as_text():
    model = make_stub_model(["<b>road", "car"], None)
    assert "<b>road, car" in str(model)
    assert "&lt;b&gt;road, car" in model._repr_html_()


def test_render_model_card_has_a_header_for_the_hub_and_escapes_names():
    update = {
        "classes": ["a|b", "<img>", "c"],
        "datasets": ["[x](y)"],
        "validation": ValidationScore(miou=61.25, images=20),
    }
    card = huggingface_hub.ModelCard(render_model_card(make_metadata("resnet18").model_copy(update=update)))
    assert (card.data.library_name, card.data.pipeline_tag) == ("robustseg", "image-segmentation")
    for expected in (r"a\|b", r"\<img\>", r"\[x\](y)", "61.2 on 20 images"):
        assert expected in card.text


@pytest.fixture
def mock_hub(trained_run, monkeypatch, tmp_path):
    """Serve `trained_run` as revision v1 of user/model, and return the directory of the downloaded files."""

    def download_snapshot(repository, revision, allow_patterns):
        if (repository, revision) != ("user/model", "v1"):
            raise OSError("404 Client Error")
        for path in trained_run.rglob("*.*"):
            if any(
                fnmatch(name := path.relative_to(trained_run).as_posix(), item) for item in allow_patterns
            ):
                (tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "hub" / name)
        return str(tmp_path / "hub")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return tmp_path / "hub"


@pytest.mark.parametrize("location", ["hf://user/model@v1", "hf://user/model@v1/model/"])
def test_load_downloads_only_the_model_from_the_hub(location, mock_hub, trained_model, day_dataset, run_cli):
    model = robustseg.load(location, "cpu", "float32")
    np.testing.assert_array_equal(model.logits(IMAGES[0]), trained_model.logits(IMAGES[0]))
    assert sorted(path.name for path in mock_hub.rglob("*.*")) == ["model.json", "model.safetensors"]
    assert run_cli("evaluate", location, day_dataset)[0] == 0


@pytest.mark.usefixtures("mock_hub")
@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf://user/other", "could not be downloaded .*404"),
        ("hf://model", "Write hf://user/model"),
        ("hf://user/model@v1/../..", "not a model"),
    ],
)
def test_load_reports_an_invalid_hub_location(location, message):
    with pytest.raises(UserError, match=message):
        robustseg.load(location)


def test_custom_head_trains_by_import_path_and_loads_only_with_its_class(
    day_dataset, run_cli, monkeypatch, tmp_path
):
    monkeypatch.setattr(registry, "HEADS", dict(registry.HEADS))
    head_file = Path(shutil.copy(Path(__file__).parent / "model_plugins/linear_head.py", tmp_path))
    import_path = f"{head_file}:LinearHead"
    run = robustseg.train(day_dataset, tmp_path / "run", head=import_path, **TINY_SETTINGS)
    assert "linear_head.py:" not in (run / "model/model.json").read_text() + (run / "run.json").read_text()
    with pytest.raises(UserError, match="Pass head=LinearHead to `load`"):
        robustseg.load(run)
    model = robustseg.load(run, head=LinearHead)
    assert isinstance(model.module.network.head, LinearHead)
    class_run = robustseg.train(day_dataset, tmp_path / "class", head=LinearHead, **TINY_SETTINGS)
    np.testing.assert_array_equal(
        robustseg.load(class_run, head=LinearHead).logits(IMAGES[0]), model.logits(IMAGES[0])
    )
    assert run_cli("evaluate", run, day_dataset, "--head", import_path)[0] == 0
    head_file.write_text(head_file.read_text(encoding="utf-8") + "# Edited.", encoding="utf-8")
    with pytest.raises(UserError, match=r"linear_head\.py has been edited"):
        robustseg.train(day_dataset, run, head=import_path, **TINY_SETTINGS)


def test_stored_import_path_of_a_head_is_never_imported(trained_run, day_dataset, tmp_path):
    (tmp_path / "marker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    content = json.loads((directory / "model.json").read_text())
    content["architecture"]["head"] = content["recipe"]["head"] = f"{tmp_path}/marker.py:Head"
    (directory / "model.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="no head"):
        robustseg.load(directory)
    with pytest.raises(UserError, match="no head"):
        robustseg.train(day_dataset, tmp_path / "run", weights=directory, steps=1)
    assert not (tmp_path / "ran").exists()


def test_train_writes_a_model_card_with_its_data_and_score(trained_run):
    score = read_training_log(trained_run)[-1]["final_val_miou"]
    card = (trained_run / "model/README.md").read_text(encoding="utf-8")
    assert f"{score:.1f} on 3 images" in card
    assert "| Training data | day |" in card


def invert_image(rgb, mask, rng):
    return 255 - rgb, mask


def test_train_accepts_a_function_for_its_import_path(day_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "invert_image", invert_image, raising=False)
    losses = [
        read_training_log(
            robustseg.train(day_dataset, tmp_path / str(index), transforms=value, **TINY_SETTINGS)
        )[-1]["loss"]
        for index, value in enumerate([[invert_image], "__main__:invert_image", []])
    ]
    assert losses[0] == losses[1] != losses[2]
    with pytest.raises(UserError, match="not a class or a function at the top level"):
        robustseg.train(
            day_dataset, tmp_path / "run", transforms=[lambda *sample: sample[:2]], **TINY_SETTINGS
        )


def test_init_names_binary_masks_alike_and_evaluate_prints_the_foreground_dice(tmp_path):
    for value in (1, 255):
        mask = np.uint8(np.indices((32, 32))[1] < 16) * np.uint8(value)
        directory = write_dataset(tmp_path / str(value), {"a": mask, "b": mask}, split="val")
        (directory / "dataset.yaml").unlink()
        robustseg.init(directory)
        model = make_stub_model(["background", "foreground"], np.indices((32, 32))[1] < 8)
        assert re.search(r"foreground Dice +66\.7", str(robustseg.evaluate(model, directory)))
