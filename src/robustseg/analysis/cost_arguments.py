"""The arguments of `cost`, validated without importing torch."""

from typing import get_args

from robustseg.errors import UserError, format_argument, suggest_choice
from robustseg.formats.image_files import MAX_PIXELS
from robustseg.formats.sizes import Size, parse_size
from robustseg.objectives.config import Method

METHOD_NAMES: tuple[str, ...] = get_args(Method)


def parse_image_size(size: str) -> Size:
    """Return the height and width in `size`, or raise `UserError` unless it is a valid WIDTHxHEIGHT."""
    image_size = parse_size(size)
    if not image_size or not 0 < image_size[0] * image_size[1] <= MAX_PIXELS:
        raise UserError(
            f"{format_argument('size')} must be WIDTHxHEIGHT, with 1 to {MAX_PIXELS:,} pixels; got '{size}'."
        )
    return image_size


def validate_method(method: str) -> None:
    """Raise `UserError` unless `method` is one of `METHOD_NAMES`."""
    if method not in METHOD_NAMES:
        raise UserError(f"Unknown method '{method}'. {suggest_choice(method, METHOD_NAMES)}")
