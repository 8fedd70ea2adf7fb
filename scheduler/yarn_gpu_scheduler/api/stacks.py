"""Collects the stacks of a job's ranks from its workers, and groups those that are equal."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence

from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.v1.debug_pb2 import GetStacksResponse, Stack, StackGroup
from yarn_gpu.v1.gang_pb2 import Errand, WorkerStacks
from yarn_gpu_scheduler.api.master_connections import Answers, MasterConnections
from yarn_gpu_scheduler.api.paging import MAX_PAGE_BYTES
from yarn_gpu_scheduler.core.model.gangs import Slot
from yarn_gpu_scheduler.core.model.jobs import Attempt

_TIMEOUT_S = 10.0
_MAX_STACKS_PER_RANK = 32
_MAX_GROUPS_PER_WORKER = 512
_SILENT = Stack(missing="Its worker did not answer.").SerializeToString()
_LEFT_OUT = Stack(missing="The answer has no room for more stacks.").SerializeToString()


class Grouping:
    """Groups a role's ranks that have equal stacks, within a size limit. Workers are untrusted."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.complete = asyncio.Event()
        self._unanswered = set(range(len(slots)))
        self._slots = slots
        # The key is a role and a serialized stack.
        self._ranks: dict[tuple[str, bytes], set[int]] = defaultdict(set)
        self._bytes = 0

    def add(self, answer: WorkerStacks) -> None:
        if answer.worker not in self._unanswered:
            return
        self._unanswered.remove(answer.worker)
        slot = self._slots[answer.worker]
        own = ranks_of(slot)
        unplaced = set(own)
        for group in answer.groups[: min(_MAX_GROUPS_PER_WORKER, _MAX_STACKS_PER_RANK * len(own))]:
            ranks = {rank for rank in group.ranks[: len(own)] if rank in own}
            key = (slot.role, group.stack.SerializeToString(deterministic=True))
            cost = 4 * len(ranks) + (0 if key in self._ranks else sum(map(len, key)) + 16)
            if ranks and self._bytes + cost <= MAX_PAGE_BYTES:
                self._bytes += cost
                self._ranks[key] |= ranks
                unplaced -= ranks
        self._ranks[slot.role, _LEFT_OUT] |= unplaced
        if not self._unanswered:
            self.complete.set()

    def groups(self) -> list[StackGroup]:
        for slot in (self._slots[worker] for worker in self._unanswered):
            self._ranks[slot.role, _SILENT].update(ranks_of(slot))
        groups = [
            StackGroup(role=role, ranks=sorted(ranks), stack=Stack.FromString(stack))
            for (role, stack), ranks in self._ranks.items()
            if ranks
        ]
        return sorted(groups, key=lambda group: (group.stack.child, group.ranks[0]))


def ranks_of(slot: Slot) -> range:
    return range(slot.first_rank, slot.first_rank + slot.ranks)


async def collect_stacks(
    masters: MasterConnections, job_id: str, attempt: Attempt
) -> GetStacksResponse:
    grouping = Grouping(attempt.slots)
    request = Errand(id=secrets.token_hex(16), attempt=attempt.number)
    with masters.debug_request(job_id, request, Answers(grouping.add)):
        await wait_for_event(grouping.complete, _TIMEOUT_S)
    return GetStacksResponse(job_id=job_id, attempt=attempt.number, groups=grouping.groups())
