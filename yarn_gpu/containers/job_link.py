"""Gives the application's page in YARN a link to the job's page in the dashboard.

skein links only to pages that it proxies, and YARN's own proxy follows redirects itself. So this
serves, on loopback, one page that sends the browser on.
"""

import html
import logging
import socket
import threading
from collections.abc import Callable

JOB_PAGE_VARIABLE = "YARN_GPU_JOB_PAGE"
_PATIENCE_S = 2
_MAX_REQUEST_BYTES = 64 << 10

_log = logging.getLogger(__name__)


def offer_link(url: str, add_page: Callable[[str, str, str], object]) -> None:
    """In the background: the gang must neither wait for a link nor fail for want of one."""
    if url:
        threading.Thread(target=_serve, args=(url, add_page), daemon=True).start()


def _serve(url: str, add_page: Callable[[str, str, str], object]) -> None:
    safe = html.escape(url)
    body = (
        f'<!doctype html><title>yarn-gpu</title><meta http-equiv="refresh" content="0; url={safe}">'
        f'<a href="{safe}">{safe}</a>\n'
    ).encode()
    head = (
        "HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            add_page("job", f"http://127.0.0.1:{listener.getsockname()[1]}", "Job in yarn-gpu")
            while True:
                _answer(listener.accept()[0], head.encode() + body)
    except Exception as error:
        _log.warning("YARN's page has no link to the dashboard: %s", error)


def _answer(connection: socket.socket, response: bytes) -> None:
    with connection:
        connection.settimeout(_PATIENCE_S)
        request = b""
        try:
            # Closing with some of it unread would reset the connection.
            while b"\r\n\r\n" not in request and len(request) < _MAX_REQUEST_BYTES:
                if not (piece := connection.recv(4096)):
                    return
                request += piece
            connection.sendall(response)
        except OSError:
            pass
