"""Collects the stacks of a job's ranks from its workers, whose answers are untrusted."""

import asyncio
import contextlib
import secrets
from collections import defaultdict

from yarn_gpu.v1.debug_pb2 import GetStacksResponse, Stack, StackGroup
from yarn_gpu.v1.gang_pb2 import Errand, WorkerStacks
from yarn_gpu_scheduler.api.master_connections import Answers, MasterConnections
from yarn_gpu_scheduler.core.model.jobs import Attempt

_WAIT_S = 10.0
# Below gRPC's default limit on a message.
_MAX_BYTES = 3 << 20
_MAX_STACKS_PER_RANK = 32
_MAX_GROUPS_PER_WORKER = 512
_SILENT = Stack(missing="Its worker did not answer.").SerializeToString()
_LEFT_OUT = Stack(missing="The answer has no room for more stacks.").SerializeToString()


class Grouping:
    """Groups the ranks that have equal stacks, within a limit on the answer's size."""

    def __init__(self, workers: int, ranks_per_worker: int) -> None:
        self.complete = asyncio.Event()
        self._unheard = set(range(workers))
        self._each = ranks_per_worker
        self._ranks: dict[bytes, set[int]] = defaultdict(set)
        self._bytes = 0

    def add(self, answer: WorkerStacks) -> None:
        if answer.worker not in self._unheard:
            return
        self._unheard.remove(answer.worker)
        own = self._ranks_of(answer.worker)
        unplaced = set(own)
        for group in answer.groups[: min(_MAX_GROUPS_PER_WORKER, _MAX_STACKS_PER_RANK * len(own))]:
            ranks = {rank for rank in group.ranks[: len(own)] if rank in own}
            key = group.stack.SerializeToString(deterministic=True)
            cost = 4 * len(ranks) + (0 if key in self._ranks else len(key) + 16)
            if ranks and self._bytes + cost <= _MAX_BYTES:
                self._bytes += cost
                self._ranks[key] |= ranks
                unplaced -= ranks
        self._ranks[_LEFT_OUT] |= unplaced
        if not self._unheard:
            self.complete.set()

    def groups(self) -> list[StackGroup]:
        for worker in self._unheard:
            self._ranks[_SILENT].update(self._ranks_of(worker))
        groups = [
            StackGroup(ranks=sorted(ranks), stack=Stack.FromString(key))
            for key, ranks in self._ranks.items()
            if ranks
        ]
        return sorted(groups, key=lambda group: (group.stack.child, group.ranks[0]))

    def _ranks_of(self, worker: int) -> range:
        return range(worker * self._each, (worker + 1) * self._each)


async def collect_stacks(
    masters: MasterConnections, job_id: str, attempt: Attempt
) -> GetStacksResponse:
    grouping = Grouping(len(attempt.nodes), attempt.ranks_per_worker)
    request = Errand(id=secrets.token_hex(16), attempt=attempt.number)
    with (
        masters.debug_request(job_id, request, Answers(grouping.add)),
        contextlib.suppress(TimeoutError),
    ):
        await asyncio.wait_for(grouping.complete.wait(), _WAIT_S)
    return GetStacksResponse(job_id=job_id, attempt=attempt.number, groups=grouping.groups())
