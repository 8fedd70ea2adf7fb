"""The real scheduler process, on a real journal, killed and started again."""

import asyncio
import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

from simulation.backend import Backend
from simulation.clock import Killed, Process
from simulation.network import Server
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.protocol.rpc.server import KeyPair
from yarn_gpu.v1.master_pb2_grpc import add_AllocationServiceServicer_to_server
from yarn_gpu_scheduler.server.parts import Parts
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore

HOST = "scheduler"
ADDRESS = f"{HOST}:7390"
KEYS = KeyPair("", "")
CRASH_POINTS = ("before commit", "torn commit", "after commit")


class _Journal(Journal):
    def __init__(self, path, scheduler):
        super().__init__(SqliteDatabase(path, lambda: scheduler.world.clock.wall_s(HOST)))
        # Only a process dies here, never the machine, so waiting for the disk would show nothing.
        self.database.connection.execute("PRAGMA synchronous = OFF")
        self.database.connection.execute("PRAGMA wal_autocheckpoint = 0")
        self._scheduler, self._log = scheduler, f"{path}-wal"

    @contextlib.contextmanager
    def transaction(self):
        scheduler = self._scheduler
        point = scheduler.due_crash()
        size = os.path.getsize(self._log) if point else 0
        with super().transaction():
            yield
            if point == "before commit":
                scheduler.crash(point)
                raise Killed
        if point:
            torn = size + int(scheduler.world.rng.random() * (os.path.getsize(self._log) - size))
            scheduler.crash(point, torn if point == "torn commit" else None)
            raise Killed


class SchedulerHost(Host):
    def __init__(self, world):
        self._clock, self._process, self.rng = world.clock, world.clock.process, world.rng

    def monotonic_s(self):
        return self._process.time()

    def wall_clock_lead_s(self):
        return self._clock.wall_s(self._process.host) - self._process.time()

    def boot_id(self):
        return str(self._process.offset_s)

    def new_key_pair(self):
        return KEYS

    def exit_at_once(self):
        raise Killed


class Scheduler:
    journal = None

    def __init__(self, world, config, token_lifetime_s, host=HOST):
        self.world, self._config = world, config
        self.host, self.address = host, f"{host}:7390"
        self._settings = replace(
            config.core_settings,
            token_lifetime_s=token_lifetime_s,
            early_masters=config.yarn.early_masters,
            linger_s=world.linger_s,
        )
        self._identity = Identity(id="simulated", secret="simulated", keys=KEYS)
        self._lives, self._server = 0, None
        self.process = None
        self.may_mistake_time = False
        # How many more transactions it survives, where in the next it dies, and for how long.
        self._planned_crash = None
        self.start()

    @property
    def serving(self):
        server = self.world.network.servers.get(self.address)
        return server is not None and server is self._server and not server.process.halted

    def _path(self, life):
        return self.world.folder / f"journal-{life}.db"

    def start(self):
        world = self.world
        self.close()
        self.journal = _Journal(self._path(self._lives), self)
        before, self.process = self.process, Process(world.clock, "scheduler", HOST)
        if before and world.rng.random() < 0.7:
            self.process.offset_s = before.offset_s
        elif before and HOST in world.clock.steps_s:
            # After a reboot, only the wall clock says how long the scheduler was away.
            self.may_mistake_time = True
            world.harm(0, *world.yarn.nodes)
        world.note("The scheduler starts.")
        world.promises.scheduler_starts(self.journal)
        world.spawn(self.process, self._run())

    async def _run(self):
        host = SchedulerHost(self.world)
        store = StateStore(self.journal, FolderFiles(Path(self._config.state_dir)), host)
        store.acquire(SchedulerInfo(HOST, ADDRESS))
        parts = self.build(store, host)
        parts.endpoint = Endpoint(ADDRESS)
        await self.serve(parts)

    def build(self, store, host):
        backend = Backend(self.world, self._settings)
        parts = Parts(self._config, self._identity, store, backend, host)
        self.engine, self.submissions = parts.engine, parts.submissions
        self.reconciler, handle = parts.reconciler, self.engine.handle

        def checked(event, *more, **options):
            if self.world.clock.process.dead:
                raise Killed
            handle(event, *more, **options)
            if self.world.scheduler is self:
                self.world.promises.event_handled(self.engine._core, event)

        self.engine.handle = checked
        self.engine.listeners.insert(0, self.world.promises.instructed)
        return parts

    async def serve(self, parts):
        # Only masters call over the network. Users call the scheduler's parts directly.
        server = Server(self.world.network, lambda _method, token: parts.masters.admits(token))
        add_AllocationServiceServicer_to_server(parts.masters, server)
        server.address, self._server = self.address, server
        await parts.reconciler.poll()
        await server.start()
        await asyncio.gather(*parts.loops())

    def plan_crash(self, transactions, point, down_s):
        self._planned_crash = [transactions, point, down_s]

    def cancel_crash(self):
        self._planned_crash = None

    def due_crash(self):
        if self._planned_crash:
            self._planned_crash[0] -= 1
            if self._planned_crash[0] < 0:
                return self._planned_crash[1]
        return None

    def crash(self, point, log_bytes=None):
        down_s, self._planned_crash = self._planned_crash[2], None
        self.world.count(f"scheduler killed, {point}")
        self.kill(down_s, log_bytes)

    def kill(self, down_s, log_bytes=None):
        """Its successor gets the files as they are now, or with the log cut short."""
        if self.process.dead:
            return
        self.process.kill()
        old, new = self._path(self._lives), self._path(self._lives + 1)
        self._lives += 1
        for suffix in ("", "-wal"):
            shutil.copyfile(f"{old}{suffix}", f"{new}{suffix}")
        if log_bytes is not None:
            os.truncate(f"{new}-wal", log_bytes)
        self.world.clock.after(down_s, self.start)

    def close(self):
        if self.journal:
            self.journal.close()
