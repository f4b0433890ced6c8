"""A model whose quality score follows the contrast of an image, and frames to run it on."""

from pathlib import Path

import cv2
import numpy as np

import robustseg
from robustseg.formats.colors import get_default_color
from robustseg.formats.metadata import Architecture, ModelMetadata
from robustseg.inference.backends.base import Backend
from robustseg.inference.postprocess import Prediction

SCENE_SIZE = (64, 96)


class BrightnessBackend(Backend):
    """Predicts class 1 where green exceeds 128, and else class 0. The embedding is a 4 × 4 thumbnail."""

    runtime, device, precision = "mock", "cpu", "float32"

    def __init__(self, class_count):
        self._class_count, self.pass_count = class_count, 0

    def predict_batch(self, images, output_size):
        self.pass_count += 1
        green = images[0][..., 1].astype(np.float32)
        logits = np.full((*green.shape, self._class_count), -99, np.float32)
        logits[..., 0], logits[..., 1] = 0, (green - 128) / 16
        embedding = cv2.resize(green, (4, 4), interpolation=cv2.INTER_AREA).ravel()
        return [Prediction(logits, embedding, output_size)]


def make_brightness_model(classes=("background", "object"), **metadata_fields):
    metadata = ModelMetadata(
        architecture=Architecture(backbone="resnet18"),
        classes=list(classes),
        colours=[get_default_color(index + 3) for index in range(len(classes))],
        **metadata_fields,
    )
    return robustseg.Model(Path("brightness"), metadata, BrightnessBackend(len(classes)))


def make_scene(seed, contrast=60, noise_seed=None):
    """Return RGB blocks at `128 ± contrast` in a pattern from `seed`, with weak noise from `noise_seed`."""
    signs = np.random.default_rng(seed).choice([-1, 1], (8, 12)).repeat(8, 0).repeat(8, 1)
    noise = 0 if noise_seed is None else np.random.default_rng(noise_seed).normal(0, 2, SCENE_SIZE)
    return np.dstack([(128 + contrast * signs + noise).round().astype(np.uint8)] * 3)


def write_video(path, frames):
    """Write the RGB `frames` to `path` losslessly, and return that path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 10, frames[0].shape[1::-1])
    for rgb in frames:
        writer.write(np.ascontiguousarray(rgb[..., ::-1]))
    writer.release()
    return path
