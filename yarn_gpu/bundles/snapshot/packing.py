"""Write a snapshot."""

import gzip
import os
import stat
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from yarn_gpu.bundles.snapshot.left_out import add_note
from yarn_gpu.bundles.snapshot.listing import Listing, check_size, list_entries
from yarn_gpu.bundles.snapshot.walking import Entry
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits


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
                add_note(member, listing.left_out)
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
