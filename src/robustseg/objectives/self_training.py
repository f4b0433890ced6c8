"""Self-training: the network learns the pseudo-labels that its own moving average gives to unlabelled crops.

This follows DACS and DAFormer, with bounds on the area of each class.
"""

import copy
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.errors import format_setting, format_truncated_list
from robustseg.formats.images import Pixels
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.models.feature_names import LOGITS
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.base import MicroBatch, Objective, TrainingContext
from robustseg.objectives.class_areas import AreaBounds, Floats, compute_class_areas
from robustseg.transforms.batched import (
    randomize_batch_texture_and_color,
    resize_labels,
    sample_class_mix_masks,
)

logger = logging.getLogger(__name__)

_CONFIDENCE_THRESHOLD = 0.9
_MAX_HORIZON_STEPS = 1000
_PROBE_ROUND_COUNT, _MIN_PROBE_INTERVAL = 5, 10
# With one probe crop for this many training crops, the probes take under 5% of the training time.
_CROPS_PER_PROBE_CROP, _MIN_PROBE_CROP_COUNT, _MAX_PROBE_CROP_COUNT = 32, 8, 128
_PROBE_CELLS_PER_SIDE = 48


@dataclass(frozen=True)
class SelfTrainingPlan:
    """The settings of self-training that depend on the run's length."""

    teacher_decay: float  # teacher = teacher_decay * teacher + (1 - teacher_decay) * network, at each step.
    probe_interval: int  # The steps between two measurements of the class areas.
    probe_crop_count: int  # The number of fixed unlabelled crops on which they are measured.

    @classmethod
    def from_run_length(cls, step_count: int, batch_size: int, ema_horizon: float) -> SelfTrainingPlan:
        """Return the plan of `step_count` steps of `batch_size`, for the fraction `ema_horizon` of them."""
        budgeted_count = step_count * batch_size // _CROPS_PER_PROBE_CROP
        return cls(
            teacher_decay=1 - 1 / min(max(ema_horizon * step_count, 1), _MAX_HORIZON_STEPS),
            probe_interval=max(math.ceil(step_count / _PROBE_ROUND_COUNT), _MIN_PROBE_INTERVAL),
            probe_crop_count=min(max(budgeted_count, _MIN_PROBE_CROP_COUNT), _MAX_PROBE_CROP_COUNT),
        )


class SelfTrainingLoss(Objective):
    """`weight` times the cross-entropy on strongly augmented unlabelled crops, at the logits' resolution.

    The teacher labels each crop before that augmentation. With probability `class_mix`, half of the classes
    of the labelled crop at the same batch index are pasted onto it, with their labels. A pseudo-label is
    weighted by its crop's fraction of confident pixels, and every label by `class_weights`.

    `class_pixels` is the pixel count of each of `classes` in the labelled data. `hue` limits the colour cast.
    """

    def __init__(
        self,
        plan: SelfTrainingPlan,
        *,
        weight: float,
        class_mix: float,
        hue: float,
        classes: Sequence[str],
        class_pixels: Sequence[int],
        class_weights: Sequence[float],
    ) -> None:
        super().__init__()
        self.plan, self.weight, self.class_mix, self.hue, self.classes = plan, weight, class_mix, hue, classes
        self._source_areas_c = np.array(class_pixels) / sum(class_pixels)
        self.class_weights = nn.Buffer(torch.tensor(class_weights), persistent=False)
        self.base_areas = nn.Buffer(torch.zeros(len(classes)))
        self.logit_biases = nn.Buffer(torch.zeros(len(classes)))

    def begin(self, network: Segmentor) -> None:
        # The copy shares the frozen parameters, which with LoRA are most of the network.
        frozen_parameters = {id(item): item for item in network.parameters() if not item.requires_grad}
        self.teacher = copy.deepcopy(network, frozen_parameters).requires_grad_(False)
        self.teacher.aux_head = None

    def saved_state(self) -> dict[str, Tensor]:
        return {}

    def wanted(self) -> Collection[str]:
        return ()

    def before_step(self, step: int, context: TrainingContext) -> None:
        """At intervals, refit the teacher's biases so that each class's area stays within its bounds."""
        if step % self.plan.probe_interval or not context.read_unlabelled_crop:
            return

        def run_teacher(rgb_nhwc: Pixels) -> Tensor:
            with context.device_context.autocast():
                return self._run_teacher(torch.asarray(rgb_nhwc, device=self.base_areas.device, copy=True))

        logits_nc = self._collect_probe_logits(run_teacher, context)
        if step == 0:
            self.base_areas.copy_(torch.from_numpy(compute_class_areas(logits_nc)))
        else:
            self.logit_biases.copy_(torch.from_numpy(self._get_area_bounds().fit_logit_biases(logits_nc)))

    def forward(self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch) -> dict[str, Tensor]:
        assert micro_batch.unlabelled, "the loader pairs each sample with an unlabelled crop"
        rgb_nhwc, padding_nhw = micro_batch.unlabelled
        teacher_logits = self._run_teacher(rgb_nhwc) + self.logit_biases[:, None, None]
        confidence, pseudo_labels = teacher_logits.softmax(1).max(1)
        size = pseudo_labels.shape[1], pseudo_labels.shape[2]
        is_valid = resize_labels(padding_nhw, size) != IGNORE_INDEX
        confident_counts = ((confidence > _CONFIDENCE_THRESHOLD) & is_valid).sum((1, 2), keepdim=True)
        confident_fractions = confident_counts / is_valid.sum((1, 2), keepdim=True).clamp(min=1)

        is_pasted = sample_class_mix_masks(micro_batch.labels_nhw, self.class_mix)
        mixed_nhwc = torch.where(is_pasted[..., None], micro_batch.rgb_nhwc, rgb_nhwc)
        is_pasted = resize_labels(is_pasted, size)
        labels = torch.where(is_pasted, resize_labels(micro_batch.labels_nhw, size), pseudo_labels)

        view_nhwc = randomize_batch_texture_and_color(mixed_nhwc, self.hue)
        logits = micro_batch.network(view_nhwc, [LOGITS])[LOGITS].float().contiguous()
        pixel_weights = self.class_weights[labels] * (is_valid | is_pasted)
        losses = F.cross_entropy(logits, labels, reduction="none") * pixel_weights
        losses = torch.where(is_pasted, losses, confident_fractions * losses)
        # Each crop is normalised on its own, so the loss does not depend on how the batch is split.
        crop_losses = losses.sum((1, 2)) / pixel_weights.sum((1, 2)).clamp(min=1e-6)
        return {"pseudo_labels": self.weight * micro_batch.share * crop_losses.mean()}

    @torch.no_grad()
    def after_step(self, network: Segmentor) -> None:
        """Move the teacher's trained parameters and running statistics towards those of `network`."""
        sources = dict(_list_averaged_tensors(network))
        averages = {
            name: tensor
            for name, tensor in _list_averaged_tensors(self.teacher)
            if tensor is not sources[name]
        }
        torch._foreach_lerp_(
            list(averages.values()), [sources[name] for name in averages], 1 - self.plan.teacher_decay
        )

    def end(self, context: TrainingContext) -> None:
        """Log a warning if a class's area in the trained network's predictions is far outside its bounds."""
        logits_nc = self._collect_probe_logits(lambda rgb: context.observe(rgb, [LOGITS])[LOGITS], context)
        areas_c = compute_class_areas(logits_nc)
        if changes := [
            f"'{self.classes[index]}' went from {self.base_areas[index]:.2%} to {areas_c[index]:.2%}"
            for index in self._get_area_bounds().find_collapsed_classes(areas_c)
        ]:
            logger.warning(
                f"Warning: self-training may have collapsed. Of the unlabelled pixels, "
                f"{format_truncated_list(changes)}. Compare its masks with the base model's. To constrain a "
                f"new run, lower `lr`, or add {format_setting('pseudo_label_weight', self.weight / 4)}."
            )

    @torch.no_grad()
    def _run_teacher(self, rgb_nhwc: Tensor) -> Tensor:
        logits: Tensor = self.teacher.eval()(rgb_nhwc, [LOGITS])[LOGITS]
        return logits.float().contiguous()

    def _get_area_bounds(self) -> AreaBounds:
        return AreaBounds.from_areas(self.base_areas.cpu().numpy(), self._source_areas_c)

    def _collect_probe_logits(
        self, compute_logits: Callable[[Pixels], Tensor], context: TrainingContext
    ) -> Floats:
        """Return the logits of a grid of pixels in the probe crops, on every rank, as pixels × classes.

        The crops are the same in every call, so a change in the areas is not sampling noise.
        """
        assert context.read_unlabelled_crop
        local_logits = []
        for rgb, padding in context.map_sharded(
            context.read_unlabelled_crop, range(self.plan.probe_crop_count)
        ):
            logits_chw = compute_logits(rgb[None])[0].float().cpu()
            is_valid = resize_labels(torch.tensor(padding[None]), logits_chw.shape[1:])[0] != IGNORE_INDEX
            stride = math.ceil(len(is_valid) / _PROBE_CELLS_PER_SIDE)
            local_logits.append(logits_chw[:, ::stride, ::stride][:, is_valid[::stride, ::stride]].T.numpy())
        logits_nc: Floats = np.concatenate(context.ranks.gather_shards(local_logits))
        return np.nan_to_num(logits_nc)


def _list_averaged_tensors(network: Segmentor) -> list[tuple[str, Tensor]]:
    running_statistics = ((name, buffer) for name, buffer in network.named_buffers() if ".running_" in name)
    return [*network.named_parameters(), *running_statistics]
