"""Our own code and its libraries as one archive, which masters and workers run from."""

import hashlib
import importlib.util
import io
import py_compile
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from yarn_gpu.hadoop.site import SHIPPED_FILE
from yarn_gpu.storage.store import Store
from yarn_gpu_scheduler.backends.yarn.publishing import store_once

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
_MAIN = Path(__file__).with_name("agent_main.py")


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
    store_once(store, archive_name, lambda out: _pack(files, site, out))
    return archive_name


def binaries() -> list[Path]:
    return [path for _, path in _files() if ".so" in path.suffixes]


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
