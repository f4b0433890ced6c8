"""The commands that describe and validate a data set."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import robustseg
from robustseg.cli.help import format_epilog
from robustseg.cli.options import (
    DATA_HELP,
    OverwriteOption,
)

commands = typer.Typer()


@commands.command("init", epilog=format_epilog("init streets"))
def init_dataset(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", description="The directory with the images and labels.")
    ],
) -> None:
    """Generate a dataset.yaml for a directory of images and labels."""
    print(robustseg.init(directory))
    print(f"Then run: robustseg check {shlex.quote(str(directory))}")


@commands.command("check", epilog=format_epilog("check streets --out overlays.jpg"))
def check_dataset(
    data: Annotated[Path, typer.Argument(metavar="DATA", description=DATA_HELP)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", description="The grid of overlays, a .jpg or .png.")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Show a data set's class balance and sizes, and list its errors and warnings."""
    result = robustseg.check(data, out, overwrite=overwrite)
    print(result)
    if result.errors:
        raise typer.Exit(1)
