"""A table as plain text, HTML, Markdown, LaTeX or CSV, with its text escaped for each format."""

import html
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Literal

from robustseg.formats.csv_files import CellValue, format_cell, write_csv_rows

MISSING_VALUE = "–"

_COLUMN_GAP = "   "
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # `\\` would read these as its arguments.
}


@dataclass(frozen=True)
class Table:
    """The first cell of each of `rows` is its name. `title` heads that column; `column_names` the others.

    `footer_rows`, such as means, follow `rows`. Plain text and HTML separate them with a rule, and apply
    `alignment` to the value columns.
    """

    title: str
    column_names: Sequence[str]
    rows: Sequence[Sequence[CellValue]]
    footer_rows: Sequence[Sequence[CellValue]] = ()
    alignment: Literal["left", "right"] = "right"

    @classmethod
    def from_fields(cls, title: str, fields: Mapping[str, object]) -> Table:
        """Return a table with a row for each name and value in `fields`, except for values that are None."""
        rows = [[name, str(value)] for name, value in fields.items() if value is not None]
        return cls(title, [""], rows, alignment="left")

    def to_text(self) -> str:
        """Return columns that are aligned in a monospaced font. No cell is wrapped or truncated."""
        from rich.cells import cell_len  # East Asian characters occupy two terminal cells.

        rows = list(self._format_rows(escape_control_characters))
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def pad_cell(index: int, cell: str) -> str:
            padding = " " * (widths[index] - cell_len(cell))
            return padding + cell if index and self.alignment == "right" else cell + padding

        header, *body = (_COLUMN_GAP.join(starmap(pad_cell, enumerate(row))).rstrip() for row in rows)
        rule = "-" * (sum(widths) + len(_COLUMN_GAP) * len(self.column_names))
        if self.footer_rows:
            body.insert(len(self.rows), rule)
        return "\n".join([header, rule, *body])

    def to_html(self) -> str:
        """Return a `table` element."""

        def format_row(cells: Sequence[str], tag: str) -> str:
            name, *values = cells
            value_cells = "".join(
                f'<{tag} style="text-align: {self.alignment}">{value}</{tag}>' for value in values
            )
            return f'<tr><{tag} style="text-align: left">{name}</{tag}>{value_cells}</tr>'

        header, *rows = self._format_rows(escape_html)
        body = [format_row(row, "td") for row in rows]
        sections = [
            f"<thead>{format_row(header, 'th')}</thead>",
            f"<tbody>{''.join(body[: len(self.rows)])}</tbody>",
        ]
        if self.footer_rows:
            sections.append(f'<tfoot style="border-top: 1px solid">{"".join(body[len(self.rows) :])}</tfoot>')
        return f"<table>{''.join(sections)}</table>"

    def to_markdown(self) -> str:
        """Return a pipe table with right-aligned value columns."""
        header, *body = (f"| {' | '.join(cells)} |" for cells in self._format_rows(escape_markdown))
        return "\n".join([header, "|---" + "|--:" * len(self.column_names) + "|", *body])

    def to_latex(self) -> str:
        """Return a `tabular` environment with right-aligned value columns."""
        header, *body = (" & ".join(cells) + r" \\" for cells in self._format_rows(escape_latex))
        begin = rf"\begin{{tabular}}{{l{'r' * len(self.column_names)}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])

    def to_csv(self) -> str:
        """Return CSV text with CRLF line endings."""
        write_csv_rows(
            buffer := io.StringIO(), [[self.title, *self.column_names], *self.rows, *self.footer_rows]
        )
        return buffer.getvalue()

    def _format_rows(self, escape: Callable[[str], str]) -> Iterator[list[str]]:
        """Yield the header and each row as text. Numbers are rounded, and None is an empty cell."""
        yield [escape(name) for name in (self.title, *self.column_names)]
        for row in (*self.rows, *self.footer_rows):
            yield [format_cell(cell, escape) for cell in row]


def format_decimal(value: float | None) -> str:
    """Return `value`, such as a percentage, with one decimal, or `MISSING_VALUE` if it is None."""
    return MISSING_VALUE if value is None else f"{value:.1f}"


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters and surrogates as escapes, so a terminal executes none."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def escape_html(text: str) -> str:
    """Return `text` as HTML. Each `$` gets its own element, so that a notebook typesets no formula."""
    return html.escape(escape_control_characters(text)).replace("$", "<span>$</span>")


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX's special characters escaped."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
