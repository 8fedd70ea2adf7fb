"""Sessions through a real container, whose master and worker run from the shipped runtime."""

import pytest
from terminals import Terminal

pytestmark = pytest.mark.hadoop


def test_run_exec_and_stacks_meet_in_one_container(yarn, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(int(input('code? ')))\n")
    flags = ("--gpus", 1, "--pty", "--", "python3", "train.py")
    with Terminal(yarn, "run", *flags, cwd=tmp_path) as terminal:
        terminal.expect("code? ")
        assert 'Rank 0:\n  File "train.py", line 1' in yarn.run("stacks", "last").stdout
        done = yarn.run(
            "exec", "last", "--", "sh", "-c", "echo * $CUDA_VISIBLE_DEVICES $CONTAINER_ID"
        )
        files, gpu, container = done.stdout.split()
        assert (files, gpu[:4], container[:10]) == ("train.py", "GPU-", "container_")
        terminal.type("4\r")
        assert (terminal.exit_code(), terminal.is_restored) == (4, True)
