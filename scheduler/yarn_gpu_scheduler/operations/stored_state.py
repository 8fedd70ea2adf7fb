"""An operator's small changes to the stored state, whether or not a scheduler is running."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.base.files import sync_folder
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.operations.backup import check_account, check_has_state
from yarn_gpu_scheduler.state.audit_excerpts import AuditExcerpts
from yarn_gpu_scheduler.state.files import DatabaseFiles, Files, FolderFiles
from yarn_gpu_scheduler.state.identity import IDENTITY, Identity
from yarn_gpu_scheduler.state.restore_note import UNCONFIRMED
from yarn_gpu_scheduler.state.store import connect_postgres


def confirm(config: Config) -> bool:
    """Confirm a restore, and return whether one was waiting. A scheduler notices within 1 s."""
    with _files(config) as files:
        was_waiting = bool(files.entry(UNCONFIRMED))
        files.remove(UNCONFIRMED)
    return was_waiting


def hand_in_audit_log(config: Config, backup_s: float) -> None:
    """Store this host's audit log since the backup. A standby's own store is read-only."""
    with _files(config) as files:
        AuditExcerpts(files).hand_in(config, backup_s)


def replace_operator_token(config: Config) -> None:
    with _files(config) as files:
        identity = Identity.decode(files.read(IDENTITY) or b"", files.describe(IDENTITY))
        identity.replace_operator_token()
        files.write(IDENTITY, identity.encode())


@contextlib.contextmanager
def _files(config: Config) -> Iterator[Files]:
    check_account(state_dir := Path(config.state_dir))
    if config.state_url:
        with contextlib.closing(connect_postgres(config)) as database:
            check_has_state(database, files := DatabaseFiles(database, state_dir))
            yield files
        return
    if not (state_dir / IDENTITY).exists():
        raise YarnGpuError(f"{state_dir} holds no scheduler's state. Check state_dir.")
    yield FolderFiles(state_dir)
    sync_folder(state_dir)
