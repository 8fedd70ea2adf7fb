"""The `dashboard` section of the scheduler's configuration. docs/operating.md explains each key."""

import re

import msgspec

from yarn_gpu.base.yamlfile import BadKeyError
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.rpc.endpoint import split_address

_ORIGIN = re.compile(r"https?://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?/?", re.I)


class Dashboard(msgspec.Struct, frozen=True, kw_only=True):
    enabled: bool = True
    # If the API stays on this machine, the default is a free port on loopback. Otherwise no port
    # opens by default.
    listen: str | None = None
    # The address that browsers open, if a proxy stands in between.
    url: str | None = None

    def __post_init__(self) -> None:
        if self.listen is not None:
            try:
                split_address(self.listen)
            except BadInputError:
                raise BadKeyError("listen", "must be HOST:PORT. Try 0.0.0.0:7392.") from None
        if self.url is not None:
            if not (match := _ORIGIN.fullmatch(self.url)) or int(match["port"] or 0) > 65535:
                raise BadKeyError("url", "must be https://HOST or https://HOST:PORT, with no path.")
            if self.listen is None:
                raise BadKeyError("url", "needs listen beside it.")
