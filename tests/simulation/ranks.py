"""A model of a rank: a process that runs a user's script, with or without the training library."""

import asyncio
import os
import signal
from dataclasses import dataclass, field

from simulation.clock import Process
from simulation.scripts import Files, advance
from yarn_gpu.protocol.save_ids import SaveKey


@dataclass(eq=False)
class Gang:
    """The truth about one attempt."""

    job_id: str
    number: int
    application: object
    # `size` and `ranks` leave out the helpers.
    size: int
    start_s: float
    ranks: list = field(default_factory=list)
    helpers: list = field(default_factory=list)
    # It really failed by its own fault.
    at_fault: bool = False
    hung: bool = False

    @property
    def first(self):
        return (self.ranks or self.helpers)[0]

    @property
    def completed(self):
        return sum(rank.finished for rank in self.ranks) == self.size


class Rank:
    def __init__(self, world, container, env, on_exit):
        """`on_exit` is called in the worker, with the exit code, the last lines and the time."""
        self.world, self.container, self._on_exit = world, container, on_exit
        self.context, self._library = container.context, container.library
        self.number, self.index = int(env["YARN_GPU_ATTEMPT"]), self._number_in(env)
        self.gpus = [gpu for gpu in env["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
        self.host, self.script = container.node.name, world.users.scripts[self.context.spec.name]
        self.process = Process(world.clock, f"rank in {container.process.name}", self.host)
        self.alive = True
        self.hung = self.finished = self.lingering = self.saving = self.signalled = False
        # The last step that it has entered, passed and saved.
        self.entered = self.step = self.saved_step = 0
        self._wake = asyncio.Event()
        self._is_started = False
        folders = {
            "work": env["PWD"],
            "output": env["YARN_GPU_OUTPUT_DIR"],
            "checkpoint": os.path.realpath(env["YARN_GPU_CHECKPOINT_DIR"]),
        }
        self.files = Files(folders, self.index, lambda: world.clock.wall_ns(self.host))
        self.first_step, self.state = self._load(env.get("YARN_GPU_RESUME_FROM"))
        world.promises.rank_started(self)
        self._task = world.spawn(self.process, self._train())

    def _number_in(self, env):
        return int(env["RANK"])

    def _load(self, folder):
        script = self.script
        try:
            if script.uses_library and folder:
                is_new = self.index >= self.context.restored.workers
                with open(f"{folder}/rank-{0 if is_new else self.index}", "rb") as file:
                    return tuple(map(int, file.read().split()))
            return self.files.load(script, 0 if script.lockstep else self.index)
        except ValueError:
            self.world.fail("9", f"{self.process.name} got a torn save: {self.files.found}")
            return 0, 0

    def stir(self):
        self._wake.set()

    def handles(self, number):
        return self._is_started and self.script.handles == signal.Signals(number).name

    def take_signal(self, number):
        was_signalled, self.signalled = self.signalled, True
        if self.handles(number):
            # A save in progress comes first, and then stands for the handler's own.
            if self.alive and not (was_signalled or self.saving or self.hung):
                self._task.cancel()
                self._task = self.world.spawn(self.process, self._save_and_exit())
        elif number != signal.SIGTERM or not (self.script.ignores_sigterm or self.hung):
            self.die(-number)

    def die(self, code, *last_lines):
        if self.alive:
            self.kill()
            now_s = self.world.clock.now_s
            self.container.process.call_soon(self._on_exit, code, list(last_lines), now_s)

    def kill(self):
        if self.alive:
            self.alive = False
            self.process.kill()
            self.world.promises.rank_ended(self)
            for peer in (*self.gang.ranks, *self.gang.helpers):
                peer.stir()

    async def _until(self, condition, *, even_hung=False):
        while (self.hung and not even_hung) or not condition():
            self._wake.clear()
            await self._wake.wait()

    async def _ask_worker(self, work):
        answer = self.process.create_future()
        task = self.world.spawn(self.container.process, work)
        task.add_done_callback(lambda _: answer.done() or task.cancelled() or answer.set_result(0))
        await answer
        return task.result()

    async def _train(self):
        script, rng, files = self.script, self.world.rng, self.files
        await asyncio.sleep(rng.uniform(0.1, 1.5))
        self._is_started = True
        if script.result_in == "work":
            files.set_up()
            self.world.promises.files.note_state(self)
        if script.uses_library:
            await self._ask_worker(self._library.attach(self))
        for step in range(self.first_step + 1, script.steps + 1):
            await asyncio.sleep(script.step_s * rng.uniform(0.8, 1.2))
            if script.lingers and not self._may_step():
                self.lingering = True
                await self._until(self._may_step, even_hung=True)
                self.lingering = False
            self.entered = step
            if script.lockstep:
                await self._collective()
            if script.result_in:
                # The rows beside a save of the library's are part of its state.
                kind = "csv" if script.uses_library else "log"
                files.append(f"{script.result_in}/rows-{self.index}.{kind}", b"%d\n" % step)
                if script.uses_library:
                    # A stop that comes before its first step takes its files as they then are.
                    self.world.promises.files.note_state(self, is_saved=False)
            await self._until(self._unfenced)
            self.step, self.state = step, advance(self.state, step)
            if await (self._pass_boundary() if script.uses_library else self._save_if_due()):
                break
        else:
            if script.result_in:
                files.write(f"{script.result_in}/result-{self.index}.txt", b"%d" % self.state)
            self.finished = True
            self.world.promises.rank_finished(self)
        self.die(0)

    def _may_step(self):
        return not self.world.faults.active or self._library.fence.number != self._library.served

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
        fence = self._library.fence
        return not fence.number or fence.HasField("after_step")

    async def _pass_boundary(self):
        """Do what `Run.step_done` and `Run.checkpoint` do. Return whether the rank is to stop."""
        script, library, step = self.script, self._library, self.step
        fence = library.fence
        library.stepped()
        due = fence.number != library.served and step > fence.after_step
        if due:
            library.served = fence.number
        last, stops = step == script.steps, due and fence.stops and step < script.steps
        if due or last or (script.every_steps and step % script.every_steps == 0):
            key = SaveKey(False, step, 0)
            folder = await self._ask_worker(library.begin(key))
            self.world.moment("save", self.container.process)
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.2))
            (folder / f"rank-{self.index}").write_bytes(b"%d %d" % (step, self.state))
            self.world.promises.files.note_state(self)
            await self._ask_worker(library.end(key, stops))
        return stops

    async def _save_if_due(self):
        """Return whether the rank is to stop."""
        script = self.script
        if script.style and (self.step == script.steps or self.step % script.every_steps == 0):
            await self._save()
        return self.signalled and bool(script.handles) and self.step < script.steps

    async def _save_and_exit(self):
        self.world.count("script saves on a signal", self.process.name)
        if self.step > self.saved_step:
            await self._save()
        self.die(0)

    async def _save(self):
        if self.script.lockstep and self.index:
            return
        self.saving = True
        self.world.moment("save", self.container.process)
        for is_whole in self.files.save(self.script, b"%d %d" % (self.step, self.state), self.step):
            if is_whole:
                self.world.promises.files.note_state(self)
            await asyncio.sleep(self.world.rng.uniform(0.01, 0.2))
        self.saving, self.saved_step = False, self.step
        self.world.promises.files.note_state(self)


class Helper(Rank):
    """A helper's rank. It takes no step, and writes one file."""

    def _number_in(self, _env):
        return self.context.slot.first_rank

    def _load(self, _folder):
        return 0, 0

    def handles(self, _number):
        return False

    async def _train(self):
        await asyncio.sleep(self.world.rng.uniform(0.1, 1.5))
        self.world.count(f"helper {self.script.helper}", self.process.name)
        self.files.write(f"work/notes-{self.index}.txt", b"up")
        self.world.promises.files.note_state(self)
        if self.script.helper == "serves":
            await self._until(lambda: False)
        if self.script.helper == "follows":
            others = self.gang.ranks
            await self._until(lambda: sum(not rank.alive for rank in others) == self.gang.size)
            self.die(1, "RuntimeError: the server has gone")
        self.die(0)
