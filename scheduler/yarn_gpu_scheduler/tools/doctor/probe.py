"""A rank of the test gang. It calls every other, and prints that and `node_facts` as JSON.

It runs in whichever Python 3 the node has, so it needs nothing of ours.
"""

import contextlib
import importlib
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

MARK = "yarn-gpu-doctor "
_TIMEOUT_S = 15.0


class Rank:
    def __init__(self) -> None:
        self.number = int(os.environ["RANK"])
        self.hosts = os.environ["YARN_GPU_HOSTS"].split(",")
        self.job = os.environ["YARN_GPU_JOB_ID"]
        self.ports = {0: int(os.environ["MASTER_PORT"])}
        host = self.hosts[self.number]
        self.server = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.server.bind((host, self.ports.get(self.number, 0)))
        self.server.listen(len(self.hosts) + 16)
        self.ports[self.number] = self.server.getsockname()[1]
        self.served = {self.number}

    def message(self, last: bool) -> bytes:
        fields = {"job": self.job, "rank": self.number, "ports": dict(self.ports), "last": last}
        return json.dumps(fields).encode() + b"\n"

    def receive(self, connection: socket.socket) -> "tuple[int, bool]":
        fields = json.loads(connection.makefile("rb").readline(1 << 20))
        if fields["job"] != self.job:
            raise ValueError("another program answered")
        self.ports.update({int(rank): port for rank, port in fields["ports"].items()})
        return fields["rank"], fields["last"]

    def serve(self) -> None:
        while True:
            connection, _ = self.server.accept()
            with connection, contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                connection.settimeout(2)
                rank, last = self.receive(connection)
                connection.sendall(self.message(False))
                if last:
                    self.served.add(rank)

    def call(self, rank: int, last: bool) -> str:
        """Call another rank. Return why that failed, or ""."""
        if rank not in self.ports:
            return "its port was not learnt, since one of the two cannot reach the first worker"
        address = (self.hosts[rank], self.ports[rank])
        try:
            with socket.create_connection(address, _TIMEOUT_S / 3) as connection:
                connection.sendall(self.message(last))
                self.receive(connection)
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"{address[0]} port {address[1]}: {error}"
        return ""

    def run(self) -> "dict[int, str]":
        """Call all other ranks, and return the cause for each that could not be reached."""
        threading.Thread(target=self.serve, daemon=True).start()
        # The first rank collects everyone's port and passes the list on.
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            problem = self.call(0, False) if self.number else ""
            if not problem and len(self.ports) == len(self.hosts):
                break
            time.sleep(0.05)
        others = [rank for rank in range(len(self.hosts)) if rank != self.number]
        with ThreadPoolExecutor(16) as pool:
            problems = list(pool.map(lambda rank: self.call(rank, True), others))
        deadline = time.monotonic() + _TIMEOUT_S
        while len(self.served) < len(self.hosts) and time.monotonic() < deadline:
            time.sleep(0.05)
        return {rank: problems[at] for at, rank in enumerate(others) if problems[at]}


if __name__ == "__main__":
    # The calls come first, since the others would not wait while CUDA starts.
    report = {"unreached": Rank().run(), **importlib.import_module("node_facts").facts()}
    print(MARK + json.dumps(report), flush=True)
