"""Plain vision transformers from timm, such as DINOv2, DeiT and EVA."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.formats.metadata import Architecture
from robustseg.models.backbones.base import Backbone, FeatureInfo
from robustseg.models.backbones.timm_spec import TimmSpec, get_timm_module_name
from robustseg.models.cpu_kernels.dispatch import select_attention_kernel
from robustseg.models.feature_names import HEAD_SITE

DINOV2_TIMM_NAMES = {
    f"dinov2-{size}": f"vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")
}

_TIMM_MODULES = ("vision_transformer", "deit", "eva")
_AUX_DEPTH = 3 / 4


@dataclass(frozen=True, kw_only=True)
class VitSpec(TimmSpec):
    """A transformer with the feature maps `block1` onwards, whose stride is the patch size."""

    default_head = "patches"
    detail_head = "detail"
    is_transformer = True
    is_hierarchical = False
    supports_lora = True
    embedding_depth = 1 / 4  # Tokens at this depth separate domains as well as those of the last block.

    def create_backbone(self, architecture: Architecture, network: nn.Module | None) -> Backbone:
        return VitBackbone(self, self.create_network() if network is None else network)

    @property
    def input_padding(self) -> int:
        return round(self.max_stride / 8 - 0.5)

    @property
    def aux_feature(self) -> str:
        return self.get_feature_at_depth(_AUX_DEPTH)

    @property
    def embedding_features(self) -> Sequence[str]:
        return [self.get_feature_at_depth(self.embedding_depth)]

    @property
    def default_sites(self) -> Sequence[str]:
        return [HEAD_SITE]


def find_vit_spec(name: str, timm_name: str) -> VitSpec | None:
    """Return the spec of the backbone `name`, or None if the model `timm_name` is not a plain transformer."""
    if get_timm_module_name(timm_name).rpartition(".")[2] not in _TIMM_MODULES:
        return None
    model_kwargs: dict[str, Any] = {"dynamic_img_size": True}
    with torch.device("meta"):
        model: Any = timm.create_model(timm_name, **model_kwargs)
    if not isinstance(model, VisionTransformer | Eva):
        return None
    info = FeatureInfo(model.embed_dim, model.patch_embed.patch_size[0])
    feature_info = {f"block{index + 1}": info for index in range(len(model.blocks))}
    return VitSpec(name=name, timm_name=timm_name, model_kwargs=model_kwargs, feature_info=feature_info)


class VitBackbone(Backbone):
    """Outputs the patch tokens after each block as NCHW feature maps."""

    def __init__(self, spec: VitSpec, model: Any) -> None:
        super().__init__(spec)
        model.prune_intermediate_layers(1, prune_norm=True)  # Removes the final norm and the classifier only.
        for layer in model.modules():
            # Without this flag, EVA's attention reads `qkv.weight` directly and so bypasses a LoRA adapter.
            if hasattr(layer, "qkv_bias_separate"):
                layer.qkv_bias_separate = True
        self.model = model
        self._patch_size = spec.max_stride

    def resize_input(self, x_nchw: Tensor) -> Tensor:
        """Return `x_nchw` resized and padded to a multiple of the patch size.

        Logits are upsampled with `align_corners=True`. Padding by an eighth of a patch aligns the corner
        pixels of the image with the centres of the head's corner cells.
        """
        patch_size, padding = self._patch_size, self.spec.input_padding
        size = [_count_patches(side, patch_size) * patch_size - 2 * padding for side in x_nchw.shape[2:]]
        with torch.autocast(x_nchw.device.type, enabled=False):
            return F.pad(F.interpolate(x_nchw, size, mode="bicubic"), [padding] * 4, mode="replicate")

    def forward_features(self, x_nchw: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        output_names = self.output_names
        block_indices = sorted(map(output_names.index, names))
        grid_size = x_nchw.shape[2] // self._patch_size, x_nchw.shape[3] // self._patch_size
        with select_attention_kernel(x_nchw):
            block_outputs = self.model.forward_intermediates(
                x_nchw, block_indices, stop_early=True, output_fmt="NLC", intermediates_only=True
            )
        return {
            output_names[index]: tokens_ntc.unflatten(1, grid_size).permute(0, 3, 1, 2)
            for index, tokens_ntc in zip(block_indices, block_outputs, strict=True)
        }

    def get_layer_groups(self) -> list[list[nn.Parameter]]:
        embedding_parameters = [
            parameter for name, parameter in self.model.named_parameters() if not name.startswith("blocks.")
        ]
        return [embedding_parameters, *(list(block.parameters()) for block in self.model.blocks)]

    def get_lora_blocks(self) -> Sequence[nn.Module]:
        return list(self.model.blocks)


def _count_patches(side: int, patch_size: int) -> int:
    """Return `max(1, round(side / patch_size))`, in integer arithmetic that the ONNX exporter can trace."""
    half_to_even = side // patch_size % 2 * (1 - patch_size % 2)
    return max(1, (side + (patch_size - 1) // 2 + half_to_even) // patch_size)
