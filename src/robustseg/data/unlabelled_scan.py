"""Checking that unlabelled images are readable. The scan cache keeps the sizes of those that are."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from robustseg.data.hashing import get_file_fingerprint
from robustseg.data.scan import get_cache_directory
from robustseg.errors import combine_errors
from robustseg.formats.atomic import atomic_write
from robustseg.formats.bands import InputFormat
from robustseg.formats.images import ImagePage, iter_readable_pages
from robustseg.formats.sizes import Size, get_size
from robustseg.system.console import track_progress

_CACHE_ADAPTER = TypeAdapter(dict[str, Size])


def measure_page_sizes(source: Path, pages: Sequence[ImagePage], input_format: InputFormat) -> list[Size]:
    """Return the size of each of `pages`, which are those of `source`. Only new and changed ones are decoded.

    A page that is unreadable in `input_format` raises `UserError`.
    """
    digest = hashlib.sha256(ascii((source.resolve(), input_format)).encode()).hexdigest()
    cache_path = get_cache_directory() / "surveys" / f"unlabelled-{digest[:32]}.json"
    sizes: dict[str, Size] = {}
    with suppress(OSError, ValidationError):
        sizes = _CACHE_ADAPTER.validate_json(cache_path.read_bytes())
    keys = {page: _get_cache_key(page) for page in pages}
    if new_pages := [page for page, key in keys.items() if key not in sizes]:
        errors: list[str] = []
        images = iter_readable_pages(new_pages, errors, input_format)
        for page, rgb in track_progress(images, "Checking unlabelled images", len(new_pages)):
            sizes[keys[page]] = get_size(rgb)
        with suppress(OSError), atomic_write(cache_path) as temp_path:
            temp_path.write_bytes(
                _CACHE_ADAPTER.dump_json({key: sizes[key] for key in keys.values() if key in sizes})
            )
        if errors:
            raise combine_errors(errors)
    return [sizes[keys[page]] for page in pages]


def _get_cache_key(page: ImagePage) -> str:
    try:
        return ascii(f"{page} {get_file_fingerprint(page.file)}")
    except OSError:  # Reading the page reports the cause.
        return ""
