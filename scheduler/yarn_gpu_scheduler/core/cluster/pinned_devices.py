"""Support for jobs that may use only some of a machine's GPUs."""

from collections.abc import Iterable

from yarn_gpu.base.units import counted
from yarn_gpu_scheduler.core.model.jobs import Job
from yarn_gpu_scheduler.core.model.policy import SortKey
from yarn_gpu_scheduler.core.model.queries import Wait

DEVICES = "DEVICES"


class PinnedDevices:
    """Sets particular GPUs aside for the jobs that are limited to them.

    Planning only counts GPUs, so such a job enters the queue only while enough free GPUs are pinned
    for it. The pins are tentative while the job waits. They become firm when it is placed, and the
    device ledger then keeps other jobs off those GPUs.
    """

    def __init__(self) -> None:
        # The GPUs that running attempts own. The device ledger updates this set.
        self.owned: set[str] = set()
        # These three are keyed by job id.
        self._waiting: dict[str, tuple[SortKey, Job]] = {}
        self._tentative: dict[str, frozenset[str]] = {}
        self._firm: dict[str, frozenset[str]] = {}
        self._needs_replan = False

    @property
    def anyone_waits(self) -> bool:
        return bool(self._waiting)

    def track(self, job: Job, sort_key: SortKey | None) -> bool:
        """Notes a change to a job, and returns whether the job may enter the queue.

        The caller gives `sort_key` only if nothing else keeps the job out of the queue.
        """
        self._needs_replan = True
        if job.request.devices is None:
            return True
        self._waiting.pop(job.id, None)
        pinned = self._tentative.pop(job.id, None) or self._firm.pop(job.id, frozenset())
        if job.allocation:
            given = (gpu.uuid for gpus in job.attempt.gpus for gpu in gpus) if job.attempt else ()
            self._firm[job.id] = frozenset(given) or pinned
        elif sort_key is not None and job.request.gpus:
            self._waiting[job.id] = (sort_key, job)
            if pinned:
                self._tentative[job.id] = pinned
            return bool(pinned)
        return True

    def settle(self) -> list[Job]:
        """Pins GPUs in the queue's order. Returns the jobs that gained or lost pins."""
        needs_replan, self._needs_replan = self._needs_replan, False
        if not (needs_replan and self._waiting):
            return []
        before, self._tentative = self._tentative, {}
        taken = self.owned.union(*self._firm.values())
        for _, job in sorted(self._waiting.values(), key=lambda entry: entry[0]):
            most, least = job.total().gpus, job.total(job.worker_counts[0]).gpus
            free = [uuid for uuid in job.request.devices or () if uuid not in taken][:most]
            # The GPUs are kept even if they are too few, or smaller jobs could starve this one.
            taken.update(free)
            if len(free) >= least:
                self._tentative[job.id] = frozenset(free)
        return [
            job
            for job_id, (_, job) in sorted(self._waiting.items())
            if len(before.get(job_id, ())) != len(self._tentative.get(job_id, ()))
        ]

    def usable_gpus(self, job: Job) -> int:
        """Returns how many GPUs a job that is limited to some could have now."""
        if pinned := self._tentative.get(job.id):
            return len(pinned)
        taken = self.owned.union(*self._firm.values()).difference(self._firm.get(job.id, ()))
        return sum(uuid not in taken for uuid in job.request.devices or ())

    def closed_to(self, job: Job, uuids: Iterable[str]) -> set[str]:
        closed = set[str]().union(
            *(pinned for other, pinned in self._firm.items() if other != job.id)
        )
        devices = job.request.devices
        return closed if devices is None else closed | set(uuids).difference(devices)

    def wanted(self) -> set[str]:
        """Returns the GPUs that waiting jobs are limited to. Other jobs take these last."""
        return {uuid for _, job in self._waiting.values() for uuid in job.request.devices or ()}

    def wait_of(self, job: Job) -> Wait | None:
        if job.id not in self._waiting or job.id in self._tentative:
            return None
        allowed = counted(len(job.request.devices or ()), "GPU")
        cause = "MIG mode" if job.request.narrowed_from else "--device or CUDA_VISIBLE_DEVICES"
        return Wait(
            DEVICES,
            f"It needs {job.total(job.worker_counts[0]).gpus} of the {allowed} that "
            f"{cause} left it, and other jobs have those or come first.",
        )
