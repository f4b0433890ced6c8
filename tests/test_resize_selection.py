"""The scale statistics, and the input pixel count that they select for images of another size."""

import json
import logging
import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from support import TINY_SETTINGS, make_metadata, read_model_json, save_image, write_dataset

import robustseg
from robustseg import UserError
from robustseg.config import overhead_budget
from robustseg.deploy.export import _build_export_metadata
from robustseg.inference.backends.base import Backend
from robustseg.inference.options import InferenceOptions
from robustseg.inference.postprocess import Prediction
from robustseg.training.scale_statistics import compute_size_statistics, fit_extent_regression

SIDE, PERIOD, RESIZE = 180, 20, 270**2  # A window of extent 0 has 60 pixels, and so three periods.


class StripeBackend(Backend):
    """Embeds an image as the logarithm of its stripe count. It records the sizes that it predicts."""

    runtime, device, precision = "mock", "cpu", "float32"

    def __init__(self):
        self.pixel_counts, self.embedded_count = [], 0

    def predict_batch(self, images, output_size):
        self.pixel_counts += [rgb[..., 0].size for rgb in images]
        return [Prediction(np.float32([[[1, 0]]]), np.zeros(1, np.float32), output_size) for _ in images]

    def compute_embeddings(self, images):
        self.embedded_count += len(images)
        return np.log([[max(1, np.diff(rgb[0, :, 0] > 127).sum() / 2)] for rgb in images])


def make_stripe_model(has_regression=True, **options):
    scale = compute_size_statistics([(SIDE, SIDE)], RESIZE)
    if has_regression:
        scale = scale.model_copy(update={"weights": [1 / math.log(3)], "bias": -1})
    metadata = make_metadata("resnet18", classes=2).model_copy(
        update={"classes": ["a", "b"], "resize": RESIZE, "scale": scale}
    )
    return robustseg.Model(Path("stripes"), metadata, StripeBackend(), InferenceOptions(**options))


def draw_stripes(side, period=PERIOD):
    row = 127.5 + 127 * np.sin(2 * np.pi * np.arange(side) / period)
    return np.broadcast_to(row.astype(np.uint8)[None, :, None], (side, side, 3)).copy()


def write_stripe_dataset(directory, images):
    masks = {str(index): np.zeros(rgb.shape[:2]) for index, rgb in enumerate(images)}
    write_dataset(directory, masks, "classes: [a, b]", split="val")
    for index, rgb in enumerate(images):
        save_image(directory / f"images/val/{index}.png", rgb)
    return directory


def draw_discs(side, seed, radius=5):
    """Return an image and a mask of discs with `radius`, whose density does not depend on `side`."""
    rng, mask = np.random.default_rng(seed), np.zeros((side, side), np.uint8)
    for center in rng.integers(side, size=(side**2 // (8 * radius**2), 2)).tolist():
        cv2.circle(mask, center, radius, 1, -1)
    return np.uint8([[40, 60, 50], [220, 190, 180]])[mask], mask


@pytest.fixture
def messages(monkeypatch):
    logged = []
    monkeypatch.setattr(logging.getLogger("robustseg.inference.resize_selection"), "info", logged.append)
    return logged


@pytest.mark.parametrize(
    ("side", "period", "expected", "reason"),
    [
        (3 * SIDE, PERIOD, 9 * RESIZE, "mosaics"),
        (2 * SIDE, PERIOD, 4 * RESIZE, "mosaics"),
        (3 * SIDE, 3 * PERIOD, RESIZE, "whole scenes"),
        (12 * SIDE, 12 * PERIOD, RESIZE, "whole scenes"),
        (SIDE // 3, PERIOD, RESIZE // 9, "crops"),
        (SIDE // 3, PERIOD / 3, RESIZE, "whole scenes"),
    ],
)
def test_predict_selects_the_pixel_count_from_the_content(side, period, expected, reason, messages):
    model = make_stripe_model()
    for _ in range(2):
        assert model.predict(draw_stripes(side, period)).shape == (side, side)
    assert model.backend.pixel_counts == [expected] * 2
    [message] = messages
    assert message.startswith(f"Images of {side}×{side} get resize={expected}, since they look like {reason}")


@pytest.mark.parametrize(
    ("side", "options", "expected"),
    [
        (SIDE, {}, RESIZE),
        (280, {}, RESIZE),
        (115, {}, RESIZE),
        (3 * SIDE, {"resize": RESIZE}, RESIZE),
        (3 * SIDE, {"resize": "none"}, 9 * SIDE**2),
    ],
)
def test_predict_embeds_nothing_near_the_training_size_or_with_resize(side, options, expected, messages):
    model = make_stripe_model(**options)
    model.predict(draw_stripes(side))
    assert (model.backend.pixel_counts, model.backend.embedded_count, messages) == ([expected], 0, [])


def test_predict_does_not_depend_on_earlier_calls():
    model = make_stripe_model()
    for period in (PERIOD, 3 * PERIOD, PERIOD):
        model.predict(draw_stripes(3 * SIDE, period))
    assert model.backend.pixel_counts == [9 * RESIZE, RESIZE, 9 * RESIZE]


def test_predict_names_the_alternative_without_a_regression(messages):
    model = make_stripe_model(has_regression=False)
    model.predict(draw_stripes(3 * SIDE))
    assert model.backend.pixel_counts == [RESIZE]
    assert messages[0].endswith(f"taken as whole scenes. For mosaics, pass resize={9 * RESIZE}.")


def test_predict_rejects_a_regression_of_another_embedding():
    model = make_stripe_model()
    model.metadata.scale.weights.append(1)
    with pytest.raises(UserError, match="has 2 values, but its embedding has 1"):
        model.predict(draw_stripes(3 * SIDE))


def test_predict_stream_selects_once_for_each_size_and_skips_blank_frames():
    model, thumbnail = make_stripe_model(), draw_stripes(SIDE // 3, PERIOD / 3)
    mosaic = draw_stripes(3 * SIDE)
    list(
        model.predict_stream(
            [np.zeros_like(thumbnail), thumbnail, mosaic, thumbnail, mosaic], lambda rgb: rgb
        )
    )
    assert model.backend.pixel_counts == [RESIZE, RESIZE, 9 * RESIZE, RESIZE, 9 * RESIZE]
    assert model.backend.embedded_count == 2 * 16


def test_bind_inputs_gives_every_shard_the_choice_for_a_rare_size():
    mosaic, enlargement = draw_stripes(3 * SIDE), draw_stripes(3 * SIDE, 3 * PERIOD)
    images = [draw_stripes(SIDE)] * 40
    images[1:3] = mosaic, enlargement
    for rgb in (mosaic, enlargement):
        model = make_stripe_model().bind_inputs([image.copy for image in images])
        assert model.select_resize(rgb) == 9 * RESIZE


def test_predict_resumes_a_video_at_the_scale_of_its_first_frame(tmp_path):
    writer = cv2.VideoWriter(tmp_path / "clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (2 * SIDE, 2 * SIDE))
    for period in (PERIOD, 2 * PERIOD):
        writer.write(draw_stripes(2 * SIDE, period))
    writer.release()
    model = make_stripe_model()
    robustseg.predict(model, tmp_path / "clip.avi", tmp_path / "out")
    (tmp_path / "out/masks/clip/000001.png").unlink()
    robustseg.predict(model, tmp_path / "clip.avi", tmp_path / "out")
    assert model.backend.pixel_counts == [4 * RESIZE] * 3


def test_predict_does_not_claim_to_have_examined_a_narrow_strip(messages):
    make_stripe_model().predict(np.tile(draw_stripes(SIDE // 3), (1, 40, 1)))
    assert "taken as whole scenes" in messages[0]


def test_evaluate_selects_for_each_dataset_by_majority_and_records_it(tmp_path):
    mosaic, enlargement = draw_stripes(3 * SIDE), draw_stripes(3 * SIDE, 3 * PERIOD)
    images_by_name = {
        "mosaics": [enlargement, mosaic, mosaic, mosaic],
        "enlargements": [mosaic, enlargement, enlargement, enlargement],
        "originals": [draw_stripes(SIDE)],
    }
    data = [write_stripe_dataset(tmp_path / name, images) for name, images in images_by_name.items()]
    model = make_stripe_model()
    robustseg.evaluate(model, data, json=tmp_path / "scores.json")
    assert model.backend.pixel_counts == [9 * RESIZE] * 4 + [RESIZE] * 5
    assert json.loads((tmp_path / "scores.json").read_text())["protocol"]["selected_resizes"] == {
        "mosaics": {"540x540": 9 * RESIZE},
        "enlargements": {"540x540": RESIZE},
    }


def test_predict_files_does_not_mix_selected_and_explicit_sizes(tmp_path):
    images = write_stripe_dataset(tmp_path / "data", [draw_stripes(3 * SIDE)] * 2) / "images"
    model = make_stripe_model()
    robustseg.predict(model, images, tmp_path / "out")
    assert model.backend.pixel_counts == [9 * RESIZE] * 2
    with pytest.raises(UserError, match="selects_resize=True"):
        robustseg.predict(make_stripe_model(resize=RESIZE), images, tmp_path / "out")


def test_export_metadata_keeps_the_statistics_unless_resize_is_explicit():
    assert _build_export_metadata(make_stripe_model()).scale.weights
    assert _build_export_metadata(make_stripe_model(resize=RESIZE)).scale is None


def test_fit_extent_regression_matches_a_recalibrated_ridge_regression():
    rng = np.random.default_rng(0)
    extents = rng.random(96)
    embeddings = (np.outer(extents, rng.normal(size=40)) + rng.normal(size=(96, 40))) * rng.uniform(1, 9, 40)
    std = np.hypot(embeddings.std(0), 0.1 * embeddings.std(0).mean())
    features, targets = (embeddings - embeddings.mean(0)) / std, extents - extents.mean()
    ridge = Ridge(alpha=0.05 * 40, fit_intercept=False)
    slope = np.polyfit(targets, cross_val_predict(ridge, features, targets, cv=KFold(8)), 1)[0]
    expected = ridge.fit(features, targets).predict(features) / slope + extents.mean()
    weights, bias = fit_extent_regression(embeddings, extents)
    np.testing.assert_allclose(embeddings @ weights + bias, expected, atol=1e-8)


@pytest.mark.parametrize("kind", ["noise", "constant", "nan", "few"])
def test_fit_extent_regression_rejects_uninformative_embeddings(kind):
    rng = np.random.default_rng(0)
    extents = rng.random(16 if kind == "few" else 64)
    embeddings = {
        "noise": rng.normal(size=(64, 40)),
        "constant": np.ones((64, 40)),
        "nan": np.full((64, 40), np.nan),
        "few": extents[:, None],
    }[kind]
    assert fit_extent_regression(embeddings, extents) is None


def test_train_fits_statistics_that_tell_mosaics_from_enlargements(tmp_path, monkeypatch):
    monkeypatch.setattr(overhead_budget, "_MIN_SCALE_WINDOWS", 512)  # The count of a run of the usual length.
    for split, seeds in (("train", range(8)), ("val", [8])):
        samples = {str(seed): draw_discs(144, seed) for seed in seeds}
        data = write_dataset(
            tmp_path / "data", {stem: mask for stem, (_, mask) in samples.items()}, split=split
        )
        for stem, (rgb, _) in samples.items():
            save_image(data / f"images/{split}/{stem}.png", rgb)
    run_directory = robustseg.train(data, tmp_path / "run", **TINY_SETTINGS | {"steps": 20})
    assert read_model_json(run_directory / "best")["scale"]["weights"]
    for side, radius, expected in ((432, 5, 432**2), (432, 15, 144**2), (48, 5, 64**2)):
        images = [draw_discs(side, seed, radius)[0] for seed in range(10, 14)]
        model = robustseg.load(run_directory, "cpu").bind_inputs([rgb.copy for rgb in images])
        model.predict(images[0])
        assert model.selected_resizes == {(side, side): expected}
