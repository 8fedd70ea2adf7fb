"""Says why a job waits, with numbers."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from yarn_gpu.base.units import counted, format_duration
from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.placement import place_gang, room
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.cluster.sizing import accepted_nodes, never_fits
from yarn_gpu_scheduler.core.model.gangs import Group
from yarn_gpu_scheduler.core.model.jobs import Allocation, Job
from yarn_gpu_scheduler.core.model.messages import other_users
from yarn_gpu_scheduler.core.model.queries import Wait
from yarn_gpu_scheduler.core.model.resources import NAMES, NOTHING, Resources, amount
from yarn_gpu_scheduler.core.planning.planner import Planner
from yarn_gpu_scheduler.core.planning.reserved_room import ReservedRoom
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry, RequestClass

_MAX_NAMED = 5
# A master reports the containers that it already has within this time of its claim.
_REPORT_S = 5
# A job that waits for one of these reasons starts when it is first and enough is free.
_WAITS_IN_ORDER = (*map(str.upper, NAMES), "FRAGMENTED", "QUEUE_ORDER")


class Reasons:
    """Works out why a job waits when somebody asks, so that no event has to update every job.

    Jobs of one request class share an answer, which is cached until `forget`.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner, self._cluster = planner, planner.cluster
        self._settings = planner.cluster.settings
        self._lacks: dict[RequestClass, Wait | None] = {}
        # Under `fair-share`, the sorted levels of the users who have waiting jobs.
        self._levels: list[float] | None = None

    def forget(self) -> None:
        self._lacks.clear()
        self._levels = None

    def of(self, job: Job, now_s: float) -> Wait:
        reason, message = self._cause(job, now_s)
        sentences = [job.status.stop_message, message, _raised_minimum(job)]
        reserved = self._planner.last_cycle.reserved
        if reserved and (own := reserved.by_job.get(job.id)) and own.keeps_anything():
            sentences.append(_reserved_for(own))
        if reason in _WAITS_IN_ORDER:
            sentences += (self._drains_ahead(job, now_s), self._share(job, now_s))
        return Wait(reason, " ".join(filter(None, sentences)))

    def _drains_ahead(self, job: Job, now_s: float) -> str:
        """Says which of the nodes that the job accepts it could not leave before their drain."""
        maintenance, request = self._cluster.health.maintenance, job.request
        if not (closed := maintenance.closed_to(job, now_s)):
            return ""
        hosts = self._cluster.nodes.gang_hosts(request.groups, job.worker_counts[0], request.queue)
        if not (names := [name for name in closed if name in hosts.names]):
            return ""
        window = maintenance.windows[names[0]]
        left = format_duration(max(1, round(window.at_s - now_s)))
        if request.can_save:
            cause = "It could not save and move by then"
        elif request.time_limit_s is None:
            cause = "It has no time_limit or checkpoint, so it might still run then"
        else:
            cause = "Its time_limit would end too late"
        more = f", or {counted(len(names) - 1, 'other such node')}" if len(names) > 1 else ""
        return (
            f"Node {names[0]} will be drained in {left}: {window.reason} "
            f"{cause}, and it cannot use that node{more}."
        )

    def _share(self, job: Job, now_s: float) -> str:
        if not (turns := self._planner.turns):
            return ""
        if job.turn_s is not None:
            return "It has got its turn, so shares no longer move it back."
        if self._levels is None:
            self._levels = sorted(turns.levels(now_s).values())
        shares = turns.shares
        before = bisect_left(self._levels, shares.level(job.owner, now_s))
        used = f"{shares.gpu_s(job.owner, now_s) / 3600:,.2f} recent GPU-hours"
        others = "No other waiting user has less for their weight."
        if before:
            others = f"The jobs of {counted(before, 'user')} with less for their weight go first."
        return f"{job.owner} has {used} and a weight of {shares.weight(job.owner):g}. {others}"

    def _cause(self, job: Job, now_s: float) -> Wait:
        planner = self._planner
        if wait := self._cluster.pinned_devices.wait_of(job):
            return wait
        if start := planner.nominations.get(job.id):
            holdings = self._cluster.holdings
            ids = [v.job.id for v in start.victims if holdings.get(v.job.id) is v]
            message = f"Its nodes are held for it, and it waits for {counted(len(ids), 'job')}"
            victims = (holdings[victim_id].job for victim_id in ids)
            return Wait("PREEMPTING", f"{message} to stop: {_named(ids)}.{_storage_delay(victims)}")
        entry = planner.entry_of(job, now_s)
        request_class, nodes, request = entry.request_class, self._cluster.nodes, job.request
        if (
            not entry.class_queue.hosts(nodes).fits
            and nodes.gang_hosts(request.groups, request_class.min_workers, request.queue).fits
        ) and (drains := self._drains_ahead(job, now_s)):
            return Wait("MAINTENANCE", f"{drains} Too few other nodes suit it.")
        if request_class not in self._lacks:
            self._lacks[request_class] = (
                self._missing(entry) or self._capped(entry) or self._short(entry)
            )
        if lack := self._lacks[request_class]:
            return lack
        if (reserved := planner.last_cycle.reserved) and (rooms := reserved.before(entry)):
            return Wait("QUEUE_ORDER", _kept_out_by(rooms, now_s))
        if not (earlier := planner.last_cycle.held_back_by(entry)):
            return Wait("QUEUE_ORDER", "It is behind earlier jobs.")
        message = f"It is behind job {earlier.job.id}, which is waiting for resources."
        if not planner.policy.strict:
            message += (
                " It could pass with a shorter time_limit, or with a checkpoint that it can save"
                " within the scheduler's max_grace."
            )
        return Wait("QUEUE_ORDER", message)

    def _missing(self, entry: QueueEntry) -> Wait | None:
        request_class, hosts = entry.request_class, entry.class_queue.hosts(self._cluster.nodes)
        if hosts.fits:
            return None
        for (group, workers), its, asked in zip(
            request_class.smallest, hosts.by_group, entry.job.request.groups, strict=True
        ):
            if its.room < workers:
                reason, message = self._missing_for(group, workers, asked, request_class.queue)
                return Wait(reason, _of_role(group, message))
        message = (
            f"Its roles need {request_class.least.describe()} together, and the nodes that are in "
            "service have no room for them all. `yarn-gpu nodes` shows what there is."
        )
        return Wait("NODES_MISSING", message)

    def _missing_for(self, group: Group, workers: int, asked: Group, queue: str) -> Wait:
        """`asked` is the group as the job asked for it, before it came to avoid any nodes."""
        nodes, size = self._cluster.nodes, group.size
        constraints, own = group.constraints, asked.constraints
        if nodes.hosts(size, own, queue).room < workers:
            # It would not fit even with the nodes that it avoids, so those are not the cause.
            constraints = own
        totals = nodes.totals(constraints, queue)
        terms = accepted_nodes(nodes.worth_naming(constraints), queue, self._settings)
        if unhealthy := nodes.unhealthy(constraints, queue):
            healthy = nodes.when_healthy().totals(constraints, queue)
            if not never_fits(size, workers, healthy, self._settings):
                state, message = self._cluster.health.condition(unhealthy[0])
                if len(unhealthy) > 1:
                    message += f" `yarn-gpu nodes` shows {len(unhealthy) - 1} more."
                lead = f"It needs nodes that are out of service. {unhealthy[0]} is {state.lower()}"
                return Wait("NODES_MISSING", f"{lead}: {message}")
        if terms and not totals:
            return Wait("NODES_MISSING", f"No node has {terms}.")
        problem = never_fits(size, workers, totals, self._settings, group.role)
        lead = f"Too few nodes have {terms}" if terms else "The cluster has shrunk"
        return Wait("NODES_MISSING", f"{lead}: {problem}")

    def _capped(self, entry: QueueEntry) -> Wait | None:
        job, request_class = entry.job, entry.request_class
        wanted = request_class.least.plus(self._settings.master)
        for cap in self._cluster.quotas.caps(job, request_class.reclaimable):
            if (excess := cap.excess(wanted)) != NOTHING:
                return Wait(cap.reason, _over(job, cap, wanted, excess.names()[0]))
        return None

    def _short(self, entry: QueueEntry) -> Wait | None:
        cluster, request_class, master = self._cluster, entry.request_class, self._settings.master
        hosts, groups = entry.class_queue.hosts(cluster.nodes), request_class.groups
        offers = cluster.offers.fitting(request_class.size, hosts.names)
        if place_gang(groups, hosts.by_group, request_class.min_workers, offers, master):
            return None
        queue, nobody_stops = request_class.queue, self._why_nobody_stops(entry)
        if len(groups) > 1 and (lack := self._too_little(request_class.least, groups, queue)):
            return Wait(lack.reason, lack.message + nobody_stops)
        for (group, workers), its in zip(request_class.smallest, hosts.by_group, strict=True):
            count = room(cluster.offers.fitting(group.size, its.names), group.size, master)
            if count < workers:
                reason, message = self._too_little(group.size.times(workers), [group], queue) or (
                    "FRAGMENTED",
                    f"It needs {counted(workers, 'worker')} of {group.size.describe()}. "
                    f"Enough is free in total, but the nodes have room for only {count}.",
                )
                return Wait(reason, _of_role(group, message) + nobody_stops)
        message = "The nodes have room for each of its roles, but not for all of them together."
        return Wait("FRAGMENTED", message + nobody_stops)

    def _too_little(self, needed: Resources, groups: Sequence[Group], queue: str) -> Wait | None:
        """Names a resource of which all the nodes that these groups accept have too little."""
        cluster, master = self._cluster, self._settings.master
        constraints = [cluster.nodes.worth_naming(group.constraints) for group in groups]
        terms = accepted_nodes(constraints[0], queue, self._settings)
        accepted = (cluster.nodes.accepted(group.constraints, queue) for group in groups)
        names = frozenset[str]().union(*(alike for each in accepted for alike in each.values()))
        offers = cluster.offers.fitting(NOTHING, names)
        for resource in needed.names():
            spare = sum(o.free.minus(master).of(resource) * len(o.names) for o in offers)
            if spare < needed.of(resource):
                where = f"the nodes with {terms} have" if terms else "the cluster has"
                if len({*constraints}) > 1:
                    where = "the nodes that it accepts have"
                message = f"It needs {needed.describe_one(resource)}, and {where} "
                message += f"{amount(resource, spare)} free."
                if others := sum(cluster.other_use[name].of(resource) for name in names):
                    who = other_users(resource, self._settings)
                    message += f" Other {who} use {amount(resource, others)}."
                return Wait(resource.upper(), message)
        return None

    def _why_nobody_stops(self, entry: QueueEntry) -> str:
        request_class = entry.request_class
        if self._planner.policy.strict:
            return ""
        if not request_class.may_preempt:
            return " YARN refused its last gang, so for now it stops nobody."
        if not any(priority < request_class.priority for priority in self._cluster.priorities):
            return ""
        if self._planner.last_cycle.held_back_by(entry) and not request_class.yields_to_earlier:
            return ""
        nodes = "no single node" if request_class.min_workers == 1 else "too few nodes"
        return f" Nothing is preempted, since {nodes} can be freed by the jobs that it may stop."


def crowded_node(allocation: Allocation, cluster: Cluster, now_s: float) -> str:
    """Says why a node has lost the room that it had for the gang, or returns ""."""
    missing = [s for worker, s in enumerate(allocation.slots) if worker not in allocation.granted_s]
    for node, size in sorted({(slot.node, slot.size) for slot in missing}):
        if node not in cluster.total:
            return f"Node {node} has left the cluster."
        others = _surely_other_use(node, cluster, now_s)
        short = cluster.allocated(node).plus(others).minus(cluster.total[node]).only_in(size)
        for resource in short.names():
            who = other_users(resource, cluster.settings)
            taker = (
                f"other {who} use {others.describe_one(resource)} there"
                if others.of(resource)
                else "masters landed there"
            )
            return f"Node {node} is now {short.describe_one(resource)} short: {taker}."
    return ""


def _surely_other_use(node: str, cluster: Cluster, now_s: float) -> Resources:
    """Returns other applications' use, without what may be our own containers.

    YARN often grants a gang's containers before its master is up to report them.
    """
    others = cluster.other_use[node]
    for holding in cluster.on_node.get(node, ()):
        if holding.nominated or not (allocation := holding.job.allocation):
            continue
        if allocation.claim_s is None or now_s < allocation.claim_s + _REPORT_S:
            for slot in allocation.slots:
                if slot.node == node and others.holds(slot.size):
                    others = others.minus(slot.size)
    return others


def _raised_minimum(job: Job) -> str:
    least = job.worker_counts[0]
    if not job.request.is_elastic or least <= (job.request.groups[0].min_workers or least):
        return ""
    return f"Its script can keep its global batch with no fewer than {least} workers."


def _of_role(group: Group, message: str) -> str:
    return f"Its role {group.role} has no room. {message}" if group.role else message


def _named(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")


def _what_is_reserved(reserved: ReservedRoom) -> str:
    if not (nodes := sorted(reserved.needs())):
        return "the room that comes free under its caps is"
    return f"node {nodes[0]} is" if len(nodes) == 1 else f"nodes {_named(nodes)} are"


def _reserved_for(reserved: ReservedRoom) -> str:
    return f"It has waited for reserve_after, so {_what_is_reserved(reserved)} reserved for it."


def _kept_out_by(rooms: Sequence[ReservedRoom], now_s: float) -> str:
    """Says why a job that fits does not start, and what would let it."""
    first = min(rooms, key=lambda each: (not each.keeps_anything(), each.lent_until_s()))
    way = "a checkpoint that it can save within the scheduler's max_grace"
    if (window_s := first.lent_until_s() - now_s) >= 60:
        way = f"a time_limit under {format_duration(window_s // 60 * 60)}, or with {way}"
    return (
        f"It is behind job {first.entry.job.id}, which has waited for reserve_after, so "
        f"{_what_is_reserved(first)} reserved for that job. It could pass with {way}."
    )


def _storage_delay(victims: Iterable[Job]) -> str:
    for victim in victims:
        if victim.allocation and victim.allocation.storage_wait:
            # The cause may name the victim's paths, so only the victim's own status shows it.
            return (
                f" Job {victim.id} is waiting for storage, and may outlast max_grace so that its "
                "work is not lost."
            )
    return ""


def _over(job: Job, cap: Cap, wanted: Resources, resource: str) -> str:
    limit, used = cap.limit.describe_one(resource), cap.used.describe_one(resource)
    queue = job.request.queue
    rule = {
        "USER_CAP": f"Queue {queue} allows each user {limit}, and {job.owner} holds {used}.",
        "QUEUE_CAP": f"Queue {queue} is capped at {limit}, and holds {used}.",
        "QUEUE_SHARE": (
            f"Queue {queue} has {limit} for jobs that cannot save and give them back, and those "
            f"hold {used}. The rest is guaranteed to other queues, or held by their jobs."
        ),
        "YARN_LIMIT": f"Its YARN queue leaves {limit} for queue {queue}, which holds {used}.",
    }[cap.reason]
    return f"It needs {wanted.describe_one(resource)}. {rule}"
