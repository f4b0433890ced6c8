"""The command that selects frames to label."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import robustseg
from robustseg.cli.help import format_epilog
from robustseg.cli.options import InputsArgument, LoadOptions, ModelOrExportArgument, expand_load_options
from robustseg.cli.validation import require_path, validate_minimum, validate_with

commands = typer.Typer()


@commands.command(
    "select", epilog=format_epilog("select runs/first drive.mp4 --count 10 --out frames --format cvat")
)
@expand_load_options
def select_frames(
    model: ModelOrExportArgument,
    inputs: InputsArgument,
    count: Annotated[
        int, typer.Option(metavar="N", description="Frames to select.", callback=validate_minimum("count", 1))
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", description="A new directory, which becomes a data set.")
    ],
    strategy: Annotated[
        Literal["random", "informative"],
        typer.Option(description="random for evaluation; informative for training."),
    ] = "random",
    label_format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="NAME",
            description="The pre-labels: masks, coco, labelme, yolo, cvat or label-studio.",
            callback=validate_with("robustseg.selection.dataset_writer:require_label_format"),
        ),
    ] = "masks",
    seed: Annotated[int, typer.Option(metavar="N", description="The seed of the random strategy.")] = 0,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR",
            description="An earlier selection, whose frames are skipped.",
            callback=validate_with(require_path),
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", description="Maximum frames that informative runs the model on."),
    ] = None,
    val_share: Annotated[
        float, typer.Option(metavar="F", description="Fraction of the frames to hold out as `val`.")
    ] = 0,
    *,
    load_options: LoadOptions,
) -> None:
    """Select frames to label, and write them with pre-labels."""
    print(
        robustseg.select(
            load_options.apply_to(model),
            inputs,
            out,
            count,
            strategy,
            label_format,
            seed=seed,
            exclude=exclude or (),
            limit=limit,
            val_share=val_share,
        )
    )
