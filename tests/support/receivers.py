"""A real mail server and a real web server on loopback, which keep what they are sent."""

import contextlib
import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from harness import free_port


class Mailbox:
    def __init__(self):
        self.port, self.envelopes = free_port(), []

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address.startswith("nobody@"):
            return "550 No such user."
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"

    def to(self, address):
        contents = (each.content for each in self.envelopes if address in each.rcpt_tos)
        return [email.message_from_bytes(each, policy=email.policy.default) for each in contents]


@contextlib.contextmanager
def mail_server(**options):
    box = Mailbox()
    controller = Controller(box, hostname="127.0.0.1", port=box.port, ready_timeout=60, **options)
    controller.start()
    try:
        yield box
    finally:
        controller.stop()


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.get(self.path, 204)
        self.server.posts.append((self.path, body))
        if status == "hang":
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def web_server():
    """`statuses` has the answer by path: a number or "hang"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hook) as server:
        server.statuses, server.posts, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.to = lambda path: [body for at, body in server.posts if at == path]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
