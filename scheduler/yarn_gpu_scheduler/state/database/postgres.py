"""The shared database: the schema `yarn_gpu` in a PostgreSQL database."""

import contextlib
import select
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.abc import RV, Buffer, PQGen
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError, damaged
from yarn_gpu_scheduler.state.database.key import StateKey
from yarn_gpu_scheduler.state.database.postgres_dialect import from_stored, to_stored, translate
from yarn_gpu_scheduler.state.database.schema import TABLES, check_format

# Besides these, the event loop and the lease take a connection each.
_MAX_THREADS = 8
_LONG_TIMEOUT_S = 300
_STREAMED_ROWS = 1000
# A write waits for the next read or the commit, unless it is large or many wait already.
_MAX_UNSENT = 500
_MAX_UNSENT_BYTES = 64 << 10
# The URL may override these.
_DEFAULTS = {
    "application_name": "yarn-gpu",
    "connect_timeout": "3",
    "keepalives_idle": "30",
    "target_session_attrs": "read-write",
}
# The planner has no statistics of a young table, and would keep a plan that scans all of it.
_SETTINGS = """
    SET search_path = yarn_gpu;
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off;
    SET extra_float_digits = 3;
    SET statement_timeout = {long_ms};
    SET idle_in_transaction_session_timeout = {short_ms};
    SELECT set_config(name, 'off', false) FROM pg_settings WHERE name = 'jit';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') != 'remote_apply'
"""
# Only the check of the epoch takes this kind of lock.
_ABORT_STALE_WRITERS = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid), lease
    WHERE datname = current_database() AND usename = current_user
    AND relation = 'lease'::regclass AND mode = 'RowShareLock'
    AND abs(now_s() - renewed_s) >= length_s
"""
_Bound = tuple[str, list[object]]


class PostgresDatabase(Database):
    """The state in PostgreSQL. Each thread has its own transaction, and every call times out."""

    is_shared = True

    def __init__(self, url: str, key: StateKey, timeout_s: float) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # Its message quotes the URL.
            raise BadInputError(
                "state_url is not a URL that PostgreSQL's library can read. Check the names after "
                "its `?`, and write a `%` in a password as %25."
            ) from None
        self._parameters: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        address = ":".join(str(given[part]) for part in ("host", "port") if given.get(part))
        self.name = f"postgresql://{address}/{given.get('dbname', '')}"
        self._key, self._timeout_s = key, timeout_s
        self._idle: list[_Connection] = []
        self._permits = threading.BoundedSemaphore(_MAX_THREADS)
        self._thread = _OfThread()
        try:
            self._check()
        except BaseException:
            self.close()
            raise

    def rows(self, query: str, *values: object, **named: object) -> list[Any]:
        with self._failures(ends_term=True):
            if connection := self._thread.transaction:
                return connection.run(_bind(query, values, named)).fetchall()
            with self._connection_permit(), self._connection() as connection:
                return connection.run(_bind(query, values, named)).fetchall()

    @contextlib.contextmanager
    def reading(self) -> Iterator["_Connection"]:
        with (
            self._failures(ends_term=False),
            self._connection_permit(),
            self._connection() as connection,
        ):
            connection.timeout_s = _LONG_TIMEOUT_S
            connection.execute(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL enable_seqscan = on; "
                f"SET LOCAL idle_in_transaction_session_timeout = {1000 * _LONG_TIMEOUT_S}; "
                "SET LOCAL cursor_tuple_fraction = 1"
            )
            yield connection
            connection.execute("COMMIT")

    def unguarded(self, statement: str, *values: object) -> tuple[list[Any], int]:
        with self._failures(ends_term=False), self._connection() as connection:
            cursor = connection.run(_bind(statement, values, {}))
            return cursor.fetchall() if cursor.description else [], cursor.rowcount

    def abort_stale_writers(self) -> None:
        self.unguarded(_ABORT_STALE_WRITERS)

    def format(self) -> int:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = 'yarn_gpu' AND tablename = 'store'"
        if not self.rows(query):
            return 0
        ((found, sample),) = self.rows("SELECT format, sample FROM store")
        check_format(found, self.name)
        if self._key.unseal(sample) is None:
            raise BadInputError(
                f"state_key_file: {self._key.path} is not the key of {self.name}. Copy the file "
                "from another scheduler of this database, or restore a backup into a new one.",
                reason="STATE_KEY",
            )
        return int(found)

    def set_format(self, number: int) -> None:
        self.write("CREATE TABLE IF NOT EXISTS store (format INTEGER, sample BLOB)")
        self.write("DELETE FROM store")
        self.write("INSERT INTO store VALUES (?, ?)", number, self.seal(b""))

    def lock_schema(self) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?)", int.from_bytes(b"yarn-gpu"))
        # An administrator may have made it for a role that may not.
        if not self.rows("SELECT 1 FROM pg_namespace WHERE nspname = 'yarn_gpu'"):
            self.write("CREATE SCHEMA yarn_gpu")

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Open a transaction that may take long, and that keeps everyone else from all tables."""
        with self.transaction():
            assert self._thread.transaction
            self._thread.transaction.timeout_s = _LONG_TIMEOUT_S
            self.write(f"SET LOCAL idle_in_transaction_session_timeout = {1000 * _LONG_TIMEOUT_S}")
            self.write(f"LOCK TABLE {', '.join(TABLES)}")
            yield

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add many rows to a table, inside `exclusively`."""
        assert self._thread.transaction
        # This sends the writes that wait.
        self.rows("SELECT 1")
        statement = f"COPY {table} ({', '.join(columns)}) FROM STDIN"
        with self._thread.transaction.cursor().copy(statement.encode()) as copy:
            for row in rows:
                copy.write_row(list(map(to_stored, row)))
        self.write(f"ANALYZE {table}")

    def seal(self, data: bytes) -> bytes:
        return self._key.seal(data)

    def unseal(self, stored: bytes) -> bytes:
        if (data := self._key.unseal(stored)) is None:
            raise damaged(self.name, "an encrypted value has been changed")
        return data

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _check(self) -> None:
        ((encoding,),) = self.rows("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise BadInputError(
                f"state_url: {self.name} has the encoding {encoding}, which cannot hold all names. "
                "Create a database with `createdb --encoding UTF8 --template template0`."
            )
        self.format()

    def _in_transaction(self) -> bool:
        return self._thread.transaction is not None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        # A failed commit is never repeated, since it may have happened. It ends the term instead,
        # and the next active scheduler reads what is there.
        with (
            self._failures(ends_term=True),
            self._connection_permit(),
            self._connection() as connection,
        ):
            self._thread.transaction = connection
            try:
                connection.unsent.append(("BEGIN", []))
                yield
                if connection.run(("COMMIT", [])).statusmessage != "COMMIT":
                    raise psycopg.OperationalError("the transaction was rolled back")
            finally:
                self._thread.transaction = None

    def _write(self, statement: str, values: tuple[object, ...], named: dict[str, object]) -> None:
        assert self._thread.transaction
        connection, bound = self._thread.transaction, _bind(statement, values, named)
        is_large = any(isinstance(v, bytes) and len(v) > _MAX_UNSENT_BYTES for v in bound[1])
        if is_large or len(connection.unsent) >= _MAX_UNSENT:
            connection.run(bound)
        else:
            connection.unsent.append(bound)

    def _connection_permit(self) -> contextlib.AbstractContextManager[object]:
        is_event_loop = threading.current_thread() is threading.main_thread()
        return contextlib.nullcontext() if is_event_loop else self._permits

    @contextlib.contextmanager
    def _connection(self) -> Iterator["_Connection"]:
        while (connection := self._take_idle()) and connection.was_ended():
            connection.close()
        connection = connection or self._connect()
        connection.timeout_s = self._timeout_s
        try:
            yield connection
        except BaseException:
            # This also rolls back an open transaction.
            connection.close()
            raise
        self._idle.append(connection)

    def _take_idle(self) -> "_Connection | None":
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self) -> "_Connection":
        connection = _Connection.connect(
            autocommit=True,
            prepare_threshold=1,
            cursor_factory=psycopg.RawCursor,
            **self._parameters,
        )
        connection.timeout_s, connection.unsent = self._timeout_s, []
        connection.adapters.register_loader("text", _TextLoader)
        limits = {"long_ms": 1000 * _LONG_TIMEOUT_S, "short_ms": int(1000 * self._timeout_s)}
        try:
            connection.execute(_SETTINGS.format(**limits).encode())
        except BaseException:
            connection.close()
            raise
        return connection

    @contextlib.contextmanager
    def _failures(self, *, ends_term: bool) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # The rest of a message can quote a row's values.
            cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
            if isinstance(
                error, psycopg.ProgrammingError | psycopg.IntegrityError | psycopg.DataError
            ):
                raise YarnGpuError(
                    f"The database {self.name} cannot be used: {cause}. Check that the role in "
                    "state_url owns it.",
                    reason="STORAGE",
                ) from None
            away = DatabaseAwayError(
                f"The database {self.name} is not available: {cause.rstrip('.')}. Check that it "
                "runs, and check state_url."
            )
            if login := error.pgconn:
                away.is_refusal = login.used_password or login.needs_password
            # A caller could take this failure for one of a job's, and must not record that.
            if ends_term and self.guard:
                self.guard.end(away)
            raise away from None


class _Connection(psycopg.Connection[Any]):
    """Gives up on a server that is silent, and sends a transaction's writes together."""

    timeout_s: float
    unsent: list[_Bound]

    def wait(self, gen: PQGen[RV], interval: float = 0.1, timeout: float | None = None) -> RV:
        try:
            return super().wait(gen, interval, timeout or self.timeout_s)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError(f"no answer in {self.timeout_s:g} s") from None

    def run(self, statement: _Bound) -> psycopg.Cursor[Any]:
        """Send the unsent writes and this statement, in one round trip."""
        unsent, self.unsent = self.unsent, []
        try:
            with self.pipeline() if unsent else contextlib.nullcontext():
                for text, values in (*unsent, statement):
                    cursor = self.execute(text.encode(), values, binary=True)
        except BaseException:
            # Some of the writes may be missing, so the rest must never be committed.
            self.close()
            raise
        return cursor

    def stream(self, query: str, *values: object, **named: object) -> Iterator[Any]:
        text, bound = _bind(query, values, named)
        self.execute(f"DECLARE streamed CURSOR FOR {text}".encode(), bound, prepare=False)
        fetch = f"FETCH {_STREAMED_ROWS} FROM streamed".encode()
        while rows := self.execute(fetch, prepare=False, binary=True).fetchall():
            yield from rows
        self.execute("CLOSE streamed", prepare=False)

    def was_ended(self) -> bool:
        """Whether the server has closed this idle connection, as it does when it restarts."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class _OfThread(threading.local):
    transaction: _Connection | None = None


class _TextLoader(Loader):
    format = psycopg.pq.Format.BINARY

    def load(self, data: Buffer) -> str:
        return from_stored(str(data, "utf-8"))


def _bind(statement: str, values: tuple[object, ...], named: dict[str, object]) -> _Bound:
    text, names = translate(statement)
    return text, [to_stored(value) for value in ([named[name] for name in names] or values)]
