"""What /proc says of a job's processes. Elsewhere than on Linux, it says nothing."""

import contextlib
import os
import re
import signal
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
# These handle a signal only to pass it on, some as another signal and none at once.
_LAUNCHER = re.compile(
    r"(\S*python[\d.]* (-\w+ )*)?(\S*/)?"
    r"(torchrun|accelerate(-launch)?|deepspeed|timeout|uv|poetry|pixi"
    r"|torch\.distributed\.(run|launch)|(accelerate\.commands|deepspeed\.launcher)\.launch) "
)
_SHARED_MAP = re.compile(rb" rw-s \S+ \S+ \d+ +(/.*)")
_SOCKET = re.compile(r"socket:\[(\d+)\]")
_PAUSE_WAIT_S = 1.0
_PAUSE_PASSES = 10
_BLOCKED = re.compile(r"^SigBlk:\s+(\w+)$", re.MULTILINE)
_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class _Process(NamedTuple):
    pid: int
    is_shell: bool
    is_stopped: bool
    # A bit for each signal that it handles, and for each that it ignores.
    handles: int
    ignores: int

    def has_own_trap(self, number: int) -> bool:
        """With a trap on EXIT a shell catches every fatal signal. Bash always catches SIGINT."""
        is_general = number == signal.SIGINT or _has(self.handles, signal.SIGVTALRM)
        return _has(self.handles, number) and not is_general


class OpenFile(NamedTuple):
    """A file that some process has open for writing."""

    appends: bool = False
    also_reads: bool = False
    # It is some program's standard output or error, or `tee` copies those into it.
    is_output: bool = False
    is_mapped: bool = False


class StopPlan(NamedTuple):
    """Who gets a stop's signal, and who stays paused so that nothing runs after the program."""

    signalled: list[int]
    held: list[int]


def all_pids() -> list[int]:
    names = os.listdir("/proc") if os.path.exists("/proc/self/status") else []
    return [int(name) for name in names if name.isdecimal()]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def files_being_written(is_wanted: Callable[[str], object]) -> dict[str, OpenFile]:
    """The files that are open for writing, by real path.

    It covers every process that we may look at, since the workers of a node share a folder.
    """
    found: dict[str, OpenFile] = {}
    for pid in all_pids():
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    # The file itself is not touched, since a dead network mount would hang us.
                    is_written = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_written and is_wanted(path := os.readlink(entry)):
                        file = _open_file(pid, entry.name)
                        found[path] = max(file, found.get(path, file))
    # A map outlives its descriptor. Reading maps is slow, so only our own processes' are read.
    for pid in ProcessTree().below(os.getpid()):
        with contextlib.suppress(OSError):
            for match in _SHARED_MAP.finditer(Path(f"/proc/{pid}/maps").read_bytes()):
                if is_wanted(path := os.fsdecode(match[1])):
                    found[path] = OpenFile(also_reads=True, is_mapped=True)
    return found


def _open_file(pid: int, descriptor: str) -> OpenFile:
    words = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text().split()
    flags = int(words[words.index("flags:") + 1], 8)
    is_output = descriptor in ("1", "2") or name_of(pid) == "tee"
    return OpenFile(bool(flags & os.O_APPEND), flags & os.O_ACCMODE == os.O_RDWR, is_output)


def sockets_below(parent: int) -> set[int]:
    """The inodes of the sockets that the process's descendants have open."""
    inodes = set()
    for pid in ProcessTree().below(parent):
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    if match := _SOCKET.fullmatch(os.readlink(entry)):
                        inodes.add(int(match[1]))
    return inodes


def pause_below(parents: Collection[int]) -> list[int]:
    """Stop all their descendants, and return those that were running, parents first."""
    paused: list[int] = []
    seen: set[int] = set()
    # A process may start another before it stops.
    for _ in range(_PAUSE_PASSES):
        tree = ProcessTree()
        new = [each for parent in parents for each in tree.walk(parent) if each.pid not in seen]
        if not new:
            break
        seen.update(process.pid for process in new)
        running = [process.pid for process in new if not process.is_stopped]
        send(running, signal.SIGSTOP)
        paused += running
        give_up_s = time.monotonic() + _PAUSE_WAIT_S
        while time.monotonic() < give_up_s and (running := list(filter(_is_running, running))):
            time.sleep(0.001)
    return paused


def _is_running(pid: int) -> bool:
    """Whether a thread has yet to stop, which it does only once its system call returns."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    return any(_state(f"{pid}/task/{thread}") not in "TtZX" for thread in threads)


def is_alive(pid: int) -> bool:
    return _state(str(pid)) not in "ZX"


def is_blocking(pid: int, number: int) -> bool:
    """Whether the main thread blocks the signal, as it does while it runs that signal's handler."""
    found = _BLOCKED.search(_read(f"/proc/{pid}/status"))
    return bool(found and _has(int(found[1], 16), number))


def name_of(pid: int) -> str:
    return _read(f"/proc/{pid}/comm").strip()


def _state(name: str) -> str:
    return _read(f"/proc/{name}/stat").rpartition(") ")[2][:1] or "X"


def _read(file: str | Path) -> str:
    """The file's text, or "" if it is gone or hidden from us."""
    try:
        return Path(file).read_text(errors="replace")
    except OSError:
        return ""


def free_mpich_memory(pids: Iterable[int]) -> None:
    """Unlink MPICH's shared memory for processes that will not reach MPI_Finalize."""
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for path in {line.split()[-1] for line in maps}:
                if path.startswith(b"/dev/shm/mpich_shm_"):
                    Path(os.fsdecode(path)).unlink(missing_ok=True)


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for lack of memory.

    It counts in this process's cgroup, or on the whole machine if the cgroup does not say.
    """
    counters, mount = [], root / "sys/fs/cgroup"
    with contextlib.suppress(ValueError):
        for line in _read(root / "proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                counters.append(mount / "memory" / group.lstrip("/") / "memory.oom_control")
            elif not controllers:
                counters.append(mount / group.lstrip("/") / "memory.events")
    for counter in (*counters, root / "proc/vmstat"):
        if match := _OOM_KILLS.search(_read(counter)):
            return int(match[1])
    return 0


class ProcessTree:
    """A snapshot of the machine's processes, which decides who gets a stop's signal."""

    def __init__(self) -> None:
        self._children: dict[int, list[_Process]] = defaultdict(list)
        for pid in all_pids():
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
                status = {key: value for key, _, value in (line.partition(":") for line in lines)}
                is_shell = os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
                # A program that waits for a signal in a thread blocks it instead of catching it.
                handles = int(status["SigCgt"], 16) | (0 if is_shell else int(status["SigBlk"], 16))
                is_stopped = status["State"].strip().startswith("T")
                process = _Process(pid, is_shell, is_stopped, handles, int(status["SigIgn"], 16))
                self._children[int(status["PPid"])].append(process)

    def walk(self, parent: int) -> Iterator[_Process]:
        for child in self._children[parent]:
            yield child
            yield from self.walk(child.pid)

    def below(self, parent: int) -> list[int]:
        return [process.pid for process in self.walk(parent)]

    def outliving(self, parent: int, number: int) -> list[int]:
        """The descendants that ignore a signal, or are shells that would go on after their trap."""
        return [
            each.pid
            for each in self.walk(parent)
            if _has(each.ignores, number) or (each.is_shell and each.has_own_trap(number))
        ]

    def shells(self, parent: int) -> Iterator[int]:
        """The shells that wrap a program, but none that a program started."""
        for child in self._children[parent]:
            if child.is_shell:
                yield child.pid
                yield from self.shells(child.pid)

    def stop_plan(self, parent: int, number: int) -> StopPlan:
        """The programs that handle a signal get it. If there are none, all descendants do."""
        plan = self.handlers(parent, number)
        return plan if plan.signalled else StopPlan(self.below(parent), [])

    def handlers(self, parent: int, number: int) -> StopPlan:
        plan = StopPlan([], [])
        for child in self._children[parent]:
            handles = _has(child.handles, number)
            is_launcher = not child.is_shell and _is_launcher(child.pid)
            if handles and not (child.is_shell or is_launcher):
                # Its children get no signal, since data loaders inherit their handler.
                plan.signalled.append(child.pid)
                continue
            inner = self.handlers(child.pid, number)
            plan.signalled.extend(inner.signalled)
            plan.held.extend(inner.held)
            if child.is_shell and (child.has_own_trap(number) or (handles and not inner.signalled)):
                is_general = not child.has_own_trap(number)
                plan.signalled.extend([child.pid, *(self.below(child.pid) if is_general else ())])
            elif inner.signalled and not is_launcher and self._may_be_held(child):
                # A launcher keeps running, since its ranks may need it in order to save.
                plan.held.append(child.pid)
        return plan

    def _may_be_held(self, process: _Process) -> bool:
        """Whether it can stay paused. One that reads its child's output would block the save."""
        outputs = {_output(child.pid) for child in self._children[process.pid]}
        is_piped = any(each.startswith("pipe:") for each in outputs - {_output(process.pid)})
        return process.is_shell or not is_piped


def _has(signals: int, number: int) -> bool:
    return bool(signals >> number - 1 & 1)


def _is_launcher(pid: int) -> bool:
    words = _read(f"/proc/{pid}/cmdline").split("\0")
    return bool(_LAUNCHER.match(" ".join(word.replace(" ", "_") for word in words[:8]) + " "))


def _output(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/1")
    except OSError:
        return ""
