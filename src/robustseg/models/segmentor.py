"""The segmentation network: a backbone and its heads, from images to logits and named feature maps.

A site is a named insertion point for a normalisation layer.
"""

from collections.abc import Collection, Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.bands import RGB_CHANNEL_COUNT
from robustseg.formats.metadata import ModelMetadata
from robustseg.models.cpu_kernels.dispatch import compute_spatial_mean, normalize_channels
from robustseg.models.feature_names import AUX_LOGITS, EMBEDDING, HEAD_SITE, LOGITS, get_site_feature_name
from robustseg.models.heads.auxiliary import AUX_CLASSIFIER_NAME, create_aux_head
from robustseg.models.layers.band_adapter import BandAdapter
from robustseg.models.layers.norms import apply_instance_norm
from robustseg.models.registry import get_backbone_spec, get_head_class, validate_architecture


def has_aux_head(state_keys: Iterable[str]) -> bool:
    """Return whether `state_keys`, the keys of a `Segmentor` state dict, include an auxiliary head."""
    return any(key.startswith("aux_head.") for key in state_keys)


class Segmentor(nn.Module):
    """The network that `metadata` describes.

    `pretrained_backbone` is a result of `load_pretrained_backbone`; without it the backbone is randomly
    initialised. The output `aux_logits` requires `with_aux_head`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        metadata: ModelMetadata,
        pretrained_backbone: nn.Module | None = None,
        *,
        with_aux_head: bool = False,
    ) -> None:
        super().__init__()
        architecture, class_count = metadata.architecture, len(metadata.classes)
        validate_architecture(architecture)
        spec = get_backbone_spec(architecture.backbone)
        head_class = get_head_class(architecture.backbone, architecture.head)
        self.last_feature, self.aux_feature = spec.last_feature, spec.aux_feature
        self.feature_channels = {name: info.channels for name, info in spec.feature_info.items()}

        self.backbone = spec.create_backbone(architecture, pretrained_backbone)
        self.head = head_class(spec, class_count)
        for name in set(head_class.classifier_names).difference(dict(self.head.named_modules())):
            raise UserError(  # Fine-tuning could not reorder its classes.
                f"{head_class.__name__} has no submodule '{name}'. List its layers with one output for each "
                "class in `classifier_names`."
            )
        # It is initialised last, so that the other weights for a seed do not depend on `with_aux_head`.
        self.aux_head = (
            create_aux_head(self.feature_channels[self.aux_feature], class_count) if with_aux_head else None
        )

        self.channel_count = metadata.input_format.channel_count
        extra_channel_count = self.channel_count - RGB_CHANNEL_COUNT
        self.band_adapter = BandAdapter(self.channel_count, class_count) if extra_channel_count else None

        # The backbone features from which each derived output is computed.
        self._inputs_by_output = {
            LOGITS: self.head.input_features,
            AUX_LOGITS: [self.aux_feature],
            EMBEDDING: spec.embedding_features or self.head.input_features,
        }
        normalized_copy_sites = list(self.backbone.normalized_copy_sites)
        if self.head.site_channels:
            self._inputs_by_output[HEAD_SITE] = self.head.input_features
            normalized_copy_sites.append(HEAD_SITE)
        # These outputs are instance-normalised copies of a site's features, computed on request.
        self._sites_by_copy_name = {get_site_feature_name(site): site for site in normalized_copy_sites}

        for name, values in metadata.normalisation:  # `mean` and `std`.
            values_c = torch.tensor([*values, *[fmean(values)] * extra_channel_count])
            self.register_buffer(name, 255 * values_c, persistent=False)
        self.to(memory_format=torch.channels_last)

    @property
    def classifier_prefixes(self) -> tuple[str, ...]:
        """The state dict prefixes of the tensors that have one row per class."""
        head_prefixes = (f"head.{name}." for name in self.head.classifier_names)
        return *head_prefixes, f"aux_head.{AUX_CLASSIFIER_NAME}.", "band_adapter.classifier."

    def get_required_features(self, output_names: Collection[str]) -> set[str]:
        """Return the names of the backbone features that `output_names` need. Unknown names are an error."""
        source_names = (self._sites_by_copy_name.get(name, name) for name in output_names)
        required = {feature for name in source_names for feature in self._inputs_by_output.get(name, (name,))}
        for name in required.difference(self.backbone.output_names):
            known_names = [*self._inputs_by_output, *self.backbone.output_names, *self._sites_by_copy_name]
            raise UserError(f"The network has no output '{name}'. {suggest_choice(name, known_names)}")
        return required

    def compute_embedding(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return the N × C drift embedding. `features` must include `get_required_features([EMBEDDING])`."""
        names = self._inputs_by_output[EMBEDDING]
        return torch.cat([compute_spatial_mean(features[name]).flatten(1) for name in names], 1)

    def forward(self, rgb_nhwc: Tensor, output_names: Collection[str] = (LOGITS,)) -> dict[str, Tensor]:
        """Return the outputs called `output_names` for the uint8 images `rgb_nhwc`, without upsampling.

        An output is `LOGITS`, `AUX_LOGITS`, `EMBEDDING` or a feature map. Heads run only if they are needed.
        """
        x_nchw, band_logits = normalize_channels(rgb_nhwc, self.mean, self.std).permute(0, 3, 1, 2), None
        if self.band_adapter is not None:
            x_nchw, band_logits = self.band_adapter(x_nchw)
        x_nchw = self.backbone.resize_input(x_nchw)
        outputs = self.backbone(x_nchw, self.get_required_features(output_names))
        if {LOGITS, HEAD_SITE, get_site_feature_name(HEAD_SITE)}.intersection(output_names):
            head_inputs = [outputs[name] for name in self.head.input_features]
            if not isinstance(head_output := self.head(x_nchw, head_inputs), tuple):
                raise UserError(f"{type(self.head).__name__} must return robustseg.HeadOutput(logits).")
            outputs[LOGITS], outputs[HEAD_SITE] = head_output
            if band_logits is not None:
                size = outputs[LOGITS].shape[2:]
                band_logits = F.interpolate(band_logits, size, mode="bilinear", align_corners=True)
                outputs[LOGITS] = outputs[LOGITS] + band_logits
        if AUX_LOGITS in output_names:
            if self.aux_head is None:
                raise UserError(
                    f"The output '{AUX_LOGITS}' requires an auxiliary head, which this network lacks. "
                    "Train with aux_weight > 0."
                )
            outputs[AUX_LOGITS] = self.aux_head(outputs[self.aux_feature])
        if EMBEDDING in output_names:
            outputs[EMBEDDING] = self.compute_embedding(outputs)
        for name in output_names:
            if site := self._sites_by_copy_name.get(name):
                outputs[name] = apply_instance_norm(outputs[site].float())
        return {name: outputs[name] for name in output_names}
