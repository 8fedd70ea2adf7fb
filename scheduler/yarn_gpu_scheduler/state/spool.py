"""What a submit brings besides its spec: snapshots on their way to job folders, and secrets."""

import hashlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import AsyncIterable, Callable, Collection, Mapping
from pathlib import Path

from yarn_gpu.base.files import private_folder
from yarn_gpu.base.threads import in_thread
from yarn_gpu.base.units import format_size
from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.state.files import Files, FolderFiles

# These are folders. UPLOADS has an empty file USER/SNAPSHOT for each upload, so that equal
# content is stored once.
SECRETS, SNAPSHOTS, UPLOADS = "secrets", "snapshots", "uploads"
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
    """Keeps uploaded snapshots and jobs' secrets among the store's files."""

    def __init__(self, state_dir: Path, files: Files | None = None) -> None:
        self._local = FolderFiles(state_dir)
        self._files = files or self._local
        self._snapshots = private_folder(state_dir / SNAPSHOTS)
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
            snapshot_id = digest.hexdigest()
            await in_thread(self._files.add_large, f"{SNAPSHOTS}/{snapshot_id}", Path(file.name))
        mark = f"{UPLOADS}/{user}/{snapshot_id}"
        if user in self._kept and not self._files.entry(mark):
            self._kept[user] += max(size, _MIN_BYTES)
        self._files.touch(mark)
        return snapshot_id

    def has_uploaded(self, user: str, snapshot_id: str) -> bool:
        names = (f"{folder}/{snapshot_id}" for folder in (SNAPSHOTS, f"{UPLOADS}/{user}"))
        return bool(_SNAPSHOT_ID.fullmatch(snapshot_id)) and all(map(self._files.entry, names))

    def _make_room(self, user: str, quota_mib: int, needed: Callable[[], Collection[str]]) -> None:
        files, own = self._files, f"{UPLOADS}/{user}"

        def fits() -> bool:
            if user not in self._kept:
                stored = files.entries(SNAPSHOTS)
                sizes = (stored[name].size for name in files.entries(own).keys() & stored)
                self._kept[user] = sum(max(size, _MIN_BYTES) for size in sizes)
            return self._kept[user] + self._arriving[user] <= quota_mib << 20

        if fits():
            return
        keep = needed()
        marks = Counter(name.rpartition("/")[2] for name in files.entries(UPLOADS, depth=2))
        for name, mark in files.entries(own).items():
            if name not in keep and mark.age_s > _KEEP_AT_QUOTA_S:
                files.remove(f"{own}/{name}")
                if marks[name] == 1:
                    files.remove(f"{SNAPSHOTS}/{name}")
                    self._local.remove(f"{SNAPSHOTS}/{name}")
        del self._kept[user]
        if not fits():
            raise YarnGpuError(
                f"The snapshots of {user}'s unfinished jobs and recent uploads are over the limit "
                f"of {format_size(quota_mib)} (access.max_uploads_per_user). List data and "
                "outputs in .gitignore, or wait for some jobs to end.",
                reason="TOO_MANY_UPLOADS",
            )

    def snapshot(self, snapshot_id: str) -> Path | None:
        """Return a snapshot's path. It blocks while it fetches one from a shared database."""
        if not _SNAPSHOT_ID.fullmatch(snapshot_id):
            return None
        return self._files.path_of_large(f"{SNAPSHOTS}/{snapshot_id}")

    def add_secrets(
        self, job_id: str, secrets: Mapping[str, str], also: Collection[str] = ()
    ) -> None:
        others = [f"{SECRETS}/{other}" for other in also]
        self._files.write(f"{SECRETS}/{job_id}", json.dumps(dict(secrets)).encode(), others)

    def secrets(self, job_id: str) -> dict[str, str]:
        name = f"{SECRETS}/{job_id}"
        if (stored := self._files.read(name)) is None:
            raise FileNotFoundError(f"{self._files.describe(name)} is missing")
        return dict(json.loads(stored))

    def forget_secrets(self, job_id: str) -> None:
        self._files.remove(f"{SECRETS}/{job_id}")

    def prune(self, job_ids: Collection[str], snapshot_ids: Collection[str], keep_s: float) -> None:
        """Keep what these unfinished jobs need, and recent uploads."""
        for job_id in self._files.entries(SECRETS):
            if job_id not in job_ids:
                self.forget_secrets(job_id)
        # This host may have copies of snapshots that another scheduler has pruned.
        places = (self._files, SNAPSHOTS, 1), (self._files, UPLOADS, 2), (self._local, SNAPSHOTS, 1)
        for files, folder, depth in places:
            for name, entry in files.entries(folder, depth).items():
                if name.rpartition("/")[2] not in snapshot_ids and entry.age_s > keep_s:
                    files.remove(f"{folder}/{name}")
        self._kept.clear()


def _check_size(size: int) -> None:
    if size > _MAX_ARCHIVE_BYTES:
        raise BadInputError(
            f"The snapshot is over the limit of {format_size(snapshot.MAX_BYTES >> 20)}. "
            "List data and outputs in .gitignore.",
            reason="SNAPSHOT_TOO_LARGE",
        )
