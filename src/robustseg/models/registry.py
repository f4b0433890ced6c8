"""Backbones and heads by name. Other modules read their traits, and never test their type or name.

To add a backbone family, subclass `BackboneSpec` and `Backbone` in a new module and pass its specs to
`register_backbone` below. To add a head, subclass `Head` in a new module and pass it to `register_head`.

A site is a named insertion point for a normalisation layer.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.metadata import (
    CUSTOM_HEAD_PREFIX,
    AfterNorm,
    Architecture,
    Normalization,
    NormKind,
    is_model_path,
)
from robustseg.models.backbones.base import BackboneSpec
from robustseg.models.backbones.pyramid import create_pyramid_spec
from robustseg.models.backbones.robustnet import ROBUSTNET_SPECS
from robustseg.models.backbones.timm_spec import is_timm_name
from robustseg.models.backbones.vit import DINOV2_TIMM_NAMES, find_vit_spec
from robustseg.models.feature_names import HEAD_SITE
from robustseg.models.heads.base import Head
from robustseg.models.heads.deeplab import DeepLabHead
from robustseg.models.heads.detail import DetailHead
from robustseg.models.heads.light import LightHead
from robustseg.models.heads.patch import PatchHead
from robustseg.models.layers.whitening import SWITCHABLE_GROUP_SIZE

BACKBONES: dict[str, BackboneSpec] = {}  # These take precedence over timm models of the same name.
HEADS: dict[str, type[Head]] = {}


def register_backbone(*specs: BackboneSpec) -> None:
    """Make each of `specs` available as `backbone=spec.name`."""
    BACKBONES.update({spec.name: spec for spec in specs})


def register_head(head_class: type[Head], name: str | None = None) -> None:
    """Make `head_class` available as `head=name`, by default under its own name."""
    HEADS[name or head_class.name] = head_class


register_backbone(*ROBUSTNET_SPECS)
register_head(DeepLabHead)
register_head(PatchHead)
register_head(DetailHead)
register_head(LightHead)


def list_backbone_names(predicate: Callable[[BackboneSpec], bool] = lambda spec: True) -> list[str]:
    """Return the names of the registered backbones that satisfy `predicate`. timm models are not listed."""
    return [name for name, spec in BACKBONES.items() if predicate(spec)]


def validate_backbone_name(name: str) -> str:
    """Return `name` if it is a registered backbone or a timm model, and otherwise raise `UserError`."""
    known_names = [*DINOV2_TIMM_NAMES, *BACKBONES]
    if name not in known_names and not is_timm_name(name):
        matches = get_close_matches(name.casefold(), [*known_names, *timm.list_models()], n=1)
        suggestion = f"Did you mean '{matches[0]}'? " if matches else ""
        raise UserError(
            f"There is no backbone '{name}'. {suggestion}"
            f"Choose {', '.join(known_names)}, or a timm model name."
        )
    return name


def validate_head_name(name: str) -> str:
    """Return `name` if it is a registered head, and otherwise raise `UserError`."""
    if name not in HEADS and name.startswith(CUSTOM_HEAD_PREFIX):
        class_name = name.removeprefix(CUSTOM_HEAD_PREFIX)
        raise UserError(
            f"The head {class_name} is the user's own code. Set `head` to its import path, as in "
            f"head=my_head.py:{class_name}."
        )
    if name not in HEADS:
        raise UserError(f"There is no head '{name}'. {suggest_choice(name, HEADS)}")
    return name


def get_backbone_spec(name: str) -> BackboneSpec:
    """Return the spec of the backbone `name`. The first call for a timm model instantiates it."""
    return BACKBONES.get(validate_backbone_name(name)) or _inspect_timm_model(name)


@cache
def _inspect_timm_model(name: str) -> BackboneSpec:
    timm_name = DINOV2_TIMM_NAMES.get(name, name)
    try:
        with torch.random.fork_rng(devices=[]):
            return find_vit_spec(name, timm_name) or create_pyramid_spec(name, timm_name)
    except Exception as error:  # timm's model families raise different exception types.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(
            f"The timm model '{timm_name}' cannot be a backbone, which must output feature maps for images "
            f"of any size ({reason}). Choose another backbone."
        ) from None


def get_head_class(backbone: str, head: str | None = None) -> type[Head]:
    """Return the class of `head` (None for the default), or raise `UserError` if it rejects `backbone`."""
    spec = get_backbone_spec(backbone)
    head_class = HEADS[validate_head_name(head or spec.default_head)]
    if not head_class.supports_backbone(spec):
        raise UserError(
            f"head={head or spec.default_head!r} requires {head_class.backbone_requirement}; "
            f"got backbone={backbone!r}. Set head=none, which also overrides the head of a preset."
        )
    return head_class


def resolve_head_name(backbone: str, head: str | None) -> str:
    """Return the name to store for `head`, where None means the default head of `backbone`."""
    get_head_class(backbone, head)
    return head or get_backbone_spec(backbone).default_head


def get_site_channels(backbone: str, head: str | None = None) -> dict[str, int]:
    """Return the channel count at each whitening site of a model with `backbone` and `head`."""
    head_channels = get_head_class(backbone, head).site_channels
    return get_backbone_spec(backbone).site_channels | ({HEAD_SITE: head_channels} if head_channels else {})


def get_default_sites(backbone: str, head: str | None = None) -> list[str]:
    """Return the default sites of `backbone`. The last feature map replaces a site that `head` lacks."""
    spec, site_channels = get_backbone_spec(backbone), get_site_channels(backbone, head)
    return [site if site in site_channels else spec.last_feature for site in spec.default_sites]


def validate_sites(backbone: str, sites: Iterable[str], head: str | None = None) -> None:
    """Raise `UserError` unless a model with `backbone` and `head` has all of `sites`."""
    _require_known_sites(backbone, sites, get_site_channels(backbone, head))


def _require_known_sites(backbone: str, sites: Iterable[str], known_sites: Collection[str]) -> None:
    for site in sites:
        if site not in known_sites:
            raise UserError(
                f"backbone={backbone!r} has no site '{site}'. {suggest_choice(site, known_sites)}"
            )


def create_architecture(
    backbone: str,
    head: str | None = None,
    norms: Mapping[str, NormKind] | None = None,
    after_norm: AfterNorm | None = None,
) -> Architecture:
    """Return the validated architecture with `backbone`, `head`, the `norms` by site and `after_norm`."""
    architecture = Architecture(
        backbone=backbone,
        head=resolve_head_name(backbone, head),
        norms=dict(norms or {}),
        after_norm=after_norm,
        is_transformer=get_backbone_spec(backbone).is_transformer,
    )
    validate_architecture(architecture)
    return architecture


def validate_architecture(architecture: Architecture) -> None:
    """Raise `UserError` unless the backbone of `architecture` can take its normalisation layers."""
    backbone, spec = architecture.backbone, get_backbone_spec(architecture.backbone)
    if (architecture.norms or architecture.after_norm) and not spec.supports_norm_layers:
        names = ", ".join(list_backbone_names(lambda spec: spec.supports_norm_layers))
        raise UserError(
            f"Inserting normalisation layers requires one of the backbones {names}; "
            f"got backbone={backbone!r}."
        )
    _require_known_sites(backbone, architecture.norms, spec.site_channels)
    for site, kind in architecture.norms.items():
        if kind == "switchable" and spec.site_channels[site] % SWITCHABLE_GROUP_SIZE:
            raise UserError(
                f"Switchable Whitening requires channels in groups of {SWITCHABLE_GROUP_SIZE}, "
                f"and {backbone} has {spec.site_channels[site]} at site '{site}'. "
                "Choose another `backbone` or other `sites`."
            )


def resolve_backbone_variant(name: str, weights: str) -> str:
    """Return the variant of the backbone `name` that has the activation with which `weights` were trained.

    timm lists QuickGELU CLIP weights under the GELU architecture too. The tag of `name` identifies the
    weights in a file. Random weights and a robustseg model keep `name`.
    """
    path, weights = Path(weights).expanduser(), weights.removeprefix("timm/")
    if "_clip_" not in name or weights == "none" or (weights != "pretrained" and is_model_path(path)):
        return name
    is_timm_weights_name = weights in timm.list_pretrained()
    config = timm.get_pretrained_cfg(weights if is_timm_weights_name else name)
    if config is None or not (is_timm_weights_name or weights == "pretrained" or "." in name):
        return name
    gelu_name = str(config.architecture).replace("_quickgelu", "")
    weights_use_quickgelu = gelu_name != config.architecture or any(
        "QuickGELU" in note for note in config.notes or ()
    )
    untagged_name = name.partition(".")[0]
    is_same_network = gelu_name == untagged_name.replace("_quickgelu", "")
    if not is_same_network or weights_use_quickgelu == ("_quickgelu" in untagged_name):
        return name
    variant_name = gelu_name.replace("_clip_", "_clip_quickgelu_") if weights_use_quickgelu else gelu_name
    return f"{variant_name}.{config.tag}"


def get_input_normalization(name: str, weights: str) -> Normalization:
    """Return the input normalisation with which `weights` of the backbone `name` were trained."""
    config = _find_pretrained_config(name, weights)
    return Normalization(mean=config.mean, std=config.std) if config else Normalization()


def describe_weights_licence(name: str, weights: str) -> str | None:
    """Return the name and the licence of `weights` of the backbone `name`, if timm lists them."""
    if weights == "none":
        return "random"
    is_timm_weights = weights == "pretrained" or weights.removeprefix("timm/") in timm.list_pretrained()
    config = _find_pretrained_config(name, weights) if is_timm_weights else None
    return f"{config.hf_hub_id or name}, under {config.license}" if config and config.license else None


def _find_pretrained_config(name: str, weights: str) -> Any:
    weights = weights.removeprefix("timm/")
    timm_name = weights if weights in timm.list_pretrained() else get_backbone_spec(name).timm_name
    return timm.get_pretrained_cfg(timm_name) if timm_name else None
