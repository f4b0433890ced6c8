"""The interface of a segmentation head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from robustseg.models.backbones.base import BackboneSpec


class HeadOutput(NamedTuple):
    """The NCHW logits, and the features at the `head` site if the head has one."""

    logits: Tensor
    site_features: Tensor | None = None


class Head(nn.Module, ABC):
    """Maps backbone features to logits. A subclass builds its layers in `__init__(backbone, class_count)`.

    By default it receives the backbone's last feature map, and its classifier is the submodule `classify`.
    """

    name: ClassVar[str]  # The value of the `head` setting, which is stored in model.json.
    # The submodules whose parameters have one row per class. Fine-tuning matches these rows by class name.
    classifier_names: ClassVar[tuple[str, ...]] = ("classify",)
    site_channels: ClassVar[int | None] = None  # The channel count of `HeadOutput.site_features`.
    prefers_upscaled_input: ClassVar[bool] = False  # It misses thin structures unless images are enlarged.
    backbone_requirement: ClassVar[str] = "another backbone"  # Describes `supports_backbone` in errors.

    input_features: Sequence[str]  # The names of the backbone features that `forward` receives, in order.
    output_stride: float  # Input pixels per logit, along each axis.

    def __init__(self, backbone: BackboneSpec, class_count: int) -> None:
        super().__init__()
        self.input_features = [backbone.last_feature]
        self.output_stride = backbone.feature_info[backbone.last_feature].stride
        self.dropout = 0.0  # The `head_dropout` setting. A head without dropout ignores it.

    @classmethod
    def supports_backbone(cls, backbone: BackboneSpec) -> bool:
        """Return whether the head can be built on `backbone`."""
        return True

    @abstractmethod
    def forward(self, image_nchw: Tensor, features: Sequence[Tensor]) -> HeadOutput:
        """Return the logits, given the backbone's input `image_nchw` and its output `features`."""

    def get_implicit_convs(self) -> dict[nn.Module, nn.Module]:
        """Return the convolutions whose weights are used without calling them, keyed by the following norm.

        Batch-norm folding and MAC counting find all other convolutions with forward hooks.
        """
        return {}
