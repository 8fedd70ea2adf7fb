"""The state store: all that a scheduler must know again after a restart or a takeover."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from yarn_gpu.base.system import System
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.database.errors import damaged
from yarn_gpu_scheduler.state.database.schema import check_format
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase
from yarn_gpu_scheduler.state.files import DatabaseFiles, Files, FolderFiles
from yarn_gpu_scheduler.state.identity import IDENTITY, Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import Lease, SchedulerInfo
from yarn_gpu_scheduler.state.lock import only_scheduler

if TYPE_CHECKING:
    from yarn_gpu_scheduler.state.database.postgres import PostgresDatabase

JOURNAL = "journal.db"
# While this file exists, the state folder may hold a mix of old and restored state.
RESTORE_UNDER_WAY = "restore-under-way"
# This file says that the folder's state is in a shared database. It has the database's name, and on
# a second line the id of the scheduler's identity.
IN_DATABASE = "state-in-database"
# This file marks a store from which the state has been moved. No scheduler may use it again.
MOVED = "moved"
# A call to the database may take this long even under a shorter lease.
_MIN_TIMEOUT_S = 5.0
_HOW_TO_MOVE = (
    "To move it, run `yarn-gpu backup --move FILE` with the old configuration, and then "
    "`yarn-gpu restore FILE` with the new one. To start with no jobs, name an empty state_dir."
)


class StateStore:
    """The journal, the files and the lease. Only the lease's holder may write to the first two."""

    def __init__(
        self, journal: Journal, files: Files, system: System, lease_s: float | None = None
    ) -> None:
        self.journal, self.files, self.database = journal, files, journal.database
        self.lease = self.database.guard = Lease(self.database, system, lease_s)

    def acquire(self, me: SchedulerInfo) -> int | None:
        """Become the active scheduler and return the epoch, or return None while another one is."""
        if not self.lease.is_free():
            return None
        # A newer scheduler may have upgraded the tables since we opened them.
        check_format(self.database.format(), self.database.name)
        check_not_moved(self.files)
        if epoch := self.lease.acquire(me):
            self.journal.begin_term()
        return epoch

    def identity(self) -> Identity:
        if (identity := _identity_in(self.files)) is None:
            raise damaged(self.database.name, f"{self.files.describe(IDENTITY)} is missing")
        return identity


@contextlib.contextmanager
def open_store(config: Config, system: System) -> Iterator[StateStore]:
    """Lock the state folder and open the store, which is created if there is none yet."""
    state_dir = Path(config.state_dir)
    with only_scheduler(state_dir):
        check_state(state_dir)
        if not config.state_url and (name := _noted_database(state_dir)[0]):
            raise YarnGpuError(
                f"The state of {state_dir} is in {name}, but state_url is not set. {_HOW_TO_MOVE}",
                reason="STATE_ELSEWHERE",
            )
        with contextlib.closing(connect_database(config)) as database:
            files = files_of(database, state_dir)
            if database.is_shared:
                _check_belongs(state_dir, database, files)
            journal = Journal(database)
            check_not_moved(files)
            _create_identity(database, files)
            if database.is_shared:
                note_database(state_dir, database, files)
            lease_s = config.state_lease_s if database.is_shared else None
            yield StateStore(journal, files, system, lease_s)


def connect_database(config: Config) -> Database:
    """Open the configured database, without the folder's lock or an epoch."""
    if config.state_url:
        return connect_postgres(config)
    return SqliteDatabase(Path(config.state_dir, JOURNAL))


def connect_postgres(config: Config) -> "PostgresDatabase":
    # These are imported here, because psycopg is optional, and slow to import.
    from yarn_gpu_scheduler.state.database.key import StateKey

    try:
        from yarn_gpu_scheduler.state.database.postgres import PostgresDatabase
    except ImportError as error:
        raise YarnGpuError(
            f"state_url needs psycopg, which cannot be imported: {error}. Install yarn-gpu with "
            "its `postgres` extra, as in `pip install '.[postgres]'`.",
            reason="NO_PSYCOPG",
        ) from None
    assert config.state_url
    key = StateKey(Path(config.state_key_file or ""))
    return PostgresDatabase(config.state_url, key, max(config.state_lease_s, _MIN_TIMEOUT_S))


def files_of(database: Database, state_dir: Path) -> Files:
    return DatabaseFiles(database, state_dir) if database.is_shared else FolderFiles(state_dir)


def check_state(state_dir: Path) -> None:
    """Refuse to start on incomplete state, which must not be taken for a fresh start."""
    if (state_dir / RESTORE_UNDER_WAY).exists():
        raise YarnGpuError(
            f"A restore into {state_dir} was cut short. Run `yarn-gpu restore` again.",
            reason="RESTORE_UNFINISHED",
        )
    journal = state_dir / JOURNAL
    # The journal is created before the identity, so an identity alone means that it was lost.
    if (state_dir / IDENTITY).exists() and not (journal.exists() and journal.stat().st_size):
        raise damaged(journal, "it is empty" if journal.exists() else "it is missing")


def _check_belongs(state_dir: Path, database: Database, files: Files) -> None:
    """Refuse a database that would silently take the place of the state that the folder had."""
    folder = FolderFiles(state_dir)
    found = _identity_in(files) if database.format() else None
    noted_name, noted_id = _noted_database(state_dir)
    if own := _identity_in(folder):
        if found and found.id == own.id and folder.entry(MOVED):
            return
        problem = f"{state_dir} holds a scheduler's state, which has not been moved to"
    elif noted_name and not found:
        problem = f"The state of {state_dir} was in {noted_name}. None is in"
    # A database may get another address, and a restore may give an empty one another identity.
    elif noted_name and found and noted_name != database.name and noted_id != found.id:
        problem = f"The state of {state_dir} is in {noted_name}. Another scheduler's is in"
    else:
        return
    raise YarnGpuError(f"{problem} {database.name}. {_HOW_TO_MOVE}", reason="STATE_ELSEWHERE")


def note_database(state_dir: Path, database: Database, files: Files) -> None:
    """Note in the folder which state it goes with, so that no scheduler starts on another."""
    identity = _identity_in(files)
    assert identity
    folder = FolderFiles(state_dir)
    folder.write(IN_DATABASE, f"{database.name}\n{identity.id}".encode())
    # The state goes on there, so a move's backup can no longer be proved to be the latest.
    if folder.read(MOVED):
        folder.write(MOVED, b"")


def _noted_database(state_dir: Path) -> tuple[str, str]:
    note = FolderFiles(state_dir).read(IN_DATABASE) or b""
    name, _, identity_id = note.decode(errors="replace").partition("\n")
    return name, identity_id


def _identity_in(files: Files) -> Identity | None:
    stored = files.read(IDENTITY)
    return None if stored is None else Identity.decode(stored, files.describe(IDENTITY))


def check_not_moved(files: Files) -> None:
    if files.entry(MOVED):
        raise YarnGpuError(
            f"This state was given up by `yarn-gpu backup --move` ({files.describe(MOVED)}). Start "
            "the scheduler where that backup was restored, or `yarn-gpu restore` it here.",
            reason="STATE_MOVED",
        )


def _create_identity(database: Database, files: Files) -> None:
    if not files.entry(IDENTITY):
        # Two new schedulers may start at the same moment.
        with database.transaction():
            database.lock_schema()
            if not files.entry(IDENTITY):
                files.write(IDENTITY, Identity.new().encode())
