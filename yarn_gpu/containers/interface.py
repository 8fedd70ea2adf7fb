"""What a master needs from a backend, and what the backend tells it about its containers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from yarn_gpu.v1.gang_pb2 import Slot
from yarn_gpu.v1.job_pb2 import END_REASON_UNSPECIFIED, EndReason


@dataclass(frozen=True)
class Assignment:
    """One use of a container. It holds no secret, because skein's web page shows it."""

    # How many assignments the container has had before this one.
    earlier: int
    job_id: str
    worker: int
    master_address: str
    silence_s: float


@dataclass(frozen=True)
class ContainerGranted:
    worker: int


@dataclass(frozen=True)
class ContainerExited:
    worker: int
    diagnostics: str
    # This is set only if YARN says why it ended the container.
    reason: EndReason.ValueType = END_REASON_UNSPECIFIED
    # The node saw the process end. YARN also reports containers as lost that are still running.
    confirmed: bool = True
    # The Python that the container lacked. It counts only if the worker never made contact.
    missing_python: str = ""
    # YARN fetched an archive for the container, and could not unpack it.
    bad_archive: bool = False


class Containers(Protocol):
    """Starts and watches the containers of a master's workers. Every method may block."""

    application_id: str
    # Where the master runs, as the backend names the node and as workers reach it.
    node: str
    host: str

    def request(self, slot: Slot) -> str:
        """Ask for a container of the slot's size on its node, and return its id."""

    def assign(self, container: str, assignment: Assignment | None) -> None:
        """Leave the container its next assignment. None tells it to exit."""

    def poll(self, workers: Mapping[str, int]) -> list[ContainerGranted | ContainerExited]:
        """The present state of these containers, given with the worker that each is for."""

    def kill(self, container: str) -> None:
        """End a container, unless it has ended."""

    def show_job(self, job_id: str) -> None:
        """Make the application's page lead to this job. It does not block."""

    def close(self) -> None:
        """The master is about to exit, and no container may outlive it."""
