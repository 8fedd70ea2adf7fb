"""The core's input and output. Events state facts, and instructions say what to do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from yarn_gpu_scheduler.core.model.jobs import EndReason, Gpu, Job, JobRequest, Outcome
from yarn_gpu_scheduler.core.model.node_health import NodeHealth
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
    # The real GPUs and MIG instances among `devices`.
    gpus: tuple[Gpu, ...] = ()
    # The node has said that YARN's GPU plugin picks the devices there.
    has_gpu_plugin: bool = False


class Event(Struct, frozen=True):
    """A fact that the core is told."""


class NodesSeen(Event, frozen=True):
    """The backend has reported every node of the cluster."""

    nodes: tuple[NodeReport, ...]
    # When the report was requested. Containers that were granted later may be missing from it.
    asked_s: float
    # Why no job can start although the nodes are known, such as HDFS being down.
    obstacle: str = ""


class YarnLimitsSeen(Event, frozen=True):
    """YARN has reported how much more it would grant to each of our queues.

    The event replaces the last report. A queue that is left out has no ceiling, and a resource with
    no ceiling is given as a huge number.
    """

    headroom: Mapping[str, Resources]
    # When the report was requested. The default is the time of the event.
    asked_s: float | None = None


class ClusterUnreachable(Event, frozen=True):
    cause: str


class QueuesChanged(Event, frozen=True):
    queues: Mapping[str, QueueLimits]


class DrainChanged(Event, frozen=True):
    node: str
    # An empty reason means that the node is no longer drained.
    reason: str


class DrainPlanned(Event, frozen=True):
    """An operator wants the node to be drained, and empty, at a later time."""

    node: str
    reason: str
    at_s: float


class HoldsChanged(Event, frozen=True):
    """The holds that follow a restore have changed. Running jobs are not affected."""

    # Why no job may start, or "" if jobs may start.
    cause: str
    # For each node, why none of its GPUs may be given out.
    nodes: Mapping[str, str]


class JobSubmitted(Event, frozen=True):
    job: Job


class SweepSubmitted(Event, frozen=True):
    jobs: tuple[Job, ...]


class SweepCancelled(Event, frozen=True):
    sweep_id: str


class CancelRequested(Event, frozen=True):
    job_id: str


class SuspendRequested(Event, frozen=True):
    job_id: str


class JobResumed(Event, frozen=True):
    """The owner has resumed a suspended or ended job, perhaps with a changed request."""

    job: Job


class JobUpdated(Event, frozen=True):
    """An unfinished job has a new request. Its queue and size change only while it waits."""

    job_id: str
    request: JobRequest
    warnings: tuple[str, ...]


class JobCaughtUp(Event, frozen=True):
    """A restore's recovery, or the copy for `--from`, has changed a job with no allocation."""

    job: Job


class SaveRequested(Event, frozen=True):
    job_id: str


class TimePassed(Event, frozen=True):
    pass


class AllocationEvent(Event, frozen=True):
    """An event about one allocation.

    It is ignored unless that allocation is still live, so a late or repeated event does no harm.
    """

    allocation: AllocationId


class ApplicationSubmitted(AllocationEvent, frozen=True):
    application_id: str


class MasterClaimed(AllocationEvent, frozen=True):
    """The allocation's master has made its first contact."""

    application_id: str
    node: str
    schedulers: tuple[str, ...] = ()


class WorkersGranted(AllocationEvent, frozen=True):
    workers: tuple[int, ...]


class DelayExplained(AllocationEvent, frozen=True):
    """The backend has said why the start is slow."""

    cause: str


class StorageWaitChanged(AllocationEvent, frozen=True):
    # An empty cause means that the gang no longer waits for its store.
    cause: str


class FetchProgressed(AllocationEvent, frozen=True):
    # An empty text means that no worker is copying `runtime.files`.
    progress: str


class GangReady(AllocationEvent, frozen=True):
    """Every worker has its container, and is ready to start its ranks."""

    # The GPUs that each worker can see.
    visible: tuple[tuple[Gpu, ...], ...]
    # The number of the attempt that last ended in these containers, or 0.
    after_attempt: int = 0


class AttemptFound(AllocationEvent, frozen=True):
    """A master is running an attempt that the restored journal does not have."""

    attempt: int
    # The UUIDs of the workers' GPUs, in the order of the workers.
    gpus: tuple[str, ...]
    earlier: Outcome | None = None


class TrainingReported(AllocationEvent, frozen=True):
    training: Training
    attempt: int


class StopBegun(AllocationEvent, frozen=True):
    """The master has begun a stop, because its clock reached the end of the slice or the limit."""

    reason: EndReason
    attempt: int


class AttemptEnded(AllocationEvent, frozen=True):
    """An attempt's ranks are gone, and its master keeps the containers for another attempt."""

    outcome: Outcome


class AllocationEnded(AllocationEvent, frozen=True):
    """The master has reported its final outcome."""

    outcome: Outcome
    # The outcome of the previous attempt in these containers, in case the scheduler missed it.
    earlier: Outcome | None = None
    # The workers whose ranks may still run, and how long their leases last. An older master reports
    # neither.
    unconfirmed_workers: tuple[int, ...] = ()
    lease_left_s: float = math.inf


class MasterOutOfReach(AllocationEvent, frozen=True):
    """The scheduler was down or cut off, so the master may not have heard its orders."""


class AllocationFenced(AllocationEvent, frozen=True):
    """The job folder has a later claim now, so it no longer renews this master's lease."""


class MasterFellSilent(AllocationEvent, frozen=True):
    pass


class ApplicationGone(AllocationEvent, frozen=True):
    """YARN no longer runs the allocation's application."""

    diagnostics: str = ""
    # False means that YARN has given up on a master that may still be running.
    master_exited: bool = True


class WorkersGone(AllocationEvent, frozen=True):
    """These workers have left for good, and their ranks have ended or were sent SIGKILL."""

    workers: tuple[int, ...]


class DowntimeEstimated(Event, frozen=True):
    """The scheduler's host has restarted, and only its wall clock says how long it was down."""

    seconds: float


class Instruction(Struct, frozen=True):
    """What the core asks the code around it to do."""


class SaveJob(Instruction, frozen=True):
    """Write the job to the journal before following any other instruction of the same batch."""

    job: Job


class ShowJob(Instruction, frozen=True):
    """Show the job's watchers a change that need not be saved, such as its progress."""

    job: Job


class StartApplication(Instruction, frozen=True):
    allocation: AllocationId


class KillApplication(Instruction, frozen=True):
    allocation: AllocationId


class SaveDrain(Instruction, frozen=True):
    node: str
    reason: str


class SaveHealth(Instruction, frozen=True):
    node: str
    # None means that there is nothing to remember about the node.
    health: NodeHealth | None
