"""A worker that wakes after its lease, with its master's messages still waiting to be read."""

import asyncio
import time

from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1.job_pb2 import END_REASON_NODE_LOST
from yarn_gpu.v1.worker_pb2 import SyncWorkerResponse
from yarn_gpu.worker.host import WorkerHost
from yarn_gpu.worker.worker import Worker


def test_it_obeys_no_old_order_and_blames_no_rank(tmp_path):
    async def wake():
        host = WorkerHost()
        worker = Worker(0, Endpoint(f"unix:{tmp_path}/master", "token"), tmp_path, 45, host)
        worker._generation.report.faults.add(message="Rank 0 was killed by SIGKILL.")
        asked = worker._current_report()
        assert asked.report.faults
        later_s = time.monotonic() + leases.worker_lease_s(45) + 1
        host.monotonic_s = lambda: later_s
        order = {"start": {"attempt": 1}}
        worker._from_master(SyncWorkerResponse(order=order, lease_from_s=asked.sent_s))
        assert not worker._order.HasField("start")
        (fault,) = worker._current_report().report.faults
        assert fault.reason == END_REASON_NODE_LOST

    asyncio.run(wake())
