"""The backbones of the RobustNet paper: dilated ImageNet classifiers with replaceable norm layers.

A site is a named insertion point for a normalisation layer.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torchvision import models

from robustseg.formats.metadata import Architecture, NormKind
from robustseg.models.backbones.base import Backbone, BackboneSpec, FeatureInfo
from robustseg.models.feature_names import get_site_feature_name, get_stage_feature_name
from robustseg.models.layers.activation_checkpointing import run_checkpointed
from robustseg.models.layers.norms import NORM_FACTORIES, create_after_norm_layer
from robustseg.models.weights.tensor_files import create_key_renamer, load_state_dict_strict

STAGES = ("layer1", "layer2", "layer3", "layer4")

# The layers up to this output hold half of the activations, and do an eighth of the forward computation.
_LAST_CHECKPOINTED_OUTPUT = get_stage_feature_name("layer2")
_CLASSIFIER_NAMES = ("fc", "classifier")
# Maps timm's deep stem to that of MIT CSAIL's resnet101-imagenet.pth, which the paper starts from.
_CSAIL_STEM_PATHS = {
    "conv1.0": "conv1",
    "conv1.1": "bn1",
    "conv1.3": "conv2",
    "conv1.4": "bn2",
    "conv1.6": "conv3",
    "bn1": "bn3",
}


@dataclass(frozen=True, kw_only=True)
class RobustNetSpec(BackboneSpec):
    """A timm or torchvision classifier, and the function that splits it into a sequence of named modules."""

    network_factory: Callable[[], nn.Module]
    split_network: Callable[[Any], dict[str, nn.Module]]
    stem_channels: Mapping[str, int]  # By site, for the sites before `layer1`.
    paper_sites: tuple[str, ...] = ("stem", "layer1", "layer2")
    # The published ShuffleNetV2 has the batch norm that it replaces in its checkpoints and parameter count.
    keeps_replaced_norm: bool = False
    # Factories of key mappings for other weight layouts, each under a key that only its layout has.
    key_mapping_factories: Mapping[str, Callable[[nn.Module], Callable[[str], str]]] = field(
        default_factory=dict
    )

    is_hierarchical = False  # Dilation gives the last stages one stride.
    supports_norm_layers = True
    has_published_mac_count = True

    def create_network(self) -> nn.Module:
        return self.network_factory()

    def create_backbone(self, architecture: Architecture, network: nn.Module | None) -> Backbone:
        return RobustNetBackbone(self, architecture, self.create_network() if network is None else network)

    def load_weights(self, network: nn.Module, state: Mapping[str, Any], mismatch_message: str) -> None:
        """Delete the classifier layer of `network`, and load the other layers from `state`.

        If they do not match, raises a `UserError` that starts with `mismatch_message`.
        """
        for name in _CLASSIFIER_NAMES:
            if hasattr(network, name):
                delattr(network, name)
        state = {key: value for key, value in state.items() if key.split(".")[0] not in _CLASSIFIER_NAMES}
        mappings = (create(network) for key, create in self.key_mapping_factories.items() if key in state)
        load_state_dict_strict(network, state, mismatch_message, next(mappings, str))

    def with_stage_channels(self, *channel_counts: int) -> Self:
        """Return a copy of the spec whose four stages have `channel_counts` output channels."""
        strides = [info.stride for info in self.feature_info.values()]
        return replace(self, feature_info=_create_feature_info(channel_counts, strides))

    @property
    def site_channels(self) -> dict[str, int]:
        channel_counts = (info.channels for info in self.feature_info.values())
        return {**self.stem_channels, **dict(zip(STAGES, channel_counts, strict=True))}

    @property
    def default_sites(self) -> Sequence[str]:
        return self.paper_sites

    @property
    def early_feature_info(self) -> dict[str, FeatureInfo]:
        stem_info = {get_site_feature_name("stem"): FeatureInfo(self.stem_channels["stem"], stride=2)}
        return stem_info | dict(list(self.feature_info.items())[:2])


class RobustNetBackbone(Backbone, nn.ModuleDict):
    """A sequence of named modules. The output of each is a feature map with the module's name."""

    def __init__(self, spec: RobustNetSpec, architecture: Architecture, network: nn.Module) -> None:
        super().__init__(spec)
        self._is_checkpointing = False
        # after_norm="blend" is partial instance norm, which moves channel statistics halfway to their running
        # means. It standardises no output, so the whitening loss reads normalised copies.
        is_partial_norm = architecture.after_norm == "blend"
        self.normalized_copy_sites = list(architecture.norms) if is_partial_norm else []

        modules = spec.split_network(network)
        for site, kind in architecture.norms.items():
            if isinstance(activation := modules.get(get_stage_feature_name(site)), nn.ReLU):
                activation.inplace = False  # The whitening losses read its input.
            if not is_partial_norm:
                _replace_norm(modules, spec, site, kind)
        sites_by_norm_name = {get_site_feature_name(site): site for site in architecture.norms}
        for name, module in modules.items():
            self[name] = module
            # `after_norm` names an extra layer that follows each inserted normalisation.
            if architecture.after_norm and (norm_site := sites_by_norm_name.get(name)):
                channels = spec.site_channels[norm_site]
                self[f"{norm_site}_after"] = create_after_norm_layer(architecture.after_norm, channels)

    @property
    def output_names(self) -> list[str]:
        return list(self)

    def forward_features(self, x_nchw: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        features: dict[str, Tensor] = {}
        is_checkpointing = self._is_checkpointing and torch.is_grad_enabled()
        segment = nn.Sequential()  # A checkpointed segment extends to the next requested output.
        for name, module in self.items():
            segment.append(module)
            if is_checkpointing and name not in names and name != _LAST_CHECKPOINTED_OUTPUT:
                continue
            x_nchw = run_checkpointed(segment, x_nchw) if is_checkpointing else segment(x_nchw)
            segment = nn.Sequential()
            if name == _LAST_CHECKPOINTED_OUTPUT:
                is_checkpointing = False
            if name in names:
                features[name] = x_nchw
                if len(features) == len(names):
                    break
        return features

    def get_layer_groups(self) -> list[list[nn.Parameter]]:
        groups: list[list[nn.Parameter]] = [[]]
        for name, module in self.items():
            if name in STAGES:
                groups.append([])
            if not isinstance(module, _UnusedLayer):
                groups[-1] += module.parameters()
        return groups

    def enable_activation_checkpointing(self) -> None:
        self._is_checkpointing = True

    @torch.no_grad()
    def scale_last_stage(self, gain: float) -> None:
        """Multiply the last batch norm of each residual block in `layer4` by `gain`.

        These residuals are specific to ImageNet, and outweigh earlier features that transfer better.
        """
        for block in self[STAGES[-1]].modules():
            if isinstance(block, BasicBlock | Bottleneck):
                for parameter in (block.bn3 if isinstance(block, Bottleneck) else block.bn2).parameters():
                    parameter.mul_(gain)


class _UnusedLayer(nn.Module):
    """An identity that keeps the frozen parameters of `layer` in the state dict."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return x


def _replace_norm(modules: dict[str, nn.Module], spec: RobustNetSpec, site: str, kind: NormKind) -> None:
    """Put a norm of `kind` at `site`. It inherits the affine parameters of a batch norm that it replaces."""
    name = get_site_feature_name(site)
    old_norm, new_norm = modules[name], NORM_FACTORIES[kind](spec.site_channels[site])
    modules[name] = new_norm
    if not isinstance(old_norm, nn.BatchNorm2d):
        return
    if spec.keeps_replaced_norm:
        modules["bypassed"] = _UnusedLayer(old_norm)
    else:
        for key in {"weight", "bias"} & new_norm.state_dict().keys():
            new_norm.get_parameter(key).data.copy_(getattr(old_norm, key))


def _create_stage_modules(
    stages: Sequence[nn.Module], create_activation: Callable[[], nn.Module] = nn.Identity
) -> dict[str, nn.Module]:
    """Return each stage by name, followed by a placeholder for its norm and by its activation."""
    modules: dict[str, nn.Module] = {}
    for name, stage in zip(STAGES, stages, strict=True):
        modules[name] = stage
        modules[get_site_feature_name(name)] = nn.Identity()
        modules[get_stage_feature_name(name)] = create_activation()
    return modules


def _replace_stride_with_dilation(module: nn.Module, dilation: int) -> None:
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            conv.stride = (1, 1)
            if conv.kernel_size == (3, 3):
                conv.dilation = conv.padding = (dilation, dilation)


def _split_resnet(network: Any, dilations: Mapping[str, int]) -> dict[str, nn.Module]:
    stem_layers: dict[str, Any] = {"stem": (network.conv1, network.bn1)}
    if isinstance(deep_stem := network.conv1, nn.Sequential):
        stem_layers = {
            "stem_a": deep_stem[0:2],
            "stem_b": deep_stem[3:5],
            "stem": (deep_stem[6], network.bn1),
        }
    modules: dict[str, nn.Module] = {}
    for site, (conv, norm) in stem_layers.items():
        modules |= {site: conv, get_site_feature_name(site): norm}
        if site == "stem":
            # Max pooling commutes with the ReLU, which then processes a quarter of the pixels.
            modules["pool"] = network.maxpool
        modules[get_stage_feature_name(site)] = nn.ReLU(inplace=True)
    for name, dilation in dilations.items():
        # Unlike in timm and torchvision, the first block of the stage is dilated too.
        _replace_stride_with_dilation(getattr(network, name), dilation)
    stages = [getattr(network, name) for name in STAGES]
    for stage in stages:
        # The site is between the last residual sum and its ReLU, so that ReLU moves out of the block.
        setattr(stage[-1], "act3" if hasattr(stage[-1], "act3") else "act2", nn.Identity())
    return modules | _create_stage_modules(stages, partial(nn.ReLU, inplace=True))


def _split_mobilenet(network: Any) -> dict[str, nn.Module]:
    _replace_stride_with_dilation(network.features[14], 2)
    stem, *stages = (
        nn.Sequential(*network.features[start:stop])
        for start, stop in ((0, 2), (2, 7), (7, 11), (11, 18), (18, 19))
    )
    return {"stem": stem, get_site_feature_name("stem"): nn.Identity()} | _create_stage_modules(stages)


def _split_shufflenet(network: Any) -> dict[str, nn.Module]:
    _replace_stride_with_dilation(network.stage4[0], 2)
    conv, norm, activation = network.conv1
    stem = {"stem": conv, get_site_feature_name("stem"): norm, get_stage_feature_name("stem"): activation}
    pool = {"pool": network.maxpool, get_site_feature_name("pool"): nn.Identity()}
    return (
        stem | pool | _create_stage_modules([network.stage2, network.stage3, network.stage4, network.conv5])
    )


def _create_csail_key_mapping(network: nn.Module) -> Callable[[str], str]:
    return create_key_renamer(_CSAIL_STEM_PATHS)


def _create_timm_mobilenet_key_mapping(network: nn.Module) -> Callable[[str], str]:
    """timm's MobileNetV2 has the same tensors in the same order as torchvision's, under other keys."""
    timm_keys = timm.create_model("mobilenetv2_100", num_classes=0).state_dict()
    return dict(zip(network.state_dict(), timm_keys, strict=True)).__getitem__


def _create_feature_info(channel_counts: Sequence[int], strides: Sequence[int]) -> dict[str, FeatureInfo]:
    return {
        get_stage_feature_name(stage): FeatureInfo(channels, stride)
        for stage, channels, stride in zip(STAGES, channel_counts, strides, strict=True)
    }


def _create_resnet_spec(timm_name: str, dilations: Mapping[str, int], **fields: Any) -> RobustNetSpec:
    return RobustNetSpec(
        timm_name=timm_name,
        network_factory=partial(timm.create_model, timm_name, pretrained=False),
        split_network=partial(_split_resnet, dilations=dilations),
        supports_last_stage_gain=True,
        **fields,
    )


_NARROW_CHANNELS = (16, 32, 48, 64)

ROBUSTNET_SPECS = (
    _create_resnet_spec(
        name="resnet18",
        timm_name="resnet18.tv_in1k",
        dilations={"layer4": 2},
        stem_channels={"stem": 64},
        feature_info=_create_feature_info((64, 128, 256, 512), strides=(4, 8, 16, 16)),
    ),
    _create_resnet_spec(
        name="resnet50",
        timm_name="resnet50.tv_in1k",
        dilations={"layer4": 2},
        stem_channels={"stem": 64},
        feature_info=_create_feature_info((256, 512, 1024, 2048), strides=(4, 8, 16, 16)),
    ),
    _create_resnet_spec(
        name="resnet101",
        timm_name="resnet101s.gluon_in1k",
        dilations={"layer3": 2, "layer4": 4},
        stem_channels={"stem_a": 64, "stem_b": 64, "stem": 128},
        feature_info=_create_feature_info((256, 512, 1024, 2048), strides=(4, 8, 8, 8)),
        paper_sites=("stem_a", "stem_b", "layer1", "layer2"),
        key_mapping_factories={"conv3.weight": _create_csail_key_mapping},
    ),
    RobustNetSpec(  # For the demo. It has no pretrained weights.
        name="resnet10-narrow",
        network_factory=partial(
            ResNet, cast(Any, BasicBlock), (1, 1, 1, 1), num_classes=0, channels=_NARROW_CHANNELS
        ),
        split_network=partial(_split_resnet, dilations={"layer4": 2}),
        stem_channels={"stem": 64},
        feature_info=_create_feature_info(_NARROW_CHANNELS, strides=(4, 8, 16, 16)),
        decoder_channels=32,
    ),
    RobustNetSpec(
        name="mobilenetv2",
        timm_name="mobilenetv2_100.ra_in1k",
        network_factory=models.mobilenet_v2,
        split_network=_split_mobilenet,
        stem_channels={"stem": 16},
        feature_info=_create_feature_info((32, 64, 320, 1280), strides=(8, 16, 16, 16)),
        key_mapping_factories={"conv_stem.weight": _create_timm_mobilenet_key_mapping},
    ),
    RobustNetSpec(
        name="shufflenetv2",
        weights_url=models.ShuffleNet_V2_X1_0_Weights.IMAGENET1K_V1.url,
        network_factory=models.shufflenet_v2_x1_0,
        split_network=_split_shufflenet,
        stem_channels={"stem": 24, "pool": 24},
        feature_info=_create_feature_info((116, 232, 464, 1024), strides=(8, 16, 16, 16)),
        keeps_replaced_norm=True,
    ),
)
