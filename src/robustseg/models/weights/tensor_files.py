"""Reading tensor files without executing code from them, and loading state dicts strictly."""

import copy
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from robustseg.errors import UserError, format_truncated_list, require_file

_numpy_scalar: Any = np.float32(0).__reduce__()[0]
# RobustNet checkpoints store their mIoU as a NumPy scalar, under the module path of NumPy 1 or NumPy 2.
_SAFE_GLOBALS: list[Any] = [
    _numpy_scalar,
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]
_TEXT_FILE_PREFIXES = (b"<!doctype", b"<html", b"version https://git-lfs")


def read_tensor_file(path: Path) -> dict[str, Any]:
    """Return the dictionary in `path`, which is a `.safetensors` file or was written by `torch.save`."""
    require_file(path)
    with path.open("rb") as file:
        if file.read(64).lstrip().lower().startswith(_TEXT_FILE_PREFIXES):
            raise UserError(f"{path} is a web page or a Git LFS pointer, not the weights. Download it again.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} contains objects other than tensors and plain values, and unpickling them could "
            "run code. If you trust the file, save only its state dict with torch.save or safetensors."
        ) from None
    except Exception as error:  # Corrupt archives and pickles raise many exception types.
        reason = str(error).split(". ")[0] or type(error).__name__
        raise UserError(f"{path} is damaged or not a weights file ({reason}). Download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} contains a {type(content).__name__}; expected a state dict.")
    return content


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write `tensors` to `path` in the safetensors format."""
    # Python writes the bytes instead of safetensors, so that the umask applies and a full disk is an OSError.
    path.write_bytes(safetensors.torch.save({key: value.contiguous() for key, value in tensors.items()}))


def copy_to_host(state: Any) -> Any:
    """Return a copy of `state`, a tensor or nested containers, whose tensors are new and on the CPU."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if type(state) in (dict, OrderedDict):
        return type(state)((key, copy_to_host(value)) for key, value in state.items())
    return type(state)(map(copy_to_host, state)) if type(state) in (list, tuple) else copy.deepcopy(state)


def extract_state_dict(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights in `content`, a training checkpoint or a state dict, without a `module.` prefix."""
    state = content["state_dict"] if isinstance(content.get("state_dict"), dict) else content
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def load_state_dict_strict(
    module: nn.Module,
    state: Mapping[str, Any],
    mismatch_message: str,
    to_stored_key: Callable[[str], str] = str,
) -> None:
    """Load `state` into `module`. `to_stored_key` maps each key of `module` to its key in `state`.

    If any key or shape differs, load nothing and raise a `UserError` that starts with `mismatch_message`.
    """
    module_state = module.state_dict()
    expected = {to_stored_key(key): value for key, value in module_state.items()}
    # Files from before torch 0.4.1 lack these counters, which affect no output.
    counters = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    state = counters | dict(state)
    shapes = {key: list(getattr(value, "shape", ["no tensor"])) for key, value in state.items()}
    errors_by_kind = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "wrong shape": [
            f"{key} is {shapes[key]}, not {list(value.shape)}"
            for key, value in expected.items()
            if key in state and shapes[key] != list(value.shape)
        ],
    }
    if lines := [f"{kind}: {format_truncated_list(keys)}" for kind, keys in errors_by_kind.items() if keys]:
        raise UserError("\n  ".join([mismatch_message, *lines]))
    module.load_state_dict({key: state[to_stored_key(key)] for key in module_state})


def create_key_renamer(new_prefixes: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that replaces a key's leading module path by its first match in `new_prefixes`."""

    def rename_key(key: str) -> str:
        for old_prefix, new_prefix in new_prefixes.items():
            if key.startswith(f"{old_prefix}."):
                return new_prefix + key.removeprefix(old_prefix)
        return key

    return rename_key
