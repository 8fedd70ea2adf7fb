"""The note in the state folder that a restore still waits for the operator to confirm it."""

import time
from pathlib import Path

import msgspec

from yarn_gpu.base.files import sync_folder, write_private
from yarn_gpu.errors import YarnGpuError

_FILE = "restore-unconfirmed"
COMMAND = "`yarn-gpu restore --confirm --config FILE`"


class Unconfirmed(msgspec.Struct, frozen=True):
    backup_s: float
    # Tokens created up to this time come from the backup, and may have been revoked since. It is 0
    # if the state folder still had its own tokens.
    old_tokens_until_s: float

    @property
    def cause(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.backup_s))
        return f"The scheduler was restored from a backup of {when}"


def read_unconfirmed(state_dir: Path) -> Unconfirmed | None:
    try:
        return msgspec.json.decode((state_dir / _FILE).read_bytes(), type=Unconfirmed)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        return Unconfirmed(backup_s=0, old_tokens_until_s=time.time())


def ask_for_confirmation(state_dir: Path, note: Unconfirmed) -> None:
    write_private(state_dir / _FILE, msgspec.json.encode(note))


def confirm(state_dir: Path) -> bool:
    """Returns whether a restore was waiting. A running scheduler notices within a second."""
    if not state_dir.is_dir():
        raise YarnGpuError(f"{state_dir} holds no scheduler's state. Check state_dir.")
    try:
        (state_dir / _FILE).unlink()
    except FileNotFoundError:
        return False
    sync_folder(state_dir)
    return True
