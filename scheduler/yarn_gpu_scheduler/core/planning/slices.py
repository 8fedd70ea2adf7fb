"""Whether a job may keep its containers from one time slice to the next."""

from yarn_gpu_scheduler.core.model.holds import hold_on
from yarn_gpu_scheduler.core.model.jobs import EndReason, Job
from yarn_gpu_scheduler.core.planning.planner import Planner


def may_stay(planner: Planner, job: Job, now_s: float) -> bool:
    """Whether the job is ending its time slice, and would get the same nodes again."""
    attempt, allocation, cluster = job.attempt, job.allocation, planner.cluster
    if not (attempt and allocation and job.status.stop == EndReason.TIME_SLICE):
        return False
    if planner.anyone_waits or allocation.outcome:
        return False
    if job.time_left_s is not None and job.time_left_s <= now_s - attempt.start_s:
        return False
    # A new allocation brings new tokens, and costs least between two slices.
    lifetime_s = cluster.settings.token_lifetime_s
    next_end_s = now_s + (job.request.time_slice_s or 0)
    if lifetime_s and next_end_s > allocation.start_s + lifetime_s / 2:
        return False
    # The queues may have been reloaded since the job was admitted.
    caps = cluster.quotas.caps(job, cluster.holdings[job.id].reclaimable)
    hosts = cluster.nodes.gang_hosts(job.request.groups, job.workers, job.request.queue)
    return (
        not hold_on(job, cluster.settings)
        and all(cap.limit.holds(cap.used) for cap in caps)
        and hosts.accept(job.request.groups, allocation.nodes)
        and {*allocation.nodes}.isdisjoint(cluster.health.maintenance.closed_to(job, now_s))
    )
