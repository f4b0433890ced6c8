"""Messages outside the CLI name arguments through `format_argument`, so that they also fit Python."""

import ast
import re
from pathlib import Path

import robustseg

PACKAGE_DIRECTORY = Path(robustseg.__file__).parent
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# A whole command line is valid advice in both interfaces.
COMMAND_PATTERN = re.compile(r"`robustseg [^`]*`?|: robustseg .*|--no-deps")


def iter_messages(node):
    """Yield each string below `node` with its line, except docstrings and values of the keyword `cli`."""
    match node:
        case ast.Expr(ast.Constant()) | ast.keyword("cli"):
            return
        case ast.Constant(str(text)):
            yield node.lineno, text
        case ast.JoinedStr(parts):
            yield (
                node.lineno,
                "".join(part.value if isinstance(part, ast.Constant) else "X" for part in parts),
            )
            for part in parts:
                if isinstance(part, ast.FormattedValue):
                    yield from iter_messages(part.value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from iter_messages(child)


def find_flags(source):
    return [
        (line, flag)
        for line, text in iter_messages(ast.parse(source))
        for flag in FLAG_PATTERN.findall(COMMAND_PATTERN.sub("", text))
    ]


def test_messages_outside_the_cli_hard_code_no_flag():
    assert find_flags('fail(f"{x} exists. Pass --overwrite, or run `robustseg a --b`.")') == [
        (1, "--overwrite")
    ]
    flags = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line}: {flag}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "cli")
        for line, flag in find_flags(path.read_text(encoding="utf-8"))
    ]
    assert not flags, "Use format_argument or format_setting from robustseg.errors."
