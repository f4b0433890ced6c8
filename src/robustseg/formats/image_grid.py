"""Rendering a grid of thumbnails with column headings, captions and a legend."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robustseg.formats.bands import get_rgb_channels
from robustseg.formats.images import Pixels
from robustseg.formats.sizes import Size, get_size

_CELL_WIDTH, _PADDING, _LINE_HEIGHT, _FONT_SIZE = 288, 4, 26, 16  # In pixels.


def build_image_grid(
    rows: Sequence[Sequence[Pixels]], headings: Sequence[str] = (), captions: Sequence[str] = ()
) -> Pixels:
    """Return one RGB image with a thumbnail of each image in `rows`.

    `headings` are drawn above the columns, and `captions` on the thumbnails in row-major order.
    """
    cell_rows = [
        [Image.fromarray(get_rgb_channels(rgb)).resize(compute_cell_size(get_size(rgb))[::-1]) for rgb in row]
        for row in rows
    ]
    row_heights = [max(cell.height for cell in row) + _PADDING for row in cell_rows]
    top = _LINE_HEIGHT if headings else _PADDING
    column_count = max(map(len, cell_rows))
    column_offsets = [_PADDING + column * (_CELL_WIDTH + _PADDING) for column in range(column_count)]
    grid = Image.new("RGB", (column_offsets[-1] + _CELL_WIDTH + _PADDING, top + sum(row_heights)), "white")
    font = ImageFont.load_default(_FONT_SIZE)
    for left, heading in zip(column_offsets, headings, strict=False):
        ImageDraw.Draw(grid).text((left + _CELL_WIDTH / 2, top / 2), heading, "black", font, anchor="mm")
    for cell, caption in zip(chain.from_iterable(cell_rows), captions, strict=False):
        ImageDraw.Draw(cell).text(
            (2 * _PADDING, _PADDING), caption, "white", font, stroke_width=2, stroke_fill="black"
        )
    for row, row_height in zip(cell_rows, row_heights, strict=True):
        for left, cell in zip(column_offsets, row, strict=False):
            grid.paste(cell, (left, top))
        top += row_height
    return np.asarray(grid)


def append_legend(rgb: Pixels, color_by_name: Mapping[str, str]) -> Pixels:
    """Return `rgb` with a legend of the names and colours in `color_by_name` below it."""
    column_width = _CELL_WIDTH // 2
    column_count = max(1, rgb.shape[1] // column_width)
    row_count = math.ceil(len(color_by_name) / column_count)
    legend = Image.new("RGB", (rgb.shape[1], row_count * _LINE_HEIGHT + _PADDING), "white")
    draw, font = ImageDraw.Draw(legend), ImageFont.load_default(_FONT_SIZE)
    for index, (name, color) in enumerate(color_by_name.items()):
        row, column = divmod(index, column_count)
        left, top = _PADDING + column * column_width, _PADDING + row * _LINE_HEIGHT
        # Erase the part of the previous name that overflows into this column.
        draw.rectangle((left - _PADDING, top, legend.width, top + _LINE_HEIGHT), "white")
        draw.rectangle((left, top, left + _FONT_SIZE, top + _FONT_SIZE), color)
        draw.text((left + _FONT_SIZE + _PADDING, top), name, "black", font)
    return np.vstack([rgb, np.asarray(legend)])


def compute_cell_size(size: Size) -> Size:
    """Return the size of the thumbnail of an image of `size`."""
    scale = _CELL_WIDTH / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
