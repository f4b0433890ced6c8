"""Validating a config without data, so that a study fails before its first run."""

from contextlib import suppress
from functools import cache

import torch

from robustseg.config.checks import check_user_config
from robustseg.config.inheritance import find_base_model
from robustseg.config.inputs import DeviceInfo
from robustseg.config.schema import UserConfig
from robustseg.formats.masks import MAX_CLASSES
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.paths import ensure_list
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.pretrained import load_pretrained_backbone
from robustseg.objectives.factory import build_user_objectives, load_view_transform
from robustseg.system.device import DeviceContext
from robustseg.training.user_transforms import build_user_transforms


def check_config(user_config: UserConfig) -> None:
    """Raise the `UserError` that a run of `user_config` would raise on any data set.

    This also imports the user's code and loads the pretrained weights. `apply_inherited_settings` must have
    been applied to `user_config`.
    """
    device_context = DeviceContext.select_device(user_config.device, user_config.precision)
    architecture = check_user_config(user_config, DeviceInfo.from_context(device_context, process_count=1))
    if user_config.twin:  # The transform that creates ISW's augmented view.
        load_view_transform(user_config.twin)
    with torch.random.fork_rng(devices=[]):
        build_user_transforms(user_config.transforms, MAX_CLASSES)
        if objectives := build_user_objectives(user_config.objectives):
            # The names of a network's outputs do not depend on its classes.
            metadata = ModelMetadata(architecture=architecture, classes=["any"], colours=["#000000"])
            network = Segmentor(metadata, with_aux_head=True)
            for objective in objectives.values():
                with suppress(AttributeError):  # Its output names may depend on its setup hook, `begin`.
                    network.get_required_features(ensure_list(objective.wanted()))
        if not find_base_model(user_config.weights):
            _check_pretrained_weights(architecture.backbone, user_config.weights)


@cache  # `compare` checks many configs with the same weights.
def _check_pretrained_weights(backbone: str, weights: str) -> None:
    load_pretrained_backbone(backbone, weights)
