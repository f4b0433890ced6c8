"""`robustseg.SelectiveWhitening`: instance selective whitening (ISW) for any network and training loop.

A site is a named insertion point for a normalisation layer.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from robustseg.errors import UserError, suggest_choice
from robustseg.formats.images import Pixels
from robustseg.models.layers.norms import apply_instance_norm
from robustseg.objectives.covariance import CovarianceSelector
from robustseg.objectives.mask_estimation import estimate_variances, log_mask_sizes
from robustseg.objectives.sites import SelectiveWhiteningSite
from robustseg.transforms.photometric import ViewTransform, apply_jitter_and_blur

ChannelValues = float | Sequence[float]  # One value for all colour channels, or one for each.

_MAX_SUGGESTION_CANDIDATES = 400


class _StopForward(Exception):
    """Raised by a hook to skip the rest of the forward pass once all sites are captured."""


class SelectiveWhitening(nn.Module):
    """Insert instance norm after some modules of a network, and compute ISW's loss on the normalised outputs.

    The norms are forward hooks, so the network's `state_dict` keys do not change, and the network needs this
    object at inference too. This object's own `state_dict` holds the covariance masks and the site names.
    A second instance on the same network replaces the first.

    Args:
        network: The network, not wrapped in `DistributedDataParallel`.
        sites: Module names. Each module must be called once per forward pass and return N × C × H × W.
        weight: The factor of the loss.
        clusters: The k of the k-means over the covariance entries' variances.
        insensitive: The number of lowest clusters that are not whitened.

    Raises:
        UserError: If a site is not a module of `network`, or not `1 <= insensitive < clusters`.
    """

    _is_replaced = False

    def __init__(
        self,
        network: nn.Module,
        sites: Sequence[str],
        weight: float = 0.6,
        clusters: int = 3,
        insensitive: int = 1,
    ) -> None:
        super().__init__()
        if isinstance(sites, str) or not sites:
            raise UserError(f"`sites` must be a non-empty list of module names; got sites={sites!r}.")
        if not 1 <= insensitive < clusters:
            raise UserError(
                f"Set 1 <= insensitive < clusters; got insensitive={insensitive}, clusters={clusters}."
            )
        modules = dict(network.named_modules())
        for name in sites:
            if name not in modules:
                suggestion = suggest_choice(name, islice(modules, 1, _MAX_SUGGESTION_CANDIDATES))
                raise UserError(f"sites: the network has no module '{name}'. {suggestion}")
        self.site_names, self.weight = list(dict.fromkeys(sites)), weight
        self.sites = nn.ModuleList()  # Empty until the masks are estimated or loaded.
        self._selector = CovarianceSelector(clusters, insensitive)
        self._network = (network,)  # The tuple prevents its registration as a submodule.
        self._losses: dict[str, Tensor] = {}
        self._captured_features: dict[str, Tensor] | None = None  # Not None during `_extract_features`.
        self._has_run_full_forward = False  # One full pass verifies that no site is called twice.
        for owner in {owner for _, _, owner in _find_hooks(network)}:
            owner._remove_hooks()
        for name in self.site_names:
            modules[name].register_forward_hook(partial(self._normalize_output, name))
        self.register_load_state_dict_pre_hook(_allocate_mask_buffers)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        # Deep-copying the network, as weight averaging does, fails on tensors in an autograd graph.
        return {**self.__dict__, "_losses": {}}

    def get_extra_state(self) -> Tensor:
        """Return the site names as JSON bytes, so that the `state_dict` holds only tensors."""
        return torch.tensor(list(json.dumps(self.site_names).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Ignore `state`: the `load_state_dict` pre-hook has already validated the site names."""

    def loss(self) -> Tensor:
        """Return the whitening loss of the last forward pass that had gradients enabled.

        Returns:
            The weighted scalar loss, which is 0 until the masks are estimated or loaded.

        Raises:
            UserError: If there was no forward pass since the last call, or this instance was replaced.
        """
        self._require_hooks()
        losses, self._losses = list(self._losses.values()), {}
        if self.sites and not losses and torch.is_grad_enabled():
            raise UserError("No whitening loss is recorded. Call `loss()` once after each forward pass.")
        return self.weight * torch.stack(losses).mean() if losses else torch.zeros(())

    def estimate(
        self,
        batches: Iterable[Any],
        mean: ChannelValues = 0,
        std: ChannelValues = 1,
        images: int = 500,
        restyle: ViewTransform = apply_jitter_and_blur,
        seed: int = 0,
    ) -> None:
        """Estimate the covariance masks and enable the loss. Under DDP, every process must call this.

        Args:
            batches: Source-domain network inputs of shape N × 3 × H × W, or tuples that start with one.
            mean: The mean with which RGB values in 0..1 were normalised.
            std: The standard deviation with which they were normalised.
            images: The maximum number of images to use in this process.
            restyle: `restyle(rgb, rng)` returns a photometrically augmented view of an H × W × 3 uint8 image.
            seed: The seed of the generator that `restyle` receives.

        Raises:
            UserError: If `batches` is empty or does not match `mean` and `std`, or a site is unsuitable.
        """
        self._require_hooks()
        network, rng = self._network[0], np.random.default_rng(seed)
        mean_c11, std_c11 = (
            torch.as_tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std)
        )
        parameter = next(network.parameters())

        def extract_features(rgb_1hwc: Pixels) -> dict[str, Tensor]:
            x_chw = (torch.tensor(rgb_1hwc[0]).permute(2, 0, 1) / 255 - mean_c11) / std_c11
            return self._extract_features(x_chw[None].to(parameter))

        source_images = islice(_denormalize_images(batches, mean_c11, std_c11), images)
        view_pairs = ((rgb, restyle(rgb, rng)) for rgb in source_images)
        with _use_eval_mode(network):
            variances = estimate_variances(view_pairs, extract_features, _all_gather_default_group)
        if not variances:
            raise UserError("`estimate` received no images. Pass a non-empty `batches`, and images >= 1.")
        sites = {name: SelectiveWhiteningSite(len(variances[name])) for name in self.site_names}
        for name, site in sites.items():
            site.update_mask(variances[name], self._selector, trial_count=1)
        self.sites = nn.ModuleList(sites.values())
        log_mask_sizes(sites)

    def _remove_hooks(self) -> None:
        for module, key, owner in _find_hooks(self._network[0]):
            if owner is self:
                del module._forward_hooks[key]
        self._is_replaced = True

    def _require_hooks(self) -> None:
        if self._is_replaced:
            raise UserError(
                f"The SelectiveWhitening with sites={self.site_names} was replaced by a later one on the "
                "same network. Use the later instance, and pass it all sites."
            )

    def _extract_features(self, x_1chw: Tensor) -> dict[str, Tensor]:
        """Run the network on `x_1chw` without gradients, and return each site's normalised output."""
        features: dict[str, Tensor] = {}
        self._captured_features = features
        try:
            with torch.no_grad(), suppress(_StopForward):
                self._network[0](x_1chw)
            self._has_run_full_forward = True
        finally:
            self._captured_features = None
        for name in self.site_names:
            if name not in features:
                raise UserError(f"The module '{name}' is never called. Remove it from `sites`.")
        return features

    def _normalize_output(self, name: str, module: nn.Module, inputs: object, output: object) -> Tensor:
        """The forward hook of site `name`: normalise `output`, and capture it or record its loss."""
        if not isinstance(output, Tensor) or output.ndim != 4:
            raise UserError(f"The module '{name}' does not return N × C × H × W. Remove it from `sites`.")
        x_nchw = apply_instance_norm(output)
        if self._captured_features is not None:
            if name in self._captured_features:
                raise UserError(
                    f"The module '{name}' is called twice per forward pass. Remove it from `sites`."
                )
            self._captured_features[name] = x_nchw
            if len(self._captured_features) == len(self.site_names) and self._has_run_full_forward:
                raise _StopForward
        elif self.sites and torch.is_grad_enabled():
            site: Any = self.sites[self.site_names.index(name)]
            if len(site.mask) != output.shape[1]:
                raise UserError(
                    f"The module '{name}' has {output.shape[1]} channels, but its covariance mask has "
                    f"{len(site.mask)}. Load a state saved for these `sites`, or call `estimate`."
                )
            self._losses[name] = site.to(output.device)(x_nchw)
        else:
            return x_nchw
        return x_nchw.clone()  # An in-place activation may follow.


def _find_hooks(network: nn.Module) -> list[tuple[nn.Module, int, SelectiveWhitening]]:
    """Return the module, hook key and owner of each whitening hook, including those copied by `deepcopy`."""
    return [
        (module, key, owner)
        for module in network.modules()
        for key, hook in module._forward_hooks.items()
        if isinstance(hook, partial)
        and isinstance(owner := getattr(hook.func, "__self__", None), SelectiveWhitening)
    ]


def _allocate_mask_buffers(
    module: SelectiveWhitening, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Reorder the masks in `state` to match `module.site_names`, and allocate buffers for them.

    A state without site names, as version 0.1.0 wrote it, is matched by index.
    """
    names, site_prefix = module.site_names, f"{prefix}sites."
    encoded_names = state.setdefault(f"{prefix}_extra_state", module.get_extra_state())
    stored_names = json.loads(bytes(encoded_names.byte().tolist()))
    if set(stored_names) != set(names):
        raise UserError(
            f"The state was saved with sites={stored_names}, but this SelectiveWhitening has sites={names}. "
            "Construct it with the saved sites."
        )
    stored_buffers = {
        key.removeprefix(site_prefix): value for key, value in state.items() if key.startswith(site_prefix)
    }
    if (mask_count := sum(key.endswith(".mask") for key in stored_buffers)) not in (0, len(names)):
        raise UserError(
            f"The state has {mask_count} covariance masks, but this SelectiveWhitening has sites={names}. "
            "Construct it with the saved sites."
        )
    for key, value in stored_buffers.items():
        index, _separator, buffer_name = key.partition(".")
        state[f"{site_prefix}{names.index(stored_names[int(index)])}.{buffer_name}"] = value
    module.sites = nn.ModuleList(
        [SelectiveWhiteningSite(len(state[f"{site_prefix}{index}.mask"])) for index in range(mask_count)]
    )


@contextmanager
def _use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode, and restore each submodule's own mode on exit."""
    training_flags = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training


def _all_gather_default_group[Value](value: Value) -> list[Value]:
    """Return `value` from every process of the caller's default process group, if there is one."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _denormalize_images(batches: Iterable[Any], mean_c11: Tensor, std_c11: Tensor) -> Iterator[Pixels]:
    """Yield each image in `batches` as H × W × 3 uint8."""
    for batch in batches:
        x_nchw = batch[0] if isinstance(batch, tuple | list) else batch
        if not isinstance(x_nchw, Tensor) or x_nchw.ndim != 4 or x_nchw.shape[1] != 3:
            raise UserError("`batches` must yield N × 3 × H × W tensors, or tuples that start with one.")
        rgb_nchw = x_nchw.detach().float().cpu() * std_c11 + mean_c11
        if rgb_nchw.min() < -0.1 or rgb_nchw.max() > 1.1:
            raise UserError(
                f"With this `mean` and `std`, the images range from {rgb_nchw.min():.2f} to "
                f"{rgb_nchw.max():.2f}, not from 0 to 1. Pass the values with which they were normalised."
            )
        yield from rgb_nchw.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
