"""Our own code and its libraries as one archive, so that nodes need nothing but Python."""

import contextlib
import hashlib
import importlib.util
import io
import platform
import py_compile
import shlex
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from yarn_gpu.hadoop.site import SHIPPED_FILE
from yarn_gpu.storage.store import Store

# The archive's name in a container.
FOLDER = "runtime"
# All that masters and workers import.
_MODULES = (
    "google._upb",
    "google.protobuf",
    "google.rpc",
    "grpc",
    "msgspec",
    "pathspec",
    "pynvml",
    "skein",
    "typing_extensions",
    "yaml",
    "yarn_gpu",
)
# A worker runs some of these as scripts, and puts others on a job's path.
_USED_BY_PATH = (
    "yarn_gpu/__init__.py",
    "yarn_gpu/training/",
    "yarn_gpu/worker/setup/launch_path/",
    "yarn_gpu/worker/metrics/matcher.py",
    # It finds the two folders beside its own file.
    "yarn_gpu/worker/setup/preparation.py",
    "yarn_gpu/worker/setup/rank_path/",
    "yarn_gpu/worker/processes/shim.py",
)
_UNNEEDED_SUFFIXES = (".pyc", ".pyi", ".jar", ".proto")
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_WANTED = f"{_VERSION} on {platform.machine()}"
# The probe may meet any version of Python, so it uses syntax that all of them know.
_PROBE = 'import os, sys; print("%d.%d on %s" % (sys.version_info[:2] + (os.uname()[4],)))'
_MAIN = Path(__file__).with_name("agent_main.py")
_NO_PYTHON_CODE = 78


def start_script(python: str | None, *arguments: str) -> str:
    """The shell script that runs one of our modules in a container."""
    usual = [str(Path(sys.base_prefix, "bin", f"python{_VERSION}")), f"python{_VERSION}", "python3"]
    # skein tells a master only whether its worker's exit code was 0. A worker that has started
    # exits with 0 only once it is dismissed. So a 0 before its first contact can mean "no Python".
    code = 0 if "yarn_gpu.worker" in arguments else _NO_PYTHON_CODE
    # Python runs isolated, so that nothing on the node or in the job's variables can clash with our
    # code.
    return f"""\
set -- {shlex.join([python] if python else usual)}
[ "$YARN_CONTAINER_RUNTIME_TYPE" = docker ] && set -- "$@" {shlex.join(usual)}
for python; do
  found=$("$python" -E -S -c {shlex.quote(_PROBE)} 2> /dev/null)
  [ "$found" = {shlex.quote(_WANTED)} ] && exec "$python" -I -S {FOLDER} {shlex.join(arguments)}
  tried="$tried $python is ${{found:-missing}}."
done
echo "yarn-gpu needs Python {_WANTED}, like its scheduler.$tried" >&2
exit {code}
"""


def explain_exit(diagnostics: str) -> str:
    """Explain YARN's diagnostics if they show that the master found no Python, or return ""."""
    if f"driver failed with exit code {_NO_PYTHON_CODE}," not in diagnostics:
        return ""
    return (
        f"The master's node has no Python {_WANTED}, which yarn-gpu needs on every node, like its "
        "scheduler. The operator must install it, or name it in yarn.python. "
    )


def publish(store: Store, site: bytes) -> str:
    """Store the archive unless it is there already, and return its name.

    The name is a hash of the content, so YARN's cache is never stale. `site` tells containers how
    to reach HDFS.
    """
    files = sorted(_files())
    digest = hashlib.sha256(_MAIN.read_bytes() + site)
    for name, path in files:
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    archive_name = f"runtime-{digest.hexdigest()[:32]}.tar"
    if archive_name not in store.names(""):
        with tempfile.TemporaryFile() as archive, contextlib.suppress(FileExistsError):
            _pack(files, site, archive)
            archive.seek(0)
            store.create_from(archive_name, archive)
    return archive_name


def _files() -> Iterator[tuple[str, Path]]:
    for module in _MODULES:
        spec = importlib.util.find_spec(module)
        if spec is None:
            raise ModuleNotFoundError(module)
        if not spec.submodule_search_locations:
            yield f"{module}.py", Path(str(spec.origin))
        for folder in map(Path, spec.submodule_search_locations or ()):
            site = folder.parents[module.count(".")]
            # A wheel keeps the shared libraries that it needs beside its package.
            for path in (*folder.rglob("*"), *site.glob(f"{module}.libs/*")):
                if path.is_file() and path.suffix not in _UNNEEDED_SUFFIXES:
                    yield path.relative_to(site).as_posix(), path


def _pack(files: list[tuple[str, Path]], site: bytes, out: IO[bytes]) -> None:
    """Write the archive. Most files go into one zip, as YARN may run `chmod` for each file."""
    modules = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:

        def add(name: str, data: bytes) -> None:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))

        with zipfile.ZipFile(modules, "w") as zipped:
            # Python finds a namespace package in a zip only by its folder's entry.
            for folder in sorted(
                {parent for name, _ in files for parent in Path(name).parents[:-1]}
            ):
                zipped.mkdir(folder.as_posix())
            zipped.writestr(SHIPPED_FILE, site)
            for name, path in files:
                on_disk = name.startswith(_USED_BY_PATH) or ".so" in path.suffixes
                write = add if on_disk else zipped.writestr
                write(name, path.read_bytes())
                if path.suffix == ".py":
                    # YARN's cache is read-only, so Python could not keep what it compiles.
                    cached = f"__pycache__/{path.stem}.{sys.implementation.cache_tag}.pyc"
                    beside = (Path(name).parent / cached).as_posix() if on_disk else f"{name}c"
                    write(beside, _compiled(name, path))
        add("modules.zip", modules.getvalue())
        add("__main__.py", _MAIN.read_bytes())


def _compiled(name: str, path: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch, "module.pyc")
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(str(path), str(compiled), name, True, 0, unchecked)
        return compiled.read_bytes()
