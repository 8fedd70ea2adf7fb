"""How an active scheduler becomes a standby again: it runs its program anew, under the same pid.

A thread that is launching, pruning or sending a notice cannot be cancelled. Only a new program is
sure to have none of them, no open stream, and nothing in memory that is ahead of the database.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

import psutil

from yarn_gpu.base.threads import start_thread
from yarn_gpu_scheduler.state.host import Host

_log = logging.getLogger(__name__)
AGAIN = "--again"


class SteppingDownHost(Host):
    """Starts over as a standby, where a scheduler on SQLite would exit."""

    def __init__(self, config_path: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "yarn_gpu_scheduler", AGAIN, str(config_path)]
        # The login to Kerberos changes the environment later.
        self._env = dict(os.environ)
        self._once = threading.Lock()
        # Set once the scheduler has been told to stop, which a new program would not know.
        self.is_stopping = False

    def step_down(self, cause: str) -> NoReturn:
        _log.error("Going back to standby. %s", cause)
        self.exit_at_once()

    def exit_at_once(self) -> NoReturn:
        self._once.acquire()
        if self.is_stopping:
            os._exit(0)
        # Until the new program has its handler, a reload would end the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        try:
            os.execve(sys.executable, self._command, self._env)
        except OSError as error:
            _log.critical("Cannot start again as a standby: %s", error)
        os._exit(1)


def finish_stepping_down() -> None:
    """Tidy up after the earlier program. Its children, such as skein's driver, are now ours."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
    for child in psutil.Process().children():
        start_thread(_reap, child.pid)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
