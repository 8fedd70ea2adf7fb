"""The events that a gang takes in, and the instructions that it gives out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.job_pb2 import EndReason
from yarn_gpu.v1.master_pb2 import AllocationOrder
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart, WorkerReport


@dataclass(frozen=True)
class WorkerReported:
    report: WorkerReport
    # When the worker sent the report, by its own clock.
    sent_s: float = 0


@dataclass(frozen=True)
class SchedulerOrdered:
    order: AllocationOrder


@dataclass(frozen=True)
class FolderClaimed:
    # The checkpoints that are kept, newest first.
    checkpoints: Sequence[Checkpoint] = ()
    # The number of each checkpoint's record, by the checkpoint's name.
    records: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Published:
    """The answer to Publish. With no checkpoint and no error, there was nothing new."""

    checkpoint: Checkpoint | None
    error: str = ""
    outage: bool = False


@dataclass(frozen=True)
class LeaseRenewed:
    """At `checked_s` the scheduler confirmed this master, or the job folder had no later claim."""

    checked_s: float


@dataclass(frozen=True)
class MasterFailed:
    """The master cannot or may not go on."""

    reason: EndReason.ValueType
    message: str


@dataclass(frozen=True)
class TimePassed:
    # Why the master's own calls are waiting for the store, if they are.
    storage_wait: str = ""


Event = (
    ContainerGranted
    | ContainerExited
    | WorkerReported
    | SchedulerOrdered
    | FolderClaimed
    | Published
    | LeaseRenewed
    | MasterFailed
    | TimePassed
)


@dataclass(frozen=True)
class SendOrder:
    worker: int


@dataclass(frozen=True)
class SendReport:
    pass


@dataclass(frozen=True)
class Publish:
    save: SaveId
    # Each worker's part. With no parts the save has failed, and its uploads are only removed.
    parts: Sequence[SavePart]


@dataclass(frozen=True)
class ReopenFolder:
    """Prepare the job folder for another attempt in the same containers. FolderClaimed follows."""


@dataclass(frozen=True)
class Finish:
    """Record the outcome and end the application, and with it every container that is left."""

    outcome: Outcome


Instruction = SendOrder | SendReport | Publish | ReopenFolder | Finish
