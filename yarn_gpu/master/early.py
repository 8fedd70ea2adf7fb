"""Waits for a job's admission, in a master that was started while the job was still queued."""

import logging
from dataclasses import replace
from typing import Any

import grpc

from yarn_gpu.containers.host import Host
from yarn_gpu.containers.interface import Containers
from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.protocol.rpc.retry import call_with_retry
from yarn_gpu.v1.early_master_pb2 import AwaitAllocationRequest
from yarn_gpu.v1.early_master_pb2_grpc import EarlyMasterServiceStub

_log = logging.getLogger(__name__)
# An early master exits if the scheduler is away for longer than this.
_TIMEOUT_S = 120


async def await_allocation(
    credentials: MasterCredentials, containers: Containers, host: Host
) -> MasterCredentials | None:
    """The credentials to claim the allocation with; or None if this master is no longer wanted."""
    if not credentials.early:
        return credentials
    scheduler: Any = EarlyMasterServiceStub(host.open_channel(credentials.scheduler))
    request = AwaitAllocationRequest(application_id=containers.application_id, node=containers.node)
    _log.info("Started early. It asks for no container until the job is admitted.")
    while True:
        try:
            answer = await call_with_retry(
                scheduler.AwaitAllocation, request, credentials.scheduler, _TIMEOUT_S
            )
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                raise
            _log.info("No longer wanted. If the job still waits, it gets another master.")
            return None
        if answer.token:
            endpoint = replace(credentials.scheduler, token=answer.token)
            return replace(credentials, scheduler=endpoint, early=False)
