"""The workers that a request chooses with its `role`, `worker` and `attempt`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.core.model.gangs import Slot
from yarn_gpu_scheduler.core.model.jobs import Job


@dataclass(frozen=True)
class WorkerChoice:
    """All workers, those of a role, or one worker. With a role, `worker` counts within it."""

    role: str = ""
    worker: int | None = None

    @classmethod
    def of(cls, request: Any) -> Self:
        return cls(request.role, request.worker if request.HasField("worker") else None)

    def among(self, slots: Sequence[Slot]) -> list[int]:
        """Return the chosen workers' numbers in the job."""
        numbers = [number for number, slot in enumerate(slots) if self.role in ("", slot.role)]
        return numbers if self.worker is None else numbers[self.worker : self.worker + 1]

    def in_attempts(self, job: Job) -> Collection[tuple[int, int]] | None:
        """Return the chosen workers as pairs of an attempt and a worker, or None for all."""
        if self == ALL_WORKERS:
            return None
        return {(each.number, worker) for each in job.attempts for worker in self.among(each.slots)}

    def check_now(self, job: Job) -> None:
        """Refuse a role or worker that the running attempt lacks, or the next if none runs."""
        self._check(job, [_roles(job.attempt.slots) if job.attempt else _requested_roles(job)])

    def check_ever(self, job: Job) -> None:
        """Refuse a role or worker that no attempt has had, and that the next will not have."""
        if self != ALL_WORKERS:
            gangs = [_requested_roles(job), *(_roles(attempt.slots) for attempt in job.attempts)]
            self._check(job, gangs)

    def _check(self, job: Job, gangs: list[list[str]]) -> None:
        """Each gang is a list of its workers' roles."""
        count = max(gang.count(self.role) if self.role else len(gang) for gang in gangs)
        if not count:
            known = ", ".join(dict.fromkeys(role for gang in gangs for role in gang if role))
            advice = f"Its roles are: {known}." if known else "It has no roles, so name none."
            message = f"Job {job.id} has no role {self.role[:200]!r}. {advice}"
            raise BadInputError(message, reason="ROLE_NOT_FOUND")
        if self.worker is not None and self.worker >= count:
            where = f" in the role {self.role}" if self.role else ""
            message = f"Job {job.id} has no worker {self.worker}{where}. Its last is {count - 1}."
            raise BadInputError(message, reason="WORKER_NOT_FOUND")


ALL_WORKERS = WorkerChoice()


def chosen_attempt(request: Any, job: Job, *, may_start_later: bool = False) -> int | None:
    """Return the request's `attempt`, or None for all. Refuse one that the job has not made."""
    if not request.HasField("attempt"):
        return None
    number: int = request.attempt
    if number < 1 or (number > len(job.attempts) and not may_start_later):
        made = counted(len(job.attempts), "attempt")
        message = f"Job {job.id} has no attempt {number}: it has made {made}, from 1."
        raise YarnGpuError(message, reason="ATTEMPT_NOT_FOUND")
    return number


def _roles(slots: Sequence[Slot]) -> list[str]:
    return [slot.role for slot in slots]


def _requested_roles(job: Job) -> list[str]:
    return [group.role for group in job.request.groups for _ in range(group.workers)]
