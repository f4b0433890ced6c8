"""`robustseg.report`, its corruption benchmark, and its naming and plotting helpers."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from selection_support import make_brightness_model, make_scene, write_video
from support import make_noise_image, make_stub_model, save_image, snapshot_directory, write_dataset

import robustseg
from robustseg import UserError
from robustseg.data.synthetic import draw_scene
from robustseg.formats.colors import create_palette_image, get_default_color
from robustseg.formats.provenance import encode_png
from robustseg.formats.scale import ScaleStatistics
from robustseg.reports import report as report_module
from robustseg.reports.legend import assign_class_colors, get_display_names
from robustseg.reports.plotting import create_figure
from robustseg.transforms.corruptions import CORRUPTIONS, apply_corruption

MARKUP_NAME = '</title></style><script>document.title="injected"</script><img src=x> $a$ & "b"'


def parse_start_tags(html):
    """Return `(tag_name, attributes)` for each start tag in `html`."""
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag_name, attributes: tags.append((tag_name, dict(attributes)))
    parser.feed(html)
    return tags


def decode_overlays(html, alt_text):
    """Return the RGBA pixels of each image in `html` that has `alt_text`."""
    urls = [
        attributes["src"] for _, attributes in parse_start_tags(html) if attributes.get("alt") == alt_text
    ]
    files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]
    return [np.asarray(Image.open(file).convert("RGBA")) for file in files]


def write_repeated_dataset(directory, mask, rgb=None, classes="classes: [a, b, c]", image_count=5):
    """Write a `val` split with `image_count` copies of `mask`, and of the image `rgb` if it is given."""
    write_dataset(directory, dict.fromkeys(map(str, range(image_count)), mask), classes, "val")
    for path in (directory / "images/val").iterdir() if rgb is not None else ():
        save_image(path, rgb)
    return directory


@pytest.fixture(scope="module")
def markup_report_path(tmp_path_factory):
    """The HTML file of a report whose data set, class and image names contain markup."""
    directory = tmp_path_factory.mktemp("markup")
    model_classes = ["a", MARKUP_NAME, "absent"]
    dataset_yaml = f"name: {json.dumps(MARKUP_NAME)}\nclasses: {json.dumps([*model_classes, 'dataset only'])}"
    masks = {"<img src=x onerror=alert(1)>": np.eye(20), "b": np.ones((20, 20))}
    model = make_stub_model(model_classes, lambda rgb: rgb[..., 0] // 128)
    robustseg.report(model, write_dataset(directory / "data", masks, dataset_yaml, "val"), directory)
    return directory / "index.html"


def test_report_command_matches_evaluate(run_cli, trained_run, day_dataset, night_dataset, tmp_path):
    arguments = ["--data", day_dataset, "--target", night_dataset, "--unlabelled", night_dataset / "images"]
    arguments += ["--out", tmp_path, "--stress-limit", 0]
    exit_code, stdout, stderr = run_cli("report", trained_run, trained_run / "best", *arguments)
    assert exit_code == 0, stderr
    final_result, best_result = json.loads((tmp_path / "report.json").read_text())["models"]
    for name, expected in robustseg.evaluate(trained_run, [day_dataset, night_dataset]).datasets.items():
        actual = final_result["domains"][name]
        assert actual["miou"]["low"] <= actual["miou"]["value"] == expected.miou
        row_sums = {label: sum(row.values()) for label, row in actual["confusion"].items()}
        assert row_sums == {label: expected.pixels[label] for label in expected.classes}
        assert actual["worst"][0]["error"] == max(image["error"] for image in actual["images"])
    assert f"On night it scores {final_result['domains']['night']['miou']['value']:.1f} mIoU" in stdout
    assert (final_result["name"], best_result["name"]) == ("isw", "isw/best")
    for result in (final_result, best_result):
        assert result["unlabelled"]["drift"]["median"] > result["domains"]["day"]["drift"]["median"]
        assert len(result["unlabelled"]["label_next"]) == 3

    html = (tmp_path / "index.html").read_text()
    for _, attributes in parse_start_tags(html):
        assert attributes.get("src", "data:").startswith("data:")
        assert "href" not in attributes
    assert str(day_dataset) not in html
    for name in ("isw", "isw/best"):
        assert html.count(f"The worst images of {name}<") == 2

    snapshot = snapshot_directory(tmp_path)
    _, _, stderr = run_cli("report", trained_run, *arguments)
    assert "--overwrite" in stderr
    assert snapshot_directory(tmp_path) == snapshot


def test_report_corruption_benchmark_on_a_brightness_threshold_model(tmp_path):
    mask = np.repeat([[0, 1]], 60, 0).repeat(60, 1).astype(np.uint8)
    rgb = np.dstack([40 + 130 * mask] * 3)
    data = write_repeated_dataset(tmp_path / "data", mask, rgb, "classes: [shade, light]")
    model = make_stub_model(["shade", "light"], lambda rgb: (rgb.mean(2) > 128).astype(int))
    resolved_recipe = robustseg.recipe("paper") | {"flip": True}  # A stored recipe has no `auto` value.
    model.metadata = model.metadata.model_copy(update={"recipe": resolved_recipe})
    (result,) = robustseg.report(model, data, tmp_path / "out").models
    corruptions = result.stress.conditions
    assert [corruptions[name].in_training for name in ("blur", "rain")] == ["a milder blur", None]
    assert corruptions["colour cast"].miou == [100] * 4
    assert corruptions["dark"].miou[-1] == 25
    assert "fails under dark" in result.summary[1]
    assert "from 100 to 25. First to fail: light" in result.summary[2]


@pytest.mark.parametrize(
    ("classes", "background_index"),
    [(["background", "vessel"], 0), (["vessel", "retina"], 1), (["disc", "vessel", "0"], 2)],
)
def test_report_verdicts_are_not_raised_by_a_background_class(classes, background_index, tmp_path):
    vessel_index = classes.index("vessel")
    mask = np.full((20, 20), background_index, np.uint8)
    mask[0] = vessel_index
    mask[-1] = classes.index("disc") if "disc" in classes else background_index
    mask_without_vessel = np.where(mask == vessel_index, background_index, mask)
    mask_with_partial_vessel = np.where(np.arange(20) < 11, mask, mask_without_vessel)
    source, target = (
        write_repeated_dataset(
            tmp_path / name, mask, make_noise_image(20, 20, seed), f"classes: {json.dumps(classes)}"
        )
        for seed, name in enumerate(["source", "target"])
    )

    def predict_mask(rgb):
        is_clean_source_image = np.array_equal(rgb, make_noise_image(20, 20))
        return mask_with_partial_vessel if is_clean_source_image else mask_without_vessel

    robustseg.report(make_stub_model(classes, predict_mask), source, tmp_path / "out", targets=target)
    (result,) = json.loads((tmp_path / "out/report.json").read_text())["models"]
    assert [domain["iou"]["vessel"]["value"] for domain in result["domains"].values()] == [55, 0]
    expected = 100 * 100 / 155 if "disc" in classes else 0
    for actual in (result["domains"]["target"], result["stress"]["conditions"]["noise"]):
        assert (actual["verdict"], actual["relative_iou"]) == ("fails", pytest.approx(expected))
    assert "It fails on target" in result["summary"][1]
    assert f"{expected:.0f}% is kept. First to fail: vessel (IoU 55 to 0)" in result["summary"][1]
    tags = parse_start_tags((tmp_path / "out/index.html").read_text())
    cell_classes = {attributes.get("class") for tag_name, attributes in tags if tag_name == "td"}
    assert {"holds", "weakens", "fails"} & cell_classes == {"fails"}


def test_report_gives_no_verdict_if_only_the_background_is_predicted(tmp_path):
    source, target = (write_repeated_dataset(tmp_path / name, np.eye(20)) for name in "st")
    model = make_stub_model(["a", "b"], np.zeros((20, 20)))
    (result,) = robustseg.report(model, source, tmp_path / "out", targets=target).models
    assert result.domains["t"].verdict is None
    assert "holds" not in " ".join(result.summary)


@pytest.mark.parametrize(
    ("source_count", "target_count", "stress_limit", "expected"),
    [(5, 5, 5, ["holds", "holds"]), (5, 4, 4, [None, None]), (4, 5, 5, [None, None])],
)
def test_report_gives_a_verdict_from_five_images(
    source_count, target_count, stress_limit, expected, tmp_path
):
    source = write_repeated_dataset(tmp_path / "s", np.eye(8), image_count=source_count)
    target = write_repeated_dataset(tmp_path / "t", np.eye(8), image_count=target_count)
    model = make_stub_model(["a", "b"], np.eye(8))
    report = robustseg.report(model, source, tmp_path, targets=target, stress_limit=stress_limit)
    (result,) = report.models
    assert [result.domains["t"].verdict, result.stress.conditions["fog"].verdict] == expected
    assert result.domains["t"].relative_iou == 100
    assert " ".join(result.summary).count("verdict needs 5") == expected.count(None)
    assert re.search(rf"^t +100.0 \(100.0–100.0\) ?{expected[0] or ''}$", str(report), re.M)


@pytest.mark.parametrize("color_source", ["config", "palette"])
def test_report_overlays_use_dataset_colors_and_leave_the_background_unpainted(color_source, tmp_path):
    mask = np.uint8([[0, 1, 2, 255]])
    config = "classes: [Background, cell, wall]\nignore: [255]\n"
    data = write_dataset(tmp_path / "data", {"a": mask}, config, "val")
    if color_source == "config":
        write_dataset(data, {}, config + "colours: {cell: '#ff0080', wall: '#00ff00'}")
    else:
        save_image(data / "masks/val/a.png", create_palette_image(mask, ["#000000", "#ff0080", "#00ff00"]))
    model = make_stub_model(["cell", "background"], [[0, 0, 1, 1]])
    robustseg.report(model, data, tmp_path, stress_limit=0)
    html = (tmp_path / "index.html").read_text()
    ((truth,),), ((prediction,),) = (decode_overlays(html, name) for name in ("Ground truth", "Prediction"))
    assert truth[:, 3].tolist() == [0, 255, 255, 255]
    assert truth[1:, :3].tolist() == [[255, 0, 128], [0, 0, 0], [0, 0, 0]]  # The model has no wall.
    assert prediction[:, 3].tolist() == [255, 255, 0, 0]
    assert prediction[0, :3].tolist() == [255, 0, 128]


def test_report_ranks_unlabeled_video_frames_by_quality_and_labels_the_histogram_axes(tmp_path):
    data = write_dataset(tmp_path / "data", {str(index): np.eye(32) for index in range(6)}, split="train")
    write_dataset(data, {"v": np.eye(32)}, "classes: [background, object]", "val")
    contrasts = np.random.default_rng(0).permutation(np.geomspace(10, 60, 14))
    video = write_video(tmp_path / "drive.avi", [make_scene(0, contrast) for contrast in contrasts])
    report = robustseg.report(make_brightness_model(), data, tmp_path, unlabelled=video, stress_limit=0)
    result = report.models[0].unlabelled
    expected = [f"drive.avi[{index}]" for index in np.argsort(contrasts)[:12]]
    assert [image.name for image in result.lowest_quality] == expected
    assert (result.name, result.frame_count, len(result.images)) == ("drive.avi", 14, 14)
    assert result.quality == np.median([image.quality for image in result.images])
    assert f"{result.quality:.1f}" in str(report)

    html = (tmp_path / "index.html").read_text()
    assert re.findall(r"<figcaption>(drive\S+)", html) == expected
    is_painted = decode_overlays(html, "Prediction")[11][..., 3] > 0
    assert (is_painted == (make_scene(0, 60)[..., 1] > 128)).mean() > 0.95
    assert f"<td>{result.quality:.0f}</td>" in html
    assert "95% confidence interval" in html
    # The threshold's line is where the x-axis has its value.
    x_positions, x_values = np.float64(re.findall(r'"x-tick" x="([\d.]+)"[^>]*>([\d.]+)<', html)).T
    threshold_position = float(re.search(r'"threshold" d="M([\d.]+)', html)[1])
    expected_position = np.interp(report.models[0].high_drift, x_values, x_positions)
    assert threshold_position == pytest.approx(expected_position, abs=0.2)
    # The bars sum to 100% on the y-axis.
    y_positions, y_values = np.float64(re.findall(r'"y-tick" x="\d+" y="([\d.]+)"[^>]*>([\d.]+)<', html)).T
    heights = np.float64(re.findall(r'"unlabeled-bar"[^>]*height="([\d.]+)"', html))
    assert heights.sum() * y_values[1] / (y_positions[0] - y_positions[1]) == pytest.approx(100, abs=2)


def test_report_lists_selected_input_sizes_as_evaluate_does(tmp_path):
    data = write_dataset(tmp_path / "data", {"a": np.eye(200, 300)}, split="val")
    stub = make_stub_model(["a", "b"], np.eye(200, 300))
    pixel_counts = dict.fromkeys(["min_pixel_count", "median_pixel_count", "max_pixel_count"], 4096)
    scale = ScaleStatistics(**pixel_counts, window_side=32, sample_side=32)
    metadata = stub.metadata.model_copy(update={"resize": 5000, "scale": scale})
    model = robustseg.Model(stub.path, metadata, stub.backend)
    (result,) = robustseg.report(model, data, tmp_path, stress_limit=0).models
    expected = robustseg.evaluate(model, data).protocol.selected_resizes["data"]
    assert result.domains["data"].selected_resizes == expected == {"300x200": 5000}
    assert "<td>300x200</td><td>5,000</td>" in (tmp_path / "index.html").read_text()


def test_report_names_unknown_classes_and_gives_no_verdict_at_zero_iou(tmp_path):
    data = write_repeated_dataset(tmp_path / "data", np.arange(64).reshape(8, 8) % 3)
    models = [
        make_stub_model(["a", "z"], np.zeros((8, 8))),
        make_stub_model(["a", "b", "c", "z"], np.full((8, 8), 3)),
    ]
    one_class_result, zero_iou_result = robustseg.report(models, data, tmp_path / "out").models
    assert "100.0 mIoU over 1 class." in one_class_result.summary[0]
    assert "does not know b and c" in one_class_result.summary[1]
    assert "holds" not in " ".join(zero_iou_result.summary)
    assert one_class_result.colours.items() <= zero_iou_result.colours.items()


def test_report_matches_class_names_across_domains_and_models(tmp_path):
    mask = np.eye(8)
    source = write_repeated_dataset(tmp_path / "s", mask, classes="classes: [road, traffic light]")
    target = write_repeated_dataset(tmp_path / "t", mask[::-1], classes="classes: [ROAD, Traffic-Light]")
    models = [make_stub_model(names, mask) for names in (["Road", "traffic_light"], ["road", "TrafficLight"])]
    report = robustseg.report(models, source, tmp_path / "out", targets=target, stress_limit=0)
    assert report.class_map == {}
    for result in report.models:
        assert list(result.colours) == ["road", "traffic light"]
        assert result.domains["t"].confusion["traffic light"] == {"road": 5 * 8}
        assert result.domains["t"].verdict == "fails"


def test_report_counts_model_labeled_masks_once_for_all_models(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", {"a": np.eye(8), "b": np.eye(8)}, split="val")
    (data / "masks/val/a.png").write_bytes(encode_png(Image.fromarray(np.eye(8, dtype=np.uint8))))
    count_spy = Mock(wraps=report_module.count_model_labelled)
    monkeypatch.setattr(report_module, "count_model_labelled", count_spy)
    models = [make_stub_model(["a", "b"], np.eye(8)) for _ in range(2)]
    report = robustseg.report(models, data, tmp_path, stress_limit=0)
    assert [result.domains["data"].model_labelled for result in report.models] == [1, 1]
    assert count_spy.call_count == 1
    assert "1 of 2 masks are model-labelled" in (tmp_path / "index.html").read_text()


def test_report_skips_blank_and_unreadable_unlabeled_images_and_keeps_non_utf8_names(tmp_path):
    data = write_dataset(tmp_path / "data", {str(index): np.eye(16) for index in range(6)}, split="train")
    write_dataset(data, {"v": np.eye(16)}, split="val")
    directory, non_utf8_name = tmp_path / "night/images", os.fsdecode(b"stra\xdfe.png")
    save_image(directory / non_utf8_name, draw_scene("night", 0, (32, 32))[0])
    sensor_noise = np.random.default_rng(0).normal(12, 3, (240, 320, 3)).clip(0).astype(np.uint8)
    save_image(directory / "covered.png", sensor_noise)
    save_image(directory / "black.png", np.zeros((16, 16, 3), np.uint8))
    (directory / "empty.png").touch()
    for side, rotation_count in (("bottom", 0), ("right", 1), ("top", 2)):
        frame = np.zeros((120, 160, 3), np.uint8)
        frame[-14:] = 255
        cv2.putText(frame, "2024-01-31 23:59", (2, 117), cv2.FONT_HERSHEY_PLAIN, 1, (0, 0, 0))
        save_image(directory / f"timestamp-{side}.png", np.rot90(frame, rotation_count))
    red_patch_frame = np.zeros((120, 160, 3), np.uint8)
    red_patch_frame[55:65, 75:85, 0] = 200
    save_image(directory / "red.png", red_patch_frame)

    model = make_stub_model(["a", "b"], np.eye(16))
    (result,) = robustseg.report(model, data, tmp_path / "out", unlabelled=directory, stress_limit=0).models
    stored = json.loads((tmp_path / "out/report.json").read_bytes())["models"][0]["unlabelled"]
    assert stored["name"] == "night/images"
    assert {candidate["name"] for candidate in stored["label_next"]} == {non_utf8_name, "red.png"}
    assert "Left out as unreadable: empty.png." in result.summary


def test_report_rejects_an_empty_unlabeled_directory_before_writing(trained_model, day_dataset, tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        robustseg.report(trained_model, day_dataset, tmp_path / "out", unlabelled=tmp_path)
    assert not list(tmp_path.iterdir())


def test_report_html_escapes_names_and_explains_classes_without_iou(markup_report_path):
    html = markup_report_path.read_text()
    tags = parse_start_tags(html)
    assert [tag_name for tag_name, _ in tags].count("script") == 1
    for attributes in (attributes for tag_name, attributes in tags if tag_name == "img"):
        assert attributes["src"].startswith("data:")
        assert "onerror" not in attributes
    assert "in no mask" in html
    assert "unknown to the model" in html
    assert "NaN" not in markup_report_path.with_name("report.json").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_html_adds_sliders_and_executes_no_injected_script_in_chromium(markup_report_path, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", markup_report_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    input_types = [
        attributes["type"] for tag_name, attributes in parse_start_tags(dom) if tag_name == "input"
    ]
    assert input_types == ["range"] * 2
    assert "<title>Robustness beyond &lt;/title&gt;" in dom


def test_get_display_names_returns_no_absolute_path():
    assert get_display_names([Path("/a/run"), Path("/b/a/run")]) == ["a/run", "b/a/run"]


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, unique=True), min_size=1, max_size=3))
def test_assign_class_colors_returns_distinct_colors(class_lists):
    models = [
        SimpleNamespace(classes=names, colours=[*map(get_default_color, range(len(names)))])
        for names in class_lists
    ]
    colors = assign_class_colors(models, {"b": "a"}, ["c", "z"])
    assert len(set(colors.values())) == len(colors)
    assert colors.keys() == {"c", "z", *(name.replace("b", "a") for names in class_lists for name in names)}


def test_create_figure_wraps_the_title_without_parsing_math_text(tmp_path):
    with create_figure(tmp_path / "a.png", "isw_$a_$b " * 12, 4, 2) as figure:
        pass
    assert 0 < figure.texts[0].get_window_extent().x0 < 100


@given(st.sampled_from(list(CORRUPTIONS)), st.integers(1, 300), st.integers(1, 300))
def test_apply_corruption_is_deterministic_and_preserves_shape(name, height, width):
    rgb = make_noise_image(height, width)
    corrupted = apply_corruption(rgb, name, 0.7, 3)
    assert (corrupted.shape, corrupted.dtype) == (rgb.shape, np.uint8)
    np.testing.assert_array_equal(corrupted, apply_corruption(make_noise_image(height, width), name, 0.7, 3))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_apply_corruption_is_monotonic_in_severity(name):
    rgb, _ = draw_scene("day", 1, (96, 144))
    mean_differences = [
        np.abs(apply_corruption(rgb, name, severity, 0) - rgb.astype(int)).mean()
        for severity in (0, 0.3, 0.6, 1)
    ]
    assert mean_differences == sorted(set(mean_differences))
    assert mean_differences[0] < 3
