"""Programs from conda-forge that stand for other sites' Java, Python and glibc."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import need

from yarn_gpu.base.files import locked

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yarn-gpu-tests")
OLDEST_GLIBC = "2.17"


def java(version):
    """Its JAVA_HOME. It needs its dependencies only to draw."""
    return _installed(f"java-{version}", "--no-deps", f"openjdk={version}")


def python(version):
    return _installed(f"python-{version}", f"python={version}") / f"bin/python{version}"


def oldest_glibc():
    """The folder of the libraries of CentOS 7's glibc."""
    prefix = _installed(f"glibc-{OLDEST_GLIBC}", "--no-deps", f"sysroot_linux-64={OLDEST_GLIBC}")
    return prefix / "x86_64-conda-linux-gnu/sysroot/lib64"


def _installed(name, *arguments):
    prefix = _CACHE / name
    _CACHE.mkdir(parents=True, exist_ok=True)
    with locked(_CACHE / f"{name}.lock", lambda: None):
        if not (prefix / "complete").exists():
            need(shutil.which("micromamba"), "micromamba")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
            env = os.environ | {"CONDA_OVERRIDE_GLIBC": OLDEST_GLIBC}
            subprocess.run([*create, "--prefix", prefix, *arguments], env=env, check=True)
            (prefix / "complete").touch()
    return prefix
