"""Which of our containers are surely included in the backend's reports of use."""

from collections import defaultdict, deque
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import Allocation, Job
from yarn_gpu_scheduler.core.model.resources import Resources

# YARN shows a container as in use for a moment after its ranks are gone. If the scheduler took that
# for another application's use, it would stop more jobs to make the same room.
_LINGER_S = 10


class _Grant(NamedTuple):
    learnt_s: float
    node: str
    size: Resources


class ConfirmedUsage:
    """Adds up our containers by node and by queue, so that other applications' use can be derived.

    A container counts only once a report was requested after the scheduler learnt of it.
    """

    def __init__(self) -> None:
        self.by_node: dict[str, Resources] = defaultdict(Resources)
        self.by_queue: dict[str, Resources] = defaultdict(Resources)
        self._counted: dict[str, list[_Grant]] = {}
        self._unconfirmed: dict[str, tuple[Job, list[_Grant]]] = {}
        self._lingering: deque[tuple[float, str, list[_Grant]]] = deque()

    def track(self, job: Job, allocation: Allocation, master: Resources) -> None:
        slots = allocation.slots
        grants = [
            _Grant(granted_s, slots[worker].node, slots[worker].size)
            for worker, granted_s in allocation.granted_s.items()
        ]
        if allocation.claim_s is not None:
            grants.append(_Grant(allocation.claim_s, allocation.master_node, master))
        if len(grants) != len(self._counted.get(job.id, ())):
            self._uncount(job.request.queue, self._counted.pop(job.id, []))
            self._unconfirmed[job.id] = (job, grants)

    def forget(self, job: Job, now_s: float) -> None:
        self._unconfirmed.pop(job.id, None)
        if grants := self._counted.pop(job.id, None):
            self._lingering.append((now_s + _LINGER_S, job.request.queue, grants))

    def _uncount(self, queue: str, grants: list[_Grant]) -> None:
        for _, node, size in grants:
            self.by_node[node] = self.by_node[node].minus(size)
            self.by_queue[queue] = self.by_queue[queue].minus(size)

    def confirm(self, asked_s: float) -> None:
        """Counts the containers that were known at `asked_s`, when a report was requested."""
        while self._lingering and self._lingering[0][0] <= asked_s:
            self._uncount(*self._lingering.popleft()[1:])
        unconfirmed, self._unconfirmed = self._unconfirmed, {}
        for job, grants in unconfirmed.values():
            for grant in grants:
                if grant.learnt_s > asked_s:
                    self._unconfirmed.setdefault(job.id, (job, []))[1].append(grant)
                    continue
                self._counted.setdefault(job.id, []).append(grant)
                self.by_node[grant.node] = self.by_node[grant.node].plus(grant.size)
                self.by_queue[job.request.queue] = self.by_queue[job.request.queue].plus(grant.size)
