"""The worker's entry point. A container runs `-m yarn_gpu.worker` beside its credentials."""

import logging
import os
import resource
import signal
import tempfile
from pathlib import Path

from yarn_gpu.base.clocks import run_awake
from yarn_gpu.protocol import credentials, leases
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.processes.shim import adopt_orphans
from yarn_gpu.worker.setup.scratch import scratch_parent
from yarn_gpu.worker.worker import Worker


async def _main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s worker: %(message)s")
    adopt_orphans()
    # NCCL and MPI lock the memory that InfiniBand and RoCE use. Ranks inherit this limit.
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    if credentials.WORKER_VARIABLE not in os.environ:
        from yarn_gpu.containers.late_env import late_env

        os.environ.update(await late_env())
    address = os.environ[credentials.MASTER_ADDRESS_VARIABLE]
    master = credentials.read_worker_credentials(Path(), address)
    index = int(os.environ[credentials.WORKER_VARIABLE])
    silence_s = float(os.environ.get(credentials.SILENCE_VARIABLE, leases.MIN_SILENCE_S))
    parent = scratch_parent(os.getuid())
    with tempfile.TemporaryDirectory(prefix="yarn-gpu-", dir=parent) as scratch:
        dismissed = await Worker(index, master, Path(scratch), silence_s, WorkerHost()).run()
    # gRPC's own shutdown can take seconds, while YARN keeps the container's GPUs.
    # After YARN's own SIGTERM, any other code would replace the cause that it has recorded.
    os._exit(0 if dismissed else 128 + signal.SIGTERM)


if __name__ == "__main__":
    run_awake(_main())
