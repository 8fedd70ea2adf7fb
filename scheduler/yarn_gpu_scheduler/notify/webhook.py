"""Sends a notice to a webhook."""

import re

import aiohttp
import msgspec
from yarl import URL

from yarn_gpu.spec.notify import parse_url
from yarn_gpu_scheduler.notify import wording
from yarn_gpu_scheduler.notify.failures import TIMEOUT_S, DeliveryError, cause_of
from yarn_gpu_scheduler.state.notices import Notice

FORMAT = 1
# Chat services read `text` as markup, each in its own way. Other names are left out of it.
_PLAIN_NAME = re.compile(r"[\w .,=+-]+")


async def post(notice: Notice, page: str) -> None:
    content = notice.content
    name = f"`{content.name}`" if _PLAIN_NAME.fullmatch(content.name) else ""
    text = f"{wording.headline(content, name)} {page}".rstrip()
    fields = {"format": FORMAT, "id": notice.id, **msgspec.structs.asdict(content)}
    fields |= {"url": page, "text": text}
    # With `encoded`, the request has exactly the path that was compared with the operator's list.
    url = URL("".join(parse_url("", notice.receiver)), encoded=True)
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as http,
            http.post(url, json=fields, allow_redirects=False) as reply,
        ):
            status = reply.status
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, aiohttp.ClientConnectorError) else None
        raise DeliveryError(cause_of(cause or error)) from None
    if 300 <= status < 400:
        raise DeliveryError(f"it answered {status}, and redirects are not followed", is_final=True)
    if not 200 <= status < 300:
        raise DeliveryError(f"it answered {status}")
