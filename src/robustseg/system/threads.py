"""The usable core count, and prefetching on threads. Decoding and filtering release the GIL."""

import math
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from robustseg.system.cgroups import read_cpu_quota
from robustseg.system.launch_env import get_distributed_env


def count_usable_cores() -> int:
    """Return the core count within the CPU affinity mask and the cgroup quota."""
    return math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota()))


# For reading images. Writing has a pool of the same size.
IO_THREAD_COUNT = min(max(count_usable_cores() // get_distributed_env().local_world_size, 4), 16)


def map_prefetched[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    buffer_size: int | None = None,
) -> Generator[Result]:
    """Yield `function(item)` for each of `items` in order, computed on `worker_count` threads.

    At most `buffer_size` results, by default `worker_count`, are computed ahead of the consumer.
    """
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield from pool.map(function, items, buffersize=buffer_size or worker_count)
    finally:
        pool.shutdown(cancel_futures=True)
