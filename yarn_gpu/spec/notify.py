"""A spec's `notify` section, and the forms of address and URL that it accepts."""

import re
from typing import Annotated, NamedTuple
from urllib.parse import unquote

import msgspec

from yarn_gpu.base.yamlfile.fields import BadKeyError, Key
from yarn_gpu.spec.checks import CONTROL, check_count, check_fields

STATES = ("SUCCEEDED", "FAILED", "CANCELLED", "SUSPENDED")
_MAX_EMAILS = 10
_MAX_URL_CHARS = 2048
# This leaves out quotes, comments and the routing characters % and !, which servers interpret.
_EMAIL = re.compile(r"[\w+'=-]+(\.[\w+'=-]+)*@[a-z0-9-]+(\.[a-z0-9-]+)*", re.ASCII | re.IGNORECASE)
# This is narrower than any URL parser's grammar, so that all of them read a match in the same way.
_URL = re.compile(
    r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?"
    r"(/[\w.~%!$&'()*+,;=:@/-]*)?(\?[\w.~%!$&'()*+,;=:@/?\[\]-]*)?",
    re.ASCII | re.IGNORECASE,
)
_DOTS = re.compile(r"/[.\s]+(/|;|\?|#|$)|\\")


class Url(NamedTuple):
    """A webhook's URL. The origin is in lower case, and names no default port."""

    origin: str
    path: str
    query: str

    def is_under(self, prefix: "Url") -> bool:
        folder = prefix.path.removesuffix("/") + "/"
        return self.origin == prefix.origin and f"{self.path}/".startswith(folder)

    @property
    def hidden(self) -> str:
        """What is shown in place of the URL, whose path is often its password."""
        return f"{self.origin}/***"


def parse_url(key: str, text: str) -> Url:
    """The messages do not quote the URL, because it is a secret."""
    match = _URL.fullmatch(text) if len(text) <= _MAX_URL_CHARS else None
    if not match or not 0 < int(match[3] or 1) <= 65535:
        raise BadKeyError(
            key,
            f"must be https://HOST/PATH in up to {_MAX_URL_CHARS} characters, with no user and no "
            "#; percent-encode spaces and letters beyond ASCII",
        )
    scheme, path = match[1].lower(), match[4] or "/"
    # A server may decode the path, even twice, before it resolves the dots.
    decoded = path
    while decoded != (decoded := unquote(decoded)):
        pass
    if _DOTS.search(decoded) or CONTROL.search(decoded) or "\ufffd" in decoded:
        raise BadKeyError(key, "must not have . or .. as a part of its path, a backslash or binary")
    usual = 443 if scheme == "https" else 80
    port = "" if int(match[3] or usual) == usual else f":{int(match[3])}"
    return Url(f"{scheme}://{match[2].lower()}{port}", path, match[5] or "")


def check_email(key: str, address: str) -> None:
    if len(address) > 254 or not _EMAIL.fullmatch(address):
        problem = "is not one plain address such as me@example.com; for several, write a list"
        raise BadKeyError(key, f"{address[:200]!r} {problem}")


class Notify(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Says who is told when a job ends or is suspended, as docs/notify.md describes."""

    on: Annotated[
        str | tuple[str, ...],
        Key("Any of SUCCEEDED, FAILED, CANCELLED and SUSPENDED. Default: all."),
    ] = STATES
    email: Annotated[str | tuple[str, ...], Key("One address, or a list of them.")] = ()
    webhook: Annotated[str | None, Key("A URL that gets a POST of JSON.")] = None

    def __post_init__(self) -> None:
        check_fields(self)
        states, emails = (state.upper() for state in _as_tuple(self.on)), _as_tuple(self.email)
        msgspec.structs.force_setattr(self, "on", tuple(dict.fromkeys(states)))
        msgspec.structs.force_setattr(self, "email", tuple(dict.fromkeys(emails)))
        if not self.on or not set(self.on) <= set(STATES):
            raise BadKeyError("on", f"must list one or more of {', '.join(STATES)}")
        check_count("email", self.email, "addresses", _MAX_EMAILS)
        for address in self.email:
            check_email("email", address)
        if self.webhook is not None:
            parse_url("webhook", self.webhook)
        elif not self.email:
            raise BadKeyError("", "names nobody to tell; add email or webhook, or remove it")


def _as_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value
