"""What a master needs from a backend."""

from collections.abc import Mapping
from typing import Protocol

from yarn_gpu.containers.events import ContainerExited, ContainerGranted


class Containers(Protocol):
    """Starts and watches the containers of a master's workers. Every method may block."""

    application_id: str
    # Where the master runs, as the backend names the node and as workers reach it.
    node: str
    host: str

    def request(self, worker: int, node: str, env: Mapping[str, str]) -> None: ...

    def poll(self) -> list[ContainerGranted | ContainerExited]:
        """The present state of each container, whether or not an earlier call has reported it."""

    def close(self) -> None:
        """The master is about to exit, and no container may outlive it."""
