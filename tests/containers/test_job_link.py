"""The page through which YARN links to the dashboard."""

import queue
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from yarn_gpu.containers.job_link import offer_link


def test_it_sends_the_browser_on_while_another_connection_idles():
    pages = queue.Queue()
    offer_link('https://dashboard.invalid/?a=1&b="2"', lambda _id, url, _name: pages.put(url))
    address = urlsplit(pages.get(timeout=30))
    assert address.hostname == "127.0.0.1"
    with (
        socket.create_connection((address.hostname, address.port)),
        closing(HTTPConnection(address.netloc, timeout=30)) as connection,
    ):
        connection.request("GET", "/")
        response = connection.getresponse()
        assert response.status == 200
        assert b'url=https://dashboard.invalid/?a=1&amp;b=&quot;2&quot;"' in response.read()
