"""Gives the application's page in YARN a link to the job's page in the dashboard.

skein links only to pages that it proxies, and YARN's own proxy follows redirects itself. So the
master serves, on loopback, one page that sends the browser on.
"""

import html
import logging
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

JOB_PAGE_VARIABLE = "YARN_GPU_JOB_PAGE"

_log = logging.getLogger(__name__)


def offer_link(url: str, add_page: Callable[[str, str, str], object]) -> None:
    """Add the link in the background, since a gang must neither wait for it nor fail with it."""
    if url:
        threading.Thread(target=_serve, args=(url, add_page), daemon=True).start()


def _serve(url: str, add_page: Callable[[str, str, str], object]) -> None:
    safe = html.escape(url)
    page = (
        f'<!doctype html><title>yarn-gpu</title><meta http-equiv="refresh" content="0; url={safe}">'
        f'<a href="{safe}">{safe}</a>\n'
    ).encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 2

        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            """Visits do not belong in the master's log."""

    try:
        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            add_page("job", f"http://127.0.0.1:{server.server_port}", "Job in yarn-gpu")
            server.serve_forever(poll_interval=3600)
    except Exception as error:
        _log.warning("YARN's page has no link to the dashboard: %s", error)
