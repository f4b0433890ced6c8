"""Running file writes on a thread while the caller continues."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs one task at a time, in order. After a task has failed, every method raises its error."""

    def __init__(self) -> None:
        self._task: Future[None] | None = None

    def submit_task(self, task: Callable[[], None]) -> None:
        """Start `task` once the previous one has finished."""
        self.wait_until_idle()
        pool = ThreadPoolExecutor(1)
        self._task = pool.submit(task)
        pool.shutdown(wait=False)

    def raise_error(self) -> None:
        """Raise the error of a task that has failed, without waiting for one that is running."""
        if self._task and self._task.done():
            self._task.result()

    def wait_until_idle(self) -> None:
        """Block until the last task has finished, and raise its error."""
        if self._task:
            self._task.result()
