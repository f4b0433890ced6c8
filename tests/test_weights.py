"""Loading ImageNet weights, RobustNet checkpoints and model directories."""

import json
import os
import shutil

import pytest
import safetensors.torch
import timm
import torch
from parity import fixture
from support import make_metadata, snapshot_directory, write_text
from tiny_backbones import TINY_RESNET
from torchvision import models

import robustseg
from robustseg import UserError
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.pretrained import load_pretrained_backbone


def randomize_batch_norms(network):
    """Return `network` in evaluation mode, with random affine parameters in its batch norms."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)
            layer.bias.data.normal_(0, 0.1)
    return network.eval()


@pytest.mark.parametrize(
    ("backbone", "create_reference", "get_layers", "feature_name"),
    [
        ("resnet18", models.resnet18, lambda network: list(network.children())[:7], "layer3_act"),
        ("mobilenetv2", models.mobilenet_v2, lambda network: network.features[:11], "layer2_act"),
        (
            "mobilenetv2",
            lambda: timm.create_model("mobilenetv2_100"),
            lambda network: [network.conv_stem, network.bn1, *network.blocks[:4]],
            "layer2_act",
        ),
        (
            "shufflenetv2",
            models.shufflenet_v2_x1_0,
            lambda network: list(network.children())[:4],
            "layer2_act",
        ),
    ],
)
def test_load_pretrained_backbone_reproduces_the_source_network_features(
    backbone, create_reference, get_layers, feature_name, tmp_path
):
    reference = randomize_batch_norms(create_reference())
    state_without_counters = {
        key: value for key, value in reference.state_dict().items() if "tracked" not in key
    }
    torch.save(state_without_counters, tmp_path / "weights.pth")
    network = Segmentor(
        make_metadata(backbone), load_pretrained_backbone(backbone, str(tmp_path / "weights.pth"))
    )
    x = torch.randn(1, 3, 64, 64)
    expected = torch.nn.Sequential(*get_layers(reference))(x)
    torch.testing.assert_close(
        network.eval().backbone(x, [feature_name])[feature_name], expected, atol=1e-4, rtol=1e-4
    )


def test_resnet101_loads_csail_keys_and_instance_norm_inherits_the_affine(tmp_path):
    reference = randomize_batch_norms(timm.create_model("resnet101s"))
    state = {key: value for key, value in reference.state_dict().items() if key.startswith(("layer", "fc"))}
    stem = [*reference.conv1[0:2], *reference.conv1[3:5], reference.conv1[6], reference.bn1]
    for name, layer in zip(["conv1", "bn1", "conv2", "bn2", "conv3", "bn3"], stem, strict=True):
        state |= layer.state_dict(prefix=f"{name}.")
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    classifier = load_pretrained_backbone("resnet101", str(tmp_path / "weights.safetensors"))
    backbone = Segmentor(make_metadata("resnet101", {"stem_b": "instance_affine"}), classifier).backbone
    assert torch.equal(backbone["stem"].weight, state["conv3.weight"])
    assert torch.equal(backbone["stem_b_norm"].bias, state["bn2.bias"])


def test_load_pretrained_backbone_downloads_weights_by_name(monkeypatch):
    state, requested_repositories = randomize_batch_norms(timm.create_model("resnet18")).state_dict(), []
    monkeypatch.setattr(
        timm.models, "load_state_dict_from_hf", lambda name, **_: requested_repositories.append(name) or state
    )
    for weights in ("pretrained", "resnet18.a1_in1k"):
        assert torch.equal(load_pretrained_backbone("resnet18", weights).bn1.bias, state["bn1.bias"])
    assert requested_repositories == ["timm/resnet18.tv_in1k@main", "timm/resnet18.a1_in1k@main"]


def test_load_pretrained_backbone_reads_the_cache_without_a_request(monkeypatch, tmp_path):
    state, repository = (
        randomize_batch_norms(timm.create_model("resnet18")).state_dict(),
        "models--timm--resnet18.tv_in1k",
    )
    write_text(tmp_path / repository / "refs/main", "abc")
    safetensors.torch.save_file(
        state, write_text(tmp_path / repository / "snapshots/abc/model.safetensors", "")
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", None)
    assert torch.equal(load_pretrained_backbone("resnet18", "pretrained").bn1.bias, state["bn1.bias"])


def test_load_pretrained_backbone_reports_the_url_of_a_failed_download(monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", fail_download)
    with pytest.raises(UserError, match=r"resnet18\.tv_in1k/resolve/main/model\.safetensors.*weights=.FILE"):
        load_pretrained_backbone("resnet18", "pretrained")


@pytest.mark.usefixtures("_zero_initial_weights")
def test_load_pretrained_backbone_rejects_weights_of_another_backbone(tmp_path):
    torch.save(models.resnet18().state_dict(), tmp_path / "r18.pth")
    with pytest.raises(
        UserError, match=r"(?s)r18\.pth does not match.*missing: layer1\.0\.conv3.*wrong shape"
    ):
        load_pretrained_backbone("resnet50", str(tmp_path / "r18.pth"))


def import_modified_checkpoint(case, tmp_path, modify, **options):
    """Import the checkpoint of `case` with `options` after `modify(content)`, and return its norms."""
    content = fixture.create_checkpoint(case)
    modify(content)
    fixture.save_checkpoint(content, tmp_path / "case.pth")
    model_directory = robustseg.import_checkpoint(tmp_path / "case.pth", tmp_path / "model", **options)
    return json.loads((model_directory / "model.json").read_text())["architecture"]["norms"]


def remove_command(content):
    """Remove the training command from the checkpoint `content`."""
    del content["command"]


@pytest.mark.parametrize(
    ("case", "kind"),
    [("resnet50-baseline", None), ("resnet50-isw", "instance"), ("shufflenetv2-ibn", "instance_affine")],
)
@pytest.mark.usefixtures("_zero_initial_weights")
def test_import_checkpoint_infers_norms_from_keys_without_a_command(case, kind, tmp_path):
    expected = dict.fromkeys(["stem", "layer1", "layer2"], kind) if kind else {}
    assert import_modified_checkpoint(case, tmp_path, remove_command) == expected


@pytest.mark.usefixtures("_zero_initial_weights")
def test_import_checkpoint_requires_wt_layer_for_ambiguous_keys(tmp_path):
    with pytest.raises(UserError, match="wt_layer='0022200'"):
        import_modified_checkpoint("mobilenetv2-isw", tmp_path, remove_command)
    assert (
        import_modified_checkpoint("mobilenetv2-isw", tmp_path, remove_command, wt_layer="0 0 2 2 2 0 0")[
            "stem"
        ]
        == "instance"
    )


@pytest.mark.usefixtures("_zero_initial_weights")
def test_import_checkpoint_detects_the_shufflenet_with_a_norm_after_pooling(tmp_path):
    def set_batch_counts(content):
        for key, value in content["state_dict"].items():
            if key.endswith("num_batches_tracked"):
                value.fill_(40_000)

    assert set(import_modified_checkpoint("shufflenetv2-ibn", tmp_path, set_batch_counts)) == {
        "pool",
        "layer1",
        "layer2",
    }


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda content: content["state_dict"].pop("module.bot_fine.0.weight"), "missing: bot_fine.0.weight"),
        (lambda content: content["state_dict"].update(extra=torch.ones(1)), "unexpected: extra"),
        (
            lambda content: content["state_dict"].update({"module.final2.0.bias": torch.ones(7)}),
            r"bias is \[7\], not \[19\]",
        ),
        (
            lambda content: content.update(command=content["command"].replace("PlusD", "PlusD_OS8")),
            "OS8' is not supported",
        ),
        (
            lambda content: content.update(command=content["command"].replace("2 2 2", "5 5 5")),
            "groups of 16|does not match",
        ),
        (
            lambda content: content.update(command=content["command"].replace("2 2 2", "4 4 4")),
            "missing: layer0.1.instance_norm",
        ),
    ],
)
@pytest.mark.usefixtures("_zero_initial_weights")
def test_import_checkpoint_rejects_a_mismatched_checkpoint(modify, message, tmp_path):
    with pytest.raises(UserError, match=message):
        import_modified_checkpoint("mobilenetv2-isw", tmp_path, modify)
    assert not (tmp_path / "model").exists()


def test_import_checkpoint_does_not_execute_pickled_code(tmp_path):
    class MakesDirectoryOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": MakesDirectoryOnUnpickle()}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="could run code"):
        robustseg.import_checkpoint(tmp_path / "code.pth", tmp_path / "model")
    assert not (tmp_path / "created").exists()


def test_import_checkpoint_does_not_overwrite_an_existing_directory(trained_run, tmp_path):
    before = snapshot_directory(trained_run)
    with pytest.raises(UserError, match="already exists"):
        robustseg.import_checkpoint(tmp_path / "any.pth", trained_run)
    assert snapshot_directory(trained_run) == before


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:1000], "model.safetensors is damaged"),
        ("model.json", lambda data: data[:50], "model.json is not valid JSON"),
        ("model.json", lambda data: data.replace(b'version": 1', b'version": 99'), "version 99.*Upgrade"),
        ("model.json", lambda data: data.replace(TINY_RESNET.encode(), b"resnet18"), "does not match"),
    ],
)
def test_load_rejects_a_corrupt_or_newer_model(trained_run, tmp_path, file_name, corrupt, message):
    model_directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    (model_directory / file_name).write_bytes(corrupt((model_directory / file_name).read_bytes()))
    with pytest.raises(UserError, match=message):
        robustseg.load(model_directory)
