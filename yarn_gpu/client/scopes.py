"""Ends calls from outside: at a deadline, or when an asyncio task is cancelled."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator

from yarn_gpu.errors import BadInputError, DeadlineError

# These are the open scopes, with the innermost last.
_open: contextvars.ContextVar[tuple["Scope", ...]] = contextvars.ContextVar("scopes", default=())


class Scope:
    """Tracks the calls that are made within a block, so that any thread can end them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cause: str | None = None
        self._cancels: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            _open.reset(token)

    def end(self, cause: str) -> None:
        with self._lock:
            self._cause = cause
            cancels = list(self._cancels)
        for cancel in cancels:
            cancel()

    def check(self) -> None:
        if self._cause is not None:
            raise DeadlineError(self._cause) from None

    @contextlib.contextmanager
    def holding(self, cancel: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._cancels.append(cancel)
            ended = self._cause is not None
        try:
            if ended:
                cancel()
                self.check()
            yield
        finally:
            with self._lock:
                self._cancels.remove(cancel)


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Clients' calls within the block, retries included, raise `DeadlineError` after `seconds`."""
    check_seconds("A deadline", seconds)
    scope, cause = Scope(), f"The deadline of {seconds:g} s has passed."
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), scope.end, [cause])
    timer.daemon = True
    timer.start()
    try:
        if seconds == 0:
            scope.end(cause)
        with scope.entered():
            yield
    finally:
        timer.cancel()


def check_seconds(subject: str, seconds: float) -> None:
    if not seconds >= 0:
        raise BadInputError(f"{subject} must be 0 seconds or more, not {seconds}.")


def any_open() -> bool:
    return bool(_open.get())


def check() -> None:
    """Raise if the caller no longer wants an answer."""
    for scope in _open.get():
        scope.check()


@contextlib.contextmanager
def cancelling(cancel: Callable[[], object]) -> Iterator[None]:
    """If a scope ends during the block, call `cancel` and raise the scope's `DeadlineError`."""
    with contextlib.ExitStack() as stack:
        for scope in _open.get():
            stack.enter_context(scope.holding(cancel))
        try:
            yield
        except Exception:
            check()
            raise
