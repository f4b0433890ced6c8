"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

import robustseg
from robustseg.cli.completion import complete_recipe_names, complete_setting_keys
from robustseg.cli.validation import (
    require_model_or_export,
    require_path,
    require_valid_resize,
    split_setting,
    validate_data,
    validate_minimum,
    validate_model,
    validate_with,
)
from robustseg.errors import UserError, require_file
from robustseg.system.device_names import (
    DEVICE_NAMES,
    PRECISION_NAMES,
    validate_device_name,
    validate_precision,
)

DATA_HELP = "A directory with a dataset.yaml, such a file, or a benchmark's directory."

DataArgument = Annotated[
    list[Path], typer.Argument(metavar="DATA", description=DATA_HELP, callback=validate_data)
]
InputsArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT",
        description="Images, videos, and directories of them.",
        callback=validate_with(require_path),
    ),
]
ModelArgument = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        description="A model directory, or a run for its final model.",
        callback=validate_model,
    ),
]
ModelOrExportArgument = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        description="A model directory, a run or an exported file.",
        callback=validate_with(require_model_or_export),
    ),
]

ClassMapOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", description="Renames or merges classes.", callback=validate_with(require_file)
    ),
]
DeviceOption = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        description="auto, cpu, mps, cuda or cuda:N.",
        callback=validate_with(validate_device_name),
        autocompletion=lambda: DEVICE_NAMES,
    ),
]
DevicesOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        description="GPUs on each node; without a GPU, CPU processes.",
        callback=validate_minimum("devices", 1),
    ),
]
HeadOption = Annotated[
    str | None, typer.Option(metavar="FILE.py:CLASS", description="The code of a model's custom head.")
]
LimitOption = Annotated[
    int | None,
    typer.Option(
        metavar="N", description="Maximum images of each data set.", callback=validate_minimum("limit", 1)
    ),
]
NodesOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        description="Node count. Run this command on each.",
        callback=validate_minimum("nodes", 1),
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", description="Replace existing results.")]
PrecisionOption = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        description="auto, float32, bfloat16 or float16.",
        callback=validate_with(validate_precision),
        autocompletion=lambda: PRECISION_NAMES,
    ),
]
RecipeOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        description="A preset from `robustseg recipes`, or a YAML file.",
        autocompletion=complete_recipe_names,
    ),
]
ResizeOption = Annotated[
    str | None,
    typer.Option(
        metavar="PIXELS",
        description="Input pixel count (524288, 1024x512 or none). Default: the model's.",
        callback=validate_with(require_valid_resize),
    ),
]
RunDirectoryOption = Annotated[
    Path, typer.Option(metavar="RUN", description="The run directory. Repeating the command resumes the run.")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        description="Override a recipe key.",
        callback=validate_with(split_setting),
        autocompletion=complete_setting_keys,
    ),
]
SourceDataOption = Annotated[
    Path, typer.Option(metavar="DATA", description="The source data.", callback=validate_data)
]
TargetsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--target", metavar="DATA", description="A target domain to evaluate on.", callback=validate_data
    ),
]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keyword arguments of `robustseg.load`, as command-line options."""

    resize: ResizeOption = None
    scales: Annotated[
        str,
        typer.Option(metavar="S,S", description="Test-time augmentation: scale factors, as in 0.75,1,1.25."),
    ] = "1"
    flip: Annotated[bool, typer.Option("--flip", description="Test-time augmentation: horizontal flip.")] = (
        False
    )
    device: DeviceOption = "auto"
    precision: PrecisionOption = "auto"
    tile: Annotated[
        str | None, typer.Option(metavar="PIXELS", description="Use a sliding window above this pixel count.")
    ] = None
    runtime: Annotated[
        str, typer.Option(metavar="NAME", description="For an exported file: auto, openvino or onnxruntime.")
    ] = "auto"
    intensity_range: Annotated[
        str | None,
        typer.Option(metavar="LOW,HIGH", description="Black and white levels of images with over 8 bits."),
    ] = None
    bands: Annotated[
        str | None, typer.Option(metavar="N,N", description="The images' bands to read, from 1, as in 4,3,2.")
    ] = None
    head: HeadOption = None

    def apply_to(self, path: Path) -> robustseg.Model | Path:
        """Return the model at `path`, loaded with these options, or `path` itself if all are defaults.

        A public function validates its other arguments before it loads a path, which imports torch.
        """
        return path if self == LoadOptions() else robustseg.load(path, **asdict(self))


def expand_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with its `load_options` parameter replaced by one option per field of `LoadOptions`.

    typer reads options from a function's signature, and has no groups of options that commands can share.
    """
    load_parameters = inspect.signature(LoadOptions).parameters
    parameters = {**inspect.signature(command).parameters, **load_parameters}
    del parameters["load_options"]

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        load_options = LoadOptions(**{name: arguments.pop(name) for name in load_parameters})
        command(**arguments, load_options=load_options)

    run_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run_command


def get_unlabelled_directory(directories: list[Path] | None) -> Path | None:
    """Return the only entry of `directories`, the values of `--unlabelled`, or None if there is none.

    The option is declared as a list, because typer would otherwise keep the last value and drop the others.
    """
    if directories and len(directories) > 1:
        raise UserError(
            f"--unlabelled takes one video or one directory; got {len(directories)}. "
            "Give a common parent directory."
        )
    return directories[0] if directories else None


def parse_settings(settings: list[str] | None) -> dict[str, str]:
    """Return the KEY=VALUE strings in `settings`, the values of `--set`, as a dictionary."""
    return dict(map(split_setting, settings or ()))
