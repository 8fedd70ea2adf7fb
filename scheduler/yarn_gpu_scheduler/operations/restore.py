"""Puts a backup in place, in either database. `reconcile` does the rest, once a scheduler runs."""

import contextlib
import gzip
import os
import re
import shutil
import tarfile
import tempfile
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from yarn_gpu.base.files import private_folder, sync_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.environments import ENVIRONMENTS, MARK_SUFFIX
from yarn_gpu_scheduler.operations.backup import (
    FORMAT,
    MANIFEST,
    Manifest,
    check_account,
    write_backup,
)
from yarn_gpu_scheduler.state import restore_note
from yarn_gpu_scheduler.state.audit_excerpts import AuditExcerpts
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.database.copying import copy_from_file
from yarn_gpu_scheduler.state.database.sqlite import SqliteDatabase, check_whole, read_only
from yarn_gpu_scheduler.state.files import DatabaseFiles, Files, FolderFiles
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import IDENTITY, Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.lease import check_unused, last_epoch, shut_out_last_holder
from yarn_gpu_scheduler.state.lock import only_scheduler
from yarn_gpu_scheduler.state.restore_note import UNCONFIRMED, Unconfirmed
from yarn_gpu_scheduler.state.spool import SECRETS, SNAPSHOTS, UPLOADS
from yarn_gpu_scheduler.state.store import (
    IN_DATABASE,
    JOURNAL,
    MOVED,
    RESTORE_UNDER_WAY,
    connect_postgres,
    note_database,
)
from yarn_gpu_scheduler.state.tokens import TOKENS, Tokens

_UNPACKED = "restore-unpacked"
_JOURNAL_FILES = (f"{JOURNAL}-wal", f"{JOURNAL}-shm", JOURNAL)
_MEMBER = re.compile(
    "|".join(
        [
            *map(re.escape, (JOURNAL, IDENTITY, TOKENS, UNCONFIRMED)),
            rf"({SECRETS}|{SNAPSHOTS})/\w[\w-]*",
            rf"{UPLOADS}/[^/.\0][^/\0]*/\w+",
            rf"{ENVIRONMENTS}/\w[^/\0]*/\w+{re.escape(MARK_SUFFIX)}",
        ]
    )
)


class Restored(NamedTuple):
    backup_s: float
    unfinished_jobs: int
    # Where the state that it replaced is now.
    replaced: Path | None
    # A move loses nothing, and so leaves nothing to confirm.
    needs_confirming: bool


class _Unpacked(NamedTuple):
    files: FolderFiles
    manifest: Manifest
    epoch: int


def restore(config: Config, backup: Path) -> Restored:
    """Restore a backup. Nothing changes until all of it has been checked, and a repeat is safe."""
    state_dir = Path(config.state_dir)
    check_account(state_dir)
    with only_scheduler(state_dir):
        folder = state_dir / _UNPACKED
        shutil.rmtree(folder, ignore_errors=True)
        try:
            manifest = _unpack(backup, private_folder(folder))
            check_whole(folder / JOURNAL, f"in {backup}")
            with contextlib.closing(Journal(folder / JOURNAL)) as journal:
                # The skew was measured against another database's clock, or this one's long ago.
                journal.clock.forget_database_skew()
                unfinished = len(journal.unfinished())
                unpacked = _Unpacked(FolderFiles(folder), manifest, last_epoch(journal.database))
            put = _put_in_database if config.state_url else _put_in_folder
            return Restored(manifest.time, unfinished, *put(config, unpacked))
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _unpack(backup: Path, folder: Path) -> Manifest:
    try:
        with gzip.open(backup) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            manifest = None
            for entry in tar:
                source = tar.extractfile(entry) if entry.isfile() else None
                if source and manifest is None and entry.name == MANIFEST:
                    manifest = msgspec.json.decode(source.read(1 << 16), type=Manifest)
                    if manifest.format > FORMAT:
                        raise YarnGpuError(
                            f"{backup} has format {manifest.format}, from a newer yarn-gpu; this "
                            f"one reads {FORMAT}. Upgrade yarn-gpu."
                        )
                elif source and manifest and _MEMBER.fullmatch(entry.name):
                    path = FolderFiles(folder).prepared(entry.name)
                    path.touch(0o600)
                    with path.open("wb") as file:
                        shutil.copyfileobj(source, file)
                        file.flush()
                        os.fsync(file.fileno())
                else:
                    raise tarfile.ReadError(f"it holds {entry.name[:100]!r}")
            # The checksum comes last.
            while stream.read(1 << 20):
                pass
        if not (manifest and (folder / JOURNAL).exists() and (folder / IDENTITY).exists()):
            raise tarfile.ReadError("it lacks the journal or the identity")
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError) as error:
        raise BadInputError(
            f"{backup} is damaged, or is no backup of yarn-gpu's: {error}. Nothing was changed. "
            "Try an earlier one.",
            reason="BACKUP_DAMAGED",
        ) from None
    return manifest


def _put_in_folder(config: Config, unpacked: _Unpacked) -> tuple[Path | None, bool]:
    state_dir, source = Path(config.state_dir), unpacked.files
    present = FolderFiles(state_dir)
    is_later = _is_later(present, _epoch_in(state_dir), unpacked)
    names = [*_JOURNAL_FILES, SECRETS, *_prepare(unpacked, present, state_dir, is_later=is_later)]
    present.touch(RESTORE_UNDER_WAY)
    # The note is replaced in one step, so that a repeat of this restore still finds one.
    if note := source.read(UNCONFIRMED):
        present.write(UNCONFIRMED, note)
    else:
        present.remove(UNCONFIRMED)
    replaced = _set_aside(state_dir, names, None)
    sync_folder(private_folder(source.folder / SECRETS))
    for name in names:
        if (source.folder / name).exists():
            (source.folder / name).rename(state_dir / name)
    _add_uploads(source, present)
    present.remove(IN_DATABASE)
    _finish(state_dir)
    return replaced, bool(note)


def _put_in_database(config: Config, unpacked: _Unpacked) -> tuple[Path | None, bool]:
    state_dir, source, replaced = Path(config.state_dir), unpacked.files, None
    with contextlib.closing(connect_postgres(config)) as database:
        journal, present = Journal(database), DatabaseFiles(database, state_dir)
        epoch = last_epoch(database)
        check_unused(database, config.state_lease_s, epoch)
        if journal.last_number() or present.entry(TOKENS):
            if not _is_same_scheduler(present, source):
                raise YarnGpuError(
                    f"{database.name} holds the state of another scheduler, which a restore does "
                    "not replace. Name an empty database in state_url. Nothing was changed.",
                    reason="OTHER_STATE",
                )
            replaced = _new_replaced_folder(state_dir)
            write_backup(present, replaced / "database.tar.gz")
        journal.upgrade()
        is_later = _is_later(present, epoch, unpacked)
        with database.exclusively():
            check_unused(database, config.state_lease_s, epoch)
            shut_out_last_holder(database)
            names = _prepare(unpacked, present, state_dir, is_later=is_later)
            with contextlib.closing(SqliteDatabase(source.folder / JOURNAL)) as file:
                copy_from_file(file, database)
            secrets = {*present.entries(SECRETS), *source.entries(SECRETS)}
            for name in (*names, UNCONFIRMED, MOVED, *(f"{SECRETS}/{each}" for each in secrets)):
                if (data := source.read(name)) is None:
                    present.remove(name)
                else:
                    present.write(name, data)
            _add_uploads(source, present)
            AuditExcerpts(present).clear()
        # From now on, no scheduler may start on the state in the folder.
        note_database(state_dir, database, present)
    own = [IDENTITY, TOKENS, SECRETS, UNCONFIRMED, *_JOURNAL_FILES]
    replaced = _set_aside(state_dir, own, replaced)
    _finish(state_dir)
    return replaced, bool(source.entry(UNCONFIRMED))


def _prepare(unpacked: _Unpacked, present: Files, state_dir: Path, *, is_later: bool) -> list[str]:
    """Mark the unpacked state as restored and unconfirmed, unless this completes a move.

    Return which of the backup's identity and tokens should replace the present ones.
    """
    source, manifest, folder = unpacked.files, unpacked.manifest, FolderFiles(state_dir)
    if manifest.move_id and folder.read(MOVED) == manifest.move_id.encode() and not is_later:
        # The move's id is accepted only once, because a scheduler may run from now on.
        folder.write(MOVED, b"")
        return [IDENTITY, TOKENS]
    with contextlib.closing(Journal(source.folder / JOURNAL)) as journal:
        journal.last_restore.begin(Clock(journal, Host()).now_s(), manifest.time)
    names = [] if is_later and _keeps_own_tokens(present, source) else [TOKENS]
    if not is_later:
        names.append(IDENTITY)
        # The backup's token may have leaked, and been replaced any number of times since.
        identity = Identity.load(source.folder / IDENTITY)
        identity.replace_operator_token()
        identity.save(source.folder / IDENTITY)
    # A restore that is repeated finds the backup's tokens in place, and they are still in doubt.
    earlier = restore_note.read_unconfirmed(present) or Unconfirmed(manifest.time, 0)
    old_tokens_until_s = time.time() if TOKENS in names else earlier.old_tokens_until_s
    restore_note.ask_for_confirmation(source, Unconfirmed(manifest.time, old_tokens_until_s))
    return names


def _keeps_own_tokens(present: Files, source: Files) -> bool:
    """Choose between the present tokens and the backup's, and return True for the present ones.

    The present ones have the later revocations, unless they come from an earlier backup themselves.
    The chosen set also gets the other set's revocations.
    """
    if not present.entry(TOKENS):
        return False
    try:
        own, restored = Tokens(present), Tokens(source)
    except YarnGpuError:
        # A file that cannot be read may still hold revocations, so the operator must decide.
        return True
    newest_s = max((token.create_s for token in own), default=0)
    stays = all(own.get(token.id) or token.create_s <= newest_s for token in restored)
    chosen, others = (own, restored) if stays else (restored, own)
    for other in others:
        if other.revoked and (token := chosen.get(other.id)) and not token.revoked:
            chosen.revoke(token)
    return stays


def _add_uploads(source: FolderFiles, target: Files) -> None:
    for name in source.entries(SNAPSHOTS):
        target.add_large(f"{SNAPSHOTS}/{name}", source.folder / SNAPSHOTS / name)
    for folder in (UPLOADS, ENVIRONMENTS):
        for name in source.entries(folder, depth=2):
            target.touch(f"{folder}/{name}")


def _set_aside(state_dir: Path, names: list[str], replaced: Path | None) -> Path | None:
    if present := [name for name in names if (state_dir / name).exists()]:
        replaced = replaced or _new_replaced_folder(state_dir)
        for name in present:
            (state_dir / name).rename(replaced / name)
        sync_folder(replaced)
    return replaced


def _new_replaced_folder(state_dir: Path) -> Path:
    prefix = time.strftime("replaced-%Y%m%dT%H%M%SZ-", time.gmtime())
    return Path(tempfile.mkdtemp(prefix=prefix, dir=state_dir))


def _finish(state_dir: Path) -> None:
    for name in (MOVED, RESTORE_UNDER_WAY):
        sync_folder(state_dir)
        (state_dir / name).unlink(missing_ok=True)
    sync_folder(state_dir)


def _is_later(present: Files, epoch: int | None, unpacked: _Unpacked) -> bool:
    """Whether the present state is a later state of the scheduler that made the backup."""
    is_behind = present.entry(MOVED) or (epoch is not None and epoch < unpacked.epoch)
    return _is_same_scheduler(present, unpacked.files) and not is_behind


def _is_same_scheduler(present: Files, restored: Files) -> bool:
    try:
        ours, theirs = (Identity.decode(f.read(IDENTITY) or b"", "") for f in (present, restored))
    except YarnGpuError:
        return False
    return ours.secret == theirs.secret


def _epoch_in(state_dir: Path) -> int | None:
    """Return None if the journal cannot tell, as when it is damaged."""
    with contextlib.suppress(YarnGpuError), read_only(state_dir / JOURNAL) as db:
        if db.execute("PRAGMA user_version").fetchone() == (3,):
            return 0
        return int(db.execute("SELECT epoch FROM lease").fetchone()[0])
    return None
