"""`robustseg.select`: its two strategies, and the data set that it writes."""

import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.stats import chisquare
from selection_support import SCENE_SIZE, make_brightness_model, make_scene, write_video
from support import save_image, snapshot_directory, write_text

from robustseg import UserError, evaluate
from robustseg.data.dataset import Dataset
from robustseg.formats.drift import DriftStatistics
from robustseg.selection.api import select
from robustseg.selection.features import FrameFeatures
from robustseg.selection.informative import select_informative

LABEL_FORMATS = ["masks", "coco", "labelme", "yolo", "cvat", "label-studio"]


@pytest.fixture
def model():
    return make_brightness_model()


@pytest.fixture
def scenes(tmp_path):
    """A directory of six distinct images."""
    for seed in range(6):
        save_image(tmp_path / f"scenes/{seed}.png", make_scene(seed))
    return tmp_path / "scenes"


def list_names(selection):
    return [image.image.removeprefix("images/") for image in selection.images]


def make_features(points, qualities, hashes=None):
    """Return the features of frames at `points`. By default, their perceptual hashes are unrelated."""
    rng = np.random.default_rng(0)
    hashes = hashes or [int.from_bytes(rng.bytes(32)) for _ in points]
    return [
        FrameFeatures(np.array(point, np.float32), quality, frame_hash, is_blank=False)
        for point, quality, frame_hash in zip(points, qualities, hashes, strict=True)
    ]


# The training images are at the origin, with unit scale.
STATISTICS = DriftStatistics.from_table(np.array([[0, 0], [1, 1]], np.float32), 10, 2)


def test_select_informative_prefers_coverage_and_then_low_quality():
    points = [[10, 0], [9.5, 0.5], [9, 0], [0, 6], [0.3, 5.8], [0.5, 0.5]]
    features = make_features(points, [80, 40, 30, 90, 85, 0])
    assert select_informative(features, 2, STATISTICS) == ([2, 4], 0)
    assert select_informative(features[1:], 1, STATISTICS, previous=features[:1]) == ([3], 0)


def test_select_informative_defers_near_duplicates_and_omits_exact_ones():
    similar, other = (1 << 128) - 1, (1 << 256) - (1 << 128)
    points, hashes = [[10, 0], [0, 9], [1, 1], [10, 0]], [similar, similar ^ 0b111, other, similar]
    assert select_informative(make_features(points, [0, 50, 99, 0], hashes), 4, STATISTICS) == ([0, 2, 1], 1)


def test_select_takes_the_lowest_quality_frame_of_each_scene_in_a_video(model, tmp_path):
    frames = [np.zeros((*SCENE_SIZE, 3), np.uint8)] * 2
    for seed, length in enumerate([12, 3, 5]):
        frames += [make_scene(seed, 35 if index == 1 else 40, index) for index in range(length)]
    video = write_video(tmp_path / "drive.avi", frames)
    selection = select(model, video, tmp_path / "out", 3, "informative")
    stored = json.loads((tmp_path / "out/selection.json").read_text())["images"]
    assert sorted((image["source"], image["frame"]) for image in stored) == [
        (str(video), index) for index in (3, 15, 18)
    ]
    for image in selection.images:
        np.testing.assert_array_equal(Image.open(tmp_path / "out" / image.image), frames[image.frame])
        assert image.image in str(selection)
    assert Dataset(tmp_path / "out").list_splits() == ["train"]


def test_select_random_is_uniform_over_images_and_video_frames_and_seeded(model, tmp_path):
    save_image(tmp_path / "in/blank.png", np.zeros((*SCENE_SIZE, 3), np.uint8))
    save_image(tmp_path / "in/scene.png", make_scene(0))
    (tmp_path / "in/damaged.png").touch()
    write_video(tmp_path / "in/drive.avi", [make_scene(0)] * 4)
    draws = [select(model, tmp_path / "in", tmp_path / f"out{seed}", 2, seed=seed) for seed in range(60)]
    counts = Counter(name for selection in draws for name in set(list_names(selection)))
    assert (len(counts), counts.total(), model.backend.pass_count) == (6, 120, 120)
    assert chisquare(list(counts.values())).pvalue > 0.01
    assert any("damaged.png" in message for selection in draws for message in selection.errors)
    assert select(model, tmp_path / "in", tmp_path / "again", 2, seed=7) == draws[7]


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
@pytest.mark.parametrize("first_class", ["background", "floor"])
def test_select_writes_a_dataset_of_model_labelled_samples(format_name, first_class, tmp_path):
    model = make_brightness_model([first_class, 'no: <"é">', "never predicted"])
    for seed, name in enumerate(["a.png", "a.bmp", "b/c d.png", "b_C d.png"]):
        save_image(tmp_path / "in" / name, make_scene(seed))
    select(model, tmp_path / "in", tmp_path / "out", 4, format=format_name)
    dataset = Dataset(tmp_path / "out")
    assert (dataset.classes, list(dataset.config.colours.values())) == (model.classes, model.colours)
    score = evaluate(model, tmp_path / "out").datasets["out"]
    assert (score.images, score.model_labelled) == (4, 0 if format_name == "yolo" else 4)
    assert score.miou > (80 if format_name == "labelme" else 97)  # LabelMe's polygons include their outline.


@pytest.mark.parametrize("format_name", LABEL_FORMATS)
def test_select_writes_a_dataset_if_no_object_is_predicted(format_name, model, tmp_path):
    image_path = save_image(tmp_path / "dark.png", make_scene(0) // 2)
    select(model, image_path, tmp_path / "out", 1, format=format_name)
    assert evaluate(model, tmp_path / "out").datasets["out"].iou == {"background": 100, "object": None}


def test_select_never_overwrites_corrected_labels(model, scenes, tmp_path):
    output_directory = tmp_path / "out"
    name, *_ = list_names(select(model, scenes, output_directory, 3))
    save_image(output_directory / "masks" / name, np.ones(SCENE_SIZE, np.uint8))
    assert evaluate(model, output_directory).datasets["out"].model_labelled == 2
    expected = snapshot_directory(output_directory)
    with pytest.raises(UserError, match="may have been corrected"):
        select(model, scenes, output_directory, 3)
    assert snapshot_directory(output_directory) == expected


def test_select_keeps_files_that_appear_in_the_output_directory_meanwhile(model, scenes, tmp_path):
    label_path, predict_batch = tmp_path / "out/masks/0.png", model.backend.predict_batch

    def write_label_and_predict(*arguments):
        write_text(label_path, "label")
        return predict_batch(*arguments)

    model.backend.predict_batch = write_label_and_predict
    with pytest.raises(UserError, match="not an empty directory"):
        select(model, scenes, tmp_path / "out", 6)
    assert snapshot_directory(tmp_path / "out") == {label_path: b"label"}


@pytest.mark.parametrize("strategy", ["random", "informative"])
def test_select_excludes_earlier_selections_even_if_their_inputs_are_renamed(strategy, model, scenes):
    video = write_video(scenes / "drive.avi", [make_scene(seed) for seed in range(6, 12)])
    first = select(model, scenes, scenes / "first", 7)
    video.rename(scenes / "renamed.avi")
    with pytest.raises(UserError, match="which is 5, besides 7 excluded"):
        select(model, scenes, scenes / "second", 6, strategy, exclude=scenes / "first")
    second = select(model, scenes, scenes / "second", 5, strategy, exclude=scenes / "first")
    paths = [scenes / "first" / image.image for image in first.images]
    paths += [scenes / "second" / image.image for image in second.images]
    assert {Image.open(path).tobytes() for path in paths} == {
        make_scene(seed).tobytes() for seed in range(12)
    }


def test_select_informative_avoids_near_duplicates_of_excluded_frames(model, tmp_path):
    select(model, save_image(tmp_path / "labelled.png", make_scene(0, 20)), tmp_path / "first", 1)
    inputs = [
        save_image(tmp_path / "similar.png", make_scene(0, 20, noise_seed=1)),
        save_image(tmp_path / "other.png", make_scene(1)),
    ]
    assert list_names(select(model, inputs, tmp_path / "a", 1, "informative")) == ["similar.png"]
    selection = select(model, inputs, tmp_path / "b", 1, "informative", exclude=tmp_path / "first")
    assert list_names(selection) == ["other.png"]


def test_select_samples_a_long_video_and_keeps_no_pixels(model, tmp_path, monkeypatch):
    monkeypatch.setattr("robustseg.selection.frames._MIN_VIDEO_CANDIDATES", 100)
    frames = [make_scene(0, 60, index) for index in range(297)] + [make_scene(1, 20)] * 3
    video = write_video(tmp_path / "drive.avi", frames)
    select(model, video, tmp_path / "limited", 2, "informative", limit=10)  # It also warms up the imports.
    assert model.backend.pass_count == 10 + 2
    tracemalloc.start()
    selection = select(model, video, tmp_path / "out", 2, "informative")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (selection.frame_count, selection.candidate_count, selection.images[0].frame) == (300, 100, 299)
    assert peak_bytes < 50 * frames[0].nbytes


@pytest.mark.parametrize(("shape", "bands"), [((), None), ((3,), None), ((5,), [4, 2]), ((5,), [2, 1])])
def test_select_keeps_the_sample_type_and_band_numbers_of_a_page(shape, bands, tmp_path):
    pages = np.random.default_rng(0).integers(4096, size=(3, 16, 24, *shape), dtype=np.uint16)
    with tifffile.TiffWriter(tmp_path / "stack.tif") as writer:
        for page in pages:
            photometric = "rgb" if shape == (3,) else "minisblack"
            writer.write(page, photometric=photometric, planarconfig="contig" if shape else None)
    selection = select(
        make_brightness_model(bands=bands), tmp_path / "stack.tif", tmp_path / "out", 1, seed=3
    )
    (sample,) = Dataset(tmp_path / "out").list_samples("val")
    expected = np.atleast_3d(pages[selection.images[0].frame])
    expected = expected[..., np.array(bands) - 1] if bands else expected
    np.testing.assert_array_equal(sample.page.decode(sample.bands), expected, strict=True)


def test_select_informative_warns_of_too_few_distinct_frames(model, tmp_path, caplog):
    frames = [make_scene(0), make_scene(0), make_scene(0, noise_seed=1), np.zeros_like(make_scene(0))]
    selection = select(model, write_video(tmp_path / "a.avi", frames), tmp_path / "out", 4, "informative")
    assert len(selection.images) == 2
    assert "only 2 of 4 frames" in caplog.text
    assert "the last 1 of the selected frames resemble" in caplog.text


def test_select_writes_nothing_if_too_few_frames_are_readable(model, scenes, tmp_path):
    write_text(scenes / "0.png", "not an image")
    with pytest.raises(UserError, match=r"(?s)count=6 exceeds .* which is 5.*0\.png"):
        select(model, scenes, tmp_path / "out", 6)
    assert not snapshot_directory(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 7}, "count=7 exceeds the number of available frames, which is 6"),
        ({"count": 0}, "count is 0"),
        ({"inputs": "empty"}, "empty holds no images or videos"),
        ({"inputs": "data"}, "data is a data set"),
        ({"inputs": "damaged.mp4"}, "damaged.mp4 is damaged"),
        ({"out": "scenes"}, "not an empty directory"),
        ({"strategy": "best"}, "strategy is 'best'.*'random' or 'informative'"),
        ({"format": "labelmee"}, "Did you mean 'labelme'"),
        ({"exclude": "empty"}, "empty has no selection.json"),
        ({"limit": 4}, "limit=4 requires strategy='informative'"),
        ({"limit": 1, "strategy": "informative"}, "limit=1 is less than count=2"),
        ({"val_share": 2}, "val_share is 2"),
    ],
)
@pytest.mark.usefixtures("scenes")
def test_select_rejects_invalid_arguments_before_inference(arguments, message, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_text(tmp_path / "data/dataset.yaml", "")
    write_text(tmp_path / "damaged.mp4", "not a video")
    with pytest.raises(UserError, match=message):
        select(model, **{"inputs": "scenes", "out": "out", "count": 2} | arguments)
    assert not model.backend.pass_count
    assert not (tmp_path / "out").exists()
