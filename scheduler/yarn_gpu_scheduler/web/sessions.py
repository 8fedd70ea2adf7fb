"""Login links and browsers' sessions. They are kept only in memory, so a restart ends them all.

A session has two secrets. Scripts cannot read the cookie, but browsers send it to every port of
the host. The key stays with the page's own origin, and so also stops forged requests.
"""

import asyncio
import contextlib
import hashlib
import hmac
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.access.authentication import Caller

LINK_S = 300
SESSION_S = 12 * 3600
# A user may have this many links, and as many sessions. One more ends their oldest.
MAX_PER_USER = 20


@dataclass(eq=False)
class Login:
    """A caller's right to use the dashboard until `end_s`."""

    caller: Caller
    end_s: float


@dataclass(eq=False)
class Session(Login):
    """A browser that is signed in."""

    key: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    # Each watcher is called if the session is ended early.
    watchers: set[Callable[[], None]] = field(default_factory=set)

    def has_key(self, key: str) -> bool:
        return hmac.compare_digest(_hash(key), _hash(self.key))

    @contextlib.asynccontextmanager
    async def until_ended(self) -> AsyncIterator[None]:
        """Interrupt the block when the session ends."""
        limit, watchers = asyncio.timeout(self.end_s - time.time()), self.watchers

        def ended() -> None:
            if not limit.expired():
                limit.reschedule(0)

        try:
            async with limit:
                watchers.add(ended)
                yield
        except TimeoutError:
            raise signed_out() from None
        finally:
            watchers.discard(ended)


def signed_out() -> YarnGpuError:
    return YarnGpuError("You are not signed in.", reason="UNAUTHENTICATED")


_Login = TypeVar("_Login", bound=Login)


class _Logins(Generic[_Login]):
    """Keeps logins by the hash of their secret."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._by_hash: dict[bytes, _Login] = {}

    def add(self, new: _Login) -> str:
        """Store a login, and return its secret."""
        own = [key for key, each in self._by_hash.items() if each.caller.name == new.caller.name]
        over = [key for key, each in self._by_hash.items() if each.end_s <= self._clock()]
        for key in (*over, *own[: 1 - MAX_PER_USER]):
            self._drop(key)
        secret = secrets.token_urlsafe(32)
        self._by_hash[_hash(secret)] = new
        return secret

    def get(self, secret: str) -> _Login | None:
        found = self._by_hash.get(_hash(secret))
        return found if found and self._clock() < found.end_s else None

    def remove(self, secret: str) -> None:
        self._drop(_hash(secret))

    def _drop(self, key: bytes) -> None:
        if isinstance(dropped := self._by_hash.pop(key, None), Session):
            for watcher in list(dropped.watchers):
                watcher()


class Sessions:
    """Exchanges a one-time login link for a session, and finds the session of a request."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._links = _Logins[Login](clock)
        self._sessions = _Logins[Session](clock)

    def new_link(self, caller: Caller) -> str:
        """Make a login link, and return its secret."""
        return self._links.add(Login(caller, self._clock() + LINK_S))

    def sign_in(self, code: str) -> tuple[Session, str]:
        """Use up a link, and return the new session and its cookie."""
        if (link := self._links.get(code)) is None:
            raise YarnGpuError(
                f"This link has been used, or is over {LINK_S // 60} minutes old.",
                reason="UNAUTHENTICATED",
            )
        self._links.remove(code)
        session = Session(link.caller, self._clock() + SESSION_S)
        return session, self._sessions.add(session)

    def find(self, cookie: str, key: str) -> Session | None:
        session = self._sessions.get(cookie)
        return session if session and session.has_key(key) else None

    def of_cookie(self, cookie: str) -> Session | None:
        """Find a session without its key. This is for downloads, whose links have a secret."""
        return self._sessions.get(cookie)

    def replace(self, cookie: str, new: Session) -> None:
        """End a browser's earlier session. If the user is the same, its downloads go on."""
        if (old := self._sessions.get(cookie)) and old.caller.name == new.caller.name:
            new.watchers, old.watchers = old.watchers, set()
        self.sign_out(cookie)

    def sign_out(self, cookie: str) -> None:
        self._sessions.remove(cookie)


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
