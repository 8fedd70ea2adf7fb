"""One seed: a cluster, its users and its faults, from the first submit until all is quiet."""

import asyncio
import gc
import math
import os
import random
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from simulation import storage
from simulation.backend import Containers
from simulation.clock import Clock, Killed
from simulation.faults import FAILOVER, Faults
from simulation.host import ContainerHost, logging_into
from simulation.network import Network
from simulation.promises import Promises
from simulation.scheduler import ADDRESS, Scheduler
from simulation.standby import SECOND_HOST, Peer
from simulation.users import Users
from simulation.yarn import Node, Yarn
from yarn_gpu.containers.assignments import wait_for_assignment
from yarn_gpu.master.serving import serve
from yarn_gpu.protocol import leases
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.worker.worker import Worker
from yarn_gpu_scheduler.config.file import Access, Config, Queue
from yarn_gpu_scheduler.config.file import Yarn as YarnConfig
from yarn_gpu_scheduler.core.model.resources import Resources

# Long after the last fault has healed, and after the longest back-off that can follow it.
_GIVE_UP_S = 1800
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
_QUEUES = (
    {"default": Queue(max_priority=2)},
    {"default": Queue(max_priority=2)},
    {
        "default": Queue(guaranteed_gpus=2, max_priority=2),
        "other": Queue(stop_any=True, max_priority=2),
    },
)


class BrokenPromiseError(AssertionError):
    def __init__(self, seed, faults, promise, what, story):
        self.promise, self.what, self.story = promise, what, story
        flags = f"--first {seed} --count 1" + "".join(f" --fault {kind}" for kind in faults)
        replay = f"Replay it with `python benchmarks/simulation.py {flags}`."
        super().__init__(
            "\n".join([*story, f"Seed {seed} broke promise {promise}: {what}", replay])
        )


def scratch_folder():
    """Make a folder, in memory if possible, since a disk would take a quarter of a seed's time."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="yarn-gpu-simulation-", dir=parent)


def simulate(seed, faults=()):
    """Raises BrokenPromiseError, or returns the world as it ended. `faults` limits their kinds."""
    with scratch_folder() as folder:
        world = World(seed, Path(folder).resolve())
        world.has_standby = seed % 3 == 1 or any(kind in FAILOVER for kind in faults)
        # What a seed leaves is collected after it, which is quicker.
        gc.disable()
        try:
            with logging_into(world):
                world.run(faults)
        finally:
            gc.enable()
    if world.failure:
        raise BrokenPromiseError(seed, faults, *world.failure, world.story)
    return world


class World:
    def __init__(self, seed, folder):
        self.seed = seed
        self.rng = rng = random.Random(seed)
        self.folder = folder
        self.story, self.counts, self.harms, self.failure = [], Counter(), [], None
        self._over = self.has_standby = False
        # A short wait keeps most seeds quick.
        self.linger_s = 30 if seed % 10 == 1 else 5
        self.runtime_version = 0
        self.share_cleared = 0.9
        # By application, when its latest pauses began and end.
        self._pauses = {}
        self.clock = Clock(rng, tick_s=0 if rng.random() < 0.03 else 1.9)
        self.network = Network(self)
        self.storage = storage.Storage(self)
        self.promises = Promises(self)
        gpus = rng.choice((1, 2, 4))
        # Jobs queue there, and their masters compete for room.
        self._crowded = rng.random() < 0.2
        total = Resources(gpus, rng.choice((3, 16)) if self._crowded else 16, 16384)
        nodes = [
            Node(name, total, [f"{name}/{index}" for index in range(gpus)])
            for name in ("n1", "n2", "n3", "n4")[: 2 if self._crowded else rng.randint(2, 4)]
        ]
        gpu_mode = rng.choice(("isolates", "counts", "ignores"))
        self.yarn = Yarn(self, nodes, gpu_mode, expiry_s=rng.choice((12, 600)))
        if self._crowded and rng.random() < 0.3:
            self.yarn.max_masters = rng.choice((2, 3))
        self._config = Config(
            state_dir=str(folder),
            listen=ADDRESS,
            access=Access(trust_all_users=True),
            job_root="hdfs:///jobs",
            policy=rng.choice(("gpu-fifo", "gpu-fifo", "fifo", "fair", "fair-share")),
            # This draws nothing, so that every seed keeps its story.
            reserve_after_s=(None, 0, 30, "strict")[seed % 4],
            start_timeout_s=rng.choice((20, 60)),
            max_grace_s=rng.choice((25, 120)),
            silence_timeout_s=rng.choice((leases.MIN_SILENCE_S, leases.DEFAULT_SILENCE_S)),
            storage_timeout_s=10 if rng.random() < 0.15 else 1800,
            queues=rng.choice(_QUEUES),
            yarn=YarnConfig(early_masters=rng.choice((0, 1, 4, 4, 4))),
        )
        config = self._config
        self.note(
            f"{len(nodes)} nodes of {gpus} GPUs, which YARN {gpu_mode}; {config.policy}; "
            f"silence {config.silence_timeout_s:g} s, storage {config.storage_timeout_s} s"
        )

    def run(self, faults):
        self.users = Users(self, list(self._config.queues), self._crowded)
        for user_job in self.users.user_jobs:
            script = self.users.scripts[user_job.spec.name]
            self.note(f"{user_job.spec.name}: {user_job.spec.workers} workers, {script}")
        lifetime_s = 40 if self.rng.random() < 0.1 else None
        # A standby that comes later is not among the addresses that the first masters were given.
        self.start_schedulers(lifetime_s, self.rng.choice((0, 0, 0, 8)) if self.has_standby else 0)
        self.faults = Faults(self, faults)
        self._check_for_end()
        try:
            self.clock.run()
            self._find_unheard_errors()
        finally:
            self.close()

    def start_schedulers(self, token_lifetime_s, standby_after_s):
        """`scheduler` is always the one that has last become active."""
        arguments = (self, self._config, token_lifetime_s)
        self.scheduler = (Peer if self.has_standby else Scheduler)(*arguments)
        self.schedulers = [self.scheduler]
        if self.has_standby:
            self.clock.after(
                standby_after_s, lambda: self.schedulers.append(Peer(*arguments, SECOND_HOST))
            )

    def _find_unheard_errors(self):
        """Fail if a task that nobody awaited has met a bug."""
        for process in self.clock.processes:
            for task in process.tasks:
                error = task.done() and not task.cancelled() and task.exception()
                if isinstance(error, _BUGS):
                    story = "".join(traceback.format_exception(error))
                    self.fail("no crash", f"{process.name}: {story}")

    def close(self):
        self._over = True
        self.clock.close()
        for scheduler in self.schedulers:
            scheduler.close()

    def _check_for_end(self):
        self.yarn.heartbeat()
        is_scheduler_away = (
            not self.scheduler.serving or (self.scheduler.host,) in self.network.cuts
        )
        if is_scheduler_away and (storage.HOST,) in self.network.cuts:
            # Nobody is left to vouch for the masters.
            self.harm(2, storage.HOST)
        busy = self.users.pending or self.yarn.containers or not self.scheduler.serving
        if not busy and not self.scheduler.engine.jobs:
            self.promises.at_end(self.scheduler.engine._core)
            self.clock.stopped = True
        elif self.clock.now_s > _GIVE_UP_S:
            jobs = self.scheduler.engine.jobs.values()
            left = [c.process.name for c in self.yarn.containers if c.process]
            self.fail(
                "progress", f"it never ends: {[(j.id, j.state, j.reason) for j in jobs]} {left}"
            )
        self.clock.after(2, self._check_for_end)

    def spawn(self, process, work):
        async def guarded():
            try:
                return await work
            except Killed:
                return None
            except Exception as error:
                return self.crashed(process.name, error)

        task = process.create_task(guarded())
        task.add_done_callback(lambda _: work.close())
        return task

    def start_container(self, container):
        if container.worker is not None:
            container.process.folder = f"{self.folder}/container_{len(self.clock.processes)}"
            Path(container.process.folder).mkdir()
        self.spawn(container.process, self._contain(container))

    async def _contain(self, container):
        """Run a master or a worker, as its `__main__` module does."""
        credentials, process = container.application.launch.credentials, container.process
        self.note(f"{process.name} starts on {process.host}")
        host = ContainerHost(self)
        if container.worker is None:
            self.moment("claim", process)
            await serve(credentials, Containers(self, container), host)
        elif await self._work(container, host) and credentials.keeps_containers:
            # As the supervisor does. Now and then it cannot clear the container.
            container.earlier += 1
            if not container.signalled and self.rng.random() < self.share_cleared:
                process.kill()
                self.yarn.start_process(container)
                return
        self.note(f"{process.name} exits")
        process.kill()

    async def _work(self, container, host):
        """Returns whether the worker was dismissed."""
        application, process = container.application, container.process

        async def read():
            await asyncio.sleep(0.1)
            is_in_reach = self.network.reaches(process.host, application.master.node.name)
            return container.message if is_in_reach and application.master.running else b""

        try:
            assignment = await wait_for_assignment(read, container.earlier)
        except TimeoutError:
            return False
        if assignment is None:
            return False
        process.name = f"worker {assignment.worker} of {application.label}"
        master = Endpoint(assignment.master_address, application.launch.credentials.worker_token)
        (scratch := Path(process.folder, "scratch")).mkdir()
        return await Worker(assignment.worker, master, scratch, assignment.silence_s, host).run()

    def moment(self, name, process):
        container = getattr(process, "container", None)
        self.faults.moment(name, container and container.application)

    def harm(self, seconds, *victims):
        """For so long from now, attempts on these hosts or in these applications may fail."""
        self.harms.append((self.clock.now_s + seconds, victims))

    @property
    def outlasts_pauses(self):
        return self._config.silence_timeout_s == leases.DEFAULT_SILENCE_S

    @property
    def outlasts_outages(self):
        return self._config.storage_timeout_s >= _GIVE_UP_S

    def harm_by_pause(self, seconds, application):
        """By default, a pause of up to 30 s is no excuse. Those in a row count as one."""
        now_s = self.clock.now_s
        since_s, until_s = self._pauses.get(application, (-math.inf, -math.inf))
        since_s, until_s = now_s if now_s > until_s + 10 else since_s, max(until_s, now_s + seconds)
        self._pauses[application] = since_s, until_s
        if until_s - since_s > 30.001 or not self.outlasts_pauses:
            self.harm(seconds, application)

    def harm_by_storage(self, seconds):
        """By default no fault of the store is an excuse, since none lasts until the timeout."""
        if not self.outlasts_outages:
            self.harm(seconds, storage.HOST)

    def harmed(self, application):
        nodes = (each.node.name for each in (application.master, *application.workers))
        own = {application, storage.HOST, *nodes}
        return any(
            until_s >= application.submit_s and own.intersection(victims)
            for until_s, victims in self.harms
        )

    def note(self, text):
        if not (self._over or self.failure):
            self.story.append(f"{self.clock.now_s:8.2f}  {text}")

    def count(self, kind, detail=""):
        self.counts[kind] += 1
        self.note(f"* {kind}: {detail}")

    def crashed(self, where, error):
        if not self.clock.process.dead:
            self.fail("no crash", f"{where}: {''.join(traceback.format_exception(error))}")

    def fail(self, promise, what):
        if not (self._over or self.failure):
            self.failure, self.clock.stopped = (promise, what), True
