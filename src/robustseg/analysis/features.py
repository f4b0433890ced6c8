"""Extracting a trained model's intermediate features and their covariance statistics."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from robustseg.formats.images import Pixels
from robustseg.formats.stored_recipe import StoredRecipe
from robustseg.inference.loading import load
from robustseg.models.feature_names import get_site_feature_name
from robustseg.models.registry import get_default_sites
from robustseg.models.weights.serialization import OBJECTIVES_FILE, load_segmentor
from robustseg.models.weights.tensor_files import read_tensor_file
from robustseg.objectives.covariance import CovarianceSelector, covariance
from robustseg.objectives.mask_estimation import estimate_variances
from robustseg.system.device import DeviceContext
from robustseg.transforms.photometric import apply_jitter_and_blur


class FeatureExtractor:
    """Loads the model at `path` onto `device`, and reads its features.

    `sites` are the model's normalisation insertion points, or its backbone's default ones. `label` is
    `display_name` with the model's method, for figures.
    """

    def __init__(self, path: Path, display_name: str, device: str) -> None:
        self.model, self.device_context = load(path, device), DeviceContext.select_device(device)
        metadata = self.model.metadata
        architecture, self._recipe = metadata.architecture, StoredRecipe.from_metadata(metadata)
        self.backbone = architecture.backbone
        self.sites = list(
            architecture.norms or self._recipe.sites or get_default_sites(self.backbone, architecture.head)
        )
        self.label = _format_label(display_name, self._recipe.method or "imported", bool(metadata.adapted_to))
        self._network = load_segmentor(self.model.path, metadata).to(self.device_context.device)

    def extract_features(self, rgb_nhwc: Pixels, feature_names: Collection[str]) -> dict[str, Tensor]:
        """Return the outputs `feature_names` of the network for the images `rgb_nhwc`, without gradients."""
        images = torch.tensor(rgb_nhwc, device=self.device_context.device)
        with torch.no_grad(), self.device_context.autocast():
            outputs: dict[str, Tensor] = self._network(images, feature_names)
        return outputs

    def compute_covariances(self, images: Sequence[Pixels], site: str) -> Tensor:
        """Return the N × C × C covariances of the standardised features of `images` at `site`."""
        return torch.cat(
            [covariance(self._extract_standardized(rgb[None], [site])[site]).cpu() for rgb in images]
        )

    def create_selector(self, clusters: int) -> CovarianceSelector:
        """Return the covariance selector with which the model was trained, but with k = `clusters`."""
        return CovarianceSelector(
            clusters, self._recipe.insensitive or 1, self._recipe.cluster_over == "triangle"
        )

    def read_stored_variances(self) -> dict[str, Tensor]:
        """Return ISW's variance matrices from training, by site. The result is empty if there are none."""
        file = self.model.path / OBJECTIVES_FILE
        state = read_tensor_file(file) if file.exists() else {}
        keys = {site: f"whitening.{get_site_feature_name(site)}.variance" for site in self.sites}
        return {site: state[key] for site, key in keys.items() if key in state and state[key].any()}

    def measure_variances(self, images: Sequence[Pixels]) -> dict[str, Tensor]:
        """Return ISW's variance matrices by site, estimated on `images` with the default view transform."""
        rng = np.random.default_rng(0)
        view_pairs = ((rgb, apply_jitter_and_blur(rgb, rng)) for rgb in images)
        variances = estimate_variances(
            view_pairs, lambda rgb_nhwc: self._extract_standardized(rgb_nhwc, self.sites)
        )
        return {site: variance.float() for site, variance in variances.items()}

    def _extract_standardized(self, rgb_nhwc: Pixels, sites: Sequence[str]) -> dict[str, Tensor]:
        """Return instance-normalised features by site, so that models with different norms are comparable."""
        features = self.extract_features(rgb_nhwc, [get_site_feature_name(site) for site in sites])
        return {site: F.instance_norm(features[get_site_feature_name(site)].float()) for site in sites}


def _format_label(display_name: str, method: str, is_adapted: bool) -> str:
    qualifiers = [] if display_name.partition(",")[0] == method else [method]
    if is_adapted:
        qualifiers.append("adapted")
    return f"{display_name} ({', '.join(qualifiers)})" if qualifiers else display_name
