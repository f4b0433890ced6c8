"""The storage of the sample cache: write-once slots in a file that the processes of one node share.

The file is unlinked at once, so a killed run leaves nothing. It has one flag byte for each slot, and then the
slots. A slot's offset is fixed in advance and its content is deterministic, so writers need no lock.
"""

import logging
import mmap
import os
import shutil
import socket
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate

import numpy as np

from robustseg.distributed.communicator import Communicator
from robustseg.formats.images import Pixels

logger = logging.getLogger(__name__)

_MAX_FREE_SPACE_FRACTION = 0.5  # The run directory may be on the same disk.
_IS_WRITTEN = b"\x01"


class CacheFile:
    """Slots of `slot_sizes` bytes in the open file `descriptor`, which this object closes."""

    def __init__(self, descriptor: int, slot_sizes: Sequence[int]) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.slot_count, self._descriptor = len(slot_sizes), descriptor
        self._offsets = list(accumulate(slot_sizes, initial=self.slot_count))
        self._mapping = mmap.mmap(descriptor, self._offsets[-1])
        self._bytes = np.frombuffer(memoryview(self._mapping).toreadonly(), np.uint8)

    def read_slot(self, index: int) -> Pixels | None:
        """Return a read-only view of slot `index`, or None if it has not been written."""
        return self._bytes[self._offsets[index] : self._offsets[index + 1]] if self._bytes[index] else None

    def write_slot(self, index: int, arrays: Sequence[Pixels]) -> None:
        """Store the concatenation of `arrays` in slot `index`. On a full disk, the slot stays empty."""
        offsets = accumulate((array.nbytes for array in arrays), initial=self._offsets[index])
        with suppress(OSError):
            if all(map(self._write_bytes, (array.tobytes() for array in arrays), offsets, strict=False)):
                self._write_bytes(_IS_WRITTEN, index)

    def _write_bytes(self, content: bytes, offset: int) -> bool:
        """Return whether all of `content` was written."""
        if os.name == "nt":  # Windows has no `pwrite`, and allocates the whole file at its creation.
            self._mapping[offset : offset + len(content)] = content
            return True
        # On a full disk, a write through the mapping would raise SIGBUS.
        return os.pwrite(self._descriptor, content, offset) == len(content)


def open_cache_file(
    slot_sizes: Sequence[int], max_bytes: int, communicator: Communicator
) -> CacheFile | None:
    """Return a file with as many of the first `slot_sizes` as fit in `max_bytes`, or None if none does.

    Every rank of `communicator` must call this. The ranks of a node get the same file.
    """
    hostname, created = socket.gethostname(), None
    with ExitStack() as stack:
        if communicator.env.local_rank == 0:
            with suppress(OSError):  # Without a cache, training is only slower.
                created = _create_file(slot_sizes, max_bytes, stack)
        files = [file for host, file in communicator.all_gather((hostname, created)) if host == hostname]
        cache_file = None
        for path, slot_count in filter(None, files):
            with suppress(OSError):  # A rank in a container may have its own temporary directory.
                descriptor = os.open(path, os.O_RDWR | getattr(os, "O_TEMPORARY", 0))
                cache_file = CacheFile(descriptor, slot_sizes[:slot_count])
                break
        communicator.barrier()
    return cache_file


def _create_file(slot_sizes: Sequence[int], max_bytes: int, stack: ExitStack) -> tuple[str, int] | None:
    """Return the path and the slot count of a new file, which is unlinked when `stack` closes."""
    directory, end_offsets = tempfile.gettempdir(), list(accumulate(slot_sizes))
    disk_bytes = int(_MAX_FREE_SPACE_FRACTION * shutil.disk_usage(directory).free)
    slot_count = bisect_right(end_offsets, min(max_bytes, disk_bytes))
    if slot_count < bisect_right(end_offsets, max_bytes):
        logger.info(
            f"The sample cache is limited to {disk_bytes / 1e6:,.0f} MB, half of the free space in "
            f"{directory}. The environment variable TMPDIR selects another directory."
        )
    if not slot_count:
        return None
    file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0, prefix="robustseg-"))  # noqa: SIM115
    file.write(bytes(slot_count))  # On a full tmpfs, reading a flag in a hole would raise SIGBUS too.
    file.truncate(slot_count + end_offsets[slot_count - 1])
    return file.name, slot_count
