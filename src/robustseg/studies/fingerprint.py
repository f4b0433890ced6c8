"""Content hashes that name a study's run directories and score files.

The hashed values are a stored format: any change to them makes existing studies retrain their runs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robustseg.config.auto_values import DEFAULT_MINUTES
from robustseg.config.schema import DISTILLATION_PATH_KEYS, RUNTIME_KEYS, WEIGHTS_KEYWORDS, UserConfig
from robustseg.data.dataset import Dataset
from robustseg.data.hashing import hash_file
from robustseg.data.scan import ScannedSample
from robustseg.formats.provenance import hash_json
from robustseg.training.manifest import list_input_files

_DIGEST_LENGTH = 10
# Keys that stored digests predate, with the value that changes no run. That value is not hashed.
_DISABLED_SETTINGS = {
    "rotation": 0,
    "vertical_flip": False,
    "transforms": {},
    "pseudo_label_weight": 1,
    "class_mix": 0.5,
    "ema_horizon": 0.5,
}


def get_variant_directory_name(
    config: UserConfig, nominal_settings: Mapping[str, Any], content_hashes: Sequence[str]
) -> str:
    """Return `BACKBONE-METHOD-DIGEST`, with a digest of everything that determines the runs of `config`.

    `nominal_settings` are all its resolved settings, defaults included. Data, code and weights files enter
    through `content_hashes`, and their paths are excluded, so that moving them keeps the name.
    """
    excluded_keys = RUNTIME_KEYS | {"seed"}
    excluded_keys |= {
        key for key, value in _DISABLED_SETTINGS.items() if nominal_settings.get(key, value) == value
    }
    settings = {key: value for key, value in nominal_settings.items() if key not in excluded_keys}
    settings["minutes"] = config.minutes
    settings["max_minutes"] = None if config.minutes or config.is_set("steps") else DEFAULT_MINUTES
    settings["objectives"] = [
        (_strip_directory(import_path), arguments) for import_path, arguments in config.objectives.items()
    ]
    if config.transforms:
        settings["transforms"] = [
            (_strip_directory(path), arguments) for path, arguments in config.transforms.items()
        ]
    settings["twin"] = _strip_directory(settings.get("twin") or "")
    settings |= {key: bool(settings[key]) for key in DISTILLATION_PATH_KEYS}
    if config.weights not in WEIGHTS_KEYWORDS and Path(config.weights).expanduser().exists():
        settings["weights"] = True
    return f"{config.backbone}-{config.method}-{compute_digest([settings, content_hashes])}"


def hash_input_files(config: UserConfig) -> dict[Path, str]:
    """Return the SHA-256 of each code, weights and unlabelled image file that `config` refers to."""
    return {path: hash_file(path) for path in list_input_files(config)}


def hash_dataset(dataset: Dataset, samples: Sequence[ScannedSample]) -> str:
    """Return a digest of the settings of `dataset`, and of the images and masks of its `samples`."""
    sample_hashes = [(sample.stats.image_hash, sample.stats.mask_hash) for sample in samples]
    input_settings = dataset.config.model_dump(include={"bands", "intensity_range"}, exclude_none=True)
    optional_settings = filter(None, [dataset.config.sampling_weight, input_settings])
    return compute_digest([dataset.serialize_label_mapping(), sample_hashes, *optional_settings])


def compute_digest(content: object) -> str:
    """Return a short hexadecimal hash of the JSON-serialisable `content`."""
    return hash_json(content)[:_DIGEST_LENGTH]


def _strip_directory(import_path: str) -> str:
    """Return `file.py:Name` for `directory/file.py:Name`, and any other value unchanged."""
    return Path(import_path).name
