"""Write an environment as a tar. Equal content gives equal bytes, whatever its times and owners.

It is not compressed: every node of a gang would have to inflate it, which is slower than its LAN.
"""

import contextlib
import hashlib
import io
import os
import stat
import struct
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, cast
from urllib.parse import quote

from yarn_gpu.bundles.environment import layout
from yarn_gpu.bundles.environment.listing import Entry
from yarn_gpu.errors import BadInputError

_MTIME_S = 1_000_000_000
# After four bytes of magic: flags, and the time and size of the source.
_PYC_HEADER = struct.Struct("<4sIII")


def compile_modules(root: Path) -> None:
    """Compile the modules that are not compiled yet, so that ranks need not at every start."""
    command = [f"{root}/bin/python", "-I", "-m", "compileall", "-qq", "-j0", f"{root}/lib"]
    with contextlib.suppress(OSError):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def portable_paths(root: Path, workdir: Path) -> dict[str, bytes]:
    """Return new content, by file name, for the files that name the submitter's folders."""
    marks = {str(workdir): layout.WORKDIR_MARK, os.path.realpath(root): layout.ENVIRONMENT_MARK}
    marks.pop("/", None)
    aliases = {}
    for editable in layout.editables(root):
        real = os.fsencode(os.path.realpath(editable.source))
        marked = layout.with_paths_replaced(real, marks)
        if marked != real:
            aliases[editable.source] = os.fsdecode(marked)
            aliases[quote(os.fsencode(editable.source))] = quote(marked, safe="/@")
        elif not layout.is_ours(editable):
            raise BadInputError(
                f"{editable.name} is an editable install of {editable.source}, which is outside "
                f"the job's workdir, {workdir}, so the nodes would not have it. Install it "
                "without -e, or set workdir to a folder that holds it"
            )
    return layout.rewritten_path_files(root, aliases | marks)


def pack(
    entries: Sequence[Entry],
    changed: dict[str, bytes],
    out: BinaryIO,
    wrote: Callable[[int], None] = lambda _: None,
) -> str:
    """Write the entries to `out` as a tar, and return its SHA-256."""
    hashed = _Hashed(out, wrote)
    statuses = {entry.name: entry.status for entry in entries if entry.name not in changed}
    with tarfile.open(fileobj=cast(BinaryIO, hashed), mode="w", format=tarfile.PAX_FORMAT) as tar:
        tar.copybufsize = 1 << 20  # type: ignore[attr-defined]
        for entry in entries:
            member = tarfile.TarInfo(entry.name)
            member.mtime = _MTIME_S
            member.mode = 0o755 if entry.status.st_mode & stat.S_IXUSR else 0o644
            if entry.target:
                member.type, member.linkname = tarfile.SYMTYPE, entry.target
                tar.addfile(member)
            elif stat.S_ISDIR(entry.status.st_mode):
                member.type = tarfile.DIRTYPE
                tar.addfile(member)
            elif entry.name in changed:
                _add(tar, member, changed[entry.name])
            elif Path(entry.name).parent.name == "__pycache__":
                if compiled := _redated(entry, statuses):
                    _add(tar, member, compiled)
            else:
                _add_file(tar, member, entry.path)
    return hashed.digest.hexdigest()


def _add(tar: tarfile.TarFile, member: tarfile.TarInfo, content: bytes) -> None:
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))


def _add_file(tar: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    with open(path, "rb") as file:
        member.size = os.fstat(file.fileno()).st_size
        tar.addfile(member, file)


def _redated(entry: Entry, statuses: dict[str, os.stat_result]) -> bytes | None:
    """Return a compiled module dated to match its archived source, or None if it is stale."""
    folder, _, base = entry.name.rpartition("__pycache__/")
    source = statuses.get(f"{folder}{base.partition('.')[0]}.py")
    content = Path(entry.path).read_bytes()
    if source is None or not base.endswith(".pyc") or len(content) < _PYC_HEADER.size:
        return None
    magic, flags, mtime_s, size = _PYC_HEADER.unpack_from(content)
    if flags:  # It goes by the source's hash.
        return content
    if (mtime_s, size) != (int(source.st_mtime) & 0xFFFFFFFF, source.st_size):
        return None
    return _PYC_HEADER.pack(magic, flags, _MTIME_S, size) + content[_PYC_HEADER.size :]


class _Hashed:
    """A file for tarfile to write to, which hashes the bytes and reports their count."""

    def __init__(self, out: BinaryIO, wrote: Callable[[int], None]) -> None:
        self.digest = hashlib.sha256()
        self.tell = out.tell
        self._out = out
        self._wrote = wrote

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        self._wrote(len(data))
        return self._out.write(data)
