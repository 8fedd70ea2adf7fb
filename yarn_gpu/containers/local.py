"""Containers of the local backend: child processes, each in a folder of its own."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.base.files import last_line, private_folder
from yarn_gpu.containers.interface import ContainerExited, ContainerGranted
from yarn_gpu.protocol.credentials import WORKER_FILE
from yarn_gpu.v1.gang_pb2 import Slot

_EXIT_WAIT_S = 1.0


class LocalContainers:
    """Runs each worker as a child process of the master."""

    node = ""
    host = "127.0.0.1"

    def __init__(self) -> None:
        self.application_id = Path.cwd().name
        self._workers: dict[int, subprocess.Popen[bytes]] = {}

    def request(self, worker: int, slot: Slot, env: Mapping[str, str]) -> None:
        folder = private_folder(_folder(worker))
        os.link(WORKER_FILE, folder / WORKER_FILE)
        with (folder / "worker.log").open("ab") as log:
            self._workers[worker] = subprocess.Popen(
                [sys.executable, "-P", "-m", "yarn_gpu.worker"],
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def poll(self) -> list[ContainerGranted | ContainerExited]:
        return [
            ContainerGranted(worker)
            if (code := process.poll()) is None
            else ContainerExited(worker, _diagnostics(worker, code))
            for worker, process in self._workers.items()
        ]

    def close(self) -> None:
        for process in self._workers.values():
            process.terminate()
        for process in self._workers.values():
            try:
                process.wait(_EXIT_WAIT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _folder(worker: int) -> Path:
    return Path(f"worker-{worker}")


def _diagnostics(worker: int, code: int) -> str:
    how = f"It was killed ({signal.strsignal(-code)})." if code < 0 else f"Its code was {code}."
    return f"{how} {last_line(_folder(worker) / 'worker.log')}".strip()
