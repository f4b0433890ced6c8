"""Label maps in JSON and YAML documents."""

import pytest
from support import write_text

from robustseg import UserError
from robustseg.formats.label_maps import read_label_map


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("filename", "text", "expected"),
    [
        ("a.json", '{"café": 7,\r\n"b": 3}', {"café": 7, "b": 3}),
        ("a.json", '{"7": {"name": "a"}, "3": {"name": "b"}}', {"a": 7, "b": 3}),
        ("a.json", '{"a": [128, 64, 128], "#0000FF": "b"}', {"a": "#804080", "b": "#0000ff"}),
        ("a.json", '{"labels": [{"name": "a"}, {"name": "b"}]}', {"a": 0, "b": 1}),
        ("a.yaml", "nc: 2\r\nnames: [no, café]\r\n", {"no": 0, "café": 1}),
        ("a.yaml", "a: '#804080'\nb: 0 0 255", {"a": "#804080", "b": "#0000ff"}),
        ("a.yaml", "a: #804080\nb: #0000ff", {"a": "#804080", "b": "#0000ff"}),
        ("a.yaml", "a:128,64,128\nb:0,0,255", {"a": "#804080", "b": "#0000ff"}),
    ],
)
def test_read_label_map_reads_document(filename, text, expected, encoding, tmp_path):
    assert read_label_map(write_text(tmp_path / filename, text, encoding)) == expected


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("a.json", "[]", "contains no labels"),
        ("a.json", '["a", "a"]', "entry 2: 'a' is given twice"),
        ("a.yaml", "nc: 2\nnames:\n  0: a\n  1:\n", "entry 2: .* needs a name"),
        ("a.yaml", "nc: 1\nnames:\n\t0: a\n", "Indent with spaces"),
    ],
)
def test_read_label_map_reports_invalid_document(filename, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_label_map(write_text(tmp_path / filename, text))
