"""What the scheduler needs from a cluster."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.v1.gang_pb2 import Slot, Task
from yarn_gpu_scheduler.core.model.events import AllocationId, NodeReport
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.files.stores import Stores

# Ends the label of an application that was launched before its allocation was made.
EARLY = ".early"


@dataclass(frozen=True)
class Launch:
    """What a backend needs in order to start one allocation's master."""

    allocation: AllocationId
    # The task has no secrets here. The master gets those when it claims its allocation.
    task: Task
    # One for each worker. An early master has one for each role on each node that it may get.
    slots: Sequence[Slot]
    credentials: MasterCredentials

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(slot.node for slot in self.slots)

    @property
    def label(self) -> str:
        return f"{self.allocation}{EARLY}" if self.credentials.early else str(self.allocation)


def job_id_in(label: str) -> str:
    return label.rpartition("-")[0]


class Ending(NamedTuple):
    """How an application ended."""

    # What is known of why an application ended; or "".
    diagnostics: str
    # Whether its node saw the master's process end. YARN also ends applications whose master it
    # merely cannot reach.
    master_exited: bool
    # Every worker has been sent SIGKILL too.
    workers_killed: bool = False


class Backend(Protocol):
    """A cluster on which allocations run.

    A method may block, may be called from any thread, and raises YarnGpuError or OSError.
    """

    # The scheduler's settings, with this cluster's sizes of masters and containers filled in.
    settings: Settings
    # Opens users' files with the rights that their jobs have on this cluster.
    stores: Stores

    def nodes(self) -> list[NodeReport]: ...

    def headroom(self) -> dict[str, Resources]:
        """What the cluster would still grant to each of our queues that has a ceiling there."""

    def has_spare_master(self, queue: str) -> bool:
        """Whether an early master would leave room for another. It does not block."""

    def launch(self, launch: Launch) -> str:
        """Start a master, and return its application's id."""

    def applications(self, expected: Collection[str] = ()) -> dict[str, str]:
        """This scheduler's unfinished applications: the label of each, by id.

        An `expected` id is left out only if the cluster says that it has ended, or is unknown.
        """

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        """The nodes on which a listed application's workers may be using GPUs."""

    def kill(self, application_id: str) -> None: ...

    def ending(self, application_id: str) -> Ending:
        """Say how an application that is no longer listed has ended."""

    def explain_delay(self, application_id: str, wanted: Resources) -> str:
        """What holds back an application's containers; or ""."""

    def close(self) -> None:
        """Release the backend's resources, and leave the applications running."""
