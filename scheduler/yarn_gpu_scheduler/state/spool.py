"""What a submit brings besides its spec: snapshots on their way to job folders, and secrets."""

import hashlib
import json
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Collection, Mapping
from pathlib import Path

from yarn_gpu.base.files import private_folder, sync_folder, write_private
from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import format_size
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError, YarnGpuError

_SNAPSHOT_ID = re.compile(r"[0-9a-f]{64}")
KEEP_SNAPSHOTS_S = 24 * 3600
# At a user's quota, unused uploads are kept only for this long. That is enough for the submit that
# follows an upload.
_KEEP_AT_QUOTA_S = 600
# Tiny uploads count as this much, or they could use up the disk's inodes.
_MIN_BYTES = 64 << 10
# The limit is on the files; data that does not compress gains tar's headers on top.
_MAX_ARCHIVE_BYTES = snapshot.MAX_BYTES * 5 // 4


class Spool:
    """Keeps uploaded snapshots and jobs' secrets as private files in the state folder."""

    def __init__(self, state_dir: Path) -> None:
        self._snapshots = private_folder(state_dir / "snapshots")
        # An empty file USER/SNAPSHOT for each upload. Equal content is stored once.
        self._uploads = private_folder(state_dir / "uploads")
        # Secrets are kept in files, because SQLite's log would keep a deleted row.
        self._secrets = private_folder(state_dir / "secrets")
        # Bytes by user, of uploads that are kept and of those under way.
        self._kept: dict[str, int] = {}
        self._arriving: Counter[str] = Counter()

    async def add_snapshot(
        self,
        pieces: AsyncIterable[bytes],
        user: str,
        quota_mib: int,
        needed: Callable[[], Collection[str]],
    ) -> str:
        """Store an upload and return its id. `needed` gives the snapshots that must stay."""
        digest, size = hashlib.sha256(), 0
        with tempfile.NamedTemporaryFile(dir=self._snapshots) as file:
            try:
                async for piece in pieces:
                    size += len(piece)
                    self._arriving[user] += len(piece)
                    _check_size(size)
                    self._make_room(user, quota_mib, needed)
                    digest.update(piece)
                    file.write(piece)
                file.flush()
                # Known content is synced too, or the time taken would reveal that someone had
                # uploaded it.
                await in_thread(os.fsync, file.fileno())
            finally:
                self._arriving[user] -= size
            if known := self.snapshot(snapshot_id := digest.hexdigest()):
                known.touch()
            else:
                os.link(file.name, self._snapshots / snapshot_id)
        mark = private_folder(self._uploads / user) / snapshot_id
        if user in self._kept and not mark.exists():
            self._kept[user] += max(size, _MIN_BYTES)
        mark.touch()
        for folder in (self._snapshots, mark.parent):
            sync_folder(folder)
        return snapshot_id

    def has_uploaded(self, user: str, snapshot_id: str) -> bool:
        return bool(self.snapshot(snapshot_id)) and (self._uploads / user / snapshot_id).exists()

    def _make_room(self, user: str, quota_mib: int, needed: Callable[[], Collection[str]]) -> None:
        def fits() -> bool:
            if user not in self._kept:
                stored = filter(None, (self.snapshot(mark.name) for mark in self._marks(user)))
                self._kept[user] = sum(max(path.stat().st_size, _MIN_BYTES) for path in stored)
            return self._kept[user] + self._arriving[user] <= quota_mib << 20

        if fits():
            return
        keep = needed()
        for mark in self._marks(user):
            if mark.name not in keep and _age_s(mark) > _KEEP_AT_QUOTA_S:
                mark.unlink()
                if not any(self._uploads.glob(f"*/{mark.name}")):
                    (self._snapshots / mark.name).unlink(missing_ok=True)
        del self._kept[user]
        if not fits():
            raise YarnGpuError(
                f"The snapshots of {user}'s unfinished jobs and recent uploads are over the limit "
                f"of {format_size(quota_mib)} (access.max_uploads_per_user). List data and "
                "outputs in .gitignore, or wait for some jobs to end.",
                reason="TOO_MANY_UPLOADS",
            )

    def _marks(self, user: str) -> list[Path]:
        return list((self._uploads / user).glob("*"))

    def snapshot(self, snapshot_id: str) -> Path | None:
        path = self._snapshots / snapshot_id
        return path if _SNAPSHOT_ID.fullmatch(snapshot_id) and path.exists() else None

    def add_secrets(
        self, job_id: str, secrets: Mapping[str, str], also: Collection[str] = ()
    ) -> None:
        write_private(self._secrets / job_id, json.dumps(dict(secrets)).encode())
        # The other jobs get links, because a sweep's thousand files would each wait for the disk.
        for other in also:
            os.link(self._secrets / job_id, self._secrets / other)
        if also:
            sync_folder(self._secrets)

    def secrets(self, job_id: str) -> dict[str, str]:
        return dict(json.loads((self._secrets / job_id).read_bytes()))

    def forget_secrets(self, job_id: str) -> None:
        (self._secrets / job_id).unlink(missing_ok=True)

    def prune(self, job_ids: Collection[str], snapshot_ids: Collection[str], keep_s: float) -> None:
        """Keep what these unfinished jobs need, and recent uploads."""
        for path in self._secrets.iterdir():
            if path.name not in job_ids:
                path.unlink()
        for path in (*self._snapshots.iterdir(), *self._uploads.glob("*/*")):
            if path.name not in snapshot_ids and _age_s(path) > keep_s:
                path.unlink()
        self._kept.clear()


def _check_size(size: int) -> None:
    if size > _MAX_ARCHIVE_BYTES:
        raise BadInputError(
            f"The snapshot is over the limit of {format_size(snapshot.MAX_BYTES >> 20)}. "
            "List data and outputs in .gitignore.",
            reason="SNAPSHOT_TOO_LARGE",
        )


def _age_s(path: Path) -> float:
    return time.time() - path.stat().st_mtime
