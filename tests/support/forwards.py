"""A running `yarn-gpu port-forward`."""

import socket
import subprocess
import tempfile
from pathlib import Path

from harness import until


class Forward:
    def __init__(self, cluster, *args):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        command = [cluster.program, "port-forward", *map(str, args)]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(command, env=cluster.env, stdout=out, stderr=err)

    @property
    def said(self):
        return self._err.read_text()

    @property
    def url(self):
        self._until(lambda: self._out.read_text().endswith("\n"))
        return self._out.read_text().strip()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def until_said(self, text, count=1):
        self._until(lambda: self.said.count(text) >= count)

    def _until(self, condition):
        until(lambda: condition() or self.process.poll() is not None, what=lambda: self.said)
        assert condition(), self.said

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        with self._folder:
            assert "Traceback" not in self.said, self.said
