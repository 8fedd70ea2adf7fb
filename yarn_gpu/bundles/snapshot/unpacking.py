"""Reads a snapshot. `archives` has the checks that make this safe."""

import hashlib
from pathlib import Path
from typing import IO

from yarn_gpu.bundles import archives
from yarn_gpu.bundles.snapshot.left_out import read_note


def unpack(archive: IO[bytes], dest: Path) -> dict[str, str]:
    """Create the snapshot's entries under `dest`, and return why each other path was left out."""
    dest.mkdir(parents=True, exist_ok=True)
    left_out: dict[str, str] = {}
    with archives.open_snapshot(archive) as members:
        for member in members:
            left_out = left_out or read_note(member.comment)
            archives.create(member, dest)
    return left_out


def checksums(archive: IO[bytes]) -> dict[str, str]:
    """Return the SHA-256 of each file, and the target of each link, by path."""
    found = {}
    with archives.open_snapshot(archive) as members:
        for member in members:
            if member.kind == "symlink":
                found[member.name] = member.target
            elif member.kind == "file":
                found[member.name] = hashlib.file_digest(member.open(), "sha256").hexdigest()
    return found
