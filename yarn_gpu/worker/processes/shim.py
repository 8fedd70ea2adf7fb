"""Runs one process for a worker: `shim.py SOCKET ROLE [ARGUMENT...]`.

It asks the worker what to run, relays the output, and reports the real exit status, which skein and
MPI's daemons would hide. When the process ends, or the worker does, so does every descendant.

One starts for each rank, by path and with no site-packages: import little, and only the stdlib.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import time

# Shim to worker: a kind, a length and that many bytes.
HEADER = struct.Struct("!cI")
HELLO, STDOUT, STDERR, EXIT = b"H", b"O", b"E", b"X"
# Before EXIT: when the process ended, by the host's monotonic clock. A paused worker hears it late.
ENDED_AT = b"T"
# Worker to shim: a JSON line that says what to run, then signal numbers of one byte each.
# The byte 128 starts a lease renewal instead, and is followed by the lease's end. That is by the
# host's monotonic clock, so that a shim which reads it late does not lengthen the lease.
_LEASE = 128
_RENEWAL = struct.Struct("!Bd")
_HANG_UP_S = 60.0

# The roles. This shim is started by the worker, with a key that says which process it is to run.
OWN = "own"
# This one is started by MPI's daemon, which has chosen the rank.
MPI_RANK = "mpi-rank"
# This one is called by mpiexec in place of ssh. It passes its arguments on, and waits.
AGENT = "agent"

_PR_SET_CHILD_SUBREAPER = 36


def lease(end_s: float) -> bytes:
    return _RENEWAL.pack(_LEASE, end_s)


def main(socket_path: str, role: str, *arguments: str) -> int:
    if role == MPI_RANK and (child := os.fork()):
        # When one rank fails MPI kills the others' process groups. It kills only this parent,
        # and the real shim lives to tell who failed first.
        return exit_code(os.waitpid(child, 0)[1])
    if role == MPI_RANK:
        os.setsid()
        names = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
        arguments = (next(os.environ[name] for name in names if name in os.environ),)
    worker = socket.socket(socket.AF_UNIX)
    worker.connect(socket_path)
    worker.sendall(_frame(HELLO, json.dumps([os.getpid(), role, *arguments]).encode()))
    answer = b""
    while not answer.endswith(b"\n"):
        # Peeking first leaves any signal that follows the line for later.
        if not (ahead := worker.recv(1 << 16, socket.MSG_PEEK)):
            return 1
        answer += worker.recv(ahead.find(b"\n") + 1 or len(ahead))
    return _supervise(worker, **json.loads(answer))


def _supervise(
    worker: socket.socket,
    argv: list[str],
    env: dict[str, str | None],
    cwd: str,
    is_rank: bool,
    lease_end_s: float,
    stdio: str | list[int] | None = None,
) -> int:
    """`stdio` is a terminal's path or three descriptors. With it, no output is relayed."""
    # The orphans of an MPI daemon are ranks' shims, which must outlive it.
    if is_rank or stdio:
        adopt_orphans()
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: None)
    (out, child_out), (err, child_err) = os.pipe(), os.pipe()
    child = os.fork()
    if child == 0:
        _exec(argv, env, cwd, stdio or [os.open(os.devnull, os.O_RDONLY), child_out, child_err])
    os.close(child_out)
    os.close(child_err)
    pipes = {out: STDOUT, err: STDERR}
    status = None
    link = _Link(worker, lease_end_s)
    _continue_on_input(worker)
    try:
        while status is None:
            readable, numbers = link.wait([wake] if link.unsent else [wake, *pipes])
            for number in numbers:
                _signal_all(child, number)
            for ready in readable:
                if ready in pipes:
                    _relay(link, pipes, ready)
                else:
                    if signal.SIGTERM in os.read(wake, 1024):
                        _signal_all(child, signal.SIGTERM)
                    status = _reap(child)
    finally:
        _signal_all(child, signal.SIGKILL)
        kill_descendants()
    link.unsent += _frame(ENDED_AT, str(time.monotonic()).encode())
    while pipes and (left := select.select(list(pipes), [], [], 0)[0]):
        _relay(link, pipes, left[0])
        link.flush()
    link.unsent += _frame(EXIT, str(os.waitstatus_to_exitcode(status)).encode())
    link.flush()
    worker.settimeout(_HANG_UP_S)
    # Hanging up first would reset the stream, and the worker would lose what it has yet to read.
    while worker.recv(1024):
        pass
    return exit_code(status)


def _exec(argv: list[str], env: dict[str, str | None], cwd: str, stdio: str | list[int]) -> None:
    """Replace the forked child with the program. Descriptors that MPI passed down stay open."""
    try:
        if isinstance(stdio, str):
            descriptors = [_take_terminal(stdio)] * 3
        else:
            descriptors = stdio
            os.setpgid(0, 0)
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.set_inheritable(descriptor, False)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(cwd)
        merged = {**os.environ, **env}
        os.execvpe(argv[0], argv, {k: v for k, v in merged.items() if v is not None})
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        os._exit(126)


def _take_terminal(path: str) -> int:
    """As os.login_tty, which some builds of Python lack."""
    import termios

    os.setsid()
    terminal = os.open(path, os.O_RDWR)
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    return terminal


def _continue_on_input(worker: socket.socket) -> None:
    """Have Linux continue a stopped shim, or its rank would outlive a worker that is killed."""
    if sys.platform == "linux":
        fcntl.fcntl(worker, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(worker, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(worker, fcntl.F_SETFL, fcntl.fcntl(worker, fcntl.F_GETFL) | os.O_ASYNC)


class _Link:
    """The shim's connection to its worker.

    No send blocks, so that the lease is renewed, or ends, however slowly the worker reads.
    """

    def __init__(self, worker: socket.socket, lease_end_s: float) -> None:
        worker.setblocking(False)
        self.unsent = bytearray()
        self._worker = worker
        self._unread = bytearray()
        self._end_s = lease_end_s

    def wait(self, others: list[int]) -> tuple[list[int], list[int]]:
        """Return the readable ones of `others`, and the signals that the worker has ordered."""
        own, left_s = self._worker.fileno(), max(0, self._end_s - time.monotonic())
        sending = [own] if self.unsent else []
        readable, writable, _ = select.select([own, *others], sending, [], left_s)
        numbers = []
        if own in readable:
            if not (orders := self._worker.recv(1024)):
                raise ConnectionResetError
            self._unread += orders
            numbers = self._take_orders()
        elif not left_s:
            raise TimeoutError
        if writable:
            with contextlib.suppress(BlockingIOError):
                del self.unsent[: self._worker.send(self.unsent)]
        return [ready for ready in readable if ready != own], numbers

    def _take_orders(self) -> list[int]:
        unread, numbers = self._unread, []
        while unread and (unread[0] != _LEASE or len(unread) >= _RENEWAL.size):
            if unread[0] == _LEASE:
                _, self._end_s = _RENEWAL.unpack_from(unread)
                del unread[: _RENEWAL.size]
            else:
                numbers.append(unread.pop(0))
        return numbers

    def flush(self) -> None:
        while self.unsent:
            self.wait([])


def _frame(kind: bytes, data: bytes) -> bytes:
    return HEADER.pack(kind, len(data)) + data


def _relay(link: _Link, pipes: dict[int, bytes], pipe: int) -> None:
    if data := os.read(pipe, 1 << 16):
        link.unsent += _frame(pipes[pipe], data)
    else:
        del pipes[pipe]


def _reap(child: int | None) -> int | None:
    """Collect every process that has ended, and return the status of `child` if it is one."""
    found = None
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                found = ended[1]
    return found


def exit_code(status: int) -> int:
    """Convert a wait status to the code that a shell would give."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _signal_all(child: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, number)


def adopt_orphans() -> None:
    """Make descendants that daemonize our children, so they can be found. Only Linux can."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """Return once none is left. The children of each one killed become ours in turn."""
    while sys.platform == "linux":
        _reap(None)
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.005)


if __name__ == "__main__":
    try:
        os._exit(main(*sys.argv[1:]))
    except (ConnectionError, FileNotFoundError, TimeoutError):
        # The worker was killed, or will be, so it leaves its scratch folder behind.
        import shutil

        shutil.rmtree(os.path.dirname(sys.argv[1]), ignore_errors=True)
        os._exit(1)
