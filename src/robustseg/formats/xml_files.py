"""Reading XML without entity expansion, with line numbers and a limit on its nesting depth."""

from pathlib import Path
from typing import Never, cast
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from robustseg.errors import UserError
from robustseg.formats.text_files import read_text

_MAX_DEPTH = 32


class _NumberedElement(Element):
    line_number: int


def read_xml(path: Path, max_bytes: int) -> Element:
    """Return the root element at `path`. Raises UserError if it is invalid or larger than `max_bytes`."""
    parser, builder, depth = expat.ParserCreate(), TreeBuilder(_NumberedElement), 0

    def raise_error(message: str) -> Never:
        raise UserError(f"{path}, line {parser.CurrentLineNumber}: {message}")

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > _MAX_DEPTH:
            raise_error(f"elements are nested more than {_MAX_DEPTH} levels deep. Check the path.")
        cast(_NumberedElement, builder.start(tag, attributes)).line_number = parser.CurrentLineNumber

    def end_element(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler = builder.data
    # Entities can be declared only in a document type declaration.
    parser.StartDoctypeDeclHandler = lambda *_: raise_error(
        "a DOCTYPE is not allowed, since entities are not expanded. Remove it."
    )
    try:
        parser.Parse(read_text(path, max_bytes), True)
    except expat.ExpatError as error:
        raise UserError(f"{path} is not valid XML: {error}. Export it again.") from None
    return builder.close()


def get_line_number(element: Element) -> int:
    """Return the line of the start tag of `element`, which `read_xml` has parsed."""
    return cast(_NumberedElement, element).line_number
