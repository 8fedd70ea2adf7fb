"""Writes backups. One is a gzipped tar of a state folder, whichever database the state is in."""

import contextlib
import io
import os
import secrets
import tarfile
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from yarn_gpu.base.files import sync_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.environments import ENVIRONMENTS, MARK_SUFFIX
from yarn_gpu_scheduler.state.database.base import Database
from yarn_gpu_scheduler.state.database.copying import copy_to_file
from yarn_gpu_scheduler.state.database.schema import FORMAT as JOURNAL_FORMAT
from yarn_gpu_scheduler.state.database.sqlite import (
    SqliteDatabase,
    check_whole,
    copy_file,
    read_only,
)
from yarn_gpu_scheduler.state.files import DatabaseFiles, Files, FolderFiles
from yarn_gpu_scheduler.state.identity import IDENTITY
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import check_unused, last_epoch, shut_out_last_holder
from yarn_gpu_scheduler.state.lock import only_scheduler
from yarn_gpu_scheduler.state.restore_note import UNCONFIRMED
from yarn_gpu_scheduler.state.spool import SECRETS, SNAPSHOTS, UPLOADS
from yarn_gpu_scheduler.state.store import (
    IN_DATABASE,
    JOURNAL,
    MOVED,
    check_not_moved,
    check_state,
    connect_postgres,
)
from yarn_gpu_scheduler.state.tokens import TOKENS

# Format 2 adds the marks of environments, and what a move needs.
FORMAT = 2
MANIFEST = "backup.json"


class Manifest(msgspec.Struct, omit_defaults=True):
    """The first member of a backup."""

    format: int
    time: Annotated[float, msgspec.Meta(ge=0, lt=1e11)] = 0
    # Set only for a move. The state folder keeps it as proof that no scheduler has run since.
    move_id: str = ""


def back_up(config: Config, target: Path, *, move: bool = False) -> None:
    """Write a backup. This runs in the caller's process, whether or not a scheduler is running.

    For a `move` all schedulers must be stopped, and none can use the present state afterwards.
    """
    state_dir = Path(config.state_dir)
    check_account(state_dir)
    if not target.parent.is_dir():
        raise BadInputError(f"There is no folder {target.parent}. Create it first.")
    _check_free(target)
    move_id = secrets.token_hex(16) if move else ""
    if not config.state_url and not all((state_dir / n).is_file() for n in (JOURNAL, IDENTITY)):
        advice = "Set state_url." if (state_dir / IN_DATABASE).exists() else "Check state_dir."
        raise YarnGpuError(f"{state_dir} holds no scheduler's state. {advice}")
    with only_scheduler(state_dir) if move else contextlib.nullcontext():
        if config.state_url:
            _back_up_database(config, target, move_id)
        else:
            if move:
                check_state(state_dir)
                check_not_moved(FolderFiles(state_dir))
            write_backup(FolderFiles(state_dir), target, move_id)
        if move:
            FolderFiles(state_dir).write(MOVED, move_id.encode())


def _back_up_database(config: Config, target: Path, move_id: str) -> None:
    with contextlib.closing(connect_postgres(config)) as database:
        files = DatabaseFiles(database, Path(config.state_dir))
        check_has_state(database, files)
        if not move_id:
            write_backup(files, target)
            return
        check_not_moved(files)
        epoch = last_epoch(database)
        check_unused(database, config.state_lease_s, epoch)
        write_backup(files, target, move_id)
        try:
            with database.exclusively():
                check_unused(database, config.state_lease_s, epoch)
                shut_out_last_holder(database)
                files.write(MOVED, b"")
        except YarnGpuError as error:
            if error.reason == "ALREADY_RUNNING":
                target.unlink()
            raise


def write_backup(files: FolderFiles | DatabaseFiles, target: Path, move_id: str = "") -> None:
    # The scratch folder is beside the target, so that a backup cannot fill the scheduler's disk.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".yarn-gpu-backup-") as scratch:
        archive, manifest = Path(scratch, "archive"), Manifest(FORMAT, time.time(), move_id)
        archive.touch(0o600)
        with archive.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as tar:
                if isinstance(files, FolderFiles):
                    _fill_from_folder(tar, manifest, files, Path(scratch, JOURNAL))
                else:
                    _fill_from_database(tar, manifest, files, Path(scratch, JOURNAL))
            file.flush()
            os.fsync(file.fileno())
        _check_free(target)
        archive.rename(target)
    sync_folder(target.parent)


def check_has_state(database: Database, files: Files) -> None:
    if not (database.format() and files.entry(IDENTITY)):
        raise YarnGpuError(f"{database.name} holds no scheduler's state. Check state_url.")


def check_account(state_dir: Path) -> None:
    """Refuse any account but the folder's owner, who could not open files that root left there."""
    if state_dir.exists() and (uid := state_dir.stat().st_uid) != os.geteuid():
        raise YarnGpuError(
            f"{state_dir} belongs to another account (uid {uid}). Run this as that account, "
            "with `sudo -u`.",
            reason="WRONG_ACCOUNT",
        )


def _check_free(target: Path) -> None:
    if os.path.lexists(target):
        raise BadInputError(f"{target} exists, and a backup replaces nothing. Name a new file.")


def _fill_from_folder(
    tar: tarfile.TarFile, manifest: Manifest, files: FolderFiles, copy: Path
) -> None:
    # Secrets are read before and after the copy, because a job's secrets are written before its
    # record and removed when it ends.
    secrets = _secrets(files)
    copy_file(files.folder / JOURNAL, copy)
    secrets |= _secrets(files)
    check_whole(copy, files.describe(JOURNAL))
    with read_only(copy) as db:
        # The release that wrote an older journal can restore this backup.
        if db.execute("PRAGMA user_version").fetchone()[0] < JOURNAL_FORMAT:
            manifest.format = FORMAT if manifest.move_id else 1
    _add_bytes(tar, MANIFEST, msgspec.json.encode(manifest))
    # The copy is archived before we open it, since opening upgrades it.
    _add_file(tar, JOURNAL, copy)
    for name in _members(manifest, files, copy):
        if name in secrets:
            _add_bytes(tar, name, secrets[name])
        elif (files.folder / name).exists():
            # A snapshot that has left the state folder is already in its job's folder.
            with contextlib.suppress(FileNotFoundError):
                _add_file(tar, name, files.folder / name)


def _fill_from_database(
    tar: tarfile.TarFile, manifest: Manifest, files: DatabaseFiles, copy: Path
) -> None:
    _add_bytes(tar, MANIFEST, msgspec.json.encode(manifest))
    with files.database.reading() as reader:
        with contextlib.closing(Journal(target := SqliteDatabase(copy))):
            copy_to_file(files.database, reader, target)
        _add_file(tar, JOURNAL, copy)
        for name in _members(manifest, files, copy):
            files.fetch(reader, name, fetched := copy.with_name("fetched"))
            if fetched.exists():
                _add_file(tar, name, fetched)
                fetched.unlink()


def _members(manifest: Manifest, files: Files, copy: Path) -> Iterable[str]:
    """Name the files that go with this copy of the journal. Some of them may not exist."""
    with contextlib.closing(Journal(copy)) as journal:
        tasks = journal.unfinished_tasks()
    names = {f"{SECRETS}/{task.job_id}" for task in tasks}
    names |= {f"{SNAPSHOTS}/{task.snapshot_id}" for task in tasks if task.snapshot_id}
    if manifest.format > 1:
        marks = (name for name in files.entries(ENVIRONMENTS, 2) if name.endswith(MARK_SUFFIX))
        names |= {f"{ENVIRONMENTS}/{name}" for name in marks}
    if manifest.move_id:
        uploads = files.entries(UPLOADS, 2)
        names |= {UNCONFIRMED, *(f"{UPLOADS}/{name}" for name in uploads)}
        names |= {f"{SNAPSHOTS}/{name.rpartition('/')[2]}" for name in uploads}
    return IDENTITY, TOKENS, *sorted(names)


def _secrets(files: FolderFiles) -> dict[str, bytes]:
    names = (f"{SECRETS}/{name}" for name in files.entries(SECRETS))
    return {name: data for name in names if (data := files.read(name)) is not None}


def _add_file(tar: tarfile.TarFile, name: str, path: Path) -> None:
    with path.open("rb") as file:
        tar.addfile(_entry(name, os.fstat(file.fileno()).st_size), file)


def _add_bytes(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    tar.addfile(_entry(name, len(data)), io.BytesIO(data))


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.mtime = size, 0o600, int(time.time())
    return entry
