"""Whether a job may run for longer than it said when it was allowed to pass others."""

from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.reserved_room import ReservedRoom


def delayed_job(planner: Planner, job: Job, ends_by_s: float, now_s: float) -> Job | None:
    """Returns the earlier job whose room `job` has borrowed, and would keep too long.

    Without this check, a short time limit that is raised after the start would beat any queue.
    """
    holding = planner.cluster.holdings.get(job.id)
    if not holding or holding.nominated or holding.yields_to_earlier:
        return None
    if ends_by_s <= holding.ends_by_s:
        return None
    cycle = planner.last_cycle
    if planner.reservations:
        for room in cycle.reserved.by_job.values() if cycle.reserved else ():
            was_due = planner.reservations.due_s(room.entry, now_s) <= holding.start_s
            is_borrowed = was_due and _is_in_the_way(planner, holding, room)
            if is_borrowed and ends_by_s > room.lent_until_s():
                return room.entry.job
        return None
    earlier = cycle.held_back_by(planner.waiting.entry_for(job, holding.sort_key, now_s))
    if not earlier or earlier.job.arrival[0] > holding.start_s:
        return None
    hosts = earlier.class_queue.hosts(planner.cluster.nodes).names
    return None if hosts.isdisjoint(holding.held) else earlier.job


def _is_in_the_way(planner: Planner, holding: Holding, room: ReservedRoom) -> bool:
    if holding.sort_key < room.entry.sort_key:
        return False
    if room.waits_for:
        return holding in planner.cluster.quotas.counted_by(room.waits_for)
    return not room.needs().keys().isdisjoint(holding.held)
