"""The peer of `domains.py`: a U-Net of segmentation_models.pytorch, trained at native size.

The encoder is `resnet18.tv_in1k`. A step has 4 crops of 224² at scales of 0.6 to 1.6, with horizontal flips,
and colour jitter on half of them. The loss is cross-entropy plus Dice. AdamW has a learning rate of 1e-4 for
the encoder and 1e-3 for the rest, with polynomial decay. It shares no training code with robustseg.
"""

import time
from collections.abc import Sequence

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from plain import normalize_image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

BATCH_SIZE, CROP_SIZE, SCALE_RANGE = 4, 224, (0.6, 1.6)
ENCODER_LR, DECODER_LR, LR_POWER = 1e-4, 1e-3, 0.9
IGNORE_INDEX = 255
ENCODER_STRIDE = 32

_COLOR_JITTER = v2.ColorJitter(0.4, 0.4, 0.4, 0.05)


def sample_crop(rgb: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return an augmented, normalised crop of `rgb` and its labels from `mask`, sampled with `rng`."""
    scale = rng.uniform(*SCALE_RANGE)
    rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    mask = cv2.resize(mask, rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    padding = [(0, max(0, CROP_SIZE - side)) for side in mask.shape]
    rgb, mask = np.pad(rgb, [*padding, (0, 0)]), np.pad(mask, padding, constant_values=IGNORE_INDEX)
    top, left = (rng.integers(side - CROP_SIZE + 1) for side in mask.shape)
    window, direction = np.s_[top : top + CROP_SIZE, left : left + CROP_SIZE], rng.choice([1, -1])
    rgb, mask = (array[window][:, ::direction].copy() for array in (rgb, mask))
    if rng.random() < 0.5:
        rgb = _COLOR_JITTER(torch.from_numpy(rgb).permute(2, 0, 1)).permute(1, 2, 0).numpy()
    return normalize_image(rgb), torch.from_numpy(mask).long()


class UnetPeer:
    """A U-Net for `class_count` classes on `device`, seeded by `seed`, in bfloat16 if `use_bfloat16`."""

    def __init__(self, class_count: int, seed: int, device: torch.device, use_bfloat16: bool) -> None:
        torch.manual_seed(seed)
        self._rng, self._device, self._use_bfloat16 = np.random.default_rng(seed), device, use_bfloat16
        self._network = smp.Unet("resnet18", encoder_weights=None, classes=class_count)
        pretrained = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0)
        self._network.encoder.load_state_dict(pretrained.state_dict())
        self._network.to(device, memory_format=torch.channels_last)

    def fit_samples(
        self, samples: Sequence[tuple[np.ndarray, np.ndarray]], seconds: float = np.inf, steps: float = np.inf
    ) -> int:
        """Train on the (image, mask) `samples` until `seconds` or `steps` run out. Return the step count."""
        network = self._network.train()
        decoder_parameters = [*network.decoder.parameters(), *network.segmentation_head.parameters()]
        groups = [{"params": network.encoder.parameters()}, {"params": decoder_parameters}]
        optimizer = torch.optim.AdamW(groups, fused=True)
        dice_loss = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX)
        start_time, step = time.monotonic(), 0
        while (progress := max((time.monotonic() - start_time) / seconds, step / steps)) < 1:
            for group, base_lr in zip(optimizer.param_groups, (ENCODER_LR, DECODER_LR), strict=True):
                group["lr"] = base_lr * (1 - progress) ** LR_POWER
            indices = self._rng.integers(len(samples), size=BATCH_SIZE)
            crops = [sample_crop(*samples[index], self._rng) for index in indices]
            images, labels = torch.utils.data.default_collate(crops)
            step += 1
            if (labels == IGNORE_INDEX).all():  # The cross-entropy would be NaN.
                continue
            logits, labels = self._compute_logits(images), labels.to(self._device)
            loss = F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX) + dice_loss(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        network.eval()
        return step

    @torch.no_grad()
    def predict_mask(self, rgb: np.ndarray) -> np.ndarray:
        """Return the class indices of the whole image `rgb`."""
        height, width = rgb.shape[:2]
        padding = (0, -width % ENCODER_STRIDE, 0, -height % ENCODER_STRIDE)
        logits = self._compute_logits(F.pad(normalize_image(rgb.copy())[None], padding, "replicate"))
        return logits[0, :, :height, :width].argmax(0).byte().cpu().numpy()

    def _compute_logits(self, images: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bfloat16):
            return (
                self._network(images.to(self._device, memory_format=torch.channels_last)).float().contiguous()
            )
