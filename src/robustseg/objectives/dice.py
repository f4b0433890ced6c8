"""The soft Dice loss, which weights all classes equally regardless of their area."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from robustseg.formats.masks import IGNORE_INDEX
from robustseg.models.feature_names import LOGITS
from robustseg.objectives.base import MicroBatch, Objective
from robustseg.transforms.batched import resize_labels


class DiceLoss(Objective):
    """`weight` times the mean Dice loss of the classes in the global batch, at the logits' resolution.

    The loss is nonlinear in per-class sums over the batch. With gradient accumulation, those sums take an
    extra forward pass, without gradients, over each micro-batch but the first.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def wanted(self) -> Collection[str]:
        return (LOGITS,)

    def forward(self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch) -> dict[str, Tensor]:
        sums_3c = _compute_class_sums(outputs[LOGITS], micro_batch.labels_nhw)

        def compute_totals() -> Tensor:
            remaining_sums = micro_batch.accumulation.map_remaining(_predict_class_sums)
            return micro_batch.sum_over_batch([sums_3c.detach(), *remaining_sums])

        # The values of the global batch, with the gradient of this micro-batch.
        totals_3c = micro_batch.accumulation.compute_once(self, compute_totals) + (sums_3c - sums_3c.detach())
        intersection, predicted_area, target_area = totals_3c
        is_present = target_area > 0
        class_losses = (1 - (2 * intersection + 1) / (predicted_area + target_area + 1)) * is_present
        loss = self.weight * class_losses.sum() / is_present.sum().clamp(min=1)
        # Scale the value by `micro_batch.share`, and leave the gradient unscaled.
        return {"dice": loss - (1 - micro_batch.share) * loss.detach()}


def _predict_class_sums(micro_batch: MicroBatch) -> Tensor:
    logits_nchw = micro_batch.network(micro_batch.rgb_nhwc, [LOGITS])[LOGITS]
    return _compute_class_sums(logits_nchw, micro_batch.labels_nhw)


def _compute_class_sums(logits_nchw: Tensor, labels_nhw: Tensor) -> Tensor:
    """Return each class's intersection, predicted area and target area, as 3 × C."""
    labels = resize_labels(labels_nhw, logits_nchw.shape[2:])[:, None]
    probs = logits_nchw.float().contiguous().softmax(1) * (labels != IGNORE_INDEX)
    one_hot = labels == torch.arange(logits_nchw.shape[1], device=labels.device)[:, None, None]
    return torch.stack([values.sum((0, 2, 3)).float() for values in (probs * one_hot, probs, one_hot)])
