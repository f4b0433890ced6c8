"""Result objects as tables, in a terminal and in Jupyter."""

from xml.etree import ElementTree

import numpy as np
from support import make_stub_model, write_dataset

import robustseg
from robustseg.analysis.cost_results import Cost, CostComparison
from robustseg.formats.tables import Table

HOSTILE_NAME = "<b>&[/red]$x$"


def parse_html_rows(result):
    root = ElementTree.fromstring(f"<body>{result._repr_html_()}</body>")
    assert root.find(".//b") is None
    return [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]


def test_table_aligns_wide_characters_and_escapes_control_characters():
    table = Table("class", ["IoU"], [["道路", "5.0"], ["a\x1b\n", "15.0"]], [["mean", "10.0"]])
    assert table.to_text().splitlines() == [
        "class      IoU",
        "--------------",
        "道路       5.0",
        "a\\x1b\\n   15.0",
        "--------------",
        "mean      10.0",
    ]


def test_evaluation_and_check_print_names_as_text(tmp_path):
    config = f"name: '{HOSTILE_NAME}'\nclasses: [a, '{HOSTILE_NAME}']"
    data = write_dataset(tmp_path, {"x": [[0, 1, 1, 1]]}, config, "val")
    evaluation = robustseg.evaluate(make_stub_model(["a", HOSTILE_NAME], np.ones((1, 4))), data)
    for result, row in [
        (evaluation, [HOSTILE_NAME, "75.0"]),
        (robustseg.check(data), [HOSTILE_NAME, "75.00", "1"]),
    ]:
        assert repr(result) == str(result)
        assert row in map(str.split, str(result).splitlines())
        assert row in parse_html_rows(result)


def test_cost_comparison_prints_times_relative_to_the_first_method():
    costs = {"baseline": Cost(1000, 1, 2, 10, "cpu"), "sw": Cost(2000, 1, 2, 25, "cpu")}
    comparison = CostComparison(costs, {"baseline": 10.48})
    assert comparison == costs
    assert parse_html_rows(comparison)[1:] == [
        ["baseline", "1,000", "1.00", "2.00", "10.0", "1.00×", "10.48"],
        ["sw", "2,000", "1.00", "2.00", "25.0", "2.50×", "–"],
    ]
    assert ["parameters", "2,000"] in map(str.split, repr(costs["sw"]).splitlines())
