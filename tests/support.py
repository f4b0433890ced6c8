"""Settings, stubs and file helpers that the tests share."""

import csv
import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tiny_backbones import TINY_RESNET

import robustseg
from robustseg.data.synthetic import draw_scene
from robustseg.evaluation.drift import fit_drift_statistics
from robustseg.formats.metadata import ModelMetadata
from robustseg.inference.backends.base import Backend
from robustseg.inference.postprocess import Prediction
from robustseg.models.feature_names import EMBEDDING, LOGITS
from robustseg.models.registry import create_architecture
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import save_model

TINY_SETTINGS = {
    "backbone": TINY_RESNET,
    "weights": "none",
    "steps": 4,
    "batch_size": 2,
    "crop": 48,
    "device": "cpu",
}
TINY_PAPER_SETTINGS = {"recipe": "paper"} | TINY_SETTINGS
# A transformer with 1 M parameters, with the default recipe.
TINY_VIT_SETTINGS = TINY_SETTINGS | {"backbone": "test_vit3", "tune": "adapters", "blocks": 2}


def make_metadata(backbone, norms=None, classes=3):
    """Return the metadata of `backbone` with its default head, the `norms` by site and `classes` classes."""
    return ModelMetadata(
        architecture=create_architecture(backbone, norms=norms),
        classes=[f"class {index}" for index in range(classes)],
        colours=["#102030"] * classes,
    )


class StubBackend(Backend):
    """Predicts `compute_mask(rgb)` as one-hot logits, with the image's mean colour as its embedding."""

    runtime, device, precision = "mock", "cpu", "float32"

    def __init__(self, class_count, compute_mask):
        self._one_hot, self._compute_mask = np.eye(class_count, dtype=np.float32), compute_mask

    def predict_batch(self, images, output_size):
        logits = self._one_hot[np.uint8(self._compute_mask(images[0]))]
        return [Prediction(logits, np.float32(images[0].mean((0, 1))), logits.shape[:2])]


def make_stub_model(classes, mask):
    """Return a model of `classes` that predicts `mask`, or `mask(rgb)` if it is callable."""
    metadata = make_metadata("resnet18", classes=len(classes)).model_copy(update={"classes": classes})
    backend = StubBackend(len(classes), mask if callable(mask) else lambda rgb: mask)
    return robustseg.Model(Path("fixed"), metadata, backend)


def write_random_model(directory, resize=None, **architecture):
    """Save a model of `architecture` with random weights to `directory`, and return that path.

    Its batch norms have the statistics of synthetic scenes, so that its masks are not constant.
    """
    metadata = make_metadata("resnet18", classes=5).model_copy(
        update={"architecture": create_architecture(**architecture), "resize": resize}
    )
    torch.manual_seed(0)
    segmentor = Segmentor(metadata)
    for layer in segmentor.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = 1
    with torch.no_grad():
        images = torch.tensor(np.stack([draw_scene("day", index, (64, 96))[0] for index in range(6)]))
        embeddings = segmentor(images, [LOGITS, EMBEDDING])[EMBEDDING]
    save_model(
        directory, segmentor, metadata.model_copy(update={"drift": fit_drift_statistics(embeddings.numpy())})
    )
    return directory


def make_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_dataset(directory, masks, classes="classes: [a, b, c]", split="train"):
    """Write `masks`, keyed by stem, with noise images and a dataset.yaml to `directory`. Return that path."""
    for seed, (stem, mask) in enumerate(masks.items()):
        save_image(directory / "images" / split / f"{stem}.png", make_noise_image(*np.shape(mask)[:2], seed))
        save_image(directory / "masks" / split / f"{stem}.png", np.asarray(mask, np.uint8))
    (directory / "dataset.yaml").write_text(
        "images: images/{split}\nmasks: masks/{split}\n" + classes, "utf-8"
    )
    return directory


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_training_log(run_directory):
    with (run_directory / "logs/csv/metrics.csv").open() as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def read_model_json(directory):
    return json.loads((directory / "model.json").read_text())


def read_run_results(run_directory):
    """Return the weight hashes and loss curve, which a resumed run must share with an uninterrupted one."""
    files = [path.read_bytes() for path in sorted((run_directory / "model").glob("*.safetensors"))]
    assert files
    return [hashlib.sha256(file).hexdigest() for file in files], [
        (row["step"], row["loss"]) for row in read_training_log(run_directory)
    ]


def format_cli_options(settings):
    return [
        f"--recipe={value}" if key == "recipe" else f"--set={key}={value}" for key, value in settings.items()
    ]


@contextmanager
def start_cli_process(*arguments, launcher=(), python=None, **env):
    """Yield a process that runs robustseg with `arguments` and the variables in `env`. Kill it on exit."""
    command = [python or sys.executable, *launcher, "-m", "robustseg", *map(str, arguments)]
    env = os.environ | {key: str(value) for key, value in env.items()}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            process.communicate(timeout=60)  # Returns once no process holds the pipes.


def wait_until(condition, process, timeout=120):
    """Poll `condition` until it is true. Fail if `process` exits or `timeout` seconds pass first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"The condition is still false after timeout={timeout} s."
        time.sleep(0.002)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def load_batches(loader, steps):
    with loader.open_batches(steps) as batches:
        return list(batches)
