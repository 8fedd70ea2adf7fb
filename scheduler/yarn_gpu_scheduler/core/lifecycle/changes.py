"""What the event that is being handled has changed so far."""

from collections.abc import Iterable

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Job


class Changes:
    """Collects the instructions for the engine, and the jobs that the planner has to track."""

    def __init__(self) -> None:
        # A job is saved or shown once for each event, however often it changes.
        self._by_job: dict[str, ev.SaveJob | ev.ShowJob] = {}
        self._others: list[ev.Instruction] = []
        self._changed: dict[str, Job] = {}

    def save(self, job: Job) -> None:
        self._by_job[job.id] = ev.SaveJob(job)
        self.mark_changed(job)

    def show(self, job: Job) -> None:
        """Tells the job's watchers of a change that neither the journal nor the planner needs."""
        self._by_job.setdefault(job.id, ev.ShowJob(job))

    def mark_changed(self, job: Job) -> None:
        self._changed[job.id] = job

    def add(self, instruction: ev.Instruction) -> None:
        self._others.append(instruction)

    def withdraw(self, instruction: ev.Instruction) -> bool:
        """Takes an instruction back. Returns False if this event has not given it."""
        if was_given := instruction in self._others:
            self._others.remove(instruction)
        return was_given

    def take_instructions(self) -> list[ev.Instruction]:
        """Returns the instructions since the last call, with those that save jobs first."""
        instructions = [*self._by_job.values(), *self._others]
        self._by_job, self._others = {}, []
        return instructions

    def take_changed(self) -> Iterable[Job]:
        """Returns the jobs that have changed since the last call."""
        changed, self._changed = self._changed, {}
        return changed.values()
