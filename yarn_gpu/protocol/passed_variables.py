"""The part of the caller's environment that is passed on.

A scheduler outlives the shell that started it, so these are lists of what may pass: one shell's
secrets must not reach later jobs.
"""

import os
import sys
from collections.abc import Iterable, Mapping

from yarn_gpu.base.files import home

_FOR_JOBS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_FOR_SCHEDULER = (
    *_FOR_JOBS,
    *("HOME", "USER", "LOGNAME", "LANG", "TZ", "TMPDIR", "XDG_CACHE_HOME"),
    *("JAVA_HOME", "CUDA_HOME"),
)
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_FOR_DOWNLOADS = ("MAVEN_OPTS", "MAVEN_ARGS", *_PROXIES, *map(str.upper, _PROXIES))


def for_job() -> dict[str, str]:
    """Return the variables that give a job on this machine the submitter's programs and GPUs."""
    return {"PATH": _search_path(), **_pick((*_FOR_JOBS, "CUDA_VISIBLE_DEVICES"))}


def without_scheduler_paths(env: Mapping[str, str], sent: Mapping[str, str]) -> dict[str, str]:
    """Drop the scheduler's own search paths from `env`, if the submitter has `sent` theirs."""
    stale = _FOR_JOBS if "PATH" in sent else ()
    return {name: value for name, value in env.items() if name not in stale}


def for_scheduler() -> dict[str, str]:
    locale = [name for name in os.environ if name.startswith("LC_")]
    return {
        "PATH": _search_path(),
        "YARN_GPU_HOME": str(home()),
        **_pick((*_FOR_SCHEDULER, *locale)),
    }


def for_personal_scheduler() -> dict[str, str]:
    """Its jobs may name HDFS. A sandbox, in contrast, has a Hadoop of its own."""
    return {**for_scheduler(), **_pick(("HADOOP_CONF_DIR",))}


def for_sandbox() -> dict[str, str]:
    return {**for_scheduler(), **_pick(_FOR_DOWNLOADS)}


def _pick(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _search_path() -> str:
    """Return PATH as it would be if the virtualenv of this program had been activated."""
    path = os.environ.get("PATH") or os.defpath
    program = sys.argv[0] if os.path.basename(sys.argv[0]) == "yarn-gpu" else sys.executable
    # Links stay unresolved: pipx links to a private virtualenv that is not the user's own.
    folder = os.path.dirname(os.path.abspath(program))
    on_path = folder in map(os.path.normpath, path.split(os.pathsep))
    if on_path or not os.path.isfile(os.path.join(folder, "python")):
        return path
    return folder + os.pathsep + path
