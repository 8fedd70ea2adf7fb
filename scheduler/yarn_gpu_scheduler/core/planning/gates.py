"""Keeps jobs out of the queue until their `after` is met and it is their turn in their sweep.

Policies never see a gated job, so it blocks nobody. A released job joins the back of the queue, so
it does not pass jobs that came while it was gated.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from yarn_gpu_scheduler.core.model.holds import ENDINGS, RESTORED, awaited_ends, judge
from yarn_gpu_scheduler.core.model.jobs import Condition, EndReason, Job, State
from yarn_gpu_scheduler.core.model.queries import Wait
from yarn_gpu_scheduler.core.model.transitions import finish


@dataclass(slots=True)
class _SweepJobs:
    """The ids of a sweep's unfinished jobs."""

    max_running: int | None
    unfinished: dict[str, None] = field(default_factory=dict)
    # The jobs that are queued or running. A job stays here when it is preempted or retried.
    released: set[str] = field(default_factory=set)
    # The released jobs that have yet to get nodes. If sweeps take turns, no other is released.
    unplaced: set[str] = field(default_factory=set)
    # The jobs that wait only for their turn, and for room under the sweep's `max_running`.
    awaiting_room: OrderedDict[str, None] = field(default_factory=OrderedDict)


class Gates:
    """Releases or cancels gated jobs as the jobs that they wait for end.

    The work for an event grows only with the number of jobs that it moves.
    """

    def __init__(
        self, jobs: Mapping[str, Job], save: Callable[[Job], None], *, take_turns: bool
    ) -> None:
        """`jobs` are the unfinished jobs. `save` records a changed job, and must call `track`.

        With `take_turns`, a sweep's next job is released when the one before it gets nodes.
        """
        self._jobs, self._save, self.take_turns = jobs, save, take_turns
        self._sweeps: dict[str, _SweepJobs] = {}
        # The ids of the jobs that wait for each condition, and the conditions of each job.
        self._waiters: dict[Condition, dict[str, None]] = {}
        self._awaited: dict[str, tuple[Condition, ...]] = {}
        # The work that is left for `settle`: each target's ended jobs, the jobs to release, and the
        # sweeps that have room.
        self._ended: OrderedDict[str, list[Job]] = OrderedDict()
        self._to_release: dict[str, None] = {}
        self._with_room: dict[str, None] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._ended or self._to_release or self._with_room)

    def is_unfinished(self, target: str) -> bool:
        return target in self._sweeps or target in self._jobs

    def unfinished(self, sweep_id: str) -> list[Job]:
        sweep = self._sweeps.get(sweep_id)
        return [self._jobs[job_id] for job_id in sweep.unfinished] if sweep else []

    def turn_of(self, job: Job) -> Wait | None:
        """Says which job of its sweep the job waits for, if nothing else keeps it gated."""
        sweep = self._sweeps.get(job.sweep.id) if job.sweep else None
        if not (sweep and job.id in sweep.awaiting_room and _is_under_cap(sweep)):
            return None
        return Wait(
            "SWEEP_TURN",
            "Its sweep takes turns with other jobs, so it joins the queue when the one before it "
            f"starts. Job {min(sweep.unplaced, default=job.id)} is the next to start.",
        )

    def next_in_turn(self) -> Iterator[Job]:
        """Yields the jobs that will join the queue as the earlier jobs of their sweeps start."""
        for sweep in self._sweeps.values():
            room = sweep.max_running and max(0, sweep.max_running - len(sweep.released))
            yield from (self._jobs[job_id] for job_id in islice(sweep.awaiting_room, room))

    def nominated(self, job: Job) -> None:
        """Passes the turn on, so that a sweep's jobs need not preempt one after another."""
        if job.sweep and job.id in (sweep := self._sweeps[job.sweep.id]).unplaced:
            sweep.unplaced.remove(job.id)
            self._with_room[job.sweep.id] = None

    def leads_to(self, targets: Iterable[str], job: Job) -> str | None:
        """Returns the first target that would make the job wait for itself, however indirectly."""
        own, seen = {job.id, job.sweep.id if job.sweep else job.id}, set[str]()
        for target in targets:
            due = {target} - seen
            while due and not due & own:
                seen |= due
                jobs = [other for each in due for other in self.unfinished(each)]
                jobs += [self._jobs[each] for each in due if each in self._jobs]
                due = {end.target for other in jobs for end in awaited_ends(other)} - seen
            if due:
                return target
        return None

    def track(self, job: Job) -> None:
        """Updates the indexes. Call it after every change to a job."""
        ended = job.state.ended
        if job.status.after or job.id in self._awaited:
            self._index(job.id, () if ended else job.status.after)
        if ended and self._waiters:
            for target in (job.id, job.sweep.id) if job.sweep else (job.id,):
                self._ended.setdefault(target, []).append(job)
        ready = job.status.gated and not job.status.after and job.state == State.PENDING
        if job.sweep:
            self._count(job, job.sweep.id, job.sweep.max_running, ready=ready)
        elif ready:
            self._to_release[job.id] = None

    def _index(self, job_id: str, conditions: tuple[Condition, ...]) -> None:
        before = self._awaited.pop(job_id, ())
        if conditions:
            self._awaited[job_id] = conditions
        for condition in set(before).difference(conditions):
            del self._waiters[condition][job_id]
            if not self._waiters[condition]:
                del self._waiters[condition]
        for condition in conditions:
            self._waiters.setdefault(condition, {})[job_id] = None

    def _count(self, job: Job, sweep_id: str, max_running: int | None, *, ready: bool) -> None:
        if not (sweep := self._sweeps.get(sweep_id)):
            sweep = self._sweeps[sweep_id] = _SweepJobs(max_running)
        if job.status.gated or job.state.halted:
            sweep.released.discard(job.id)
        else:
            sweep.released.add(job.id)
        # A resumed job may ask for more than the rest of its sweep, and a restored one may be found
        # to have started. Neither holds up the rest.
        is_new = not (job.allocations or job.status.resume_request_id or job.reason == RESTORED)
        if self.take_turns and is_new and job.id in sweep.released:
            sweep.unplaced.add(job.id)
        else:
            sweep.unplaced.discard(job.id)
        if ready:
            sweep.awaiting_room[job.id] = None
        else:
            sweep.awaiting_room.pop(job.id, None)
        if job.state.ended:
            sweep.unfinished.pop(job.id, None)
        else:
            sweep.unfinished[job.id] = None
        if not sweep.unfinished:
            del self._sweeps[sweep_id]
        elif _has_room(sweep):
            self._with_room[sweep_id] = None

    def settle(self, now_s: float) -> None:
        """Releases and cancels the jobs that the tracked changes have decided.

        It loops instead of recursing, since a pipeline may be thousands of jobs long.
        """
        while self._ended:
            self._decide(*self._ended.popitem(last=False), now_s)
        if not (self._to_release or self._with_room):
            return
        for job_id in self._to_release:
            if (free := self._jobs.get(job_id)) and free.state == State.PENDING:
                self._release(free, now_s)
        for sweep_id in list(self._with_room):
            while (sweep := self._sweeps.get(sweep_id)) and _has_room(sweep):
                self._release(self._jobs[next(iter(sweep.awaiting_room))], now_s)
        self._to_release, self._with_room = {}, {}

    def _decide(self, target: str, ended: list[Job], now_s: float) -> None:
        all_ended = target not in self._sweeps
        for condition in (Condition(target, ending) for ending in ENDINGS):
            if condition not in self._waiters:
                continue
            if (left := judge(condition, ended, all_ended=all_ended)) == condition:
                continue
            for job in [self._jobs[job_id] for job_id in self._waiters[condition]]:
                if isinstance(left, str) and job.allocation is None:
                    finish(job, State.CANCELLED, EndReason.AFTER_UNMET, left, now_s)
                else:
                    others = tuple(c for c in job.status.after if c not in (condition, left))
                    job.status.after = (*others, left) if isinstance(left, Condition) else others
                self._save(job)

    def _release(self, job: Job, now_s: float) -> None:
        job.status.gated, job.status.requeue_s = False, now_s
        self._save(job)


def _has_room(sweep: _SweepJobs) -> bool:
    return bool(sweep.awaiting_room) and not sweep.unplaced and _is_under_cap(sweep)


def _is_under_cap(sweep: _SweepJobs) -> bool:
    return sweep.max_running is None or len(sweep.released) < sweep.max_running
