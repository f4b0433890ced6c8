"""Saving and loading a model directory: weights, metadata, and the exported state of the objectives."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from robustseg.formats.atomic import atomic_write
from robustseg.formats.metadata import METADATA_FILE, WEIGHTS_FILE, ModelMetadata, write_versioned_json
from robustseg.formats.model_card import MODEL_CARD_FILE, render_model_card
from robustseg.models.layers.lora import get_merged_state_dict
from robustseg.models.optimize import fold_batch_norms
from robustseg.models.segmentor import Segmentor, has_aux_head
from robustseg.models.weights.tensor_files import load_state_dict_strict, read_tensor_file, write_tensors

OBJECTIVES_FILE = "objectives.safetensors"


def save_model(
    directory: Path,
    segmentor: Segmentor,
    metadata: ModelMetadata,
    objective_state: Mapping[str, Tensor] | None = None,
) -> None:
    """Atomically write `segmentor`, with LoRA merged, `metadata` and any `objective_state` to `directory`."""
    write_model(directory, get_merged_state_dict(segmentor), metadata, objective_state)


def write_model(
    directory: Path,
    weights: Mapping[str, Tensor],
    metadata: ModelMetadata,
    objective_state: Mapping[str, Tensor] | None = None,
) -> None:
    """Atomically write the state dict `weights`, `metadata` and any `objective_state` to `directory`."""
    with atomic_write(directory, durable=True) as temp_directory:
        temp_directory.mkdir()
        write_versioned_json(metadata, temp_directory / METADATA_FILE)
        (temp_directory / MODEL_CARD_FILE).write_text(
            render_model_card(metadata), "utf-8", "backslashreplace"
        )
        write_tensors(weights, temp_directory / WEIGHTS_FILE)
        if objective_state:
            write_tensors(objective_state, temp_directory / OBJECTIVES_FILE)


def load_segmentor(directory: Path, metadata: ModelMetadata) -> Segmentor:
    """Return the network in `directory`, which `metadata` describes, in evaluation mode.

    It has an auxiliary head if the weights file has one.
    """
    weights_path = directory / WEIGHTS_FILE
    state = read_tensor_file(weights_path)
    with torch.random.fork_rng(devices=[]):  # Initialisation must not advance the caller's random state.
        segmentor = Segmentor(metadata, with_aux_head=has_aux_head(state))
    mismatch_message = f"{weights_path} does not match its {METADATA_FILE}. Restore both from one model."
    load_state_dict_strict(segmentor, state, mismatch_message)
    return segmentor.eval()


def load_for_inference(directory: Path, metadata: ModelMetadata) -> Segmentor:
    """Return `load_segmentor(directory, metadata)` frozen, with folded batch norms and no auxiliary head."""
    segmentor = load_segmentor(directory, metadata)
    segmentor.aux_head = None
    fold_batch_norms(segmentor)
    return segmentor.requires_grad_(False)
