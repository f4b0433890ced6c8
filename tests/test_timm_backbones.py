"""timm backbones, the patch head, LoRA and the fine-tuning modes."""

import copy

import pytest
import timm
import torch
from configs import make_config
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import (
    TINY_VIT_SETTINGS,
    compute_relative_error,
    make_metadata,
    make_noise_image,
    read_model_json,
)
from torch.nn import functional as F

import robustseg
from robustseg import UserError
from robustseg.models.cpu_kernels import attention
from robustseg.models.feature_names import LOGITS
from robustseg.models.finetuning import configure_finetuning, init_lora
from robustseg.models.layers.lora import LoraLinear, iter_lora_layers
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.pretrained import load_pretrained_backbone
from robustseg.models.weights.serialization import load_segmentor, save_model
from robustseg.system.device import DeviceContext
from robustseg.training import trainer

RGB_NHWC = torch.from_numpy(make_noise_image(64, 96))[None]


def write_timm_weights(timm_name, directory):
    """Return the randomly initialised model `timm_name`, and the path of its weights in `directory`."""
    model, path = timm.create_model(timm_name).eval(), directory / "weights.safetensors"
    save_file(model.state_dict(), path)
    return model, str(path)


@pytest.mark.parametrize("name", ["test_vit3", "test_convnext", "test_efficientnet", "resnet10t"])
def test_timm_backbone_reproduces_timm_features_from_a_weights_file(name, tmp_path):
    timm_model, path = write_timm_weights(name, tmp_path)
    segmentor = Segmentor(make_metadata(name), load_pretrained_backbone(name, path)).eval()
    x = torch.randn(1, 3, 160, 160)
    actual = segmentor.backbone(x, [segmentor.last_feature])[segmentor.last_feature]
    expected = timm_model.forward_intermediates(x, intermediates_only=True)[-1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "million_parameters"), [("small", 22), ("base", 87), ("large", 304)])
def test_dinov2_has_the_published_parameter_count(size, million_parameters):
    with torch.device("meta"):
        backbone = Segmentor(make_metadata(f"dinov2-{size}")).backbone
    assert round(sum(parameter.numel() for parameter in backbone.parameters()) / 1e6) == million_parameters


def test_train_reports_the_url_of_a_failed_download_and_writes_nothing(day_dataset, tmp_path, monkeypatch):
    def fail_download(*_, **__):
        raise OSError

    monkeypatch.setattr(timm.models, "load_state_dict_from_hf", fail_download)
    message = r"timm/vit_\w+_dinov2.lvd142m/resolve/[0-9a-f]{40}/model.safetensors.*weights=.FILE"
    with pytest.raises(UserError, match=message):
        robustseg.train(day_dataset, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_load_pretrained_backbone_rejects_weights_of_another_model_size(tmp_path):
    with pytest.raises(UserError, match="does not match backbone=test_vit3"):
        load_pretrained_backbone("test_vit3", write_timm_weights("test_vit", tmp_path)[1])


@given(st.integers(1, 3), st.integers(1, 20), st.sampled_from([1, 30, 500, 1 << 21]))
def test_chunked_attention_matches_torch(image_count, token_count, max_chunk_elements):
    torch.manual_seed(0)
    qkv = (torch.randn(3, image_count, 2, token_count, 8) + 1).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_MAX_CHUNK_ELEMENTS", max_chunk_elements)
        outputs = attention.compute_chunked_attention(*qkv), F.scaled_dot_product_attention(*qkv)
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(output.square().sum(), qkv) for output in outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("in_features", "out_features"), [(24, 10), (10, 24)])
def test_lora_init_uses_the_smallest_singular_components_and_preserves_the_output(in_features, out_features):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(in_features, out_features), torch.randn(2, 5, in_features)
    layer = LoraLinear(copy.deepcopy(linear), 3)
    layer.init_adapter()
    u, s, vh = torch.linalg.svd(linear.weight, full_matrices=False)
    torch.testing.assert_close(layer.up @ layer.down, u[:, -3:] * s[-3:] @ vh[-3:])
    torch.testing.assert_close(layer.up.norm(dim=0), layer.down.norm(dim=1))
    torch.testing.assert_close(layer(x), linear(x))


@torch.no_grad()
def test_lora_merge_preserves_logits(tmp_path):
    metadata = make_metadata("test_vit3")
    segmentor = Segmentor(metadata).eval()
    for (
        block
    ) in segmentor.backbone.model.blocks:  # LayerScale starts near zero, which would hide the adapters.
        block.ls1.gamma.data.fill_(1)
        block.ls2.gamma.data.fill_(1)
    initial_logits = segmentor(RGB_NHWC)[LOGITS]
    configure_finetuning(segmentor, "adapters", block_count=2, lora_rank=16)
    init_lora(segmentor)
    for _, layer in iter_lora_layers(segmentor):
        layer.up.data.normal_()
    adapted_logits = segmentor(RGB_NHWC)[LOGITS]
    assert compute_relative_error(initial_logits, adapted_logits) > 1e-3

    save_model(tmp_path / "model", segmentor, metadata)
    merged = load_segmentor(tmp_path / "model", metadata)
    assert not list(iter_lora_layers(merged))
    assert compute_relative_error(merged(RGB_NHWC)[LOGITS], adapted_logits) < 1e-5


def test_lora_gets_gradients_where_attention_has_a_separate_qkv_bias():
    segmentor = Segmentor(make_metadata("eva02_tiny_patch14_224"))
    configure_finetuning(segmentor, "adapters", block_count=2, lora_rank=16)
    segmentor(RGB_NHWC)[LOGITS].sum().backward()
    assert [layer.up.grad is not None for _, layer in iter_lora_layers(segmentor)] == [True] * 8


@pytest.mark.parametrize(
    ("backbone", "settings", "expected_modules"),
    [
        ("test_vit3", {"tune": "last", "blocks": 0}, set()),
        ("test_vit3", {"tune": "last", "blocks": 1}, {"blocks.8"}),
        ("test_vit3", {"tune": "adapters", "blocks": 2}, {"blocks.7", "blocks.8"}),
        ("test_convnext", {"tune": "last", "blocks": 1}, {"stages_3.downsample", "stages_3.blocks"}),
    ],
)
def test_finetuning_changes_only_the_last_blocks(backbone, settings, expected_modules, day_dataset, tmp_path):
    path = write_timm_weights(backbone, tmp_path)[1]
    initial_backbone = Segmentor(make_metadata(backbone), load_pretrained_backbone(backbone, path)).backbone
    settings = TINY_VIT_SETTINGS | settings | {"backbone": backbone, "weights": path}
    run = robustseg.train(day_dataset, tmp_path / "run", **settings)
    final_state = load_file(run / "model/model.safetensors")
    changed_modules = {
        ".".join(key.split(".")[:2])
        for key, value in initial_backbone.model.state_dict().items()
        if not torch.equal(value, final_state[f"backbone.model.{key}"])
    }
    assert changed_modules == expected_modules
    expected_std = list(timm.get_pretrained_cfg(backbone).std)
    assert read_model_json(run / "model")["normalisation"]["std"] == expected_std


def test_sync_batch_norm_conversion_keeps_the_activations_inside_timm_norms(monkeypatch):
    segmentor = Segmentor(make_metadata("test_efficientnet"))
    expected = segmentor.eval()(RGB_NHWC, ["level2"])
    monkeypatch.setattr(trainer, "uses_sync_batch_norm", lambda *_: True)
    trainer.Trainer.from_config(segmentor, {}, make_config(), DeviceContext.select_device("cpu"))
    assert isinstance(segmentor.backbone.model.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(segmentor.eval()(RGB_NHWC, ["level2"]), expected)


@pytest.mark.usefixtures("_zero_initial_weights")
def test_get_layer_groups_returns_an_empty_group_for_a_stage_without_parameters():
    layer_groups = Segmentor(make_metadata("vgg11")).backbone.get_layer_groups()
    assert [len(group) for group in layer_groups] == [2, 2, 4, 4, 4, 0]


def test_finetuning_inherits_sites_flip_and_hue_from_the_base_model(day_dataset, tmp_path):
    base_settings = TINY_VIT_SETTINGS | {"flip": False, "hue": 0, "method": "iw", "sites": "block9"}
    base_run = robustseg.train(day_dataset, tmp_path / "base", **base_settings)
    run = robustseg.train(day_dataset, tmp_path / "run", **TINY_VIT_SETTINGS | {"weights": base_run})
    recipe = read_model_json(run / "model")["recipe"]
    assert (recipe["flip"], recipe["hue"], recipe["sites"]) == (False, 0, ["block9"])
    assert (robustseg.load(run).resize, robustseg.load(run, resize="none").resize) == (7776, None)
    with pytest.raises(UserError, match="trained with flip=false"):
        robustseg.load(run, flip=True)


def test_vit_resize_input_aligns_logit_cells_with_image_pixels():
    """A ramp of x coordinates is recovered after averaging it per cell and upsampling it as logits are."""
    ramp = torch.arange(210.0).expand(1, 3, 28, 210)
    with torch.device("meta"):
        backbone = Segmentor(make_metadata("dinov2-small")).backbone
    cells = F.avg_pool2d(backbone.resize_input(ramp).repeat_interleave(2, dim=3), (1, 7))
    assert (F.interpolate(cells, (28, 210), mode="bilinear", align_corners=True) - ramp).abs().max() < 0.6


def test_isw_on_a_transformer_whitens_block_and_head_sites_without_inserting_norms(day_dataset, tmp_path):
    settings = TINY_VIT_SETTINGS | {"method": "isw", "sites": "block8,head", "mask_after": 0.5}
    run = robustseg.train(day_dataset, tmp_path / "run", **settings)
    state = load_file(run / "model/objectives.safetensors")
    assert all(state[f"whitening.{site}_norm.mask"].any() for site in ("block8", "head"))
    assert read_model_json(run / "model")["architecture"]["norms"] == {}
    figure_paths = robustseg.explain(run, day_dataset, tmp_path / "figures", decoder_steps=1)
    assert all(path.exists() for path in figure_paths)


def test_cost_of_a_transformer_includes_attention():
    small_gmac, large_gmac = (
        robustseg.cost("test_vit3", size, rounds=1)["baseline"].gmac for size in ("160x160", "320x320")
    )
    block_count, channels = 9, 96
    quadratic_gmac = block_count * 2 * channels * (400**2 - 4 * 100**2) / 1e9
    assert large_gmac - 4 * small_gmac == pytest.approx(quadratic_gmac, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet18"}, "(?i)adapters.*transformer"),
        ({"blocks": 10}, "test_vit3.* 9"),
        ({"tune": "all"}, "blocks=auto"),
        ({"method": "isw", "sites": "block7"}, "'block7'.* frozen"),
        ({"backbone": "resnet18", "tune": "last", "method": "iw"}, "'stem'.* frozen"),
        ({"backbone": "DINOv2-B"}, "Did you mean 'dinov2-base'"),
        ({"method": "ibn"}, "resnet18, resnet50"),
        ({"method": "isw", "sites": "stem"}, "no site 'stem'"),
        ({"backbone": "mixer_s32_224"}, "cannot be a backbone"),
    ],
)
def test_train_rejects_settings_that_the_backbone_does_not_support(settings, message, day_dataset, tmp_path):
    with pytest.raises(UserError, match=message):
        robustseg.train(day_dataset, tmp_path / "run", **TINY_VIT_SETTINGS | settings)
    assert not (tmp_path / "run").exists()
