"""The handler that every Python of a rank gets."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT

from yarn_gpu.worker.processes import stack_signal
from yarn_gpu.worker.processes.stack_signal import stalled_stack

RANK_PATH = ROOT / "yarn_gpu/worker/setup/rank_path"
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


def test_processes_that_share_a_file_each_give_their_own_main_thread(tmp_path, monkeypatch):
    # The six requests take turns, and the processes may wait long for a core.
    monkeypatch.setattr(stack_signal, "TIMEOUT_S", 120)
    monkeypatch.setattr(stack_signal, "_EACH_S", 60)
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


# Like a handler that loses its core after each line. The signal is blocked while a handler runs.
SLOW_ANSWER = """
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
print(flush=True)
signal.sigwait([signal.SIGURG])
for line in ("Stack (most recent call first):", '  File "a.py", line 2 in step'):
    with open(sys.argv[1], "a") as file:
        print(line, file=file)
    time.sleep(0.1)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
"""


def test_an_answer_that_pauses_is_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(stack_signal, "TIMEOUT_S", 60)
    monkeypatch.setattr(stack_signal, "_EACH_S", 60)
    (file := tmp_path / "where").touch()
    command = [sys.executable, "-c", SLOW_ANSWER, file]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        assert stalled_stack(0, rank.pid, file, str)[0].frames == ["a.py:2 in step"]


def test_sigwinch_is_left_to_the_program(tmp_path):
    """curses follows the window's size only if it finds no handler."""
    program = "import os, signal; os.kill(os.getpid(), signal.SIGWINCH)"
    subprocess.run([sys.executable, "-c", program], env=rank_env(tmp_path), check=True)
    assert (tmp_path / "where").read_text() == ""


# As tracing agents do.
PASSES_ON = """
import importlib.machinery, importlib.util, os, sys
print("theirs")
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if found := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    found.loader.exec_module(importlib.util.module_from_spec(found))
"""


def printed(program, env):
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_jobs_own_sitecustomize_is_the_one_that_it_imports(tmp_path):
    (package := tmp_path / "sitecustomize").mkdir()
    (package / "__init__.py").write_text("from .part import value")
    (package / "part.py").write_text("value = 7")
    program = "import sitecustomize; print(sitecustomize.value)"
    assert printed(program, rank_env(tmp_path, RANK_PATH, tmp_path)) == "7\n"


@pytest.mark.parametrize("order", [1, -1])
def test_one_that_also_passes_on_runs_once(tmp_path, order):
    (tmp_path / "sitecustomize.py").write_text(PASSES_ON)
    assert printed("", rank_env(tmp_path, *(RANK_PATH, tmp_path)[::order])) == "theirs\n"
    assert (tmp_path / "where").exists()
