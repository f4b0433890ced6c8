"""The commands that run a model on files, or export it."""

from pathlib import Path
from typing import Annotated

import typer

import robustseg
from robustseg.cli.help import format_epilog
from robustseg.cli.options import (
    HeadOption,
    InputsArgument,
    LoadOptions,
    ModelArgument,
    ModelOrExportArgument,
    OverwriteOption,
    ResizeOption,
    TargetsOption,
    expand_load_options,
)
from robustseg.cli.validation import (
    validate_data,
    validate_minimum,
    validate_with,
)

commands = typer.Typer()


@commands.command("predict", epilog=format_epilog("predict runs/first photos drive.mp4 --out predictions"))
@expand_load_options
def predict_masks(
    model: ModelOrExportArgument,
    inputs: InputsArgument,
    out: Annotated[
        Path, typer.Option(metavar="DIR", description="Output directory for masks/ and overlays/.")
    ],
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="NAME",
            description="Also write cityscapes, coco, geotiff, labelme, yolo, cvat or label-studio.",
            callback=validate_with("robustseg.inference.writers:get_format_factory"),
        ),
    ] = None,
    confidence: Annotated[
        bool, typer.Option("--confidence", description="Also write confidence maps.")
    ] = False,
    drift: Annotated[
        bool, typer.Option("--drift", description="Also write each frame's drift score.")
    ] = False,
    quality: Annotated[
        bool, typer.Option("--quality", description="Also write each frame's label-free quality score.")
    ] = False,
    overwrite: OverwriteOption = False,
    *,
    load_options: LoadOptions,
) -> None:
    """Write masks and overlays for images and videos."""
    mask_paths = robustseg.predict(
        load_options.apply_to(model),
        inputs,
        out,
        formats=formats or (),
        confidence=confidence,
        drift=drift,
        quality=quality,
        overwrite=overwrite,
    )
    print(f"Wrote masks and overlays to {out} (files read: {len(mask_paths):,}).")


@commands.command(
    "export",
    epilog=format_epilog(
        "export runs/edge --out edge.onnx", "export runs/edge --out edge-int8.onnx --int8 --data streets"
    ),
)
def export_model(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", description="The file to write.")],
    int8: Annotated[
        bool, typer.Option("--int8", description="Quantise to INT8, and report the change in accuracy.")
    ] = False,
    float16: Annotated[
        bool, typer.Option("--float16", description="Store the network in float16, for a GPU.")
    ] = False,
    size: Annotated[
        str | None,
        typer.Option(metavar="WxH", description="Write a static graph for one image of this size."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DATA", description="Source data for INT8 calibration.", callback=validate_data),
    ] = None,
    targets: TargetsOption = None,
    limit: Annotated[
        int,
        typer.Option(
            metavar="N",
            description="Images to evaluate per corruption.",
            callback=validate_minimum("limit", 1),
        ),
    ] = 25,
    resize: ResizeOption = None,
    head: HeadOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a model as one ONNX file, which runs without torch."""
    print(
        robustseg.export(
            robustseg.load(model, "cpu", head=head) if head else model,
            out,
            int8=int8,
            float16=float16,
            size=size,
            data=data,
            targets=targets or (),
            limit=limit,
            resize=resize,
            overwrite=overwrite,
        )
    )
