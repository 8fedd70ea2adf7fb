"""The page through which YARN links to the dashboard."""

import queue
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from yarn_gpu.containers.job_link import JobLink


def test_it_sends_the_browser_to_the_current_job_while_another_connection_idles():
    pages = queue.Queue()
    link = JobLink(
        'https://dashboard.invalid/a&"b"/1-bcdfg', lambda _id, url, _name: pages.put(url)
    )
    link.lead_to("2-hjklm")
    address = urlsplit(pages.get(timeout=30))
    assert address.hostname == "127.0.0.1"
    with (
        socket.create_connection((address.hostname, address.port)),
        closing(HTTPConnection(address.netloc, timeout=30)) as connection,
    ):
        connection.request("GET", "/")
        response = connection.getresponse()
        assert response.status == 200
        assert b'url=https://dashboard.invalid/a&amp;&quot;b&quot;/2-hjklm"' in response.read()
