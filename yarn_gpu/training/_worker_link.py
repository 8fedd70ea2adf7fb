"""A run's link to its worker, and what replaces it in a script that runs outside yarn-gpu."""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import itertools
import json
import os
import shutil
import signal
import socket
import threading
from array import array
from pathlib import Path
from typing import Any, Dict, Tuple

from yarn_gpu.training._step_memory import StepMemory

SOCKET_VARIABLE = "YARN_GPU_WORKER_SOCKET"
# No program uses this signal, and it does nothing to a process that has dropped our handler.
# worker/setup/rank_path/sitecustomize.py repeats these two values.
STACK_SIGNAL = signal.SIGURG
STACK_VARIABLE = "YARN_GPU_STACK_FILE"
# A step, a time, and what was logged at that step.
Row = Tuple[int, float, Dict[str, Any]]


class WorkerLink:
    """A run's link to its worker: JSON lines over a socket, and shared memory for its steps."""

    def __init__(self, path: str, rank: int, world_size: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._replies = self._socket.makefile("rb")
        self._lock = threading.Lock()
        # A command that sets PYTHONPATH loses our sitecustomize, which does the same.
        if stack_file := os.environ.get(STACK_VARIABLE, ""):
            descriptor = os.open(stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)
        self.facts = self._call(
            "attach", rank=rank, world_size=world_size, pid=os.getpid(), stack_file=stack_file
        )
        self.pass_boundary = StepMemory(self.facts["step_memory"]).pass_boundary

    def move(self, rank: int, world_size: int) -> None:
        """This process has turned out to be another rank, or in a larger group."""
        self._call("move", rank=rank, world_size=world_size)

    def report(self, total_steps: int | None, metrics: dict[str, float]) -> None:
        with self._lock:
            self._send("report", total_steps=total_steps, metrics=metrics)

    def record(self, rows: list[Row]) -> None:
        """Send the rows as the columns that the worker stores, so that no float becomes text."""
        series: dict[str, tuple[array[int], array[float], array[float]]] = {}
        for step, time_s, metrics in rows:
            for name, value in metrics.items():
                if name not in series:
                    series[name] = (array("Q"), array("d"), array("d"))
                steps, values, times = series[name]
                steps.append(step)
                values.append(value)
                times.append(time_s)
        texts = {name: base64.b64encode(b"".join(each)).decode() for name, each in series.items()}
        with self._lock:
            self._send("points", series=texts)

    def expect_pause(self, seconds: float | None) -> None:
        """Announce a time with no steps. None means any length, and 0 that the pause is over."""
        with self._lock:
            self._send("pause", seconds=seconds)

    def expect_no_steps(self) -> None:
        with self._lock:
            self._send("rest")

    def begin(self, step: int, repeat: int) -> Path:
        return Path(self._call("begin", step=step, repeat=repeat)["folder"])

    def end(self, metrics: dict[str, float], stops: bool, batch_orders: str) -> None:
        self._call("end", metrics=metrics, stops=stops, batch_orders=batch_orders)

    def abort(self, cause: str) -> None:
        self._call("abort", cause=cause)

    def _send(self, verb: str, **fields: Any) -> None:
        self._socket.sendall(json.dumps({"verb": verb, **fields}).encode() + b"\n")

    def _call(self, verb: str, **fields: Any) -> dict[str, Any]:
        with self._lock:
            self._send(verb, **fields)
            line = self._replies.readline()
        if not line:
            raise ConnectionError("The yarn-gpu worker is gone.")
        return dict(json.loads(line))


class NoWorker:
    """Keeps checkpoints in a local folder, for a script that runs outside yarn-gpu.

    It resumes only when told to, so running a script twice trains twice and replaces nothing.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._root = Path(os.environ.get("YARN_GPU_CHECKPOINT_DIR") or "checkpoints").absolute()
        self._rank = rank
        self._world_size = world_size
        self._folder = self._root
        resume_from = os.environ.get("YARN_GPU_RESUME_FROM") or None
        orders = _orders_file(Path(resume_from)) if resume_from else None
        self.facts: dict[str, Any] = {
            "resume_from": resume_from,
            "step": _step_of(resume_from) if resume_from else 0,
            "batch_orders": orders.read_text() if orders and orders.exists() else "",
            "params": {},
            "every_steps": None,
            "keeps_best": False,
            "gpus": _visible_gpu_count(),
            "cpus": os.cpu_count() or 1,
        }

    def move(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size

    def pass_boundary(self, step: int) -> bool | None:
        return None

    def _ignore(self, *_: object) -> None:
        """Outside a job, there is no worker to tell."""

    report = record = expect_pause = expect_no_steps = _ignore

    def end(self, metrics: dict[str, float], stops: bool, batch_orders: str) -> None:
        if batch_orders and self._rank == 0:
            _orders_file(self._folder).write_text(batch_orders)

    def begin(self, step: int, repeat: int) -> Path:
        for version in itertools.count():
            self._folder = self._root / (f"step-{step}" + (f"-v{version}" if version else ""))
            if self._claim(self._folder):
                break
        self._folder.mkdir(exist_ok=True)
        return self._folder

    def _claim(self, folder: Path) -> bool:
        """Ranks cannot agree on a name here, so each takes the first that it has not used."""
        claims = self._root / ".claims" / folder.name
        if folder.exists() and not claims.exists():
            return False
        claims.mkdir(parents=True, exist_ok=True)
        if any(not name.endswith(f"-of-{self._world_size}") for name in os.listdir(claims)):
            return False
        with contextlib.suppress(FileExistsError):
            (claims / f"{self._rank}-of-{self._world_size}").touch(exist_ok=False)
            return True
        return False

    def abort(self, cause: str) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _visible_gpu_count() -> int:
    installed = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not installed:
        return installed
    return len(visible.split(",")) if visible else 0


def _orders_file(checkpoint: Path) -> Path:
    """It lies outside the checkpoint, which holds only the script's files."""
    return checkpoint.parent / ".claims" / f"{checkpoint.name}.batches"


def _step_of(folder: str) -> int:
    words = Path(folder).name.split("-")
    if len(words) < 2 or words[0] != "step" or not words[1].isdecimal():
        raise ValueError(f"YARN_GPU_RESUME_FROM must name a folder such as step-500, not {folder}.")
    return int(words[1])
