"""`run.json`: the explicit settings and the data fingerprints that identify a run."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, field_validator

from robustseg.config.loader import load_user_config
from robustseg.config.schema import (
    AUTOMATIC_KEYS,
    DISTILLATION_PATH_KEYS,
    RUNTIME_KEYS,
    WEIGHTS_KEYWORDS,
    UserConfig,
)
from robustseg.config.sections import TrainConfig
from robustseg.data.hashing import hash_file, hash_file_cached
from robustseg.data.scan import ScannedSample
from robustseg.dataloading.pooling import PooledDataset, ScannedSource
from robustseg.errors import format_truncated_list
from robustseg.formats.bands import describe_bands
from robustseg.formats.intensity import IntensityRange
from robustseg.formats.masks import IGNORE_INDEX
from robustseg.formats.metadata import FORMAT_VERSION, RUN_FILE, WEIGHTS_FILE, find_model_directory
from robustseg.objectives.custom_head import find_head_files
from robustseg.objectives.user_code import find_code_files
from robustseg.training.distillation_inputs import list_distillation_files

_HASH_DIGITS = 16


class SourceFingerprint(BaseModel):
    """The content of one source data set, independent of its path and its file names."""

    name: str  # For messages. A run resumes after a source is renamed.
    classes: list[str]
    values: dict[str, int]  # Class index by mask value. The key "rest" means that other values are ignored.
    train: list[str]  # For each sample, the SHA-256 prefixes of its image and of its annotation.
    val: list[str]
    sampling_weight: float | None = None  # As its dataset config sets it.

    @classmethod
    def from_source(cls, source: ScannedSource) -> Self:
        """Return the fingerprint of `source`."""
        label_mapping = source.dataset.label_mapping
        values = {str(value): index for value, index in label_mapping.indices.items()}
        return cls(
            name=source.dataset.name,
            classes=label_mapping.classes,
            values=values | ({"rest": IGNORE_INDEX} if label_mapping.ignores_unlisted else {}),
            train=[_get_sample_fingerprint(scanned) for scanned in source.train],
            val=[_get_sample_fingerprint(scanned) for scanned in source.val],
            sampling_weight=source.dataset.config.sampling_weight,
        )


class RunManifest(BaseModel):
    """The content of `run.json`. The `iter_*_differences` methods describe why a run cannot resume."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # The result of `get_identifying_settings`.
    recipe: dict[str, Any]  # The resolved config.
    sources: list[SourceFingerprint]
    bands: list[int] | None = None
    intensity_ranges: list[IntensityRange] = []
    splits_rasters: bool = False  # Version 0.1.0 read every image whole.
    sampling_weights: list[float] | None = None  # Resolved, by source. None samples them as one data set.
    code_hashes: dict[str, str] = {}  # Of the files of custom objectives and transforms, by file name.

    @field_validator("recipe")
    @classmethod
    def _add_missing_keys(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """Migrate a run that predates a key. Its behaviour was that of the `paper` preset's value."""
        return load_user_config("paper").to_dict() | recipe

    @classmethod
    def from_run(cls, user_config: UserConfig, config: TrainConfig, dataset: PooledDataset) -> Self:
        """Return the manifest of a run on `dataset`, where `user_config` has resolved to `config`."""
        return cls(
            settings=get_identifying_settings(user_config),
            recipe=config.to_dict(),
            sources=[SourceFingerprint.from_source(source) for source in dataset.sources],
            bands=dataset.input_format.bands,
            intensity_ranges=dataset.input_format.intensity_ranges,
            splits_rasters=True,
            sampling_weights=dataset.sampling_weights,
            code_hashes=hash_code_files(config.user_config),
        )

    def iter_config_differences(self, user_config: UserConfig) -> Iterator[str]:
        """Yield a description of each setting in which `user_config` differs from this run.

        Only keys that either side sets explicitly count, because defaults may change between versions.
        Setting a key to the value that the run resolved is no difference.
        """
        explicit = get_identifying_settings(user_config)
        requested_values = user_config.with_method_defaults().to_dict()
        for key in sorted(explicit.keys() | self.settings.keys()):
            if key in DISTILLATION_PATH_KEYS:  # Compared by content hash.
                stored, requested = self.settings.get(key), explicit.get(key)
            elif key == "minutes":  # The resolved config has `steps` in its place.
                stored, requested = self.settings.get(key), requested_values.get(key)
            else:
                stored, requested = self.recipe.get(key), requested_values.get(key)
            # For an automatic key, `none` is a value, and so differs from leaving the key out.
            is_newly_set = key in AUTOMATIC_KEYS and key in explicit and key not in self.settings
            if stored != requested and (is_newly_set or explicit.get(key) != self.settings.get(key)):
                yield (
                    f"{_format_setting(key, stored)} in {RUN_FILE}, "
                    f"but {_format_setting(key, requested)} was requested"
                )

    def iter_data_differences(self, dataset: PooledDataset) -> Iterator[str]:
        """Yield a description of each way in which `dataset` differs from this run's data."""
        stored_names = [source.name for source in self.sources]
        names = [source.dataset.name for source in dataset.sources]
        is_reordered = names != stored_names and sorted(names) == sorted(stored_names)
        if is_reordered or len(names) != len(stored_names):
            yield f"the sources are {stored_names} in {RUN_FILE}, but {names} were requested"
            return
        for stored, source in zip(self.sources, dataset.sources, strict=True):
            current = SourceFingerprint.from_source(source)
            if stored.classes != current.classes:
                yield (
                    f"the classes of {current.name} are {stored.classes} in {RUN_FILE}, "
                    f"but {current.classes} were found"
                )
            elif changed := sorted({value for value, _ in stored.values.items() ^ current.values.items()}):
                yield f"{current.name} maps the mask values {format_truncated_list(changed)} differently"
            if len(names) > 1 and stored.sampling_weight != current.sampling_weight:
                yield (
                    f"{current.name} has {_format_setting('sampling_weight', stored.sampling_weight)} in "
                    f"{RUN_FILE}, but {_format_setting('sampling_weight', current.sampling_weight)} was found"
                )
            yield from _iter_split_differences(f"'train' split of {current.name}", stored.train, source.train)
            yield from _iter_split_differences(f"'val' split of {current.name}", stored.val, source.val)

    def iter_input_differences(self, dataset: PooledDataset) -> Iterator[str]:
        """Yield a description if the bands or the intensity ranges of `dataset` differ from this run's."""
        bands, ranges = dataset.input_format.bands, dataset.input_format.intensity_ranges
        if self.bands != bands:
            stored, current = map(describe_bands, (self.bands, bands))
            yield f"the input is {stored} in {RUN_FILE}, but the data has {current}"
        elif self.intensity_ranges not in ([], ranges):
            stored, current = map(format_truncated_list, (self.intensity_ranges, ranges))
            yield f"the intensity range is {stored} in {RUN_FILE}, but {current} was found"

    def find_edited_code(self, user_config: UserConfig) -> list[str]:
        """Return the names of the code files of `user_config` that have changed since the run started."""
        current_hashes = hash_code_files(user_config)
        return [
            name for name, digest in current_hashes.items() if self.code_hashes.get(name, digest) != digest
        ]


def get_identifying_settings(user_config: UserConfig) -> dict[str, Any]:
    """Return the explicit settings of `user_config` that affect the result, as JSON values.

    The teacher and the unlabelled images are given by content hash, so that they can be moved.
    """
    settings = user_config.model_dump(mode="json", exclude_unset=True, exclude=set(RUNTIME_KEYS))
    for key, files in list_distillation_files(user_config).items():
        digest = hashlib.sha256("".join(map(hash_file_cached, files)).encode()).hexdigest()
        settings[key] = f"SHA-256 {digest[:_HASH_DIGITS]}"
    return settings


def hash_code_files(user_config: UserConfig) -> dict[str, str]:
    """Return the hash of each file of user code that `user_config` names, by file name."""
    files = [*find_code_files(user_config.import_paths), *find_head_files(user_config.head)]
    return {file.name: hash_file(file)[:_HASH_DIGITS] for file in files}


def list_input_files(user_config: UserConfig) -> list[Path]:
    """Return the code, the local weights, the teacher and the unlabelled images that `user_config` names."""
    files = find_code_files(user_config.import_paths)
    weights = Path(user_config.weights).expanduser()
    if weights.exists() and user_config.weights not in WEIGHTS_KEYWORDS:
        files.append(find_model_directory(weights) / WEIGHTS_FILE if weights.is_dir() else weights)
    return [*files, *chain(*list_distillation_files(user_config).values())]


def _get_sample_fingerprint(scanned: ScannedSample) -> str:
    return f"{scanned.stats.image_hash[:_HASH_DIGITS]} {scanned.stats.mask_hash[:_HASH_DIGITS]}"


def _iter_split_differences(
    split_label: str, stored_fingerprints: list[str], samples: Sequence[ScannedSample]
) -> Iterator[str]:
    fingerprints = [_get_sample_fingerprint(scanned) for scanned in samples]
    known_fingerprints = set(stored_fingerprints)
    known_images = {fingerprint[:_HASH_DIGITS] for fingerprint in stored_fingerprints}
    changed_files = [
        scanned.sample.annotation if fingerprint[:_HASH_DIGITS] in known_images else scanned.sample.image
        for scanned, fingerprint in zip(samples, fingerprints, strict=True)
        if fingerprint not in known_fingerprints
    ]
    if len(stored_fingerprints) != len(fingerprints):
        yield (
            f"the {split_label} has {len(stored_fingerprints)} samples in {RUN_FILE}, "
            f"but {len(fingerprints)} were found"
        )
    elif stored_fingerprints != fingerprints and not changed_files:
        yield f"the files in the {split_label} have been renamed into another order"
    if changed_files:
        yield f"new or changed files in the {split_label}: {format_truncated_list(changed_files, 3)}"


def _format_setting(key: str, value: object) -> str:
    return f"{key}={'none' if value is None else value}"
