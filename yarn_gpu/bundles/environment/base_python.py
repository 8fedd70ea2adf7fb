"""Finds a Python for a virtualenv, which has none of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment import layout
from yarn_gpu.bundles.environment.interpreter import BROUGHT_ARCHIVE, LIBRARY_ARCHIVE, oldest_glibc
from yarn_gpu.errors import BadInputError

_PROBE_TIMEOUT_S = 60
# This script may run in any Python: an old one, a virtualenv's, or a shim that picks one.
_PROBE = """\
import os, sys
version = "%d.%d%s" % (sys.version_info[:2] + ("t" if "t" in getattr(sys, "abiflags", "") else "",))
base = os.path.join(getattr(sys, "base_prefix", sys.prefix), "bin", "python" + version)
print(version + " " + os.path.realpath(base if os.path.exists(base) else sys.executable))
"""


def installed(venv: Path, env: Mapping[str, str]) -> dict[str, Path]:
    """Return this machine's Pythons by version. The search ends at the virtualenv's version."""
    wanted, found = layout.python_version(venv), dict[str, Path]()
    for candidate in dict.fromkeys(_candidates(venv, wanted, env)):
        version, _, path = _probe(candidate, env).partition(" ")
        if path:
            found.setdefault(version, Path(path))
        if version == wanted:
            break
    return found


def provide(venv: Path, folder: Path, env: Mapping[str, str]) -> Path:
    """Return the node's Python for a virtualenv. If it has none, put one into `folder`."""
    wanted, found = layout.python_version(venv), installed(venv, env)
    if wanted in found:
        return found[wanted]
    has = ", ".join(f"{version} ({path})" for version, path in found.items()) or "none"
    lacks = f"it needs Python {wanted}, but this node has {has}"
    shutil.rmtree(folder, ignore_errors=True)
    if (venv / BROUGHT_ARCHIVE).is_file():
        archives.unpack(venv / BROUGHT_ARCHIVE, folder)
    elif wanted == layout.this_python_version() and _is_shipped():
        archives.unpack(Path(sys.base_prefix, LIBRARY_ARCHIVE), folder)
        only_for_workers = shutil.ignore_patterns(LIBRARY_ARCHIVE, "python*.zip")
        shutil.copytree(sys.base_prefix, folder, ignore=only_for_workers, dirs_exist_ok=True)
        # YARN's cache is read-only, and YARN has to remove the copy.
        for path in filter(Path.is_dir, [folder, *folder.rglob("*")]):
            path.chmod(0o755)
    else:
        raise BadInputError(
            f"{lacks}. Submit its folder from a machine that has Python {wanted}, so that it "
            "brings that along, or ship a conda environment"
        )
    python = folder.absolute() / f"bin/python{wanted}"
    if not _probe(str(python), env):
        raise BadInputError(
            f"{lacks}. The Python that it brought needs glibc "
            f"{oldest_glibc([python, *folder.rglob('*.so*')])}, and does not run on this node's "
            f"{os.confstr('CS_GNU_LIBC_VERSION')}. Make the virtualenv with a Python from "
            "conda-forge or from `uv python install`, which run on old systems"
        )
    return python


def _is_shipped() -> bool:
    """Return whether this process runs on the Python that the scheduler has sent."""
    return Path(sys.base_prefix, LIBRARY_ARCHIVE).is_file()


def _candidates(venv: Path, version: str, env: Mapping[str, str]) -> Iterator[str]:
    folders = [
        layout.settings(venv).get("home", ""),
        *env.get("PATH", "").split(":"),
        # The shipped Python lacks its sources, and all of a user's jobs share it.
        "" if _is_shipped() else os.path.join(sys.base_prefix, "bin"),
        *("/usr/local/bin", "/usr/bin"),
    ]
    for name in (f"python{version}", "python3"):
        for folder in filter(os.path.isabs, folders):
            if os.access(path := os.path.join(folder, name), os.X_OK):
                yield path


def _probe(python: str, env: Mapping[str, str]) -> str:
    try:
        done = subprocess.run(
            [python, "-E", "-s", "-c", _PROBE],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout).strip().rpartition("\n")[2]
