"""What the audit logs have from after a restored backup.

Each scheduler of a shared database logged only what it acknowledged itself. So each hands in an
excerpt of its log, and the active one repeats each excerpt once.
"""

import contextlib
import hashlib
import socket
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.state.files import Files

_EXCERPTS, _REPEATED = "audit-excerpts", "audit-repeated"


class AuditEntry(msgspec.Struct, omit_defaults=True):
    """The fields of an audit log's line that are needed to repeat its call."""

    time: datetime
    action: str
    outcome: str
    caller: str | None = None
    job_id: str = ""
    sweep_id: str = ""
    token_id: str = ""
    node: str = ""
    reason: str = ""
    # The time of a planned drain, in seconds since 1970.
    drain_time: str = "0"
    dry_run: str = ""
    # What an update set.
    time_limit: str = ""
    priority: str = ""
    retries: str = ""
    name: str = ""
    queue: str = ""


def read_log(path: Path, since_s: float) -> Iterator[AuditEntry]:
    """Yield the calls that succeeded."""
    decoder = msgspec.json.Decoder(AuditEntry)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                entry = decoder.decode(line)
            except (msgspec.DecodeError, UnicodeError):
                # The crash may have cut a line short.
                continue
            if entry.outcome == "OK" and entry.time.timestamp() >= since_s:
                yield entry


class AuditExcerpts:
    """The excerpts that have been handed in since the last restore. Calls block."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def hand_in(self, config: Config, backup_s: float) -> None:
        """Only a scheduler's first excerpt counts, since the journal has what it did afterwards."""
        scheduler = ascii((socket.gethostname(), config.state_dir))
        name = f"{_EXCERPTS}/{hashlib.sha256(scheduler.encode()).hexdigest()[:16]}"
        if not self._files.entry(name):
            entries = list(read_log(config.audit_file, backup_s))
            self._files.write(name, msgspec.json.encode(entries))

    def names(self) -> tuple[set[str], set[str]]:
        """Return the names of the excerpts that have yet to be repeated, and of the others."""
        repeated = set(self._files.entries(_REPEATED))
        return self._files.entries(_EXCERPTS).keys() - repeated, repeated

    def read(self, names: set[str]) -> Iterator[AuditEntry]:
        for name in sorted(names):
            stored = self._files.read(f"{_EXCERPTS}/{name}") or b"[]"
            yield from msgspec.json.decode(stored, type=list[AuditEntry])

    def mark_repeated(self, names: set[str]) -> None:
        for name in names:
            self._files.touch(f"{_REPEATED}/{name}")

    def clear(self) -> None:
        for folder in (_EXCERPTS, _REPEATED):
            for name in self._files.entries(folder):
                self._files.remove(f"{folder}/{name}")
