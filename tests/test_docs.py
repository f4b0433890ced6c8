"""The documentation: its commands and code run on synthetic data, and its links and listings are current."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest
from generate_api import API_PAGE, generate_api_page
from parity import fixture
from support import TINY_PAPER_SETTINGS, format_cli_options, save_image
from tiny_backbones import SHALLOW_VIT

import robustseg
from robustseg.data.synthetic import draw_scene, write_synthetic_dataset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_PAGES = [
    "README.md",
    "commands.md",
    "small-models.md",
]  # They train the models that the other pages use.
DATASET_NAMES = (
    "streets dusk yard idda camvid-day camvid-dusk kitti gtav cityscapes bdd100k mapillary synthia"
)
IMAGE_SIZE = (48, 72)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def find_commands(page):
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        tokens = shlex.split(line, comments=True)
        if "robustseg" in tokens:  # A launcher may precede it.
            yield " ".join(tokens[tokens.index("robustseg") + 1 :])


def shrink_command(line):
    """Return the arguments that run `line` in one process, for a few steps and without a download."""
    line = re.sub(r"--set (minutes|steps|batch_size|crop)=\d+", "", line)
    line = re.sub(r"--count \d+", "--count 2", line)
    line = re.sub(r"(--devices|--nodes) \d+", r"\1 1", line)
    name, *arguments = line.replace("$SLURM_ARRAY_TASK_ID", "1").replace("/data/", "").split()
    settings = {"steps": 4, "batch_size": 2, "crop": 32}
    if "weights=" not in line and name != "adapt":
        settings["weights"] = "none"
        if name != "distill" and "edge" not in arguments:
            settings["backbone"] = (
                TINY_PAPER_SETTINGS["backbone"]
                if "--recipe" in arguments or name == "compare"
                else SHALLOW_VIT
            )
        elif "runs/edge" not in arguments:  # That run keeps the edge recipe's backbone, for its INT8 export.
            settings["backbone"] = "test_resnet"
    extra_options = {
        "train": format_cli_options(settings),
        "adapt": format_cli_options(settings),
        "distill": format_cli_options(settings),
        "compare": [*format_cli_options(settings), "--shard=1/21"],
        "explain": ["--decoder-steps=1"],
        "export": ["--limit=1"],
        "report": ["--stress-limit=1"],
    }
    return [name, *arguments, *extra_options.get(name, [])]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory with the data sets, files and runs that the documentation assumes."""
    monkeypatch.chdir(tmp_path)
    # An untrained network needs INT8's sensitivity search, which runs each sample on each node group.
    monkeypatch.setattr("robustseg.deploy.quantization._MAX_CALIBRATION_SAMPLES", 2)
    monkeypatch.setattr("robustseg.deploy.sensitivity._NODE_GROUP_COUNT", 3)
    for index, name in enumerate(DATASET_NAMES.split()):
        splits = {
            "train": range(10 * index, 10 * index + 4),
            "val": range(10 * index + 4, 10 * index + 6),
        }
        config_file = write_synthetic_dataset(Path(name), "day", splits, IMAGE_SIZE) / "dataset.yaml"
        config_file.write_text(config_file.read_text().replace("name: day\n", ""))
    shutil.copytree("dusk/images", "field-images")
    rgb, _ = draw_scene("night", 0, IMAGE_SIZE)
    for file in ("street.jpg", "frame.jpg", "acdc/rgb_anon/night/val/a_rgb_anon.png"):
        save_image(Path(file), rgb)
    save_image(Path("acdc/gt/night/val/a_gt_labelTrainIds.png"), np.zeros(IMAGE_SIZE, np.uint8))
    video = cv2.VideoWriter("drive.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, IMAGE_SIZE[::-1])
    video.write(rgb)
    video.release()
    fixture.save_checkpoint(fixture.create_checkpoint("shufflenetv2-isw"), Path("last_gtav_epoch_51.pth"))
    for method in ("baseline", "ibn"):
        robustseg.train("streets", f"runs/{method}", **TINY_PAPER_SETTINGS | {"method": method})
    Path("streets/dataset.yaml").rename("named.yaml")


@pytest.mark.usefixtures("example_directory", "_cached_onnx_registry")
def test_documented_commands_and_code_run_in_order(run_cli):
    executed_commands, namespace = set(), {}
    for page in sorted(PAGES, key=lambda page: [*FIRST_PAGES, page.name].index(page.name)):
        for line in (line for line in find_commands(page) if line not in executed_commands):
            status, _, stderr = run_cli(*shrink_command(line))
            assert status == 0, f"{page.name}: robustseg {line}\n{stderr}"
            executed_commands.add(line)
            if line.startswith("init"):  # The reader names the classes.
                Path("named.yaml").replace("streets/dataset.yaml")
        for code in find_code_blocks(page, "python"):
            if "for epoch in" not in code:  # That excerpt runs in full in examples/.
                exec(code, namespace)
        for text in (text for text in find_code_blocks(page, "yaml") if re.search("^recipe:", text, re.M)):
            Path("mine.yaml").write_text(text)
            assert robustseg.recipe("mine.yaml")["method"] == "isw"
        shutil.rmtree("out", ignore_errors=True)
    assert {line.split()[0] for line in executed_commands} >= {
        "init",
        "train",
        "distill",
        "export",
        "report",
        "compare",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_recipes_page_documents_every_key():
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    keys = robustseg.recipe("paper").keys() | robustseg.recipe("gtav-irw")
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_api_reference_is_current():
    assert API_PAGE.read_text(encoding="utf-8") == generate_api_page(), "Run: python docs/generate_api.py"


def test_architecture_page_lists_the_import_linter_layers_and_existing_files():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layer_table = page.partition("## Layers")[2].partition("\n## ")[0]
    assert ["__main__", *re.findall(r"^\| `(\w+)", layer_table, re.M)] == contracts[0]["layers"]
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", page)
    assert [
        path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/robustseg"))
    ] == []
