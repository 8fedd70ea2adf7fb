"""What the real worker starts: a model of the shims, the training library and a user's script.

Each worker has one rank. The script's state is a digest of every step so far, so that it ends right
only if each attempt went on from a whole checkpoint.
"""

import asyncio
import contextlib
import hashlib
import io
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace

from yarn_gpu import leases
from yarn_gpu.save_ids import SaveKey, key_of
from yarn_gpu.storage.checkpoint_files import entries_of
from yarn_gpu.storage.checkpoint_places import Places
from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.store import open_store
from yarn_gpu.v1 import worker_pb2 as wire
from yarn_gpu.v1.checkpoint_pb2 import CheckpointFile
from yarn_gpu.v1.gang_pb2 import VisibleGpu
from yarn_gpu.worker.faults import rank_fault
from yarn_gpu.worker.saves import Saves


@dataclass(frozen=True)
class Script:
    steps: int
    step_s: float
    uses_library: bool
    every_steps: int | None
    # Each step ends in a collective. Otherwise a rank goes on whatever becomes of its peers.
    lockstep: bool
    ignores_sigterm: bool
    # While a fault lasts it works without stepping, and so is still there when the leases end.
    lingers: bool


@dataclass(eq=False)
class Gang:
    """The truth about one attempt."""

    job_id: str
    number: int
    application: object
    size: int
    start_s: float
    ranks: list = field(default_factory=list)
    # It really failed by its own fault.
    guilty: bool = False
    hung: bool = False

    @property
    def completed(self):
        return sum(rank.finished for rank in self.ranks) == self.size


def advance(state, step):
    return zlib.crc32(b"%d" % step, state)


class Setting:
    """In place of `preparation.prepare`."""

    def __init__(self, world, task, worker, *_):
        self.task, self.spec = task, SimpleNamespace(launcher="none")
        self.container = container = world.clock.process.container
        self.restored, self.step, self.state = None, 0, 0
        world.clock.block(world.rng.uniform(0.05, 1))
        busy = {gpu for rank in world.promises.running for gpu in rank.gpus}
        self.gpus = [
            VisibleGpu(
                gpu={"uuid": uuid},
                defect="has uncorrectable errors" * (uuid in container.node.broken_gpus),
                occupied="has 1GiB in use" * (uuid in busy),
            )
            for uuid in container.gpus
        ]
        self._world, self._worker = world, worker

    def restore(self, checkpoint, on_bytes):
        self.restored, self.step, self.state = None, 0, 0
        if checkpoint.name:
            files = {
                e.path: b"".join(Reader(open_store, "").read(e)) for e in entries_of(checkpoint)
            }
            self.step, self.state = map(int, files[f"rank-{self._worker}"].split())
            self.restored = checkpoint
        self._world.promises.worker_ready(self.container)


class Shims:
    def __init__(self, world, *_):
        self._clock, self._process = world.clock, world.clock.process
        self.rank = None
        self._end_s = 0
        self._killing = asyncio.Event()

    async def listen(self):
        pass

    def close(self):
        pass

    def keep(self, rank):
        self.rank = rank
        self._process.on_exit.append(rank.kill)
        self._check_lease()

    def renew_leases(self, end_s):
        self._end_s = end_s + 1.5

    def _check_lease(self):
        left_s = self._end_s - self._process.time()
        if left_s <= 0:
            self.rank.die(None)
        elif self.rank.alive:
            self._clock.after(left_s + 1e-6, self._check_lease)

    def kill(self):
        self._killing.set()

    async def stop(self):
        if self.rank.alive and (self.rank.script.ignores_sigterm or self.rank.hung):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(leases.KILL_AFTER_S):
                    await self._killing.wait()
        self.rank.kill()


class _Files:
    """In place of the worker's local folders. A script that does not save writes nothing."""

    def __init__(self, world, task, worker, on_bytes):
        self.written = {}
        self._world, self._places, self._worker = world, Places(task), worker
        self._on_bytes = on_bytes

    def begin_save(self):
        return None

    def upload_save(self, folder, part, beside):
        if data := self.written.pop(key_of(part.id), None):
            name = f"rank-{self._worker}"
            path = f"{self._places.staging(part.id)}/{self._worker}/{name}"
            self._world.moment("upload", self._world.clock.process)
            self._world.clock.block(self._world.rng.choice((0.01, 0.2, 1.5)))
            self._places.store.create_from(path, io.BytesIO(data))
            self._on_bytes(len(data))
            digest = hashlib.sha256(data).hexdigest()
            part.files.append(CheckpointFile(path=name, size_bytes=len(data), sha256=digest))

    async def capture(self, part, on_noted):
        on_noted()

    def settled(self, save, order):
        pass

    save_settled = settled


class Rank:
    """In place of `attempt.Attempt`."""

    def __init__(self, world, setting, start, scratch, shims, report, changed, on_bytes):
        self.world, self.number = world, start.attempt
        self.setting, self.container = setting, setting.container
        self.script = world.users.scripts[setting.task.spec.name]
        self.gpus = [gpu.uuid for gpu in start.gpus]
        self.alive = self.hung = self.finished = False
        # The last step that it has entered, and the last boundary that it has passed.
        self.entered = self.step = 0
        self._shims, self._report, self._changed = shims, report, changed
        self._files = _Files(world, setting.task, report.worker, on_bytes)
        self._saves = Saves(self._files, self._files, report, changed)
        self._saves.on_open = lambda: self.container.process.call_soon(self.refresh)
        self._order, self._wake = wire.WorkerOrder(), asyncio.Event()
        self._served = self._events = 0
        self._attached = self._stopping = False
        self._task = None

    def duties(self):
        return []

    async def run(self):
        if not self._stopping:
            self.alive = True
            self.world.promises.rank_started(self)
            self._shims.keep(self)
            self._task = self.world.spawn(self.container.process, self._train())

    def obey(self, order):
        self._order, library = order, self._report.library
        if order.release or order.signal:
            if self._report.phase == wire.WORKER_PHASE_RUNNING and not self._report.stopped:
                self._report.stopped = True
                self._changed()
            if order.signal:
                self.die(-15)
        phase = wire.PAUSE_PHASE_PAUSED if order.pause.hold else wire.PAUSE_PHASE_QUIET
        if (
            pause := wire.PauseReport(number=order.pause.number, phase=phase)
        ) != self._report.pause:
            self._report.pause.CopyFrom(pause)
            self._changed()
        if order.fence.number != library.fence:
            library.fence, library.highest_step = order.fence.number, self.step
            self._changed()
            self.world.moment("fence", self.container.process)
        if order.want_stacks and not library.stacks and self._attached:
            library.stacks.add(rank=self._report.worker, in_collective=not self.hung)
            self._changed()
        self._saves.obey(order)
        self.stir()

    def refresh(self):
        library = self._report.library
        if self._attached:
            library.progress.step, library.served = self.step, self._served
            pulse = library.pulses[0]
            pulse.step, pulse.events = self.step, self._events
            pulse.done = not self.alive or (self.step or self.setting.step) >= self.script.steps
        self._saves.check({0: self.step} if self._attached else {})

    def close(self):
        pass

    def stir(self):
        self._wake.set()

    def die(self, code, *last_lines):
        """As its worker sees it: an exit that it did not ask for."""
        if self.alive:
            self._vanish()
            self.container.process.call_soon(self._exited, code, list(last_lines))

    def _vanish(self):
        self.alive = False
        self._task.cancel()
        self.world.promises.rank_ended(self)
        for peer in self.gang.ranks:
            peer.stir()

    def _exited(self, code, last_lines):
        report = self._report
        if self._stopping:
            return
        if code != 0 and not report.stopped:
            report.faults.append(rank_fault(report.worker, self.host, code, last_lines))
        else:
            report.phase = max(report.phase, wire.WORKER_PHASE_SUCCEEDED)
            self._saves.ranks_ended(well=not report.stopped)
        self._changed()

    @property
    def host(self):
        return self.container.node.name

    def kill(self):
        if self.alive:
            self._vanish()

    async def end(self):
        self._stopping = True
        if self.alive:
            await self._shims.stop()
        self._saves.ranks_ended(well=False)

    async def _until(self, condition, *, even_hung=False):
        while (self.hung and not even_hung) or not condition():
            self._wake.clear()
            await self._wake.wait()

    async def _train(self):
        script, rng, state = self.script, self.world.rng, self.setting.state
        await asyncio.sleep(rng.uniform(0.1, 1.5))
        if script.uses_library:
            self._attach()
        for step in range(self.setting.step + 1, script.steps + 1):
            await asyncio.sleep(script.step_s * rng.uniform(0.8, 1.2))
            if script.lingers and not self._may_step():
                self._report.library.in_long_phase = self._attached
                await self._until(self._may_step, even_hung=True)
                self._report.library.in_long_phase = False
            self.entered = step
            if script.lockstep:
                await self._collective()
            state = advance(state, step)
            await self._until(self._unfenced)
            if await self._pass_boundary(step, state):
                break
        else:
            self.finished = True
            self.world.promises.rank_finished(self, state)
        self.die(0)

    def _may_step(self):
        return not self.world.faults.active or self._order.fence.number != self._served

    def _attach(self):
        library = self._report.library
        self._attached, self._served = True, library.fence
        library.attached, library.world_size = 1, self.gang.size
        library.progress.total_steps = self.script.steps
        library.pulses.add(rank=self._report.worker)
        self._changed()

    async def _collective(self):
        peers, reaches = self.gang.ranks, self.world.network.reaches

        def whole():
            arrived = (p.entered >= self.entered and reaches(p.host, self.host) for p in peers)
            return sum(arrived) == self.gang.size

        def broken():
            gone = (p for p in peers if not p.alive and p.entered < self.entered)
            return any(reaches(peer.host, self.host) for peer in gone)

        for peer in peers:
            peer.stir()
        await self._until(lambda: whole() or broken())
        if not whole():
            self.die(1, "Connection reset by peer")
            raise asyncio.CancelledError

    def _unfenced(self):
        fence = self._order.fence
        return not fence.number or fence.HasField("after_step")

    async def _pass_boundary(self, step, state):
        """As `Run.step_done` and `Run.checkpoint`. True if it is to stop."""
        script, fence, self.step = self.script, self._order.fence, step
        if not script.uses_library:
            return False
        if not self._report.library.steps:
            self._report.library.steps = True
            self._changed()
        due = fence.number != self._served and step > fence.after_step
        if due:
            self._served = fence.number
        last, stops = step == script.steps, due and fence.stops and step < script.steps
        if due or last or (script.every_steps and step % script.every_steps == 0):
            key = SaveKey(False, step, 0)
            await self._saves.begin(key, 0, self._report.worker)
            self._events += 1
            self.world.moment("save", self.container.process)
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.2))
            self._files.written[key] = b"%d %d" % (step, state)
            await self._saves.end(key, 0, {}, stops=stops)
            self._events += 1
        elif self._saves.writing:
            self.refresh()
        return stops
