"""Calls on a sweep as a whole. `Client.submit` makes one, and returns its first job."""

import math
import time
from collections.abc import Iterator

from yarn_gpu.client import Client
from yarn_gpu.client.job_calls import ENDED
from yarn_gpu.errors import WaitTimeoutError, YarnGpuError
from yarn_gpu.protocol.references import is_sweep_id
from yarn_gpu.v1 import job_pb2, sweep_pb2
from yarn_gpu.v1.spec_pb2 import Ranking
from yarn_gpu.v1.sweep_pb2 import Sweep, SweepJob
from yarn_gpu.v1.sweep_pb2_grpc import SweepServiceStub

_DEADLINE_S = 30.0
_LOOK_S = 2.0


def is_over(sweep: Sweep | SweepJob) -> bool:
    return sweep.state in ENDED


def find(client: Client, text: str) -> job_pb2.Job | Sweep:
    """Whichever of the two `text` names."""
    if not is_sweep_id(text):
        try:
            return client.get_job(text)
        except YarnGpuError as error:
            if error.reason != "NOT_A_JOB":
                raise
    return get_sweep(client, text)


def get_sweep(client: Client, text: str, best: Ranking | None = None) -> Sweep:
    """Its jobs come best first, by `best` or else by the sweep's own."""
    request = sweep_pb2.GetSweepRequest(sweep_id=text, best=best)
    return client.invoke(
        lambda channel, metadata: SweepServiceStub(channel).GetSweep(
            request, timeout=_DEADLINE_S, metadata=metadata
        )
    ).sweep


def cancel_sweep(client: Client, text: str) -> Sweep:
    # By the time of a retry, a name could mean another sweep.
    sweep_id = text if is_sweep_id(text) else get_sweep(client, text).id
    request = sweep_pb2.CancelSweepRequest(sweep_id=sweep_id)
    return client.invoke(
        lambda channel, metadata: SweepServiceStub(channel).CancelSweep(
            request, timeout=_DEADLINE_S, metadata=metadata
        )
    ).sweep


def watch_sweep(
    client: Client, text: str, *, timeout_s: float = math.inf, every_s: float = _LOOK_S
) -> Iterator[Sweep]:
    """Yield the sweep now and about `every_s`, until its jobs have ended or the time is up."""
    deadline = time.monotonic() + timeout_s

    def look(text: str) -> Sweep:
        request = sweep_pb2.GetSweepRequest(sweep_id=text)
        return client.ask_patiently(lambda c: SweepServiceStub(c).GetSweep, request, deadline).sweep

    yield (sweep := look(text))
    while not is_over(sweep) and (left_s := deadline - time.monotonic()) > 0:
        # One job is watched, the likeliest to end last, and the others are looked at in between.
        job_id = max((job.id for job in sweep.jobs if not is_over(job)), key=_number)
        for _ in client.watch(job_id, timeout_s=min(left_s, every_s)):
            pass
        yield (sweep := look(sweep.id))


def wait_for_sweep(client: Client, text: str, *, timeout_s: float = math.inf) -> Sweep:
    """Return the sweep once all its jobs have ended, however they ended."""
    for sweep in watch_sweep(client, text, timeout_s=timeout_s, every_s=math.inf):
        if is_over(sweep):
            return sweep
    raise WaitTimeoutError(f"{sweep.id} has not ended after {timeout_s:g} s. {sweep.message}")


def _number(job_id: str) -> int:
    return int(job_id.partition("-")[0])
