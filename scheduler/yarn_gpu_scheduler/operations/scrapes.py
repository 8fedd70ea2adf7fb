"""Serves /metrics. prometheus-client's own server lets any caller keep a thread for ever."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import join_address, split_address

_log = logging.getLogger(__name__)
_MOST_CALLERS = 32
_PATIENCE_S = 10
_MAX_REQUEST_BYTES = 16 << 10


class Scrapes:
    def __init__(self, render: Callable[[], bytes]) -> None:
        self._render = render
        self._callers = 0

    async def listen(self, address: str) -> asyncio.Server:
        host, port = split_address(address)
        try:
            server = await asyncio.start_server(self._serve, host, port, limit=_MAX_REQUEST_BYTES)
        except (OSError, UnicodeError) as error:
            raise YarnGpuError(
                f"Cannot serve metrics on {address}: {error}. Change monitoring.listen.",
                reason="CANNOT_LISTEN",
            ) from None
        bound = join_address(host, server.sockets[0].getsockname()[1])
        _log.info("Metrics are at http://%s/metrics", bound)
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._callers += 1
        try:
            # A cancelled handler, at the scheduler's exit, would have asyncio log a traceback.
            with contextlib.suppress(
                OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError
            ):
                if self._callers <= _MOST_CALLERS:
                    async with asyncio.timeout(_PATIENCE_S):
                        writer.write(self._answer(await reader.readuntil(b"\r\n\r\n")))
                        writer.close()
                        await writer.wait_closed()
        finally:
            self._callers -= 1
            if not writer.transport.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()

    def _answer(self, request: bytes) -> bytes:
        status, body = "404 Not Found", b"There is only GET /metrics.\n"
        if request.startswith((b"GET /metrics ", b"GET /metrics?")):
            status, body = "200 OK", self._render()
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + body
