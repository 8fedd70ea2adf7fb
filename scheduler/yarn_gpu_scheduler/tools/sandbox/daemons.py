"""Starting, watching and ending a sandbox's processes, which are known only by recorded id."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.backends.local import is_alive
from yarn_gpu_scheduler.tools.sandbox.folders import Layout, remove_folder

START_TIMEOUT_S = 180
GRACE_S = 2
KILL_TIMEOUT_S = 30
POLL_S = 0.05

_KEEPER = Path(__file__).with_name("keeper.py")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_EXCEPTION = re.compile(
    r"^(?:Caused by: |Exception in thread \S+ )?([\w.$]+(?:Exception|Error)\b.*)"
)


class Daemons:
    """Runs a sandbox's daemons, and records their ids so that a later command can stop them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def start(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Run `command` detached from this process and its terminal."""
        private_folder(self._layout.pids)
        private_folder(self._layout.logs)
        launch = {"command": list(command), "env": dict(env)}
        write_private(self._layout.pids / f"{name}.launch", json.dumps(launch).encode())
        with (
            self.log(name).open("ab") as log,
            subprocess.Popen(
                [sys.executable, "-I", "-S", str(_KEEPER), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                cwd=self._layout.root,
                bufsize=0,
            ) as keeper,
        ):
            assert keeper.stdin
            assert keeper.stdout
            # The keeper of an earlier start may still hold containers, so each has its own record.
            self._record(name, f"{keeper.pid}.keeper", keeper.stdout.readline())
            keeper.stdin.write(b"recorded\n")
            self._record(name, "daemon", keeper.stdout.readline())

    def launch(self, name: str) -> tuple[list[str], dict[str, str]]:
        """The command and the environment with which the daemon was last started."""
        launch = json.loads((self._layout.pids / f"{name}.launch").read_bytes())
        return launch["command"], launch["env"]

    def family(self, name: str) -> set[psutil.Process]:
        """The daemon and all that it has started, orphans included."""
        keepers = self._running(f"{name}.*.keeper")
        return _with_descendants(keepers | self._running(f"{name}.daemon")) - keepers

    def log(self, name: str) -> Path:
        return self._layout.logs / f"{name}.log"

    def process(self, name: str) -> psutil.Process | None:
        """The daemon's process, if it still runs."""
        return _recorded(self._layout.pids / f"{name}.daemon")

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._layout.pids.glob("*.daemon"))

    def wait_until(self, ready: Callable[[], bool], what: str, log_of: str) -> None:
        """Wait for `what` to happen, but fail as soon as any daemon dies."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            for name in self.names():
                if self.process(name) is None:
                    raise self.failure(name)
            if ready():
                return
            if time.monotonic() > deadline:
                raise YarnGpuError(
                    f"The sandbox gave up after waiting {START_TIMEOUT_S} s for {what}. "
                    f"See {self.log(log_of)} and the logs beside it.",
                    reason="SANDBOX_START_FAILED",
                )
            time.sleep(2 * POLL_S)

    def failure(self, name: str) -> YarnGpuError:
        cause = cause_in(self.log(name).read_text(errors="replace"))
        return YarnGpuError(
            f"The sandbox's {name} ended while starting: {cause}\nIts log is {self.log(name)}",
            reason="SANDBOX_START_FAILED",
        )

    def stop_all(self) -> bool:
        """End every recorded process and its descendants. Return whether any was running."""
        keepers = self._running("*.keeper")
        others = _with_descendants(keepers | self._running("*.daemon")) - keepers
        found = bool(others)
        for process in others:
            with contextlib.suppress(psutil.Error):
                process.terminate()
        kill_at = time.monotonic() + GRACE_S
        # Keepers exit by themselves after their last child; until then they catch new orphans.
        while left := _with_descendants(keepers | others):
            others = left - keepers
            late_s = time.monotonic() - kill_at
            if late_s > KILL_TIMEOUT_S:
                pids = ", ".join(str(pid) for pid in sorted(process.pid for process in left))
                raise YarnGpuError(
                    f"These processes of the sandbox did not end: {pids}. "
                    "Run `yarn-gpu sandbox down` again once they can be killed.",
                    reason="SANDBOX_STOP_FAILED",
                )
            if late_s > 0:
                for process in others or keepers:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            time.sleep(POLL_S)
        remove_folder(self._layout.pids)
        return found

    def _running(self, pattern: str) -> set[psutil.Process]:
        return {found for path in self._layout.pids.glob(pattern) if (found := _recorded(path))}

    def _record(self, name: str, role: str, pid: bytes) -> None:
        if not pid:
            raise self.failure(name)
        try:
            record = {"pid": int(pid), "created": _created(int(pid))}
        except psutil.NoSuchProcess:
            raise self.failure(name) from None
        write_private(self._layout.pids / f"{name}.{role}", json.dumps(record).encode())


def cause_in(log: str) -> str:
    """Return what best says why a daemon ended: its last exception, or else its last lines."""
    lines = [line.rstrip() for line in log.splitlines() if line.strip()]
    exceptions = [match[1] for line in lines if (match := _EXCEPTION.match(line))]
    if not exceptions:
        return " ".join(line.strip() for line in lines[-3:]) or "it logged nothing"
    return exceptions[-1]


def _created(pid: int) -> str:
    """Return a start time that distinguishes a process from a later one with the same id."""
    if not _BOOT_ID.exists():
        return repr(psutil.Process(pid).create_time())
    # Linux counts from boot, so the date of a process's start moves whenever the clock is set.
    boot_s = psutil.boot_time()
    return f"{_BOOT_ID.read_text().strip()}+{psutil.Process(pid).create_time() - boot_s:.2f}"


def _recorded(path: Path) -> psutil.Process | None:
    try:
        record = json.loads(path.read_bytes())
        process = psutil.Process(record["pid"])
        return process if _created(process.pid) == record["created"] and is_alive(process) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, psutil.Error):
        return None


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return set(filter(is_alive, found))
