"""Who holds resources, in the terms that planning needs."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import Resources

# Everyone, a queue, or one user in a queue.
Scope = tuple[str, ...]
_SORT_KEY = attrgetter("sort_key")


@dataclass(slots=True, eq=False)
class Reservation:
    """A live allocation; or a promise, to a waiting job, of what others are stopping to free."""

    job: Job
    held: Mapping[str, Resources]
    total: Resources
    sort_key: SortKey
    start_s: float
    # By its time limit; infinite without one.
    ends_by_s: float
    # It stops for any job that ranks before it.
    yields_to_earlier: bool
    # It stops for a queue that wants its guarantee back.
    reclaimable: bool
    # It stops for a higher priority.
    preemptible: bool
    # A nomination has no allocation yet, and so no number.
    allocation_number: int = 0
    nominated: bool = False
    # It is stopping already, and will be gone within `max_grace`.
    terminating: bool = False
    # It is within its queue's guarantee, so no other queue's job stops it.
    guaranteed: bool = False


class PreemptibleIndex:
    """The holders that could be stopped, in order of rank within each scope."""

    def __init__(self) -> None:
        self._scopes: dict[Scope, list[Reservation]] = {}

    def add(self, reservation: Reservation) -> None:
        if reservation.preemptible:
            for scope in _scopes(reservation.job):
                insort(self._scopes.setdefault(scope, []), reservation, key=_SORT_KEY)

    def remove(self, reservation: Reservation) -> None:
        if reservation.preemptible:
            for scope in _scopes(reservation.job):
                reservations = self._scopes[scope]
                del reservations[
                    reservations.index(
                        reservation, bisect_left(reservations, reservation.sort_key, key=_SORT_KEY)
                    )
                ]

    def any_after(self, sort_key: SortKey) -> bool:
        reservations = self._scopes.get(())
        return reservations[-1].sort_key > sort_key if reservations else False

    def after(self, sort_key: SortKey | None, scope: Scope = ()) -> list[Reservation]:
        """The last comes first. With no rank, all of them."""
        reservations = self._scopes.get(scope, [])
        return reservations[
            bisect_right(reservations, sort_key, key=_SORT_KEY) if sort_key else 0 :
        ][::-1]

    def between(self, one: SortKey, other: SortKey) -> list[Reservation]:
        reservations = self._scopes.get((), [])
        first = bisect_left(reservations, min(one, other), key=_SORT_KEY)
        return reservations[first : bisect_right(reservations, max(one, other), key=_SORT_KEY)]


def _scopes(job: Job) -> tuple[Scope, ...]:
    return (), (job.request.queue,), (job.request.queue, job.owner)
