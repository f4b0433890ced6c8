"""The registry, the contract of the backbone and head base classes, and the optional auxiliary head."""

import pytest
import torch
from model_plugins.linear_head import LinearHead
from model_plugins.strided_backbone import STRIDED_SPEC
from safetensors.torch import load_file, save_file
from support import TINY_SETTINGS, make_metadata, make_noise_image, read_model_json
from tiny_backbones import TINY_RESNET

import robustseg
from robustseg import UserError
from robustseg.formats.metadata import Architecture, ModelMetadata
from robustseg.models import registry
from robustseg.models.feature_names import AUX_LOGITS, LOGITS
from robustseg.models.finetuning import transfer_weights
from robustseg.models.segmentor import Segmentor, has_aux_head
from robustseg.models.weights.serialization import load_segmentor, save_model


@pytest.fixture(autouse=True)
def _register_plugins(monkeypatch):
    """Register each plugin with one call, in copies of the registry's tables."""
    monkeypatch.setattr(registry, "BACKBONES", dict(registry.BACKBONES))
    monkeypatch.setattr(registry, "HEADS", dict(registry.HEADS))
    registry.register_backbone(STRIDED_SPEC)
    registry.register_head(LinearHead)


def make_head_metadata(backbone, head, classes=("a", "b")):
    """Return the metadata of a model with `backbone`, `head` and `classes`."""
    architecture = registry.create_architecture(backbone, head)
    return ModelMetadata(architecture=architecture, classes=classes, colours=["#000000"] * len(classes))


@pytest.mark.parametrize(
    ("backbone", "head", "stored_head"),
    [
        ("strided", None, "deeplabv3plus"),
        ("strided", "light", "light"),
        ("strided", "linear", "linear"),
        (TINY_RESNET, "linear", "linear"),
        ("test_vit3", "linear", "linear"),
    ],
)
def test_registered_plugin_trains_saves_loads_and_predicts(
    backbone, head, stored_head, day_dataset, tmp_path
):
    settings = TINY_SETTINGS | {"backbone": backbone, "head": head, "method": "isw", "mask_after": 0.5}
    run = robustseg.train(day_dataset, tmp_path / "run", **settings)
    model = robustseg.load(run, "cpu", "float32", resize="none")
    architecture = model.metadata.architecture
    assert (architecture.backbone, architecture.head) == (backbone, stored_head)
    assert architecture.is_transformer == (backbone == "test_vit3")

    rgb = make_noise_image(48, 80)
    assert model.predict(rgb).shape == (48, 80)
    # The loaded model has folded batch norms, so it is compared with the unoptimised network.
    expected = load_segmentor(run / "model", model.metadata)(torch.from_numpy(rgb)[None])[LOGITS]
    expected = torch.nn.functional.interpolate(expected, (48, 80), mode="bilinear", align_corners=True)
    torch.testing.assert_close(torch.tensor(model.logits(rgb)), expected[0], atol=1e-3, rtol=1e-3)


def test_registered_backbone_loads_a_weights_file_and_trains_only_its_last_block(day_dataset, tmp_path):
    initial_state = STRIDED_SPEC.create_network().state_dict()
    save_file(initial_state, weights_path := tmp_path / "weights.safetensors")
    settings = TINY_SETTINGS | {"backbone": "strided", "weights": weights_path, "tune": "last", "blocks": 1}
    state = load_file(robustseg.train(day_dataset, tmp_path / "run", **settings) / "model/model.safetensors")
    changed_layers = {
        key.split(".")[0]
        for key, value in initial_state.items()
        if not torch.equal(value, state[f"backbone.layers.{key}"])
    }
    assert changed_layers == {"3"}


def test_registered_head_is_inherited_from_a_base_model(day_dataset, tmp_path):
    base_run = robustseg.train(day_dataset, tmp_path / "base", **TINY_SETTINGS, head="linear")
    run = robustseg.train(day_dataset, tmp_path / "run", **TINY_SETTINGS | {"weights": base_run})
    assert read_model_json(run / "model")["architecture"]["head"] == "linear"


def test_transfer_weights_matches_the_classifier_rows_of_a_registered_head(tmp_path):
    base_metadata = make_head_metadata("strided", "linear", ["a", "b"])
    save_model(tmp_path / "base", base := Segmentor(base_metadata), base_metadata)
    metadata = make_head_metadata("strided", "linear", ["new", "b", "a"])
    segmentor = Segmentor(metadata, with_aux_head=True)  # The base model has no auxiliary head.
    transfer_weights(tmp_path / "base", segmentor, metadata)
    assert torch.equal(segmentor.head.projection.weight[[2, 1]], base.head.projection.weight)


@pytest.mark.usefixtures("_zero_initial_weights")
@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        *((name, None) for name in (TINY_RESNET, "resnet101", "mobilenetv2", "shufflenetv2", "test_vit3")),
        ("test_convnext", "light"),
        ("strided", "linear"),
    ],
)
@torch.no_grad()
def test_backbone_and_head_traits_match_their_outputs(backbone, head):
    segmentor, spec = Segmentor(make_head_metadata(backbone, head)), registry.get_backbone_spec(backbone)
    feature_info = {**spec.feature_info, **spec.early_feature_info}
    outputs = segmentor.eval()(torch.zeros(1, 64, 64, 3, dtype=torch.uint8), [LOGITS, *feature_info])
    for name, (channels, stride) in feature_info.items():
        assert outputs[name].shape[1:] == (channels, 64 // stride, 64 // stride), name
    assert outputs[LOGITS].shape[2] == 64 / segmentor.head.output_stride
    with torch.enable_grad():
        assert len(segmentor.backbone.get_layer_groups()) == 1 + spec.block_count


@pytest.mark.parametrize(
    ("backbone", "head", "message"),
    [
        ("resnet50", "light", "head='light' requires a hierarchical.*backbone='resnet50'"),
        ("test_vit3", "light", "head='light' requires a hierarchical.*backbone='test_vit3'"),
        ("test_vit3", "deeplabv3plus", "head='deeplabv3plus' requires.*backbone='test_vit3'"),
        ("resnet50", "patches", "head='patches' requires a plain vision transformer"),
        ("resnet50", "lite", "no head 'lite'.*'light'"),
    ],
)
def test_train_rejects_an_unknown_or_incompatible_head(backbone, head, message, day_dataset, tmp_path):
    with pytest.raises(UserError, match=message):
        robustseg.train(day_dataset, tmp_path / "run", **TINY_SETTINGS | {"backbone": backbone, "head": head})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("backbone", "head"), [("test_vit3", "patches"), ("test_convnext", "light")])
def test_architecture_with_a_built_in_head_keeps_its_version_1_fields(backbone, head):
    stored_fields = {"backbone": backbone, "head": head, "norms": {}, "after_norm": None}
    architecture = registry.create_architecture(backbone, head)
    assert architecture.model_dump() == stored_fields
    assert Architecture.model_validate(stored_fields) == architecture


@pytest.mark.parametrize("aux_weight", [0, 0.4])
def test_train_saves_an_aux_head_only_if_it_is_used(aux_weight, day_dataset, tmp_path):
    run = robustseg.train(day_dataset, tmp_path / "run", **TINY_SETTINGS, aux_weight=aux_weight)
    assert has_aux_head(load_file(run / "model/model.safetensors")) == bool(aux_weight)
    segmentor = load_segmentor(run / "model", robustseg.load(run).metadata)
    assert (segmentor.aux_head is not None) == bool(aux_weight)


def test_aux_head_does_not_change_the_other_initial_weights():
    states = []
    for with_aux_head in (False, True):
        torch.manual_seed(0)
        states.append(Segmentor(make_metadata(TINY_RESNET), with_aux_head=with_aux_head).state_dict())
    expected = {key: value for key, value in states[1].items() if not key.startswith("aux_head.")}
    torch.testing.assert_close(states[0], expected, atol=0, rtol=0)


def test_segmentor_without_an_aux_head_rejects_aux_logits():
    with pytest.raises(UserError, match="aux_weight > 0"):
        Segmentor(make_metadata(TINY_RESNET))(torch.zeros(2, 32, 32, 3, dtype=torch.uint8), [AUX_LOGITS])


def test_segmentor_rejects_a_head_that_lacks_its_named_classifier(monkeypatch):
    monkeypatch.setattr(registry.HEADS["light"], "classifier_names", ("projection",))
    metadata = make_metadata("test_resnet").model_copy(
        update={"architecture": registry.create_architecture("test_resnet", "light")}
    )
    with pytest.raises(UserError, match="LightHead has no submodule 'projection'"):
        Segmentor(metadata)
