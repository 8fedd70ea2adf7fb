"""Build a virtualenv from a requirements file, with the submitter's own pip settings."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.text import wide_encoding

_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(.+)")
_EDITABLE = re.compile(r"(?:-e\s*|--editable[\s=]+)(.+)")
_LOCAL = re.compile(r"(?:[\w.\[\],-]+\s*@\s*)?file:(?://)?(.+)|([./].*|[^\s:@]+\.whl|[\w.-]+/.*)")
_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")


def find_python(name: str | None) -> str:
    if name is None:
        return os.path.realpath(sys.executable)
    program = shutil.which(f"python{name}" if re.fullmatch(r"[0-9.]+t?", name) else name)
    if program:
        # Asked, since it may be a shim that picks a version.
        ask = [program, "-I", "-c", "import os, sys; print(os.path.realpath(sys.executable))"]
        done = subprocess.run(ask, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode == 0 and done.stdout.strip():
            return os.fsdecode(done.stdout.strip())
    raise BadInputError(
        f"this machine has no working Python {name!r}. Install it, or change runtime.python"
    )


def recipe(file: Path) -> str:
    """A digest of all the local files that decide what is installed."""
    digest = hashlib.sha256()
    for part in _inputs(file, file.parent, set()):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()


def _inputs(file: Path, base: Path, seen: set[Path]) -> Iterator[bytes]:
    if file in seen:
        return
    seen.add(file)
    yield (content := file.read_bytes())
    encoding = wide_encoding(content) or ("utf-16" if b"\0" in content else "utf-8-sig")
    text = content.decode(encoding, errors="replace")
    for written in text.replace("\\\n", "").splitlines():
        line = re.sub(r"(^|\s)#.*", "", written).strip()
        if (included := _INCLUDE.fullmatch(line)) and "://" not in line:
            yield from _inputs((file.parent / included[1].strip("'\"")).resolve(), base, seen)
            continue
        editable = _EDITABLE.fullmatch(line)
        if local := _LOCAL.fullmatch(editable[1].strip("'\"") if editable else line):
            name = re.split(r"\[|;|\s--|#", local[1] or local[2])[0].strip()
            yield from _local_inputs((base / name).resolve(), line, editable=bool(editable))
        elif editable and (base / editable[1]).is_dir():
            yield from _local_inputs((base / editable[1]).resolve(), line, editable=True)


def _local_inputs(path: Path, line: str, *, editable: bool) -> Iterator[bytes]:
    if path.is_file():
        yield ascii((str(path), path.stat().st_size, path.stat().st_mtime_ns)).encode()
    elif path.is_dir() and not editable:
        raise BadInputError(
            f"its line {line!r} installs a copy of a folder, and later edits would not reach "
            "the kept build. Put -e before it, or name a wheel"
        )
    else:
        yield os.fsencode(path)
        projects = (path / name for name in _PROJECT_FILES)
        yield from (project.read_bytes() for project in projects if project.is_file())


def is_built(venv: Path) -> bool:
    return venv.with_suffix(".built").exists() and (venv / "bin/python").exists()


def build(file: Path, python: str, venv: Path) -> None:
    """In place, since a virtualenv cannot be renamed."""
    done = venv.with_suffix(".built")
    done.unlink(missing_ok=True)
    shutil.rmtree(venv, ignore_errors=True)
    try:
        _run([python, "-I", "-m", "venv", str(venv)], file.parent, f"{python} -m venv")
        pip = [str(venv / "bin/python"), "-I", "-m", "pip", "--disable-pip-version-check"]
        _run([*pip, "install", "--no-input", "-r", str(file)], file.parent, "pip")
    except BaseException:
        shutil.rmtree(venv, ignore_errors=True)
        raise
    done.touch()


def _run(command: list[str], folder: Path, name: str) -> None:
    """Its output is the progress to show, but stdout is for the job's id alone."""
    # Settings that would put the packages elsewhere.
    env = {key: os.environ[key] for key in os.environ.keys() - {"PIP_TARGET", "PIP_PREFIX"}}
    code = subprocess.call(
        command, cwd=folder, env=env | {"PIP_USER": "0"}, stdin=subprocess.DEVNULL, stdout=2
    )
    if code:
        raise BadInputError(f"{name} failed with code {code}. Its output above says why")
