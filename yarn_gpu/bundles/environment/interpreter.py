"""Lists a Python installation in a form that runs from any folder on another machine.

That machine needs only a glibc as new as the one that the Python was built for.
"""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from yarn_gpu.bundles.environment.listing import Entry
from yarn_gpu.errors import BadInputError

# In a packed virtualenv, the tar of its Python. It is part of a stored format.
BROUGHT_ARCHIVE = ".yarn-gpu-python.tar"
# In the Python that masters and workers run on, the tar of the files that only jobs need.
LIBRARY_ARCHIVE = "library.tar"

# This script runs in the Python that is to be listed, which may be old.
_DESCRIBE = """\
import json, os, sys, sysconfig
modules = [path for path in sys.path if path.endswith("lib-dynload")]
version = "%d.%d%s" % (sys.version_info[:2] + ("t" if "t" in sys.abiflags else "",))
include = sysconfig.get_config_var("INCLUDEPY")
if not os.path.isdir(include):
    include = os.path.join(sys.prefix, "include", os.path.basename(include))
paths = [sys.executable, os.path.dirname(os.__file__), modules[0], include]
print(json.dumps([version, sysconfig.get_config_var("MULTIARCH") or "", *paths]))
"""
_UNNEEDED = re.compile(
    r"(site|dist)-packages|sitecustomize\..*|test|idlelib|tkinter|turtledemo|config-3.*"
    r"|.*\.opt-[12]\.pyc|(_tkinter|_test|_ctypes_test|_?xx).*\.so"
)
_LINKED = re.compile(r"^\t(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
# These belong together with the machine's loader.
_GLIBC = re.compile(r"ld-linux.*|lib(anl|c|dl|m|mvec|pthread|resolv|rt|util)\.so.*|libnsl\.so\.1")
_GLIBC_VERSION = re.compile(rb"\0GLIBC_2\.([0-9]+)[.0-9]*(?=\0)")


class Interpreter(NamedTuple):
    """The files of a Python, under the names that they have in a copy of it."""

    # Such as "lib/python3.11", or "lib64/python3.11" on Red Hat's systems.
    stdlib: str
    # The program, its compiled modules and the shared libraries that they need.
    binaries: list[Entry]
    # The rest of the standard library, and the headers, with which Triton compiles its kernels.
    library: list[Entry]
    # The names of the binaries that need one of the shared libraries.
    linked: frozenset[str]

    @classmethod
    def of(cls, program: Path) -> "Interpreter":
        """`program` is the Python itself, and not a virtualenv's."""
        version, multiarch, executable, stdlib, modules, include = json.loads(
            _output([program, "-I", "-S", "-c", _DESCRIBE])
        )
        name = Path(*Path(stdlib).parts[-2:]).as_posix()
        binaries = [_entry(f"bin/python{version}", executable)]
        binaries += _walk(modules, f"{name}/lib-dynload")
        library = [each for each in _walk(stdlib, name) if "/lib-dynload/" not in each.name]
        parent, headers = os.path.split(include)
        library += _walk(include, f"include/{headers}")
        if multiarch:
            # Debian's pyconfig.h only includes <x86_64-linux-gnu/python3.11/pyconfig.h>.
            apart = f"{multiarch}/{headers}"
            library += _walk(f"{parent}/{apart}", f"include/{headers}/{apart}")
        needs = {binary.name: _shared_libraries(binary.path) for binary in binaries}
        shared = {f"lib/{key}": path for found in needs.values() for key, path in found.items()}
        needs |= {key: _shared_libraries(path) for key, path in shared.items()}
        binaries += [_entry(*pair) for pair in sorted(shared.items())]
        return cls(name, binaries, library, frozenset(filter(needs.get, needs)))

    def relinked(self, scratch: Path) -> Iterator[Entry]:
        """Yield the binaries, changed to look for their shared libraries in the copy."""
        # Every worker imports this module, and none needs this slow import.
        import importlib.metadata

        files = importlib.metadata.files("patchelf") or ()
        [patchelf] = (str(file.locate()) for file in files if file.name == "patchelf")
        for number, binary in enumerate(self.binaries):
            if binary.name not in self.linked:
                yield binary
                continue
            copy = shutil.copyfile(binary.path, scratch / f"binary-{number}")
            copy.chmod(0o755)
            folder = os.path.relpath("lib", os.path.dirname(binary.name))
            # Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, in which a node or an image
            # may name a folder with older libraries.
            _output([patchelf, "--force-rpath", "--set-rpath", f"$ORIGIN/{folder}", copy])
            yield _entry(binary.name, str(copy))


def oldest_glibc(binaries: Iterable[str | Path]) -> str:
    """Return the oldest version of glibc with which all these files load, such as "2.17"."""
    found = (_GLIBC_VERSION.findall(Path(path).read_bytes()) for path in binaries)
    return f"2.{max((int(minor) for minors in found for minor in minors), default=0)}"


def _walk(folder: str, prefix: str) -> Iterator[Entry]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _UNNEEDED.fullmatch(name))
        for name in sorted(files):
            if not _UNNEEDED.fullmatch(name) and os.path.isfile(path := f"{parent}/{name}"):
                yield _entry(prefix + path.removeprefix(folder), path)


def _entry(name: str, path: str) -> Entry:
    return Entry(name, os.path.realpath(path), os.stat(path))


def _shared_libraries(binary: str) -> dict[str, str]:
    """Return the paths, by name, of all that a binary loads besides glibc."""
    # ldd fails for a file that loads nothing.
    done = subprocess.run(["ldd", os.path.realpath(binary)], capture_output=True, check=False)
    linked = _LINKED.findall(os.fsdecode(done.stdout))
    named = {os.path.basename(name or path): path for name, path in linked}
    return {name: path for name, path in named.items() if not _GLIBC.fullmatch(name)}


def _output(command: list[str | Path]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:]
        raise BadInputError(f"its Python cannot be copied, because {command[0]} says: {said}")
    return done.stdout
