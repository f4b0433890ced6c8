"""Models on the Hugging Face Hub, addressed as `hf://user/model[@revision][/path]`."""

import re
from pathlib import Path

from robustseg.errors import UserError
from robustseg.formats.paths import PathLike

# `Path` reduces the two slashes to one.
_HUB_PREFIX_REGEX = re.compile(r"hf:[/\\]+")
_LOCATION_REGEX = re.compile(r"(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<subpath>.*))?")
_MODEL_PATTERNS = ("model.json", "model.safetensors", "model/model.json", "model/model.safetensors")


def is_hub_path(path: PathLike) -> bool:
    """Return whether `path` names a model on the Hub."""
    return bool(_HUB_PREFIX_REGEX.match(str(path)))


def download_if_on_hub(path: PathLike) -> Path:
    """Return `path` or, for a model or an ONNX file on the Hub, its copy in the Hub's cache.

    Only the files that loading reads are downloaded.
    """
    if not is_hub_path(path):
        return Path(path)
    location = _HUB_PREFIX_REGEX.sub("", str(path), count=1).replace("\\", "/").rstrip("/")
    if not (match := _LOCATION_REGEX.fullmatch(location)) or ".." in location.split("/"):
        raise UserError(
            f"hf://{location} is not a model on the Hub. Write hf://user/model[@revision][/path]."
        )
    from huggingface_hub import snapshot_download  # Slow to import.

    subpath = match["subpath"] or ""
    patterns = (
        [subpath]
        if subpath.endswith(".onnx")
        else [f"{subpath}/{name}".lstrip("/") for name in _MODEL_PATTERNS]
    )
    try:
        directory = snapshot_download(
            match["repository"], revision=match["revision"], allow_patterns=patterns
        )
    except Exception as error:  # The client has no common base class for network errors.
        raise UserError(
            f"hf://{location} could not be downloaded ({format_download_error(error)}). Check its name. "
            "For a private model, run `hf auth login`."
        ) from error
    return Path(directory, subpath)


def format_download_error(error: Exception) -> str:
    """Return the type and the message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
