"""Printing result objects as tables and notes, in a terminal and in Jupyter."""

from collections.abc import Sequence
from itertools import groupby

from robustseg.formats.tables import Table, escape_control_characters, escape_html

type Block = Table | str  # A string is one note, as plain text.


class Displayable:
    """A mixin that derives `str`, `repr` and Jupyter's HTML from `_build_blocks`.

    List it before a pydantic or `dict` base class. A dataclass needs `repr=False`.
    """

    def _build_blocks(self) -> Sequence[Block]:
        """Return the tables and notes that summarise this object."""
        raise NotImplementedError

    def __str__(self) -> str:
        paragraphs = []
        for is_table, blocks in groupby(self._build_blocks(), lambda block: isinstance(block, Table)):
            paragraphs.append(("\n\n" if is_table else "\n").join(map(_render_text, blocks)))
        return "\n\n".join(paragraphs)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "\n".join(map(_render_html, self._build_blocks()))


def _render_text(block: Block) -> str:
    if isinstance(block, Table):
        return block.to_text()
    return "\n".join(map(escape_control_characters, block.split("\n")))


def _render_html(block: Block) -> str:
    if isinstance(block, Table):
        return block.to_html()
    return f"<div>{'<br>'.join(map(escape_html, block.split('\n')))}</div>"
