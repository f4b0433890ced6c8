"""Inference-time optimisations of a `Segmentor`: batch-norm folding and weight casting."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from robustseg.models.feature_names import EMBEDDING, LOGITS
from robustseg.models.function_mode import FunctionCall, FunctionInterceptor
from robustseg.models.layers.convolutions import AtrousConv
from robustseg.models.segmentor import Segmentor

_PROBE_SIZE = (64, 64)
# Matched by exact type, because other subclasses may change the computation, as weight standardisation does.
_FOLDABLE_TYPES = (nn.Conv2d, Conv2dSame, AtrousConv, nn.BatchNorm2d, BatchNormAct2d)


def prepare_for_inference(segmentor: Segmentor, device: torch.device, dtype: torch.dtype) -> Segmentor:
    """Move `segmentor` to `device`, cast its convolutions and linear layers to `dtype`, and return it."""
    for layer in segmentor.to(device).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(dtype)  # Autocast would otherwise cast these weights in every forward pass.
    return segmentor


@torch.no_grad()
def fold_batch_norms(segmentor: Segmentor) -> None:
    """Fold batch norms into the preceding convolutions, in place. `segmentor` must be in evaluation mode.

    The logits and the embedding stay the same. Other feature maps may change.
    """
    convs_by_norm: dict[Any, Any] = _find_convs_by_norm(segmentor) | segmentor.head.get_implicit_convs()
    for parent in list(segmentor.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, norm in children:
            if conv := convs_by_norm.get(norm):
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight,
                    conv.bias,
                    norm.running_mean,
                    norm.running_var,
                    norm.eps,
                    norm.weight,
                    norm.bias,
                )
                setattr(parent, name, getattr(norm, "act", nn.Identity()))  # timm's norms have activations.
    segmentor.to(memory_format=torch.channels_last)


def _find_convs_by_norm(segmentor: Segmentor) -> dict[nn.Module, nn.Module]:
    """Map each batch norm that is the only consumer of a convolution's output to that convolution.

    The data flow is traced in a forward pass on a small image.
    """
    convs_by_output: dict[Tensor, nn.Module] = {}
    inputs_by_norm: dict[nn.Module, Tensor] = {}
    call_counts: Counter[nn.Module] = Counter()

    def record_call(layer: nn.Module, inputs: Sequence[Tensor], output: Tensor) -> None:
        call_counts[layer] += 1
        if isinstance(layer, nn.Conv2d):
            convs_by_output[output] = layer
        else:
            inputs_by_norm[layer] = inputs[0]

    layers = (layer for layer in segmentor.modules() if type(layer) in _FOLDABLE_TYPES)
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    with _ConsumerCounter() as consumers:
        segmentor(
            torch.zeros((1, *_PROBE_SIZE, segmentor.channel_count), dtype=torch.uint8), [LOGITS, EMBEDDING]
        )
    for hook in hooks:
        hook.remove()
    return {
        norm: convs_by_output[x]
        for norm, x in inputs_by_norm.items()
        if x in convs_by_output
        and consumers.counts[x] == call_counts[norm] == call_counts[convs_by_output[x]] == 1
    }


class _ConsumerCounter(FunctionInterceptor):
    """Counts, for each tensor, the calls that take it as an argument and return a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()

    def handle_call(self, call: FunctionCall) -> Any:
        result = call.call_function()
        if _find_tensors([result]):
            self.counts.update(_find_tensors([*call.args, *call.kwargs.values()]))
        return result


def _find_tensors(values: Sequence[object]) -> list[Tensor]:
    """Return the tensors in `values`, including those in its lists and tuples."""
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, Tensor)]
