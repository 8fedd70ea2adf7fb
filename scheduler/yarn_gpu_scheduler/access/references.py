"""Resolves a caller's name for a job or a sweep, and checks that the caller may see it."""

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.references import BEST, LAST, is_number, is_sweep_id
from yarn_gpu_scheduler.access.authentication import Caller
from yarn_gpu_scheduler.core.model.jobs import Job, Sweep
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.engine.sweeps import jobs_of, ranked, value_of


class References:
    """Resolves ids, numbers, names, `last` and SWEEP/best.

    Names and `last` are looked up among the caller's own jobs, even for an operator.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def job(self, text: str, caller: Caller) -> Job:
        if job := self._find(text, caller):
            if sweep_id := _sweep_meant(text, job):
                best = f", or {sweep_id}{BEST}" if job.sweep and job.sweep.metric else ""
                raise YarnGpuError(
                    f"{text} is a sweep, and this takes one job. Name one of those that "
                    f"`yarn-gpu status {sweep_id}` shows{best}.",
                    reason="NOT_A_JOB",
                )
            return job
        if text.endswith(BEST):
            return self._best(self.sweep(text.removesuffix(BEST), caller)[0])
        raise _not_found(text, caller)

    def sweep(self, text: str, caller: Caller) -> tuple[Sweep, str]:
        """Return a sweep and its owner, given the sweep's id or any of its jobs."""
        if not (job := self._find(text, caller)):
            raise _not_found(text, caller)
        if not job.sweep:
            raise YarnGpuError(
                f"Job {job.id} is not part of a sweep. `yarn-gpu list` shows the jobs and sweeps.",
                reason="NOT_A_SWEEP",
            )
        return job.sweep, job.owner

    def target(self, text: str, caller: Caller) -> str:
        """Return the id of the job or the sweep that `text` names."""
        if not (job := self._find(text, caller)):
            raise _not_found(text, caller)
        return _sweep_meant(text, job) or job.id

    def origin(self, text: str, caller: Caller) -> str:
        """Resolve a source of `--from` or `job://` to an id. SWEEP/best gives the sweep's id.

        The best job is not chosen yet, since it may not be known until the job's `after` is met.
        """
        if text.endswith(BEST) and not self._find(text, caller):
            return self.sweep(text.removesuffix(BEST), caller)[0].id
        return self.job(text, caller).id

    def origin_job(self, origin: str) -> Job:
        """Return the job that an id from `origin` means now. A sweep's id means its best job."""
        if not is_sweep_id(origin):
            return self._engine.job(origin)
        newest = self._engine.newest((), limit=1, sweep=origin)
        if not (newest and newest[0].sweep):
            raise YarnGpuError(f"{origin} has been deleted or pruned.", reason="JOB_NOT_FOUND")
        return self._best(newest[0].sweep)

    def _find(self, text: str, caller: Caller) -> Job | None:
        engine = self._engine
        if is_sweep_id(text):
            job = next(iter(engine.newest((), limit=1, sweep=text)), None)
        elif text == LAST:
            job = next(iter(engine.newest((), limit=1, owner=caller.name)), None)
        else:
            job = engine.find(text)
            if not (job or is_number(text)):
                job = engine.named(caller.name, text)
        if job and not caller.acts_for(job.owner):
            raise YarnGpuError(
                f"{'Sweep' if is_sweep_id(text) else 'Job'} {text} is not {caller.name}'s, and "
                "only its owner and operators may see or control it. `yarn-gpu list` shows your "
                "jobs.",
                reason="NOT_OWNER",
            )
        return job and engine.current(job)

    def _best(self, sweep: Sweep) -> Job:
        best = ranked(jobs_of(self._engine, sweep.id), sweep.metric, sweep.direction)[0]
        if value_of(best, sweep.metric) is None:
            cause = f"none of its jobs has reported {sweep.metric!r}"
            if not sweep.metric:
                cause = "its job file had no `sweep.best`"
            raise YarnGpuError(
                f"{sweep.id} has no best job: {cause}. To rank it by a metric, run "
                f"`yarn-gpu status {sweep.id} --min METRIC`, or --max.",
                reason="NO_BEST_JOB",
            )
        return best


def _sweep_meant(text: str, job: Job) -> str | None:
    """Return the sweep's id if `text` names the whole sweep, and not just `job`."""
    if job.sweep and text in (job.sweep.id, job.sweep.name, LAST):
        return None if text == job.id or is_number(text) else job.sweep.id
    return None


def _not_found(text: str, caller: Caller) -> YarnGpuError:
    problem = f"There is no {'sweep' if is_sweep_id(text) else 'job'} {text[:100]!r}."
    if text == LAST:
        problem = f"{caller.name} has no jobs."
    return YarnGpuError(f"{problem} `yarn-gpu list` shows the jobs.", reason="JOB_NOT_FOUND")
