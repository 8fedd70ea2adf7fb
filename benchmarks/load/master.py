"""A master with no gang. It speaks the real protocol, on a TLS connection of its own."""

import asyncio
import random
import time

from yarn_gpu.master.pacer import Pacer
from yarn_gpu.protocol.rpc import endpoint
from yarn_gpu.protocol.rpc.calls import Outbox, call_with_retry, run_stream_with_retry
from yarn_gpu.v1 import gang_pb2, job_pb2, master_pb2
from yarn_gpu.v1.master_pb2_grpc import AllocationServiceStub
from yarn_gpu.worker.metrics.gpu_watch import READ_EVERY_S
from yarn_gpu_scheduler.core.model.resources import Resources


class Master:
    """Its job takes a step and logs two metrics each second."""

    def __init__(self, cluster, application_id, node, scheduler):
        self._cluster, self._id, self._node = cluster, application_id, node
        self._scheduler = endpoint.Endpoint(**scheduler)
        self.report = master_pb2.AllocationReport()
        self._outbox = Outbox(
            lambda: master_pb2.SyncAllocationRequest(report=self.report, sent_s=time.monotonic())
        )
        self._pacer = Pacer(self._outbox)
        self._ticker = None

    async def run(self):
        # Or all masters of this process would share one connection.
        channel = endpoint.open_async_channel(
            self._scheduler, ("grpc.use_local_subchannel_pool", 1)
        )
        stub, metadata = AllocationServiceStub(channel), self._scheduler.metadata
        try:
            claim = master_pb2.ClaimAllocationRequest(application_id=self._id, node=self._node)
            self._get_ready(
                (await call_with_retry(stub.ClaimAllocation, claim, self._scheduler)).task
            )
            await run_stream_with_retry(
                lambda: stub.SyncAllocation(metadata=metadata, wait_for_ready=True),
                self._outbox,
                self._hear,
            )
        finally:
            if self._ticker:
                self._ticker.cancel()
            await channel.close()

    def _get_ready(self, task):
        for worker, slot in enumerate(task.slots):
            node, size = slot.node, slot.resources
            self._cluster.grant(self._id, node, Resources(size.gpus, size.cpus, size.memory_mib))
            gpus = [
                gang_pb2.VisibleGpu(gpu=job_pb2.Gpu(uuid=uuid, model="Simulated", simulated=True))
                for uuid in self._cluster.gpus_of(node)
            ]
            self.report.granted.append(worker)
            self.report.ready.add(gpus=gpus)

    def _hear(self, message):
        self._pacer.follow(message.heartbeat_s)
        if message.order.stop:
            self.end(message.order.stop)
        elif message.order.attempt and not self.report.attempt:
            self.report.attempt = message.order.attempt
            del self.report.ready[:]
            for worker in message.order.workers:
                self.report.gpu_use.extend(job_pb2.GpuUse(uuid=gpu.uuid) for gpu in worker.gpus)
            self._pacer.changed(self.report)
            self._ticker = asyncio.get_running_loop().call_later(random.random(), self._step)

    def _step(self):
        self._ticker = asyncio.get_running_loop().call_later(1, self._step)
        progress = self.report.training.progress
        progress.step += 1
        progress.metrics["loss"], progress.metrics["accuracy"] = random.random(), random.random()
        if progress.step % READ_EVERY_S == 1:
            for use in self.report.gpu_use:
                use.busy_percent, use.used_memory_mib = random.randrange(80, 100), 70_000
        self._pacer.changed(self.report)

    def end(self, reason=job_pb2.END_REASON_COMPLETED):
        outcome = gang_pb2.Outcome(reason=reason, exits_confirmed=True, attempt=self.report.attempt)
        self.report.outcome.CopyFrom(outcome)
        self._pacer.changed(self.report)
