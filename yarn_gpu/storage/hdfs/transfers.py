"""Reading and writing a file's content through WebHDFS.

The NameNode sends each transfer to one DataNode. That one runs Hadoop's own client, which finds its
way around other DataNodes that fail. What is left for us is to avoid a first DataNode that fails,
since the NameNode offers a dead one for ten minutes.
"""

import contextlib
import http.client
import io
import itertools
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from yarn_gpu.storage.hdfs.errors import (
    NoAnswerError,
    NoDataNodeError,
    NoNameNodeError,
    SlowCloseError,
    outage,
)
from yarn_gpu.storage.hdfs.webhdfs import WebHdfs
from yarn_gpu.storage.store import CorruptFileError, OutageError

# Hadoop's client waits for a DataNode that hangs for 60 s, and for 5 s more for each replica.
LONG_TIMEOUT_S = 150.0
# The timeout of each try in turn. A new try often gets other DataNodes, so the first ones give up
# early. The last outlasts Hadoop's own wait.
TIMEOUTS_S = (5.0, 5.0, 5.0, 10.0, 20.0, LONG_TIMEOUT_S)
# A healthy DataNode accepts a request at once.
_MAX_GREETING_S = 20.0
# How long to wait for a DataNode's reply before each look at the file that it is closing.
_CLOSE_WAITS_S = (0.02, 0.04, 0.08)
_AVOID_S = 300.0
_MAX_OFFERS = 8
_MAX_EXCLUDED = 50
# A DataNode reads ahead of what it has sent, so a bad block may lie this far beyond a failure.
_READ_AHEAD_BYTES = 1 << 20

# When each DataNode last failed, by its web server's URL.
_failed_at_s: dict[str, float] = {}


def upload(
    hdfs: WebHdfs,
    path: PurePosixPath,
    mode: int,
    pieces: Iterable[bytes],
    timeout_s: float,
    has_full_size: Callable[[], bool] | None = None,
) -> None:
    """Create a file of a new name in a folder that exists. An error may leave a part of it.

    A caller that can cheaply try again passes `has_full_size`, which asks the NameNode about the
    file. It may then get SlowCloseError.
    """
    options = {"permission": f"{mode:o}", "createparent": "false", "overwrite": "false"}
    server, target = _choose_datanode(hdfs, "PUT", "CREATE", path, **options)
    connection = hdfs.connection(server, min(timeout_s, _MAX_GREETING_S))
    with contextlib.closing(connection):
        try:
            with hdfs.talking_to(server):
                _begin_upload(connection, target)
        except NoAnswerError:
            _failed_at_s[server] = time.monotonic()
            raise
        connection.sock.settimeout(timeout_s)
        for piece in itertools.chain(pieces, [b""]):
            with hdfs.talking_to(server):
                if not _send(connection, piece):
                    break
        if has_full_size and _closes_slowly(connection.sock, has_full_size):
            raise SlowCloseError(f"{server} is slow to close {path}")
        with hdfs.talking_to(server), connection.getresponse() as reply:
            body = reply.read()
    if reply.status != 201:
        error = hdfs.error_in(server, reply.status, body)
        # The name is new, so the DataNode has met its own file while it repeated a request.
        raise outage(hdfs.url, str(error)) if isinstance(error, FileExistsError) else error


def _begin_upload(connection: http.client.HTTPConnection, target: str) -> None:
    """Wait for the DataNode's go-ahead, so that one that hangs is found before data is spent."""
    connection.putrequest("PUT", target)
    connection.putheader("Content-Type", "application/octet-stream")
    connection.putheader("Transfer-Encoding", "chunked")
    connection.putheader("Expect", "100-continue")
    connection.endheaders()
    # The read is unbuffered, or it could swallow the reply that follows.
    with connection.sock.makefile("rb", buffering=0) as lines:
        status = lines.readline(200)
        if status.split()[1:2] != [b"100"]:
            raise ConnectionError(f"it answered {status.decode(errors='replace').strip()!r}")
        while lines.readline(200).strip():
            pass


def _send(connection: http.client.HTTPConnection, piece: bytes) -> bool:
    """An empty piece ends the file. False if the DataNode has hung up; its reply may say why."""
    try:
        connection.sock.sendall(b"%x\r\n%b\r\n" % (len(piece), piece))
    except TimeoutError:
        raise
    except OSError:
        return False
    return True


def _closes_slowly(connection: socket.socket, has_full_size: Callable[[], bool]) -> bool:
    """Whether the DataNode has asked the NameNode to close the file, and been told to ask again.

    That happens whenever the request overtakes the report of the file's last block. The DataNode
    then sleeps for 0.4 s, which WebHDFS has no option to shorten. The NameNode shows the file's
    size from the first request on, but may lose it until the file is closed.
    """
    with selectors.DefaultSelector() as reply:
        reply.register(connection, selectors.EVENT_READ)
        for wait_s in _CLOSE_WAITS_S:
            if reply.select(wait_s):
                break
            if has_full_size():
                return not reply.select(_CLOSE_WAITS_S[0])
    return False


class Download(io.RawIOBase):
    """A file's content. If a DataNode fails, another one goes on from the same byte."""

    def __init__(self, hdfs: WebHdfs, path: PurePosixPath, start: int, end: int | None) -> None:
        """An `end` of None is the end of the file."""
        self._hdfs = hdfs
        self._path = path
        self._reply: http.client.HTTPResponse | None = None
        self._server = ""
        self._offset = start
        self._asked_end = end
        self._end = end
        self._failures = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """With an empty buffer it only opens the file."""
        tries_left = len(TIMEOUTS_S)
        while self._offset != self._end:
            try:
                return self._receive(buffer)
            except NoNameNodeError:
                raise
            except OutageError as error:
                self._hang_up()
                self._check_not_corrupt()
                if not isinstance(error, NoAnswerError):
                    raise
                _failed_at_s[self._server] = time.monotonic()
                self._failures += 1
                if not (tries_left := tries_left - 1):
                    raise
        return 0

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _receive(self, buffer: Any) -> int:
        reply = self._reply or self._open()
        if not len(buffer) or self._offset == self._end:
            return 0
        with self._hdfs.talking_to(self._server):
            # Unlike readinto, this loses nothing that arrived before a timeout.
            if not (piece := reply.read1(len(buffer))):
                raise ConnectionError("it hung up before the end of the file")
        buffer[: len(piece)] = piece
        self._offset += len(piece)
        return len(piece)

    def _open(self) -> http.client.HTTPResponse:
        hdfs, span = self._hdfs, {"offset": str(self._offset)}
        if self._asked_end is not None:
            span["length"] = str(self._asked_end - self._offset)
        self._server, target = _choose_datanode(hdfs, "GET", "OPEN", self._path, **span)
        timeout_s = TIMEOUTS_S[min(self._failures, len(TIMEOUTS_S) - 1)]
        connection = hdfs.connection(self._server, timeout_s)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            with hdfs.talking_to(self._server):
                # The reply then owns the socket.
                connection.request("GET", target, headers={"Connection": "close"})
                reply = on_failure.enter_context(connection.getresponse())
                body = b"" if reply.status == 200 else reply.read()
            if reply.status != 200 or reply.length is None:
                raise hdfs.error_in(self._server, reply.status, body)
            if self._end not in (None, self._offset + reply.length):
                raise outage(hdfs.url, f"{self._path} was replaced while it was read")
            on_failure.pop_all()
        self._reply, self._end = reply, self._offset + reply.length
        return reply

    def _check_not_corrupt(self) -> None:
        """A DataNode that finds no good replica stalls or hangs up, just like one that is failing.

        It reports each bad replica to the NameNode, though.
        """
        span = {"offset": str(self._offset), "length": str(_READ_AHEAD_BYTES)}
        try:
            reply = self._hdfs.call("GET", "GET_BLOCK_LOCATIONS", self._path, **span)
        except OSError:
            # The read's own error says more.
            return
        blocks = reply["LocatedBlocks"]["locatedBlocks"]
        # A block with no replica in sight may be on DataNodes that will come back.
        if any(block["isCorrupt"] and block["locations"] for block in blocks):
            url = f"{self._hdfs.url}{self._path}"
            raise CorruptFileError(f"every replica of a block of {url} fails HDFS's checksum")

    def _hang_up(self) -> None:
        if self._reply:
            self._reply.close()
        self._reply = None


def _choose_datanode(
    hdfs: WebHdfs, method: str, operation: str, path: PurePosixPath, **options: str
) -> tuple[str, str]:
    """A DataNode's web server, and what to ask of it. One that failed lately is the last resort."""
    recent_s = time.monotonic() - _AVOID_S
    failed = {server: at_s for server, at_s in _failed_at_s.copy().items() if at_s > recent_s}
    excluded = _addresses(sorted(failed, key=failed.__getitem__)[-_MAX_EXCLUDED:])
    offers = {}
    # The NameNode excludes by IP address, which does not tell DataNodes on one host apart.
    for _ in range(_MAX_OFFERS):
        exclusion = {"excludedatanodes": excluded} if excluded else {}
        try:
            url = urlsplit(hdfs.datanode_for(method, operation, path, **options, **exclusion))
        except NoDataNodeError:
            if not excluded:
                raise
            excluded = ""
            continue
        server = f"{url.scheme}://{url.netloc}"
        offers[server] = f"{url.path}?{url.query}"
        if server not in failed:
            break
    server = min(offers, key=lambda offer: failed.get(offer, recent_s))
    return server, offers[server]


def _addresses(servers: Iterable[str]) -> str:
    found = set()
    for server in servers:
        with contextlib.suppress(OSError):
            found.add(socket.gethostbyname(urlsplit(server).hostname or ""))
    return ",".join(sorted(found))
