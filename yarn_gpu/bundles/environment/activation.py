"""Sets the variables that an environment's `activate` script would set."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from yarn_gpu.base.certificates import system_bundle
from yarn_gpu.bundles.environment import layout
from yarn_gpu.errors import BadInputError

_TIMEOUT_S = 100
# These variables would point at another environment, such as the submitter's.
_STALE = ("PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX")
_SET_BY_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_SOURCE_ALL = """\
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >&2; done
exec "$0" -I -S -c 'import json, os; print(json.dumps(dict(os.environ)))'
"""


def activate(prefix: Path, env: dict[str, str], own: Collection[str]) -> None:
    """Change `env` in place. The job's `own` variables win, though PATH gains a first folder."""
    kept = {name: env[name] for name in own if name in env and name != "PATH"}
    for name in _STALE:
        env.pop(name, None)
    env["PATH"] = f"{prefix}/bin:{env.get('PATH', os.defpath)}"
    if (prefix / "conda-meta").is_dir():
        # A conda environment would otherwise take packages from ~/.local first.
        env |= {"CONDA_PREFIX": str(prefix), "PYTHONNOUSERSITE": "1", **_conda_variables(prefix)}
        if any(prefix.glob("etc/conda/activate.d/*.sh")):
            shell = shutil.which("bash") or "/bin/sh"
            said = _run([shell, "-c", _SOURCE_ALL, sys.executable], env, "an activation script")
            env |= {
                name: text for name, text in json.loads(said).items() if name not in _SET_BY_SHELL
            }
    elif (prefix / "pyvenv.cfg").is_file():
        env["VIRTUAL_ENV"] = str(prefix)
        if layout.brought_python(prefix).is_dir():
            # A copied Python would look for these where its own machine keeps them.
            env.setdefault("PYTHONTZPATH", "/usr/share/zoneinfo")
            if bundle := system_bundle():
                env.setdefault("SSL_CERT_FILE", bundle)
    env |= kept
    _check_python(prefix, env)


def _conda_variables(prefix: Path) -> dict[str, str]:
    """Return the variables that packages set, overridden by those of `conda env config vars`."""
    found: dict[str, object] = {}
    try:
        for path in sorted(prefix.glob("etc/conda/env_vars.d/*.json")):
            found |= json.loads(path.read_bytes())
        if (path := prefix / "conda-meta/state").exists():
            found |= json.loads(path.read_bytes()).get("env_vars", {})
    except (ValueError, TypeError, AttributeError):
        raise BadInputError(f"its {path.relative_to(prefix)} is damaged") from None
    return {name: str(text) for name, text in found.items() if text != "***unset***"}


def _check_python(prefix: Path, env: dict[str, str]) -> None:
    """Check the environment's Python. With a broken link, ranks would silently run another."""
    python, wanted = prefix / "bin/python", layout.python_version(prefix)
    if not os.path.lexists(python):
        return
    if not python.exists():
        raise BadInputError(
            f"it needs Python {wanted} at {os.path.realpath(python)}, which this node lacks"
        )
    ask = "import sys; print('%d.%d' % sys.version_info[:2])"
    found = _run([str(python), "-E", "-S", "-c", ask], env, "its Python").decode().strip()
    if wanted and found != wanted.removesuffix("t"):
        raise BadInputError(
            f"it was made with Python {wanted}, but its {os.path.realpath(python)} is {found} on "
            "this node. Make it again"
        )


def _run(command: list[str], env: dict[str, str], name: str) -> bytes:
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
        if done.returncode == 0 and done.stdout:
            return done.stdout
        said = done.stderr.decode(errors="replace").strip()[-300:] or f"code {done.returncode}"
    except OSError as error:
        said = str(error.strerror)
    except subprocess.TimeoutExpired:
        said = f"it took over {_TIMEOUT_S} s"
    raise BadInputError(f"{name} does not run on this node, a {layout.this_platform()}: {said}")
