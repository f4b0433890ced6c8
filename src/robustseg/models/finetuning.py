"""Fine-tuning: selecting the trainable backbone parameters, and initialising from a trained model."""

import logging
from pathlib import Path
from typing import Literal

from torch import nn

from robustseg.errors import format_truncated_list
from robustseg.formats.class_names import match_class_names
from robustseg.formats.metadata import Architecture, ModelMetadata, read_metadata
from robustseg.models.layers.lora import iter_lora_layers, replace_linear_layers
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import load_segmentor

logger = logging.getLogger(__name__)

FinetuningMode = Literal["all", "last", "adapters"]


def configure_finetuning(
    segmentor: Segmentor, mode: FinetuningMode, block_count: int, lora_rank: int
) -> None:
    """Freeze the backbone parameters of `segmentor` that `mode` does not train.

    "all" trains the whole backbone, and "last" its last `block_count` blocks. "adapters" adds LoRA adapters
    of `lora_rank` to those blocks, which `init_lora` or a checkpoint must then initialise.
    """
    backbone, layer_groups = segmentor.backbone, segmentor.backbone.get_layer_groups()
    trained_group_count = {"all": len(layer_groups), "last": block_count, "adapters": 0}[mode]
    backbone.requires_grad_(False)
    for group in layer_groups[len(layer_groups) - trained_group_count :]:
        for parameter in group:
            parameter.requires_grad_()
    if mode == "all":
        return
    for index_from_end, block in enumerate(reversed(backbone.get_lora_blocks())):
        if index_from_end >= block_count:
            replace_linear_layers(block, rank=0)  # Caches the frozen weights in the autocast dtype.
        elif mode == "adapters":
            replace_linear_layers(block, lora_rank)


def init_lora(segmentor: Segmentor) -> None:
    """Initialise every LoRA adapter of `segmentor` from the weight that it adapts."""
    for _, layer in iter_lora_layers(segmentor):
        layer.init_adapter()


def set_training_mode(segmentor: Segmentor, freeze_norms: bool) -> None:
    """Put `segmentor` in training mode.

    With `freeze_norms`, the backbone's batch norms use their running statistics. Their affine parameters are
    still trained.
    """
    segmentor.train()
    if freeze_norms:
        for layer in segmentor.backbone.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.eval()


def transfer_weights(base_directory: Path, segmentor: Segmentor, metadata: ModelMetadata) -> None:
    """Copy the weights of the model in `base_directory` into `segmentor`, which `metadata` describes.

    Classifier rows are matched by class name. Classes and layers that the base model lacks keep their
    initial weights.
    """
    base_metadata = read_metadata(base_directory)
    base_state = load_segmentor(base_directory, base_metadata).state_dict()
    base_classes = match_class_names(base_metadata.classes, metadata.classes)
    shared_classes = [name for name in metadata.classes if name in base_classes]
    rows = [metadata.classes.index(name) for name in shared_classes]
    base_rows = [base_classes.index(name) for name in shared_classes]
    has_same_channels = base_metadata.input_format.channel_count == segmentor.channel_count
    for key, tensor in segmentor.state_dict().items():
        if key not in base_state or (key.startswith("band_adapter.") and not has_same_channels):
            continue
        if key.startswith(segmentor.classifier_prefixes):
            tensor[rows] = base_state[key][base_rows]
        elif base_state[key].shape == tensor.shape:
            tensor.copy_(base_state[key])

    notes = [f"{len(shared_classes)} classes keep their weights"]
    if new_classes := [name for name in metadata.classes if name not in shared_classes]:
        notes.append(f"new: {format_truncated_list(new_classes, 20)}")
    if changed_sites := _find_changed_sites(base_metadata.architecture, metadata.architecture):
        notes.append(f"the normalisation changes at {', '.join(changed_sites)}")
    logger.info("Fine-tuning %s: %s.", base_directory, "; ".join(notes))


def _find_changed_sites(*architectures: Architecture) -> list[str]:
    """Return the sorted sites at which two `architectures` have different normalisation layers."""
    first_layers, second_layers = (
        {(site, kind, architecture.after_norm) for site, kind in architecture.norms.items()}
        for architecture in architectures
    )
    return sorted({site for site, *_ in first_layers ^ second_layers})
