"""Containers of the local backend: child processes, each in a folder of its own."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.base.files import last_line, private_folder
from yarn_gpu.containers import assignments
from yarn_gpu.containers.interface import Assignment, ContainerExited, ContainerGranted
from yarn_gpu.protocol.credentials import WORKER_FILE
from yarn_gpu.v1.gang_pb2 import Slot

_EXIT_WAIT_S = 1.0


class LocalContainers:
    """Runs each worker as a child process of the master."""

    node = ""
    host = "127.0.0.1"

    def __init__(self) -> None:
        self.application_id = Path.cwd().name
        self._numbers = itertools.count()
        self._workers: dict[str, subprocess.Popen[bytes]] = {}

    def request(self, slot: Slot) -> str:
        container = f"worker-{next(self._numbers)}"
        folder = private_folder(Path(container))
        os.link(WORKER_FILE, folder / WORKER_FILE)
        with (folder / "worker.log").open("ab") as log:
            self._workers[container] = subprocess.Popen(
                [sys.executable, "-P", "-m", "yarn_gpu.worker", "local"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return container

    def assign(self, container: str, assignment: Assignment | None) -> None:
        partial = Path(f".{container}")
        partial.write_bytes(assignments.encode(assignment))
        partial.replace(assignments.local_file(Path(container)))

    def poll(self, workers: Mapping[str, int]) -> list[ContainerGranted | ContainerExited]:
        return [
            ContainerGranted(worker)
            if (code := self._workers[container].poll()) is None
            else ContainerExited(worker, _diagnostics(container, code))
            for container, worker in workers.items()
        ]

    def kill(self, container: str) -> None:
        self._workers[container].kill()
        self._workers[container].wait()
        shutil.rmtree(container, ignore_errors=True)

    def show_job(self, job_id: str) -> None:
        """A local application has no page."""

    def close(self) -> None:
        for process in self._workers.values():
            process.terminate()
        for process in self._workers.values():
            try:
                process.wait(_EXIT_WAIT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _diagnostics(container: str, code: int) -> str:
    how = f"It was killed ({signal.strsignal(-code)})." if code < 0 else f"Its code was {code}."
    return f"{how} {last_line(Path(container, 'worker.log'))}".strip()
