"""Web servers on loopback that answer as Hadoop's daemons do."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.server.queries.append(self.query)
        reply = self.server.replies.get(url.path.removeprefix("/ws/v1/cluster/"), (404, "no page"))
        reply = reply(self) if callable(reply) else reply
        status, body, *headers = reply if isinstance(reply, tuple) else (200, json.dumps(reply))
        self.send_response(status)
        if status == 307 and body:
            self.send_header("Location", f"http://{body}{self.path}")
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def servers():
    """Gives a function that starts one. By path, a reply is JSON, (status, body, headers...) or a
    function of the request that returns one of those."""
    started = []

    def start(replies, tls=None):
        server = HTTPServer(("127.0.0.1", 0), _Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.replies, server.queries = replies, []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        started.append(server)
        return server

    try:
        yield start
    finally:
        for server in started:
            server.shutdown()
            server.server_close()


def vector(gpus, cpus, memory):
    kinds = [{"name": "vcores", "value": cpus}, {"name": "yarn.io/gpu", "value": gpus}]
    return {
        "memory": memory,
        "vCores": cpus,
        "resourceInformations": {"resourceInformation": kinds},
    }
