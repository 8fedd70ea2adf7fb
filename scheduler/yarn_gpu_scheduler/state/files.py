"""The state that is kept as named files: the identity, tokens, secrets, snapshots and marks.

They lie in the state folder, or encrypted in a shared database. A name is a relative path.
"""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from yarn_gpu.base.files import private_folder, sync_folder, write_private
from yarn_gpu_scheduler.state.database.base import Database, Reader
from yarn_gpu_scheduler.state.database.errors import DatabaseAwayError, damaged

# A large file is stored in parts, each in a short transaction of its own.
_PART_BYTES = 4 << 20


class Entry(NamedTuple):
    size: int
    # The time since it was last written or touched.
    age_s: float


class Files(Protocol):
    """Stores files by name. Any thread may use it. Calls block, and a write is then durable."""

    def describe(self, name: str) -> str:
        """Say where a file is, for a message."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes, also: Collection[str] = ()) -> None:
        """Replace a file in one step. `also` has more new names for it, in the same folder."""

    def touch(self, name: str) -> None:
        """Reset a file's age. If it is missing, create it empty."""

    def remove(self, name: str) -> None:
        """Remove a file, if there is one."""

    def entry(self, name: str) -> Entry | None: ...

    def entries(self, folder: str, depth: int = 1) -> dict[str, Entry]:
        """Return the files that are `depth` levels below a folder, by their path from there."""

    def add_large(self, name: str, source: Path) -> None:
        """Store a synced file of the state folder, under a name that its content determines."""

    def path_of_large(self, name: str) -> Path | None:
        """Return a path on this host, to which the file is first fetched if need be."""


class FolderFiles(Files):
    """Files in the state folder. SQLite would keep a deleted secret in its log."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self, name: str) -> str:
        return str(self.folder / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, also: Collection[str] = ()) -> None:
        write_private(path := self.prepared(name), data)
        # The others are links, because a sweep's thousand files would each wait for the disk.
        for other in also:
            os.link(path, self.folder / other)
        if also:
            sync_folder(path.parent)

    def touch(self, name: str) -> None:
        is_new = not (path := self.prepared(name)).exists()
        path.touch(0o600)
        if is_new:
            sync_folder(path.parent)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def entry(self, name: str) -> Entry | None:
        try:
            status = (self.folder / name).stat()
        except FileNotFoundError:
            return None
        return Entry(status.st_size, time.time() - status.st_mtime)

    def entries(self, folder: str, depth: int = 1) -> dict[str, Entry]:
        top = self.folder / folder
        paths = top.glob("/".join("*" * depth))
        names = (str(path.relative_to(top)) for path in paths if not path.is_dir())
        return {name: entry for name in names if (entry := self.entry(f"{folder}/{name}"))}

    def add_large(self, name: str, source: Path) -> None:
        try:
            os.link(source, path := self.prepared(name))
        except FileExistsError:
            path.touch()
        sync_folder(path.parent)

    def path_of_large(self, name: str) -> Path | None:
        return path if (path := self.folder / name).exists() else None

    def prepared(self, name: str) -> Path:
        """Return a file's path, after making its folders."""
        for parent in reversed(Path(name).parents[:-1]):
            private_folder(self.folder / parent)
        return self.folder / name


class DatabaseFiles(Files):
    """Files in a shared database. The state folder only has copies of large ones."""

    def __init__(self, database: Database, state_dir: Path) -> None:
        self.database, self._copies = database, FolderFiles(state_dir)

    def describe(self, name: str) -> str:
        return f"{name} in {self.database.name}"

    def read(self, name: str) -> bytes | None:
        query = "SELECT data FROM files JOIN contents ON id = content WHERE name = ? ORDER BY part"
        parts = [self.database.unseal(data) for (data,) in self.database.rows(query, name)]
        return b"".join(parts) if parts else None

    def write(self, name: str, data: bytes, also: Collection[str] = ()) -> None:
        with self.database.transaction():
            self._add_part(content := secrets.token_hex(16), 0, data)
            self._delete(name)
            for each in (name, *also):
                self._add_name(each, content, len(data))

    def touch(self, name: str) -> None:
        self.database.write(
            "INSERT INTO files VALUES (?, '', 0, now_s()) "
            "ON CONFLICT (name) DO UPDATE SET touched_s = excluded.touched_s",
            name,
        )

    def remove(self, name: str) -> None:
        if self.entry(name):
            with self.database.transaction():
                self._delete(name)

    def entry(self, name: str) -> Entry | None:
        query = "SELECT size, now_s() - touched_s FROM files WHERE name = ?"
        return next(map(Entry._make, self.database.rows(query, name)), None)

    def entries(self, folder: str, depth: int = 1) -> dict[str, Entry]:
        # "0" is the character after "/".
        query = "SELECT name, size, now_s() - touched_s FROM files WHERE name > ? AND name < ?"
        rows = self.database.rows(query, f"{folder}/", f"{folder}0")
        below = {name.removeprefix(f"{folder}/"): Entry(*rest) for name, *rest in rows}
        return {name: entry for name, entry in below.items() if name.count("/") + 1 == depth}

    def add_large(self, name: str, source: Path) -> None:
        database, content = self.database, secrets.token_hex(16)
        # Until it is whole it has another name, under which an abandoned one ages and is pruned.
        # Known content is sent too, or the time taken would reveal that someone had uploaded it.
        partial, size = f"{name}.{content}", source.stat().st_size
        with database.transaction() if size <= _PART_BYTES else contextlib.nullcontext():
            self._add_name(partial, content, size)
            for part, data in enumerate(_parts_of(source)):
                self._add_part(content, part, data)
            with database.transaction():
                database.write(
                    "INSERT INTO files SELECT ?, content, size, now_s() FROM files WHERE name = ? "
                    "ON CONFLICT (name) DO UPDATE SET touched_s = excluded.touched_s",
                    *(name, partial),
                )
                self._delete(partial)
        self._copies.add_large(name, source)

    def path_of_large(self, name: str) -> Path | None:
        if not self.entry(name):
            return None
        if not self._copies.entry(name):
            try:
                with self.database.reading() as reader:
                    self.fetch(reader, name, self._copies.prepared(name))
            except DatabaseAwayError as error:
                # A launch would take this for a failure of its job, and must not record that.
                if self.database.guard:
                    self.database.guard.end(error)
                raise
        return self._copies.path_of_large(name)

    def fetch(self, reader: Reader, name: str, target: Path) -> None:
        """Copy a file, as the reader sees it, to a new file. A missing one is left out."""
        for content, size in list(
            reader.stream("SELECT content, size FROM files WHERE name = ?", name)
        ):
            with tempfile.NamedTemporaryFile(dir=target.parent) as file:
                query, part = "SELECT data FROM contents WHERE id = ? AND part = ?", 0
                while rows := list(reader.stream(query, content, part)):
                    file.write(self.database.unseal(rows[0][0]))
                    part += 1
                if file.tell() != size:
                    raise damaged(self.database.name, f"a part of {name} is missing")
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, target)

    def _add_name(self, name: str, content: str, size: int) -> None:
        self.database.write("INSERT INTO files VALUES (?, ?, ?, now_s())", name, content, size)

    def _add_part(self, content: str, part: int, data: bytes) -> None:
        sealed = self.database.seal(data)
        self.database.write("INSERT INTO contents VALUES (?, ?, ?)", content, part, sealed)

    def _delete(self, name: str) -> None:
        self.database.write(
            "DELETE FROM contents WHERE id = (SELECT content FROM files AS own WHERE name = :name "
            "AND NOT EXISTS (SELECT 1 FROM files WHERE content = own.content AND name != :name))",
            name=name,
        )
        self.database.write("DELETE FROM files WHERE name = ?", name)


def _parts_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while data := file.read(_PART_BYTES):
            yield data
