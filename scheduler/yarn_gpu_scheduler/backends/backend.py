"""What the scheduler needs from a cluster."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from yarn_gpu.protocol.credentials import MasterCredentials
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.events import AllocationId, NodeReport
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.files.stores import Stores

# An application's label names its allocation, and has this suffix if that did not exist at launch.
EARLY = ".early"


class Place(NamedTuple):
    """Where a container is, and how large."""

    node: str
    size: Resources


@dataclass(frozen=True)
class Launch:
    """What a backend needs in order to start a master."""

    # The allocation that the master is meant for. It may be given others too, or instead.
    allocation: AllocationId
    # The task has no secrets here. The master gets those when it claims its allocation.
    task: Task
    # The place of each worker. An early master has none yet.
    gang: tuple[Place, ...]
    # Every place in which the master may ever ask for containers.
    declared: tuple[Place, ...]
    credentials: MasterCredentials

    @property
    def label(self) -> str:
        return str(self.allocation) if self.gang else f"{self.allocation}{EARLY}"


def job_id_in(label: str) -> str:
    return label.rpartition("-")[0]


class Ending(NamedTuple):
    """How an application ended."""

    # The cause, or "" if none is known.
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
        """Whether one more master would leave room for another. It does not block."""

    def application_lifetime_s(self, queue: str) -> float:
        """The age at which the cluster kills an application, or infinity. It does not block."""

    def file_versions(self, task: Task) -> object:
        """A value that changes with any file that the cluster fetches for the task's workers."""

    def launch(self, launch: Launch) -> str:
        """Start a master, and return its application's id."""

    def applications(self, expected: Collection[str] = ()) -> dict[str, str]:
        """This scheduler's unfinished applications: the label of each, by id.

        An `expected` id is left out only if the cluster says that it has ended, or is unknown.
        A label that an earlier scheduler changed shows only once `read_label` has found it.
        """

    def relabel(self, application_id: str, label: str) -> None:
        """Note that an application serves another allocation now, where no restore can undo it."""

    def read_label(self, application_id: str) -> str:
        """Return the last label that `relabel` gave a listed application, or ""."""

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        """The nodes on which a listed application's workers may be using GPUs."""

    def kill(self, application_id: str) -> None: ...

    def ending(self, application_id: str) -> Ending:
        """Say how an application that is no longer listed has ended."""

    def explain_delay(self, application_id: str, wanted: Resources) -> str:
        """Say what holds back an application's containers, or return ""."""

    def close(self) -> None:
        """Release the backend's resources, and leave the applications running."""


def current_labels(backend: Backend) -> dict[str, str]:
    """Like `applications`, for a caller whose journal may not show what each one serves."""
    return {name: backend.read_label(name) or tag for name, tag in backend.applications().items()}
