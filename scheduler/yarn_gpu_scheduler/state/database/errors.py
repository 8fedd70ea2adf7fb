"""What to say when the state cannot be used."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from yarn_gpu.errors import YarnGpuError

_RESTORE_ADVICE = (
    "Bring back a backup with `yarn-gpu restore`, which keeps the present files, or name an "
    "empty state_dir to start with no jobs."
)


class StoreLostError(YarnGpuError):
    """This scheduler cannot vouch for the state. A write that raises it may still have happened."""


class NotActiveError(StoreLostError):
    """This scheduler does not hold the lease."""

    reason = "NOT_ACTIVE"


class DatabaseAwayError(StoreLostError):
    """The database cannot be reached, or does not answer."""

    reason = "DATABASE_AWAY"
    # The server is there, but has turned the login down.
    is_refusal = False


def damaged(journal: Path | str, cause: str) -> YarnGpuError:
    message = f"The journal {journal} is damaged: {cause}. {_RESTORE_ADVICE}"
    return YarnGpuError(message, reason="JOURNAL_DAMAGED")


@contextlib.contextmanager
def decoding(journal: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, DecodeError, UnicodeError) as error:
        raise damaged(journal, str(error)) from error
