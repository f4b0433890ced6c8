"""The notebooks in `examples/` run from top to bottom, with a tiny network."""

from pathlib import Path

import nbformat
import pytest
from support import TINY_SETTINGS

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_notebook(name, **parameters):
    """Execute the notebook `name`, with `parameters` set after its tagged cell. Return its variables."""
    notebook, namespace = nbformat.read(EXAMPLES / name, as_version=4), {}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", ()):
            assert parameters.keys() <= namespace.keys()
            namespace |= parameters
    return namespace


@pytest.mark.usefixtures("_cached_onnx_registry")
def test_deployment_notebook_exports_an_adapted_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_notebook(
        "data_to_deployment.ipynb", SETTINGS=TINY_SETTINGS, ADAPTATION_SETTINGS={"steps": 2, "device": "cpu"}
    )
    assert [mask.shape for mask in variables["masks"]] == [(128, 128)] * 10
    assert variables["robustseg"].load(variables["export"].file).metadata.adapted_to == ["second-site/images"]


def test_objective_notebook_compares_three_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("robustseg.quickstart._TRAIN_INDICES", range(4))
    monkeypatch.setattr("robustseg.quickstart._VAL_INDICES", range(4, 8))
    variables = run_notebook("custom_objective.ipynb", SETTINGS=TINY_SETTINGS, SEEDS=[0])
    assert all(row in str(variables["comparison"]) for row in ("baseline", "isw", "colour invariance"))
    assert any("loss_invariance" in path.read_text() for path in tmp_path.rglob("metrics.csv"))
