"""Sessions through a real container, whose master and worker run from the shipped runtime."""

import pytest
from forwards import Forward
from harness import free_port
from terminals import Terminal

pytestmark = pytest.mark.hadoop

TRAIN = """\
import socket, threading
server = socket.create_server(("127.0.0.1", {port}))
threading.Thread(target=lambda: server.accept()[0].sendall(b"hello"), daemon=True).start()
raise SystemExit(int(input("code? ")))
"""


def test_run_exec_stacks_and_port_forward_meet_in_one_container(yarn, tmp_path):
    port = free_port()
    (tmp_path / "train.py").write_text(TRAIN.format(port=port))
    flags = ("--gpus", 1, "--pty", "--", "python3", "train.py")
    with Terminal(yarn, "run", *flags, cwd=tmp_path) as terminal:
        terminal.expect("code? ")
        assert 'Rank 0:\n  File "train.py", line 4' in yarn.run("stacks", "last").stdout
        done = yarn.run(
            "exec", "last", "--", "sh", "-c", "echo * $CUDA_VISIBLE_DEVICES $CONTAINER_ID"
        )
        files, gpu, container = done.stdout.split()
        assert (files, gpu[:4], container[:10]) == ("train.py", "GPU-", "container_")
        with Forward(yarn, "last", port) as forward, forward.connect() as connection:
            assert connection.recv(5) == b"hello"
        terminal.type("4\r")
        assert (terminal.exit_code(), terminal.is_restored) == (4, True)
