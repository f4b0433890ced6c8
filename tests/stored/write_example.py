"""Writes `version-N.tar.xz`: a model, an unfinished run and their data, in the current format version.

Run it once for each new version, and never again for an old one. The network's weights repeat a short
pattern, which the run's tiny learning rate leaves unchanged, so that 200 MB compress to a small file.
"""

import os
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import robustseg
from robustseg.data.synthetic import CLASSES, COLORS, write_synthetic_dataset
from robustseg.formats.metadata import FORMAT_VERSION, ModelMetadata
from robustseg.models.registry import create_architecture
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import save_model
from robustseg.training.trainer import Trainer

SETTINGS = {
    "weights": "start",
    "steps": 3,
    "batch_size": 2,
    "crop": 32,
    "lr": 1e-30,
    "momentum": 0,
    "mask_after": 0,
}
SETTINGS |= {"device": "cpu", "precision": "float32", "log_every": 1}


def write_initial_model():
    architecture = create_architecture("shufflenetv2", norms={"stem": "instance"})
    metadata = ModelMetadata(architecture=architecture, classes=list(CLASSES), colours=list(COLORS.values()))
    segmentor, pattern = Segmentor(metadata, with_aux_head=True), np.random.default_rng(0).normal(size=251)
    for name, parameter in segmentor.named_parameters():
        values = torch.tensor(np.resize(pattern, parameter.shape))
        scale = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.data.copy_(values * scale + (parameter.ndim == 1 and name.endswith("weight")))
    save_model(Path("start"), segmentor, metadata)


def write_example(archive):
    write_synthetic_dataset(Path("data"), "day", {"train": range(2), "val": range(2, 3)}, (32, 48))
    write_initial_model()
    (robustseg.train("data", "finished", **SETTINGS) / "model").rename("model")
    np.save(
        "logits.npy",
        robustseg.load("model", "cpu", "float32").logits("data/images/val/0002.png")[:, ::4, ::4],
    )
    run_step = Trainer.run_step

    def interrupt_after_two_steps(self, step, *arguments):
        run_step(self, step, *arguments)
        if step == 1:
            signal.raise_signal(signal.SIGINT)

    with patch.object(Trainer, "run_step", interrupt_after_two_steps), pytest.raises(KeyboardInterrupt):
        robustseg.train("data", "run", **SETTINGS)

    def anonymize_entry(entry):  # TensorBoard puts the host name into its file names.
        return (
            None
            if "tensorboard" in entry.name
            else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )

    with tarfile.open(archive, "x:xz", preset=9) as tar:
        for name in ("data", "model", "run", "logits.npy"):
            tar.add(name, filter=anonymize_entry)


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name(f"version-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_example(archive_path)
