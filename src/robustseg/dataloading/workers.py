"""Worker processes that fill batches in shared memory, so that loading does not hold the trainer's GIL.

torch's `DataLoader` does not fit: it needs a large /dev/shm, and reports a dead worker from a signal handler
in the middle of a step, where no checkpoint can be saved.
"""

import math
import mmap
import multiprocessing
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import cv2
import numpy as np
import torch

from robustseg.errors import UserError
from robustseg.formats.images import Pixels

# Writes the batch of a step into the arrays.
type BatchWriter = Callable[[int, Sequence[Pixels]], None]


@contextmanager
def start_workers(
    write_batch: BatchWriter, shapes: Sequence[tuple[int, ...]], worker_count: int
) -> Iterator[BatchWriter]:
    """Yield a thread-safe `write_batch` for arrays of `shapes`, which runs in `worker_count` processes.

    The processes are forked, so they need no pickling and no `__main__` guard. For one worker, and where
    forking is unsafe or forbidden, this yields `write_batch` itself.
    """
    if worker_count == 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield write_batch
        return
    idle_workers = SimpleQueue[_Worker]()

    def write_in_worker(step: int, arrays: Sequence[Pixels]) -> None:
        worker = idle_workers.get()
        try:
            worker.write_batch(step, arrays)
        finally:
            idle_workers.put(worker)

    with ExitStack() as stack:
        for _ in range(worker_count):
            worker = _Worker(write_batch, shapes)
            stack.callback(worker.stop_process)
            idle_workers.put(worker)
        yield write_in_worker


class _Worker:
    def __init__(self, write_batch: BatchWriter, shapes: Sequence[tuple[int, ...]]) -> None:
        self._buffers = [np.ndarray(shape, np.uint8, mmap.mmap(-1, math.prod(shape))) for shape in shapes]
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=self._serve_requests, args=(write_batch, child_connection), daemon=True
        )
        # Python warns about any fork with threads. The child uses none of the parent's thread pools.
        with child_connection, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()

    def write_batch(self, step: int, arrays: Sequence[Pixels]) -> None:
        try:
            self._connection.send(step)
            error = self._connection.recv()
        except EOFError, ConnectionError:
            self._process.join()
            raise UserError(
                f"A data loading worker (pid {self._process.pid}) died with exit code "
                f"{self._process.exitcode}. If the system killed it for lack of memory, lower `workers`."
            ) from None
        if error:
            raise error
        for array, buffer in zip(arrays, self._buffers, strict=True):
            np.copyto(array, buffer)

    def stop_process(self) -> None:
        self._process.kill()
        self._process.join()

    def _serve_requests(self, write_batch: BatchWriter, connection: Connection) -> None:
        self._connection.close()  # The connection then ends with the parent, even after SIGKILL.
        for signal_number in signal.SIGINT, signal.SIGTERM:  # The parent first saves a checkpoint.
            signal.signal(signal_number, signal.SIG_IGN)
        torch.set_num_threads(1)
        cv2.setNumThreads(0)
        np.random.seed()  # A transform that uses a global generator would draw the same in every worker.
        torch.default_generator.seed()
        with suppress(EOFError, ConnectionError):
            while True:
                error = self._capture_error(write_batch, connection.recv())
                print(end="", flush=True)  # A transform may have printed, and this process ends by SIGKILL.
                connection.send(error)

    def _capture_error(self, write_batch: BatchWriter, step: int) -> Exception | None:
        """Fill the buffers for `step`, and return any error in a form that can be pickled."""
        try:
            write_batch(step, self._buffers)
        except Exception as error:
            result: Exception = RuntimeError(f"{type(error).__name__}: {error}")
            with suppress(Exception):  # Not every exception survives pickling.
                result = pickle.loads(pickle.dumps(error))
            if not isinstance(error, UserError):
                result.add_note(f"In a data loading worker:\n{traceback.format_exc()}")
            return result
        return None
