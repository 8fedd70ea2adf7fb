"""What the state store needs of a database.

Each statement is written once, as SQLite takes it, and postgres_dialect.py translates it. Its
values are given in order, for `?`, or by name, for `:name`. It may also use `greatest`, `least`
and `now_s()`, which is the database's wall clock.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from yarn_gpu_scheduler.state.database.errors import StoreLostError

# The largest integer of both databases. As a LIMIT, it means none.
MAX_INTEGER = 2**63 - 1


class Reader(Protocol):
    """One unchanging view of the database."""

    def stream(self, query: str, *values: object, **named: object) -> Iterator[Any]:
        """Yield the rows, without holding them all in memory."""


class Guard(Protocol):
    """Decides whether this process may still commit."""

    def check(self) -> None:
        """Raise if it may not, as far as can be told without the database."""

    def check_epoch(self) -> None:
        """Raise if it may not. Otherwise nobody takes over until the open transaction ends."""

    def end(self, error: StoreLostError) -> None:
        """Refuse all later commits."""


class Database(ABC):
    """A database that holds one scheduler's state."""

    # Its path or URL, without any password.
    name: str
    # Whether schedulers on other hosts can use it too.
    is_shared: bool
    guard: Guard | None = None
    # The database's wall clock minus this host's monotonic clock, once a lease has measured it.
    clock_lead_s: float | None = None
    # How long before the present lease the last one was renewed, by the database's clock.
    vacant_s = 0.0

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit everything that the block writes, or nothing. An inner one joins the outer."""
        if self._in_transaction():
            yield
            return
        with self._transaction():
            if self.guard:
                self.guard.check_epoch()
            yield
        # A process that was frozen during its commit must not acknowledge that when it wakes.
        if self.guard:
            self.guard.check()

    def write(self, statement: str, *values: object, **named: object) -> None:
        """Write in the open transaction, or else in a new one. A failure may show only later."""
        if self._in_transaction():
            self._write(statement, values, named)
        else:
            with self.transaction():
                self._write(statement, values, named)

    @abstractmethod
    def rows(self, query: str, *values: object, **named: object) -> list[Any]:
        """Read, and see what the open transaction has written."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Reader]:
        """Open a view for a long read. Any thread may call it, and it holds up no write."""

    @abstractmethod
    def unguarded(self, statement: str, *values: object) -> tuple[list[Any], int]:
        """Run one statement at once, with no epoch. Return its rows, and how many it changed."""

    @abstractmethod
    def abort_stale_writers(self) -> None:
        """End the transactions of a scheduler whose lease is over, which may be frozen in one."""

    @abstractmethod
    def format(self) -> int:
        """Return the format of the tables, or 0 if there are none."""

    @abstractmethod
    def set_format(self, number: int) -> None: ...

    @abstractmethod
    def lock_schema(self) -> None:
        """Let nobody else create or upgrade the tables until the open transaction ends."""

    @abstractmethod
    def seal(self, data: bytes) -> bytes:
        """Encrypt a value, if others than the scheduler's account could read the database."""

    @abstractmethod
    def unseal(self, stored: bytes) -> bytes: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _in_transaction(self) -> bool: ...

    @abstractmethod
    def _transaction(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _write(self, statement: str, values: tuple[object, ...], named: dict[str, object]) -> None:
        pass


def storable(value: object) -> object:
    """Spell out a lone surrogate, which neither database can hold."""
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="backslashreplace").decode()
    return value
