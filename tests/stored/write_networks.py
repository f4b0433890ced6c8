"""Writes `networks-N.tar.xz`: one stored artefact of each kind, with its expected outputs.

Run it once with the release that introduces format version N on the import path, and never again. The
networks have timm's test backbones. Their large tensors repeat a short pattern, so that they compress well.
"""

import os
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import robustseg
from robustseg.data.synthetic import write_synthetic_dataset
from robustseg.formats.metadata import FORMAT_VERSION
from robustseg.training.trainer import Trainer

SHARED_SETTINGS = {"steps": 4, "batch_size": 2, "crop": 32, "device": "cpu", "precision": "float32"}
LORA_SETTINGS = SHARED_SETTINGS | {"backbone": "test_vit", "weights": "vit.safetensors", "blocks": 1}
LORA_SETTINGS |= {"rank": 2, "log_every": 1}
LIGHT_SETTINGS = SHARED_SETTINGS | {"backbone": "test_efficientnet", "head": "light", "weights": "none"}
LIGHT_SETTINGS |= {"lr": 1e-30, "weight_decay": 0}
WHITENING_SITES = ["0", "2"]
IMAGE = "data/images/val/0004.png"


def create_whitened_network():
    """Return a network and an input that are the same for every torch version."""
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU())
    rng = np.random.default_rng(0)
    for parameter in network.parameters():
        parameter.data.copy_(torch.tensor(rng.normal(size=parameter.shape)))
    return network, torch.tensor(rng.random((4, 3, 16, 16), np.float32))


def fill_with_pattern(module):
    pattern = np.random.default_rng(0).normal(size=251)
    for parameter in module.parameters():
        if parameter.numel() > 1000:
            values = torch.tensor(np.resize(pattern, parameter.shape))
            parameter.data.copy_(values * parameter[0].numel() ** -0.5)
    return module


def write_lora_run():
    """Write the finished transformer model, and the same run interrupted after two steps."""
    backbone = fill_with_pattern(timm.create_model("test_vit"))
    for name, parameter in backbone.blocks[-1].named_parameters():
        if name.endswith("weight") and parameter.ndim == 2:  # LoRA starts from an SVD, which needs full rank.
            nn.init.normal_(parameter, std=0.1)
    save_file(backbone.state_dict(), "vit.safetensors")
    (robustseg.train("data", "finished", **LORA_SETTINGS) / "model").rename("transformer")
    run_step = Trainer.run_step

    def interrupt_after_two_steps(self, step, *arguments):
        run_step(self, step, *arguments)
        if step == 1:
            signal.raise_signal(signal.SIGINT)

    with patch.object(Trainer, "run_step", interrupt_after_two_steps), pytest.raises(KeyboardInterrupt):
        robustseg.train("data", "lora-run", **LORA_SETTINGS)
    Path("finished/logs/csv/metrics.csv").rename("expected-metrics.csv")


def write_light_model():
    with patch("robustseg.training.initial_model.init_lora", fill_with_pattern):
        (robustseg.train("data", "light-run", **LIGHT_SETTINGS) / "model").rename("light")
    robustseg.export("light", "light.onnx")


def write_whitening_state():
    network, images = create_whitened_network()
    whitening = robustseg.SelectiveWhitening(network, WHITENING_SITES)
    whitening.estimate([images])
    torch.save(whitening.state_dict(), "whitening.pt")
    network(images)
    return whitening.loss().item()


def write_archive(archive):
    torch.manual_seed(0)
    write_synthetic_dataset(Path("data"), "day", {"train": range(4), "val": range(4, 5)}, (32, 48))
    write_lora_run()
    write_light_model()
    expected = {"whitening_loss": write_whitening_state()}
    for name in ("transformer", "light", "light.onnx"):
        model = robustseg.load(name, "cpu", "float32")
        expected |= {f"{name} logits": model.logits(IMAGE)[:, ::4, ::4], f"{name} drift": model.drift(IMAGE)}
    np.savez("expected.npz", **expected)

    def anonymize_entry(entry):  # TensorBoard puts the host name into its file names.
        is_log = "tensorboard" in entry.name
        return None if is_log else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz", preset=9) as tar:
        for name in ("data", "transformer", "lora-run", "light", "light.onnx", "whitening.pt"):
            tar.add(name, filter=anonymize_entry)
        tar.add("expected.npz", filter=anonymize_entry)
        tar.add("expected-metrics.csv", filter=anonymize_entry)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"networks-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_archive(target)
