"""A master between two schedulers, over real gRPC."""

import asyncio

import grpc

from yarn_gpu.containers.host import Host
from yarn_gpu.master.scheduler_link import SchedulerLink
from yarn_gpu.protocol.rpc.calls import Outbox
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1 import master_pb2 as wire
from yarn_gpu.v1 import master_pb2_grpc


class Scripted(master_pb2_grpc.AllocationServiceServicer):
    """It sends what the test puts into `script`, and disowns the master at a None."""

    async def start(self):
        self.script, self.server = asyncio.Queue(), grpc.aio.server()
        master_pb2_grpc.add_AllocationServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        await self.server.start()
        return self

    def say(self, **fields):
        self.script.put_nowait(wire.SyncAllocationResponse(**fields))

    async def SyncAllocation(self, _requests, context):
        while (message := await self.script.get()) is not None:
            await context.write(message)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "")


def test_a_master_takes_no_order_lease_errand_or_address_from_an_older_epoch():
    async def talk():
        old, new, heard = await Scripted().start(), await Scripted().start(), asyncio.Queue()
        link = SchedulerLink(Endpoint(old.address, "token"), Host())
        outbox = Outbox(wire.SyncAllocationRequest)
        # Every heartbeat is then overdue at once, so the master keeps both streams open.
        outbox.heartbeat_s = 1e-9
        outbox.write_to = lambda _stream: asyncio.Event().wait()
        talking = asyncio.create_task(link.sync_allocation(outbox, heard.put_nowait))
        try:
            both = f"{old.address},{new.address}"
            old.say(order={"attempt": 1}, epoch=5, schedulers={"address": both})
            assert (await heard.get()).epoch == 5
            new.say(order={"attempt": 1}, epoch=6)
            new.say(errand={"id": "wanted"})
            assert (await heard.get()).epoch == 6
            assert (await heard.get()).errand.id == "wanted"
            old.say(errand={"id": "stale"})
            stop = {"stop": "END_REASON_CANCELLED"}
            old.say(order=stop, epoch=5, lease_from_s=99, schedulers={"address": old.address})
            old.script.put_nowait(None)
            await talking
            assert heard.empty()
            assert (link.epoch, link.endpoint.address, link.new_schedulers.address) == (
                6,
                both,
                both,
            )
        finally:
            talking.cancel()
            await asyncio.gather(old.server.stop(None), new.server.stop(None))

    asyncio.run(asyncio.wait_for(talk(), 60))
