"""A simulated cluster on loopback: a ResourceManager's pages, a port for each node, and masters.

python -m load.cluster NODES ADDRESS_FILE
"""

import asyncio
import contextlib
import gc
import hashlib
import itertools
import json
import random
import sys
import time
from pathlib import Path
from urllib.parse import parse_qs

from load import pages
from load.master import Master
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources

NODE = Resources(8, 96, 768 << 10)
_MASTER = Resources(0, 1, 1024)
_PULSE_S = 3


class Application:
    def __init__(self, application_id, tags, node, master):
        self.master, self.grants, self.task = master, [], None
        self._facts, self._pages = (application_id, tags, node), {}

    def page(self, left_out):
        if left_out not in self._pages:
            self._pages[left_out] = pages.application(*self._facts, left_out.split(","))
        return self._pages[left_out]


class Cluster:
    def __init__(self):
        self._ends_a_second = 0
        self._addresses, self._used, self._pages = {}, {}, {}
        self._applications = {}
        self._numbers = itertools.count(1)
        self._servers = []

    async def run(self, nodes, address_file):
        for number in range(nodes):
            name = f"gpu-{number:04}.invalid"
            self._addresses[name], self._used[name] = await self._listen(), NOTHING
        partial = address_file.with_suffix(".partial")
        partial.write_text(await self._listen())
        partial.rename(address_file)
        while True:
            await asyncio.sleep(1 / (self._ends_a_second or 1))
            if self._ends_a_second and (masters := self._running()):
                random.choice(masters).end()

    async def _listen(self):
        self._servers.append(await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        return f"127.0.0.1:{self._servers[-1].sockets[0].getsockname()[1]}"

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            path, _, query = head.split()[1].partition("?")
            if head.startswith("POST"):
                size = int(head.lower().split("content-length:")[1].split()[0])
                fields = json.loads(await reader.readexactly(size))
                body = json.dumps(getattr(self, f"post_{path[1:]}")(**fields))
            else:
                body = self._page(path.removeprefix("/ws/v1/cluster/"), parse_qs(query))
            writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            await writer.drain()

    def _page(self, path, query):
        now_s = time.monotonic()
        if path == "nodes":
            nodes = ",".join(
                self._node(name) % {"pulse": (now_s + index) // _PULSE_S}
                for index, name in enumerate(self._addresses)
            )
            return f'{{"nodes":{{"node":[{nodes}]}}}}'
        if path == "apps":
            left_out = ",".join(query.get("deSelects", ()))
            listed = ",".join(each.page(left_out) for each in self._applications.values())
            return f'{{"apps":{{"app":[{listed}]}}}}' % {"elapsed": 1000 * now_s}
        if path.startswith("apps/"):
            known = self._applications.get(name := path.removeprefix("apps/"))
            return json.dumps({"app": {"id": name, "state": "RUNNING" if known else "FINISHED"}})
        return json.dumps(pages.queues() if path == "scheduler" else {})

    def _node(self, name):
        if name not in self._pages:
            rack = f"/rack-{int(name[4:8]) // 40}"
            self._pages[name] = pages.node(
                name, self._addresses[name], rack, NODE, self._used[name]
            )
        return self._pages[name]

    def gpus_of(self, node):
        digest = hashlib.sha256(node.encode()).hexdigest()
        return [f"GPU-{digest[:35]}{index}" for index in range(NODE.gpus)]

    def grant(self, application_id, node, size):
        self._applications[application_id].grants.append((node, size))
        self._used[node] = self._used[node].plus(size)
        self._pages.pop(node, None)

    def _release(self, application_id):
        for node, size in self._applications.pop(application_id).grants:
            self._used[node] = self._used[node].minus(size)
            self._pages.pop(node, None)

    def _running(self):
        masters = (each.master for each in self._applications.values())
        return [master for master in masters if master.report.attempt]

    def post_launch(self, tags, node, scheduler):
        name = f"application_1700000000000_{next(self._numbers):04}"
        master = Master(self, name, node, scheduler)
        application = self._applications[name] = Application(name, tags, node, master)
        self.grant(name, node, _MASTER)
        application.task = asyncio.create_task(master.run())
        application.task.add_done_callback(lambda _: self._release(name))
        return name

    def post_kill(self, application_id):
        if application := self._applications.get(application_id):
            application.task.cancel()

    def post_control(self, **changes):
        """Returns how many masters have their ranks running."""
        self._ends_a_second = changes.get("ends_a_second", self._ends_a_second)
        return len(self._running())


if __name__ == "__main__":
    # A pause here would send the reports in bursts, as no real cluster does.
    gc.disable()
    asyncio.run(Cluster().run(int(sys.argv[1]), Path(sys.argv[2])))
