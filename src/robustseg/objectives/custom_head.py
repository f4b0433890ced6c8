"""Registering a user's head. Its stored name is never an import path, so loading a model runs no code."""

from pathlib import Path

from robustseg.errors import UserError
from robustseg.formats.metadata import CUSTOM_HEAD_PREFIX
from robustseg.models import registry
from robustseg.models.heads.base import Head
from robustseg.objectives.user_code import find_code_files, import_object


def register_custom_head(head: object, stored_name: str | None = None) -> str:
    """Register `head`, a subclass of `Head` or its import path, under `stored_name`. Return that name.

    By default the name derives from the class's.
    """
    head_class = import_object(head) if isinstance(head, str) else head
    if not (isinstance(head_class, type) and issubclass(head_class, Head)):
        raise UserError(
            f"head={head!r} is not a subclass of robustseg.Head. Pass the class, not an instance."
        )
    name = stored_name or CUSTOM_HEAD_PREFIX + head_class.__name__
    registry.register_head(head_class, name)
    return name


def find_head_files(name: object) -> list[Path]:
    """Return the source file of the head `name`, if it is a custom one from an importable module."""
    if not (isinstance(name, str) and name.startswith(CUSTOM_HEAD_PREFIX)):
        return []
    return find_code_files([f"{registry.HEADS[name].__module__}:"])
