"""The resources that each job holds, in the form that planning needs."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from yarn_gpu_scheduler.core.cluster.surplus import Surplus
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import Resources

# A scope is `()` for all jobs, `(queue,)` for one queue, or `(queue, user)` for one user.
Scope = tuple[str, ...]
_SORT_KEY = attrgetter("sort_key")


@dataclass(slots=True, eq=False)
class Holding:
    """The resources that one job holds: those of its live allocation, or of its nomination.

    A nomination keeps nodes for a waiting job while other jobs stop to free them.
    """

    job: Job
    held: Mapping[str, Resources]
    total: Resources
    sort_key: SortKey
    start_s: float
    # When the job's time limit or slice ends the holding. It is infinite without either.
    ends_by_s: float
    # The job stops for any job that sorts before it.
    yields_to_earlier: bool
    # The job stops when another queue wants its guarantee back.
    reclaimable: bool
    # The job stops for a job of a higher priority.
    preemptible: bool
    # A nomination has no allocation yet, and so no number.
    allocation_number: int = 0
    nominated: bool = False
    # The job is stopping already, and will be gone within `max_grace`.
    terminating: bool = False
    # The job is within its queue's guarantee, so no job of another queue can stop it.
    guaranteed: bool = False
    # The workers of an elastic job that any other job may take.
    surplus: Surplus | None = None
    # The GPUs that count against the queue's guarantee, which leave out an elastic job's surplus.
    claimed_gpus: int = 0

    @property
    def lasting_total(self) -> Resources:
        """What the job holds in all, without its surplus."""
        return self.total.less(self.surplus.total) if self.surplus else self.total

    def lasting(self, node: str) -> Resources:
        """Returns what the job holds on the node, without the surplus that it surely gives up."""
        return self.held[node].less(self.surplus.surely(node)) if self.surplus else self.held[node]


class PreemptibleIndex:
    """The holdings that could be preempted, ordered by sort key within each scope."""

    def __init__(self) -> None:
        self._scopes: dict[Scope, list[Holding]] = {}

    def add(self, holding: Holding) -> None:
        if holding.preemptible:
            for scope in ((), *scopes_of(holding.job)):
                insort(self._scopes.setdefault(scope, []), holding, key=_SORT_KEY)

    def remove(self, holding: Holding) -> None:
        if holding.preemptible:
            for scope in ((), *scopes_of(holding.job)):
                holdings = self._scopes[scope]
                del holdings[
                    holdings.index(holding, bisect_left(holdings, holding.sort_key, key=_SORT_KEY))
                ]

    def any_after(self, sort_key: SortKey) -> bool:
        holdings = self._scopes.get(())
        return holdings[-1].sort_key > sort_key if holdings else False

    def after(self, sort_key: SortKey | None, scope: Scope = ()) -> list[Holding]:
        """Returns the holdings that sort after the key, last first. None selects all."""
        holdings = self._scopes.get(scope, [])
        first = bisect_right(holdings, sort_key, key=_SORT_KEY) if sort_key else 0
        return holdings[first:][::-1]

    def between(self, one: SortKey, other: SortKey) -> list[Holding]:
        holdings = self._scopes.get((), [])
        first = bisect_left(holdings, min(one, other), key=_SORT_KEY)
        return holdings[first : bisect_right(holdings, max(one, other), key=_SORT_KEY)]


def scopes_of(job: Job) -> tuple[Scope, Scope]:
    """Returns the scopes in which a cap can count the job: its queue, and its owner there."""
    return (job.request.queue,), (job.request.queue, job.owner)
