"""Reading YAML that users write, with size limits and hints for syntax errors, and writing YAML."""

import re
from collections.abc import Hashable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from yaml.representer import SafeRepresenter

from robustseg.errors import UserError
from robustseg.formats.text_files import read_text

YAML_SUFFIXES = (".yaml", ".yml")
COLOR_QUOTING_HINT = "A colour needs quotes, as in '#804080', because # starts a comment."

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 32
_MAX_ALIAS_CHARACTERS = 100_000  # Total size of the values that a file's aliases expand to.
# After a syntax error, the first pattern that matches the text selects the hint.
_HINT_BY_PATTERN = {
    r"^```": "Remove the ``` lines.",
    r"^ *\t": "Indent with spaces, not tabs.",
    r"(\[|, *)#[0-9a-fA-F]{6}\b": COLOR_QUOTING_HINT,
    r": +(\{split\}|\*)": "A path that starts with { or * needs quotes, as in '{split}/images'.",
}


class _StringLoader(yaml.BaseLoader):
    """Loads every scalar as a string for the schema to convert, so `no` can be a name and `1e-4` a number."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._alias_character_count = 0
        # Character count and nesting depth of each complete node, with its aliases expanded.
        self._expanded_sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Return the child of `parent` at `index`, enforcing _MAX_DEPTH and _MAX_ALIAS_CHARACTERS.

        Aliases are measured without being expanded.
        """
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check_depth(self._depth, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._check_alias(node, event)
        else:
            self._expanded_sizes[node] = self._measure_node(node)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Return the dictionary of `node`, rejecting duplicate keys. `deep` is passed on to PyYAML."""
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise _build_yaml_error(f"'{key.value}' is given twice; keep one", key)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _check_alias(self, node: yaml.Node, event: yaml.AliasEvent) -> None:
        if node not in self._expanded_sizes:
            raise _build_yaml_error(f"*{event.anchor} is inside its own anchor; remove it", event)
        character_count, depth = self._expanded_sizes[node]
        self._check_depth(self._depth + depth, event)
        self._alias_character_count += character_count
        if self._alias_character_count > _MAX_ALIAS_CHARACTERS:
            message = f"aliases expand to more than {_MAX_ALIAS_CHARACTERS:,} characters; use fewer"
            raise _build_yaml_error(message, event)

    @staticmethod
    def _check_depth(depth: int, event: yaml.Event) -> None:
        if depth > _MAX_DEPTH:
            message = f"values are nested more than {_MAX_DEPTH} levels deep; flatten them"
            raise _build_yaml_error(message, event)

    def _measure_node(self, node: yaml.Node) -> tuple[int, int]:
        """Return the character count and nesting depth of `node`, whose children are already measured."""
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 0
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes, depths = zip((1, 0), *(self._expanded_sizes[child] for child in children), strict=True)
        return sum(sizes), max(depths) + 1


def _build_yaml_error(message: str, event_or_node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=event_or_node.start_mark)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`, with every scalar as a string."""
    # Text that is pasted from web pages and documents contains no-break spaces.
    text = read_text(path, _MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        content = yaml.load(text, _StringLoader)
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{location}: {error.problem}. {_find_syntax_hint(text)}".rstrip()) from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{path}, line {line_number}: YAML does not allow the character U+{error.character:04X}. "
            "Remove it, and save the file as UTF-8."
        ) from None
    if content is None:
        raise UserError(f"{path} is empty.")
    if not isinstance(content, dict):
        raise UserError(f"{path} must consist of `key: value` lines, with a space after each colon.")
    return content


def _find_syntax_hint(text: str) -> str:
    hints = (hint for pattern, hint in _HINT_BY_PATTERN.items() if re.search(pattern, text, re.MULTILINE))
    return next(hints, "")


def serialize_yaml(content: Mapping[str, Any]) -> str:
    """Return `content` as YAML with one top-level key per line, and collections of scalars in flow style."""
    representer = SafeRepresenter(default_flow_style=None, sort_keys=False)  # type: ignore[arg-type]
    root = representer.represent_mapping("tag:yaml.org,2002:map", content, flow_style=False)
    return str(yaml.serialize(root, allow_unicode=True))
