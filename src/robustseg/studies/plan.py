"""Expanding a study into jobs. Every config, data set and class name is validated before the first run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustseg.config.auto_values import resolve_model_and_sizes
from robustseg.config.inputs import DatasetStats, DeviceInfo
from robustseg.config.loader import merge_settings
from robustseg.config.resolve import get_nominal_settings, pin_capacity_settings
from robustseg.config.schema import UserConfig
from robustseg.data.dataset import Dataset
from robustseg.data.scan import scan_splits
from robustseg.dataloading.pooling import scan_datasets
from robustseg.errors import (
    UserError,
    combine_errors,
    format_argument,
    format_truncated_list,
    select_wording,
    suggest_choice,
)
from robustseg.evaluation.datasets import match_classes
from robustseg.evaluation.protocols import get_transform_name
from robustseg.formats.metadata import read_versioned_json
from robustseg.formats.paths import PathLike, ensure_list
from robustseg.formats.validation import parse_list, validate_content
from robustseg.studies.fingerprint import (
    compute_digest,
    get_variant_directory_name,
    hash_dataset,
    hash_input_files,
)
from robustseg.studies.hardware_profile import HardwareProfile
from robustseg.studies.schema import Study, load_study
from robustseg.studies.variants import load_variant_configs
from robustseg.system.device import DeviceContext
from robustseg.system.threads import count_usable_cores

DatasetPaths = Mapping[str, PathLike] | Sequence[PathLike] | PathLike

_DRY_RUN_SETTINGS = {"steps": 4, "batch_size": 2, "crop": 64}
_DRY_RUN_IMAGE_COUNT = 4
_MAX_FILENAME_PREFIX_LENGTH = 60


@dataclass(frozen=True)
class TargetDomain:
    """A data set on which every run is evaluated."""

    name: str
    path: str
    is_source: bool  # True if it has an image in common with the source data sets.
    fingerprint: str  # Of its files and of the evaluation settings.


@dataclass(frozen=True)
class Job:
    """The training and evaluation of one variant with one seed."""

    variant: str
    seed: int
    config: UserConfig
    input_file_hashes: Mapping[Path, str]  # At the time of planning.
    run_directory: Path  # Content-addressed, so studies with the same output directory share equal runs.

    def get_score_path(self, domain: TargetDomain) -> Path:
        """Return the path of the JSON file that stores this job's evaluation on `domain`."""
        prefix = re.sub(r"[^\w-]+", "_", domain.name)[:_MAX_FILENAME_PREFIX_LENGTH]
        return self.run_directory / "scores" / f"{prefix}-{self.config.precision}-{domain.fingerprint}.json"


class StudyPlan:
    """The `jobs` and `domains` of the study at `study_path`, with runs under `output_directory`.

    `dataset_paths` locates the data sets that the study names. `overrides` are applied to every variant.
    """

    def __init__(
        self,
        study_path: PathLike,
        output_directory: Path,
        *,
        dataset_paths: DatasetPaths = (),
        is_dry_run: bool = False,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        study, base_directory = load_study(study_path)
        self.overrides = merge_settings(_DRY_RUN_SETTINGS if is_dry_run else {}, overrides or {})
        if "seed" in self.overrides:
            seeds = parse_list(self.overrides.pop("seed"))
            study = validate_content(
                Study,
                study.model_dump() | {"seeds": seeds},
                select_wording(cli="--set seed", python="`seed`"),
            )
        self.study, self.is_dry_run = study, is_dry_run
        self.name = Path(study_path).stem + ("-trial" if is_dry_run else "")
        self.seeds = study.seeds[:1] if is_dry_run else study.seeds
        self.limit = _DRY_RUN_IMAGE_COUNT if is_dry_run else study.limit
        self._output_directory = output_directory
        self._profile_path = output_directory / f"{self.name}.hardware.json"
        paths = _resolve_dataset_paths(study, base_directory, dataset_paths)  # Before weights are downloaded.
        self._configs = load_variant_configs(study, study_path, base_directory, self.overrides)

        self.source_paths = [paths[name] for name in study.source]
        self._source_data = scan_datasets([Dataset(path) for path in self.source_paths])
        self._dataset_stats = DatasetStats.from_dataset(self._source_data, count_usable_cores())
        targets = {name: Dataset(paths[name]) for name in study.targets}
        class_map_path = base_directory / study.class_map if study.class_map else None
        self.class_map = match_classes(self._source_data.classes, list(targets.values()), class_map_path)
        display_names = _get_target_display_names(targets)
        self.domains = [
            self._scan_target(display_names[name], paths[name], targets[name]) for name in targets
        ]

        self._input_file_hashes = {
            variant: hash_input_files(config) for variant, config in self._configs.items()
        }
        self.jobs = self._build_jobs(self._get_profile(process_count=1))

    def pin_hardware(self, process_count: int) -> None:
        """Store this machine's profile with `process_count` unless one exists, and rebuild `jobs`."""
        self._get_profile(process_count).write_unless_exists(self._profile_path)
        # The profile is read back, because another shard may have written its own first.
        profile = self._get_profile(process_count)
        self.jobs, capacity = self._build_jobs(profile), profile.to_capacity()
        # A job's `resize` and `head` are explicit, so its run cannot give the reasons for automatic values.
        for config in self._configs.values():
            if not (config.is_set("resize") and config.is_set("head")):
                resolve_model_and_sizes(config, self._dataset_stats, capacity, log_reasons=True)

    def _get_profile(self, process_count: int) -> HardwareProfile:
        if self._profile_path.exists():
            return read_versioned_json(HardwareProfile, self._profile_path)
        config = next(iter(self._configs.values()))
        device_info = DeviceInfo.from_context(
            DeviceContext.select_device(config.device, config.precision), process_count
        )
        return HardwareProfile(
            nominal_flops=device_info.flops,
            device_memory=device_info.device_memory,
            process_count=process_count,
        )

    def _build_jobs(self, profile: HardwareProfile) -> list[Job]:
        dataset_stats, capacity = self._dataset_stats, profile.to_capacity()
        source_hashes = [
            hash_dataset(source.dataset, source.train + source.val) for source in self._source_data.sources
        ]
        variants = []
        for variant, user_config in self._configs.items():
            config = pin_capacity_settings(user_config, dataset_stats, capacity)
            directory_name = get_variant_directory_name(
                config,
                get_nominal_settings(config, dataset_stats, capacity),
                [*source_hashes, *self._input_file_hashes[variant].values()],
            )
            variants.append((variant, config, self._output_directory / "runs" / directory_name))
        return [
            Job(variant, seed, config, self._input_file_hashes[variant], directory / f"seed-{seed}")
            for seed in self.seeds
            for variant, config, directory in variants
        ]

    def _scan_target(self, name: str, path: str, dataset: Dataset) -> TargetDomain:
        splits, errors = scan_splits(dataset, {"val": dataset.list_samples("val")}, count_usable_cores())
        if errors:
            raise combine_errors(errors)
        samples = splits["val"]
        transform_name = get_transform_name(self.study.protocol, dataset)
        fingerprint = compute_digest(
            [hash_dataset(dataset, samples), transform_name, self.class_map, self.limit]
        )
        source_samples = self._source_data.train + self._source_data.val
        source_image_hashes = {sample.stats.image_hash for sample in source_samples}
        is_source = any(sample.stats.image_hash in source_image_hashes for sample in samples)
        return TargetDomain(name, path, is_source, fingerprint)


def _resolve_dataset_paths(study: Study, base_directory: Path, dataset_paths: DatasetPaths) -> dict[str, str]:
    """Return the path of each data set of `study`: from `dataset_paths`, or else under `base_directory`."""
    names = dict.fromkeys([*study.source, *study.targets])
    explicit_paths = (
        dataset_paths
        if isinstance(dataset_paths, Mapping)
        else dict(map(_parse_named_path, ensure_list(dataset_paths)))
    )
    for name in explicit_paths:
        if name not in names:
            raise UserError(
                f"The study has no data set named '{name}'. {suggest_choice(name, names)} Use "
                f"{format_argument('data', 'NAME=DIR')}."
            )
    paths = {
        name: str(explicit_paths.get(name) or base_directory / Path(name).expanduser()) for name in names
    }
    missing_names = [
        name for name in names if name not in explicit_paths and not _is_existing_path(paths[name])
    ]
    if missing_names:
        raise UserError(
            f"The study needs {format_truncated_list(missing_names)}. Pass each path as in "
            f"{format_argument('data', f'{missing_names[0]}=DIR')}."
        )
    return paths


def _parse_named_path(argument: PathLike) -> tuple[str, PathLike]:
    """Return `(NAME, PATH)` for `NAME=PATH`. For a plain path, the name is that of its data set."""
    name, separator, path = str(argument).partition("=")
    return (name, path) if separator and not Path(argument).exists() else (Dataset(argument).name, argument)


def _is_existing_path(dataset_path: str) -> bool:
    """Return whether `dataset_path` exists, with or without a subset suffix such as `:night`."""
    return Path(dataset_path).exists() or Path(dataset_path.rpartition(":")[0] or dataset_path).exists()


def _get_target_display_names(targets: Mapping[str, Dataset]) -> dict[str, str]:
    """Return a distinct column name, never an absolute path, for each key of `targets`."""
    display_names = {name: dataset.name if "/" in name else name for name, dataset in targets.items()}
    if len(set(display_names.values())) == len(display_names):
        return display_names
    return {
        name: f"{display_names[name]} ({number})" if Path(name).is_absolute() else name
        for number, name in enumerate(targets, 1)
    }
