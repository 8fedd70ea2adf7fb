"""Starts the personal scheduler in the background."""

import fcntl
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import UnreachableError
from yarn_gpu.protocol.rpc.endpoint import Endpoint, read_endpoint, split_address

LOG_NAME = "scheduler.log"
_START_TIMEOUT_S = 60.0
_POLL_S = 0.02
_CAUSE_LINES = 10


def running(folder: Path) -> Endpoint | None:
    """Return the endpoint of the scheduler whose state is in `folder`, if it is listening."""
    path = folder / "client.yaml"
    if not path.exists():
        return None
    endpoint = read_endpoint(path)
    return endpoint if _is_listening(endpoint.address) else None


def start(folder: Path, env: Mapping[str, str]) -> tuple[Endpoint, bool]:
    """Return the endpoint once it listens, and whether this call was the one to start it."""
    private_folder(folder)
    log = folder / LOG_NAME
    deadline = time.monotonic() + _START_TIMEOUT_S
    # Commands that race take turns here, and all but the first find it running.
    with open(folder / "start.lock", "wb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        log_start = log.stat().st_size if log.exists() else 0
        child = None
        while (endpoint := running(folder)) is None:
            if time.monotonic() > deadline:
                if child:
                    child.kill()
                    child.wait()
                raise _failure(f"did not listen within {_START_TIMEOUT_S:g} s", log, log_start)
            if child is None:
                # A scheduler that has the lock but does not listen is starting or stopping. Wait to
                # see which.
                if not _is_held(folder):
                    child = _spawn(folder, env)
            elif (code := child.poll()) is not None:
                if not _is_held(folder):
                    raise _failure(f"exited with code {code} as it started", log, log_start)
                child = None
            time.sleep(_POLL_S)
        return endpoint, child is not None


def _spawn(folder: Path, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # The scheduler inherits nothing from the caller. An open pipe would hang `$(yarn-gpu submit
    # ...)`, Ctrl-C would end every job, and files in the project could shadow our modules.
    with open(folder / LOG_NAME, "ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "yarn_gpu_scheduler", "--personal", str(folder)],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _is_listening(address: str) -> bool:
    try:
        if address.startswith("unix:"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                probe.connect(address.removeprefix("unix:").removeprefix("//"))
        else:
            socket.create_connection(split_address(address), timeout=1).close()
    except OSError:
        return False
    return True


def _is_held(folder: Path) -> bool:
    """Return whether a scheduler has locked the state folder. The pid in the file may be stale."""
    try:
        with open(folder / "lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _failure(what: str, log: Path, log_start: int) -> UnreachableError:
    with open(log, "a+b") as file:
        file.seek(log_start)
        lines = file.read().decode(errors="replace").splitlines()[-_CAUSE_LINES:]
    cause = "".join(f"\n  {line}" for line in lines)
    return UnreachableError(
        f"The personal scheduler {what}. Its log is {log}{':' if cause else '.'}{cause}",
        reason="SCHEDULER_START_FAILED",
    )
