"""The node of a simulated master or worker. The product is given it, and nothing is patched."""

import contextlib
import logging
from types import SimpleNamespace

from simulation import shims, threads
from simulation.network import Channel, Server
from simulation.storage import MemoryStore
from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.storage.sources.cache import Cache
from yarn_gpu.v1.gang_pb2 import VisibleGpu
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir
from yarn_gpu.worker.host import WorkerHost


class Nothing:
    """Stands in for parts that no promise depends on, such as metrics and logs."""

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return self

    def __iter__(self):
        return iter(())

    def __bool__(self):
        return False

    __await__ = __iter__


NOTHING = Nothing()


class ContainerHost(WorkerHost):
    def __init__(self, world):
        self._world, self._clock, self._process = world, world.clock, world.clock.process
        self.rng = world.rng

    def node(self):
        return self._process.host

    def monotonic_s(self):
        return self._process.time()

    def wall_s(self):
        return self._clock.wall_s(self._process.host)

    def changed_ns(self, status):
        """Only a file's time of modification can be set to the fake time."""
        return status.st_mtime_ns

    def sleep(self, seconds):
        self._clock.block(seconds)

    def start_thread(self, function):
        return threads.start_thread(self._clock, function)

    def thread_pool(self, size):
        return threads.Executor(self._clock)

    def condition(self):
        return threads.Condition(self._clock)

    def event(self):
        return threads.Event(self._clock)

    def wait(self, calls, until, timeout_s=None):
        return threads.wait(self._clock, calls, until, timeout_s)

    def open_channel(self, endpoint):
        return Channel(self._world.network, endpoint)

    def bind(self, gate, address, keys):
        server = Server(self._world.network, gate)
        return server, self._world.network.listen(server, address, keys)

    def open_store(self, url):
        return MemoryStore(self._world.storage, url)

    def visible_gpus(self, _node, may_simulate):
        container = self._process.container
        self._clock.block(self.rng.uniform(0.05, 1))
        busy = {gpu for rank in self._world.promises.running for gpu in rank.gpus}
        return [
            VisibleGpu(
                gpu={"uuid": uuid},
                defect="has uncorrectable errors" if uuid in container.node.broken_gpus else "",
                occupied="has 1GiB in use" if uuid in busy else "",
            )
            for uuid in container.gpus
        ]

    def reserve_port(self):
        return 1, None

    def network_env(self, *_):
        return {}

    def restore(self, context, record):
        """It tells the checks how each restore went."""
        container, promises = self._process.container, self._world.promises
        self._clock.block(self.rng.uniform(0, 0.5))
        try:
            super().restore(context, record)
        except DamagedError as error:
            promises.found_damaged(context.restored, error)
            raise
        container.context = context
        promises.worker_ready(container)

    def checkpoint_caches(self, task):
        folder = self._world.folder / f"{self._process.container.node.name}-cache"
        return [Cache(folder, task.data_cache_bytes, 100)]

    def remove_other_owners_copies(self, task):
        pass

    def new_checkpoint_dir(self, job_id, allocation):
        return _CheckpointDir(self._world, job_id, allocation)

    def new_shims(self, *_):
        return shims.Shims(self._world)

    def new_training_server(self, *args):
        return shims.TrainingServer(self._world, *args)

    def new_monitor(self, *_):
        return _Monitor()


class _Monitor(Nothing):
    log = SimpleNamespace(mask=str, note=NOTHING)

    def new_output(self, _rank):
        return SimpleNamespace(recent_lines=[])

    async def finish(self, last_values):
        await last_values


class _CheckpointDir(CheckpointDir):
    """Each simulated node has a /tmp of its own."""

    def __init__(self, world, job_id, allocation):
        super().__init__(job_id, allocation)
        self._container = world.clock.process.container
        self.path = world.folder / f"{self._container.node.name}-{job_id}" / "checkpoint"
        # A killed worker would never close a real one.
        self._held = -1

    def unlink(self):
        """The model's scripts cannot bear to lose their folder while their gang ends."""
        own = self._container
        others = (each for each in own.application.workers if each is not own)
        if not any(each.running and each.node is own.node for each in others):
            super().unlink()


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        process = self._world.clock.process
        if process.dead:
            return
        if record.exc_info and record.exc_info[1]:
            self._world.crashed(process.name, record.exc_info[1])
        else:
            self._world.note(f"{process.name} logs: {record.getMessage()}")


@contextlib.contextmanager
def logging_into(world):
    """What the product logs becomes part of the story."""
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, ("yarn_gpu", "yarn_gpu_scheduler")):
            logger.addHandler(handler := _Log(world))
            undo.callback(logger.removeHandler, handler)
        yield
