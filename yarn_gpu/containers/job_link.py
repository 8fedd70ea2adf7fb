"""Gives the application's page in YARN a link to its current job's page in the dashboard.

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


class JobLink:
    """Adds the link in the background, since a gang must neither wait for it nor fail with it."""

    def __init__(self, url: str, add_page: Callable[[str, str, str], object]) -> None:
        """`url` is the page of the job for which the master was launched, or "" for no link."""
        self._url = url
        if url:
            threading.Thread(target=_serve, args=(self._page, add_page), daemon=True).start()

    def lead_to(self, job_id: str) -> None:
        self._url = f"{self._url.rpartition('/')[0]}/{job_id}"

    def _page(self) -> bytes:
        safe = html.escape(self._url)
        return (
            "<!doctype html><title>yarn-gpu</title>"
            f'<meta http-equiv="refresh" content="0; url={safe}"><a href="{safe}">{safe}</a>\n'
        ).encode()


def _serve(current_page: Callable[[], bytes], add_page: Callable[[str, str, str], object]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 2

        def do_GET(self) -> None:
            page = current_page()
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
