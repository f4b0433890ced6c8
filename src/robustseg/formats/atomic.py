"""Atomic writes, and the checks that prevent an output from overwriting existing files."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robustseg.errors import UserError, format_argument

TEMP_PREFIX = ".partial-"
LOCK_FILE = ".robustseg.lock"


@contextmanager
def atomic_write(target: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` unless the block raises.

    With `durable`, the content is flushed with fsync before the rename, so that it survives a power failure.
    """
    suffix, target = target.suffix, target.resolve()  # Replace a symlink's destination, not the symlink.
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_error(target),
        tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=target.parent) as temp_directory,
    ):
        temp_path = Path(temp_directory, f"new{suffix}")
        yield temp_path
        if durable:
            for path in temp_path.iterdir() if temp_path.is_dir() else [temp_path]:
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        if temp_path.is_dir() and target.is_dir():
            target.rename(Path(temp_directory, "old"))  # A rename cannot replace a non-empty directory.
        temp_path.replace(target)


@contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Re-raise a disk space, quota or file size error as an OSError that names `path` and the fix."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = f"{os.strerror(error.errno)}. Free disk space and rerun the command"
        raise OSError(error.errno, message, str(path)) from None


def require_writable(directory: Path) -> None:
    """Raise UserError if `directory` cannot be created or written to. Call it before long computations."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise UserError(f"{ancestor} is a file, not a directory. Choose another output path.")
    if not os.access(ancestor, os.W_OK):
        raise UserError(f"{ancestor} is not writable. Choose another output path.")


def require_replaceable(file: Path, overwrite: bool) -> None:
    """Raise UserError if `file` cannot be written, or if it exists and `overwrite` is False."""
    require_writable(file.parent)
    if file.is_dir():
        raise UserError(f"{file} is a directory. Pass a file path.")
    if file.exists() and not overwrite:
        raise UserError(
            f"{file} already exists. Choose another path, or pass {format_argument('overwrite', True)}."
        )


def require_empty_directory(directory: Path) -> None:
    """Raise UserError unless `directory` is writable, and absent or empty.

    The lock file and the temporary files of an interrupted command are ignored.
    """
    if directory.exists() and (
        not directory.is_dir()
        or any(not path.name.startswith((TEMP_PREFIX, LOCK_FILE)) for path in directory.iterdir())
    ):
        raise UserError(
            f"{directory} already exists and is not an empty directory. Choose another "
            f"{format_argument('out')}."
        )
    require_writable(directory)
