"""The commands that train models, and the one that shows their recipes."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import robustseg
from robustseg.cli.completion import complete_recipe_names
from robustseg.cli.help import TRAINING_SETTINGS, format_epilog
from robustseg.cli.options import (
    DataArgument,
    DevicesOption,
    HeadOption,
    ModelArgument,
    NodesOption,
    RecipeOption,
    RunDirectoryOption,
    SettingsOption,
    get_unlabelled_directory,
    parse_settings,
)
from robustseg.cli.validation import (
    require_path,
    require_valid_settings,
    validate_model,
    validate_with,
)
from robustseg.errors import UserError

commands = typer.Typer()

_UNLABELLED_OPTION = typer.Option(
    metavar="PATH",
    description="Images or video of the new domain, to pseudo-label (domain adaptation).",
    callback=validate_with(require_path),
)
_DISTILLATION_SETTINGS = {
    **{key: text for key, text in TRAINING_SETTINGS.items() if not key.startswith(("backbone=", "method="))},
    "backbone=NAME": "The student's timm model.",
    "teacher_weight=3": "Weight of the loss on the teacher's predictions.",
    "unlabelled_share=0.4": "Fraction of the samples from --unlabelled.",
}


@commands.command(
    "train",
    epilog=format_epilog(
        "train streets --out runs/first --set minutes=3",
        "train streets yard --out runs/isw --recipe paper",
        settings=TRAINING_SETTINGS,
    ),
)
def train_model(
    data: DataArgument,
    out: RunDirectoryOption,
    recipe: RecipeOption = None,
    settings: SettingsOption = None,
    devices: DevicesOption = None,
    nodes: NodesOption = None,
) -> None:
    """Train a model on one or more pooled data sets."""
    start_time = time.time()  # Importing torch counts against `minutes`.
    overrides: dict[str, Any] = parse_settings(settings)
    require_valid_settings(recipe, overrides)
    robustseg.train(data, out, recipe, devices=devices, nodes=nodes, since=start_time, **overrides)


@commands.command(
    "distill",
    epilog=format_epilog(
        "distill runs/first streets --out runs/edge --set minutes=10", settings=_DISTILLATION_SETTINGS
    ),
)
def distill_model(
    teacher: Annotated[
        Path,
        typer.Argument(
            metavar="TEACHER", description="The teacher's model directory or run.", callback=validate_model
        ),
    ],
    data: DataArgument,
    out: RunDirectoryOption,
    recipe: RecipeOption = "edge",
    unlabelled: Annotated[list[Path] | None, _UNLABELLED_OPTION] = None,
    head: HeadOption = None,
    settings: SettingsOption = None,
    devices: DevicesOption = None,
    nodes: NodesOption = None,
) -> None:
    """Distil a teacher model into a small student."""
    start_time = time.time()
    overrides = parse_settings(settings)
    for key in overrides.keys() & {"teacher", "unlabelled"}:
        raise UserError(f"`distill` takes the {key} as an argument. Remove --set {key}=.")
    unlabelled_directory = get_unlabelled_directory(unlabelled)
    require_valid_settings(recipe, overrides | {"teacher": str(teacher)})
    robustseg.distill(
        robustseg.load(teacher, "cpu", head=head) if head else teacher,
        data,
        out,
        recipe,
        unlabelled=unlabelled_directory,
        devices=devices,
        nodes=nodes,
        since=start_time,
        **overrides,
    )


@commands.command(
    "adapt",
    epilog=format_epilog(
        "adapt runs/first streets --unlabelled drive.mp4 --out runs/adapted --set minutes=6"
    ),
)
def adapt_model(
    model: ModelArgument,
    data: DataArgument,
    unlabelled: Annotated[list[Path], _UNLABELLED_OPTION],
    out: RunDirectoryOption,
    recipe: RecipeOption = None,
    settings: SettingsOption = None,
    devices: DevicesOption = None,
    nodes: NodesOption = None,
) -> None:
    """Adapt a model to unlabelled images or video, beside its labelled DATA."""
    start_time = time.time()
    overrides = parse_settings(settings)
    if "unlabelled" in overrides:
        raise UserError("`adapt` takes --unlabelled as an option. Remove --set unlabelled=.")
    unlabelled_path = get_unlabelled_directory(unlabelled) or ""
    require_valid_settings(recipe, overrides | {"weights": str(model), "unlabelled": str(unlabelled_path)})
    robustseg.adapt(
        model,
        data,
        out,
        recipe,
        unlabelled=unlabelled_path,
        devices=devices,
        nodes=nodes,
        since=start_time,
        **overrides,
    )


@commands.command("recipes", epilog=format_epilog("recipes", "recipes paper --set method=irw"))
def show_recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME|FILE", autocompletion=complete_recipe_names)
    ] = None,
    settings: SettingsOption = None,
) -> None:
    """List the recipes, or show one in full."""
    from robustseg.formats.yaml_files import serialize_yaml

    if name is not None:
        overrides = parse_settings(settings)
        require_valid_settings(name, overrides)
        print(serialize_yaml(robustseg.recipe(name, **overrides)), end="")
        return
    for preset_name, summary in robustseg.recipes().items():
        print(f"{preset_name:<22}{summary}")


@commands.command("demo", epilog=format_epilog("demo --out runs/demo"))
def run_demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", description="Output directory for the data, runs and predictions.")
    ] = Path("runs/demo"),
    settings: SettingsOption = None,
) -> None:
    """Train on synthetic day scenes; evaluate at night, in fog and in rain."""
    overrides = parse_settings(settings)
    require_valid_settings("demo", overrides)
    from robustseg.evaluation.summary import build_miou_table
    from robustseg.quickstart import PREDICTIONS_FILE

    print(build_miou_table(robustseg.demo(out, **overrides)).to_text())
    print(f"\nBoth models trained on day scenes alone. Their predictions: {out / PREDICTIONS_FILE}")
