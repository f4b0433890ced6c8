"""The confusion matrix, the evaluation loop, the bootstrap and `robustseg.evaluate`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as cityscapes_evaluation
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn.metrics import confusion_matrix, jaccard_score
from support import make_noise_image, make_stub_model, save_image, write_dataset, write_text

import robustseg
from robustseg import UserError
from robustseg.data.dataset import Dataset
from robustseg.evaluation.intervals import bootstrap_iou
from robustseg.evaluation.loop import Evaluator, LabeledImage
from robustseg.evaluation.metrics import ConfusionMatrix
from robustseg.evaluation.summary import build_evaluation_table


@given(st.integers(2, 254), st.integers(0, 1000))
def test_confusion_matrix_matches_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    targets, predictions = rng.integers(class_count, size=(2, 2, 9, 13), dtype=np.uint8)
    targets[0, :3] = 255
    classes = [str(index) for index in range(class_count)]
    confusion = ConfusionMatrix(classes, classes)
    for target, prediction in zip(targets, predictions, strict=True):
        confusion.update(target, prediction)
    expected = confusion_matrix(targets.ravel(), predictions.ravel(), labels=range(class_count))
    np.testing.assert_array_equal(confusion.matrix, expected)


def test_confusion_matrix_is_exact_above_the_float32_integer_limit():
    confusion, mask = ConfusionMatrix("ab", "ab"), np.zeros((4097, 4097), np.uint8)
    confusion.update(mask, mask)
    assert confusion.matrix[0, 0] == 4097**2


@pytest.mark.parametrize("uses_model", [False, True])
def test_evaluator_accumulates_one_confusion_matrix_per_group(uses_model):
    prediction, rgb = np.uint8([[0, 2, 2]]), make_noise_image(1, 3)
    if uses_model:
        evaluator = Evaluator.from_model(make_stub_model(list("abc"), prediction), "ab")
    else:
        evaluator = Evaluator.from_function(lambda image: prediction, "ab", "abc")
    image = LabeledImage(rgb, np.uint8([[0, 1, 255]]))
    evaluator.process_images([image, LabeledImage(rgb, np.uint8([[1, 1, 0]]), group="other")])
    (result,) = evaluator.iter_results([image])
    np.testing.assert_array_equal(result.mask, prediction)
    assert (result.embedding is not None) == uses_model
    assert result.confusion.matrix.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert evaluator.get_confusion().matrix.tolist() == [[2, 0, 0], [0, 0, 2]]
    assert evaluator.get_confusion("other").matrix.tolist() == [[0, 0, 1], [1, 0, 1]]


def test_evaluator_all_reduce_sums_ranks_and_preserves_the_local_matrix():
    evaluator = Evaluator.from_function(lambda image: image.target, "ab", "ab")
    communicator = SimpleNamespace(all_gather=lambda matrix: [matrix, np.array([[0, 5], [0, 0]])])
    assert evaluator.all_reduce_confusion(communicator).matrix.tolist() == [[0, 5], [0, 0]]  # An empty shard.
    evaluator.process_images([LabeledImage(make_noise_image(1, 2), np.uint8([[0, 1]]))])
    assert evaluator.all_reduce_confusion(communicator).matrix.tolist() == [[1, 5], [0, 1]]
    assert evaluator.get_confusion().compute_miou() == 100


def test_bootstrap_iou_matches_scipy():
    matrices = np.random.default_rng(0).integers(1, 100, (30, 2, 2)) ** 2

    def compute_counts(matrix):
        confusion = ConfusionMatrix("ab", "ab")
        confusion.matrix = matrix
        return confusion.compute_iou_counts()

    def compute_miou(indices):
        total = matrices[indices].sum(0)
        return 100 * np.mean(total.diagonal() / (total.sum(0) + total.sum(1) - total.diagonal()))

    expected = stats.bootstrap(
        [np.arange(30)], compute_miou, n_resamples=2000, method="percentile", random_state=0
    ).confidence_interval
    actual, _ = bootstrap_iou(compute_counts(matrices.sum(0)), list(map(compute_counts, matrices)))
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.8)


def test_evaluate_matches_the_dataset_level_jaccard_index(
    trained_model, day_dataset, night_dataset, tmp_path
):
    json_path = tmp_path / "new/scores.json"
    robustseg.evaluate(trained_model, [day_dataset, night_dataset], json=json_path)
    stored = json.loads(json_path.read_text())
    assert (list(stored["datasets"]), stored["protocol"]["split"]) == (["day", "night"], "val")
    images, masks = zip(
        *(sample.read() for sample in Dataset(night_dataset).list_samples("val")), strict=True
    )
    target, prediction = np.ravel(masks), np.ravel([trained_model.predict(rgb) for rgb in images])
    expected = 100 * jaccard_score(target, prediction, labels=range(9), average=None)
    score = stored["datasets"]["night"]
    assert list(score["iou"].values()) == pytest.approx(expected, abs=1e-4)
    assert score["miou"] == pytest.approx(expected.mean(), abs=1e-4)
    assert (list(score["pixels"].values()), score["images"]) == (np.bincount(target).tolist(), 3)


def test_evaluate_matches_classes_by_name_and_lists_unevaluated_classes(tmp_path):
    target = [[1, 1, 1, 0, 0, 3, 9]]  # road road road car car dog ignored
    prediction = [[0, 0, 3, 1, 2, 0, 0]]  # road road sky car bus road road
    data = write_dataset(tmp_path, {"a": target}, "name: x\nclasses: [car, road, bus, dog]\nignore: 9", "val")
    score = robustseg.evaluate(make_stub_model(["road", "car", "bus", "sky"], prediction), data).datasets["x"]
    assert score.iou == {"car": 50, "road": pytest.approx(200 / 3), "bus": None, "dog": None}
    assert (score.classes, score.unknown_to_model) == (["car", "road"], ["dog"])
    assert score.miou == pytest.approx((50 + 200 / 3) / 2)
    assert score.reference_miou == pytest.approx((50 + 200 / 3 + 0) / 3)
    assert score.pixels == {"car": 2, "road": 3, "bus": 0, "dog": 1}


def test_evaluate_matches_class_names_across_case_and_separators(tmp_path):
    target, prediction = [[0, 0, 1, 1, 2]], [[0, 0, 1, 0, 1]]
    datasets = [
        write_dataset(tmp_path / "lower", {"a": target}, "classes: [road, stop sign, caf\u00e9]", "val"),
        write_dataset(tmp_path / "upper", {"a": target}, "classes: [Road, Stop-Sign, CAFE\u0301]", "val"),
    ]
    result = robustseg.evaluate(make_stub_model(["ROAD", "stop_sign", "Caf\u00e9"], prediction), datasets)
    expected = 100 * jaccard_score(target[0], prediction[0], average=None)
    for score in result.datasets.values():
        assert list(score.iou.values()) == pytest.approx(expected)
    assert (result.datasets["upper"].classes[:2], result.protocol.class_map) == (["Road", "Stop-Sign"], {})
    assert [row[2] for row in build_evaluation_table(result).rows] == ["66.7", "33.3", "0.0"]


@pytest.mark.parametrize(
    ("dataset_classes", "model_classes", "class_map", "expected"),
    [
        ("a, A, b", ["A", "z", "B"], None, {"a": None, "A": 0, "b": 100}),
        ("a, c, b", ["A", "a_", "B"], None, {"a": None, "c": None, "b": 100}),
        ("a, A, b", ["a", "A", "b"], {"A": "x"}, {"a": 100, "x": 100, "b": 100}),
        ("a, A, b", ["a", "y", "b"], {"A": "x", "y": "A"}, {"a": 100, "x": None, "b": 100}),
        ("Car, Bus, Dog", ["car", "bus", "dog"], {"v": ["CAR", "bus"], "DOG": "ignore"}, {"v": 100}),
        ("sign, sign_, b", ["sign", "sign_", "B"], {"b": "c"}, {"sign": 100, "sign_": 100, "c": 100}),
        ("Sign, Lamp, b", ["sign", "light", "b"], {"SIGN": ["light", "lamp"]}, {"Sign": 100, "b": 100}),
        ("Road, Car, b", ["road", "car", "b"], {"Road": "road"}, {"road": 100, "Car": 100, "b": 100}),
    ],
)
def test_evaluate_resolves_name_variants_and_class_maps(
    dataset_classes, model_classes, class_map, expected, tmp_path
):
    data = write_dataset(tmp_path, {"a": [[0, 1, 2]]}, f"name: x\nclasses: [{dataset_classes}]", "val")
    result = robustseg.evaluate(make_stub_model(model_classes, [[0, 1, 2]]), data, class_map=class_map)
    assert result.datasets["x"].iou == expected


def test_evaluate_counts_unedited_predictions(tmp_path):
    data = write_dataset(tmp_path / "data", dict.fromkeys("abcd", np.eye(8)), split="val")
    model = make_stub_model(["a", "b", "c"], np.eye(8))
    robustseg.predict(model, data / "images/val", tmp_path / "out")
    for stem in "abc":
        shutil.copy(tmp_path / f"out/masks/{stem}.png", data / "masks/val")
    edited_mask = Image.open(data / "masks/val/c.png")
    edited_mask.putpixel((1, 0), 1)
    edited_mask.save(data / "masks/val/c.png")
    result = robustseg.evaluate(model, data, json=tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["datasets"]["data"]["model_labelled"] == 2
    assert "data: 2 of 4 masks are model-labelled and unedited." in str(result)
    last_row = build_evaluation_table(result).footer_rows[-1]
    assert last_row == ["model-labelled masks", "2"]


def test_evaluate_reports_overlap_with_the_training_images(trained_run, day_dataset, run_cli):
    _, stdout, _ = run_cli("evaluate", trained_run, day_dataset, "--split", "all")
    assert "trained on 8 of these images" in stdout


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("runs/isw/model", "runs/isw/model"),
        ("/home/ann/runs/isw/model", "isw/model"),
        ("../../ann/runs/isw/best", "isw/best"),
        ("/home/ann/edge.onnx", "edge.onnx"),
    ],
)
def test_evaluate_records_no_absolute_model_path(path, expected, tmp_path):
    model = make_stub_model(["a"], [[0]])
    model.path = Path(path)
    data = write_dataset(tmp_path, {"a": [[0]]}, split="val")
    assert robustseg.evaluate(model, data).protocol.model == expected


def test_evaluate_rejects_disjoint_classes_and_duplicate_dataset_names(trained_model, day_dataset, tmp_path):
    with pytest.raises(UserError, match="none of the model's classes"):
        robustseg.evaluate(trained_model, write_dataset(tmp_path, {"a": [[0]]}, split="val"))
    with pytest.raises(UserError, match="No mask"):
        robustseg.evaluate(make_stub_model(["b", "z"], [[0]]), tmp_path)
    with pytest.raises(UserError, match="both named 'day'"):
        robustseg.evaluate(trained_model, [day_dataset, day_dataset])


def test_evaluate_replaces_the_json_file_only_with_overwrite(trained_model, day_dataset, tmp_path):
    json_path = write_text(tmp_path / "scores.json", "existing")
    with pytest.raises(UserError, match="overwrite=True"):
        robustseg.evaluate(trained_model, day_dataset, json=json_path)
    assert json_path.read_text() == "existing"
    result = robustseg.evaluate(trained_model, day_dataset, json=json_path, overwrite=True)
    assert robustseg.Evaluation.model_validate_json(json_path.read_text()) == result


def test_evaluate_and_predicted_label_ids_match_cityscapes_scripts(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    classes = [label.name for label in cityscapes_evaluation.labels if not label.ignoreInEval]
    train_ids = np.uint8([cityscapes_evaluation.id2label[label_id].trainId % 255 for label_id in range(31)])
    target_paths = []
    for stem in ("ulm_000001_000019", "ulm_000002_000019"):
        label_ids = rng.integers(31, size=(40, 60), dtype=np.uint8)  # Without train, motorcycle and bicycle.
        is_correct = rng.random(label_ids.shape) < 0.6
        prediction = np.where(is_correct, train_ids[label_ids], rng.integers(18, size=label_ids.shape))
        # The stub model reads its prediction from the image.
        save_image(tmp_path / f"data/leftImg8bit/val/ulm/{stem}_leftImg8bit.png", np.uint8(prediction))
        target_path = save_image(tmp_path / f"data/gtFine/val/ulm/{stem}_gtFine_labelIds.png", label_ids)
        target_paths.append(str(target_path))
    model = make_stub_model(classes, lambda rgb: rgb[..., 0])
    robustseg.predict(model, tmp_path / "data/leftImg8bit/val", tmp_path / "out", formats="cityscapes")

    arguments = cityscapes_evaluation.args
    overrides = {"evalInstLevelScore": False, "quiet": True, "JSONOutput": False, "predictionWalk": None}
    for name, value in (overrides | {"predictionPath": str(tmp_path / "out/cityscapes")}).items():
        monkeypatch.setattr(arguments, name, value)
    prediction_paths = [cityscapes_evaluation.getPrediction(arguments, path) for path in target_paths]
    expected = cityscapes_evaluation.evaluateImgLists(prediction_paths, target_paths, arguments)

    actual = robustseg.evaluate(model, tmp_path / "data").datasets["cityscapes"]
    assert (actual.only_predicted, len(actual.classes)) == (["train", "motorcycle"], 16)
    assert [actual.iou[name] for name in actual.classes] == pytest.approx(
        [100 * expected["classScores"][name] for name in actual.classes], rel=1e-12
    )
    assert actual.reference_miou == pytest.approx(100 * expected["averageScoreClasses"], rel=1e-12)


@pytest.mark.parametrize(
    ("filename", "text", "encoding"),
    [
        ("map.yaml", "vehicle: [car, bus]\nno: [person]\nignore: [dog]", "utf-8"),
        ("map.yaml", "car: vehicle\r\nbus: vehicle\r\nperson: no\r\ndog: ignore\r\n", "utf-16"),
        ("map.csv", "from;to\r\ncar;vehicle\r\nbus ; vehicle\r\nperson;no\r\n;\r\ndog;ignore", "utf-8-sig"),
        ("map.txt", 'car\tvehicle\n"bus"\t"vehicle"\nperson\tno\ndog\tignore\n', "utf-16"),
    ],
)
def test_class_map_file_merges_renames_and_ignores_classes(filename, text, encoding, tmp_path):
    target, prediction = [[0, 0, 0, 1, 1, 2]], [[0, 1, 2, 2, 2, 0]]
    data = write_dataset(tmp_path, {"a": target}, "name: x\nclasses: [vehicle, no, dog]", "val")
    model = make_stub_model(["car", "bus", "person"], prediction)
    result = robustseg.evaluate(model, data, class_map=write_text(tmp_path / filename, text, encoding))
    assert result.datasets["x"].iou == pytest.approx({"vehicle": 200 / 3, "no": 200 / 3})
    assert result.protocol.class_map == {"car": "vehicle", "bus": "vehicle", "person": "no", "dog": "ignore"}


def test_class_map_applies_once_to_both_model_and_dataset(tmp_path):
    data = write_dataset(tmp_path, {"a": [[0, 1, 2]]}, "name: x\nclasses: [a, b, c]", "val")
    model = make_stub_model(list("abc"), [[0, 2, 1]])
    result = robustseg.evaluate(model, data, class_map={"a": "b", "b": "c"})
    assert result.datasets["x"].iou == {"b": 100, "c": 100}


@pytest.mark.parametrize(
    ("class_map", "message"),
    [({"x": ["raod"]}, "Did you mean 'road'"), ({"x": ["road"], "y": ["road"]}, "both 'x' and 'y'")],
)
def test_class_map_error_names_the_invalid_entry(class_map, message, trained_model, day_dataset):
    with pytest.raises(UserError, match=message):
        robustseg.evaluate(trained_model, day_dataset, class_map=class_map)


def test_class_map_does_not_skip_a_misspelled_first_row_as_a_header(trained_model, day_dataset, tmp_path):
    class_map_path = write_text(tmp_path / "map.csv", "raod,flat\nsidewalk,flat\n")
    with pytest.raises(UserError, match="Did you mean 'road'"):
        robustseg.evaluate(trained_model, day_dataset, class_map=class_map_path)
