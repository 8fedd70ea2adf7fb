"""Ending a sandbox's jobs in good order, so that they store their files before HDFS stops."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable

from yarn_gpu.base.threads import start_thread
from yarn_gpu.client import Client
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu.v1 import job_pb2
from yarn_gpu_scheduler.tools.sandbox.folders import Layout

# A job's default grace, with time to store its files.
_TIMEOUT_S = 150
_POLL_S = 0.2
_LIVE = (
    job_pb2.JOB_STATE_PENDING,
    job_pb2.JOB_STATE_STARTING,
    job_pb2.JOB_STATE_RUNNING,
    job_pb2.JOB_STATE_STOPPING,
)


def stop_jobs(layout: Layout, progress: Callable[[str], None]) -> None:
    """Suspends each job, or cancels it if it is running and cannot save."""
    with contextlib.suppress(YarnGpuError), Client(read_endpoint(layout.client_config)) as client:
        # In a thread, since the client waits for a scheduler that does not answer.
        stopping = start_thread(_stop_all, client, progress)
        concurrent.futures.wait([stopping], _TIMEOUT_S)
        if not stopping.done() or stopping.exception():
            progress("Some jobs have not stopped. They run again at the next `sandbox up`.")


def _stop_all(client: Client, progress: Callable[[str], None]) -> None:
    asked: set[str] = set()
    while live := list(client.list_jobs(_LIVE)):
        # Waiting jobs go first, or they would take the GPUs that come free.
        for job in sorted(live, key=lambda job: _LIVE.index(job.state)):
            if job.id not in asked:
                asked.add(job.id)
                _stop(client, job.id, progress)
        time.sleep(_POLL_S)


def _stop(client: Client, job_id: str, progress: Callable[[str], None]) -> None:
    try:
        client.suspend(job_id)
        progress(f"Suspending job {job_id}")
    except YarnGpuError as error:
        if error.reason == "CANNOT_SAVE":
            client.cancel(job_id)
            progress(f"Cancelling job {job_id}")
        elif error.reason != "WRONG_STATE":
            raise
