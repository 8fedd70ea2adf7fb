"""A master's life: it asks the scheduler for an allocation, runs that, and may ask for another."""

import asyncio
import contextlib
import logging

import grpc

from yarn_gpu.containers.host import Host
from yarn_gpu.containers.interface import Containers
from yarn_gpu.master.held_containers import HeldContainers
from yarn_gpu.master.master import Master
from yarn_gpu.master.scheduler_link import SchedulerLink
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.v1.job_pb2 import END_REASON_COMPLETED
from yarn_gpu.v1.master_pb2 import AwaitAllocationRequest, ClaimAllocationRequest

_log = logging.getLogger(__name__)
# A master that has served a job exits if the scheduler is away for this long. A scheduler that
# has restarted would turn it away in any case.
_SCHEDULER_AWAY_S = 15.0


async def serve(credentials: MasterCredentials, containers: Containers, host: Host) -> bool:
    """Run allocations until the master is no longer wanted. Return False if its last one failed."""
    scheduler = SchedulerLink(credentials.scheduler, host)
    held = HeldContainers(containers, are_kept=credentials.keeps_containers)
    where = {"application_id": containers.application_id, "node": containers.node}
    has_succeeded, has_served = True, False
    _log.info("Asking the scheduler for an allocation.")
    try:
        while True:
            timeout_s = _SCHEDULER_AWAY_S if has_served else leases.CLAIM_S
            slots = await scheduler.await_allocation(AwaitAllocationRequest(**where), timeout_s)
            if not slots:
                await held.release()
                continue
            held.request(slots)
            has_succeeded, has_served = False, True
            claim = await scheduler.claim_allocation(ClaimAllocationRequest(**where))
            _log.info("Serving job %s, allocation %s.", claim.task.job_id, claim.task.allocation)
            containers.show_job(claim.task.job_id)
            master = Master(credentials, held, containers.host, host, scheduler, claim)
            has_succeeded = (await master.run()).reason == END_REASON_COMPLETED
            if not master.may_serve_another:
                break
    except grpc.aio.AioRpcError as error:
        address = credentials.scheduler.address
        _log.info("No gang from the scheduler at %s: %s", address, error.details())
        # A master that never got an allocation has failed, unless it was merely not needed.
        if not has_served:
            has_succeeded = error.code() == grpc.StatusCode.UNAUTHENTICATED
    # YARN would end the containers too, but only some seconds after the master.
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(held.release(), leases.HEARTBEAT_S)
    return has_succeeded
