"""A head for vision transformers with logits for every pixel, for structures of a few pixels' thickness."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.models.backbones.base import BackboneSpec
from robustseg.models.heads.base import HeadOutput
from robustseg.models.heads.patch import DECODER_CHANNELS, PatchHead
from robustseg.models.layers.convolutions import append_norm_act, create_conv_norm_act

_BRANCH_CHANNELS, _PIXEL_CHANNELS = 32, 8
_FUSION_BLOCK_COUNT = 2
_STD_EPSILON = 0.05  # Limits the amplification of noise in a uniform region.


class DetailHead(PatchHead):
    """Adds a residual for each pixel to the logits of `PatchHead`, from a shallow convolutional branch.

    The branch sees the image after local contrast normalisation, which removes illumination and colour casts
    that its few layers could not learn to ignore. The cells' features add the semantic context. It works at
    stride 2 and ends in a pixel shuffle, which loses no pixel and needs a quarter of the memory traffic.
    """

    name = "detail"
    classifier_names = (*PatchHead.classifier_names, "pixel_classifier")
    site_channels = (
        _BRANCH_CHANNELS  # The pixel encoder's output. Shallow features depend most on the domain.
    )

    def __init__(self, backbone: BackboneSpec, class_count: int) -> None:
        super().__init__(backbone, class_count)
        self.output_stride = 1
        self._patch_size, self._padding = backbone.max_stride, backbone.input_padding
        self.pixel_encoder = nn.Sequential(
            append_norm_act(nn.Conv2d(3, _BRANCH_CHANNELS, 6, stride=2, padding=2, bias=False)),
            create_conv_norm_act(_BRANCH_CHANNELS, _BRANCH_CHANNELS, 3),
        )
        self.cell_projection = nn.Conv2d(DECODER_CHANNELS, _BRANCH_CHANNELS, 1)
        self.fusion_blocks = nn.ModuleList(
            create_conv_norm_act(_BRANCH_CHANNELS, _BRANCH_CHANNELS, 3) for _ in range(_FUSION_BLOCK_COUNT)
        )
        self.subpixel_conv = nn.Conv2d(_BRANCH_CHANNELS, 4 * _PIXEL_CHANNELS, 3, padding=1)
        self.pixel_classifier = nn.Conv2d(_PIXEL_CHANNELS, class_count, 1)

    @classmethod
    def supports_backbone(cls, backbone: BackboneSpec) -> bool:
        return super().supports_backbone(backbone) and backbone.max_stride % 2 == 0

    def forward(self, image_nchw: Tensor, features: Sequence[Tensor]) -> HeadOutput:
        (cell_logits, _), cell_features = self.decode_cells(image_nchw, features)
        encoded = self.pixel_encoder(normalize_local_contrast(image_nchw, self._patch_size))
        fused = encoded + F.interpolate(
            self.cell_projection(cell_features), encoded.shape[2:], mode="bilinear"
        )
        for block in self.fusion_blocks:
            fused = fused + block(fused)
        residual = self.pixel_classifier(F.pixel_shuffle(self.subpixel_conv(fused), 2))
        logits = residual + F.interpolate(cell_logits, image_nchw.shape[2:], mode="bilinear")
        # Without the backbone's padding, the corner logits are those of the image's corner pixels.
        return HeadOutput(F.pad(logits, [-self._padding] * 4), encoded)


def normalize_local_contrast(image_nchw: Tensor, patch_size: int) -> Tensor:
    """Return `image_nchw` minus its local mean, divided by its local standard deviation.

    Its sides are multiples of the even `patch_size`. The mean spans about 1.5 patches, and the standard
    deviation about 3. The channels share the latter, which preserves hue.
    """
    centered = image_nchw - _compute_local_mean(image_nchw, patch_size // 2)
    variance = _compute_local_mean(centered.square().mean(1, keepdim=True), patch_size)
    return centered / (variance.sqrt() + _STD_EPSILON)


def _compute_local_mean(x_nchw: Tensor, block_size: int) -> Tensor:
    """Return the mean of `x_nchw` over 3 × 3 blocks of `block_size`, interpolated to each pixel."""
    means = F.avg_pool2d(F.avg_pool2d(x_nchw, block_size), 3, stride=1, padding=1, count_include_pad=False)
    return F.interpolate(means, scale_factor=block_size, mode="bilinear")
