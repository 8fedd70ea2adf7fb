"""What a master needs from a backend."""

from collections.abc import Mapping
from typing import Protocol

from yarn_gpu.containers.events import ContainerExited, ContainerGranted


class Containers(Protocol):
    """Every method may block."""

    application_id: str
    # Where the master runs, as the backend names the node and as workers reach it.
    node: str
    host: str

    def request(self, worker: int, node: str, env: Mapping[str, str]) -> None: ...

    def poll(self) -> list[ContainerGranted | ContainerExited]:
        """What is true now, whether or not it was said before."""

    def close(self) -> None:
        """The master is about to exit, and no container may outlive it."""
