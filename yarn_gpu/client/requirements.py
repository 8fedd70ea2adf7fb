"""Build a virtualenv from a requirements file, with the submitter's own pip settings."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from yarn_gpu.base.files import write_private
from yarn_gpu.bundles.environment import layout
from yarn_gpu.client.pip_inputs import as_source, pip_inputs, without_logins
from yarn_gpu.client.pip_versions import files_in, version_of
from yarn_gpu.errors import BadInputError

_SOURCE_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz|txz|tlz|tar\.\w+)($|[#?])", re.IGNORECASE)
# Settings that would put the packages elsewhere.
_DESTINATION_VARIABLES = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")


def find_python(name: str | None) -> str:
    if name is None:
        return os.path.realpath(sys.executable)
    program = shutil.which(f"python{name}" if re.fullmatch(r"[0-9.]+t?", name) else name)
    if program:
        # The program is asked for its real path, because it may be a shim that picks a version.
        ask = [program, "-I", "-c", "import os, sys; print(os.path.realpath(sys.executable))"]
        done = subprocess.run(ask, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode == 0 and done.stdout.strip():
            return os.fsdecode(done.stdout.strip())
    raise BadInputError(
        f"this machine has no working Python {name!r}. Install it, or change runtime.python"
    )


class Recipe:
    """A requirements file, and all else that decides what pip installs from it."""

    def __init__(self, file: Path, python: str, workdir: Path) -> None:
        self._file = file
        self._python = python
        self._inputs = inputs = pip_inputs(file)
        # The nodes will not have these folders, so they are installed as copies.
        self._copied = sorted(
            folder for folder in inputs.editables if not Path(folder).is_relative_to(workdir)
        )
        self._sources = inputs.sources.union(self._copied)
        self._editables = inputs.editables.difference(self._copied)
        paths = sorted(filter(os.path.isabs, self._sources | inputs.links))
        # Recipes with one key share a build, which is replaced when it is out of date.
        self.key = (python, inputs.lines, paths, sorted(self._editables))

    def build(self, venv: Path, say: Callable[[str], None]) -> None:
        """Build the virtualenv unless it is up to date. It is built in place, as it cannot move."""
        note = venv.with_suffix(".json")
        # The versions are read before the build, so that an edit during it causes another build.
        uses = {"source": self._sources, "editable": self._editables, "links": self._inputs.links}
        versions = {
            f"{use} {without_logins(source)}": version_of(source, use)
            for use, sources in uses.items()
            for source in sources
        }
        versions["settings"] = hashlib.sha256(ascii(self._inputs.settings).encode()).hexdigest()
        if (venv / "bin/python").exists() and _is_current(note, versions, say):
            return
        say(f"Building an environment from {self._file}.")
        note.unlink(missing_ok=True)
        shutil.rmtree(venv, ignore_errors=True)
        try:
            used = self._install(venv)
        except BaseException:
            shutil.rmtree(venv, ignore_errors=True)
            raise
        further = {source: version_of(source) for source in used - self._sources - self._editables}
        write_private(note, json.dumps({"named": versions, "further": further}).encode())

    def _install(self, venv: Path) -> set[str]:
        """Install the requirements, and return the local paths that pip took packages from."""
        folder, report = self._file.parent, venv.with_name("report.json")
        report.unlink(missing_ok=True)
        _run([self._python, "-I", "-m", "venv", str(venv)], folder, f"{self._python} -m venv")
        pip = [str(venv / "bin/python"), "-I", "-m", "pip", "--disable-pip-version-check"]
        pip += ["install", "--no-input"]
        if _has_source_archive(self._sources | self._inputs.links):
            # pip would reuse the wheel that it built from an earlier archive of the same name.
            pip.append("--no-cache-dir")
        # The report is requested in a variable, which a pip before 22.2 ignores.
        _run([*pip, "-r", str(self._file)], folder, "pip", PIP_REPORT=str(report))
        installed = json.loads(report.read_bytes())["install"] if report.exists() else []
        urls = [each["download_info"]["url"] for each in installed]
        editable = {os.path.realpath(each.source) for each in layout.editables(venv)}
        if copied := [path for path in self._copied if path in editable]:
            _run([*pip, "--no-deps", "--force-reinstall", *copied], folder, "pip")
        return {as_source(url, folder) for url in urls if url.startswith("file:")}


def _is_current(note: Path, versions: dict[str, str | None], say: Callable[[str], None]) -> bool:
    try:
        built = json.loads(note.read_bytes())
    except (OSError, ValueError):
        return False
    if versions.keys() != built["named"].keys():
        return False
    known = {name: version for name, version in versions.items() if version is not None}
    if any(built["named"][name] != version for name, version in known.items()):
        return False
    if any(version_of(path) != version for path, version in built["further"].items()):
        return False
    for name in sorted(versions.keys() - known.keys()):
        url = name.partition(" ")[2]
        say(f"Warning: cannot tell whether {url} has changed, so the last build of it is used.")
    return True


def _has_source_archive(sources: Iterable[str]) -> bool:
    names = (name for source in sources for name in (source, *files_in(source)))
    return any(map(_SOURCE_ARCHIVE.search, names))


def _run(command: list[str], folder: Path, name: str, **variables: str) -> None:
    """Run a command with its output on stderr, because stdout is only for the job's id."""
    env = {key: os.environ[key] for key in os.environ.keys() - _DESTINATION_VARIABLES} | variables
    code = subprocess.call(
        command, cwd=folder, env=env | {"PIP_USER": "0"}, stdin=subprocess.DEVNULL, stdout=2
    )
    if code:
        raise BadInputError(f"{name} failed with code {code}. Its output above says why")
