"""The copy of the scheduler's Python, on which masters and workers run."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import conda_forge
import pytest
from harness import BIN, need

from yarn_gpu.bundles.environment.interpreter import Interpreter, oldest_glibc
from yarn_gpu.bundles.environment.layout import this_python_version
from yarn_gpu.storage.store import open_store
from yarn_gpu_scheduler.backends.yarn import agent_archive, python_archive
from yarn_gpu_scheduler.backends.yarn.start_script import needed_glibc

PROGRAM = f"bin/python{this_python_version()}"
LOOK_AROUND = """
import asyncio, bz2, ctypes, json, lzma, sqlite3, ssl, sys, uuid, zlib
mapped = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
print(json.dumps([[*sys.path, sys.executable, asyncio.__file__], sorted(mapped)]))
"""
GLIBC = ("ld-", "libc.", "libc-", "libm.", "libm-", "libdl", "libpthread", "librt", "libutil")


def unpacked(folder, python):
    name = python_archive.publish(open_store(str(folder)), python)
    with tarfile.open(folder / name) as archive:
        assert len(archive.getnames()) < 120
        archive.extractall(folder / "interpreter", filter="data")
    return folder / "interpreter"


def test_the_copy_uses_nothing_of_this_machine_but_glibc(tmp_path):
    copy = unpacked(tmp_path, python_archive.own_python())
    # GPU nodes and images often name the system's own folder there.
    env = {"LD_LIBRARY_PATH": "/usr/lib/x86_64-linux-gnu:/usr/lib64"}
    output = subprocess.check_output([copy / PROGRAM, "-I", "-S", "-c", LOOK_AROUND], env=env)
    paths, mapped = json.loads(output)
    assert all(path.startswith(f"{copy}/") for path in paths), paths
    outside = [Path(path).name for path in mapped if not path.startswith(f"{copy}/")]
    assert all(name.startswith((*GLIBC, "gconv")) for name in outside), outside
    assert any("libssl" in path or "_ssl" in path for path in mapped)

    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.tar")}
    python_archive.publish(open_store(str(tmp_path)), python_archive.own_python())
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.tar")} == stored


@pytest.mark.slow
@pytest.mark.extended
def test_the_headers_of_the_systems_python_are_complete(tmp_path):
    """Debian keeps one of them in a folder for the architecture."""
    need(any(Path("/usr/include").glob("python3*/Python.h")), "python3-dev")
    for entry in Interpreter.of(Path("/usr/bin/python3").resolve()).library:
        if entry.name.startswith("include/"):
            (tmp_path / entry.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry.path, tmp_path / entry.name)
    [folder] = tmp_path.glob("include/*")
    used = subprocess.check_output(["gcc", "-M", "-I", folder, folder / "Python.h"], text=True)
    own = [path for path in used.split() if "/python3" in path]
    assert own
    assert all(path.startswith(f"{folder}/") for path in own), own


def test_our_libraries_need_no_more_than_the_oldest_glibc_that_the_manual_names():
    needed = oldest_glibc(agent_archive.binaries())
    assert 2 < int(needed[2:]) <= int(conda_forge.OLDEST_GLIBC[2:])


@pytest.mark.slow
def test_conda_forges_python_runs_on_the_oldest_glibc(tmp_path):
    python = Interpreter.of(conda_forge.python(this_python_version()))
    assert needed_glibc(python) == conda_forge.OLDEST_GLIBC
    program, glibc = unpacked(tmp_path, python) / PROGRAM, conda_forge.oldest_glibc()
    loader = glibc / "ld-linux-x86-64.so.2"
    subprocess.run([BIN / "patchelf", "--set-interpreter", loader, program], check=True)
    ask = f"{LOOK_AROUND}\nimport os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    env = {"LD_LIBRARY_PATH": str(glibc)}
    output = subprocess.check_output([program, "-I", "-S", "-c", ask], env=env, text=True)
    assert output.endswith(f"glibc {conda_forge.OLDEST_GLIBC}\n")
