"""Loading a backbone's pretrained weights, by name or from a local file."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from robustseg.errors import UserError, format_setting
from robustseg.formats.hub import format_download_error
from robustseg.models.registry import get_backbone_spec, resolve_backbone_variant
from robustseg.models.weights.tensor_files import extract_state_dict, read_tensor_file

_HUB_FILE = "model.safetensors"
# The commits of the default backbones, so that an update on the Hub changes no result.
_REVISIONS = {
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/vit_large_patch14_dinov2.lvd142m": "4741e1cafbf45415e77074bb0cb42dba76c8684a",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
}


def load_pretrained_backbone(
    backbone: str, weights: str, download_context: Callable[[], AbstractContextManager[object]] = nullcontext
) -> nn.Module:
    """Return the network of `backbone` with `weights`, to be passed to `Segmentor`.

    `weights` is "none", "pretrained", the name of timm weights, or a path. They are downloaded and read
    inside `download_context()`.
    """
    spec = get_backbone_spec(resolve_backbone_variant(backbone, weights))
    if weights == "none":
        return spec.create_network()
    with download_context():
        state = extract_state_dict(_read_weights(backbone, weights))
    network = spec.create_network()
    mismatch_message = (
        f"weights={weights} does not match backbone={backbone}. "
        "Set `backbone` to the network of these weights."
    )
    spec.load_weights(network, state, mismatch_message)
    return network


def _read_weights(backbone: str, weights: str) -> Mapping[str, Any]:
    if weights == "pretrained":
        spec = get_backbone_spec(backbone)
        return _download_weights(backbone, spec.timm_name, spec.weights_url)
    if (path := Path(weights).expanduser()).is_file():
        return read_tensor_file(path)
    if (timm_name := weights.removeprefix("timm/")) in timm.list_pretrained():
        return _download_weights(backbone, timm_name)
    raise UserError(
        f"weights: '{weights}' is neither a file nor the name of timm weights (such as resnet50.a1_in1k). "
        "Check the path, or use `pretrained` or `none`."
    )


def _download_weights(backbone: str, timm_name: str | None, url: str | None = None) -> Mapping[str, Any]:
    """Return the weights that timm lists under `timm_name`, or else those at `url`."""
    config = timm.get_pretrained_cfg(timm_name) if timm_name else None
    repository = config.hf_hub_id if config else None
    revision = _REVISIONS.get(repository or "", "main")
    if repository:
        url = f"https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE}"
    elif config and config.url:
        url = str(config.url)
    if not url:
        raise UserError(
            f"backbone={backbone} has no pretrained weights. Use {format_setting('weights', 'FILE')} or "
            f"{format_setting('weights', 'none')}."
        )
    # The hub client would first request the latest revision, so a network failure could fail a cached run.
    if repository and isinstance(
        cached_path := try_to_load_from_cache(repository, _HUB_FILE, revision=revision), str
    ):
        return read_tensor_file(Path(cached_path))
    try:
        if repository:
            return dict(timm.models.load_state_dict_from_hf(f"{repository}@{revision}", weights_only=True))
        # As in timm, the hash in the file name is not checked for timm's URLs.
        return torch.hub.load_state_dict_from_url(
            url, map_location="cpu", check_hash=config is None, weights_only=True
        )
    except Exception as error:  # The download clients have no common base class for network errors.
        # The suffix of a CLIP model's `timm_name` selects its activation function, so keep it.
        suggested_backbone = timm_name if "_clip_" in backbone else backbone
        raise UserError(
            f"The pretrained weights could not be downloaded ({format_download_error(error)}). Download "
            f"{url} and pass it with {format_setting('weights', 'FILE')} "
            f"{format_setting('backbone', suggested_backbone)}."
        ) from error
