"""The handler that every Python of a rank gets."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import ROOT

from yarn_gpu.worker.stacks import stalled_stack

RANK_PATH = ROOT / "yarn_gpu/worker/rank_path"
CHURN = """
import os, threading
def churn():
    while True:
        (thread := threading.Thread(target=int)).start()
        thread.join()
threading.Thread(target=churn, daemon=True).start()
def {0}():
    os.write(1, b'\\n'); os.read(0, 1)
{0}()
"""


def rank_env(folder, *path):
    search = ":".join(map(str, path or [RANK_PATH]))
    return {**os.environ, "PYTHONPATH": search, "YARN_GPU_STACK_FILE": str(folder / "where")}


def test_processes_that_share_a_file_each_give_their_own_main_thread(tmp_path):
    names, pipes = ("barrier", "read_batch"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        ranks = []
        for name in names:
            command = [sys.executable, "-c", CHURN.format(name)]
            ranks.append(
                stack.enter_context(subprocess.Popen(command, env=rank_env(tmp_path), **pipes))
            )
            stack.callback(ranks[-1].kill)
            ranks[-1].stdout.readline()
        taken = pool.map(lambda r: stalled_stack(0, r.pid, tmp_path / "where", str), ranks * 3)
        assert [(found.frames[-1], found.in_collective) for found, _ in taken] == [
            ("<string>:9 in barrier", True),
            ("<string>:9 in read_batch", False),
        ] * 3
        assert [rank.poll() for rank in ranks] == [None, None]


def test_sigwinch_is_left_to_the_program(tmp_path):
    """curses follows the window's size only if it finds no handler."""
    program = "import os, signal; os.kill(os.getpid(), signal.SIGWINCH)"
    subprocess.run([sys.executable, "-c", program], env=rank_env(tmp_path), check=True)
    assert (tmp_path / "where").read_text() == ""
