"""A backup is a gzipped tar of what the state folder cannot do without."""

import contextlib
import io
import json
import os
import sqlite3
import tarfile
import tempfile
import time
from pathlib import Path

from yarn_gpu.base.files import sync_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.journal_file import check_whole, reading

FORMAT = 1
MANIFEST = "backup.json"
JOURNAL, IDENTITY, TOKENS = FILES = ("journal.db", "identity.json", "tokens.json")
SECRETS, SNAPSHOTS = FOLDERS = ("secrets", "snapshots")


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
