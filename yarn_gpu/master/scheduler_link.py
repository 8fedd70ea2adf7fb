"""A master's calls to whichever of its schedulers is active."""

import asyncio
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc

from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.containers.host import Host
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.calls import (
    AGAIN_S,
    Outbox,
    call_with_retry,
    first_of,
    run_stream_with_retry,
)
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1 import master_pb2 as wire
from yarn_gpu.v1.gang_pb2 import Schedulers, Slot
from yarn_gpu.v1.master_pb2_grpc import AllocationServiceStub

# After this many missed heartbeats, the other schedulers are called too.
_MISSED_HEARTBEATS = 3
# Every master of a cluster calls a standby during a takeover, and must not slow that down.
_STANDBY_AGAIN_S = 1.0


class SchedulerLink:
    """Finds the active scheduler, learns of new standbys, and ignores a scheduler that is stale."""

    def __init__(self, endpoint: Endpoint, host: Host) -> None:
        # The endpoint has the current allocation's token, and `_own_token` is that of the launch.
        self.endpoint = endpoint
        self._own_token = endpoint.token
        # The highest epoch that any scheduler has sent.
        self.epoch = 0
        # The schedulers, if they have changed since the claim. Workers are told of them.
        self.new_schedulers: Schedulers | None = None
        self._now_s = host.monotonic_s
        self._open_channel = functools.cache(host.open_channel)
        self._active = endpoint.addresses[0]
        self._heard_s = -math.inf
        self._changed = asyncio.Event()

    async def await_allocation(
        self, request: wire.AwaitAllocationRequest, timeout_s: float
    ) -> Sequence[Slot]:
        """Return the slots of the master's next allocation, if any. Later calls use its token."""
        self.endpoint, self.new_schedulers = replace(self.endpoint, token=self._own_token), None
        answer = await self._call(
            lambda channel: AllocationServiceStub(channel).AwaitAllocation, request, timeout_s
        )
        if answer.token:
            self.endpoint, self._heard_s = replace(self.endpoint, token=answer.token), -math.inf
        return list(answer.slots)

    async def claim_allocation(
        self, request: wire.ClaimAllocationRequest
    ) -> wire.ClaimAllocationResponse:
        answer: wire.ClaimAllocationResponse = await self._call(
            lambda channel: AllocationServiceStub(channel).ClaimAllocation, request, leases.CLAIM_S
        )
        return answer

    def relay_session(self) -> Any:
        return self._stub(self._active).RelaySession(metadata=self.endpoint.metadata)

    async def sync_allocation(
        self,
        outbox: Outbox[wire.SyncAllocationRequest],
        receive: Callable[[wire.SyncAllocationResponse], None],
    ) -> None:
        """Exchange reports and orders until a scheduler refuses the master's token.

        While the active scheduler is silent, there is a stream to each of the others too. Its own
        stays open, because it may only be slow.
        """
        streams: dict[str, asyncio.Task[None]] = {}
        try:
            while not (ended := [task for task in streams.values() if task.done()]):
                wanted = self.endpoint.addresses
                left_s = self._heard_s + _MISSED_HEARTBEATS * outbox.heartbeat_s - self._now_s()
                has_choice = wanted != (self._active,)
                if left_s > 0:
                    wanted = (self._active,)
                for address in [each for each in streams if each not in (*wanted, self._active)]:
                    streams.pop(address).cancel()
                for address in wanted:
                    if address not in streams:
                        stream = asyncio.create_task(self._stream(address, outbox, receive))
                        stream.add_done_callback(lambda _: self._changed.set())
                        streams[address] = stream
                self._changed.clear()
                await wait_for_event(self._changed, left_s if has_choice and left_s > 0 else None)
            ended[0].result()
        finally:
            for task in streams.values():
                task.cancel()

    async def _stream(
        self,
        address: str,
        outbox: Outbox[wire.SyncAllocationRequest],
        receive: Callable[[wire.SyncAllocationResponse], None],
    ) -> None:
        epoch = 0

        def dial() -> Any:
            if address == self._active and self._heard_s > -math.inf:
                # Its stream broke, so there is no silence to wait for.
                self._heard_s = -math.inf
                self._changed.set()
            stub = self._stub(address)
            return stub.SyncAllocation(metadata=self.endpoint.metadata, wait_for_ready=True)

        def hear(message: wire.SyncAllocationResponse) -> None:
            nonlocal epoch
            # A stream begins with an order, and its requests have the epoch of the last one.
            if message.HasField("order"):
                epoch = message.epoch
            if self._is_stale(epoch):
                return
            was_quiet = self._now_s() >= self._heard_s + _MISSED_HEARTBEATS * outbox.heartbeat_s
            if was_quiet or address != self._active:
                self._changed.set()
            self._active, self._heard_s, self.epoch = address, self._now_s(), epoch
            if self._learn(message.schedulers):
                self.new_schedulers = message.schedulers
                self._changed.set()
            receive(message)

        again_s = _STANDBY_AGAIN_S if len(self.endpoint.addresses) > 1 else AGAIN_S
        await run_stream_with_retry(dial, outbox, hear, again_s)

    def _is_stale(self, epoch: int) -> bool:
        return epoch < self.epoch

    async def _call(self, method_of: Callable[[Any], Any], request: Any, timeout_s: float) -> Any:
        async def ask(address: str) -> tuple[str, Any]:
            method = method_of(self._channel(address))
            return address, await call_with_retry(method, request, self.endpoint, timeout_s)

        self._active, answer = await first_of(map(ask, self.endpoint.addresses))
        self._learn(answer.schedulers)
        return answer

    def _learn(self, schedulers: Schedulers) -> bool:
        """Take note of where the schedulers are, and return whether that is new."""
        before = self.endpoint
        if schedulers.address:
            self.endpoint = replace(
                before, address=schedulers.address, certificate=schedulers.certificate
            )
        return self.endpoint != before

    def _channel(self, address: str) -> grpc.aio.Channel:
        return self._open_channel(replace(self.endpoint, address=address, token=self._own_token))

    def _stub(self, address: str) -> Any:
        return AllocationServiceStub(self._channel(address))
