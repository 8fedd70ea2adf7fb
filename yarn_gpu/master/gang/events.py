"""The events that a gang takes in, and the instructions that it gives out."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.gang_pb2 import Outcome
from yarn_gpu.v1.job_pb2 import EndReason
from yarn_gpu.v1.master_pb2 import AllocationOrder
from yarn_gpu.v1.worker_pb2 import SaveId, SavePart, WorkerReport


class Fact(Struct, frozen=True):
    """An event that is not about a container."""


Event = ContainerGranted | ContainerExited | Fact


class WorkerReported(Fact, frozen=True):
    report: WorkerReport
    # When the worker sent the report, by its own clock.
    sent_s: float = 0


class SchedulerOrdered(Fact, frozen=True):
    order: AllocationOrder


class FolderClaimed(Fact, frozen=True):
    # The checkpoints that are kept, newest first.
    checkpoints: Sequence[Checkpoint] = ()
    # The number of each checkpoint's record, by the checkpoint's name.
    records: Mapping[str, int] = field(default_factory=dict)


class Published(Fact, frozen=True):
    """The answer to Publish. With no checkpoint and no error, there was nothing new."""

    checkpoint: Checkpoint | None
    error: str = ""
    outage: bool = False


class LeaseRenewed(Fact, frozen=True):
    """At `checked_s` the scheduler confirmed this master, or the job folder had no later claim."""

    checked_s: float


class MasterFailed(Fact, frozen=True):
    """The master cannot or may not go on."""

    reason: EndReason.ValueType
    message: str


class TimePassed(Fact, frozen=True):
    # Why the master's own calls are waiting for the store, if they are.
    storage_wait: str = ""


class Instruction(Struct, frozen=True):
    """An order that a gang gives."""


class SendOrder(Instruction, frozen=True):
    worker: int


class SendReport(Instruction, frozen=True):
    pass


class Publish(Instruction, frozen=True):
    save: SaveId
    # Each worker's part. With no parts the save has failed, and its uploads are only removed.
    parts: Sequence[SavePart]


class ReopenFolder(Instruction, frozen=True):
    """Prepare the job folder for another attempt in the same containers. FolderClaimed follows."""


class Finish(Instruction, frozen=True):
    """Record the outcome. Unless the gang has ended cleanly, its application then ends too."""

    outcome: Outcome
