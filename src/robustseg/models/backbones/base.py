"""The backbone interface. A family subclasses `BackboneSpec` and `Backbone`, and registers its specs.

A site is a named insertion point for a normalisation layer.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from robustseg.formats.metadata import Architecture
from robustseg.models.feature_names import HEAD_SITE
from robustseg.models.weights.tensor_files import load_state_dict_strict


class FeatureInfo(NamedTuple):
    """The channel count of a feature map, and its stride in input pixels."""

    channels: int
    stride: int


@dataclass(frozen=True, kw_only=True)
class BackboneSpec(ABC):
    """The traits and the factory of one backbone. Reading a trait builds no network.

    The defaults describe a hierarchical convolutional network with a stem and one feature map per stage.
    """

    name: str  # The value of the `backbone` setting.
    feature_info: Mapping[str, FeatureInfo]  # By feature name, from shallow to deep. Heads read these.
    timm_name: str | None = None  # Identifies the default pretrained weights and their input normalisation.
    weights_url: str | None = None  # The default pretrained weights, if timm has none.
    decoder_channels: int = 256  # The width of a DeepLabV3+ decoder on this backbone.
    supports_last_stage_gain: bool = False

    default_head: ClassVar[str] = "deeplabv3plus"
    detail_head: ClassVar[str | None] = None  # Replaces `default_head` for a thin foreground.
    is_transformer: ClassVar[bool] = False  # Global attention: the cost is quadratic in the pixel count.
    is_hierarchical: ClassVar[bool] = True  # The stride increases from each feature map to the next.
    supports_norm_layers: ClassVar[bool] = False  # `Architecture.norms` and `after_norm` are applied.
    supports_lora: ClassVar[bool] = False
    resizes_input: ClassVar[bool] = False  # `Backbone.resize_input` may change the image size.
    may_have_unused_parameters: ClassVar[bool] = False  # DDP must then search for them in every step.
    has_published_mac_count: ClassVar[bool] = False  # The paper counts its cost over convolutions only.
    embedding_depth: ClassVar[float] = 1  # The fraction of the backbone that the drift embedding needs.

    @abstractmethod
    def create_network(self) -> nn.Module:
        """Return the network in the layout of its pretrained weights, randomly initialised."""

    @abstractmethod
    def create_backbone(self, architecture: Architecture, network: nn.Module | None) -> Backbone:
        """Return the backbone of `architecture`, with the weights of `network`, or random ones for None."""

    def load_weights(self, network: nn.Module, state: Mapping[str, Any], mismatch_message: str) -> None:
        """Load pretrained `state` into `network`, or raise a `UserError` with `mismatch_message`."""
        load_state_dict_strict(network, state, mismatch_message)

    @property
    def block_count(self) -> int:
        """The number of layer groups after the stem, which is the maximum of the `blocks` setting."""
        return len(self.feature_info)

    @property
    def max_stride(self) -> int:
        """The largest stride of any feature map."""
        return max(info.stride for info in self.feature_info.values())

    @property
    def input_padding(self) -> int:
        """The pixels that `Backbone.resize_input` adds at each edge."""
        return 0

    @property
    def last_feature(self) -> str:
        """The name of the deepest feature map."""
        return list(self.feature_info)[-1]

    @property
    def aux_feature(self) -> str:
        """The name of the feature map that the auxiliary head reads."""
        return list(self.feature_info)[-2]

    @property
    def embedding_features(self) -> Sequence[str] | None:
        """The names of the feature maps that the drift embedding pools. None means the head's inputs."""
        return None

    @property
    def early_feature_info(self) -> dict[str, FeatureInfo]:
        """The three shallowest feature maps, from which `explain` reconstructs the image."""
        return dict(islice(self.feature_info.items(), 3))

    @property
    def site_channels(self) -> dict[str, int]:
        """The channel count at each site, which is a point where features can be normalised or whitened."""
        return {name: info.channels for name, info in self.feature_info.items()}

    @property
    def default_sites(self) -> Sequence[str]:
        """The sites that a method uses if the `sites` setting is absent."""
        return list(self.site_channels)[:2]

    def get_site_block_index(self, site: str) -> float:
        """Return the index of the layer group that outputs `site`: 0 for the stem, infinity for the head."""
        if site == HEAD_SITE:
            return math.inf
        # Each of the last `block_count` sites ends a layer group. Any earlier sites are in the stem.
        sites = list(self.site_channels)
        return max(0, self.block_count - sites[::-1].index(site)) if site in sites else 0

    def get_feature_at_depth(self, fraction: float) -> str:
        """Return the name of the feature map at `fraction` of the backbone's depth."""
        names = list(self.feature_info)
        return names[max(1, round(fraction * len(names))) - 1]

    def find_feature_near_stride(self, stride: int) -> str:
        """Return the name of the feature map whose stride is closest to `stride`, excluding the last map."""
        names = list(self.feature_info)[:-1]
        return min(names, key=lambda name: abs(self.feature_info[name].stride - stride))


class Backbone(nn.Module, ABC):
    """Maps normalised images to named feature maps."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        # For these sites, `Segmentor` computes `SITE_norm` by instance-normalising a copy of the features.
        self.normalized_copy_sites: Collection[str] = list(spec.site_channels)

    @property
    def feature_info(self) -> Mapping[str, FeatureInfo]:
        """The channel count and stride of each feature map that a head can read."""
        return self.spec.feature_info

    @property
    def output_names(self) -> list[str]:
        """The names that `forward_features` accepts, from shallow to deep."""
        return list(self.feature_info)

    @abstractmethod
    def forward_features(self, x_nchw: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Return the NCHW feature maps called `names` for `x_nchw`, which is a result of `resize_input`."""

    @abstractmethod
    def get_layer_groups(self) -> list[list[nn.Parameter]]:
        """Return the parameters of the stem, followed by those of each of the `spec.block_count` blocks."""

    def forward(self, x_nchw: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Return `forward_features(x_nchw, names)`."""
        return self.forward_features(x_nchw, names)

    def resize_input(self, x_nchw: Tensor) -> Tensor:
        """Return `x_nchw` at a size that the backbone accepts."""
        return x_nchw

    def get_lora_blocks(self) -> Sequence[nn.Module]:
        """Return the blocks whose linear layers can get LoRA adapters, from shallow to deep."""
        return ()

    def enable_activation_checkpointing(self) -> None:
        """Recompute activations in the backward pass to save memory, if the family supports it."""

    def scale_last_stage(self, gain: float) -> None:
        """Multiply the residual branches of the last stage by `gain`, if `spec.supports_last_stage_gain`."""
