"""Turns a spec's `after` and its `job://` sources into the conditions that the core keeps."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.references import BEST, is_sweep_id
from yarn_gpu.spec import After, JobSpec
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.access.references import References
from yarn_gpu_scheduler.core.model.holds import COPIED, awaited_copy, awaited_ends, judge
from yarn_gpu_scheduler.core.model.jobs import Condition, EndReason, Job, State
from yarn_gpu_scheduler.core.model.transitions import finish
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.submit import job_sources

_ENDED = [state for state in State if state.ended]
_RUN_ANYWAY = "To run it anyway, add `--set after=null`."


class Pipelines:
    """Sets a job's conditions. Do not await between gating a job and queueing it."""

    def __init__(self, engine: Engine, sources: job_sources.JobSources) -> None:
        self._engine, self._sources = engine, sources
        self._references = References(engine)

    def pinned(self, spec: JobSpec, caller: Caller) -> JobSpec:
        """Replace the names of jobs by ids, since a name can come to mean another job."""
        return self._sources.pinned(self._with_after_pinned(spec, caller), caller, caller.name)

    def pinned_again(self, spec: JobSpec, before: JobSpec, caller: Caller, owner: str) -> JobSpec:
        """Pin the names that a resume has changed."""
        if spec.after != before.after:
            spec = self._with_after_pinned(spec, caller)
        return self._sources.pinned(spec, caller, owner, before)

    def _with_after_pinned(self, spec: JobSpec, caller: Caller) -> JobSpec:
        if not spec.after:
            return spec
        ids: dict[str, dict[str, None]] = {}
        for ending, text in spec.after.conditions():
            try:
                ids.setdefault(ending, {})[self._references.target(text, caller)] = None
            except YarnGpuError as error:
                problem = str(error)
                if error.reason == "JOB_NOT_FOUND" and text.endswith(BEST):
                    problem = f"The best job is not known until the end. Leave out {BEST}."
                raise YarnGpuError(f"after.{ending}: {problem}", reason=error.reason) from None
        if both := ids.get("succeeded", {}).keys() & ids.get("failed", {}).keys():
            problem = f"{min(both)} cannot both succeed and fail. For either, use after.ended."
            raise BadInputError(f"after: {problem}")
        return replace(spec, after=After(**{ending: tuple(ids[ending]) for ending in ids}))

    def is_unmet(self, spec: JobSpec, caller: Caller) -> bool:
        """Whether `after` would keep a job with this spec out of the queue now, or cancel it."""
        return bool(self._remaining(_conditions(self.pinned(spec, caller))))

    def gate_new(self, jobs: Sequence[Job], spec: JobSpec, copy_from: str = "") -> None:
        """Set new jobs' conditions, and cancel the jobs if one can no longer be met.

        `copy_from` is the job or the sweep whose checkpoint they get once `after` is met.
        """
        left: dict[Condition, None] = {}
        unmet = ""
        for condition in _conditions(spec):
            verdict = self._remaining([condition])
            if isinstance(verdict, str):
                if condition in job_sources.conditions_of(spec):
                    verdict += f" {_take_anyway(condition)}"
                unmet, verdict = unmet or verdict, (condition,)
            left |= dict.fromkeys(verdict)
        for job in jobs:
            _gate(job, tuple(left), copy_from)
            if unmet:
                finish(job, State.CANCELLED, EndReason.AFTER_UNMET, unmet, job.submit_s)

    def gate_resumed(self, job: Job, before: JobSpec, spec: JobSpec, *, from_start: bool) -> None:
        """Set a resumed job's conditions. One that was met stays met, unless `after` is changed.

        If a job whose files it takes is unfinished now, it waits for that job again.
        """
        old, own = job_sources.conditions_of(before), job_sources.conditions_of(spec)
        awaited = awaited_ends(job)
        for condition in own:
            is_open = condition in awaited or condition not in old
            if is_open and isinstance(unmet := self._remaining([condition]), str):
                advice = f"Resume that first. {_take_anyway(condition)}"
                raise YarnGpuError(
                    f"Job {job.id} cannot run. {unmet} {advice}", reason="AFTER_UNMET"
                )
        old_targets = {condition.target for condition in old}
        conditions = [condition for condition in awaited if condition.target not in old_targets]
        if spec.after != before.after:
            conditions = list(_after(spec))
        conditions += (c for c in own if self._engine.is_unfinished(c.target))
        left = self._remaining(conditions)
        if isinstance(left, str):
            # Resuming helps only a job that should have succeeded.
            failed = self._remaining(each for each in conditions if each.ending == "succeeded")
            cause = f"{failed} Resume that first." if isinstance(failed, str) else left
            message = f"Job {job.id} cannot run. {cause} {_RUN_ANYWAY}"
            raise YarnGpuError(message, reason="AFTER_UNMET")
        if target := self._engine.leads_to((c.target for c in left), job):
            problem = f"job {job.id} would wait for itself, by way of {target}. Take that out."
            raise BadInputError(f"after: {problem}", reason="AFTER_CYCLE")
        _gate(job, left, "" if from_start else awaited_copy(job))

    def _remaining(self, conditions: Iterable[Condition]) -> tuple[Condition, ...] | str:
        """Return the conditions that have yet to be met, or a message if one cannot be."""
        left: dict[Condition, None] = {}
        for condition in conditions:
            all_ended = not self._engine.is_unfinished(condition.target)
            verdict = judge(condition, self._ended(condition), all_ended=all_ended)
            if isinstance(verdict, str):
                return verdict
            if verdict:
                left[verdict] = None
        return tuple(left)

    def _ended(self, condition: Condition) -> list[Job]:
        """Return one job of the condition's target for each state in which any has ended."""
        engine, target = self._engine, condition.target
        if is_sweep_id(target):
            jobs = [j for state in _ENDED for j in engine.newest([state], limit=1, sweep=target)]
            kept = engine.sweep_jobs(target)
            sweep = self._engine.job(kept[0]).sweep if kept else None
            known = bool(sweep and sweep.size == len(kept))
        else:
            job = engine.find(target)
            jobs, known = [job] if job and job.state.ended else [], job is not None
        if not known and condition.ending != "ended":
            raise YarnGpuError(
                f"after: {target} has been deleted or pruned, wholly or in part, so whether "
                f"it {condition.ending} is no longer known. {_RUN_ANYWAY}",
                reason="JOB_NOT_FOUND",
            )
        return jobs


def _take_anyway(condition: Condition) -> str:
    return f"To take the files that it has stored, add `--set after.ended={condition.target}`."


def _conditions(spec: JobSpec) -> tuple[Condition, ...]:
    return (*_after(spec), *job_sources.conditions_of(spec))


def _after(spec: JobSpec) -> tuple[Condition, ...]:
    pairs = spec.after.conditions() if spec.after else ()
    return tuple(Condition(target, ending) for ending, target in pairs)


def _gate(job: Job, conditions: tuple[Condition, ...], copy_from: str) -> None:
    job.status.after = (*conditions, Condition(copy_from, COPIED)) if copy_from else conditions
    job.status.gated = bool(job.status.after or (job.sweep and job.sweep.max_running))
