"""`robustseg.cost`: the parameter count, multiply-accumulates (MACs) and latency of each method's network."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from robustseg.analysis.cost_arguments import METHOD_NAMES, parse_image_size, validate_method
from robustseg.analysis.cost_results import Cost as Cost
from robustseg.analysis.cost_results import CostComparison
from robustseg.config.loader import load_user_config
from robustseg.config.resolve import resolve_architecture
from robustseg.data.street_labels import CLASS_COLORS
from robustseg.errors import require_at_least
from robustseg.formats.metadata import ModelMetadata
from robustseg.formats.sizes import Size
from robustseg.inference.loading import load
from robustseg.inference.model import Model
from robustseg.models.registry import get_backbone_spec, validate_backbone_name
from robustseg.models.segmentor import Segmentor
from robustseg.models.weights.serialization import save_model
from robustseg.system.console import track_progress
from robustseg.system.device import DeviceContext

_PAPER_BACKBONE, _PAPER_SIZE = "resnet50", (1024, 2048)
_PAPER_MILLISECONDS = {"baseline": 10.48, "ibn": 10.51, "iternorm": 40.31, "isw": 10.43}


def cost(
    backbone: str = "resnet50",
    size: str = "2048x1024",
    methods: Sequence[str] | None = None,
    *,
    head: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    rounds: int = 5,
) -> CostComparison:
    """Measure each method's network with 19 classes and random weights, as in the paper's Table 6.

    Args:
        backbone: The backbone's name.
        size: The image size, as WIDTHxHEIGHT.
        methods: The methods to measure. By default all, or only "baseline" if `backbone` does not support
            inserted normalisation layers.
        head: The head's name, or None for the backbone's default.
        device: The device on which the latency is measured.
        precision: The precision in which the latency is measured.
        rounds: The number of timed predictions per method, after one warm-up.

    Returns:
        The cost of each method, by name.

    Raises:
        UserError: If an argument is invalid, or a method does not support `backbone`.
    """
    image_size = parse_image_size(size)
    require_at_least("rounds", rounds, 1)
    for method in methods or ():
        validate_method(method)
    if not methods:
        spec = get_backbone_spec(validate_backbone_name(backbone.removeprefix("timm/")))
        methods = METHOD_NAMES if spec.supports_norm_layers else ["baseline"]
    counts, models = {}, {}
    with tempfile.TemporaryDirectory() as directory, torch.random.fork_rng(devices=[]):
        for method in dict.fromkeys(methods):
            metadata = _create_metadata(backbone, head, method)
            network = Segmentor(metadata, with_aux_head=True).eval()
            save_model(Path(directory, method), network, metadata)
            models[method] = load(Path(directory, method), device, precision)
            parameter_count = sum(parameter.numel() for parameter in network.parameters())
            counts[method] = parameter_count, *_count_gmacs(network, image_size)
        latencies = _measure_latencies(models, image_size, rounds)
    costs = {
        method: Cost(
            *counts[method], latencies[method], f"{model.backend.precision} on {model.backend.device}"
        )
        for method, model in models.items()
    }
    is_paper_setup = (backbone, image_size) == (_PAPER_BACKBONE, _PAPER_SIZE)
    return CostComparison(costs, _PAPER_MILLISECONDS if is_paper_setup else {})


def _create_metadata(backbone: str, head: str | None, method: str) -> ModelMetadata:
    user_config = load_user_config("paper", {"backbone": backbone, "head": head, "method": method})
    return ModelMetadata(
        architecture=resolve_architecture(user_config),
        classes=[*CLASS_COLORS],
        colours=[*CLASS_COLORS.values()],
    )


def _count_gmacs(network: Segmentor, image_size: Size) -> tuple[float, float]:
    """Return `Cost.gmac` and `Cost.gmac_run`. This leaves forward hooks on `network`."""
    conv_macs = []

    def record_macs(conv: nn.Module, module: nn.Module, inputs: object, output: Tensor) -> None:
        conv_macs.append(conv.get_parameter("weight").numel() * output.shape[2] * output.shape[3])

    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(partial(record_macs, module))
    # The `forward` of these convolutions is never called. The norm after each has the same output size.
    for norm, conv in network.head.get_implicit_convs().items():
        norm.register_forward_hook(partial(record_macs, conv))
    spec = network.backbone.spec
    # In bfloat16, attention runs as matrix products. FlopCounterMode would not count the fused kernel.
    device_context = DeviceContext.select_device("cpu", "bfloat16" if spec.is_transformer else "auto")
    with FlopCounterMode(display=False) as counter, torch.no_grad(), device_context.autocast():
        network(torch.zeros((1, *image_size, 3), dtype=torch.uint8))
    executed_gmac = counter.get_total_flops() / 2e9
    return sum(conv_macs) / 1e9 if spec.has_published_mac_count else executed_gmac, executed_gmac


def _measure_latencies(models: Mapping[str, Model], image_size: Size, rounds: int) -> dict[str, float]:
    """Return each model's median latency in milliseconds over `rounds`, after one warm-up round.

    The models are interleaved, so that a change in the machine's load affects all of them equally.
    """
    rgb = np.random.default_rng(0).integers(256, size=(*image_size, 3), dtype=np.uint8)
    latencies: dict[str, list[float]] = {name: [] for name in models}
    schedule = list(models) * (rounds + 1)
    for name in track_progress(schedule, "Timing", len(schedule)):
        start_time = time.perf_counter()
        models[name].predict(rgb)
        latencies[name].append(1e3 * (time.perf_counter() - start_time))
    return {name: median(values[1:]) for name, values in latencies.items()}
