"""A container's entry point. It runs `-m yarn_gpu.worker BACKEND` beside its credentials."""

import contextlib
import importlib
import logging
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

from yarn_gpu.base.clocks import run_awake
from yarn_gpu.containers import assignments
from yarn_gpu.containers.interface import Assignment
from yarn_gpu.protocol.credentials import WorkerCredentials, read_worker_credentials
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.processes.shim import adopt_orphans
from yarn_gpu.worker.processes.supervisor import UNASSIGNED_CODE, fork_workers
from yarn_gpu.worker.setup.scratch import scratch_parent
from yarn_gpu.worker.worker import Worker

# Only a worker on YARN needs these. They are imported before the first fork, and so only once.
_YARN_MODULES = ("yarn_gpu.containers.skein_store", "yarn_gpu.storage.hdfs.store")


async def _assignment(backend: str, earlier: int) -> Assignment | None:
    if backend != "yarn":
        return await assignments.wait_for_assignment(assignments.read_local_file, earlier)
    from yarn_gpu.containers.skein_store import SkeinStore

    async with contextlib.aclosing(SkeinStore()) as store:
        return await assignments.wait_for_assignment(store.read, earlier)


async def _work(backend: str, credentials: WorkerCredentials, earlier: int) -> None:
    adopt_orphans()
    try:
        assignment = await _assignment(backend, earlier)
    except TimeoutError:
        if not earlier:
            address = os.environ.get("SKEIN_APPMASTER_ADDRESS", "this machine")
            sys.exit(f"The master at {address} is silent. Check that this node can reach that one.")
        assignment = None
    if assignment is None:
        os._exit(UNASSIGNED_CODE)
    logging.info("Serving job %s as worker %s.", assignment.job_id, assignment.worker)
    master, parent = credentials.master_at(assignment.master_address), scratch_parent(os.getuid())
    with tempfile.TemporaryDirectory(prefix="yarn-gpu-", dir=parent) as scratch:
        worker = Worker(
            assignment.worker, master, Path(scratch), assignment.silence_s, WorkerHost()
        )
        dismissed = await worker.run()
    # gRPC's own shutdown can take seconds, while YARN keeps the container's GPUs.
    # After YARN's own SIGTERM, any other code would replace the cause that it has recorded.
    os._exit(0 if dismissed else 128 + signal.SIGTERM)


def _main(backend: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s worker: %(message)s")
    # NCCL and MPI lock the memory that InfiniBand and RoCE use. Ranks inherit this limit.
    hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard_limit, hard_limit))
    for module in _YARN_MODULES if backend == "yarn" else ():
        importlib.import_module(module)
    credentials = read_worker_credentials(Path())
    earlier = fork_workers() if credentials.keeps_container else 0
    run_awake(_work(backend, credentials, earlier))


if __name__ == "__main__":
    _main(sys.argv[1])
