"""The containers that a master holds, from one allocation to the next."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.containers.assignments import NEXT_JOB_S
from yarn_gpu.containers.interface import Assignment, ContainerExited, ContainerGranted, Containers
from yarn_gpu.protocol import leases
from yarn_gpu.v1.gang_pb2 import Slot, Task

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Held:
    id: str
    slot: Slot
    # How many allocations it has served before this one.
    earlier: int = 0

    def fits(self, slot: Slot) -> bool:
        return (self.slot.node, self.slot.resources) == (slot.node, slot.resources)


class HeldContainers:
    """Gives each worker a container: one that the last gang has just left, or else a new one."""

    def __init__(self, containers: Containers, *, are_kept: bool) -> None:
        """With `are_kept`, a container whose worker is dismissed waits for another assignment."""
        self._containers, self._are_kept = containers, are_kept
        self._by_worker: dict[int, _Held] = {}
        self._requests: asyncio.Task[None] | None = None
        # The assignment of worker 0, from which those of the others are made.
        self._assignment: Assignment | None = None
        self._kills: set[asyncio.Task[None]] = set()

    def request(self, slots: Sequence[Slot]) -> None:
        """Start to get a container for each slot. `assign` raises any error that this meets."""
        self._requests = asyncio.create_task(self._request(slots))

    async def _request(self, slots: Sequence[Slot]) -> None:
        """Keep the last gang's containers where they fit, and let the others go."""
        left, self._by_worker = list(self._by_worker.values()), {}
        for worker, slot in enumerate(slots):
            if self._are_kept and (held := next((each for each in left if each.fits(slot)), None)):
                left.remove(held)
                self._by_worker[worker] = _Held(held.id, slot, held.earlier + 1)
        await self._let_go(left)
        for worker, slot in enumerate(slots):
            if worker not in self._by_worker:
                await self._add(worker, slot)

    async def assign(self, task: Task, master_address: str) -> None:
        """Tell each of the requested containers whose worker it is."""
        assert self._requests
        await self._requests
        silence_s = task.silence_s or leases.MIN_SILENCE_S
        self._assignment = Assignment(0, task.job_id, 0, master_address, silence_s)
        for worker in sorted(self._by_worker):
            await self._assign(worker)

    async def poll(
        self, has_called: Callable[[int], bool]
    ) -> list[ContainerGranted | ContainerExited]:
        """Return the state of each worker's container. `has_called` says if a worker has."""
        workers = {held.id: worker for worker, held in self._by_worker.items()}
        events = []
        for event in await in_thread(self._containers.poll, workers):
            held = self._by_worker[event.worker]
            has_exited = isinstance(event, ContainerExited) and event.confirmed
            if has_exited and held.earlier and not has_called(event.worker):
                # It could not be cleared, or had waited too long. Neither is this job's fault.
                _log.info("%s has left, so worker %s gets a new container.", held.id, event.worker)
                await self._add(event.worker, held.slot)
                await self._assign(event.worker)
            else:
                events.append(event)
        return events

    async def release(self) -> None:
        """Let the last gang's containers go."""
        if self._requests:
            await asyncio.gather(self._requests, return_exceptions=True)
        left, self._by_worker = list(self._by_worker.values()), {}
        await self._let_go(left)

    async def _add(self, worker: int, slot: Slot) -> None:
        self._by_worker[worker] = _Held(await in_thread(self._containers.request, slot), slot)

    async def _assign(self, worker: int) -> None:
        assert self._assignment
        held = self._by_worker[worker]
        assignment = replace(self._assignment, earlier=held.earlier, worker=worker)
        await in_thread(self._containers.assign, held.id, assignment)

    async def _let_go(self, left: list[_Held]) -> None:
        """Each exits by itself, which frees its GPUs sooner than a kill. The kill makes sure."""
        if left:
            self._kills.add(kill := asyncio.create_task(self._kill_later(left)))
            kill.add_done_callback(self._kills.discard)
        for held in left if self._are_kept else ():
            await in_thread(self._containers.assign, held.id, None)

    async def _kill_later(self, left: Iterable[_Held]) -> None:
        await asyncio.sleep(NEXT_JOB_S)
        for held in left:
            await in_thread(self._containers.kill, held.id)
