"""The note that a restore still waits for the operator to confirm it."""

import time

import msgspec

from yarn_gpu_scheduler.state.files import Files

UNCONFIRMED = "restore-unconfirmed"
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


def read_unconfirmed(files: Files) -> Unconfirmed | None:
    if (stored := files.read(UNCONFIRMED)) is None:
        return None
    try:
        return msgspec.json.decode(stored, type=Unconfirmed)
    except msgspec.DecodeError:
        return Unconfirmed(backup_s=0, old_tokens_until_s=time.time())


def ask_for_confirmation(files: Files, note: Unconfirmed) -> None:
    files.write(UNCONFIRMED, msgspec.json.encode(note))
