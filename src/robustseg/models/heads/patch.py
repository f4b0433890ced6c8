"""A lightweight head for vision transformers that resolves edges and thin structures within a patch."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.models.backbones.base import BackboneSpec
from robustseg.models.heads.base import Head, HeadOutput
from robustseg.models.layers.batch_noise import sample_channel_mask
from robustseg.models.layers.convolutions import create_conv_norm_act
from robustseg.system.device import get_compute_dtype

_INPUT_DEPTHS = (1 / 2, 3 / 4, 1)  # The input blocks, as fractions of the backbone's depth.
DECODER_CHANNELS = 48
_FUSED_CHANNELS, _DETAIL_CHANNELS, _GUIDE_CHANNELS = 128, 8, 16
_CELLS_PER_SIDE = 4  # Logit cells along each side of a patch.
_NEIGHBOR_DILATION = 2  # The distance in cells to the neighbours whose logits are mixed.
_STD_EPSILON = 0.05  # Limits the amplification of noise in a low-contrast image.


class PatchHead(Head):
    """Maps the tokens of three blocks to 4 × 4 cells of logits per patch.

    A linear classifier on the last block (`direct`) converges within a few steps for any class count. A
    small decoder adds a sub-patch residual from the tokens and the image. Finally, each cell takes a convex
    combination of its neighbours' logits. All classes share these weights (`mixture`), so rare classes
    benefit from the edges learnt on frequent ones.
    """

    name = "patches"
    classifier_names: ClassVar[tuple[str, ...]] = ("classify", "direct")
    site_channels = _FUSED_CHANNELS
    backbone_requirement = "a plain vision transformer, such as 'dinov2-small'"

    def __init__(self, backbone: BackboneSpec, class_count: int) -> None:
        super().__init__(backbone, class_count)
        self.input_features = [backbone.get_feature_at_depth(depth) for depth in _INPUT_DEPTHS]
        block_channels, patch_size = backbone.feature_info[backbone.last_feature]
        self.output_stride = patch_size / _CELLS_PER_SIDE
        token_channels = len(self.input_features) * block_channels

        self.standardise = nn.BatchNorm1d(token_channels, affine=False)
        self.direct = nn.Linear(block_channels, class_count)
        self.fuse = nn.Sequential(
            nn.Linear(token_channels, _FUSED_CHANNELS, bias=False), nn.BatchNorm1d(_FUSED_CHANNELS), nn.ReLU()
        )
        # The first 2× upsampling: a bilinear branch (`smooth`) and a pixel-shuffle branch (`quarters`),
        # followed by a 3×3 convolution (`halfway`).
        self.smooth = nn.Conv2d(_FUSED_CHANNELS, DECODER_CHANNELS, 1)
        self.quarters = nn.Conv2d(_FUSED_CHANNELS, 4 * DECODER_CHANNELS, 1)
        self.halfway = create_conv_norm_act(DECODER_CHANNELS, DECODER_CHANNELS, 3)
        # Features at the output resolution, from the tokens (`detail`) and from the image (`guide`).
        self.detail = nn.Linear(token_channels, _CELLS_PER_SIDE**2 * _DETAIL_CHANNELS)
        self.guide = nn.Sequential(
            nn.Conv2d(3, _GUIDE_CHANNELS, 4, 2, 1, bias=False),
            nn.BatchNorm2d(_GUIDE_CHANNELS),
            nn.ReLU(inplace=True),
            create_conv_norm_act(_GUIDE_CHANNELS, _GUIDE_CHANNELS, 3),
        )
        self.refine = create_conv_norm_act(
            DECODER_CHANNELS + _DETAIL_CHANNELS + _GUIDE_CHANNELS, DECODER_CHANNELS, 3
        )
        self.classify = nn.Conv2d(DECODER_CHANNELS, class_count, 1)
        self.mixture = nn.Conv2d(DECODER_CHANNELS, 9, 3, padding=1)
        nn.init.zeros_(self.direct.weight)
        nn.init.zeros_(self.mixture.weight)

    @classmethod
    def supports_backbone(cls, backbone: BackboneSpec) -> bool:
        return backbone.is_transformer

    def forward(self, image_nchw: Tensor, features: Sequence[Tensor]) -> HeadOutput:
        return self.decode_cells(image_nchw, features)[0]

    def decode_cells(self, image_nchw: Tensor, features: Sequence[Tensor]) -> tuple[HeadOutput, Tensor]:
        """Return the output for `image_nchw` and `features`, and the decoder's features at its resolution."""
        image_count, block_channels, *grid_size = features[0].shape

        def to_nchw(tokens_tc: Tensor) -> Tensor:
            return tokens_tc.view(image_count, *grid_size, -1).permute(0, 3, 1, 2)

        block_tokens = [F.layer_norm(x.permute(0, 2, 3, 1), [block_channels]).flatten(0, 2) for x in features]
        tokens = self.standardise(torch.cat([x.to(get_compute_dtype(x)) for x in block_tokens], 1))
        if self.training and self.dropout:
            channel_mask = sample_channel_mask(tokens, image_count, tokens.shape[1], self.dropout)[:, None]
            tokens = (tokens.unflatten(0, (image_count, -1)) * channel_mask).flatten(0, 1)
        fused = to_nchw(self.fuse(tokens))
        upsampled = self.halfway(
            _upsample_by_factor(self.smooth(fused), 2) + F.pixel_shuffle(self.quarters(fused), 2)
        )
        guide = self.guide(_standardize_image(image_nchw, [2 * _CELLS_PER_SIDE * side for side in grid_size]))
        branches = [
            _upsample_by_factor(upsampled, 2),
            F.pixel_shuffle(to_nchw(self.detail(tokens)), _CELLS_PER_SIDE),
            guide,
        ]
        refined = self.refine(torch.cat(branches, 1).contiguous(memory_format=torch.channels_last))
        logits = self.classify(refined) + _upsample_by_factor(
            to_nchw(self.direct(tokens[:, -block_channels:])), _CELLS_PER_SIDE
        )
        return HeadOutput(_mix_neighbor_logits(logits, self.mixture(refined)), fused), refined


def _upsample_by_factor(x_nchw: Tensor, scale_factor: int) -> Tensor:
    return F.interpolate(x_nchw, scale_factor=scale_factor, mode="bilinear")


def _standardize_image(image_nchw: Tensor, size: list[int]) -> Tensor:
    """Resize each image to `size` and standardise it, so that edge strength is independent of exposure."""
    resized = F.interpolate(image_nchw, size, mode="bilinear")
    centered = resized - resized.mean((2, 3), keepdim=True)
    return centered / (centered.square().mean((1, 2, 3), keepdim=True).sqrt() + _STD_EPSILON)


def _mix_neighbor_logits(logits_nchw: Tensor, scores_n9hw: Tensor) -> Tensor:
    """Return the mean of the logits in a dilated 3 × 3 window, weighted by the softmax of `scores_n9hw`."""
    weights, (height, width) = scores_n9hw.float().contiguous().softmax(1), logits_nchw.shape[2:]
    padded = F.pad(logits_nchw.float().contiguous(), [_NEIGHBOR_DILATION] * 4, mode="replicate")
    mixed = torch.zeros((), device=padded.device)
    for index, weight in enumerate(weights.split(1, dim=1)):
        top, left = (_NEIGHBOR_DILATION * offset for offset in divmod(index, 3))
        mixed = torch.addcmul(mixed, weight, padded[:, :, top : top + height, left : left + width])
    return mixed
