"""The `robustseg` program: its global options, its commands and its error handling."""

import io
import os
import sys
from typing import Annotated

import typer

from robustseg.cli.commands import datasets, evaluation, inference, research, selection, training
from robustseg.cli.help import format_epilog
from robustseg.errors import UserError, translate_import_errors, use_cli_wording

app = typer.Typer(
    description="Semantic segmentation that keeps working in domains it never saw.",
    no_args_is_help=True,
    epilog=format_epilog(
        "demo", "init streets", "train streets --out runs/first --set minutes=3", "train --help"
    ),
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (datasets, training, evaluation, inference, selection, research):
    app.add_typer(module.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print(f"robustseg {metadata.version('robustseg')}")
        raise typer.Exit


@app.callback()
def _configure_process(
    version: Annotated[
        bool,
        typer.Option(
            "--version", description="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    from robustseg.system.memory import enable_heap_tuning

    enable_heap_tuning()


def main() -> None:
    """Run the command in `sys.argv`. A `UserError` or `OSError` exits with its message and status 1."""
    # FFmpeg and OpenCV would log each invalid packet of a video. Only the CLI owns its environment.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape characters that the output encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with use_cli_wording(), translate_import_errors():
            app()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
