"""Resolving a DATA argument to a dataset config."""

import os
from pathlib import Path

from robustseg.data.benchmarks import build_benchmark_config, detect_benchmark
from robustseg.data.resolved import ResolvedDataset
from robustseg.data.schema import DATASET_CONFIG_FILENAME, DatasetConfig, is_list_file
from robustseg.errors import UserError
from robustseg.formats.paths import PathLike
from robustseg.formats.validation import validate_content
from robustseg.formats.yaml_files import read_yaml


def resolve_dataset(data: PathLike) -> ResolvedDataset:
    """Return the config and root directory of `data`.

    `data` is a YAML file, a directory with a `dataset.yaml`, or a benchmark's directory. A benchmark may be
    followed by `:variant`.
    """
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"Expected the path of a data set; got {type(data).__name__}. Only training takes objects."
        )
    path, variant = Path(data), ""
    if not path.exists() and ":" in path.name:
        name, _, variant = path.name.rpartition(":")
        path = path.parent / name
    if not path.exists():
        raise UserError(
            f"{data} does not exist. Pass a directory with a {DATASET_CONFIG_FILENAME}, or with a benchmark."
        )
    config_path = path / DATASET_CONFIG_FILENAME if path.is_dir() else path
    if config_path.is_file():
        content = read_yaml(config_path)
        root = config_path.parent / Path(str(content.get("root", ".")).replace("\\", "/")).expanduser()
    elif benchmark := detect_benchmark(path):
        config_path, content, root = path, {"benchmark": benchmark}, path
    else:
        raise UserError(
            f"{path} has no {DATASET_CONFIG_FILENAME} and is not a known benchmark. "
            f"Generate the file with: robustseg init {path}"
        )
    split_directories: dict[str, str] = {}
    if "benchmark" in content:
        configured = str(content["benchmark"])
        benchmark = f"{configured.partition(':')[0]}:{variant}" if variant else configured
        defaults = build_benchmark_config(benchmark, root)
        split_directories = {
            split: value for split, value in defaults.get("splits", {}).items() if not is_list_file(value)
        }
        content = defaults | content | {"benchmark": benchmark}
    elif variant:
        raise UserError(f"{data} does not exist, and {path} is not a benchmark with a variant ':{variant}'.")
    config = validate_content(DatasetConfig, content, config_path)
    return ResolvedDataset(config, root, config_path, split_directories)
