"""A PostgreSQL for tests, which they can stop and start again."""

import contextlib
import itertools
import signal
import subprocess

import psutil
from harness import free_port, need, until

from yarn_gpu.base.files import private_folder
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout, remove_folder
from yarn_gpu_scheduler.tools.sandbox.postgres import DAEMON, Postgres, check_installed, program


def has_postgres():
    try:
        check_installed()
    except YarnGpuError:
        return False
    return True


class PostgresServer:
    def __init__(self, folder):
        layout = Layout(private_folder(folder).resolve())
        self._server, self._daemons = Postgres(layout.postgres, free_port()), Daemons(layout)
        self._numbers = itertools.count(1)
        self.port = self._server.port

    @classmethod
    @contextlib.contextmanager
    def started(cls, folder):
        need(has_postgres(), "PostgreSQL")
        server = cls(folder)
        try:
            server.start()
            yield server
        finally:
            server._daemons.stop_all()
            remove_folder(server._server.folder)

    def new_database(self):
        """Return the URL of an empty database. It has the password in it."""
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self._server.url(name)

    def sql(self, statement, url=None):
        command = [program("psql"), "-XAtc", statement, url or self._server.url()]
        return subprocess.check_output(command, text=True).strip()

    def start(self):
        """Start it on its old port and files, unless it runs."""
        if not self._daemons.process(DAEMON):
            self._server.start(self._daemons)

    def stop(self, *, crash=False):
        """End its connections and stop it. After a crash, it has to recover from its log."""
        family = self._daemons.family(DAEMON)
        self._daemons.process(DAEMON).send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        until(lambda: not any(map(psutil.Process.is_running, family)))

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()
