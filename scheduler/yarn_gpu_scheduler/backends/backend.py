"""What the scheduler needs from a cluster."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.events import AllocationId, NodeReport
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.files.stores import Stores

# Ends the label of an application that was launched before its allocation was made.
EARLY = ".early"


@dataclass(frozen=True)
class Launch:
    allocation: AllocationId
    # Without its secrets.
    task: Task
    # Of one worker.
    size: Resources
    # Of each worker; or, for an early master, all that its workers may come to be on.
    nodes: tuple[str, ...]
    credentials: MasterCredentials

    @property
    def label(self) -> str:
        return f"{self.allocation}{EARLY}" if self.credentials.early else str(self.allocation)


def job_id_in(label: str) -> str:
    return label.rpartition("-")[0]


class Ending(NamedTuple):
    # What is known of why an application ended; or "".
    diagnostics: str
    # Its node saw the master's process end. YARN also gives up on masters that it cannot reach.
    master_exited: bool
    # Every worker has been sent SIGKILL too.
    workers_killed: bool = False


class Backend(Protocol):
    """A method may block, may be called from any thread, and raises YarnGpuError or OSError."""

    # With the sizes of masters and containers filled in.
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

    def applications(self) -> dict[str, str]:
        """This scheduler's unfinished applications: the label of each, by id."""

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        """The nodes on which a listed application's workers may be using GPUs."""

    def kill(self, application_id: str) -> None: ...

    def ending(self, application_id: str) -> Ending:
        """Of an application that is no longer listed."""

    def explain_delay(self, application_id: str, wanted: Resources) -> str:
        """What holds back an application's containers; or ""."""

    def close(self) -> None:
        """Leaves the applications running."""
