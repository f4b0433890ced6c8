"""Running a job in this process, in the processes of torchrun or srun, or in new worker processes."""

import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from robustseg.distributed.communicator import Communicator
from robustseg.distributed.job_directory import JobDirectory
from robustseg.errors import UserError, format_argument, require_at_least
from robustseg.system.launch_env import STORE_PATH_VARIABLE, DistributedEnv, get_distributed_env

MAX_DEVICES = 64

_LOOPBACK_INTERFACE_INDEX = 1


def run_distributed[Value](
    job: Callable[[Communicator], Value], devices: int | None, nodes: int | None = None
) -> Value:
    """Run `job` in `devices` processes on each of `nodes` nodes, and return its result.

    Under torchrun or srun, their processes run `job`, each on its own if `devices` is 1. Otherwise several
    processes are started by torch's elastic launcher: `job` must then be picklable, and the result is that
    of local rank 0.
    """
    if devices is not None and not 1 <= devices <= MAX_DEVICES:
        raise UserError(f"{format_argument('devices')} must be from 1 to {MAX_DEVICES}; got {devices}.")
    require_at_least("nodes", nodes, 1)
    env, device_count, node_count = get_distributed_env(), devices or 1, nodes or 1
    if device_count * node_count == 1 and (devices == 1 or env.world_size == 1):
        return job(Communicator())
    if env.world_size == 1:
        return cast(Value, _launch_workers(job, device_count, node_count))
    _require_matching_topology(env, devices, nodes)
    from robustseg.distributed.process_group import join_process_group  # Imports torch.

    with join_process_group(env) as communicator:
        return job(communicator)


def _require_matching_topology(env: DistributedEnv, devices: int | None, nodes: int | None) -> None:
    node_count = env.world_size // env.local_world_size
    if devices not in (None, env.local_world_size) or nodes not in (None, node_count):
        raise UserError(
            f"The launcher started {env.world_size} processes, {env.local_world_size} on each node, which "
            f"does not match devices={devices} and nodes={nodes}. Omit {format_argument('devices')} and "
            f"{format_argument('nodes')}, and start one process for each device."
        )


def _launch_workers(job: Callable[[Communicator], object], device_count: int, node_count: int) -> object:
    node_rank = _read_node_rank(node_count)
    from robustseg.distributed.elastic import run_elastic_agent  # Imports torch.

    with tempfile.TemporaryDirectory(prefix="robustseg-") as temp_directory:
        job_directory = JobDirectory(Path(temp_directory))
        job_directory.write_job(job)
        shared_variables = _build_shared_variables(job_directory, device_count, node_count)
        worker_variables = [
            shared_variables | {"RANK": str(node_rank * device_count + local_rank)}
            for local_rank in range(device_count)
        ]
        with job_directory.hold_launcher_lock() as kill_workers:
            exit_statuses = run_elastic_agent(job_directory, worker_variables, kill_workers)
            results = job_directory.read_results()  # Without the lock, a watchdog may delete them.
            if exit_statuses:
                raise job_directory.find_root_error() or _find_crash(results, exit_statuses)
    return results[0]


def _read_node_rank(node_count: int) -> int:
    if node_count == 1:
        return 0
    node_rank, has_endpoint = os.environ.get("NODE_RANK", ""), {"MASTER_ADDR", "MASTER_PORT"} <= {*os.environ}
    if not (has_endpoint and node_rank.isdecimal() and int(node_rank) < node_count):
        raise UserError(
            f"{format_argument('nodes', node_count)} needs MASTER_ADDR and MASTER_PORT (the first node, and "
            f"a free port on it) and NODE_RANK (0 to {node_count - 1}) in each node's environment. Set "
            "them, or start the job with torchrun or srun."
        )
    return int(node_rank)


def _build_shared_variables(
    job_directory: JobDirectory, device_count: int, node_count: int
) -> dict[str, str]:
    """Return the environment variables that all of this node's workers get."""
    defaults = {"OMP_WAIT_POLICY": "PASSIVE"}  # Spinning threads would starve those of the other workers.
    variables = {"WORLD_SIZE": str(device_count * node_count), "PYTHONPATH": os.pathsep.join(sys.path)}
    if node_count == 1:  # With a file store and gloo on loopback, no port is reserved or exposed.
        defaults["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
        variables[STORE_PATH_VARIABLE] = str(job_directory.store_path)
    else:
        variables |= {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    return variables | {name: os.environ.get(name, value) for name, value in defaults.items()}


def _find_crash(results: Mapping[int, Any], exit_statuses: Mapping[int, int]) -> BaseException:
    """Return an error for the first worker in `exit_statuses` that crashed, or else a stored error."""
    for index, (local_rank, status) in enumerate(exit_statuses.items()):
        is_terminated_by_agent = index > 0 and status in (-signal.SIGTERM, -signal.SIGKILL)
        if not (is_terminated_by_agent or isinstance(results.get(local_rank), BaseException)):
            return UserError(_describe_crash(local_rank, status))
    return next(result for result in results.values() if isinstance(result, BaseException))


def _describe_crash(local_rank: int, status: int) -> str:
    worker = f"The worker with local rank {local_rank}"
    if status > 0:
        return f"{worker} failed with exit status {status}. See its output above."
    message = f"{worker} was killed by {signal.Signals(-status).name}. Rerun the command to resume."
    if status == -signal.SIGKILL:
        message += f" If memory ran out, use fewer {format_argument('devices')} or a larger `accumulate`."
    return message
