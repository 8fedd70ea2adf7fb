"""Decides which blocked jobs have a reservation, and which later jobs have to respect it.

The first blocked job that has waited `reserve_after` gets one. Jobs that want different nodes, or
wait for different caps, do not compete, so several reservations can be in force at once.
"""

import math
from collections.abc import Callable

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.cluster.holdings import Scope
from yarn_gpu_scheduler.core.cluster.quotas import Cap
from yarn_gpu_scheduler.core.model.guesses import Guesses
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.planning.candidates import PreemptionCandidates
from yarn_gpu_scheduler.core.planning.reserved_room import LikelyEnds, Reservation, ReservedRoom
from yarn_gpu_scheduler.core.planning.waiting import QueueEntry


class Reservations:
    """Remembers each waiting job's reservation from one scheduling cycle to the next."""

    def __init__(self, after_s: float, guesses: Guesses) -> None:
        self.after_s, self.guesses = after_s, guesses
        self.ends = LikelyEnds(guesses)
        self.by_job: dict[str, Reservation] = {}

    def copy(self) -> "Reservations":
        """Returns reservations that a dry run may change."""
        copy = Reservations(self.after_s, self.guesses)
        for job_id, each in self.by_job.items():
            copy.by_job[job_id] = Reservation(each.since_s, each.nodes, each.needs, each.taken_s)
        return copy

    def due_s(self, entry: QueueEntry, now_s: float) -> float:
        """Returns when the job will have waited long enough."""
        return entry.job.waiting_since_s(now_s) + self.after_s


class ReservationsInForce:
    """The reservations of the jobs that one scheduling cycle has found blocked so far."""

    def __init__(
        self,
        reservations: Reservations,
        cluster: Cluster,
        now_s: float,
        candidates: Callable[[QueueEntry], PreemptionCandidates],
    ) -> None:
        self._reservations, self._cluster, self._now_s = reservations, cluster, now_s
        self._candidates, self.guesses = candidates, reservations.guesses
        self.by_job: dict[str, ReservedRoom] = {}
        self._on_nodes: list[ReservedRoom] = []
        # For each cap, by its reason and scope, the first reservation that keeps room under it.
        self._on_caps: dict[tuple[str, Scope], ReservedRoom] = {}
        # When the next blocked job will have waited long enough, and that job's id.
        self.next_due = (math.inf, "")

    def wait_for_nodes(self, entry: QueueEntry, caps: list[Cap]) -> None:
        """Reserves nodes for a blocked job, and room under its caps, if that is its turn."""
        hosts, rivals = self._hosts(entry), self.on_nodes_of(entry)
        if any(
            hosts is wanted or hosts <= wanted for wanted in (self._hosts(r.entry) for r in rivals)
        ):
            return
        if room := self._reserve(entry, None, rivals):
            self._on_nodes.append(room)
            for cap in caps:
                self._on_caps.setdefault((cap.reason, cap.scope), room)

    def wait_for_cap(self, entry: QueueEntry, cap: Cap) -> None:
        """Reserves room under the cap that a job waits for, if that is its turn."""
        if (cap.reason, cap.scope) not in self._on_caps and (room := self._reserve(entry, cap, [])):
            self._on_caps[cap.reason, cap.scope] = room

    def _reserve(
        self, entry: QueueEntry, waits_for: Cap | None, rivals: list[ReservedRoom]
    ) -> ReservedRoom | None:
        now_s, job_id = self._now_s, entry.job.id
        if (due_s := self._reservations.due_s(entry, now_s)) > now_s:
            self.next_due = min(self.next_due, (due_s, job_id))
            return None
        kept = self._reservations.by_job.setdefault(job_id, Reservation(now_s))
        ends = self._reservations.ends
        room = self.by_job[job_id] = ReservedRoom(
            entry, kept, ends, now_s, self._candidates, waits_for=waits_for, rivals=rivals
        )
        return room

    def nodes_of(self, job: Job) -> tuple[str, ...]:
        """Returns the node that is reserved for each of a job's workers, if any are."""
        kept = self._reservations.by_job.get(job.id)
        return kept.nodes if kept else ()

    def before(self, entry: QueueEntry) -> list[ReservedRoom]:
        """Returns the reservations of earlier jobs that could keep this job waiting."""
        rooms = [*self.on_nodes_of(entry), *self.on_caps_of(entry)]
        return [room for room in rooms if room.entry.sort_key < entry.sort_key]

    def on_nodes_of(self, entry: QueueEntry) -> list[ReservedRoom]:
        """Returns the reservations on nodes that the job could use.

        A job that is within its queue's guarantee ignores those of other queues.
        """
        if not self._on_nodes:
            return []
        hosts, queue = self._hosts(entry), entry.job.request.queue
        guaranteed = self._cluster.quotas.within_guarantee(queue, entry.request_class.claimed_gpus)
        return [
            room
            for room in self._on_nodes
            if not (guaranteed and room.entry.job.request.queue != queue)
            and not hosts.isdisjoint(self._hosts(room.entry))
        ]

    def on_caps_of(self, entry: QueueEntry) -> list[ReservedRoom]:
        """Returns the reservations that this job would leave too little room under a cap."""
        if not self._on_caps:
            return []
        job, settings, rooms = entry.job, self._cluster.settings, []
        wanted = job.total(entry.request_class.workers).plus(settings.master)
        for cap in self._cluster.quotas.caps(job, entry.request_class.reclaimable):
            if room := self._on_caps.get((cap.reason, cap.scope)):
                with_earlier = cap._replace(used=cap.used.plus(room.wanted(settings.master)))
                if with_earlier.excess(wanted) != NOTHING:
                    rooms.append(room)
            guaranteed_gpus = settings.limits(job.request.queue).guaranteed_gpus
            if cap.reason == "QUEUE_SHARE" and wanted.gpus > max(
                0, guaranteed_gpus - cap.used.gpus
            ):
                # The job would take GPUs that no queue is guaranteed, which count in every share.
                rooms += [
                    room
                    for room in self._on_caps.values()
                    if room.waits_for
                    and room.waits_for.reason == "QUEUE_SHARE"
                    and not self._hosts(entry).isdisjoint(self._hosts(room.entry))
                ]
        return rooms

    def _hosts(self, entry: QueueEntry) -> frozenset[str]:
        return entry.class_queue.hosts(self._cluster.nodes).names
