"""Decides whether a node is to blame for a failure, and which nodes the job then avoids."""

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job, Outcome
from yarn_gpu_scheduler.core.planning.waiting import avoiding
from yarn_gpu_scheduler.core.policies import retry_policy

# The longest that a job waits for other nodes while a node that it failed on is idle.
AVOID_NODES_S = 120
_NODE_FAULTS = (EndReason.START_FAILED, EndReason.NODE_LOST)
_NODE_OR_JOB_FAULTS = (EndReason.RANK_FAILED, EndReason.STALLED, EndReason.LAUNCH_FAILED)
_NODES_KEPT = 8


def blamed_node(allocation: Allocation, outcome: Outcome) -> str:
    if outcome.worker is None or outcome.reason not in (*_NODE_FAULTS, *_NODE_OR_JOB_FAULTS):
        return ""
    return allocation.slots[outcome.worker].node if outcome.worker < len(allocation.slots) else ""


def record_node_outcome(
    cluster: Cluster, job: Job, allocation: Allocation, outcome: Outcome, now_s: float
) -> None:
    """Updates the nodes' health, and the nodes that the job avoids, from an outcome.

    Call it before the attempt, if there was one, is marked as ended.
    """
    attempt, node = job.attempt, blamed_node(allocation, outcome)
    completed = outcome.reason == EndReason.COMPLETED
    if attempt and (completed or retry_policy.went_well(job, attempt, now_s)):
        cluster.health.went_well(job, allocation.nodes, now_s)
        job.retry.failed_on = ()
    job.retry.avoid_nodes_until_s = 0
    if not node:
        return
    cluster.health.failed(job, node, own_fault=outcome.reason in _NODE_OR_JOB_FAULTS, now_s=now_s)
    others = [other for other in job.retry.failed_on if other != node]
    job.retry.failed_on = (*others, node)[-_NODES_KEPT:]
    elsewhere = avoiding(job.request.groups, job.retry.failed_on)
    if cluster.nodes.gang_hosts(elsewhere, job.worker_counts[0], job.request.queue).fits:
        job.retry.avoid_nodes_until_s = now_s + AVOID_NODES_S
