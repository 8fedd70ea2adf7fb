"""The variables that a job's processes get."""

import functools
import hmac
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from yarn_gpu.base.files import write_private
from yarn_gpu.containers.folders import folders_on_all_disks
from yarn_gpu.protocol.passed_variables import without_scheduler_paths
from yarn_gpu.protocol.rpc.endpoint import is_loopback
from yarn_gpu.protocol.slots import members_of, world_size_of
from yarn_gpu.spec import JobSpec
from yarn_gpu.spec.role_checks import hosts_variable
from yarn_gpu.storage.hdfs import tokens
from yarn_gpu.training._placement import GANG_VARIABLE
from yarn_gpu.v1.gang_pb2 import Slot, Task, VisibleGpu
from yarn_gpu.v1.worker_pb2 import Start
from yarn_gpu.worker.launchers.variables import addresses_by_role

# What YARN sets HOME to unless told otherwise. No job can write there.
_YARN_HOME = "/home/"
_HOMES = ("HADOOP_HOME", "HADOOP_HDFS_HOME", "HADOOP_COMMON_HOME")


def container_env() -> dict[str, str]:
    """The container's variables, without those that were meant for the worker."""
    ours = ("SKEIN_", "YARN_GPU_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    if env.get("HOME", _YARN_HOME) == _YARN_HOME:
        env["HOME"] = str(Path.cwd())
    if "CONTAINER_ID" in env and "LOCAL_DIRS" in env:
        # YARN names the application's folders here, which would keep files for its later jobs.
        env["LOCAL_DIRS"] = ",".join(map(str, folders_on_all_disks(Path.cwd())))
    return env


def job_env(task: Task, slot: Slot, spec: JobSpec, address: str) -> dict[str, str]:
    """The variables that all of the job's processes on this worker share."""
    cpus = min(slot.resources.cpus, os.cpu_count() or 1)
    threads = str(max(1, cpus // slot.ranks))
    defaults = {
        # Otherwise Python holds back its output, and each rank starts a thread for every core.
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": threads,
        # CUDA then numbers the GPUs as NVML does, and not by their speed.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **(_loopback_only() if is_loopback(address) else {}),
    }
    given = {
        **without_scheduler_paths(container_env(), task.node_env),
        **hadoop_env(container_env()),
        **task.node_env,
        **{name: spec.fill(value) for name, value in spec.env.items()},
        **task.secrets,
        **spec.argv_env(),
    }
    if "OMP_NUM_THREADS" not in given:
        # A launcher in the command divides the default among its processes, but no other value.
        defaults["YARN_GPU_DEFAULT_THREADS"] = threads
    return defaults | given


def shared_secret(scheduler_token: str) -> str:
    """A secret that all workers of the allocation derive alike, and that gives no token away.

    The token for the master would not do, since every job of the application can read that.
    """
    return hmac.new(scheduler_token.encode(), b"the ranks' secret", "sha256").hexdigest()


def _loopback_only() -> dict[str, str]:
    """A gang on one machine has no reason to open its ports to the network."""
    interface = "lo" if sys.platform == "linux" else socket.if_indextoname(1)
    names = (
        "GLOO_SOCKET_IFNAME",
        "NCCL_SOCKET_IFNAME",
        "FI_TCP_IFACE",
        "FI_SOCKETS_IFACE",
        "UCX_NET_DEVICES",
        "OMPI_MCA_btl_tcp_if_include",
    )
    return dict.fromkeys(names, interface)


def rank_envs(task: Task, start: Start, worker: int) -> dict[int, dict[str, str]]:
    """The variables of each of the worker's ranks, by the rank's number."""
    slot, workers, world_size = task.slots[worker], len(members_of(task)), world_size_of(task)
    shared = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in start.gpus),
        "YARN_GPU_HOSTS": ",".join(start.addresses[:workers]),
        "YARN_GPU_JOB_ID": task.job_id,
        "YARN_GPU_ATTEMPT": start.attempt,
    }
    if slot.role:
        shared["YARN_GPU_ROLE"] = slot.role
        for role, addresses in addresses_by_role(task, start).items():
            shared[hosts_variable(role)] = ",".join(addresses)
    envs = {}
    for local_rank in range(slot.ranks):
        rank, env = slot.first_rank + local_rank, dict(shared)
        if slot.role:
            env["YARN_GPU_ROLE_INDEX"] = slot.first_role_rank + local_rank
        # A framework that finds any of these tries to join the world, which a helper is not in.
        # Several ranks on one worker still need a way to divide its GPUs.
        if not slot.helper or slot.ranks > 1:
            env |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": slot.ranks}
        if not slot.helper:
            env |= {
                "RANK": rank,
                "WORLD_SIZE": world_size,
                "NODE_RANK": worker,
                "NNODES": workers,
                "MASTER_ADDR": start.addresses[0],
                "MASTER_PORT": start.port,
                GANG_VARIABLE: f"{rank},{workers},{world_size}",
            }
        envs[rank] = {name: str(value) for name, value in env.items()}
    return envs


def own_devices_env(start: Start, visible: Sequence[VisibleGpu]) -> dict[str, str]:
    """What rank_path/_yarn_gpu_devices.py needs to know of the worker's GPUs."""
    indexes = {each.gpu.uuid: each.index for each in visible}
    pairs = (f"{indexes.get(gpu.uuid, 0)}={gpu.uuid}" for gpu in start.gpus)
    return {"YARN_GPU_OWN_DEVICES": ",".join(pairs)}


def nccl_defaults(task: Task, start: Start, worker: int) -> dict[str, str]:
    """NCCL reaches straight into the GPUs of ranks on its host, which YARN's plugin forbids.

    With a host id of its own, a worker still uses NVLink inside, and the network to the others.
    """
    host_id = f"{task.job_id}-worker-{worker}"
    return {"NCCL_HOSTID": host_id} if start.has_isolated_neighbour else {}


def hadoop_env(env: dict[str, str]) -> dict[str, str]:
    """Variables to lay under the job's own, given the container's. It may block."""
    if "CONTAINER_ID" not in env:
        return {}
    found: dict[str, str] = {}
    homes = [Path(env[name]) for name in _HOMES if env.get(name)]
    if homes:
        # PyArrow goes by the first and TensorFlow by the second. Sites set either.
        found |= {name: env.get(name) or str(homes[0]) for name in _HOMES[:2]}
    native = _holding("libhdfs.so*", [home / "lib/native" for home in homes])
    if native:
        found["ARROW_LIBHDFS_DIR"] = env.get("ARROW_LIBHDFS_DIR") or native[0]
    java = [Path(env["JAVA_HOME"])] if env.get("JAVA_HOME") else []
    servers = [home / place for home in java for place in ("lib/server", "jre/lib/amd64/server")]
    if libraries := [*_holding("libjvm.so", servers), *native]:
        before = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        found["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys([*before, *libraries]))
    if given := env.get(tokens.FILE_VARIABLE):
        file_systems = os.environ.get(tokens.FILE_SYSTEMS_VARIABLE, "")
        found[tokens.FILE_VARIABLE] = _token_file(given, file_systems)
    return found


def _holding(pattern: str, folders: list[Path]) -> list[str]:
    return [str(folder) for folder in folders if any(folder.glob(pattern))]


@functools.cache
def _token_file(given: str, file_systems: str) -> str:
    if not file_systems:
        return given
    content = Path(given).read_bytes()
    named = tokens.with_host_names(content, file_systems.split(","))
    if named == content:
        return given
    write_private(path := Path("hadoop-tokens").absolute(), named)
    return str(path)
