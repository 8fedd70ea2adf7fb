"""Jobs that may use only some of a machine's GPUs.

Planning only counts GPUs, so such a job enters the queue only while it has a claim on enough free
ones. The claim becomes firm once the job is placed, and the barrier then keeps others off it.
"""

from collections.abc import Iterable

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.queries import Wait

DEVICES = "DEVICES"


class PinnedDevices:
    def __init__(self) -> None:
        # By any attempt. The barrier keeps this.
        self.owned: set[str] = set()
        # Each by job id.
        self._waiting: dict[str, tuple[SortKey, Job]] = {}
        self._tentative: dict[str, frozenset[str]] = {}
        self._firm: dict[str, frozenset[str]] = {}
        self._needs_replan = False

    @property
    def anyone_waits(self) -> bool:
        return bool(self._waiting)

    def track(self, job: Job, sort_key: SortKey | None) -> bool:
        """Call after every change to a job, with a rank if it would queue. True if it may."""
        self._needs_replan = True
        if job.request.devices is None:
            return True
        self._waiting.pop(job.id, None)
        pinned = self._tentative.pop(job.id, None) or self._firm.pop(job.id, frozenset())
        if job.allocation:
            given = (gpu.uuid for gpus in job.attempt.gpus for gpu in gpus) if job.attempt else ()
            self._firm[job.id] = frozenset(given) or pinned
        elif sort_key is not None and job.request.size.gpus:
            self._waiting[job.id] = (sort_key, job)
            if pinned:
                self._tentative[job.id] = pinned
            return bool(pinned)
        return True

    def settle(self) -> list[Job]:
        """Hand out claims in the queue's order. Returns the jobs that gained or lost one."""
        needs_replan, self._needs_replan = self._needs_replan, False
        if not (needs_replan and self._waiting):
            return []
        before, self._tentative = self._tentative, {}
        taken = self.owned.union(*self._firm.values())
        for _, job in sorted(self._waiting.values(), key=lambda entry: entry[0]):
            needed = job.total().gpus
            free = [uuid for uuid in job.request.devices or () if uuid not in taken][:needed]
            # Even too few, or smaller jobs could pass it for ever.
            taken.update(free)
            if len(free) == needed:
                self._tentative[job.id] = frozenset(free)
        return [
            self._waiting[job_id][1] for job_id in sorted(before.keys() ^ self._tentative.keys())
        ]

    def closed_to(self, job: Job, uuids: Iterable[str]) -> set[str]:
        closed = set[str]().union(
            *(pinned for other, pinned in self._firm.items() if other != job.id)
        )
        return (
            closed
            if job.request.devices is None
            else closed | set(uuids).difference(job.request.devices)
        )

    def wanted(self) -> set[str]:
        """By jobs that wait. Others should take these last."""
        return {uuid for _, job in self._waiting.values() for uuid in job.request.devices or ()}

    def wait_of(self, job: Job) -> Wait | None:
        if job.id not in self._waiting or job.id in self._tentative:
            return None
        allowed = counted(len(job.request.devices or ()), "GPU")
        return Wait(
            DEVICES,
            f"It needs {job.total().gpus} of the {allowed} that "
            "--device or CUDA_VISIBLE_DEVICES left it, and other jobs have those or come first.",
        )
