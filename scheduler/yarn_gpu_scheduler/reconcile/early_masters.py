"""Starts the masters of the next few jobs while their GPUs are still busy.

The core plans as if there were none, so they give way to every real start, and losing one costs its
job nothing. One becomes part of an allocation only when the journal has its application's id.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.waiting import wait_for_event
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.backend import Backend, Launch
from yarn_gpu_scheduler.core.model.events import AllocationId
from yarn_gpu_scheduler.core.model.jobs import Allocation, Job
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.engine.engine import Engine

_log = logging.getLogger(__name__)
# skein fixes an application's nodes at submission, and each costs its driver about 10 ms.
MAX_NODES = 64
MAX_WAIT_S = 3600.0
# The core counts the tokens' lifetime from the admission, and stops a job for new ones with a tenth
# of it left. An early master may use up this share beforehand.
_SHARE_OF_TOKENS = 0.02
_WORTHWHILE_S = 60.0
# A master's call is held open for this long. Each new call shows that the master is alive.
_HOLD_S = 5.0
_ANSWER_S = 2.0
# No early master is launched for this long after one was used, so that YARN serves that gang first.
_PAUSE_AFTER_USE_S = 3.0
_RETRY_S = 600.0
_CHANGED = "the job, its queue or its nodes have changed"


@dataclass(eq=False)
class _EarlyMaster:
    launch: Launch
    # What the application was made from. If any of that changes, it cannot be used.
    inputs: object
    launch_s: float
    launched: asyncio.Event = field(default_factory=asyncio.Event)
    application_id: str = ""
    # The master's node, and when it last called. Both are unknown until its first call.
    node: str = ""
    heard_s: float | None = None
    called: asyncio.Event = field(default_factory=asyncio.Event)
    # Setting this ends the call that is being held.
    answer: asyncio.Event = field(default_factory=asyncio.Event)


class EarlyMasters:
    """Launches masters for upcoming jobs, and hands each over or gives it up."""

    def __init__(
        self,
        engine: Engine,
        backend: Backend,
        describe: Callable[[AllocationId, Job, tuple[str, ...], bool], Launch],
        kill: Callable[[str], None],
    ) -> None:
        self._engine, self._backend = engine, backend
        self._describe, self._kill = describe, kill
        self._waiting: dict[AllocationId, _EarlyMaster] = {}
        # These have been given up, but the backend may still list them.
        self._leaving: list[_EarlyMaster] = []
        self._launching: asyncio.Task[None] | None = None
        self._paused_until_s = -math.inf
        # By job, when to try again after its early master failed.
        self._retry_s: dict[str, float] = {}

    def application_ids(self) -> set[str]:
        return {early.application_id for early in self._all()} - {""}

    def use(self) -> dict[str, Resources]:
        """Return what early masters use on each node. The core is to see that as free."""
        counts = Counter(early.node for early in self._all() if early.node)
        return {node: self._engine.settings.master.times(count) for node, count in counts.items()}

    def expects(self, name: AllocationId) -> bool:
        return name in self._waiting

    async def hold(self, name: AllocationId, application_id: str, node: str) -> bool:
        """Hold a master's call until there is news or a timeout. Return False if it is unwanted."""
        early = self._waiting.get(name)
        if not early or early.application_id not in ("", application_id):
            return False
        first, early.node, early.heard_s = early.heard_s is None, node, self._engine.clock.now_s()
        early.called.set()
        early.answer.clear()
        if first:
            self.make_room()
        await wait_for_event(early.answer, _HOLD_S)
        return True

    async def take(self, name: AllocationId) -> str:
        """Return the early master's application for a new allocation, or "" if none fits."""
        self.make_room()
        if not (early := self._waiting.get(name)):
            return ""
        await early.launched.wait()
        if early.heard_s is not None:
            # The master must call once more, or the job could be charged for one that died while it
            # waited.
            early.called.clear()
            early.answer.set()
            if not await wait_for_event(early.called, _ANSWER_S):
                self._give_up(early, "it does not answer")
        if not (live := self._engine.live(name)) or live[1].outcome:
            self._give_up(early, "its allocation has ended")
        elif not {*live[1].nodes} <= {*early.launch.nodes}:
            self._give_up(early, "the job was placed on other nodes")
        elif early.inputs != self._launch_inputs(live[0], early.launch.nodes):
            self._give_up(early, _CHANGED)
        if self._waiting.get(name) is not early:
            return ""
        del self._waiting[name]
        early.answer.set()
        self._paused_until_s = self._engine.clock.now_s() + _PAUSE_AFTER_USE_S
        return early.application_id

    def forget(self, application_ids: Collection[str]) -> None:
        """Drop the early masters whose applications the backend no longer lists."""
        for early in list(self._waiting.values()):
            if early.application_id in application_ids:
                self._give_up(early, "its application ended", failed=True)
        self._leaving = [e for e in self._leaving if e.application_id not in application_ids]

    def reconcile(self) -> None:
        """Give up the early masters that are of no more use, and launch at most one."""
        if not (most := self._engine.settings.early_masters) or self._longest_s < _WORTHWHILE_S:
            return
        now_s, stuck = self._engine.clock.now_s(), self._a_start_is_stuck()
        upcoming = self._engine.upcoming(most)
        wanted = {AllocationId(job.id, job.last_allocation_number + 1): job for job in upcoming}
        for name, early in list(self._waiting.items()):
            if self._engine.live(name):
                continue
            if name not in wanted:
                self._give_up(early, "the job is no longer among the next to start")
            elif (node := self._engine.nodes.get(early.node)) and node.closed:
                # YARN could well put the next one there too.
                self._give_up(early, f"{early.node} is drained or unhealthy", failed=True)
            elif early.inputs != self._launch_inputs(wanted[name], early.launch.nodes):
                self._give_up(early, _CHANGED)
            elif stuck:
                self._give_up(early, "another job's start is held up")
            elif now_s - early.launch_s > self._longest_s:
                self._give_up(early, "it is old")
            elif now_s - (early.heard_s or early.launch_s) > self._engine.settings.start_timeout_s:
                self._give_up(early, "it is silent", failed=True)
        self.make_room()
        for early in self._leaving:
            if early.application_id:
                self._kill(early.application_id)
        self._retry_s = {job_id: at_s for job_id, at_s in self._retry_s.items() if at_s > now_s}
        paused = self._engine.is_paused or now_s < self._paused_until_s
        if self._launching or stuck or paused or len(self._all()) >= most:
            return
        taken = {early.launch.allocation for early in self._all()}
        for name, job in wanted.items():
            if name not in taken and job.id not in self._retry_s and self._start(name, job):
                return

    def make_room(self) -> None:
        """Give up the early masters whose room on a node is needed by a starting gang."""
        if not (use := self.use()):
            return
        needed = {
            node
            for _, allocation in self._awaiting_containers()
            for worker, node in enumerate(allocation.nodes)
            if worker not in allocation.granted_s
        }
        for node in needed & use.keys() & self._engine.nodes.keys():
            there = [
                early
                for name, early in self._waiting.items()
                if early.node == node and not self._engine.live(name)
            ]
            status = self._engine.node_status(node)
            left = self._engine.nodes[node].total.minus(status.other_use).minus(status.reserved)
            while there and not left.holds(self._engine.settings.master.times(len(there))):
                self._give_up(there.pop(), f"a gang needs its room on {node}")

    def _start(self, name: AllocationId, job: Job) -> bool:
        lifetime_s = self._engine.settings.token_lifetime_s or math.inf
        # An early master's tokens expire sooner. That could fail a job that was not warned of the
        # risk.
        if (
            not job.request.can_save
            and 0 < lifetime_s - (job.time_left_s or math.inf) <= self._longest_s
        ):
            return False
        if not self._backend.has_spare_master(job.request.queue):
            return False
        nodes = self._engine.likely_nodes(job, MAX_NODES)
        launch = self._describe(name, job, nodes, True)
        early = self._waiting[name] = _EarlyMaster(
            launch, self._launch_inputs(job, nodes), self._engine.clock.now_s()
        )
        self._launching = asyncio.create_task(self._launch(early))
        return True

    async def _launch(self, early: _EarlyMaster) -> None:
        try:
            early.application_id = await in_thread(self._backend.launch, early.launch)
        except (YarnGpuError, OSError) as error:
            self._give_up(early, f"it could not be launched: {error}", failed=True)
        finally:
            if not early.application_id:
                # If it started all the same, it is turned away and exits.
                self._give_up(early, "it could not be launched", failed=True)
                self._leaving.remove(early)
            self._launching = None
            early.launched.set()

    def _give_up(self, early: _EarlyMaster, cause: str, *, failed: bool = False) -> None:
        name = early.launch.allocation
        if self._waiting.get(name) is not early:
            return
        _log.info("Job %s: giving up its early master: %s", name.job_id, cause)
        self._leaving.append(self._waiting.pop(name))
        early.answer.set()
        if failed:
            self._retry_s[name.job_id] = self._engine.clock.now_s() + _RETRY_S

    def _all(self) -> list[_EarlyMaster]:
        return [*self._waiting.values(), *self._leaving]

    @property
    def _longest_s(self) -> float:
        lifetime_s = self._engine.settings.token_lifetime_s or math.inf
        return min(MAX_WAIT_S, _SHARE_OF_TOKENS * lifetime_s)

    def _launch_inputs(self, job: Job, nodes: Iterable[str]) -> object:
        facts = self._engine.nodes
        labels = [facts[node].label if node in facts else "" for node in nodes]
        revision = self._engine.task(job.id).revision
        return revision, job.request.queue, job.request.groups, labels, self._engine.queue_changes

    def _awaiting_containers(self) -> list[tuple[Job, Allocation]]:
        return [
            (job, allocation)
            for job, allocation in self._engine.placed()
            if not allocation.outcome and len(allocation.granted_s) < job.workers
        ]

    def _a_start_is_stuck(self) -> bool:
        """Whether a gang is slow to get containers, for which early masters may be to blame."""
        since_s = self._engine.clock.now_s() - self._engine.settings.start_timeout_s / 4
        return any(each.delay or each.start_s < since_s for _, each in self._awaiting_containers())
