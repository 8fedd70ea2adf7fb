"""The worker's end of its shims: it starts them, reads their output and ends them."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.protocol.leases import KILL_AFTER_S
from yarn_gpu.spec.session_terms import PTY_VARIABLE
from yarn_gpu.training._worker_link import STACK_VARIABLE
from yarn_gpu.worker.logs.output import ProcessOutput
from yarn_gpu.worker.processes import procfs, shim
from yarn_gpu.worker.processes.console import Console

TERMINAL_WAIT_S = 60.0


@dataclass(frozen=True)
class Program:
    """What a shim runs, and where its output and its exit go."""

    argv: Sequence[str]
    # These are added to the variables that the shim inherits, from which an MPI rank learns of its
    # peers. None unsets a variable.
    env: Mapping[str, str | None]
    cwd: Path
    # The log, or a user's session.
    output: ProcessOutput | Console
    # It is called once, with the exit code, a negated signal, or None if the shim was killed.
    ended: Callable[[int | None], None]

    @property
    def rank(self) -> int | None:
        return None if isinstance(self.output, Console) else self.output.rank


@dataclass
class _Running:
    # The pid is the shim's.
    pid: int
    is_rank: bool
    has_console: bool
    is_signalled: bool = False


class Shims:
    """Runs each of a worker's processes under a shim, and pauses, signals and kills them."""

    def __init__(self, scratch: Path, env: Mapping[str, str]) -> None:
        self.on_agent: Callable[[Sequence[str]], None] = lambda _arguments: None
        # It is called when a rank dies of a signal that was not ours, with the seconds since then.
        self.on_crashed: Callable[[float], None] = lambda _ago_s: None
        # These are called before SIGTERM and before SIGKILL. For SIGKILL, the ranks are paused.
        self.before_terminating: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        self.before_killing: Callable[[], None] = lambda: None
        # By rank: its program, and its shim's pid for as long as that runs.
        self.ranks: dict[int, Program] = {}
        self.rank_pids: dict[int, int] = {}
        # The user's terminal, for which rank 0 waits in a job that has PTY_VARIABLE.
        self.terminal: asyncio.Future[Console] = asyncio.get_running_loop().create_future()
        self.stopping = False
        # `stop` has found a process that was still running.
        self.has_interrupted = False
        # Every process has been sent SIGKILL, and no other will be started.
        self.killed = asyncio.Event()
        self._socket = scratch / "worker.sock"
        self._env = env
        self._expected: dict[tuple[str, ...], Program] = {}
        self._running: dict[asyncio.StreamWriter, _Running] = {}
        self._idle = asyncio.Event()
        self._idle.set()
        self._children: list[subprocess.Popen[bytes]] = []
        self._lease_end_s = 0.0
        self._killing = asyncio.Event()
        # Paused processes are continued by `resume`. Held ones stay stopped until they are ended.
        self._paused: list[int] = []
        self._held: set[int] = set()
        self._pausing = threading.RLock()

    async def listen(self) -> None:
        self._server = await asyncio.start_unix_server(self._serve, self._socket)

    def close(self) -> None:
        self._server.close()

    def renew_leases(self, end_s: float) -> None:
        """Have each shim end its rank just after the worker would, in case the worker is frozen."""
        self._lease_end_s = end_s + 1
        for writer in self._running:
            if not writer.is_closing():
                writer.write(shim.lease(self._lease_end_s))

    def command(self, role: str) -> list[str]:
        return [sys.executable, "-I", "-S", shim.__file__, str(self._socket), role]

    def run(self, key: str, program: Program) -> None:
        if self.stopping:
            return
        self._expect(shim.OWN, key, program)
        self._children = [child for child in self._children if child.poll() is None]
        # In a session of its own it survives the SIGKILL that YARN sends to the worker's group,
        # and can then end its program.
        self._children.append(
            subprocess.Popen(
                [*self.command(shim.OWN), key],
                env=self._env,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                pass_fds=program.output.pipes if isinstance(program.output, Console) else (),
            )
        )

    def expect_mpi_rank(self, rank: int, program: Program) -> None:
        self._expect(shim.MPI_RANK, str(rank), program)

    def _expect(self, role: str, key: str, program: Program) -> None:
        self._expected[role, key] = program
        if program.rank is not None:
            self.ranks[program.rank] = program

    def stack_file(self, rank: int) -> Path:
        return self._socket.with_name(f"rank-{rank}.where")

    @property
    def expects_ranks(self) -> bool:
        return any(not isinstance(each.output, Console) for each in self._expected.values())

    @property
    def has_ranks(self) -> bool:
        return bool(self.rank_pids)

    def files_being_written(self, is_wanted: Callable[[str], object]) -> dict[str, procfs.OpenFile]:
        return procfs.files_being_written(is_wanted)

    def pause(self) -> None:
        """Stop every process of every rank, until `resume`. Any thread may call it. It blocks."""
        with self._pausing:
            self._paused += procfs.pause_below(list(self.rank_pids.values()))

    def resume(self) -> None:
        with self._pausing:
            paused, self._paused = self._paused, []
            procfs.send((p for p in reversed(paused) if p not in self._held), signal.SIGCONT)

    def all_handle(self, number: int) -> bool:
        tree = procfs.ProcessTree()
        return all(tree.handlers(pid, number).signalled for pid in self.rank_pids.values())

    def ask_to_stop(self, number: int) -> list[int]:
        """Signal each paused rank's program, and not its shell, whose exit would end the program.

        Whatever would run on after the program, as in `train && publish`, is held. Such a rank
        never exits, so this then returns the signalled processes, for the caller to wait for.
        """
        tree, awaited = procfs.ProcessTree(), []
        for writer, running in self._running.items():
            if running.is_rank:
                plan, running.is_signalled = tree.stop_plan(running.pid, number), True
                self._held.update(plan.held)
                awaited += plan.signalled
                procfs.send(plan.signalled, number)
                if not plan.signalled:
                    writer.write(bytes([number]))
        return awaited if self._held else []

    def is_only_held_left(self) -> bool:
        tree = procfs.ProcessTree()
        left = (pid for shim_pid in self.rank_pids.values() for pid in tree.below(shim_pid))
        return not any(pid not in self._held and procfs.is_alive(pid) for pid in left)

    def hold_shells(self) -> bool:
        """Pause the shells around each rank until they are ended. True if there are any."""
        tree = procfs.ProcessTree()
        shells = [pid for r in self._running.values() if r.is_rank for pid in tree.shells(r.pid)]
        procfs.send(shells, signal.SIGSTOP)
        self._held.update(shells)
        return bool(shells)

    def crash_ranks(self) -> None:
        """Kill every rank's processes now, as the kernel would. `on_crashed` is told of each."""
        with self._pausing:
            # No shell may see its program die, and go on with the rest of its line.
            self.pause()
            tree = procfs.ProcessTree()
            for pid in self.rank_pids.values():
                procfs.send(tree.below(pid), signal.SIGKILL)
            self._paused.clear()

    def kill(self) -> None:
        self._killing.set()

    async def stop(self) -> None:
        """Return once no process is left."""
        self.stopping = True
        idle = asyncio.create_task(self._idle.wait())
        killing = asyncio.create_task(self._killing.wait())
        if not self._killing.is_set():
            preparing = asyncio.ensure_future(self.before_terminating())
            await asyncio.wait([preparing, killing], return_when="FIRST_COMPLETED")
        if not self._killing.is_set():
            self._signal(signal.SIGTERM)
            await asyncio.wait([idle, killing], timeout=KILL_AFTER_S, return_when="FIRST_COMPLETED")
        self._signal(signal.SIGKILL)
        self.killed.set()
        await asyncio.wait([idle], timeout=KILL_AFTER_S)
        killing.cancel()
        # Whatever lost its shim has become our child.
        await asyncio.to_thread(shim.kill_descendants)

    def _signal(self, number: int) -> None:
        if not self._running:
            return
        self.has_interrupted = True
        self.pause()
        if number == signal.SIGKILL:
            self.before_killing()
        tree = procfs.ProcessTree()
        for writer, running in self._running.items():
            found = tree.below(running.pid) if running.is_rank else []
            running.is_signalled = True
            procfs.free_mpich_memory(found)
            if running.has_console and number == signal.SIGTERM:
                # An interactive shell ignores SIGTERM.
                writer.write(bytes([signal.SIGHUP]))
            # A process that is held must not live to run the rest of its line.
            held = self._held.intersection(tree.outliving(running.pid, number))
            procfs.send(held, signal.SIGKILL)
            procfs.send(found, number)
            # Processes that the job itself had stopped must be continued too, to see the signal.
            procfs.send(reversed(found), signal.SIGCONT)
            if not found:
                writer.write(bytes([number]))
        self._held.clear()
        self.resume()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            pid, role, *arguments = json.loads((await _read_frame(reader))[1])
            if role == shim.AGENT:
                self.on_agent(arguments)
                # MPICH takes the end of its remote shell for the death of the daemon.
                await reader.read()
            elif not self.stopping and (program := self._expected.pop((role, *arguments), None)):
                console = program.output if isinstance(program.output, Console) else None
                waits = program.rank == 0 and bool(program.env.get(PTY_VARIABLE))
                if waits and not (console := await self._wait_for_terminal(program)):
                    return
                await self._watch(program, console, pid, reader, writer)

    async def _wait_for_terminal(self, program: Program) -> Console | None:
        output = program.output
        assert isinstance(output, ProcessOutput)
        await asyncio.wait([self.terminal], timeout=TERMINAL_WAIT_S)
        if self.stopping:
            return None
        if self.terminal.done():
            await output.write("stderr", b"yarn-gpu: This rank's output goes to a terminal.\n")
            return self.terminal.result()
        self.terminal.cancel()
        said = f"yarn-gpu: No terminal came in {TERMINAL_WAIT_S:g} s. Use `yarn-gpu run --pty`.\n"
        await output.write("stderr", said.encode())
        program.ended(1)
        return None

    async def _watch(
        self,
        program: Program,
        console: Console | None,
        pid: int,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        is_rank, env = program.rank is not None, dict(program.env)
        output = program.output if isinstance(program.output, ProcessOutput) else None
        if program.rank is not None:
            self.rank_pids[program.rank] = pid
            env[STACK_VARIABLE] = str(self.stack_file(program.rank))
        what = {
            "argv": list(program.argv),
            "env": env | (console.env if console else {}),
            "cwd": str(program.cwd),
            "is_rank": is_rank,
            "lease_end_s": self._lease_end_s,
            "stdio": console.stdio if console else None,
        }
        writer.write(json.dumps(what).encode() + b"\n")
        running = self._running[writer] = _Running(pid, is_rank, console is not None)
        if console:
            console.started(lambda number: writer.write(bytes([number])))
        self._idle.clear()
        code = ended_s = None
        try:
            while code is None:
                kind, data = await _read_frame(reader)
                if kind == shim.EXIT:
                    code = int(data)
                elif kind == shim.ENDED_AT:
                    ended_s = float(data)
                elif output and (is_rank or not self.stopping):
                    # A launcher that is being ended has only complaints about that.
                    await output.write("stdout" if kind == shim.STDOUT else "stderr", data)
        finally:
            if output:
                output.close()
            if program.rank is not None:
                del self.rank_pids[program.rank]
            del self._running[writer]
            if not self._running:
                self._idle.set()
            # A shell reports a death by signal as 128 more than its number.
            number = signal.SIGKILL if code is None else -code if code < 0 else code - 128
            is_ours = running.is_signalled and (self.stopping or number != signal.SIGKILL)
            if is_rank and 0 < number < signal.NSIG and not is_ours:
                self.on_crashed(0 if ended_s is None else time.monotonic() - ended_s)
            if console:
                writer.close()
                console.ended(code)
                # The end of a rank can end the attempt, before its last output has arrived.
                await console.closed.wait()
            # A worker that was paused may read the order to stop before an earlier exit.
            if not self.stopping or (code == 0 and not self.has_interrupted):
                program.ended(code)


async def _read_frame(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    kind, length = shim.HEADER.unpack(await reader.readexactly(shim.HEADER.size))
    return kind, await reader.readexactly(length)
