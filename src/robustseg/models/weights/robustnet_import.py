"""Importing checkpoints written by the reference implementation of the RobustNet paper.

A site is a named insertion point for a normalisation layer.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robustseg.data.street_labels import CLASS_COLORS
from robustseg.errors import UserError, format_argument, format_setting
from robustseg.formats.atomic import require_empty_directory
from robustseg.formats.metadata import Architecture, ModelMetadata, NormKind
from robustseg.formats.paths import PathLike
from robustseg.models.backbones.robustnet import STAGES
from robustseg.models.feature_names import get_site_feature_name
from robustseg.models.registry import create_architecture
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import save_model
from robustseg.models.weights.tensor_files import (
    create_key_renamer,
    extract_state_dict,
    load_state_dict_strict,
    read_tensor_file,
)

logger = logging.getLogger(__name__)

# Other --arch values are rejected, because variants that differ only in stride have identical tensor shapes.
_BACKBONES_BY_ARCH = {
    "DeepR50V3PlusD": "resnet50",
    "DeepR101V3PlusD_OS8": "resnet101",
    "DeepMobileNetV3PlusD": "mobilenetv2",
    "DeepShuffleNetV3PlusD": "shufflenetv2",
}
# Each key occurs only in checkpoints of its backbone. A checkpoint with none of them is a ResNet-50.
_BACKBONES_BY_UNIQUE_KEY = {
    "layer0.0.0.weight": "mobilenetv2",
    "layer0.layer.0.0.weight": "shufflenetv2",
    "layer0.6.weight": "resnet101",
}
_WT_LAYER_SITES = ("stem_a", "stem_b", "stem", *STAGES)  # The site of each of the seven --wt_layer codes.
_NORMS_BY_CODE: dict[int, NormKind] = {
    1: "instance",
    2: "instance",
    3: "instance",
    4: "instance_affine",
    5: "switchable",
}

# From module paths in `Segmentor` to those in the reference implementation.
_REFERENCE_HEAD_PATHS = {
    "head.pooled": "aspp.img_conv",
    "head.branches": "aspp.features",
    "head.project": "bot_aspp",
    "head.skip": "bot_fine",
    "head.merge": "final1",
    "head.refine.0": "final1.3",
    "head.refine.1": "final1.4",
    "head.classify": "final2.0",
    "aux_head": "dsn",
}
_REFERENCE_BACKBONE_PATHS: dict[str, dict[str, str]] = {
    "resnet50": {"stem": "layer0.0", "stem_norm": "layer0.1"},
    "resnet101": {
        "stem_a": "layer0.0",
        "stem_a_norm": "layer0.1",
        "stem_b": "layer0.3",
        "stem_b_norm": "layer0.4",
        "stem": "layer0.6",
        "stem_norm": "layer0.7",
    },
    "mobilenetv2": {"stem": "layer0", "stem_norm": "layer0.1.instance_norm_layer"},
    "shufflenetv2": {
        "stem": "layer0.layer.0.0",
        "stem_norm": "layer0.layer.0.1",
        "bypassed.layer": "layer0.layer.0.1",
        "pool_norm": "layer0.instance_norm_layer",
        "layer4": "layer4.layer",
    },
}


def import_checkpoint(
    checkpoint: PathLike,
    out: PathLike,
    *,
    arch: str | None = None,
    wt_layer: Sequence[int] | str | None = None,
) -> Path:
    """Convert a RobustNet checkpoint into a model directory.

    The architecture is read from the training command in the checkpoint, or else inferred from its keys.

    Args:
        checkpoint: A `.pth` file written by the reference implementation.
        out: The model directory to create. It must be absent or empty.
        arch: Overrides the training command's `--arch`, such as "DeepR50V3PlusD".
        wt_layer: Overrides the training command's `--wt_layer`: seven codes from 0 to 5, such as "0022200".

    Returns:
        `out` as a path.

    Raises:
        UserError: If `out` is in use, the architecture is unsupported or ambiguous, or the weights do not
            match it.
    """
    path, output_directory = Path(checkpoint), Path(out)
    require_empty_directory(output_directory)
    if output_directory.resolve() == Path.cwd():
        raise UserError(
            f"{format_argument('out', output_directory)} is the working directory. Name a new one, as in "
            f"{format_argument('out', 'models/isw')}."
        )
    content = read_tensor_file(path)
    state, command = extract_state_dict(content), str(content.get("command") or "")
    if "final2.0.weight" not in state:
        raise UserError(
            f"{path} is not a RobustNet checkpoint: it has no 'final2.0.weight'. For a backbone's ImageNet "
            f"weights, train with {format_setting('weights', 'FILE')}."
        )
    if wt_layer is None and command:
        wt_layer = _parse_option(command, "wt_layer") or [0] * len(_WT_LAYER_SITES)
    architecture = _infer_architecture(path, state, arch or _parse_option(command, "arch"), wt_layer)
    metadata = ModelMetadata(
        architecture=architecture,
        classes=list(CLASS_COLORS),
        colours=list(CLASS_COLORS.values()),
        imported_command=command or None,
    )
    segmentor = Segmentor(metadata, with_aux_head=True)
    sites = ", ".join(architecture.norms) or "no site"
    description = f"a 19-class {architecture.backbone} with instance norm at {sites}"
    mismatch_message = (
        f"{path} does not match {description}. Check that the file is complete, or pass "
        f"{format_argument('arch')} and {format_argument('wt_layer')}."
    )
    to_reference_key = create_key_renamer(_map_to_reference_paths(segmentor, architecture))
    load_state_dict_strict(segmentor, state, mismatch_message, to_reference_key)
    save_model(output_directory, segmentor, metadata)
    caveat = "" if command else ", which does not record its training command,"
    stride = segmentor.backbone.spec.max_stride
    logger.info("%s%s was read as %s, at stride %d.", path, caveat, description, stride)
    return output_directory


def _parse_option(command: str, name: str) -> str | None:
    """Return the arguments of the last `--name` in `command`, which is the one that argparse uses."""
    values = re.findall(rf"--{name}[ =]+(.*?)\s*(?= --|$)", " ".join(command.split()))
    return values[-1] if values else None


def _infer_architecture(
    path: Path, state: Mapping[str, Any], arch: str | None, wt_layer: Sequence[int] | str | None
) -> Architecture:
    """Return the architecture for `arch` and `wt_layer`. Either is inferred from `state` if it is None."""
    backbone = _infer_backbone(path, arch, state)
    norms = _infer_norms(path, backbone, state) if wt_layer is None else _parse_wt_layer(path, wt_layer)
    if backbone != "resnet101":  # The other backbones have no deep stem, and ignore its codes.
        norms = {site: kind for site, kind in norms.items() if site not in ("stem_a", "stem_b")}
    if backbone == "shufflenetv2" and "stem" in norms and _has_trained_stem_batch_norm(state):
        norms["pool"] = norms.pop("stem")
    return create_architecture(backbone, norms=norms)


def _infer_backbone(path: Path, arch: str | None, state: Mapping[str, Any]) -> str:
    if arch is None:
        return next((name for key, name in _BACKBONES_BY_UNIQUE_KEY.items() if key in state), "resnet50")
    class_name = arch.rsplit(".", 1)[-1]
    if class_name not in _BACKBONES_BY_ARCH:
        raise UserError(
            f"{path}: the architecture '{class_name}' is not supported. Supported values of "
            f"{format_argument('arch')}: {', '.join(_BACKBONES_BY_ARCH)}."
        )
    return _BACKBONES_BY_ARCH[class_name]


def _parse_wt_layer(path: Path, wt_layer: Sequence[int] | str) -> dict[str, NormKind]:
    codes = re.sub(r"[\s,]", "", wt_layer) if isinstance(wt_layer, str) else "".join(map(str, wt_layer))
    if not re.fullmatch("[0-5]{7}", codes):
        raise UserError(
            f"{path}: wt_layer is '{wt_layer}'. It must be seven codes from 0 to 5, as in 0022200."
        )
    return {
        site: _NORMS_BY_CODE[int(code)]
        for site, code in zip(_WT_LAYER_SITES, codes, strict=True)
        if code != "0"
    }


def _infer_norms(path: Path, backbone: str, state: Mapping[str, Any]) -> dict[str, NormKind]:
    """Return the norms of the published model that has the keys of `state`.

    Non-affine instance norm has no keys, so it is detectable only where it replaces a batch norm.
    """
    if any(key.endswith("running_cov") for key in state):
        return _parse_wt_layer(path, "0055500")
    is_affine = any("instance_norm_layer" in key for key in state)
    if backbone in ("mobilenetv2", "shufflenetv2"):
        if not is_affine:
            raise UserError(
                f"{path} does not record its training command, and baseline and ISW checkpoints of "
                f"{backbone} have the same keys. Pass {format_argument('wt_layer', '0000000')} for the "
                f"baseline, or {format_argument('wt_layer', '0022200')} for ISW."
            )
        return _parse_wt_layer(path, "0044400")
    stem_sites = [
        site
        for site in _WT_LAYER_SITES
        if (norm_path := _REFERENCE_BACKBONE_PATHS[backbone].get(get_site_feature_name(site)))
        and f"{norm_path}.running_var" not in state
    ]
    kind: NormKind = "instance_affine" if is_affine else "instance"
    return dict.fromkeys([*stem_sites, "layer1", "layer2"], kind) if stem_sites else {}


def _has_trained_stem_batch_norm(state: Mapping[str, Any]) -> bool:
    """Detect the first published ShuffleNetV2, which inserts its norm after the stem's pooling."""
    stem_batch_count, head_batch_count = (
        int(state.get(f"{norm_path}.num_batches_tracked", 0))
        for norm_path in ("layer0.layer.0.1", "final1.1")
    )
    return stem_batch_count >= head_batch_count > 1


def _map_to_reference_paths(segmentor: Segmentor, architecture: Architecture) -> dict[str, str]:
    """Return the reference implementation's module path for each module path in `segmentor`."""
    paths = {stage: stage for stage in STAGES} | _REFERENCE_BACKBONE_PATHS[architecture.backbone]
    for stage in STAGES:
        last_block_index = len(list(segmentor.backbone.get_submodule(stage).children())) - 1
        paths[get_site_feature_name(stage)] = f"{stage}.{last_block_index}.instance_norm_layer"
    if architecture.backbone == "shufflenetv2" and "stem" in architecture.norms:
        paths["stem_norm"] = paths["pool_norm"]
    return _REFERENCE_HEAD_PATHS | {f"backbone.{name}": path for name, path in paths.items()}
