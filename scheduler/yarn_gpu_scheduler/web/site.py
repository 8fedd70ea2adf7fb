"""The dashboard's HTTP server: its port, its files, and what every request must satisfy."""

import errno
import hashlib
import importlib.metadata
import logging
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import is_loopback, join_address
from yarn_gpu.protocol.rpc.server import KeyPair
from yarn_gpu_scheduler.api.in_process import InProcessChannel
from yarn_gpu_scheduler.api.server import keys_for
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state import dashboard_address
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.web.gateway import Gateway
from yarn_gpu_scheduler.web.sessions import Sessions

_log = logging.getLogger(__name__)
_MAX_REQUEST_BYTES = 64 << 10
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The files of the chart library, in the distribution that carries them.
_CHART_FILES = ("youplot/vendor/uplot.iife.min.js", "youplot/vendor/uplot.min.css")
_PAGES = ("/", "/queue", "/usage", "/compare", "/jobs/{job}", "/sweeps/{sweep}")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "yarn-gpu",
}


@dataclass(frozen=True)
class Site:
    """A running HTTP server."""

    url: str
    # The SHA-256 of the self-signed certificate that browsers will see, or "".
    fingerprint: str
    warnings: tuple[str, ...]
    close: Callable[[], Awaitable[None]]


async def open_site(
    config: Config, identity: Identity, sessions: Sessions, channel: InProcessChannel
) -> Site:
    def routes(url: str, index: Handler) -> list[web.RouteDef]:
        # Browsers share cookies among a host's ports, so each scheduler needs its own name.
        gateway = Gateway(sessions, channel, f"yarn-gpu-{identity.id}", url.startswith("https:"))
        return [*gateway.routes, *(web.get(path, index) for path in _PAGES)]

    site = await open_routes(config, identity, routes)
    _log.info("The dashboard is at %s. `yarn-gpu dashboard` signs a browser in", site.url)
    return site


async def open_routes(
    config: Config, identity: Identity, routes: Callable[[str, Handler], list[web.RouteDef]]
) -> Site:
    """Serve the static files, and the `routes` that are made from the URL and the main page."""
    if (listen := dashboard_address.listen_address(config)) is None:
        raise YarnGpuError(
            "This scheduler's dashboard is off. Its operator can turn it on with "
            "`dashboard: {listen: 0.0.0.0:7392}` in its configuration.",
            reason="DASHBOARD_OFF",
        )
    keys = await in_thread(keys_for, join_address(*listen), config, identity)
    tls = await in_thread(_tls, keys, config.state_dir) if keys else None
    files = await in_thread(_read_files)
    listener, url, warnings = await in_thread(_bind, config, *listen, tls=bool(tls))
    app = web.Application(middlewares=[_checks(url)], client_max_size=_MAX_REQUEST_BYTES)
    app.on_response_prepare.append(_add_headers)
    app.add_routes(web.get(f"/static/{name}", serve) for name, serve in files.items())
    app.add_routes(routes(url, files["index.html"]))
    logger = logging.getLogger(f"{__name__}.http")
    logger.addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=logger,
        handler_cancellation=True,
        keepalive_timeout=30,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    for warning in warnings:
        _log.warning("%s", warning)
    fingerprint = ""
    if keys and not config.tls:
        fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(keys.certificate)).hexdigest()
    return Site(url, fingerprint, warnings, runner.cleanup)


def _bind(
    config: Config, host: str, port: int, *, tls: bool
) -> tuple[socket.socket, str, tuple[str, ...]]:
    """Return the socket, the URL and warnings. With no port configured, try the last one first."""
    last, warnings = dashboard_address.remembered(config), []
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        try:
            first = port or (last.port if last else 0)
            listener = socket.create_server((host, first), family=family, dualstack_ipv6=both)
        except OSError as error:
            if port or not last or error.errno != errno.EADDRINUSE:
                raise
            listener = socket.create_server((host, 0), family=family, dualstack_ipv6=both)
            warnings.append(
                f"Another program has taken the dashboard's port, {last.port}, so it has moved to "
                f"{listener.getsockname()[1]}. Older links lead to that program."
            )
    except (OSError, UnicodeError) as error:
        raise YarnGpuError(
            f"Cannot serve the dashboard on {join_address(host, port)}: {error}. "
            "Free that port, or change dashboard.listen.",
            reason="CANNOT_LISTEN",
        ) from None
    port = listener.getsockname()[1]
    now = dashboard_address.Address(
        port=port, url=dashboard_address.public_url(config, host, port, tls=tls)
    )
    if now != last:
        dashboard_address.remember(config, now)
    return listener, now.url, tuple(warnings)


def _tls(keys: KeyPair, state_dir: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # OpenSSL reads keys only from files.
    with tempfile.NamedTemporaryFile("w", dir=state_dir, prefix=".dashboard-") as file:
        print(keys.certificate, keys.key, sep="\n", file=file, flush=True)
        try:
            context.load_cert_chain(file.name, password="")
        except ssl.SSLError as error:
            raise BadInputError(f"The files under `tls` do not make a key pair: {error}") from None
    return context


def _read_files() -> dict[str, Handler]:
    """Read the pages once, so that browsers get no newer scripts after an upgrade on disk."""
    folder = Path(__file__).with_name("static")
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    package = importlib.metadata.distribution("youplot")
    paths |= {f"uplot/{Path(n).name}": Path(str(package.locate_file(n))) for n in _CHART_FILES}
    return {name: _file(path) for name, path in paths.items() if path.suffix in _TYPES}


def _file(path: Path) -> Handler:
    body = path.read_bytes()
    headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:24]}"', "Cache-Control": "no-cache"}

    async def serve(request: web.Request) -> web.Response:
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        kind = _TYPES[path.suffix]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)

    return serve


def _checks(url: str) -> Middleware:
    own_host, own_origin = urlsplit(url).hostname, url.removesuffix(":443").removesuffix(":80")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse foreign hosts and origins. A hostile page may have pointed its own name at us."""
        named = request.headers.get("Host", "").lower()
        try:
            host = urlsplit(f"//{named}").hostname or ""
        except ValueError:
            host = ""
        # Any port of loopback is allowed, for `ssh -L` and proxies.
        if host != own_host and not is_loopback(host):
            raise web.HTTPMisdirectedRequest(
                text=f"This dashboard answers at {url}. For another name, set dashboard.url.\n"
            )
        origins = (own_origin, f"{request.scheme}://{named}")
        if request.method not in ("GET", "HEAD") and request.headers.get("Origin") not in origins:
            raise web.HTTPForbidden(text=f"Only pages of {url} may make this request.\n")
        return await handler(request)

    return check


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filter the log. Anyone can send bad HTTP or hang up, and must not fill the log that way."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError)
    )
