"""The configuration's `notify` section: where the scheduler may send jobs' notices."""

from typing import Literal

import msgspec

from yarn_gpu.base.yamlfile import BadKeyError
from yarn_gpu.errors import BadInputError
from yarn_gpu.protocol.rpc.endpoint import is_loopback, split_address
from yarn_gpu.spec.notify import check_email, parse_url


class Mail(msgspec.Struct, frozen=True, kw_only=True):
    server: str
    sender: str
    # The default is none for a server on loopback, implicit on port 465, and otherwise starttls.
    tls: Literal["starttls", "implicit", "none"] | None = None
    user: str | None = None
    password_file: str | None = None
    # If this is not empty, mail goes only to addresses in these domains.
    domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            host, port = split_address(self.server)
        except BadInputError:
            raise BadKeyError("server", "must be HOST:PORT. Try smtp.example.com:587.") from None
        check_email("sender", self.sender)
        if self.tls is None:
            usual = "implicit" if port == 465 else "none" if is_loopback(host) else "starttls"
            msgspec.structs.force_setattr(self, "tls", usual)
        if bool(self.user) != bool(self.password_file):
            key = "user" if self.user else "password_file"
            raise BadKeyError(key, "a login needs both user and password_file.")
        if self.user and self.tls == "none" and not is_loopback(host):
            raise BadKeyError("tls", "cannot be none, which would send the password in the clear.")


class Notify(msgspec.Struct, frozen=True, kw_only=True):
    mail: Mail | None = None
    # A job's webhook must be one of these URLs, or below one.
    webhooks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for index, url in enumerate(self.webhooks):
            if parse_url(key := f"webhooks[{index}]", url).query or "*" in url:
                raise BadKeyError(key, "must be the start of a URL, with no ? and no wildcard.")
