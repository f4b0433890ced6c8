"""Knowledge distillation: on augmented views, the student matches the teacher's outputs for the original."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.models.feature_names import LOGITS
from robustseg.models.layers.upsampling import upsample_bilinear
from robustseg.models.segmentor import Segmentor
from robustseg.objectives.base import MicroBatch, Objective
from robustseg.transforms.batched import randomize_batch_texture_and_color


@dataclass(frozen=True)
class Teacher:
    """A frozen network. It is not an `nn.Module`, so it stays out of checkpoints and of training mode."""

    network: Segmentor
    classes: Tensor  # The teacher's class index for each student class, on the network's device.
    scale: float  # The teacher's input side length divided by the student's.

    @torch.no_grad()
    def __call__(self, rgb_nhwc: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student classes' log-probabilities and the L2-normalised features of `rgb_nhwc`."""
        student_size = list(rgb_nhwc.shape[1:3])
        teacher_size = [max(1, round(self.scale * side)) for side in student_size]
        if teacher_size != student_size:
            rgb_nchw = rgb_nhwc.permute(0, 3, 1, 2).float()
            rgb_nchw = F.interpolate(rgb_nchw, teacher_size, mode="bicubic", antialias=True)
            rgb_nhwc = rgb_nchw.clamp(0, 255).permute(0, 2, 3, 1)
        outputs = self.network(rgb_nhwc, [LOGITS, self.network.last_feature])
        features = F.normalize(outputs[self.network.last_feature].float(), dim=1)
        return outputs[LOGITS].float().log_softmax(1)[:, self.classes], features


class _Targets(NamedTuple):
    """The teacher's outputs for one micro-batch. All but `features` have the size of the student's logits."""

    log_probs: Tensor
    coverage: Tensor  # The teacher's total probability on the student's classes.
    pixel_weights: Tensor  # The expected class weight under the teacher's distribution.
    features: Tensor


class DistillationLoss(Objective):
    """Matches the outputs of `teacher` on each crop and on `view_count` strongly augmented views of it.

    The KL divergence is multiplied by `weight`, and weighted per pixel by `class_weights`. The cosine
    distance to the teacher's last feature, which carries information that the class probabilities lack, is
    multiplied by `feature_weight`. `hue` limits the views' colour cast.
    """

    def __init__(
        self,
        teacher: Teacher,
        weight: float,
        feature_weight: float,
        view_count: int,
        hue: float,
        class_weights: Sequence[float],
    ) -> None:
        super().__init__()
        self.teacher, self.weight, self.feature_weight = teacher, weight, feature_weight
        self.view_count, self.hue = view_count, hue
        self.class_weights = nn.Buffer(torch.tensor(class_weights)[:, None, None], persistent=False)

    def begin(self, network: Segmentor) -> None:
        teacher_channels = self.teacher.network.feature_channels[self.teacher.network.last_feature]
        feature_names = (network.aux_feature, network.last_feature) if self.feature_weight else ()
        # 1 × 1 feature projections, which are not exported. The attribute name is a checkpoint key.
        self.translate = nn.ModuleDict(
            {name: nn.Conv2d(network.feature_channels[name], teacher_channels, 1) for name in feature_names}
        )

    def saved_state(self) -> dict[str, Tensor]:
        return {}

    def wanted(self) -> Collection[str]:
        return (LOGITS, *self.translate)

    def forward(self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch) -> dict[str, Tensor]:
        logits_size = outputs[LOGITS].shape[2], outputs[LOGITS].shape[3]
        local_targets, total_weight = micro_batch.accumulation.compute_once(
            self, lambda: self._compute_targets(micro_batch, logits_size)
        )
        targets = local_targets[micro_batch.index]
        all_outputs = self._add_augmented_views(outputs, micro_batch)
        view_shape = (1 + self.view_count, -1)

        student_log_probs = all_outputs[LOGITS].float().contiguous().log_softmax(1).unflatten(0, view_shape)
        divergence = (targets.log_probs.exp() * (targets.log_probs - student_log_probs)).sum(2).mean(0)
        # Where the teacher predicts a class that the student lacks, its distribution over the student's
        # classes is unreliable, so `coverage` lowers that pixel's weight.
        divergence_sum = (targets.coverage * targets.pixel_weights * divergence).sum()
        terms = {"teacher": self.weight * divergence_sum / total_weight}

        distances = []
        for name, projection in self.translate.items():
            student_features = projection(all_outputs[name]).float().unflatten(0, view_shape)
            teacher_features = F.interpolate(
                targets.features, student_features.shape[3:], mode="bilinear", antialias=True
            )
            distances.append(1 - F.cosine_similarity(student_features, teacher_features[None], dim=2).mean())
        if distances:
            terms["teacher_features"] = (
                self.feature_weight * micro_batch.share * torch.stack(distances).mean()
            )
        return terms

    def _add_augmented_views(
        self, outputs: Mapping[str, Tensor], micro_batch: MicroBatch
    ) -> Mapping[str, Tensor]:
        """Return `outputs` with the student's outputs for the augmented views appended on the batch axis."""
        if not self.view_count:
            return outputs
        views = randomize_batch_texture_and_color(
            micro_batch.rgb_nhwc.repeat(self.view_count, 1, 1, 1), self.hue
        )
        view_outputs = micro_batch.network(views, self.wanted())
        return {name: torch.cat([outputs[name], view_output]) for name, view_output in view_outputs.items()}

    def _compute_targets(
        self, first_micro_batch: MicroBatch, logits_size: tuple[int, int]
    ) -> tuple[list[_Targets], Tensor]:
        """Return the targets of each local micro-batch, and the global batch's sum of `pixel_weights`."""

        def run_teacher(micro_batch: MicroBatch) -> tuple[_Targets, Tensor]:
            teacher_log_probs, features = self.teacher(micro_batch.rgb_nhwc)
            log_probs = upsample_bilinear(teacher_log_probs.contiguous(), logits_size).log_softmax(1)
            coverage = upsample_bilinear(teacher_log_probs.logsumexp(1, keepdim=True).exp(), logits_size)[
                :, 0
            ]
            targets = _Targets(log_probs, coverage, (log_probs.exp() * self.class_weights).sum(1), features)
            return targets, micro_batch.share * features.mean((0, 2, 3), keepdim=True)

        local_targets, feature_means = zip(
            run_teacher(first_micro_batch),
            *first_micro_batch.accumulation.map_remaining(run_teacher),
            strict=True,
        )
        # Removing half of the batch mean reduces the component that all pixels have in common.
        offset = 0.5 * first_micro_batch.sum_over_batch(feature_means)
        total_weight = first_micro_batch.sum_over_batch(
            [targets.pixel_weights.sum() for targets in local_targets]
        )
        return [
            targets._replace(features=targets.features - offset) for targets in local_targets
        ], total_weight
