"""Why a job waits, with numbers. Worked out on reading, so that no event rewrites the queue."""

from collections.abc import Iterable

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.cluster.placement import room
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.cluster.sizing import accepted_nodes, never_fits
from yarn_gpu_scheduler.core.explain.messages import other_users
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import Wait
from yarn_gpu_scheduler.core.model.resources import KEYS, NOTHING, Resources, amount
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.waiting import Place, Shape

_VICTIMS_NAMED = 5


class Reasons:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._cluster = planner, planner.cluster
        self._settings = planner.cluster.settings
        self._lacks: dict[Shape, Wait | None] = {}

    def forget(self) -> None:
        self._lacks.clear()

    def of(self, job: Job, now_s: float) -> Wait:
        reason, message = self._cause(job, now_s)
        return Wait(reason, f"{job.status.stop_message} {message}".strip())

    def _cause(self, job: Job, now_s: float) -> Wait:
        planner = self._planner
        if wait := self._cluster.claims.wait_of(job):
            return wait
        if start := planner.promises.get(job.id):
            holders = self._cluster.holders
            ids = [v.job.id for v in start.victims if holders.get(v.job.id) is v]
            named = ", ".join(ids[:_VICTIMS_NAMED]) + " and others" * (len(ids) > _VICTIMS_NAMED)
            message = f"Its nodes are held for it, and it waits for {counted(len(ids), 'job')}"
            victims = (holders[victim_id].job for victim_id in ids)
            return Wait("PREEMPTING", f"{message} to stop: {named}.{_storage_delay(victims)}")
        place = planner.waiting.places.get(job.id) or planner.waiting.place_for(
            job, planner.policy.rank(job, now_s).rank, now_s
        )
        shape = place.line.shape
        if shape not in self._lacks:
            self._lacks[shape] = self._missing(place) or self._capped(place) or self._short(place)
        if lack := self._lacks[shape]:
            return lack
        if not (earlier := planner.last_round.held_back_by(place)):
            return Wait("QUEUE_ORDER", "It is behind earlier jobs.")
        message = f"It is behind job {earlier.job.id}, which is waiting for resources."
        if not planner.policy.strict:
            message += (
                " It could pass with a shorter time_limit, or with a checkpoint that it can save"
                " within the scheduler's max_grace."
            )
        return Wait("QUEUE_ORDER", message)

    def _missing(self, place: Place) -> Wait | None:
        shape, nodes = place.line.shape, self._cluster.nodes
        if place.line.hosts(nodes).room >= shape.fewest:
            return None
        totals = nodes.totals(shape.constraints, shape.queue)
        terms = accepted_nodes(shape.constraints, shape.queue, self._settings)
        if ailing := nodes.ailing(shape.constraints, shape.queue):
            well = nodes.totals_when_well(shape.constraints, shape.queue)
            if not never_fits(shape.size, shape.fewest, well, self._settings):
                state, message = self._cluster.health.condition(ailing[0])
                more = f" `yarn-gpu nodes` shows {len(ailing) - 1} more." * (len(ailing) > 1)
                lead = f"It needs nodes that are out of service. {ailing[0]} is {state.lower()}"
                return Wait("NODES_MISSING", f"{lead}: {message}{more}")
        if terms and not totals:
            return Wait("NODES_MISSING", f"No node has {terms}.")
        problem = never_fits(shape.size, shape.fewest, totals, self._settings)
        lead = f"Too few nodes have {terms}" if terms else "The cluster has shrunk"
        return Wait("NODES_MISSING", f"{lead}: {problem}")

    def _capped(self, place: Place) -> Wait | None:
        job, shape = place.job, place.line.shape
        wanted = job.total(shape.fewest).plus(self._settings.master)
        for cap in self._cluster.quotas.caps(job, shape.gives_back):
            if (excess := cap.excess(wanted)) != NOTHING:
                position = next(index for index, over in enumerate(excess) if over)
                return Wait(cap.reason, _over(job, cap, wanted, position))
        return None

    def _short(self, place: Place) -> Wait | None:
        cluster, shape, master = self._cluster, place.line.shape, self._settings.master
        hosts = place.line.hosts(cluster.nodes).names
        count = room(cluster.offers.holding(shape.size, hosts), shape.size, master)
        if count >= shape.fewest:
            return None
        terms = accepted_nodes(shape.constraints, shape.queue, self._settings)
        accepted = cluster.nodes.accepted(shape.constraints, shape.queue)
        names = frozenset[str]().union(*accepted.values())
        offers = cluster.offers.holding(NOTHING, names)
        for position, key in enumerate(KEYS):
            needed = shape.size[position] * shape.fewest
            spare = sum(max(0, o.free[position] - master[position]) * len(o.names) for o in offers)
            if spare < needed:
                others = sum(cluster.other_use[name][position] for name in names)
                who = other_users(position, self._settings)
                reason, message = (
                    key.upper(),
                    (
                        f"It needs {amount(position, needed)}, and "
                        + (f"the nodes with {terms} have" if terms else "the cluster has")
                        + f" {amount(position, spare)} free."
                        + f" Other {who} use {amount(position, others)}." * bool(others)
                    ),
                )
                break
        else:
            reason, message = (
                "FRAGMENTED",
                (
                    f"It needs {counted(shape.fewest, 'worker')} of {shape.size.describe()}. "
                    f"Enough is free in total, but the nodes have room for only {count}."
                ),
            )
        return Wait(reason, message + self._why_nobody_stops(place))

    def _why_nobody_stops(self, place: Place) -> str:
        shape = place.line.shape
        if self._planner.policy.strict:
            return ""
        if not shape.stops_others:
            return " YARN refused its last gang, so for now it stops nobody."
        if not any(priority < shape.priority for priority in self._cluster.priorities):
            return ""
        if self._planner.last_round.held_back_by(place) and not shape.yields_to_earlier:
            return ""
        nodes = "no single node" if shape.fewest == 1 else "too few nodes"
        return f" Nothing is preempted, since {nodes} can be freed by the jobs that it may stop."


def _storage_delay(victims: Iterable[Job]) -> str:
    for victim in victims:
        if victim.allocation and victim.allocation.storage_wait:
            # The cause may name its owner's paths, so it stays in that job's own status.
            return (
                f" Job {victim.id} is waiting for storage, and may outlast max_grace so that its "
                "work is not lost."
            )
    return ""


def _over(job: Job, cap: Cap, wanted: Resources, position: int) -> str:
    most, used = amount(position, cap.most[position]), amount(position, cap.used[position])
    queue = job.request.queue
    rule = {
        "USER_CAP": f"Queue {queue} allows each user {most}, and {job.owner} holds {used}.",
        "QUEUE_CAP": f"Queue {queue} is capped at {most}, and holds {used}.",
        "QUEUE_SHARE": (
            f"Queue {queue} has {most} for jobs that cannot save and give them back, and those "
            f"hold {used}. The rest is kept for other queues."
        ),
        "YARN_LIMIT": f"Its YARN queue leaves {most} for queue {queue}, which holds {used}.",
    }[cap.reason]
    return f"It needs {amount(position, wanted[position])}. {rule}"
