"""The core's input and output. Events state facts, and instructions give orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, Outcome
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources
from yarn_gpu_scheduler.core.model.settings import QueueLimits
from yarn_gpu_scheduler.core.model.training import Training


class AllocationId(NamedTuple):
    """Names one allocation of one job."""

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
    """What the backend reports about one node."""

    name: str
    total: Resources
    # What all applications use on the node, ours included.
    used: Resources = NOTHING
    # Each of these four is empty or 0 when it is unknown.
    rack: str = ""
    label: str = ""
    gpu_model: str = ""
    gpu_memory_mib: int = 0
    # Why the node can take no containers now, though YARN may still list it.
    problem: str = ""
    # Each GPU's UUID by index, or "" for an unused GPU. Only the local backend knows these.
    devices: tuple[str, ...] | None = None


@dataclass(frozen=True)
class NodesSeen:
    """The backend has reported every node of the cluster."""

    nodes: tuple[NodeReport, ...]
    # When the report was requested. Containers that were granted later may be missing from it.
    asked_s: float
    # Why no job can start although the nodes are known, such as HDFS being down.
    obstacle: str = ""


@dataclass(frozen=True)
class YarnLimitsSeen:
    """YARN has reported how much more it would grant to each of our queues.

    The event replaces the last report. A queue that is left out has no ceiling, and a resource with
    no ceiling is given as a huge number.
    """

    headroom: Mapping[str, Resources]
    # When the report was requested. The default is the time of the event.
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
    # An empty reason means that the node is no longer drained.
    reason: str


@dataclass(frozen=True)
class HoldsChanged:
    """The holds that follow a restore have changed. Running jobs are not affected."""

    # Why no job may start, or "" if jobs may start.
    cause: str
    # For each node, why none of its GPUs may be given out.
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
    """The owner has resumed a suspended or ended job, perhaps with a changed request."""

    job: Job


@dataclass(frozen=True)
class JobCaughtUp:
    """A restore's recovery, or the copy for `--from`, has changed a job with no allocation."""

    job: Job


@dataclass(frozen=True)
class SaveRequested:
    job_id: str


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class AllocationEvent:
    """An event about one allocation.

    It is ignored unless that allocation is still live, so a late or repeated event does no harm.
    """

    allocation: AllocationId


@dataclass(frozen=True)
class ApplicationSubmitted(AllocationEvent):
    application_id: str


@dataclass(frozen=True)
class MasterClaimed(AllocationEvent):
    """The allocation's master has made its first contact."""

    application_id: str
    node: str


@dataclass(frozen=True)
class WorkersGranted(AllocationEvent):
    workers: tuple[int, ...]


@dataclass(frozen=True)
class DelayExplained(AllocationEvent):
    """The backend has said why the start is slow."""

    cause: str


@dataclass(frozen=True)
class StorageWaitChanged(AllocationEvent):
    # An empty cause means that the gang no longer waits for its store.
    cause: str


@dataclass(frozen=True)
class GangReady(AllocationEvent):
    """Every worker has its container, and is ready to start its ranks."""

    # The GPUs that each worker can see.
    visible: tuple[tuple[Gpu, ...], ...]
    # The number of the attempt that last ended in these containers, or 0.
    after_attempt: int = 0


@dataclass(frozen=True)
class AttemptFound(AllocationEvent):
    """A master is running an attempt that the restored journal does not have."""

    attempt: int
    # The UUIDs of the workers' GPUs, in the order of the workers.
    gpus: tuple[str, ...]
    earlier: Outcome | None = None


@dataclass(frozen=True)
class TrainingReported(AllocationEvent):
    training: Training
    attempt: int


@dataclass(frozen=True)
class StopBegun(AllocationEvent):
    """The master has begun a stop, because its clock reached the end of the slice or the limit."""

    reason: EndReason
    attempt: int


@dataclass(frozen=True)
class AttemptEnded(AllocationEvent):
    """An attempt's ranks are gone, and its master keeps the containers for another attempt."""

    outcome: Outcome


@dataclass(frozen=True)
class AllocationEnded(AllocationEvent):
    """The master has reported its final outcome."""

    outcome: Outcome
    # The outcome of the previous attempt in these containers, in case the scheduler missed it.
    earlier: Outcome | None = None
    # The workers whose ranks may still run, and how long their leases last. An older master reports
    # neither.
    unconfirmed_workers: tuple[int, ...] = ()
    lease_left_s: float = math.inf


@dataclass(frozen=True)
class MasterOutOfReach(AllocationEvent):
    """The scheduler was down or cut off, so the master may not have heard its orders."""


@dataclass(frozen=True)
class AllocationFenced(AllocationEvent):
    """The job folder has a later claim now, so it no longer renews this master's lease."""


@dataclass(frozen=True)
class MasterFellSilent(AllocationEvent):
    pass


@dataclass(frozen=True)
class ApplicationGone(AllocationEvent):
    """YARN no longer runs the allocation's application."""

    diagnostics: str = ""
    # False means that YARN has given up on a master that may still be running.
    master_exited: bool = True


@dataclass(frozen=True)
class WorkersGone(AllocationEvent):
    """These workers have left for good, and their ranks have ended or were sent SIGKILL."""

    workers: tuple[int, ...]


@dataclass(frozen=True)
class DowntimeEstimated:
    """The scheduler's host has restarted, and only its wall clock says how long it was down."""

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
    """Write the job to the journal before following any other instruction of the same batch."""

    job: Job


@dataclass(frozen=True)
class ShowJob:
    """Show the job's watchers a change that need not be saved, such as its progress."""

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
