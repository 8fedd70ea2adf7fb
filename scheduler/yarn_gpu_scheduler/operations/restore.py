"""Puts a backup into a state folder. `reconcile` does the rest, once a scheduler runs on it."""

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
from typing import Annotated, NamedTuple

import msgspec

from yarn_gpu.base.files import private_folder, sync_folder
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.operations.backup import (
    FILES,
    FOLDERS,
    FORMAT,
    IDENTITY,
    JOURNAL,
    MANIFEST,
    SECRETS,
    SNAPSHOTS,
    TOKENS,
    check_account,
)
from yarn_gpu_scheduler.state.clock import Clock
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.identity import Identity
from yarn_gpu_scheduler.state.journal import Journal
from yarn_gpu_scheduler.state.journal_file import check_whole, damaged
from yarn_gpu_scheduler.state.lock import only_scheduler
from yarn_gpu_scheduler.state.restore_note import (
    Unconfirmed,
    ask_for_confirmation,
    read_unconfirmed,
)

_UNPACKED = "restore-unpacked"
# While it exists, the state folder may hold a mix of old and new.
_UNDER_WAY = "restore-under-way"
_MEMBER = re.compile("|".join([*map(re.escape, FILES), *(rf"{f}/\w[\w-]*" for f in FOLDERS)]))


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
                    _check_format(backup, manifest)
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


def _check_format(backup: Path, manifest: _Manifest) -> None:
    if manifest.format > FORMAT:
        raise YarnGpuError(
            f"{backup} has format {manifest.format}, from a newer yarn-gpu; this one reads "
            f"{FORMAT}. Upgrade yarn-gpu."
        )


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
    earlier = read_unconfirmed(state_dir) or Unconfirmed(backup_s, 0)
    old_tokens_until_s = time.time() if TOKENS in names else earlier.old_tokens_until_s
    ask_for_confirmation(state_dir, Unconfirmed(backup_s, old_tokens_until_s))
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
    """It may have been replaced since the backup because it leaked, and by any small number."""
    identity = Identity.load(path)
    identity.operator_token_number = max(identity.operator_token_number + 1, int(time.time()))
    identity.save(path)


def _is_same_scheduler(present: Path, restored: Path) -> bool:
    try:
        return present.exists() and Identity.load(present).secret == Identity.load(restored).secret
    except YarnGpuError:
        return False
