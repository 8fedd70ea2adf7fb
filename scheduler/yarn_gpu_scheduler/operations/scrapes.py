"""Serves /metrics. prometheus-client's own server lets any caller keep a thread for ever."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import join_address, split_address

_log = logging.getLogger(__name__)
# aiohttp would log a traceback for each malformed request, and anyone can send those.
_http_log = logging.getLogger(f"{__name__}.http")
_http_log.disabled = True
_MAX_CALLERS = 32
_TIMEOUT_S = 10
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _LimitedServer(web.Server):
    """Limits the number and the age of connections, since callers need no credentials."""

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        timeout_s = _TIMEOUT_S if len(self.connections) <= _MAX_CALLERS else 0
        asyncio.get_running_loop().call_later(timeout_s, transport.abort)


async def serve_metrics(address: str, render: Callable[[], bytes]) -> asyncio.Server:
    async def answer(request: web.BaseRequest) -> web.Response:
        response = web.Response(status=404, text="There is only GET /metrics.\n")
        if (request.method, request.path) == ("GET", "/metrics"):
            try:
                response = web.Response(body=render(), headers={"Content-Type": _CONTENT_TYPE})
            except Exception:
                _log.exception("Cannot compute the metrics")
                raise
        response.force_close()
        return response

    host, port = split_address(address)
    http = _LimitedServer(answer, access_log=None, logger=_http_log)
    try:
        server = await asyncio.get_running_loop().create_server(http, host, port)
    except (OSError, UnicodeError) as error:
        raise YarnGpuError(
            f"Cannot serve metrics on {address}: {error}. Change monitoring.listen.",
            reason="CANNOT_LISTEN",
        ) from None
    bound = join_address(host, server.sockets[0].getsockname()[1])
    _log.info("Metrics are at http://%s/metrics", bound)
    return server
