"""Decides which masters wait without an allocation, up to the operator's `early_masters`.

The next few jobs each get an early master while their GPUs are still busy. In the room that those
leave, a master whose job has ended lingers for its owner's next one.
"""

import asyncio

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.backend import Backend
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.reconcile.master_pool import MAX_NODES, MasterPool, awaiting_containers
from yarn_gpu_scheduler.reconcile.pooled_master import PooledMaster, node_labels_of

# No early master is launched for this long after one was used, so that YARN serves that gang first.
_PAUSE_AFTER_USE_S = 3.0
# A job whose early master has failed gets no other for this long.
_RETRY_S = 600.0


class EarlyMasters:
    """Keeps or launches a master for each upcoming job, and gives up those that nobody needs."""

    def __init__(self, engine: Engine, backend: Backend, pool: MasterPool) -> None:
        self._engine, self._backend, self._pool = engine, backend, pool
        self._launching: asyncio.Task[None] | None = None

    def reconcile(self) -> None:
        """Give up the masters that are of no more use, and launch at most one."""
        if not (limit := self._engine.settings.early_masters):
            return
        pool, now_s, is_stuck = self._pool, self._engine.clock.now_s(), self._a_start_is_stuck()
        self._give_up_unusable(is_stuck)
        pool.failed_s = {
            job: at_s for job, at_s in pool.failed_s.items() if now_s - at_s < _RETRY_S
        }
        without_master = [
            job
            for job in self._set_aside_for(self._engine.upcoming(limit))
            if job.id not in pool.failed_s and pool.max_age_s(job)
        ]
        self._give_up_unwanted(limit - len(without_master))
        pool.make_room()
        is_paused = self._engine.is_paused or now_s < pool.used_s + _PAUSE_AFTER_USE_S
        if self._launching or is_stuck or is_paused or len(pool.waiting + pool.leaving) >= limit:
            return
        for job in without_master:
            if self._backend.has_spare_master(job.request.queue):
                name = AllocationId(job.id, job.last_allocation_number + 1)
                master = pool.new_master(name, job, self._engine.likely_nodes(job, MAX_NODES))
                master.wanted_by = job.id
                pool.waiting.append(master)
                self._launching = asyncio.create_task(self._launch(master))
                return

    def _give_up_unusable(self, is_stuck: bool) -> None:
        pool, now_s = self._pool, self._engine.clock.now_s()
        for master in list(pool.waiting):
            if pool.is_on_closed_node(master):
                # YARN could well put the next one there too.
                pool.give_up(master, f"{master.node} is drained or unhealthy", failed=True)
            elif is_stuck:
                pool.give_up(master, "another job's start is held up", at_once=True)
            elif (
                now_s - (master.heard_s or master.launch_s) > self._engine.settings.start_timeout_s
            ):
                pool.give_up(master, "it is silent", at_once=True, failed=True)

    def _set_aside_for(self, upcoming: list[Job]) -> list[Job]:
        """Set a waiting master aside for each job, and return the jobs for which there is none."""
        # A job that has only just been admitted is about to take its master.
        admitted = [
            job for job, each in awaiting_containers(self._engine) if not each.application_id
        ]
        before = {master: master.wanted_by for master in self._pool.waiting}
        for master in before:
            master.wanted_by = ""
        without_master, admitted_ids = [], {job.id for job in admitted}
        for job in (*admitted, *upcoming):
            if any(self._covers(master, job) for master in self._pool.returning(job)):
                continue
            free = [master for master in self._pool.matching(job) if not master.wanted_by]
            own = [master for master in free if before[master] == job.id]
            if suitable := own or [master for master in free if self._covers(master, job)]:
                suitable[0].wanted_by = job.id
            elif job.id not in admitted_ids:
                without_master.append(job)
        return without_master

    def _covers(self, master: PooledMaster, job: Job) -> bool:
        """Whether the master can follow the job to every node that an early one would declare."""
        declared = {place.node for place in master.node_labels}
        is_current = master.node_labels == node_labels_of(self._engine, master.node_labels)
        return is_current and declared.issuperset(self._engine.likely_nodes(job, MAX_NODES))

    def _give_up_unwanted(self, room: int) -> None:
        """Leave at most `room` masters waiting, counting those that are set aside."""
        pool, now_s = self._pool, self._engine.clock.now_s()
        for master in [master for master in pool.waiting if not master.wanted_by]:
            if master.finished_s is None:
                pool.give_up(master, "it suits none of the next jobs to start")
            elif now_s - master.finished_s > self._engine.settings.linger_s:
                pool.give_up(master, "no job has come for it")
            elif len(pool.waiting) > room or not self._backend.has_spare_master(master.match.queue):
                pool.give_up(master, "there is no room for it to wait")

    async def _launch(self, master: PooledMaster) -> None:
        try:
            await self._pool.launch(master)
        except (YarnGpuError, OSError) as error:
            # If it started all the same, it is turned away and exits.
            self._pool.give_up(master, f"it could not be launched: {error}", failed=True)
        finally:
            self._launching = None

    def _a_start_is_stuck(self) -> bool:
        """Whether a gang lacks containers, and waiting masters may be to blame.

        YARN usually names the cause within seconds. A start with no named cause is mostly just
        slow, and killing the masters would then make the next starts cold and slow too.
        """
        since_s = self._engine.clock.now_s() - self._engine.settings.start_timeout_s / 2
        starts = awaiting_containers(self._engine)
        return any(allocation.delay or allocation.start_s < since_s for _, allocation in starts)
