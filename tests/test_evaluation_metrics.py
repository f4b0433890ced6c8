"""Dice, precision, recall, the mIoU's interval, the boundary metrics and the per-image table."""

import csv
import json
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn.metrics import jaccard_score, precision_recall_fscore_support
from support import make_stub_model, save_image, write_dataset, write_text

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.evaluation.boundaries import compute_boundary_scores
from robustseg.evaluation.intervals import compute_iou_intervals, compute_t_critical
from robustseg.evaluation.metrics import ConfusionMatrix
from robustseg.evaluation.summary import build_evaluation_table
from robustseg.formats.metadata import read_versioned_json

SEEDS = st.integers(0, 2**32 - 1)
OVERLAP_FIELDS = ("dice", "precision", "recall", "mean_dice", "foreground_miou", "miou_interval")
BOUNDARY_FIELDS = ("boundary_f1", "hd95", "foreground_boundary_f1", "foreground_hd95")


def make_mask_pair(rng, size, class_count):
    """Return two similar masks of `size`, with smooth regions of up to `class_count` classes."""
    logits = rng.normal(size=(class_count, 4, 4)) + rng.normal(size=(class_count, 1, 1))
    zoom = (1, size[0] / 4, size[1] / 4)
    return [
        np.uint8(ndimage.zoom(logits + rng.normal(0, 0.2, logits.shape), zoom, order=1).argmax(0))
        for _ in range(2)
    ]


def compute_expected_boundary_score(target, prediction):
    """Return the boundary F1 and HD95 of two binary masks, from SciPy's erosion and distance transform."""
    diagonal = math.hypot(*target.shape)
    if not (target.any() and prediction.any()):
        return 0, diagonal
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in (target, prediction)]
    distances = [ndimage.distance_transform_edt(~first)[second] for first, second in (edges, edges[::-1])]
    precision, recall = (np.mean(values <= 0.0075 * diagonal) for values in distances)
    f1 = 200 * precision * recall / max(precision + recall, 1e-12)
    return f1, max(np.quantile(values, 0.95) for values in distances)


def write_mask_pairs(directory, pairs, classes):
    """Write a data set whose images are the predictions in `pairs`, which are keyed by stem."""
    targets = {stem: target for stem, (target, _) in pairs.items()}
    write_dataset(directory, targets, f"{classes}\nignore: 255", "val")
    for stem, (_, prediction) in pairs.items():
        save_image(directory / f"images/val/{stem}.png", np.uint8(prediction))
    return directory


def make_identity_model(classes):
    """Return a model of `classes` that predicts the first channel of its input."""
    return make_stub_model(classes, lambda rgb: rgb[..., 0])


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_table_rows(result):
    table = build_evaluation_table(result)
    return {name: cells for name, *cells in (*table.rows, *table.footer_rows)}


@settings(max_examples=25)
@given(st.integers(2, 254), SEEDS)
def test_iou_counts_match_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    target, prediction = rng.integers(class_count, size=(2, 20, 30), dtype=np.uint8)
    prediction = np.where(rng.random(target.shape) < 0.4, target, prediction)
    target[:3] = 255
    classes = [str(index) for index in range(class_count)]
    confusion = ConfusionMatrix(classes, classes)
    confusion.update(target, prediction)
    counts, labels = confusion.compute_iou_counts(), np.unique(target[3:])
    expected = precision_recall_fscore_support(
        target[3:].ravel(), prediction[3:].ravel(), labels=labels, average=None, zero_division=np.nan
    )
    for actual, fractions in zip((counts.precision, counts.recall, counts.dice), expected[:3], strict=True):
        assert actual == pytest.approx(
            {str(label): 100 * value for label, value in zip(labels, fractions, strict=True) if value >= 0}
        )


@given(st.integers(1, 260), st.integers(1, 260), st.integers(1, 5), st.sampled_from([0, 0.001, 0.1]), SEEDS)
def test_boundary_scores_match_scipy(height, width, class_count, noise_probability, seed):
    rng = np.random.default_rng(seed)
    target, prediction = make_mask_pair(rng, (height, width), class_count)
    for mask in (target, prediction):
        is_noise = rng.random(mask.shape) < noise_probability
        mask[is_noise] = rng.choice([0, 253, 255], is_noise.sum())
    actual = compute_boundary_scores(target, prediction)
    assert list(actual) == sorted({*np.unique([target, prediction]).tolist()} - {255})
    for index, score in actual.items():
        assert score == pytest.approx(compute_expected_boundary_score(target == index, prediction == index))


@pytest.mark.parametrize(("offset", "expected_f1"), [(0, 100), (3, 100), (4, 0), (399, 0)])
def test_boundary_scores_of_parallel_lines_depend_on_the_tolerance(offset, expected_f1):
    target, prediction = np.full((2, 300, 400), 255, np.uint8)  # The tolerance is 3.75 pixels.
    target[:, 0] = prediction[:, offset] = 7
    assert compute_boundary_scores(target, prediction) == {7: (expected_f1, offset)}


def test_iou_intervals_match_explicit_resampling_across_chunks():
    rng = np.random.default_rng(1)
    overlaps = np.sort(rng.integers(1, 2**31, (600, 3, 3)), 2)[..., [0, 2, 1]]
    overlaps[2:, 1] = overlaps[:, 2] = 0  # A rare class, and an absent one.

    def compute_miou(indices):
        totals = overlaps[indices].sum(0)
        return np.mean([100 * intersection / union for intersection, union, count in totals if count])

    rng, indices = np.random.default_rng(0), np.arange(600)
    resampled = [compute_miou(rng.integers(600, size=600)) for _ in range(1000)]
    tail = stats.norm.cdf(np.sqrt(600 / 599) * stats.t.ppf(0.025, 599))
    jackknifed = [compute_miou(indices % 100 != group) for group in range(100)]
    miou = compute_miou(indices)
    centers = [miou, 100 * miou - 99 * np.mean(jackknifed)]
    t_intervals = stats.t.interval(0.95, 99, centers, np.sqrt(99) * np.std(jackknifed))
    bounds = [*np.quantile(resampled, [tail, 1 - tail]), *np.ravel(t_intervals)]
    assert compute_iou_intervals(overlaps, 600)[0] == pytest.approx((min(bounds), max(bounds)))


def test_iou_interval_from_ten_images_covers_the_miou_of_all_with_rare_classes():
    rng, shape = np.random.default_rng(0), (400, 12)
    is_present = rng.random(shape) < np.geomspace(1, 0.05, 12)
    target_pixels = is_present * np.ceil(1000 * rng.lognormal(0, 0.9, shape))
    recall = np.linspace(0.95, 0.35, 12)
    intersections = np.floor(target_pixels * rng.beta(6 * recall, 6 * (1 - recall), shape))
    unions = target_pixels + rng.integers(40, size=shape)
    overlaps = np.stack([intersections, unions, target_pixels], 2)
    expected = 100 * np.mean(intersections.sum(0) / unions.sum(0))
    intervals = [compute_iou_intervals(rng.choice(overlaps, 10, replace=False), 10)[0] for _ in range(100)]
    assert sum(low <= expected <= high for low, high in intervals) >= 90


@settings(max_examples=5)
@given(SEEDS)
def test_evaluate_matches_oracles_with_a_class_map_and_ignored_pixels(tmp_path_factory, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("data")
    pairs = {str(index): make_mask_pair(rng, (120, 150), 6) for index in range(3)}
    for target, _ in pairs.values():
        target[40:60, 30:90], target[:2, :2], target[-1, -1] = 255, 0, 1
    write_mask_pairs(directory, pairs, "name: x\nclasses: [Back-Ground, car, bus, road, dog, hood]")
    score = robustseg.evaluate(
        make_identity_model(["background", "bus", "car", "ROAD", "sky", "hood"]),
        directory,
        class_map={"vehicle": ["car", "bus"], "hood": "ignore"},
        boundary=True,
        per_image=directory / "images.csv",
    ).datasets["x"]

    names, lookup = ["Back-Ground", "vehicle", "road"], np.array([0, 1, 1, 2] + [-1] * 252)
    targets, predictions = lookup[np.array(list(pairs.values()))].swapaxes(0, 1)
    predictions[targets < 0] = -1
    pixels, labels = (targets[targets >= 0], predictions[targets >= 0]), np.unique(targets[targets >= 0])
    iou = 100 * jaccard_score(*pixels, labels=labels, average=None)
    precision, recall, dice, _ = precision_recall_fscore_support(
        *pixels, labels=labels, average=None, zero_division=0
    )
    for actual, expected in ((score.precision, precision), (score.recall, recall), (score.dice, dice)):
        assert [actual[names[label]] or 0 for label in labels] == pytest.approx(100 * expected)
        assert (list(actual), actual["dog"]) == ([*names, "dog"], None)
    assert (score.mean_dice, score.foreground_miou) == pytest.approx((100 * dice.mean(), iou[1:].mean()))

    assert score.boundary_f1
    assert score.hd95
    rows, class_means = read_csv_rows(directory / "images.csv"), []
    for label in labels:
        name, image_scores = names[label], []
        for row, target, prediction in zip(rows, targets == label, predictions == label, strict=True):
            cells = [row[f"{metric}:{name}"] for metric in ("boundary_f1", "hd95", "iou")]
            if union := (target | prediction).sum():
                image_scores.append(compute_expected_boundary_score(target, prediction))
                expected = [*image_scores[-1], 100 * (target & prediction).sum() / union]
                assert list(map(float, cells)) == pytest.approx(expected, abs=1e-4)
            else:
                assert cells == ["", "", ""]
        class_means.append(np.mean(image_scores, 0))
        assert (score.boundary_f1[name], score.hd95[name]) == pytest.approx(class_means[-1])
    assert (score.foreground_boundary_f1, score.foreground_hd95) == pytest.approx(np.mean(class_means[1:], 0))


def test_evaluate_interval_equals_that_of_the_report(trained_model, day_dataset, tmp_path):
    report = robustseg.report([trained_model], day_dataset, tmp_path, stress_limit=1)
    expected = report.models[0].domains["day"].miou
    result = robustseg.evaluate(trained_model, day_dataset)
    assert result.datasets["day"].miou_interval == (expected.low, expected.high)
    assert get_table_rows(result)["95% confidence interval"] == [f"{expected.low:.1f}–{expected.high:.1f}"]


def test_evaluate_scores_missed_spurious_and_absent_classes(tmp_path):
    empty, full = np.zeros((3, 4)), np.ones((3, 4))  # The diagonal is 5 pixels.
    pairs = {
        "absent": (empty, empty),
        "correct": (full, full),
        "ignored": (255 * full, full),
        "missed": (full, 2 * full),
        "spurious": (3 * full, full),
    }
    classes = ["background", "crack", "rust", "dent"]
    data = write_mask_pairs(tmp_path, pairs, f"name: x\nclasses: {classes}")
    result = robustseg.evaluate(make_identity_model(classes), data, boundary=True, per_image=data / "a.csv")
    score = result.datasets["x"]
    assert score.precision == {"background": 100, "crack": 50, "rust": None, "dent": None}
    assert score.boundary_f1 == pytest.approx({"background": 100, "crack": 100 / 3, "rust": None, "dent": 0})
    assert score.hd95 == pytest.approx({"background": 0, "crack": 10 / 3, "rust": None, "dent": 5})
    rows = read_csv_rows(data / "a.csv")
    expected_columns = {
        "image": [f"{stem}.png" for stem in pairs],
        "miou": ["100.0", "100.0", "", "0.0", "0.0"],
        "mean_dice": ["100.0", "100.0", "", "0.0", "0.0"],
        "foreground_miou": ["", "100.0", "", "0.0", "0.0"],
        "foreground_hd95": ["", "0.0", "", "5.0", "5.0"],
        "dice:crack": ["", "100.0", "", "0.0", "0.0"],
        "precision:crack": ["", "100.0", "", "", "0.0"],
        "recall:crack": ["", "100.0", "", "0.0", ""],
    }
    assert {name: [row[name] for row in rows] for name in expected_columns} == expected_columns
    expected_rows = {
        "foreground mIoU": ["16.7"],
        "mean Dice": ["50.0"],
        "boundary F1": ["16.7"],
        "HD95 (pixels)": ["4.2"],
    }
    assert get_table_rows(result).items() >= expected_rows.items()


def test_evaluate_has_no_foreground_mean_or_interval_for_one_background_image(tmp_path):
    data = write_dataset(tmp_path, {"a": [[0]]}, "name: x\nclasses: [_background_, b]", "val")
    model = make_stub_model(["background", "b"], [[0]])
    result = robustseg.evaluate(model, data, boundary=True, json=tmp_path / "a.json")
    stored = json.loads((tmp_path / "a.json").read_text())["datasets"]["x"]
    assert [stored[name] for name in ("foreground_miou", "foreground_hd95", "miou_interval")] == [None] * 3
    assert get_table_rows(result).keys().isdisjoint(["foreground mIoU", "95% confidence interval"])


def test_evaluation_json_omits_boundary_fields_and_opens_without_new_fields(tmp_path):
    data, path = write_dataset(tmp_path, {"a": [[0]]}, "name: x\nclasses: [a, b]", "val"), tmp_path / "a.json"
    robustseg.evaluate(make_stub_model(["a", "b"], [[0]]), data, json=path)
    content = json.loads(path.read_text())
    assert content["datasets"]["x"].keys().isdisjoint(BOUNDARY_FIELDS)
    for name in OVERLAP_FIELDS:
        del content["datasets"]["x"][name]
    rows = get_table_rows(read_versioned_json(robustseg.Evaluation, write_text(path, json.dumps(content))))
    assert (rows["mIoU"], rows["mean Dice"]) == (["100.0"], ["–"])


def test_per_image_table_escapes_formulas_and_shares_columns_between_datasets(tmp_path):
    datasets = [
        write_dataset(tmp_path / "a", {'=1+1,"é"': [[0, 1]]}, "name: '@x'\nclasses: [Road, '=b']", "val"),
        write_dataset(tmp_path / "b", {"n/a": [[0, 0]], "s/a": [[1, 0]]}, "classes: [road, c]", "val"),
    ]
    path = tmp_path / "new/images.csv"
    robustseg.evaluate(make_stub_model(["road", "=b", "c"], [[0, 1]]), datasets, per_image=path)
    rows = read_csv_rows(path)
    assert [name for name in rows[0] if name.startswith(("iou:", "hd95"))] == ["iou:Road", "iou:=b", "iou:c"]
    assert [(row["dataset"], row["image"], row["iou:Road"]) for row in rows] == [
        ("'@x", '\'=1+1,"é".png', "100.0"),
        ("b", "n/a.png", "50.0"),
        ("b", "s/a.png", "0.0"),
    ]


def test_evaluate_checks_the_per_image_file_before_loading_the_model(tmp_path):
    data, path = (
        write_dataset(tmp_path, {"a": [[0]]}, split="val"),
        write_text(tmp_path / "a.csv", "existing"),
    )
    with pytest.raises(UserError, match=r"a\.csv already exists"):
        robustseg.evaluate("missing-model", data, per_image=path)
    with pytest.raises(UserError, match="`json` and `per_image` are both"):
        robustseg.evaluate("missing-model", data, per_image=path, json=path, overwrite=True)
    assert path.read_text() == "existing"
    robustseg.evaluate(make_stub_model(["a"], [[0]]), data, per_image=path, overwrite=True)
    assert len(read_csv_rows(path)) == 1


def test_evaluate_writes_the_same_metrics_in_one_and_two_processes(trained_run, run_cli, tmp_path):
    datasets = [  # The second one leaves a rank without images.
        write_synthetic_dataset(tmp_path / name, name, {"val": range(image_count)}, (48, 72))
        for name, image_count in (("fog", 5), ("rain", 1))
    ]
    outputs = set()
    for process_count in (1, 2):
        json_path, csv_path = tmp_path / f"{process_count}.json", tmp_path / f"{process_count}.csv"
        options = ["--boundary", "--devices", process_count, "--json", json_path, "--per-image", csv_path]
        status, stdout, _ = run_cli("evaluate", trained_run, *datasets, *options)
        assert (status, len(read_csv_rows(csv_path))) == (0, 6)
        assert "HD95 (pixels)" in stdout
        outputs.add((stdout, json_path.read_text(), csv_path.read_text()))
    assert len(outputs) == 1


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 9, 99, 25_000])
def test_compute_t_critical_matches_scipy(degrees_of_freedom):
    expected = scipy.stats.t.ppf(0.975, degrees_of_freedom)
    assert compute_t_critical(degrees_of_freedom) == pytest.approx(expected, rel=1e-3)
