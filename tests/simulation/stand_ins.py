"""Where the product meets the outside world, and what takes its place in a simulation."""

import concurrent.futures
import contextlib
import functools
import logging
import random
import secrets
import sqlite3
import sys
import threading
import time
import uuid
from types import SimpleNamespace
from unittest.mock import patch

import yarn_gpu.master.master  # noqa: F401 (It must be loaded to be swept.)
from simulation import scheduler, shims
from simulation import threads as fake_threads
from simulation.network import Channel, Server
from simulation.storage import MemoryStore
from yarn_gpu.base import threads
from yarn_gpu.containers.host import Host
from yarn_gpu.storage.entries import DamagedError
from yarn_gpu.storage.hdfs import store
from yarn_gpu.v1.gang_pb2 import VisibleGpu
from yarn_gpu.worker import attempt, generation, worker
from yarn_gpu.worker.checkpoints import job_files, pauser
from yarn_gpu.worker.files import folders
from yarn_gpu.worker.files.checkpoint_dir import CheckpointDir
from yarn_gpu.worker.processes.procfs import OpenFile
from yarn_gpu.worker.ranks import ranks
from yarn_gpu.worker.setup import preparation


class Nothing:
    """For parts that hold no promise, such as metrics and logs."""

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


class ContainerHost(Host):
    def __init__(self, world):
        self._world, self._process = world, world.clock.process

    def node(self):
        return self._process.host

    def monotonic_s(self):
        return self._process.time()

    def open_channel(self, endpoint):
        return Channel(self._world.network, endpoint)

    def bind(self, gate, address, keys):
        server = Server(self._world.network, gate)
        return server, self._world.network.listen(server, address, keys)

    def open_store(self, url):
        return MemoryStore(self._world.storage, url)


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


def _everywhere(world):
    """Each is replaced in every module of `yarn_gpu` that has imported it."""
    clock, rng = world.clock, world.rng
    fake_time = SimpleNamespace(
        time=lambda: clock.wall_s(clock.process.host),
        monotonic=lambda: clock.process.time(),
        perf_counter=lambda: clock.now_s,
        sleep=clock.block,
    )
    return {
        time: fake_time,
        secrets: SimpleNamespace(token_hex=lambda count: "0" * count),
        uuid: SimpleNamespace(uuid4=lambda: uuid.UUID(int=rng.getrandbits(128))),
        threads.start_thread: functools.partial(fake_threads.start_thread, clock),
        threading: fake_threads.fake_threading(clock),
        concurrent.futures.ThreadPoolExecutor: functools.partial(fake_threads.Executor, clock),
        concurrent.futures.wait: functools.partial(fake_threads.wait, clock),
        random: rng,
        store.HdfsStore: lambda url, *_, **__: MemoryStore(world.storage, url),
    }


def _particular(world):
    return {
        sqlite3: {"connect": functools.partial(sqlite3.connect, factory=scheduler.Connection)},
        **_in_workers(world),
    }


def _in_workers(world):
    clock = world.clock

    class NodesCheckpointDir(CheckpointDir):
        def __init__(self, job_id, allocation):
            super().__init__(job_id, allocation)
            self.path = world.folder / f"{clock.process.host}-{job_id}" / "checkpoint"
            # A killed worker would never close a real one.
            self._held = -1

        def unlink(self):
            """The model's scripts cannot bear to lose their folder while their gang ends."""
            own = clock.process.container
            others = (each for each in own.application.workers if each is not own)
            if not any(each.running and each.node is own.node for each in others):
                super().unlink()

    class WorkerContext(preparation.WorkerContext):
        def restore(self, *args):
            container = clock.process.container
            clock.block(world.rng.uniform(0, 0.5))
            try:
                super().restore(*args)
            except DamagedError as error:
                world.promises.found_damaged(self.restored, error)
                raise
            container.context = self
            world.promises.worker_ready(container)

    def visible_gpus(*_, **__):
        container = clock.process.container
        clock.block(world.rng.uniform(0.05, 1))
        busy = {gpu for rank in world.promises.running for gpu in rank.gpus}
        return [
            VisibleGpu(
                gpu={"uuid": uuid},
                defect="has uncorrectable errors" * (uuid in container.node.broken_gpus),
                occupied="has 1GiB in use" * (uuid in busy),
            )
            for uuid in container.gpus
        ]

    def files_being_written(is_wanted):
        files = (file for rank in world.promises.running for file in rank.files.open)
        return dict.fromkeys(filter(is_wanted, files), OpenFile())

    def found(status, real=folders._found):
        """Only a file's time of modification can be set to the fake time."""
        each = real(status)
        return folders.Found(each.mode, each.size_bytes, each.modified_ns, each.modified_ns)

    async def nothing():
        pass

    def part(**fields):
        return lambda *_: SimpleNamespace(close=nothing, **fields)

    return {
        worker: {"CheckpointDir": NodesCheckpointDir},
        generation: {
            "Shims": functools.partial(shims.Shims, world),
            "container_env": dict,
            "interfaces": dict,
            "reserve_port": lambda: (1, None),
        },
        preparation: {
            "WorkerContext": WorkerContext,
            "visible_gpus": visible_gpus,
            "job_env": lambda *_: {},
            **dict.fromkeys(("install_library", "activate_runtime", "wrap_accelerate"), NOTHING),
        },
        attempt: {
            "TrainingServer": functools.partial(shims.TrainingServer, world),
            "Log": part(mask=str, note=NOTHING, error=""),
            "Recorder": part(steps=NOTHING, loss=""),
            "Patterns": part(step=0, losses=()),
            "Adapters": part(prepare=dict, new_warnings=list),
            "GpuWatch": NOTHING,
            "network_env": lambda *_: {},
        },
        ranks: {
            "ProcessOutput": lambda *_: SimpleNamespace(recent_lines=[]),
            "variables_to_leave_out": NOTHING,
            "oom_kills": int,
            "shutil": NOTHING,
        },
        job_files: {"files_being_written": files_being_written},
        folders: {"_found": found},
        # As on a busy machine. That saves time.
        pauser: {"_POLL_S": max(pauser._POLL_S, clock.tick_s / 6)},
    }


@contextlib.contextmanager
def standing_in(world):
    replacements = {id(real): fake for real, fake in _everywhere(world).items()}
    changes = _particular(world)
    for name, module in list(sys.modules.items()):
        if name.startswith("yarn_gpu."):
            for key, value in vars(module).items():
                if id(value) in replacements:
                    changes.setdefault(module, {}).setdefault(key, replacements[id(value)])
    with contextlib.ExitStack() as undo:
        for module, values in changes.items():
            undo.callback(vars(module).update, {key: getattr(module, key) for key in values})
            vars(module).update(values)
        for name in ("yarn_gpu", "yarn_gpu_scheduler"):
            handlers = [_Log(world)]
            undo.enter_context(
                patch.multiple(logging.getLogger(name), handlers=handlers, propagate=False)
            )
        yield
