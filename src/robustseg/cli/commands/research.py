"""The commands that reproduce the paper's tables and figures, and import its checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import robustseg
from robustseg.cli.help import format_epilog
from robustseg.cli.options import (
    DeviceOption,
    DevicesOption,
    ModelArgument,
    OverwriteOption,
    PrecisionOption,
    SettingsOption,
    SourceDataOption,
    parse_settings,
)
from robustseg.cli.validation import (
    validate_data,
    validate_minimum,
    validate_model,
    validate_with,
)
from robustseg.errors import UserError, require_file

commands = typer.Typer()


@commands.command("compare", epilog=format_epilog("compare study.yaml --out runs/study"))
def run_study(
    study: Annotated[
        str,
        typer.Argument(
            metavar="STUDY",
            description="A YAML file, or table1 to 4 or 7 to 9.",
            callback=validate_with("robustseg.studies.schema:load_study"),
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", description="Output directory. Repeating the command resumes the study."),
    ],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]DIR", description="The path of one of the study's data sets."),
    ] = None,
    settings: SettingsOption = None,
    trial: Annotated[
        bool, typer.Option("--trial", description="Dry run with a few steps and images.")
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="i/n",
            description="Run only shard i of n.",
            callback=validate_with("robustseg.studies.shards:Shard.from_string"),
        ),
    ] = None,
    devices: DevicesOption = None,
) -> None:
    """Train recipes with several seeds, and evaluate them on several domains."""
    result = robustseg.compare(
        study, out, data=data or (), shard=shard, trial=trial, devices=devices, **parse_settings(settings)
    )
    print(replace(result, failures=[]))  # The error below lists the failures.
    print(f"Tables and a plot: {out / result.name}.md, .csv, .tex and .png")
    if result.failures:
        raise UserError(
            "\n  ".join(["Not every run finished. Repeat the command to retry them.", *result.failures])
        )


@commands.command("cost", epilog=format_epilog("cost --size 1024x512 --method baseline --method isw"))
def measure_cost(
    backbone: Annotated[str, typer.Option(metavar="NAME")] = "resnet50",
    size: Annotated[
        str,
        typer.Option(
            metavar="WxH",
            description="The image size.",
            callback=validate_with("robustseg.analysis.cost_arguments:parse_image_size"),
        ),
    ] = "2048x1024",
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="NAME",
            description="A method to measure. Default: all.",
            callback=validate_with("robustseg.analysis.cost_arguments:validate_method"),
        ),
    ] = None,
    head: Annotated[
        str | None, typer.Option(metavar="NAME", description="light, for a hierarchical timm backbone.")
    ] = None,
    rounds: Annotated[
        int,
        typer.Option(
            metavar="N", description="Timed passes per method.", callback=validate_minimum("rounds", 1)
        ),
    ] = 5,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Measure each method's parameters, MACs and latency: the paper's Table 6."""
    costs = robustseg.cost(
        backbone, size, methods, head=head, device=device, precision=precision, rounds=rounds
    )
    print(costs)


@commands.command(
    "explain", epilog=format_epilog("explain runs/isw --baseline runs/base --data streets --out figures")
)
def explain_model(
    model: ModelArgument,
    data: SourceDataOption,
    out: Annotated[Path, typer.Option(metavar="DIR", description="Output directory for the figures.")],
    baselines: Annotated[
        list[Path] | None,
        typer.Option(
            "--baseline", metavar="MODEL", description="A model to compare with.", callback=validate_model
        ),
    ] = None,
    targets: Annotated[
        list[Path] | None,
        typer.Option(
            "--target", metavar="DATA", description="A target domain to include.", callback=validate_data
        ),
    ] = None,
    decoder_steps: Annotated[
        int, typer.Option(metavar="N", description="Training steps of the image decoder.")
    ] = 400,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Plot the paper's analyses of a model's covariances and features."""
    figure_paths = robustseg.explain(
        model,
        data,
        out,
        baselines=baselines or (),
        targets=targets or (),
        decoder_steps=decoder_steps,
        device=device,
        overwrite=overwrite,
    )
    print(*figure_paths, sep="\n")


@commands.command("import", epilog=format_epilog("import last_gtav_epoch_51.pth --out models/isw"))
def import_checkpoint(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT.pth", callback=validate_with(require_file))
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", description="The model directory to create.")],
    arch: Annotated[
        str | None, typer.Option(description="The training --arch, if the checkpoint lacks it.")
    ] = None,
    wt_layer: Annotated[
        str | None, typer.Option(description="The seven --wt_layer codes, as in 0022200.")
    ] = None,
) -> None:
    """Convert a RobustNet checkpoint into a model directory."""
    print(f"Wrote {robustseg.import_checkpoint(checkpoint, out, arch=arch, wt_layer=wt_layer)}.")
