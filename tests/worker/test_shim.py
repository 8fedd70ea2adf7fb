import contextlib
import json
import signal
import socket
import subprocess
import sys
import time

import psutil
from harness import until

from yarn_gpu.worker.processes import shim


@contextlib.contextmanager
def running(tmp_path, command, lease_s, orders=b""):
    """The shim, and the worker's end of its socket."""
    (tmp_path / "scratch").mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "scratch/s"))
        listener.listen()
        with subprocess.Popen([sys.executable, "-I", shim.__file__, path, shim.OWN]) as process:
            worker, _ = listener.accept()
            what = {"argv": ["sh", "-c", command], "env": {}, "cwd": str(tmp_path)}
            line = json.dumps({**what, "is_rank": True, "lease_end_s": time.monotonic() + lease_s})
            with worker:
                worker.sendall(line.encode() + b"\n" + orders)
                yield process, worker


def last_frames(worker):
    frames = {}
    with worker.makefile("rb") as stream:
        while shim.EXIT not in frames:
            kind, length = shim.HEADER.unpack(stream.read(shim.HEADER.size))
            frames[kind] = stream.read(length)
    return frames


def test_a_worker_that_reads_late_and_keeps_renewing_the_lease_misses_nothing(tmp_path):
    with running(tmp_path, "echo last; exit 7", 60) as (process, worker):
        frames = last_frames(worker)
        # More than the socket holds, so this ends only if the shim still listens.
        worker.sendall(shim.lease(time.monotonic() + 60) * (1 << 17))
    assert (frames[shim.STDOUT], frames[shim.EXIT], process.returncode) == (b"last\n", b"7", 7)


def test_a_flood_that_the_worker_does_not_read_costs_no_rank_its_lease(tmp_path):
    command = "yes & sleep 1; touch outlived; wait"
    with running(tmp_path, command, 0.3, shim.lease(time.monotonic() + 120)) as (process, worker):
        until(lambda: (tmp_path / "outlived").exists() or process.poll() is not None)
        worker.sendall(bytes([signal.SIGTERM]))
        assert int(last_frames(worker)[shim.EXIT]) == -signal.SIGTERM


def test_a_flood_that_the_worker_does_not_read_lengthens_no_lease(tmp_path):
    with running(tmp_path, "yes", 600, shim.lease(0)) as (process, _):
        assert process.wait(60) == 1


def test_a_stopped_shim_still_ends_its_rank_when_the_worker_goes(tmp_path):
    with running(tmp_path, "echo up; sleep 600", 600) as (process, worker):
        with worker.makefile("rb") as stream:
            while stream.read(1) != b"\n":
                pass
        shim_process = psutil.Process(process.pid)
        (rank,) = shim_process.children()
        shim_process.suspend()
        until(lambda: shim_process.status() == psutil.STATUS_STOPPED)
        worker.close()
        try:
            assert process.wait(60) == 1
        finally:
            process.send_signal(signal.SIGCONT)
    assert not rank.is_running()
