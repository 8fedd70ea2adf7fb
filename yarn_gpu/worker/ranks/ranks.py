"""A worker's ranks, and under MPI the daemons that start them."""

import asyncio
import functools
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence

from yarn_gpu.protocol.slots import members_of, world_size_of
from yarn_gpu.spec.checks import RANK_VARIABLES
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.job_pb2 import END_REASON_NODE_LOST, END_REASON_STALLED
from yarn_gpu.worker.launchers.mpi import Mpi
from yarn_gpu.worker.launchers.own_ranks import variables_to_leave_out
from yarn_gpu.worker.launchers.variables import launcher_env
from yarn_gpu.worker.logs.output import ProcessOutput
from yarn_gpu.worker.processes import memory, shim
from yarn_gpu.worker.processes.procfs import oom_kills
from yarn_gpu.worker.processes.shims import Program, Shims
from yarn_gpu.worker.ranks.diagnoses import left_out_advice
from yarn_gpu.worker.ranks.faults import (
    abort_fault,
    launcher_fault,
    limit_fault,
    memory_fault,
    node_fault,
    rank_fault,
    timeout_fault,
)
from yarn_gpu.worker.ranks.monitor import Monitor
from yarn_gpu.worker.ranks.node_faults import broken_gpu_among, died_of_cuda, node_fault_in
from yarn_gpu.worker.ranks.timeouts import CollectiveTimeouts
from yarn_gpu.worker.setup.preparation import WorkerContext
from yarn_gpu.worker.setup.variables import own_devices_env, rank_envs

# One fault can cause a secondary failure in each of many ranks.
_MAX_FAULTS = 16


class Ranks:
    """Starts the ranks with their variables, and reports their success or their faults."""

    def __init__(
        self, context: WorkerContext, shims: Shims, monitor: Monitor, changed: Callable[[], None]
    ) -> None:
        self.timeouts = CollectiveTimeouts(context.system.monotonic_s)
        self._context = context
        self._shims = shims
        self._new_output = monitor.new_output
        self._report = context.report
        self._changed = changed
        self._node = context.slot.node
        self._unfinished = context.slot.ranks
        self._outputs: dict[int, ProcessOutput] = {}
        self._addresses: list[str] = []
        self._daemon_started = False
        self._gpu_checks: list[asyncio.Task[None]] = []
        self._oom_kills = oom_kills()

    def start(self, start: wire.Start, shared_env: Mapping[str, str]) -> None:
        task, mpi = self._context.task, self._context.mpi
        members = members_of(task)
        self._addresses = start.addresses[: len(members)]
        for rank, own_env in rank_envs(task, start, self._report.worker).items():
            program = self._rank(rank, start, own_env | dict(shared_env))
            if mpi:
                self._shims.expect_mpi_rank(rank, program)
            else:
                self._shims.run(str(rank), program)
        if mpi:
            mpi.install_agent(self._shims.command(shim.AGENT))
        if mpi and self._report.worker == 0:
            self._shims.on_agent = functools.partial(self._request_daemon, mpi)
            argv = mpi.command(start.addresses[0], [slot.ranks for slot in members])
            self._run_launcher(mpi, "mpiexec", argv)

    def start_daemon(self, request: str) -> None:
        if (mpi := self._context.mpi) and not self._daemon_started:
            self._daemon_started = True
            shares_host = self._addresses.count(self._report.address) > 1
            argv = mpi.daemon_command(request, self._report.worker, shares_host=shares_host)
            self._run_launcher(mpi, "MPI's daemon", argv)

    async def enforce_memory_limit(self) -> None:
        """Kill the ranks if they use more memory than their container was granted."""
        if limit_mib := int(os.environ.get(memory.LIMIT_VARIABLE, 0)):
            used_mib = math.ceil(await memory.until_over(limit_mib << 20) / 2**20)
            if not self._shims.stopping:
                self._add_fault(limit_fault(self._report.worker, self._node, used_mib, limit_mib))
                self._shims.crash_ranks()

    def report_success(self) -> None:
        self._report.phase = max(self._report.phase, wire.WORKER_PHASE_SUCCEEDED)
        self._changed()

    def _rank(self, rank: int, start: wire.Start, own_env: dict[str, str]) -> Program:
        context = self._context
        task, spec = context.task, context.spec
        env: dict[str, str | None] = {
            **launcher_env(spec.launcher, own_env, task, context.slot, start),
            **context.env,
            # A helper lacks some of these, and must not inherit them from the node.
            **dict.fromkeys(RANK_VARIABLES),
            **own_env,
            **own_devices_env(start, self._report.gpus),
            **dict.fromkeys(variables_to_leave_out(spec, world_size_of(task), context.workdir)),
            "PWD": str(context.workdir),
        }
        if context.mpi:
            env |= context.mpi.rank_env()
        python_path = (*map(str, context.python_path), env.get("PYTHONPATH"))
        env["PYTHONPATH"] = ":".join(filter(None, python_path))
        output = self._outputs[rank] = self._new_output(rank)
        output.on_text = functools.partial(self.timeouts.hear, rank)

        def ended(code: int | None) -> None:
            if code != 0 and not self._report.stopped:
                self._rank_failed(rank, code, output.recent_lines, start)
                return
            self._unfinished -= 1
            if self._unfinished == 0:
                self.report_success()

        argv = spec.argv(shutil.which("bash") or "/bin/sh")
        return Program(argv, env, context.workdir, output, ended)

    def _rank_failed(
        self, rank: int, code: int | None, lines: list[str], start: wire.Start
    ) -> None:
        fault = self._rank_fault(rank, code, lines)
        real_gpus = [gpu.uuid for gpu in start.gpus if not gpu.simulated]

        async def check_gpus() -> None:
            cause = await broken_gpu_among(real_gpus)
            self._add_fault(node_fault(rank, self._node, code, lines, cause) if cause else fault)

        if start.gpus and (cause := node_fault_in(lines)):
            self._add_fault(node_fault(rank, self._node, code, lines, cause))
        elif real_gpus and died_of_cuda(lines):
            self._gpu_checks.append(asyncio.create_task(check_gpus()))
        else:
            self._add_fault(fault)

    def _rank_fault(self, rank: int, code: int | None, lines: list[str]) -> wire.Fault:
        fault = None
        if oom_kills() > self._oom_kills:
            memory_mib = self._context.slot.resources.memory_mib
            fault = memory_fault(rank, self._node, code, lines, memory_mib)
        if not fault and rank in self.timeouts.victims:
            fault = timeout_fault(rank, self._node, code, lines)
        advice = left_out_advice(lines, self._context.left_out, self._context.workdir)
        return fault or rank_fault(rank, self._node, code, lines, advice)

    def _run_launcher(self, mpi: Mpi, name: str, argv: Sequence[str]) -> None:
        output = self._new_output(None)

        def ended(code: int | None) -> None:
            if code != 0 and not self._report.stopped:
                self._add_fault(launcher_fault(name, self._node, code, output.recent_lines))

        env = {**self._context.env, **mpi.daemon_env(self._shims.command(shim.MPI_RANK))}
        self._shims.run(name, Program(argv, env, self._context.workdir, output, ended))

    def _request_daemon(self, mpi: Mpi, arguments: Sequence[str]) -> None:
        worker, request = mpi.daemon_request(arguments)
        self._report.daemon_commands[worker] = request
        self._changed()

    def _add_fault(self, fault: wire.Fault) -> None:
        faults = self._report.faults
        if fault.reason not in (END_REASON_NODE_LOST, END_REASON_STALLED):
            for rank, output in self._outputs.items():
                fault = abort_fault(rank, self._node, output.recent_lines) or fault
        if len(faults) < _MAX_FAULTS or (not fault.echo and all(known.echo for known in faults)):
            faults.append(fault)
            self._changed()
