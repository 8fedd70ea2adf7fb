"""Two schedulers on one database, with the real lease and the real check of the epoch."""

import asyncio
import contextlib
from collections import defaultdict

import grpc

from simulation.clock import Killed, Process
from simulation.host import NOTHING
from simulation.network import Server, rpc_error
from simulation.scheduler import HOST, Scheduler, SchedulerHost
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError, StoreLostError
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import SchedulerInfo
from yarn_gpu_scheduler.state.store import StateStore

DATABASE = "database"
SECOND_HOST = "standby"
LEASE_S = 6


class _Database(SqliteDatabase):
    """The shared file, which a scheduler reaches over the network as it would PostgreSQL."""

    def __init__(self, world, peer=None):
        self._world, self._peer = world, None
        super().__init__(world.folder / "shared.db", lambda: world.clock.wall_s(DATABASE))
        self.connection.execute("PRAGMA synchronous = OFF")
        self._peer = peer

    def _reach(self, *, ends_term):
        if self._peer and not self._world.network.reaches(self._peer.host, DATABASE):
            away = DatabaseAwayError("The database does not answer.")
            if ends_term and self.guard:
                self.guard.end(away)
            raise away

    def rows(self, *args, **named):
        self._reach(ends_term=True)
        return super().rows(*args, **named)

    def unguarded(self, *args):
        self._reach(ends_term=False)
        return super().unguarded(*args)

    @contextlib.contextmanager
    def _transaction(self):
        self._reach(ends_term=True)
        peer = self._peer
        point = peer and peer.due_crash()
        with super()._transaction():
            yield
            if point == "before commit":
                peer.crash(point)
                raise Killed
        if peer:
            self._world.promises.committed(peer)
        if point:
            peer.crash("after commit")
            raise Killed


class _Host(SchedulerHost):
    def __init__(self, peer):
        super().__init__(peer.world)
        self._peer = peer

    def exit_at_once(self):
        self._peer.step_down()
        raise Killed


class Peer(Scheduler):
    """One of the two. Whenever it starts it is a standby, with nothing in its state folder."""

    def __init__(self, world, config, token_lifetime_s, host=HOST):
        if host == HOST:
            # What a scheduler that started now would find. The checks read this.
            self.journal = Journal(_Database(world))
            self.journal.upgrade()
        else:
            self.journal = world.scheduler.journal
        self._store, self.epoch = None, 0
        super().__init__(world, config, token_lifetime_s, host)

    @property
    def serving(self):
        return super().serving and not self.is_superseded

    @property
    def is_superseded(self):
        """Another has taken over, whether or not this one knows that yet."""
        return self.journal.database.rows("SELECT epoch FROM lease")[0][0] != self.epoch

    def start(self):
        self.process, self.epoch = Process(self.world.clock, self.host, self.host), 0
        self.world.note(f"The scheduler on {self.host} starts.")
        self.world.spawn(self.process, self._take_turn())

    async def _take_turn(self):
        world, host, me = self.world, _Host(self), SchedulerInfo(self.host, self.address)
        refuser = Server(world.network, _refuse)
        refuser.address, refuser.handlers = self.address, defaultdict(lambda: NOTHING)
        await refuser.start()
        while not world.network.reaches(self.host, DATABASE):
            await asyncio.sleep(1)
        files, journal = FolderFiles(world.folder), Journal(_Database(world, self))
        self._store = store = StateStore(journal, files, host, LEASE_S)
        while not self.epoch:
            with contextlib.suppress(DatabaseAwayError):
                store.lease.announce(me)
                self.epoch = store.acquire(me) or 0
            await asyncio.sleep(0 if self.epoch else 0.5)
        if world.scheduler is not self:
            world.count("standby takes over", self.host)
        world.scheduler = self
        world.promises.scheduler_starts(self.journal)
        try:
            parts = self.build(store, host)
            parts.endpoint = self._endpoint()
            await asyncio.gather(self._keep_lease(parts), self.serve(parts))
        except StoreLostError:
            self.step_down()

    async def _keep_lease(self, parts):
        while True:
            await asyncio.sleep(LEASE_S / 6)
            with contextlib.suppress(DatabaseAwayError):
                self._store.lease.renew()
                parts.endpoint = self._endpoint()
            self._store.lease.check()

    def _endpoint(self):
        return Endpoint(",".join(seen.scheduler.address for seen in self._store.lease.schedulers()))

    def step_down(self):
        if self.process.dead:
            return
        try:
            self._store.lease.check()
            self.world.fail("no crash", f"{self.host} gave up a lease that it still had")
        except StoreLostError as error:
            self.world.note(f"{self.host} steps down: {error}")
        self.kill(1)

    def hand_over(self, down_s):
        with contextlib.suppress(DatabaseAwayError):
            self._store.lease.release()
        self.kill(down_s)

    def kill(self, down_s, log_bytes=None):
        if not self.process.dead:
            self.process.kill()
            self._planned_crash = None
            if self._store:
                self._store.database.connection.rollback()
                self.world.clock.after(0, self._store.database.close)
                self._store = None
            self.world.clock.after(down_s, self.start)

    def close(self):
        if self._store:
            self._store.database.close()
        self.journal.close()


def _refuse(_method, _token):
    raise rpc_error(grpc.StatusCode.UNAVAILABLE, "It is a standby.")
