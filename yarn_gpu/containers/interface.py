"""What a master needs from a backend, and what the backend tells it about its containers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from yarn_gpu.v1.gang_pb2 import Slot
from yarn_gpu.v1.job_pb2 import END_REASON_UNSPECIFIED, EndReason

# Marks each of skein's services with the role whose workers it runs.
SERVICE_ROLE_VARIABLE = "YARN_GPU_SERVICE_ROLE"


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

    def request(self, worker: int, slot: Slot, env: Mapping[str, str]) -> None: ...

    def poll(self) -> list[ContainerGranted | ContainerExited]:
        """The present state of each container, whether or not an earlier call has reported it."""

    def close(self) -> None:
        """The master is about to exit, and no container may outlive it."""
