"""Find a node's Python for a virtualenv, which has none of its own."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from yarn_gpu.bundles.environment import layout
from yarn_gpu.errors import BadInputError

_TIMEOUT_S = 60
# This script may run in any Python: an old one, a virtualenv's, or a shim that picks one.
_PROBE = """\
import os, sys
version = "%d.%d%s" % (sys.version_info[:2] + ("t" if "t" in getattr(sys, "abiflags", "") else "",))
base = os.path.join(getattr(sys, "base_prefix", sys.prefix), "bin", "python" + version)
print(version + " " + os.path.realpath(base if os.path.exists(base) else sys.executable))
"""


def matching(venv: Path, env: Mapping[str, str]) -> Path:
    wanted, seen = layout.python_version(venv), {}
    for candidate in dict.fromkeys(_candidates(venv, wanted, env)):
        version, _, path = _probe(candidate, env).partition(" ")
        if version == wanted:
            return Path(path)
        if path:
            seen[version] = f"{version} ({path})"
    has = ", ".join(seen.values()) or "none"
    raise BadInputError(
        f"it needs Python {wanted}, but this node has {has}. Make it with a Python that the nodes "
        f"have, put their python{wanted} on PATH under `env`, or ship a conda environment, which "
        "brings its own"
    )


def _candidates(venv: Path, version: str, env: Mapping[str, str]) -> Iterator[str]:
    folders = [
        layout.settings(venv).get("home", ""),
        *env.get("PATH", "").split(":"),
        os.path.join(sys.base_prefix, "bin"),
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
            timeout=_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return os.fsdecode(done.stdout).strip().rpartition("\n")[2]
