"""Starting, timing and weighing processes."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil


@contextlib.contextmanager
def running(command, log, env, cwd=None):
    with log.open("ab") as out:
        process = subprocess.Popen(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=out
        )
    try:
        yield process
    except BaseException:
        print(f"The end of {log.name}:\n{log.read_text()[-1500:]}", file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


def until(condition, what, timeout_s=120, pause_s=0.02):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            sys.exit(f"Waited {timeout_s} s for {what}.")
        time.sleep(pause_s)
    return value


def fan_out(command, count, clients, env):
    """Seconds to run a command `count` times, `clients` at once. xargs costs less than we would."""
    start_s = time.perf_counter()
    subprocess.run(
        ["xargs", "-P", str(clients), "-I", "{}", *map(str, command)],
        input=b"x\n" * count,
        env=env,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start_s


def cpu_s(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def peak_mb(process):
    """The most that was ever resident, in millions of bytes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
