"""The output directory of `predict`: accumulation, resuming, and protection of edited results."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support import make_noise_image, make_stub_model, save_image, snapshot_directory

import robustseg
from robustseg import UserError
from robustseg.evaluation.drift import fit_drift_statistics
from robustseg.formats.coco_table import find_unedited_images
from robustseg.formats.provenance import MODEL_LABELLED_TAG, is_unedited_prediction
from robustseg.inference.manifest import MANIFEST_FILE
from robustseg.inference.options import InferenceOptions

CLASSES = ["dark", "light"]
ALL_OUTPUTS = {"formats": "coco", "confidence": True, "drift": True}


def build_model(channel=0, on_inference=lambda: None, classes=CLASSES, **options):
    """Return a model that thresholds `channel`. Storing that as `step` makes it part of the model digest."""

    def predict_mask(rgb):
        on_inference()
        return rgb[..., channel] > 127

    stub_model = make_stub_model(classes, predict_mask)
    drift = fit_drift_statistics(np.random.default_rng(0).normal(128, 9, (8, 3)).astype(np.float32))
    metadata = stub_model.metadata.model_copy(update={"step": channel, "drift": drift})
    return robustseg.Model(stub_model.path, metadata, stub_model.backend, InferenceOptions(**options))


def write_images(directory, stems, seed=0):
    for stem in stems:
        save_image(directory / f"{stem}.png", make_noise_image(6, 8, seed + ord(stem)))
    return directory


def read_json(path):
    return json.loads(path.read_text())


def read_results(directory):
    files = {
        path.relative_to(directory).as_posix(): data for path, data in snapshot_directory(directory).items()
    }
    return {name: data for name, data in files.items() if name != MANIFEST_FILE}


def get_annotations(coco, name):
    [image_id] = [image["id"] for image in coco["images"] if image["file_name"] == name]
    return [annotation for annotation in coco["annotations"] if annotation["image_id"] == image_id]


@pytest.fixture
def output_directory(tmp_path):
    """The results for `in/a.png`, `in/b.png` and `in/c.png`."""
    robustseg.predict(build_model(), write_images(tmp_path / "in", "abc"), tmp_path / "out", **ALL_OUTPUTS)
    return tmp_path / "out"


@pytest.mark.parametrize("overwrite", [False, True])
def test_predict_accumulates_results(overwrite, output_directory, tmp_path):
    model, inputs = build_model(), [tmp_path / "in", write_images(tmp_path / "more", "de")]
    robustseg.predict(model, inputs[1], output_directory, overwrite=overwrite, **ALL_OUTPUTS)
    robustseg.predict(model, inputs, tmp_path / "expected", **ALL_OUTPUTS)
    assert read_results(output_directory) == read_results(tmp_path / "expected")
    assert len(read_json(output_directory / "drift.json")["drift"]) == 5
    assert not any(str(tmp_path).encode() in data for data in snapshot_directory(output_directory).values())


def test_predict_computes_only_missing_results(output_directory, tmp_path):
    calls, expected = [], read_results(output_directory)
    model = build_model(on_inference=lambda: calls.append(1))
    (output_directory / "masks/b.png").unlink()
    robustseg.predict(model, tmp_path / "in", output_directory, **ALL_OUTPUTS)
    assert (len(calls), read_results(output_directory)) == (1, expected)
    (output_directory / "coco.json").unlink()
    robustseg.predict(model, tmp_path / "in", output_directory, **ALL_OUTPUTS)
    assert (len(calls), read_results(output_directory)) == (4, expected)


def test_predict_replaces_all_results_of_a_changed_input_only_with_overwrite(output_directory, tmp_path):
    write_images(tmp_path / "in", "a", seed=9)
    with pytest.raises(UserError, match=r"masks/a\.png.*other content.*overwrite=True"):
        robustseg.predict(build_model(), tmp_path / "in", output_directory)
    robustseg.predict(build_model(), tmp_path / "in", output_directory, overwrite=True)
    np.testing.assert_array_equal(
        Image.open(output_directory / "masks/a.png"), make_noise_image(6, 8, 106)[..., 0] > 127
    )
    assert sorted(path.name for path in (output_directory / "confidence").iterdir()) == ["b.png", "c.png"]
    assert list(read_json(output_directory / "drift.json")["drift"]) == ["b.png", "c.png"]


@pytest.mark.parametrize("change", ["nothing", "inputs", "model"])
def test_predict_keeps_edits(change, output_directory, tmp_path, capsys):
    with Image.open(output_directory / "masks/a.png") as mask:  # An editor may keep the text chunks.
        text = PngInfo()
        for key, value in mask.text.items():
            text.add_text(key, value)
    edited_mask = save_image(
        output_directory / "masks/a.png", np.ones((6, 8), np.uint8), pnginfo=text
    ).read_bytes()
    coco = read_json(output_directory / "coco.json")
    coco["categories"].append({"id": 7, "name": "added"})
    get_annotations(coco, "a.png")[0]["category_id"] = 7
    coco["annotations"] = [
        annotation for annotation in coco["annotations"] if annotation not in get_annotations(coco, "b.png")
    ]
    del coco["images"][1]
    (output_directory / "coco.json").write_text(json.dumps(coco | {"notes": "added"}, indent=4))

    write_images(tmp_path / "in", "cd", seed=9 * (change == "inputs"))
    model = build_model(int(change == "model"))
    for _ in range(2):
        robustseg.predict(model, tmp_path / "in", output_directory, formats="coco", overwrite=True)
    robustseg.predict(model, tmp_path / "in", tmp_path / "expected", formats="coco")
    merged, expected = read_json(output_directory / "coco.json"), read_json(tmp_path / "expected/coco.json")
    assert (output_directory / "masks/a.png").read_bytes() == edited_mask
    assert "masks/a.png" in capsys.readouterr().err
    assert get_annotations(merged, "a.png") == get_annotations(coco, "a.png")
    assert (merged["notes"], merged["categories"]) == ("added", coco["categories"])
    assert [image["file_name"] for image in merged["images"]] == ["a.png", "c.png", "d.png"]
    assert len({annotation["id"] for annotation in merged["annotations"]}) == len(merged["annotations"]) == 6
    for name in ("c.png", "d.png"):
        segmentations = [
            [annotation["segmentation"] for annotation in get_annotations(content, name)]
            for content in (merged, expected)
        ]
        assert segmentations[0] == segmentations[1]


def test_predict_keeps_edits_that_are_made_while_it_runs(output_directory, tmp_path):
    def edit_results():
        coco = read_json(output_directory / "coco.json")
        get_annotations(coco, "a.png")[0]["occluded"] = True
        (output_directory / "coco.json").write_text(json.dumps(coco))
        save_image(output_directory / "masks/a.png", np.ones((6, 8), np.uint8))

    inputs, model = write_images(tmp_path / "in", "a", seed=9), build_model(on_inference=edit_results)
    robustseg.predict(model, inputs, output_directory, formats="coco", overwrite=True)
    assert get_annotations(read_json(output_directory / "coco.json"), "a.png")[0]["occluded"]
    assert np.all(Image.open(output_directory / "masks/a.png"))


@pytest.mark.parametrize(
    ("changes", "message"), [({"channel": 1}, "another model"), ({"tile": 9999}, "tile=")]
)
def test_predict_never_mixes_models_or_settings(changes, message, output_directory, tmp_path):
    model, initial_files = build_model(**changes), snapshot_directory(output_directory)
    with pytest.raises(UserError, match=f"{message}.*overwrite=True"):
        robustseg.predict(model, tmp_path / "in", output_directory)
    with pytest.raises(UserError, match="those for b, c"):
        robustseg.predict(model, tmp_path / "in/a.png", output_directory, overwrite=True)
    assert snapshot_directory(output_directory) == initial_files
    robustseg.predict(model, tmp_path / "in", output_directory, overwrite=True)
    robustseg.predict(model, tmp_path / "in", tmp_path / "expected")
    assert read_results(output_directory) == read_results(tmp_path / "expected")


def test_predict_rejects_other_classes_if_a_mask_is_edited(output_directory, tmp_path):
    save_image(output_directory / "masks/a.png", np.ones((6, 8), np.uint8))
    with pytest.raises(UserError, match=r"other classes, and masks/a\.png has been edited"):
        robustseg.predict(
            build_model(classes=CLASSES[::-1]), tmp_path / "in", output_directory, overwrite=True
        )


def test_predict_identifies_a_model_by_its_weights(tmp_path):
    def predict_with_weights(directory_name, weights):
        (path := tmp_path / directory_name).mkdir(exist_ok=True)
        (path / "model.safetensors").write_bytes(weights)
        stub_model = build_model()
        model = robustseg.Model(path, stub_model.metadata, stub_model.backend)
        robustseg.predict(model, write_images(tmp_path / "in", "a"), tmp_path / "out")

    predict_with_weights("model", b"first")
    predict_with_weights("copy", b"first")
    with pytest.raises(UserError, match="another model"):
        predict_with_weights("model", b"second")


def test_predict_rejects_a_concurrent_call(tmp_path):
    inputs, errors = write_images(tmp_path / "in", "a"), []

    def start_second_call():
        with pytest.raises(UserError, match="Another process is writing") as error:
            robustseg.predict(build_model(), inputs, tmp_path / "out", overwrite=True)
        errors.append(error)

    robustseg.predict(build_model(on_inference=start_second_call), inputs, tmp_path / "out")
    assert len(errors) == 1


def test_predict_resumes_from_the_files_that_a_killed_process_leaves(tmp_path, monkeypatch):
    """A copy of the directory just before a rename has the content that SIGKILL would leave there."""
    inputs, copies, replace = write_images(tmp_path / "in", "ab"), [], type(tmp_path).replace

    def copy_and_replace(path, target):
        copies.append(shutil.copytree(tmp_path / "out", tmp_path / f"killed-{len(copies)}"))
        return replace(path, target)

    robustseg.predict(build_model(1), inputs, tmp_path / "out", formats="coco")
    with monkeypatch.context() as patch:
        patch.setattr("robustseg.inference.frame_predictor.IO_THREAD_COUNT", 1)
        patch.setattr("pathlib.Path.replace", copy_and_replace)
        robustseg.predict(build_model(), inputs, tmp_path / "out", formats="coco", overwrite=True)
    assert len(copies) > 6
    for copy in copies:
        with (copy / MANIFEST_FILE).open("a") as manifest:
            manifest.write('[["masks/incomplete line')
        robustseg.predict(build_model(), inputs, copy, formats="coco", overwrite=True)
        assert read_results(copy) == read_results(tmp_path / "out")


@pytest.mark.parametrize("stems", ["a", "d"])
def test_predict_leaves_results_without_a_manifest_unchanged(stems, output_directory, tmp_path):
    (output_directory / MANIFEST_FILE).unlink()
    inputs, initial_files = write_images(tmp_path / "more", stems), snapshot_directory(output_directory)
    with pytest.raises(UserError, match=f"no {MANIFEST_FILE}"):
        robustseg.predict(build_model(), inputs, output_directory, formats="coco", overwrite=True)
    assert snapshot_directory(output_directory) == initial_files


def test_predict_rejects_a_manifest_with_a_path_outside_the_directory(output_directory, tmp_path):
    manifest = output_directory / MANIFEST_FILE
    manifest.write_text(manifest.read_text().replace("masks/a.png", "../in/a.png"))
    with pytest.raises(UserError, match="outside the directory"):
        robustseg.predict(build_model(1), tmp_path / "in", output_directory, overwrite=True)


def test_is_unedited_prediction_depends_only_on_the_pixel_values(output_directory, tmp_path):
    path = shutil.copy(output_directory / "masks/a.png", tmp_path / "renamed.png")
    assert is_unedited_prediction(path)
    mask, text = Image.open(io.BytesIO(path.read_bytes())), PngInfo()
    for key, value in mask.text.items():
        text.add_text(key, value)
    assert is_unedited_prediction(save_image(path, mask, pnginfo=text, optimize=False, compress_level=9))
    mask.putpixel((0, 0), 1 - mask.getpixel((0, 0)))
    assert not is_unedited_prediction(save_image(path, mask, pnginfo=text))
    assert not is_unedited_prediction(tmp_path / "in/a.png")


def test_is_unedited_prediction_recognizes_a_mask_without_a_digest_by_its_encoding(tmp_path):
    mask, text = np.eye(8, dtype=np.uint8), PngInfo()
    text.add_text("Comment", MODEL_LABELLED_TAG)
    assert is_unedited_prediction(save_image(tmp_path / "a.png", mask, pnginfo=text, compress_level=2))
    assert not is_unedited_prediction(save_image(tmp_path / "a.png", mask, pnginfo=text))


def test_find_unedited_images_ignores_names_and_order(output_directory):
    coco = read_json(output_directory / "coco.json")
    get_annotations(coco, "b.png")[0]["category_id"] = 2
    coco["images"][0]["file_name"] = "renamed.png"
    coco["annotations"].reverse()
    (output_directory / "coco.json").write_text(json.dumps(coco))
    assert find_unedited_images(output_directory / "coco.json") == {"renamed.png", "c.png"}


def test_predict_rejects_pairing_an_edited_mask_with_another_image(output_directory, tmp_path):
    save_image(output_directory / "masks/a.png", np.ones((6, 8), np.uint8))
    initial_files, other_images = (
        read_results(output_directory),
        write_images(tmp_path / "other", "a", seed=9),
    )
    with pytest.raises(UserError, match=r"a\.png, an edited result for an input of the same name"):
        robustseg.predict(build_model(), other_images, output_directory, overwrite=True)
    assert read_results(output_directory) == initial_files


def test_predict_rejects_a_second_output_stem_for_one_input(output_directory, tmp_path):
    inputs = [tmp_path / "in", write_images(tmp_path / "other", "a", seed=9)]
    with pytest.raises(UserError, match="would write again as 'in/"):
        robustseg.predict(build_model(), inputs, output_directory, formats="coco")


def test_predict_identifies_a_model_whose_files_change_after_loading(trained_run, tmp_path):
    model = robustseg.load(shutil.copytree(trained_run / "model", tmp_path / "model"), "cpu")
    images = write_images(tmp_path / "in", "a")
    expected = robustseg.predict(model, images, tmp_path / "out")
    shutil.rmtree(tmp_path / "model")
    assert robustseg.predict(model, images, tmp_path / "out") == expected
