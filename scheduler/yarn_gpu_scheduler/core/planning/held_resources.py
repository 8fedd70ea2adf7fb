"""Works out what a placed or a nominated job holds, and enters that in the cluster."""

from collections import Counter

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Holding
from yarn_gpu_scheduler.core.cluster.placement import demand
from yarn_gpu_scheduler.core.cluster.surplus import Surplus
from yarn_gpu_scheduler.core.model import timing
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.planning.cycle import Start


def hold_nomination(cluster: Cluster, start: Start, now_s: float) -> None:
    entry, job, master = start.entry, start.job, cluster.settings.master
    # The jobs that a resized job made room for could not know where its new master is counted.
    on_nodes = master if start.victims else NOTHING
    cluster.hold(
        Holding(
            job,
            demand(job.request.groups, start.nodes, on_nodes),
            job.total(len(start.nodes)).plus(master),
            entry.sort_key,
            now_s,
            now_s + entry.max_run_s,
            entry.request_class.yields_to_earlier,
            entry.request_class.reclaimable,
            preemptible=True,
            nominated=True,
        )
    )


def hold_allocation(
    cluster: Cluster, job: Job, allocation: Allocation, sort_key: SortKey, now_s: float
) -> bool:
    """Adds or updates the job's holding. Returns True if that could let another job start."""
    settings, holding = cluster.settings, cluster.holdings.get(job.id)
    ends_by_s, may_help = timing.ends_by_s(job, now_s), False
    # A job that goes on at once is not terminating. Nor is one whose exits are unconfirmed, since
    # it stays until its leases run out.
    terminating = (
        job.status.stop not in (None, EndReason.TOKENS_EXPIRING, EndReason.RESIZED)
        and not allocation.outcome
        and ((job.status.stop_grace_s or 0) <= settings.max_grace_s)
    )
    held = None
    if not holding or allocation.claim_s is not None:
        held = demand(job.request.groups, allocation.nodes, settings.master, allocation.master_node)
        if allocation.claim_s is not None or allocation.granted_s:
            cluster.confirmed_usage.track(job, allocation, settings.master)
    if holding and held in (None, holding.held):
        may_help = (terminating and not holding.terminating) or sort_key > holding.sort_key
        cluster.update(holding, sort_key, ends_by_s, terminating)
    elif held:
        if holding:
            cluster.release(holding)
            may_help = True
        stop_any = settings.limits(job.request.queue).stop_any
        cluster.hold(
            Holding(
                job,
                held,
                job.total().plus(settings.master),
                sort_key,
                allocation.start_s,
                ends_by_s,
                allocation.yields_to_earlier,
                reclaimable=allocation.yields_to_earlier or stop_any,
                preemptible=job.request.can_save or stop_any,
                allocation_number=allocation.number,
                terminating=terminating,
            )
        )
    if job.request.is_elastic:
        may_help |= _update_surplus(cluster, cluster.holdings[job.id], allocation)
    return may_help


def _update_surplus(cluster: Cluster, holding: Holding, allocation: Allocation) -> bool:
    """Returns True if the surplus has grown."""
    size, workers = allocation.slots[0].size, Counter(allocation.nodes)
    before = holding.surplus or Surplus(size, len(allocation.slots), workers, Counter())
    surplus = Surplus(size, holding.job.worker_counts[0], before.kept, before.given)
    if holding.surplus and surplus.min_workers != before.min_workers:
        # The script has reported its sizes, which changes its claim on the queue's guarantee.
        cluster.quotas.remove(holding)
        cluster.quotas.add(holding)
    cluster.set_surplus(holding, surplus)
    return surplus.workers > before.workers
