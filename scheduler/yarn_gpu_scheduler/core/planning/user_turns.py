"""Keeps the queue in the order of the users' shares, which change all the time.

A new key for every waiting job at every event would cost too much. Only the head of a class queue
decides whether that class can start. So one job of each class has its true key, and the others are
parked behind it in the order of their arrival.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable

from yarn_gpu_scheduler.core.cluster.cluster import Cluster
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.resources import NOTHING
from yarn_gpu_scheduler.core.model.shares import Shares
from yarn_gpu_scheduler.core.planning.waiting import ClassQueue, QueueEntry, WaitingJobs

_Arrivals = list[tuple[tuple[float, int], str]]


class UserTurns:
    """Puts the job of the least served user at the head of each class queue."""

    def __init__(self, cluster: Cluster, waiting: WaitingJobs, shares: Shares) -> None:
        self._cluster, self._waiting, self.shares = cluster, waiting, shares
        # For each class and each user, the arrival and the id of the jobs, earliest first.
        self._by_user: dict[ClassQueue, dict[str, _Arrivals]] = {}
        self._jobs_of: Counter[str] = Counter()
        # For each class, the id of the job that has its true key.
        self._heads: dict[ClassQueue, str] = {}
        # The time and the levels of the last refresh, and what has changed since.
        self._refreshed_s = -math.inf
        self._levels: dict[str, float] = {}
        self._changed_users: set[str] = set()
        self._unsettled: set[ClassQueue] = set()

    def track(self, job: Job) -> None:
        self.shares.track(job)
        self._changed_users.add(job.owner)

    def add(self, entry: QueueEntry) -> None:
        """Parks a job that has just joined the queue, unless it has had its turn."""
        if entry.sort_key.level:
            by_user = self._by_user.setdefault(entry.class_queue, {})
            insort(by_user.setdefault(entry.job.owner, []), (entry.sort_key[2:], entry.job.id))
            self._jobs_of[entry.job.owner] += 1
            self._unsettled.add(entry.class_queue)
            self._set_level(entry.job.id, math.inf)

    def remove(self, entry: QueueEntry) -> None:
        if not entry.sort_key.level:
            return
        class_queue, owner = entry.class_queue, entry.job.owner
        by_user = self._by_user[class_queue]
        del by_user[owner][bisect_left(by_user[owner], (entry.sort_key[2:], entry.job.id))]
        self._jobs_of[owner] -= 1
        if not self._jobs_of[owner]:
            del self._jobs_of[owner]
        if not by_user[owner]:
            del by_user[owner]
        self._unsettled.add(class_queue)
        if not by_user:
            del self._by_user[class_queue]
            self._unsettled.remove(class_queue)
        if self._heads.get(class_queue) == entry.job.id:
            del self._heads[class_queue]

    def refresh(self, now_s: float) -> None:
        """Chooses the head of each class queue by the shares of this moment.

        One event can start many jobs, so only what has changed in the same moment is done again.
        """
        if now_s != self._refreshed_s:
            self._refreshed_s, self._levels = now_s, self.levels(now_s)
            self._unsettled.update(self._by_user)
        for user in self._changed_users & self._jobs_of.keys():
            if (level := self.shares.level(user, now_s)) != self._levels.get(user):
                self._levels[user] = level
                self._unsettled.update(
                    each for each, by_user in self._by_user.items() if user in by_user
                )
        levels, users_at = self._levels, defaultdict(list)
        for user, level in levels.items():
            users_at[level].append(user)
        for class_queue in self._unsettled & self._by_user.keys():
            by_user = self._by_user[class_queue]
            level = min(map(levels.__getitem__, by_user))
            _, job_id = min([by_user[user][0] for user in users_at[level] if user in by_user])
            if (before := self._heads.get(class_queue, job_id)) != job_id:
                self._set_level(before, math.inf)
            self._heads[class_queue] = job_id
            self._set_level(job_id, level)
        self._changed_users, self._unsettled = set(), set()

    def levels(self, now_s: float) -> dict[str, float]:
        """Returns the level in the true sort key of each user who has jobs waiting for a turn."""
        return {user: self.shares.level(user, now_s) for user in self._jobs_of}

    def with_true_keys(self, entries: Iterable[QueueEntry], now_s: float) -> list[QueueEntry]:
        levels = self.levels(now_s)
        return [
            QueueEntry(SortKey(key[0], levels[entry.job.owner], key[2], key[3]), *entry[1:])
            if (key := entry.sort_key).level
            else entry
            for entry in entries
        ]

    def taken_by(self, entry: QueueEntry, nodes: tuple[str, ...]) -> tuple[Job, ...]:
        """Returns the jobs that get their turn when `entry` starts on these nodes.

        Before the job itself comes the first job that it passes. Otherwise the share of that job's
        user could keep moving it back, and a large gang might never start.
        """
        earlier = sorted(head for head in self._waiting.heads() if head.sort_key < entry.sort_key)
        passed = next((head for head in earlier if self._competes(head, entry, nodes)), None)
        return tuple(each.job for each in (passed, entry) if each and each.sort_key.level)

    def _competes(self, head: QueueEntry, entry: QueueEntry, nodes: tuple[str, ...]) -> bool:
        cluster, wanted, job = self._cluster, head.request_class, entry.job
        hosts = head.class_queue.hosts(cluster.nodes)
        if not hosts.fits or hosts.names.isdisjoint(nodes):
            return False
        if wanted.needs_gpus and not job.request.gpus:
            return False
        # A job that waits for a cap loses nothing to a job that is not under that cap.
        total = wanted.least.plus(cluster.settings.master)
        return all(
            cap.excess(total) == NOTHING or cap.covers(job)
            for cap in cluster.quotas.caps(head.job, wanted.reclaimable)
        )

    def _set_level(self, job_id: str, level: float) -> None:
        entry = self._waiting.entries[job_id]
        if entry.sort_key.level != level:
            self._waiting.move(entry, entry.sort_key._replace(level=level))
