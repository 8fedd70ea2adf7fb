"""List an environment's files, without reading any."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from yarn_gpu.base.units import format_bytes
from yarn_gpu.bundles.environment import layout, limits
from yarn_gpu.errors import BadInputError

# What a base conda installation holds besides its own environment.
_BASE_CONDA_FOLDERS = frozenset({"pkgs", "envs", "conda-bld"})


class Entry(NamedTuple):
    """One file, folder or link of an environment."""

    name: str
    path: str
    status: os.stat_result
    # Only a symlink has a target.
    target: str = ""


def entries(root: Path, *, follow: bool, compiled: bool) -> Iterator[Entry]:
    """Yield an environment's entries in a fixed order, each folder before its content.

    With `follow`, a symlink that leaves the environment is replaced by what it points at.
    """
    top = os.path.realpath(root)
    is_venv = os.path.exists(f"{top}/pyvenv.cfg")

    def is_wanted(prefix: str, name: str) -> bool:
        if name == "__pycache__":
            return compiled
        if is_venv:
            return not (prefix == "bin/" and layout.INTERPRETER.fullmatch(name))
        return bool(prefix) or name not in _BASE_CONDA_FOLDERS

    def walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[Entry]:
        for base in sorted(os.listdir(folder)):
            if not is_wanted(prefix, base):
                continue
            path = f"{folder}/{base}"
            entry = Entry(prefix + base, path, os.lstat(path))
            if stat.S_ISLNK(entry.status.st_mode):
                entry = _followed(entry, top, above) if follow else _kept(entry)
            mode = entry.status.st_mode
            if stat.S_ISREG(mode) or stat.S_ISLNK(mode) or stat.S_ISDIR(mode):
                yield entry
            if stat.S_ISDIR(mode):
                yield from walk(entry.path, f"{entry.name}/", (*above, entry.path))

    total = 0
    for count, entry in enumerate(walk(top, "", (top,)), start=1):
        total += entry.status.st_size + 1024  # and its header
        if count > limits.MAX_FILES or total > limits.MAX_BYTES:
            raise BadInputError(
                f"it is over the limit of {format_bytes(limits.MAX_BYTES)} and {limits.MAX_FILES} "
                "files. Move data out of it, or put it on the nodes and name it under `installed`"
            )
        yield entry


def _kept(link: Entry) -> Entry:
    return link._replace(target=os.readlink(link.path))


def _followed(link: Entry, top: str, above: tuple[str, ...]) -> Entry:
    real = Path(os.path.realpath(link.path))
    if real.is_relative_to(top):
        return link._replace(target=os.path.relpath(real, os.path.dirname(f"{top}/{link.name}")))
    if not real.exists() or any(Path(folder).is_relative_to(real) for folder in above):
        return _kept(link)
    return Entry(link.name, str(real), real.stat())


def fingerprint(listed: Iterable[Entry]) -> str:
    """Return a digest that changes whenever any of the listed files may have changed."""
    digest = hashlib.sha256()
    for name, _, status, target in listed:
        # Copying over a file may keep its size and its mtime, but it always changes its ctime.
        facts = (status.st_size, status.st_ctime_ns, status.st_ino)
        # A folder's time is left out, because Python changes it by compiling a module there.
        line = (name, target, status.st_mode, facts if stat.S_ISREG(status.st_mode) else None)
        digest.update(ascii(line).encode())
    return digest.hexdigest()
