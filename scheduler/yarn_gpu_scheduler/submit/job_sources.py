"""Binds the `job://` sources of `runtime.files`: the job at submit, and its files at the start."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.references import BEST, is_sweep_id
from yarn_gpu.spec import JobSpec, job_sources
from yarn_gpu.spec.job_sources import JobSource
from yarn_gpu.v1.gang_pb2 import BoundSource, Task
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.core.model.holds import ANY_SUCCEEDED
from yarn_gpu_scheduler.core.model.jobs import Condition, EndReason, Job, State
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.sweeps import jobs_of, ranked, value_of
from yarn_gpu_scheduler.files.checkpoints import Checkpoints


class JobSources:
    """Finds the jobs whose files a spec names.

    A spec is pinned once it has their ids in place of their names. Those ids keep the jobs from
    being pruned or deleted.
    """

    def __init__(self, engine: Engine, checkpoints: Checkpoints) -> None:
        self._engine, self._checkpoints = engine, checkpoints
        self._references = References(engine)

    def pinned(
        self, spec: JobSpec, caller: Caller, owner: str, before: JobSpec | None = None
    ) -> JobSpec:
        """Replace the jobs' names by ids. `before` is the spec of a job that is being resumed."""
        known, urls = set(_sources(before).values()) if before else set(), {}
        for name, source in _sources(spec).items():
            with _explained(name):
                is_new = source not in known
                target = self._references.origin(source.job, caller) if is_new else _target(source)
                job = self._any_job(target)
                # An operator who resumes a job must not give its owner another user's files.
                if is_new and owner not in (caller.name, job.owner):
                    raise YarnGpuError(f"{target} is not {owner}'s.", reason="NOT_OWNER")
                self._check_can_exist(source, target, job)
            urls[name] = source._replace(job=target + BEST if is_sweep_id(target) else target).url
        if not spec.runtime or not urls:
            return spec
        return replace(spec, runtime=replace(spec.runtime, files=spec.runtime.files | urls))

    async def check_checkpoints(self, spec: JobSpec, caller: Caller) -> None:
        """Refuse at submit a checkpoint that a job which has already succeeded lacks."""
        for name, source in _sources(self.pinned(spec, caller, caller.name)).items():
            job = self._engine.find(source.job)
            if job and job.state == State.SUCCEEDED and source.checkpoint:
                # If the store is down, this check is left to the job's start.
                with _explained(name), contextlib.suppress(OSError):
                    await self._bound(source, job, any_ending=False)

    async def bind(self, task: Task) -> str:
        """Record in the task which files its workers get. Return why that failed, or ""."""
        if not any(url.startswith(job_sources.SCHEME) for url in task.spec.runtime.files.values()):
            return ""
        spec = JobSpec.from_proto(task.spec)
        # A job must not go on from its checkpoint with other weights or data than it began with.
        keeps_files = spec.checkpoint is not None
        try:
            for name, source in _sources(spec).items():
                with _explained(name):
                    if name in task.bound_sources:
                        await self._check_still_there(task.bound_sources[name], task.job_id)
                        continue
                    endings = _endings(spec, _target(source))
                    any_ending = bool(endings) and "succeeded" not in endings
                    job = self._job(_target(source), any_ending=any_ending)
                    bound = await self._bound(source, job, any_ending=any_ending)
                bound.may_be_partial = any_ending or "ended" in _endings(spec, job.id)
                task.bound_sources[name].CopyFrom(bound)
        except YarnGpuError as error:
            return str(error)
        stored = self._engine.task(task.job_id)
        is_current = stored.revision == task.revision
        if keeps_files and is_current and stored.bound_sources != task.bound_sources:
            stored.bound_sources.MergeFrom(task.bound_sources)
            self._engine.save_task(stored)
        return ""

    async def _check_still_there(self, bound: BoundSource, job_id: str) -> None:
        if bound.checkpoint:
            kept = await in_thread(self._checkpoints.kept, self._engine.task(bound.job_id))
            if all(each.name != bound.checkpoint for each in kept.values()):
                raise YarnGpuError(
                    f"it began with checkpoint {bound.checkpoint} of job {bound.job_id}, which has "
                    "run again and dropped that. To go on with what that job has now, run "
                    f"`yarn-gpu resume {job_id}`.",
                    reason="CHECKPOINT_NOT_FOUND",
                )

    async def _bound(self, source: JobSource, job: Job, *, any_ending: bool) -> BoundSource:
        task = self._engine.task(job.id)
        bound = BoundSource(job_id=job.id, folder=task.folder)
        if source.checkpoint:
            found = await in_thread(self._checkpoints.find, task, source.checkpoint)
            bound.checkpoint = found.name
            return bound
        # The job may have been resumed since it ended, and its newer outputs may be half done.
        if any_ending or job.state == State.SUCCEEDED:
            bound.last_attempt = len(job.attempts) - bool(job.attempt)
        else:
            bound.last_attempt = _last_success(job)
        # What was written before the job last started from nothing is no part of its result.
        starts = (a.number for a in job.attempts[: bound.last_attempt] if not a.resumed_from)
        bound.first_attempt = max(starts, default=0)
        return bound

    def _job(self, target: str, *, any_ending: bool) -> Job:
        job = self._any_job(target)
        if not (is_sweep_id(target) and job.sweep):
            return job
        metric, jobs = job.sweep.metric, jobs_of(self._engine, target)
        jobs = [j for j in jobs if any_ending or j.state == State.SUCCEEDED or _last_success(j)]
        if not any(value_of(each, metric) is not None for each in jobs):
            which = "jobs" if any_ending else "jobs that succeeded"
            message = f"{target} has no best job: none of its {which} has reported {metric!r}."
            raise YarnGpuError(message, reason="NO_BEST_JOB")
        return ranked(jobs, metric, job.sweep.direction)[0]

    def _any_job(self, target: str) -> Job:
        """Return the job, or one job of the sweep."""
        ids = self._engine.sweep_jobs(target) if is_sweep_id(target) else [target]
        if not (ids and (job := self._engine.find(ids[0]))):
            message = f"{target} has been pruned or deleted, with its files. Name another job."
            raise YarnGpuError(message, reason="JOB_NOT_FOUND")
        return job

    def _check_can_exist(self, source: JobSource, target: str, job: Job) -> None:
        if is_sweep_id(target):
            check_has_best_job(target, job)
            if job.sweep and job.sweep.size > len(self._engine.sweep_jobs(target)):
                raise YarnGpuError(
                    f"some jobs of {target} have been deleted or pruned, and the best may be "
                    f"among them. Name one of those that `yarn-gpu status {target}` shows.",
                    reason="NO_BEST_JOB",
                )
        if source.checkpoint == "best":
            advice = "Take checkpoints/last instead."
            check_has_best_checkpoint(target, self._engine.task(job.id), advice)


def check_has_best_job(sweep_id: str, any_job: Job) -> None:
    if not (any_job.sweep and any_job.sweep.metric):
        raise YarnGpuError(
            f"{sweep_id} will have no best job, because its job file had no `sweep.best`. "
            "Name one of its jobs.",
            reason="NO_BEST_JOB",
        )


def check_has_best_checkpoint(subject: str, task: Task, advice: str) -> None:
    if not task.spec.checkpoint.HasField("best"):
        raise YarnGpuError(
            f"{subject} will have no checkpoint 'best', because its job file had no "
            f"`checkpoint.best`. {advice}",
            reason="CHECKPOINT_NOT_FOUND",
        )


def conditions_of(spec: JobSpec) -> tuple[Condition, ...]:
    """Return the conditions that a pinned spec's sources add. A job in `after` adds none."""
    targets = dict.fromkeys(map(_target, _sources(spec).values()))
    return tuple(
        Condition(target, ANY_SUCCEEDED if is_sweep_id(target) else "succeeded")
        for target in targets
        if not _endings(spec, target)
    )


def release(task: Task, before: JobSpec, spec: JobSpec, *, is_new_run: bool) -> None:
    """Unbind a resumed job's sources: all of them for a new run, and otherwise the changed ones."""
    old, new = _sources(before), _sources(spec)
    for name in list(task.bound_sources):
        if is_new_run or old.get(name) != new.get(name):
            del task.bound_sources[name]


def _sources(spec: JobSpec) -> dict[str, JobSource]:
    files = spec.runtime.files if spec.runtime else {}
    return {name: source for name, url in files.items() if (source := job_sources.parse(url))}


def _target(pinned: JobSource) -> str:
    return pinned.job.removesuffix(BEST)


def _endings(spec: JobSpec, target: str) -> set[str]:
    """The keys of `after` that name the target."""
    return {e for e, each in spec.after.conditions() if each == target} if spec.after else set()


def _last_success(job: Job) -> int:
    """The number of the last attempt that completed, or 0."""
    ends = ((attempt.number, attempt.outcome) for attempt in job.attempts)
    return max((n for n, end in ends if end and end.reason == EndReason.COMPLETED), default=0)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except YarnGpuError as error:
        raise YarnGpuError(f"runtime.files.{name}: {error}", reason=error.reason) from None
