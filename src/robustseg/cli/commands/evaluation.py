"""The commands that score models on labelled data."""

from pathlib import Path
from typing import Annotated

import typer

import robustseg
from robustseg.cli.help import format_epilog
from robustseg.cli.options import (
    ClassMapOption,
    DataArgument,
    DeviceOption,
    DevicesOption,
    HeadOption,
    LimitOption,
    LoadOptions,
    OverwriteOption,
    PrecisionOption,
    SourceDataOption,
    TargetsOption,
    expand_load_options,
    get_unlabelled_directory,
)
from robustseg.cli.validation import (
    require_model_or_export,
    require_path,
    validate_minimum,
    validate_with,
)
from robustseg.errors import UserError
from robustseg.system.launch_env import get_distributed_env

commands = typer.Typer()


def _require_model_or_directory(path: Path) -> None:
    if not path.is_dir():
        require_model_or_export(path)


@commands.command(
    "evaluate",
    epilog=format_epilog(
        "evaluate runs/first streets dusk --json scores.json",
        "evaluate other-tool/masks dusk --boundary --per-image images.csv",
    ),
)
@expand_load_options
def evaluate_model(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            description="A model directory, a run, an exported file, or a directory of predicted masks.",
            callback=validate_with(_require_model_or_directory),
        ),
    ],
    data: DataArgument,
    split: Annotated[
        str, typer.Option(metavar="NAME", description="The split to evaluate, or `all`.")
    ] = "val",
    class_map: ClassMapOption = None,
    protocol: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            description="whole, or paper, which crops Mapillary.",
            callback=validate_with("robustseg.evaluation.protocols:validate_protocol"),
        ),
    ] = "whole",
    limit: LimitOption = None,
    exclude_trained_on: Annotated[
        str | None,
        typer.Option(
            metavar="labelled|all",
            description="Skip the model's labelled training images, or also the unlabelled ones.",
            callback=validate_with("robustseg.evaluation.training_overlap:validate_exclusion"),
        ),
    ] = None,
    mask_values: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE",
            description="For predicted masks: auto, indices, labels, colours, binary, or a label map.",
        ),
    ] = "auto",
    boundary: Annotated[
        bool, typer.Option("--boundary", description="Also compute the boundary F1 and HD95.")
    ] = False,
    devices: DevicesOption = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", description="Also write the result as JSON.")
    ] = None,
    per_image: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", description="Also write each image's metrics as CSV.")
    ] = None,
    overwrite: OverwriteOption = False,
    *,
    load_options: LoadOptions,
) -> None:
    """Score a model or predicted masks: IoU, Dice, precision and recall."""
    from robustseg.evaluation.mask_directory import is_mask_directory

    if load_options != LoadOptions() and is_mask_directory(model):
        raise UserError(
            f"{model} is a directory of predicted masks, so no model runs. "
            "Remove the inference options, such as --resize and --device."
        )
    result = robustseg.evaluate(
        load_options.apply_to(model),
        data,
        split=split,
        class_map=class_map,
        protocol=protocol,
        limit=limit,
        exclude_trained_on=exclude_trained_on,
        mask_values=mask_values,
        boundary=boundary,
        devices=devices,
        json=json,
        per_image=per_image,
        overwrite=overwrite,
    )
    if devices == 1 or get_distributed_env().rank == 0:
        print(result)


@commands.command(
    "report", epilog=format_epilog("report runs/first --data streets --target dusk --out report")
)
def write_report(
    models: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL",
            description="Model directories, runs or exported files.",
            callback=validate_with(require_model_or_export),
        ),
    ],
    data: SourceDataOption,
    out: Annotated[
        Path, typer.Option(metavar="DIR", description="Output directory for index.html and report.json.")
    ],
    targets: TargetsOption = None,
    unlabelled: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            description="Unlabelled images or video, for drift and quality.",
            callback=validate_with(require_path),
        ),
    ] = None,
    class_map: ClassMapOption = None,
    limit: LimitOption = None,
    stress_limit: Annotated[
        int,
        typer.Option(
            metavar="N",
            description="Maximum images in the corruption benchmark.",
            callback=validate_minimum("stress_limit", 0),
        ),
    ] = 20,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    head: HeadOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write an HTML robustness report: target domains, corruptions and drift."""
    result = robustseg.report(
        [robustseg.load(model, device, precision, head=head) for model in models],
        data,
        out,
        targets=targets or (),
        unlabelled=get_unlabelled_directory(unlabelled),
        class_map=class_map,
        limit=limit,
        stress_limit=stress_limit,
        overwrite=overwrite,
    )
    for model in result.models:
        print(f"{model.name}:", *(f"- {sentence}" for sentence in model.summary), sep="\n")
    print(f"Wrote {out / 'index.html'}.")
