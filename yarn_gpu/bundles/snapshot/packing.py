"""Writes and reads a snapshot. `archives` has the checks that make reading safe.

The first member has a note of the paths that were left out, which a worker uses to explain a
failure.
"""

import gzip
import hashlib
import json
import os
import posixpath
import stat
import tarfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, BinaryIO

from yarn_gpu.bundles import archives
from yarn_gpu.bundles.snapshot.listing import Listing, check_size, list_entries
from yarn_gpu.bundles.snapshot.walking import Entry
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits

# This is well below what `archives` allows for one member's headers.
_MAX_NOTE_BYTES = 32 * 1024


def pack(
    workdir: Path,
    out: BinaryIO,
    *,
    include: Sequence[str] = (),
    templates: Sequence[str] = (),
    leave_out: Sequence[str] = (),
    on_entry: Callable[[], None] = lambda: None,
) -> Listing:
    """Write `workdir` to `out`. Equal content gives equal bytes, whatever its times and owners.

    `include` is the job's key of that name. Each of `templates` has to be a file of the snapshot.
    `leave_out` has the absolute paths of the job's environment, which travels by itself.
    """
    workdir = Path(os.path.realpath(workdir))
    if not os.path.isdir(workdir):
        raise BadInputError(f"cannot snapshot {workdir}: it is not a folder")
    try:
        listing = list_entries(
            workdir,
            include=include,
            templates=templates,
            leave_out=leave_out,
            archive=_status_of(out),
        )
    except OSError as error:
        raise _unreadable(error) from None

    entries, total = listing.entries, 0
    with (
        # The level is low, because the user is waiting and higher levels gain little.
        gzip.GzipFile(filename="", mode="wb", compresslevel=3, fileobj=out, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        for index, entry in enumerate(entries):
            on_entry()
            member = tarfile.TarInfo(entry.name)
            if index == 0 and listing.left_out:
                _add_note(member, listing.left_out)
            size = _add(tar, member, entry)
            entries[index] = entry._replace(size=size)
            total += size
            if total > snapshot_limits.MAX_BYTES:  # files have grown since they were listed
                check_size(workdir, entries)
    return listing


def _add(tar: tarfile.TarFile, member: tarfile.TarInfo, entry: Entry) -> int:
    path = entry.source
    member.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
    try:
        if stat.S_ISDIR(entry.mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(entry.mode):
            member.type, member.linkname = tarfile.SYMTYPE, entry.target
        else:
            # The flags matter if a link or a pipe has taken the file's place.
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise _unreadable(error) from None
    if not member.isfile():
        tar.addfile(member)
        return 0

    with open(descriptor, "rb") as file:
        member.size = os.fstat(descriptor).st_size
        try:
            tar.addfile(member, file)
        except OSError as error:
            if error.errno:
                raise
            raise BadInputError(f"{path} shrank while it was being read; submit again") from None
    return member.size


def _status_of(out: BinaryIO) -> os.stat_result | None:
    """Identify the archive's file, so that an archive in the workdir does not contain itself."""
    try:
        return os.fstat(out.fileno())
    except (OSError, AttributeError):
        return None


def _unreadable(error: OSError) -> BadInputError:
    return BadInputError(
        f"cannot snapshot {error.filename}: {error.strerror}. "
        "Make it readable, or list it in .gitignore."
    )


def unpack(archive: IO[bytes], dest: Path) -> dict[str, str]:
    """Create the snapshot's entries under `dest`, and return why each other path was left out."""
    dest.mkdir(parents=True, exist_ok=True)
    left_out: dict[str, str] = {}
    with archives.open_snapshot(archive) as members:
        for member in members:
            left_out = left_out or _read_note(member.comment)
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


def _add_note(member: tarfile.TarInfo, left_out: Mapping[str, str]) -> None:
    """Put the note in a member's header. If it is too long, each rule and folder keeps a share."""
    seen: Counter[tuple[str, str]] = Counter()
    ranked = []
    for name, cause in sorted(left_out.items()):
        seen[group := (posixpath.dirname(name), cause)] += 1
        ranked.append((seen[group], name.count("/"), name, cause))
    names_by_cause: dict[str, list[str]] = {}
    size_bytes = 0
    for *_, name, cause in sorted(ranked):
        size_bytes += len(json.dumps([name] if cause in names_by_cause else [name, cause])) + 4
        if size_bytes > _MAX_NOTE_BYTES:
            break
        names_by_cause.setdefault(cause, []).append(name)
    # tar ignores the header "comment".
    member.pax_headers = {"comment": json.dumps(names_by_cause)}


def _read_note(comment: str) -> dict[str, str]:
    """Return why each path was left out. Another program's archive may have any comment."""
    try:
        names_by_cause = json.loads(comment or "{}")
        return {str(name): cause for cause, names in names_by_cause.items() for name in names}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return {}
