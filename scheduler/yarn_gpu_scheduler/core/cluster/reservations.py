"""Who holds resources, in the terms that planning needs."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Rank
from yarn_gpu_scheduler.core.model.resources import Resources

# Everyone, a queue, or one user in a queue.
Scope = tuple[str, ...]
_RANK = attrgetter("rank")


@dataclass(slots=True, eq=False)
class Holder:
    """A live allocation; or a promise, to a waiting job, of what others are stopping to free."""

    job: Job
    held: Mapping[str, Resources]
    total: Resources
    rank: Rank
    start_s: float
    # By its time limit; infinite without one.
    ends_by_s: float
    # It stops for any job that ranks before it.
    yields_to_earlier: bool
    # It stops for a queue that wants its guarantee back.
    gives_back: bool
    # It stops for a higher priority.
    stoppable: bool
    # A nomination has no allocation yet, and so no number.
    allocation_number: int = 0
    promised: bool = False
    # It is stopping already, and will be gone within `max_grace`.
    leaving: bool = False
    # It is within its queue's guarantee, so no other queue's job stops it.
    guaranteed: bool = False


class Ranked:
    """The holders that could be stopped, in order of rank within each scope."""

    def __init__(self) -> None:
        self._scopes: dict[Scope, list[Holder]] = {}

    def add(self, holder: Holder) -> None:
        if holder.stoppable:
            for scope in _scopes(holder.job):
                insort(self._scopes.setdefault(scope, []), holder, key=_RANK)

    def remove(self, holder: Holder) -> None:
        if holder.stoppable:
            for scope in _scopes(holder.job):
                holders = self._scopes[scope]
                del holders[holders.index(holder, bisect_left(holders, holder.rank, key=_RANK))]

    def any_after(self, rank: Rank) -> bool:
        holders = self._scopes.get(())
        return holders[-1].rank > rank if holders else False

    def after(self, rank: Rank | None, scope: Scope = ()) -> list[Holder]:
        """The last comes first. With no rank, all of them."""
        holders = self._scopes.get(scope, [])
        return holders[bisect_right(holders, rank, key=_RANK) if rank else 0 :][::-1]

    def between(self, one: Rank, other: Rank) -> list[Holder]:
        holders = self._scopes.get((), [])
        first = bisect_left(holders, min(one, other), key=_RANK)
        return holders[first : bisect_right(holders, max(one, other), key=_RANK)]


def _scopes(job: Job) -> tuple[Scope, ...]:
    return (), (job.request.queue,), (job.request.queue, job.owner)
