"""Lets one container serve several jobs, each with a worker process of its own.

The supervisor has imported the worker's modules, so a new worker is only a fork away. It talks to
nobody and never learns of a job, and so has nothing of one job to pass on to the next. Linux only.
"""

import contextlib
import ctypes
import gc
import os
import signal
from pathlib import Path

from yarn_gpu.containers.folders import ContainerFolders
from yarn_gpu.worker.processes.shim import adopt_orphans, exit_code, kill_descendants

# A worker exits with this if it got no assignment. With 0 it has served one, and was dismissed.
UNASSIGNED_CODE = 3
# If clearing the container takes longer, a new one is quicker, and no GPU should wait for it.
_CLEAR_S = 2.0
_PR_SET_PDEATHSIG = 1


def fork_workers() -> int:
    """Return in each new worker process, with the number of those before it.

    The calling process never returns, and exits once the container is of no more use. It must not
    have started a thread or used gRPC.
    """
    adopt_orphans()
    folders, supervisor, earlier = ContainerFolders(Path.cwd()), os.getpid(), 0
    # Otherwise a worker's collections would write to all the pages that it shares with us.
    gc.freeze()
    # SIGTERM stays pending until we wait for it, so none is lost between two workers.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGCHLD))
    while worker := os.fork():
        code = _wait_for(worker)
        if code or not _clear(folders):
            os._exit(0 if code == UNASSIGNED_CODE else code)
        earlier += 1
    # YARN takes our exit for the end of the container, so no worker may outlive us.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != supervisor:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGCHLD))
    return earlier


def _wait_for(worker: int) -> int:
    """Pass SIGTERM on, and return the worker's exit code as a shell would give it."""
    is_terminated = False
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        if signal.sigwait((signal.SIGTERM, signal.SIGCHLD)) == signal.SIGTERM:
            is_terminated = True
            os.kill(worker, signal.SIGTERM)
    code = exit_code(ended[1])
    return UNASSIGNED_CODE if code == 0 and is_terminated else code


def _clear(folders: ContainerFolders) -> bool:
    """End the last job's processes and remove its files. Return whether nothing of it is left."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, _CLEAR_S)
    is_clear = False
    with contextlib.suppress(OSError):
        kill_descendants()
        is_clear = folders.reset()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return is_clear
