"""Serves /metrics and /health. prometheus-client's own server lets a caller keep a thread."""

import asyncio
import logging
from collections.abc import Callable

from aiohttp import web

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import join_address, split_address
from yarn_gpu_scheduler.operations.health import Health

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


async def serve_metrics(
    address: str, health: Health, render: Callable[[], bytes] = bytes
) -> asyncio.Server:
    """Serve `health`, and the metrics from `render`, which only an active scheduler has."""

    async def answer(request: web.BaseRequest) -> web.Response:
        response = web.Response(status=404, text="There are only GET /metrics and /health.\n")
        if request.method in ("GET", "HEAD") and request.path == "/health":
            report = health.report()
            response = web.json_response(report, status=200 if report["role"] == "active" else 503)
        if (request.method, request.path) == ("GET", "/metrics"):
            try:
                body = health.render() + render()
                response = web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})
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
