"""The CLI's help, completion and early validation, and the wording of arguments in messages."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
from fork_server import PYTHON

import robustseg
from robustseg.cli.app import app
from robustseg.config.loader import load_user_config
from robustseg.errors import UserError, format_argument, format_setting, use_cli_wording

COMMANDS = typer.main.get_command(app).commands

# {run} is a finished run, and {data} a data set.
INVALID_COMMANDS = {
    "train {data} --out x --recipy paper": "No such option",
    "train {data} --out x --set batchsize=4": "Did you mean 'batch_size'",
    "train {data} --out x --recipe paper --set steps=many": "--set: steps is 'many'",
    "train {data} --out x --recipe papr": "Did you mean 'paper'",
    "train {data} --out x --devices 0": "--devices must be",
    "train nowhere --out x": "nowhere does not exist",
    "train . --out x": "has no dataset.yaml",
    "demo --out x --set crop=1": "crop is '1'",
    "distill nowhere {data} --out x": "nowhere does not exist",
    "distill {run} {data} --out x --unlabelled nowhere": "nowhere does not exist",
    "evaluate {run} nowhere": "nowhere does not exist",
    "evaluate {run} {data} --protocol hole --flip": "Did you mean 'whole'",
    "evaluate {run} {data} --precision float64": "Unknown precision",
    "evaluate {run} {data} --device gpu": "no device 'gpu'",
    "evaluate {run} {data} --limit 0": "--limit must be at least 1",
    "evaluate {run} {data} --split vall": "vall",
    "evaluate {run} {data} --exclude-trained-on some": "Choose from: labelled, all",
    "predict {run} {data} --out x --format cocoa --flip": "Did you mean 'coco'",
    "predict {run} {data} --out x --scales 0": "--scales",
    "predict {run} nowhere --out x": "nowhere does not exist",
    "export {run} --out x.onnx --resize 512": "--resize",
    "select {run} {data} --count 0 --out x": "--count must be",
    "select {run} {data} --count 1 --out x --format labelmee": "Did you mean 'labelme'",
    "export {run} --out x.onnx --size 512": "--size must be",
    "export nowhere --out x.onnx": "nowhere does not exist",
    "report {run} --data {data} --target nowhere --out x": "nowhere does not exist",
    "compare tabel1 --out x": "Did you mean 'table1'",
    "compare table1 --out x --shard 3/2": "--shard must be",
    "cost --size 512": "--size must be",
    "cost --method isv": "Did you mean 'isw'",
    "explain {run} --data nowhere --out x": "nowhere does not exist",
    "import nowhere.pth --out x": "nowhere.pth does not exist",
}

RUN_COMMANDS_SCRIPT = """
import contextlib, io, json, sys
from robustseg.cli.app import main

results = []
for arguments in json.load(sys.stdin):
    sys.argv[1:] = arguments
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as error:
            results.append([f"{stderr.getvalue()} {error.code}", "torch" in sys.modules])
json.dump(results, sys.stdout)
"""


def test_cli_refuses_invalid_arguments_before_importing_torch(trained_run, day_dataset, tmp_path):
    commands = [
        [word.format(run=trained_run, data=day_dataset) for word in line.split()] for line in INVALID_COMMANDS
    ]
    process = subprocess.run(
        [PYTHON, "-c", RUN_COMMANDS_SCRIPT],
        input=json.dumps(commands),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    for (line, expected), (message, has_torch) in zip(INVALID_COMMANDS.items(), results, strict=True):
        assert expected in message, line
        assert not has_torch, line
    assert not list(tmp_path.iterdir())


def test_version_option_prints_the_package_version(run_cli):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert run_cli("--version") == (0, f"robustseg {project['version']}\n", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_with_existing_options(name, run_cli):
    examples = re.findall(rf"^ +robustseg {name}\b(.*)", run_cli(name, "--help")[1], re.M)
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    assert examples
    assert {word for example in examples for word in shlex.split(example) if word[0] == "-"} <= flags


@pytest.mark.parametrize("name", ["train", "distill"])
def test_help_lists_valid_settings(name, run_cli):
    settings = re.findall(r"^ +(\w+)=(\S+)  ", run_cli(name, "--help")[1], re.M)
    assert {"minutes", "weights"} <= dict(settings).keys()
    for key, value in settings:
        load_user_config(None, {key: value}, check_registry=False)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ev", ["evaluate"]),
        ("train nowhere --set batch", ["batch_size="]),
        ("distill nowhere nowhere --recipe ed", ["edge"]),
        ("predict nowhere --precision float", ["float32", "float16"]),
    ],
)
def test_completion_offers_commands_keys_and_values(line, expected, run_cli, monkeypatch):
    monkeypatch.setattr("typer.core._click.utils._detect_program_name", lambda: "robustseg")
    monkeypatch.setenv("_ROBUSTSEG_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"robustseg {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert run_cli()[1].split() == expected


def test_format_argument_follows_the_interface():
    def format_all():
        return [
            format_argument("class_map"),
            format_argument("overwrite", True),
            format_argument("targets", "a b"),
            format_setting("steps", 5),
        ]

    with use_cli_wording():
        assert format_all() == ["--class-map", "--overwrite", "--target 'a b'", "--set steps=5"]
    assert format_all() == ["`class_map`", "overwrite=True", "targets='a b'", "steps=5"]


def test_errors_name_the_flag_in_the_cli_and_the_argument_in_python(run_cli, day_dataset):
    assert "--out must end in" in run_cli("check", day_dataset, "--out", "grid.txt")[2]
    with pytest.raises(UserError, match=r"^`out` must end in"):
        robustseg.check(day_dataset, "grid.txt")
