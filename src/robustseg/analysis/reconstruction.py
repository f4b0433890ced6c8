"""Reconstructing images from a model's early features, to show which information those features retain."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.analysis.features import FeatureExtractor
from robustseg.formats.bands import RGB_CHANNEL_COUNT
from robustseg.formats.images import Pixels
from robustseg.models.feature_names import get_site_feature_name
from robustseg.models.registry import get_backbone_spec
from robustseg.system.console import track_progress

_CROP_SIZE = 96
_BATCH_SIZE = 8
_HIDDEN_CHANNELS = 48
_MAX_LEARNING_RATE = 3e-3
_PRE_ACTIVATION_FEATURE = get_site_feature_name("stem")  # The other early features follow an activation.


class ImageDecoder(nn.Module):
    """A U-Net decoder from the three earliest features of `backbone` to an RGB image."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        spec = get_backbone_spec(backbone)
        feature_info = list(spec.early_feature_info.values())
        self._feature_names, self._resizes_input = list(spec.early_feature_info), spec.resizes_input
        self.stages = nn.ModuleList(  # From the coarsest feature to the finest.
            nn.Sequential(
                nn.Conv2d(info.channels + (_HIDDEN_CHANNELS if index else 0), _HIDDEN_CHANNELS, 3, padding=1),
                nn.ReLU(),
            )
            for index, info in enumerate(reversed(feature_info))
        )
        stride = feature_info[0].stride
        self.to_rgb = nn.Sequential(
            nn.Conv2d(_HIDDEN_CHANNELS, 3 * stride**2, 3, padding=1), nn.PixelShuffle(stride)
        )

    def forward(self, extractor: FeatureExtractor, rgb_nhwc: Pixels) -> Tensor:
        """Return N × H × W × 3 values, nominally in 0..1, from the features of `extractor` for `rgb_nhwc`."""
        features = extractor.extract_features(rgb_nhwc, self._feature_names)
        hidden = None
        with extractor.device_context.autocast():
            for stage, name in zip(self.stages, reversed(self._feature_names), strict=True):
                skip = features[name].relu() if name == _PRE_ACTIVATION_FEATURE else features[name]
                hidden = stage(
                    skip if hidden is None else torch.cat([skip, F.interpolate(hidden, skip.shape[2:])], 1)
                )
            rgb_nchw: Tensor = self.to_rgb(hidden)
        height, width = rgb_nhwc.shape[1:3]
        if self._resizes_input:
            rgb_nchw = F.interpolate(rgb_nchw, (height, width), mode="bilinear")
        return rgb_nchw[:, :, :height, :width].float().permute(0, 2, 3, 1) + 0.5

    def reconstruct_image(self, extractor: FeatureExtractor, rgb: Pixels) -> Pixels:
        """Return the 8-bit image decoded from the features of `extractor` for `rgb`."""
        with torch.no_grad():
            reconstruction: Pixels = (255 * self(extractor, rgb[None])[0].clamp(0, 1)).byte().cpu().numpy()
        return reconstruction


def train_image_decoder(
    extractor: FeatureExtractor, images: Sequence[Pixels], step_count: int
) -> ImageDecoder:
    """Return a decoder trained for `step_count` steps to invert `extractor` on crops of `images`."""
    with extractor.device_context.fork_rng():
        torch.manual_seed(0)
        decoder = ImageDecoder(extractor.backbone).to(extractor.device_context.device)
    rng, optimizer = np.random.default_rng(0), torch.optim.Adam(decoder.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _MAX_LEARNING_RATE, total_steps=step_count + 3)
    crop_size = min(_CROP_SIZE, *(min(rgb.shape[:2]) for rgb in images))
    for _ in track_progress(range(step_count), "Training the image decoder", step_count):
        batch = _sample_crops(images, crop_size, rng)
        decoded = decoder(extractor, batch)
        optimizer.zero_grad()
        F.l1_loss(
            decoded, torch.tensor(batch[..., :RGB_CHANNEL_COUNT], device=decoded.device) / 255
        ).backward()
        optimizer.step()
        scheduler.step()
    return decoder


def _sample_crops(images: Sequence[Pixels], crop_size: int, rng: np.random.Generator) -> Pixels:
    crops = []
    for index in rng.integers(len(images), size=_BATCH_SIZE):
        top, left = rng.integers(np.subtract(images[index].shape[:2], crop_size - 1))
        crops.append(images[index][top : top + crop_size, left : left + crop_size])
    return np.stack(crops)
