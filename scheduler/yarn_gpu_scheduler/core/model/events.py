"""The core's vocabulary. Events are facts; instructions are orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, Outcome
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.training import Training


class AllocationId(NamedTuple):
    job_id: str
    number: int

    def __str__(self) -> str:
        return f"{self.job_id}-{self.number}"

    @classmethod
    def parse(cls, text: str) -> "AllocationId":
        job_id, _, number = text.rpartition("-")
        return cls(job_id, int(number))


@dataclass(frozen=True)
class NodeReport:
    name: str
    total: Resources
    # By every application, ours included.
    used: Resources = NOTHING
    # Each is unknown when empty.
    rack: str = ""
    label: str = ""
    gpu_model: str = ""
    gpu_memory_mib: int = 0
    # Why it can take no containers now, though YARN may still list it.
    problem: str = ""
    # Only the local backend knows: each GPU's UUID by index, or "" for one that we do not use.
    devices: tuple[str, ...] | None = None


@dataclass(frozen=True)
class NodesSeen:
    nodes: tuple[NodeReport, ...]
    # When the question was asked: grants learnt later may be missing from the answer.
    asked_s: float
    # Why nothing can start all the same, such as HDFS being down.
    obstacle: str = ""


@dataclass(frozen=True)
class YarnLimitsSeen:
    """What YARN would still grant to each of our queues: its YARN queue's ceiling less all use.

    It replaces the last report. A queue that is left out has no ceiling, and a resource with
    none is given as a huge number.
    """

    headroom: Mapping[str, Resources]
    # As in `NodesSeen`. By default, now.
    asked_s: float | None = None


@dataclass(frozen=True)
class ClusterUnreachable:
    cause: str


@dataclass(frozen=True)
class QueuesChanged:
    queues: Mapping[str, QueueLimits]


@dataclass(frozen=True)
class DrainChanged:
    node: str
    # Empty: it is no longer drained.
    reason: str


@dataclass(frozen=True)
class HoldsChanged:
    """What must wait after a restore. Jobs that are running go on."""

    # Why no job may start; or "".
    cause: str
    # By node: why none of its GPUs may be given out.
    nodes: Mapping[str, str]


@dataclass(frozen=True)
class JobSubmitted:
    job: Job


@dataclass(frozen=True)
class SweepSubmitted:
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class SweepCancelled:
    sweep_id: str


@dataclass(frozen=True)
class CancelRequested:
    job_id: str


@dataclass(frozen=True)
class SuspendRequested:
    job_id: str


@dataclass(frozen=True)
class JobResumed:
    """A suspended or ended job, with whatever its owner changed."""

    job: Job


@dataclass(frozen=True)
class JobCaughtUp:
    """A job with no allocation has changed: after a restore, or by the copy for `--from`."""

    job: Job


@dataclass(frozen=True)
class SaveRequested:
    job_id: str


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class AllocationEvent:
    """Ignored unless that allocation is still live, so a late or repeated one does no harm."""

    allocation: AllocationId


@dataclass(frozen=True)
class ApplicationSubmitted(AllocationEvent):
    application_id: str


@dataclass(frozen=True)
class MasterClaimed(AllocationEvent):
    application_id: str
    node: str


@dataclass(frozen=True)
class WorkersGranted(AllocationEvent):
    workers: tuple[int, ...]


@dataclass(frozen=True)
class DelayExplained(AllocationEvent):
    cause: str


@dataclass(frozen=True)
class StorageWaitChanged(AllocationEvent):
    # Empty: the gang is no longer waiting for its store.
    cause: str


@dataclass(frozen=True)
class GangReady(AllocationEvent):
    # The GPUs that each worker can see.
    visible: tuple[tuple[Gpu, ...], ...]
    # The attempt that had ended in these containers before.
    after_attempt: int = 0


@dataclass(frozen=True)
class AttemptFound(AllocationEvent):
    """Its ranks are running already, but the journal that was restored does not have it."""

    attempt: int
    # The UUIDs of all its workers' GPUs, in order.
    gpus: tuple[str, ...]
    earlier: Outcome | None = None


@dataclass(frozen=True)
class TrainingReported(AllocationEvent):
    training: Training
    attempt: int


@dataclass(frozen=True)
class StopBegun(AllocationEvent):
    """The master's own clock reached the end of the slice or the limit."""

    reason: EndReason
    attempt: int


@dataclass(frozen=True)
class AttemptEnded(AllocationEvent):
    """Its ranks are gone, and its master keeps the containers for another attempt."""

    outcome: Outcome


@dataclass(frozen=True)
class AllocationEnded(AllocationEvent):
    outcome: Outcome
    # Of the attempt before in the same containers, in case that is news.
    earlier: Outcome | None = None
    # Whose ranks may still run, and what is left of their leases. An older master says neither.
    unconfirmed_workers: tuple[int, ...] = ()
    lease_left_s: float = math.inf


@dataclass(frozen=True)
class MasterOutOfReach(AllocationEvent):
    """The scheduler itself was away or cut off, so the master may not have heard its orders."""


@dataclass(frozen=True)
class AllocationFenced(AllocationEvent):
    """The job folder now has a later claim, so it renews the master's lease no more."""


@dataclass(frozen=True)
class MasterFellSilent(AllocationEvent):
    pass


@dataclass(frozen=True)
class ApplicationGone(AllocationEvent):
    diagnostics: str = ""
    # Otherwise YARN has only given up on the master.
    master_exited: bool = True


@dataclass(frozen=True)
class WorkersGone(AllocationEvent):
    """They have left for good, and their ranks have ended or have been sent SIGKILL."""

    workers: tuple[int, ...]


@dataclass(frozen=True)
class DowntimeEstimated:
    """The scheduler's host has restarted, and only its wall clock says that so much time passed."""

    seconds: float


Event = (
    NodesSeen
    | YarnLimitsSeen
    | DowntimeEstimated
    | ClusterUnreachable
    | QueuesChanged
    | DrainChanged
    | HoldsChanged
    | JobSubmitted
    | SweepSubmitted
    | SweepCancelled
    | JobResumed
    | JobCaughtUp
    | CancelRequested
    | SuspendRequested
    | SaveRequested
    | TimePassed
    | AllocationEvent
)


@dataclass(frozen=True)
class SaveJob:
    """Make the job durable before obeying any other instruction of the same batch."""

    job: Job


@dataclass(frozen=True)
class ShowJob:
    """Only the explanation changed, and that can be worked out again."""

    job: Job


@dataclass(frozen=True)
class StartApplication:
    allocation: AllocationId


@dataclass(frozen=True)
class KillApplication:
    allocation: AllocationId


@dataclass(frozen=True)
class SaveDrain:
    node: str
    reason: str


Instruction = SaveJob | SaveDrain | ShowJob | StartApplication | KillApplication
