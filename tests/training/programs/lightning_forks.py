"""Runs attempts of lightning_scripts.py outside a job, with a stand-in for the agreed stop.

Importing Lightning takes seconds, so this does it once and forks for each rank. Each line of its
input is a list of ranks to start, and it answers with their exit codes.
"""

import ctypes
import gc
import importlib
import importlib.util
import json
import os
import random
import signal
import sys
import traceback

import lightning_scripts
import numpy
import torch
import torch._dynamo  # An optimizer's first step would import it.

CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


def hide(folders):
    """Covers other workers' folders with empty ones, as if they were on other machines."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == 0
    assert libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
    for folder in folders:
        assert libc.mount(b"none", folder.encode(), b"tmpfs", 0, None) == 0


def run_rank(*, folder, env, hidden, stop, adapter, script, options):
    if hidden:
        hide(hidden)
    os.chdir(folder)
    os.environ.update(env)
    # Like a new process, it starts with random states of its own.
    random.seed()
    numpy.random.seed()
    torch.seed()
    if isinstance(adapter, str):
        sys.path.insert(0, adapter)
    if adapter:
        from yarn_gpu.training import Stopped, _run, lightning

        def be_ended():
            raise Stopped

        # Some tests load the release's adapter, which knows no elastic jobs.
        if importlib.util.find_spec("yarn_gpu.training._elastic"):
            importlib.import_module("yarn_gpu.training._elastic")._wait_to_be_ended = be_ended
        # The release has the second name.
        no_worker = getattr(_run, "NoWorker", None) or _run.FolderHost
        no_worker.pass_boundary = lambda _, step: (step >= stop or None) if stop else None
        no_worker.expect_pause = lambda *_: print("\nsign of life", flush=True)
        if adapter is True:
            lightning.install(importlib.import_module(lightning_scripts.pl.Trainer.__module__))
        else:
            lightning_scripts.before_fit = lightning.attach
    getattr(lightning_scripts, script)(**options)


def fork(log, **rank):
    if pid := os.fork():
        return pid
    code = 0
    try:
        os.setsid()
        signal.alarm(240)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        run_rank(**rank)
    except SystemExit as error:
        code = 3 if type(error).__name__ == "Stopped" else 1
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def end_group(pid):
    try:  # noqa: SIM105
        os.killpg(pid, signal.SIGKILL)
    except ProcessLookupError:
        pass


# Where mpi4py is installed, Lightning would start MPI in each rank just to look for a launcher.
environments = importlib.import_module(f"{lightning_scripts.PACKAGE}.plugins.environments")
environments.MPIEnvironment.detect = lambda: False
# Otherwise each rank would copy most of this process's memory at its first collection.
gc.freeze()
for line in sys.stdin:
    pids, codes = [fork(**rank) for rank in json.loads(line)], {}
    while len(codes) < len(pids):
        pid, status = os.wait()
        codes[pid] = os.waitstatus_to_exitcode(status)
        # Its loader's workers go with it, and after a failure so do the ranks that wait for it.
        for each in [pid] if codes[pid] in (0, 3) else pids:
            end_group(each)
    print(json.dumps([codes[pid] for pid in pids]), flush=True)
