"""What a standby shows in place of the dashboard."""

from collections.abc import Callable
from html import escape

from aiohttp import web

from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state.failover_status import FailoverStatus
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.web.site import Site, open_routes

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <title>Standby · yarn-gpu</title>
  <link rel="icon" href="/static/icon.svg">
  <script src="/static/theme.js"></script>
  <link rel="stylesheet" href="/static/styles/base.css">
</head>
<body>
  <main>
    <section class="card lone">
      <img src="/static/icon.svg" alt="" width="40" height="40">
      <h1>Standby</h1>
      <p>{message}</p>
      {link}
      <p class="muted">If this scheduler takes over, its dashboard appears here.</p>
    </section>
  </main>
</body>
</html>
"""


async def open_standby_page(
    config: Config, identity: Identity, status: Callable[[], FailoverStatus]
) -> Site:
    def routes(own_url: str, _index: object) -> list[web.RouteDef]:
        async def show(request: web.Request) -> web.Response:
            now, link = status(), ""
            if now.active and now.active.dashboard_url not in ("", own_url):
                url = escape(now.active.dashboard_url + request.rel_url.raw_path_qs)
                link = f'<p><a href="{url}">Open this page on the active scheduler</a></p>'
            page = _PAGE.format(message=escape(now.describe()), link=link)
            # With this status, a proxy tries the other scheduler.
            return web.Response(
                status=503, text=page, content_type="text/html", headers={"Refresh": "10"}
            )

        return [web.route("*", "/{path:.*}", show)]

    return await open_routes(config, identity, routes)
