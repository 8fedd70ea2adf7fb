"""Notices ranks of one worker that write different content to one file of a save.

They share the folder, so the last writer would win, and all would later load its state. Before a
rank replaces another's file, that version is linked into a folder beside the save, where it stays
whole. When two ranks have left the save, the later one compares their versions.
"""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import functools
import hashlib
import os
import re
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The suffix of the folder beside the save. The worker removes both.
VERSIONS_SUFFIX = ".versions"

# A rank announces a write just before it makes it. One that has not shown by then has failed.
_WRITE_WAIT_S = 5.0
_POLL_S = 0.001
# These write from compiled code, which raises no audit event: the module, the function, and the
# position of its path argument.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
)
_PICKLED_DEVICE = re.compile(rb"X.\0\0\0cuda:\d+", re.DOTALL)
_watch: _Watch | None = None


@contextlib.contextmanager
def refusing_overwrites(folder: Path, rank: int) -> Iterator[None]:
    """Raises at the end of the block if this rank and another left different content in a file."""
    global _watch
    _install_audit_hook()
    watch = _watch = _Watch(folder, rank)
    with contextlib.ExitStack() as undo:
        for name, function, position in _NATIVE_WRITERS:
            if original := getattr(module := sys.modules.get(name), function, None):
                setattr(module, function, functools.partial(watch.write, original, position))
                undo.callback(setattr, module, function, original)
        try:
            yield
        finally:
            _watch = None
    watch.compare()


@functools.lru_cache(maxsize=None)
def _install_audit_hook() -> None:
    """Python cannot remove an audit hook, so one serves every save."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if (watch := _watch) is None:
            return
        if event == "open":
            watch.on_open(args[0], args[2])
        elif event == "os.rename":
            watch.on_remove(args[0], keep=False)
            watch.on_replace(args[1])
        elif event == "os.remove":
            watch.on_remove(args[0], keep=True)

    sys.addaudithook(hook)


class _Watch:
    """One rank's part in one save.

    For each path, the folder of versions has a claim file, which names the last writer and serves
    as the lock, and a hard link to each version that was replaced.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = os.path.realpath(folder) + os.sep
        self._versions = folder.with_name(folder.name + VERSIONS_SUFFIX)
        self._versions.mkdir(exist_ok=True)
        self._rank = str(rank)
        self._written: set[str] = set()
        self._read: set[str] = set()
        self._thread = threading.local()

    def on_open(self, name: Any, flags: int) -> None:
        if not (path := self._in_folder(name)):
            return
        if flags & os.O_TRUNC:
            with self._replacing(path, in_place=True):
                pass
        elif flags & os.O_ACCMODE == os.O_RDONLY:
            self._read.add(path)

    def on_replace(self, name: Any) -> None:
        if path := self._in_folder(name):
            with self._replacing(path, in_place=False):
                pass

    def on_remove(self, name: Any, *, keep: bool) -> None:
        if path := self._in_folder(name):
            with self._locked(path) as claim:
                if keep:
                    self._keep_version(path, claim)
                claim.write_text("")

    def write(self, writer: Callable[..., Any], position: int, *args: Any, **kwargs: Any) -> Any:
        path = self._in_folder(args[position]) if len(args) > position else None
        with self._replacing(path, in_place=True) if path else contextlib.nullcontext():
            return writer(*args, **kwargs)

    def compare(self) -> None:
        """A rank's versions are whole once it has left, so compare with those who left earlier."""
        with open(self._versions / "left", "a") as file:
            file.write(f"{self._rank}\n")
        left = (self._versions / "left").read_text().split()
        earlier = left[: left.index(self._rank)]
        for path in sorted(self._written) if earlier else ():
            with self._locked(path) as claim:
                if not os.path.exists(path):
                    continue
                if claim.read_text().partition(" ")[0] in (*earlier, self._rank):
                    self._keep_version(path, claim)
            own = Path(f"{claim}-{self._rank}")
            other = next((rank for rank in earlier if Path(f"{claim}-{rank}").exists()), None)
            if other and own.exists() and not _same_content(own, Path(f"{claim}-{other}")):
                name = Path(path[len(self._folder) :])
                first, second = sorted((other, self._rank), key=int)
                raise RuntimeError(
                    f"Ranks {first} and {second} saved different content as {name}, in the folder "
                    "that they share, so the save is discarded. Put the rank in the name, as in "
                    f'f"{name.stem}-{{run.rank}}{name.suffix}", or save it on rank 0 only.'
                )

    def _in_folder(self, name: Any) -> str | None:
        if getattr(self._thread, "busy", False) or not isinstance(name, (str, bytes, os.PathLike)):
            return None
        path = os.path.realpath(os.fsdecode(name))
        # Ranks truncate a lock file to lock it, and must then all have the same file.
        return path if path.startswith(self._folder) and not path.endswith(".lock") else None

    @contextlib.contextmanager
    def _locked(self, path: str) -> Iterator[Path]:
        claim = self._versions / hashlib.sha256(os.fsencode(path)).hexdigest()
        self._thread.busy = True
        try:
            with open(claim, "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield claim
        finally:
            self._thread.busy = False

    @contextlib.contextmanager
    def _replacing(self, path: str, *, in_place: bool) -> Iterator[None]:
        """Keep another rank's version before this rank truncates or replaces the file."""
        with self._locked(path) as claim:
            is_others = claim.read_text().partition(" ")[0] not in ("", self._rank)
            # A rank that has read the file is updating it on purpose.
            if (
                is_others
                and path not in self._read
                and self._keep_version(path, claim)
                and in_place
            ):
                # The other rank may still be writing, so this one gets a file of its own. Its
                # time of 0 lets the next rank see when it has been opened.
                empty = Path(f"{claim}-empty")
                empty.touch()
                os.utime(empty, ns=(0, 0))
                empty.replace(path)
            claim.write_text(f"{self._rank} {time.monotonic()} {_identity(path)}")
            if path not in self._read:
                self._written.add(path)
            yield

    def _keep_version(self, path: str, claim: Path) -> bool:
        """Links the last writer's file under that rank's name. False if there is no such file."""
        if not (text := claim.read_text()):
            return False
        rank, claimed_s, before = text.split()
        while rank != self._rank and _identity(path) == before:
            if time.monotonic() > float(claimed_s) + _WRITE_WAIT_S:
                break
            time.sleep(_POLL_S)
        if not os.path.isfile(path):
            return False
        version = Path(f"{claim}-{rank}")
        # Ranks compare versions outside the lock, so one that is up to date must never be missing.
        if not (version.exists() and version.samefile(path)):
            version.unlink(missing_ok=True)
            os.link(path, version)
        return True


def _identity(path: str) -> str:
    """A value that changes when the file is created, replaced or truncated."""
    try:
        status = os.stat(path)
    except OSError:
        return "none"
    return f"{status.st_ino}:{status.st_mtime_ns}"


def _same_content(first: Path, second: Path) -> bool:
    if first.samefile(second) or filecmp.cmp(first, second, shallow=False):
        return True
    try:
        return _archive_summary(first) == _archive_summary(second)
    except zipfile.BadZipFile:
        return False


def _archive_summary(path: Path) -> list[object]:
    """`torch.save` writes a zip archive, which also records the GPU that each tensor was on."""
    summary: list[object] = []
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # The top folder is named after the file, which may have been a temporary one.
            name = member.filename.split("/", 1)[-1]
            if name == "data.pkl":
                summary.append(_PICKLED_DEVICE.sub(b"cuda", archive.read(member)))
            elif name != ".data/serialization_id":
                digest = hashlib.sha256()
                with archive.open(member) as content:
                    while block := content.read(1 << 20):
                        digest.update(block)
                summary.append((name, digest.digest()))
    return summary
