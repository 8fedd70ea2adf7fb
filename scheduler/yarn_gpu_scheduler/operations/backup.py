"""Writes and restores backups. One is a gzipped tar of what the state folder cannot do without.

A restore only puts files in place. `reconcile` does the rest, once a scheduler runs on them.
"""

import contextlib
import gzip
import io
import json
import os
import re
import shutil
import sqlite3
import tarfile
import tempfile
import time
import zlib
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from yarn_gpu.base.files import private_folder, sync_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.state import restore_note
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.journal_file import check_whole, damaged, reading
from yarn_gpu_scheduler.state.lock import only_scheduler
from yarn_gpu_scheduler.state.restore_note import Unconfirmed

FORMAT = 1
MANIFEST = "backup.json"
JOURNAL, IDENTITY, TOKENS = FILES = ("journal.db", "identity.json", "tokens.json")
SECRETS, SNAPSHOTS = FOLDERS = ("secrets", "snapshots")
_UNPACKED = "restore-unpacked"
# While it exists, the state folder may hold a mix of old and new.
_UNDER_WAY = "restore-under-way"
_MEMBER = re.compile("|".join([*map(re.escape, FILES), *(rf"{f}/\w[\w-]*" for f in FOLDERS)]))


def back_up(state_dir: Path, target: Path) -> None:
    """Write a backup. This runs in the caller's process, whether or not a scheduler is running."""
    if not all((state_dir / name).is_file() for name in (JOURNAL, IDENTITY)):
        raise YarnGpuError(f"{state_dir} holds no scheduler's state. Check state_dir.")
    check_account(state_dir)
    if not target.parent.is_dir():
        raise BadInputError(f"There is no folder {target.parent}. Create it first.")
    _check_free(target)
    # The scratch folder is beside the target, so that a backup cannot fill the scheduler's disk.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".yarn-gpu-backup-") as scratch:
        archive = Path(scratch, "archive")
        archive.touch(0o600)
        with archive.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as tar:
                _fill(tar, state_dir, Path(scratch, JOURNAL))
            file.flush()
            os.fsync(file.fileno())
        _check_free(target)
        archive.rename(target)
    sync_folder(target.parent)


def check_account(state_dir: Path) -> None:
    """Refuse any account but the folder's owner. Root would leave files that it cannot open."""
    if state_dir.exists() and (uid := state_dir.stat().st_uid) != os.geteuid():
        raise YarnGpuError(
            f"{state_dir} belongs to another account (uid {uid}). Run this as that account, "
            "with `sudo -u`.",
            reason="WRONG_ACCOUNT",
        )


def _check_free(target: Path) -> None:
    if os.path.lexists(target):
        raise BadInputError(f"{target} exists, and a backup replaces nothing. Name a new file.")


def _fill(tar: tarfile.TarFile, state_dir: Path, copy: Path) -> None:
    _add_bytes(tar, MANIFEST, json.dumps({"format": FORMAT, "time": time.time()}).encode())
    # Secrets are read before and after the copy, because a job's secrets are written before its
    # record and removed when it ends.
    secrets = _secrets(state_dir)
    with reading(state_dir / JOURNAL) as source, contextlib.closing(sqlite3.connect(copy)) as db:
        try:
            source.backup(db)
        except sqlite3.OperationalError as error:
            advice = "Check that its disk has room for the whole journal."
            raise YarnGpuError(f"Cannot write to {copy.parent.parent}: {error}. {advice}") from None
    secrets |= _secrets(state_dir)
    check_whole(copy, str(state_dir / JOURNAL))
    # The copy is archived before we open it. Opening upgrades it, and then the release that wrote
    # it could not restore it.
    _add_file(tar, JOURNAL, copy)
    with contextlib.closing(Journal(copy)) as journal:
        tasks = [journal.task(job.id) for job in journal.unfinished()]
    _add_file(tar, IDENTITY, state_dir / IDENTITY)
    for job_id in sorted(secrets.keys() & {task.job_id for task in tasks}):
        _add_bytes(tar, f"{SECRETS}/{job_id}", secrets[job_id])
    snapshots = {f"{SNAPSHOTS}/{task.snapshot_id}" for task in tasks if task.snapshot_id}
    for name in (TOKENS, *sorted(snapshots)):
        # A snapshot that has left the state folder is already in its job's folder.
        with contextlib.suppress(FileNotFoundError):
            _add_file(tar, name, state_dir / name)


def _secrets(state_dir: Path) -> dict[str, bytes]:
    found = {}
    for path in (state_dir / SECRETS).glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError):
            found[path.name] = path.read_bytes()
    return found


def _add_file(tar: tarfile.TarFile, name: str, path: Path) -> None:
    with path.open("rb") as file:
        tar.addfile(_entry(name, os.fstat(file.fileno()).st_size), file)


def _add_bytes(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    tar.addfile(_entry(name, len(data)), io.BytesIO(data))


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.mtime = size, 0o600, int(time.time())
    return entry


class Restored(NamedTuple):
    backup_s: float
    unfinished_jobs: int
    # Where the files that it replaced are now.
    replaced: Path | None


class _Manifest(msgspec.Struct):
    format: int
    time: Annotated[float, msgspec.Meta(ge=0, lt=1e11)] = 0


def restore(state_dir: Path, backup: Path) -> Restored:
    """Restore a backup. Nothing changes until all of it has been checked, and a repeat is safe."""
    check_account(state_dir)
    with only_scheduler(state_dir):
        unpacked = state_dir / _UNPACKED
        shutil.rmtree(unpacked, ignore_errors=True)
        try:
            backup_s = _unpack(backup, private_folder(unpacked))
            check_whole(unpacked / JOURNAL, f"in {backup}")
            with contextlib.closing(Journal(unpacked / JOURNAL)) as journal:
                journal.mark_restored(Clock(journal, Host()).now_s(), backup_s)
                unfinished = len(journal.unfinished())
            return Restored(backup_s, unfinished, _swap(state_dir, unpacked, backup_s))
        finally:
            shutil.rmtree(unpacked, ignore_errors=True)


def check_state(state_dir: Path) -> None:
    """Refuse to start on incomplete state, which must not be taken for a fresh start."""
    if (state_dir / _UNDER_WAY).exists():
        raise YarnGpuError(
            f"A restore into {state_dir} was cut short. Run `yarn-gpu restore` again.",
            reason="RESTORE_UNFINISHED",
        )
    journal = state_dir / JOURNAL
    # The journal is created before the identity, so an identity alone means that it was lost.
    if (state_dir / IDENTITY).exists() and not (journal.exists() and journal.stat().st_size):
        raise damaged(journal, "it is empty" if journal.exists() else "it is missing")


def _unpack(backup: Path, folder: Path) -> float:
    try:
        with gzip.open(backup) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            manifest = None
            for entry in tar:
                source = tar.extractfile(entry) if entry.isfile() else None
                if source and manifest is None and entry.name == MANIFEST:
                    manifest = msgspec.json.decode(source.read(1 << 16), type=_Manifest)
                    if manifest.format > FORMAT:
                        raise YarnGpuError(
                            f"{backup} has format {manifest.format}, from a newer yarn-gpu; this "
                            f"one reads {FORMAT}. Upgrade yarn-gpu."
                        )
                elif source and manifest and _MEMBER.fullmatch(entry.name):
                    path = folder / entry.name
                    private_folder(path.parent)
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
    return manifest.time


def _swap(state_dir: Path, unpacked: Path, backup_s: float) -> Path | None:
    # The same scheduler's own files are later than the backup's, and know what was revoked since.
    names = [f"{JOURNAL}-wal", f"{JOURNAL}-shm", JOURNAL, SECRETS]
    same = _is_same_scheduler(state_dir / IDENTITY, unpacked / IDENTITY)
    if not (same and (state_dir / TOKENS).exists()):
        names.append(TOKENS)
    if not same:
        names.append(IDENTITY)
        _replace_operator_token(unpacked / IDENTITY)
    # A restore that is repeated finds the backup's tokens in place, and they are still in doubt.
    earlier = restore_note.read_unconfirmed(state_dir) or Unconfirmed(backup_s, 0)
    old_tokens_until_s = time.time() if TOKENS in names else earlier.old_tokens_until_s
    restore_note.ask_for_confirmation(state_dir, Unconfirmed(backup_s, old_tokens_until_s))
    (state_dir / _UNDER_WAY).touch(0o600)
    sync_folder(state_dir)
    replaced = None
    if present := [name for name in names if (state_dir / name).exists()]:
        prefix = time.strftime("replaced-%Y%m%dT%H%M%SZ-", time.gmtime())
        replaced = Path(tempfile.mkdtemp(prefix=prefix, dir=state_dir))
        for name in present:
            (state_dir / name).rename(replaced / name)
        sync_folder(replaced)
    sync_folder(private_folder(unpacked / SECRETS))
    for name in names:
        if (unpacked / name).exists():
            (unpacked / name).rename(state_dir / name)
    snapshots = private_folder(state_dir / SNAPSHOTS)
    for path in list((unpacked / SNAPSHOTS).glob("*")):
        path.replace(snapshots / path.name)
    for folder in (snapshots, state_dir):
        sync_folder(folder)
    (state_dir / _UNDER_WAY).unlink()
    sync_folder(state_dir)
    return replaced


def _replace_operator_token(path: Path) -> None:
    """The backup's token may have leaked, and been replaced any number of times since."""
    identity = Identity.load(path)
    identity.operator_token_number = max(identity.operator_token_number + 1, int(time.time()))
    identity.save(path)


def _is_same_scheduler(present: Path, restored: Path) -> bool:
    try:
        return present.exists() and Identity.load(present).secret == Identity.load(restored).secret
    except YarnGpuError:
        return False
