"""The parent of one daemon, run as a script: `keeper.py COMMAND...`.

On Linux it adopts whatever the daemon's descendants orphan. So a container stays a descendant of
a recorded process even after its NodeManager is killed, and `down` can still find it.
"""

import contextlib
import ctypes
import os
import subprocess
import sys

PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> None:
    if os.fork():
        return
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print(os.getpid(), flush=True)
    # A caller interrupted before it has recorded us must not leave a daemon that nobody knows.
    if not sys.stdin.readline():
        return
    daemon = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
    )
    with contextlib.suppress(BrokenPipeError):
        print(daemon.pid, flush=True)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
