"""Where the product meets the outside world, and what takes its place in a simulation."""

import asyncio
import contextlib
import functools
import logging
import secrets
import sqlite3
import sys
import time
import uuid
from types import SimpleNamespace
from unittest.mock import patch

import yarn_gpu.master.master  # noqa: F401 (It must be loaded to be swept.)
from simulation import ranks, scheduler
from simulation.clock import EPOCH_S, Killed
from simulation.network import Channel, Server
from simulation.storage import MemoryStore
from yarn_gpu import nodes, threads
from yarn_gpu.rpc import endpoint, server
from yarn_gpu.storage import hdfs
from yarn_gpu.worker import round as worker_round
from yarn_gpu.worker import saves, worker
from yarn_gpu_scheduler import certificates, serve, service


class Nothing:
    """For parts that hold no promise, such as metrics and local folders."""

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return self

    def __iter__(self):
        return iter(())

    __await__ = __iter__


NOTHING = Nothing()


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
    """Each is replaced in every module of the product that has imported it."""
    clock, network, rng = world.clock, world.network, world.rng
    fake_time = SimpleNamespace(
        time=lambda: EPOCH_S + clock.now_s,
        monotonic=lambda: clock.process.time(),
        perf_counter=lambda: clock.now_s,
        sleep=clock.block,
    )
    return {
        time: fake_time,
        secrets: SimpleNamespace(choice=rng.choice, token_hex=lambda count: "0" * count),
        uuid: SimpleNamespace(uuid4=lambda: uuid.UUID(int=rng.getrandbits(128))),
        threads.in_thread: clock.in_thread,
        threads.start_thread: clock.start_thread,
        hdfs.HdfsStore: lambda url, *_, **__: MemoryStore(world.storage, url),
        endpoint.open_async_channel: functools.partial(Channel, network),
        server.new_server: lambda gate, *_, **__: Server(network, gate),
        server.listen: network.listen,
        certificates.new_key_pair: lambda: scheduler.KEYS,
        nodes.this_node: lambda: clock.process.host,
    }


def _particular(world):
    def exit_process(code):
        raise Killed

    return {
        sqlite3: {"connect": functools.partial(sqlite3.connect, factory=scheduler.Connection)},
        service: {"os": SimpleNamespace(_exit=exit_process)},
        serve: {
            "Server": lambda *_: world.scheduler,
            "bind": lambda *args: world.scheduler.bind(*args),
            "interpreter": SimpleNamespace(keep_collecting=lambda _: asyncio.Event().wait()),
            "Dashboard": NOTHING,
            "Operations": NOTHING,
            "Runtimes": NOTHING,
            "write_endpoint": NOTHING,
        },
        worker: {"CheckpointDir": NOTHING, "shutil": NOTHING},
        worker_round: {
            "Shims": functools.partial(ranks.Shims, world),
            "Attempt": functools.partial(ranks.Rank, world),
            "prepare": functools.partial(ranks.Setting, world),
            "container_env": dict,
            "interfaces": dict,
            "reserve_port": lambda: (1, None),
        },
        saves: {
            "_new_folder": NOTHING,
            "shutil": NOTHING,
            "_Save": lambda *args, real=saves._Save: real(*args, world.clock.process.time()),
        },
    }


@contextlib.contextmanager
def standing_in(world):
    replacements = {id(real): fake for real, fake in _everywhere(world).items()}
    changes = _particular(world)
    for name, module in list(sys.modules.items()):
        if name.startswith("yarn_gpu"):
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
