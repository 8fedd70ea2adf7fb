"""Models of the parts of a worker that talk to its ranks: the shims and the library."""

import asyncio
import contextlib
import signal

from simulation.ranks import Helper, Rank
from yarn_gpu.protocol import leases
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.worker.processes.procfs import OpenFile


class Shims:
    """Each worker has one rank, with no shell around it."""

    expects_ranks = False

    def __init__(self, world):
        self._world, self._process = world, world.clock.process
        self._rank = self._program = None
        self.stopping = self.has_ranks = self.has_interrupted = False
        self._end_s = 0
        self._killing, self._idle = asyncio.Event(), asyncio.Event()
        self._signalled = False
        self.killed = asyncio.Event()

    async def listen(self):
        pass

    def close(self):
        pass

    def run(self, _key, program):
        if not self.stopping:
            self._program, self.has_ranks = program, True
            container = self._process.container
            kind = Helper if container.context.slot.helper else Rank
            self._rank = kind(self._world, container, program.env, self._exited)
            self._process.on_exit.append(self._rank.kill)
            self._check_lease()

    def _exited(self, code, last_lines, at_s):
        self.has_ranks = False
        self._idle.set()
        self._program.output.recent_lines = last_lines
        number = signal.SIGKILL if code is None else -code
        if number > 0 and not (self._signalled and (self.stopping or number != signal.SIGKILL)):
            self.on_crashed(self._world.clock.now_s - at_s)
        if not self.stopping or (code == 0 and not self.has_interrupted):
            self._program.ended(code)

    def renew_leases(self, end_s):
        self._end_s = end_s + 1.5

    def _check_lease(self):
        left_s = self._end_s - self._process.time()
        if left_s <= 0:
            self._rank.die(None)
        elif self._rank.alive:
            self._world.clock.after(left_s + 1e-6, self._check_lease)

    def pause(self):
        if self._rank:
            self._rank.process.halt(signal.SIGSTOP)
            self._world.moment("pause", self._process)

    def resume(self):
        if self._rank:
            self._rank.process.resume(signal.SIGSTOP)

    def files_being_written(self, is_wanted):
        files = (file for rank in self._world.promises.running for file in rank.files.open)
        return dict.fromkeys(filter(is_wanted, files), OpenFile())

    def all_handle(self, number):
        return not self._rank or self._rank.handles(number)

    def ask_to_stop(self, number):
        is_helper = self._process.container.context.slot.helper
        self._world.promises.require(not is_helper, "4", "a helper is stopped before the save")
        self._world.moment("signal", self._process)
        self._signal(number)
        return []

    def _signal(self, number):
        if self.has_ranks:
            self._signalled = True
            self.has_interrupted |= self.stopping
            self._rank.take_signal(number)

    def hold_shells(self):
        return False

    def kill(self):
        self._killing.set()

    async def stop(self):
        self.stopping = True
        idle, killing = (asyncio.ensure_future(each.wait()) for each in (self._idle, self._killing))
        if self.has_ranks and not self._killing.is_set():
            preparing = asyncio.ensure_future(self.before_terminating())
            await asyncio.wait([preparing, killing], return_when="FIRST_COMPLETED")
        if self.has_ranks and not self._killing.is_set():
            self._signal(signal.SIGTERM)
            self.resume()
            await asyncio.wait(
                [idle, killing], timeout=leases.KILL_AFTER_S, return_when="FIRST_COMPLETED"
            )
        if self.has_ranks:
            self.before_killing()
            self._signal(signal.SIGKILL)
            await idle
        self.killed.set()
        idle.cancel()
        killing.cancel()


class TrainingServer:
    """The rank reads `fence`, writes `step` and `served`, and calls `attach`, `begin` and `end`."""

    socket = "training.sock"

    def __init__(self, world, context, _start, saves, _monitor):
        self._world, self._process = world, world.clock.process
        self._process.container.library = self
        self._saves, self._report, self._changed = saves, context.report.library, context.changed
        saves.on_open = lambda: self._process.call_soon(self.refresh)
        self.fence = wire.Fence()
        self._rank = None
        self._events = self.served = 0

    async def listen(self):
        pass

    drain = keep_watching = listen

    def close(self):
        pass

    def apply_order(self, fence):
        self.fence, report = fence, self._report
        if fence.number != report.fence:
            report.fence, report.highest_step = fence.number, self._rank.step if self._rank else 0
            self._changed()
            self._world.moment("fence", self._process)
        if self._rank:
            self._rank.stir()

    def refresh(self):
        report, rank = self._report, self._rank
        if rank:
            report.progress.step, report.served = rank.step, self.served
            report.in_long_phase = rank.lingering
            pulse = report.pulses[0]
            pulse.step, pulse.events = rank.step, self._events
            pulse.done = not rank.alive or (rank.step or rank.first_step) >= rank.script.steps
            if rank.step and not report.steps:
                report.steps = True
                self._changed()
        self._saves.check({0: rank.step} if rank else {})

    def stepped(self):
        if self._saves.writing or not self._report.steps:
            self._process.call_soon(self.refresh)

    async def take_stacks(self):
        return [wire.RankStack(rank=self._rank.index, in_collective=not self._rank.hung)]

    async def attach(self, rank):
        report = self._report
        self._rank, self.served = rank, report.fence
        report.attached, report.world_size = 1, rank.gang.size
        report.progress.total_steps = rank.script.steps
        report.pulses.add(rank=rank.index)
        self._changed()

    async def begin(self, key):
        with self._showing_life():
            return await self._saves.begin(key, 0, self._rank.index)

    async def end(self, key, stops):
        with self._showing_life():
            await self._saves.end(key, 0, {}, stops=stops)

    @contextlib.contextmanager
    def _showing_life(self):
        yield
        self._events += 1
