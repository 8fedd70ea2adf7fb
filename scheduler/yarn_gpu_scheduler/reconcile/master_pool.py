"""Gives each allocation a master: one that is already up if that suits, or else a new one.

The core plans as if no master waited, so a waiting one gives way to every start, and losing one
costs no job anything. A master is given an allocation only once the journal has its application's
id for that allocation. The pool itself is not stored: a new scheduler turns all of them away.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu_scheduler.backends.backend import Backend, Launch, Place
from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Allocation, EndReason, Job
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.reconcile.pooled_master import PooledMaster, match_of, node_labels_of

_log = logging.getLogger(__name__)
# No master is given an allocation when it is older than this.
_MAX_AGE_S = 3600.0
# The core counts the tokens' lifetime from the admission, and stops a job for new ones with a tenth
# of it left. A master may use up this share of its application's lifetime beforehand.
_SHARE_OF_LIFETIME = 0.02
# If the limit on a master's age would be below this, every job gets a new master.
_WORTHWHILE_S = 60.0
# skein fixes an application's nodes at submission, and each costs its driver about 10 ms. So only
# an early master, or that of a job which may grow, declares many.
MAX_NODES = 64
_USUAL_NODES = 8
# A master's call is held open for this long. Each new call shows that the master is alive.
_LONG_POLL_S = 5.0
# A waiting master that has been answered has this long to call again.
_ANSWER_S = 2.0
# A master that has reported its outcome has this long to store it and call.
_FINISH_S = 5.0
# A master that is turned away has this long to exit, so that YARN shows its last job's result.
_EXIT_S = 10.0


class UnwantedMasterError(Exception):
    """The master that has called will never be given an allocation."""


class MasterPool:
    """Knows which masters serve an allocation and which wait for one, and moves them between."""

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        new_credentials: Callable[[ev.AllocationId], MasterCredentials],
        kill: Callable[[str], None],
    ) -> None:
        self._engine, self._backend = engine, backend
        self._new_credentials, self._kill = new_credentials, kill
        self._serving: dict[ev.AllocationId, PooledMaster] = {}
        # The masters with no allocation. The one that has waited longest is first.
        self.waiting: list[PooledMaster] = []
        # The masters that have been given up, and that the backend may still list.
        self.leaving: list[PooledMaster] = []
        # When a waiting master was last given an allocation.
        self.used_s = -math.inf
        # By job, when a master that waited for it last failed.
        self.failed_s: dict[str, float] = {}
        # What the cluster would still grant to each queue that has a ceiling there.
        self.headroom: Mapping[str, Resources] = {}

    def application_ids(self) -> set[str]:
        return {master.application_id for master in self._all()} - {""}

    def idle_application_ids(self) -> set[str]:
        """The applications that have nothing to do with any job's folder."""
        masters = (*self.waiting, *self.leaving)
        return {master.application_id for master in masters if not master.is_finishing}

    def idle_use(self) -> dict[str, Resources]:
        """Return what masters without an allocation use on each node. The core sees it as free."""
        counts = Counter(master.node for master in (*self.waiting, *self.leaving) if master.node)
        return {node: self._engine.settings.master.times(count) for node, count in counts.items()}

    def has_master_named(self, name: ev.AllocationId) -> bool:
        """Whether a master that is still in the pool was launched with this allocation's token."""
        return any(master.launch.allocation == name for master in self._all())

    def max_age_s(self, job: Job) -> float:
        """Return how old a master may be when it is given the job. With 0, it has to be new."""
        lifetime_s = min(
            self._engine.settings.token_lifetime_s or math.inf,
            self._backend.application_lifetime_s(job.request.queue),
        )
        age_s = min(_MAX_AGE_S, _SHARE_OF_LIFETIME * lifetime_s)
        # An older application ends sooner. That could fail a job that was not warned of the risk.
        is_tight = 0 < lifetime_s - (job.time_left_s or math.inf) <= age_s
        is_off = not self._engine.settings.early_masters or age_s < _WORTHWHILE_S
        return 0 if is_tight or is_off else age_s

    def matching(self, job: Job) -> list[PooledMaster]:
        """Return the waiting masters that suit the job, whichever nodes they have declared."""
        if not self.waiting:
            return []
        return [
            each
            for each in self._suitable_among(job, self.waiting)
            if not self._is_taken(each, job)
        ]

    def returning(self, job: Job) -> list[PooledMaster]:
        """Return the job's own master, if the job is being resized and may go on under it."""
        if job.status.stop != EndReason.RESIZED:
            return []
        own = self._serving.get(ev.AllocationId(job.id, job.last_allocation_number))
        return self._suitable_among(job, [own]) if own else []

    def _suitable_among(self, job: Job, masters: list[PooledMaster]) -> list[PooledMaster]:
        match, oldest_s = match_of(self._engine, job), self._now_s() - self.max_age_s(job)
        return [each for each in masters if each.match == match and each.launch_s > oldest_s]

    def _is_taken(self, master: PooledMaster, job: Job) -> bool:
        """Whether the master's last job is another one, which already needs a master again."""
        last = self._engine.jobs.get(master.last_job_id)
        allocation = last.allocation if last and last.id != job.id else None
        return bool(allocation and not allocation.application_id)

    async def await_allocation(
        self, name: ev.AllocationId, application_id: str, node: str
    ) -> ev.AllocationId | None:
        """Return a calling master's allocation, or None if it has none within a few seconds.

        `name` is that of the master's own token. Raises UnwantedMasterError.
        """
        master = self._calling(name, application_id)
        if master and not self._recorded(master.allocation, application_id):
            is_first, master.node, master.heard_s = master.heard_s is None, node, self._now_s()
            was_finishing, master.is_finishing = master.is_finishing, False
            master.called.set()
            master.answer.clear()
            if is_first:
                self.make_room()
            if master.allocation or not was_finishing:
                await wait_for_event(master.answer, _LONG_POLL_S)
            if not self._recorded(master.allocation, application_id):
                # The master lets its containers go when it gets an answer with no allocation.
                master.containers.clear()
                return None
        if master:
            master.node = node
        # For a master that an earlier scheduler launched, the answer rests on the journal alone.
        given = master.allocation if master else name
        if self._recorded(given, application_id):
            return given
        if (live := self._engine.live(name)) and not live[1].application_id:
            # The next poll may find this application by its tag, and record it.
            await asyncio.sleep(_ANSWER_S)
            return None
        raise UnwantedMasterError

    def _calling(self, name: ev.AllocationId, application_id: str) -> PooledMaster | None:
        for master in (*self.waiting, *self._serving.values()):
            if master.launch.allocation == name and master.application_id in ("", application_id):
                return master
        return None

    def _recorded(self, name: ev.AllocationId | None, application_id: str) -> bool:
        live = self._engine.live(name) if name else None
        return bool(live and application_id and live[1].application_id == application_id)

    def expect_back(self, name: ev.AllocationId, allocation: Allocation) -> None:
        """Note that an allocation has ended cleanly, and that its master will ask for another."""
        if allocation.end_s is not None and (master := self._serving.pop(name, None)):
            master.allocation, master.wanted_by, master.last_job_id = None, "", name.job_id
            master.finished_s = master.heard_s = self._now_s()
            master.is_finishing = True
            master.called.clear()
            if master.launch.credentials.keeps_containers:
                master.containers = Counter(_places_of(allocation))
            self.waiting.append(master)

    async def start(self, name: ev.AllocationId) -> str:
        """Give a new allocation a master. Return its application's id, or "" if it has ended."""
        master = await self._take(name)
        if not (live := self._engine.live(name)):
            return ""
        if master:
            self.used_s = self._now_s()
        else:
            job, allocation = live
            self._make_room_for_a_master(job)
            master = self.new_master(name, job, self._spare_nodes(job), _places_of(allocation))
            self._serving[name] = master
            master.allocation = name
            await self.launch(master)
        self._engine.handle(ev.ApplicationSubmitted(name, master.application_id))
        master.answer.set()
        return master.application_id

    def _spare_nodes(self, job: Job) -> tuple[str, ...]:
        """Return the nodes that a cold start declares for later allocations."""
        if not self.max_age_s(job):
            return ()
        grown = min(MAX_NODES, job.request.workers) if job.request.is_elastic else 0
        return self._engine.likely_nodes(job, max(_USUAL_NODES, grown))

    def new_master(
        self, name: ev.AllocationId, job: Job, nodes: Collection[str], gang: tuple[Place, ...] = ()
    ) -> PooledMaster:
        """Return a master to launch, which asks for `gang` at once and may later use `nodes`."""
        task, match = self._engine.task(job.id), match_of(self._engine, job)
        places = (Place(node, size) for node in nodes for size in sorted(match.sizes))
        node_labels = node_labels_of(self._engine, (*gang, *places))
        credentials = self._new_credentials(name)
        if self.max_age_s(job):
            # A Docker container's own files cannot be put back as they were.
            credentials = credentials.for_several_jobs(containers=not task.spec.runtime.image)
        launch = Launch(name, task, gang, tuple(node_labels), credentials)
        return PooledMaster(launch, match, node_labels, self._now_s())

    async def launch(self, master: PooledMaster) -> None:
        try:
            if master.launch.credentials.lingers:
                # If a file changes before skein looks at it, the master merely serves no other job.
                task = master.launch.task
                master.file_versions = await in_thread(self._backend.file_versions, task)
            master.application_id = await in_thread(self._backend.launch, master.launch)
        finally:
            master.launched.set()

    async def _take(self, name: ev.AllocationId) -> PooledMaster | None:
        """Get the best waiting master ready for the allocation. Return None if that fails."""
        if not (live := self._engine.live(name)):
            return None
        job, gang = live[0], Counter(_places_of(live[1]))
        node_labels = node_labels_of(self._engine, gang)
        suitable = (each for each in self.matching(job) if each.has_declared(node_labels))
        master = max(suitable, key=lambda each: _preference(each, job, gang), default=None)
        if master:
            self.waiting.remove(master)
            self._serving[name], master.allocation = master, name
        self.make_room()
        self._make_room_in_the_queue(job)
        if not master:
            return None
        try:
            cause = await self._prepare(master, name)
        except (YarnGpuError, OSError) as error:
            cause = str(error)
        if cause or not self._engine.live(name):
            self.give_up(master, cause or "its allocation has ended", at_once=bool(cause))
        return master if self._serving.get(name) is master else None

    async def _prepare(self, master: PooledMaster, name: ev.AllocationId) -> str:
        """Get a master ready for an allocation. Return why it cannot serve that, or ""."""
        await master.launched.wait()
        if not master.application_id:
            return "it could not be launched"
        if self.is_on_closed_node(master):
            return f"{master.node} is drained or unhealthy"
        if await in_thread(self._backend.file_versions, master.launch.task) != master.file_versions:
            return "a file of the job's runtime has changed"
        # It must call once more, or the job could be charged for a master that died as it waited.
        if master.finished_s is not None and (master.is_finishing or master.containers):
            has_called = await wait_for_event(master.called, _FINISH_S)
        else:
            master.called.clear()
            master.answer.set()
            has_called = master.heard_s is None or await wait_for_event(master.called, _ANSWER_S)
        if not has_called:
            return "it does not answer"
        if name != master.launch.allocation or master.finished_s is not None:
            await in_thread(self._backend.relabel, master.application_id, str(name))
        return ""

    def is_on_closed_node(self, master: PooledMaster) -> bool:
        node = self._engine.nodes.get(master.node)
        return bool(node and node.closed)

    def make_room(self) -> None:
        """Give up the waiting masters whose room on a node is needed by a starting gang."""
        if not (use := self.idle_use()):
            return
        needed = {
            node
            for _, allocation in awaiting_containers(self._engine)
            for worker, node in enumerate(allocation.nodes)
            if worker not in allocation.granted_s
        }
        for node in sorted(needed & use.keys() & self._engine.nodes.keys()):
            there = [master for master in self.waiting if master.node == node]
            there.sort(key=lambda master: not master.wanted_by)
            status = self._engine.node_status(node)
            left = self._engine.nodes[node].total.minus(status.other_use).minus(status.reserved)
            while there and not left.holds(self._engine.settings.master.times(len(there))):
                self.give_up(there.pop(), f"a gang needs its room on {node}", at_once=True)

    def _make_room_in_the_queue(self, job: Job) -> None:
        room = self.headroom.get(job.request.queue)
        if room and not room.holds(job.total().plus(self._engine.settings.master)):
            self._give_up_lingering("a gang may need its room in YARN's queue")

    def _make_room_for_a_master(self, job: Job) -> None:
        if not self._backend.has_spare_master(job.request.queue):
            self._give_up_lingering("another job's master may need its room")

    def _give_up_lingering(self, cause: str) -> None:
        # Several of our queues may share one of YARN's, or its parent.
        for master in [master for master in self.waiting if not master.wanted_by]:
            self.give_up(master, cause, at_once=True)

    def give_up(
        self, master: PooledMaster, cause: str, *, at_once: bool = False, failed: bool = False
    ) -> None:
        """Turn the master away at its next call. `at_once` kills it, to free its room sooner."""
        if master in self.waiting:
            self.waiting.remove(master)
        elif master.allocation and self._serving.get(master.allocation) is master:
            del self._serving[master.allocation]
        else:
            return
        _log.info("Giving up the master in %s: %s", master.application_id or "a launch", cause)
        if failed and master.wanted_by:
            self.failed_s[master.wanted_by] = self._now_s()
        # One that is finishing has yet to store its last outcome.
        may_exit = master.is_finishing or (master.heard_s is not None and not at_once)
        master.allocation, master.kill_s = None, self._now_s() + (_EXIT_S if may_exit else 0)
        master.answer.set()
        self.leaving.append(master)
        self._kill_overdue()

    def discard(self, application_id: str) -> None:
        """Take an application out of the pool before it is killed, so that it gets no other job."""
        for name, master in list(self._serving.items()):
            if master.application_id == application_id:
                del self._serving[name]
        self.waiting = [each for each in self.waiting if each.application_id != application_id]

    def forget(self, ended: Collection[str]) -> None:
        """Drop the masters whose applications have ended, or that end with their allocations."""
        for master in list(self.waiting):
            if master.application_id in ended:
                self.give_up(master, "its application ended", failed=True)
        self.leaving = [
            master
            for master in self.leaving
            if master.application_id not in ended
            and (master.application_id or not master.launched.is_set())
        ]
        self._serving = {
            name: master for name, master in self._serving.items() if self._engine.live(name)
        }
        self._kill_overdue()

    def _kill_overdue(self) -> None:
        for master in self.leaving:
            if master.application_id and master.kill_s <= self._now_s():
                self._kill(master.application_id)

    def _all(self) -> list[PooledMaster]:
        return [*self._serving.values(), *self.waiting, *self.leaving]

    def _now_s(self) -> float:
        return self._engine.clock.now_s()


def _places_of(allocation: Allocation) -> tuple[Place, ...]:
    return tuple(Place(slot.node, slot.size) for slot in allocation.slots)


def awaiting_containers(engine: Engine) -> list[tuple[Job, Allocation]]:
    return [
        (job, allocation)
        for job, allocation in engine.placed()
        if not allocation.outcome and len(allocation.granted_s) < len(allocation.slots)
    ]


def _preference(master: PooledMaster, job: Job, gang: Counter[Place]) -> tuple[int, bool, bool]:
    """Prefer the master with the most of the gang's containers, and then one that is ready now."""
    is_ready = master.heard_s is not None and not master.is_finishing
    return (master.containers & gang).total(), is_ready, master.wanted_by == job.id
