"""A copy of the scheduler's own Python as one archive, so that nodes and images need none."""

import hashlib
import importlib.util
import io
import marshal
import sys
import tempfile
import zipfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import BinaryIO

from yarn_gpu.bundles.environment import layout, packing
from yarn_gpu.bundles.environment.interpreter import LIBRARY_ARCHIVE, Interpreter
from yarn_gpu.bundles.environment.listing import Entry
from yarn_gpu.storage.store import Store
from yarn_gpu_scheduler.backends.yarn.publishing import store_once

# The archive's name in a container.
FOLDER = "interpreter"
# This is part of the archive's name, so another layout gets another name.
_LAYOUT = 2


def own_python() -> Interpreter:
    return Interpreter.of(Path(sys.base_prefix, "bin", f"python{layout.this_python_version()}"))


def publish(store: Store, python: Interpreter) -> str:
    """Store the archive unless it is there already, and return its name."""
    # Compiled modules are left out, because Python adds to them as it runs.
    facts = [
        (entry.name, entry.status.st_size, entry.status.st_mtime_ns)
        for entry in (*python.binaries, *python.library)
        if not entry.name.endswith(".pyc")
    ]
    name = f"python-{hashlib.sha256(ascii((_LAYOUT, facts)).encode()).hexdigest()[:32]}.tar"
    store_once(store, name, lambda out: _pack(python, out))
    return name


def _pack(python: Interpreter, out: BinaryIO) -> None:
    """Write the archive. It has few files, as YARN may run `chmod` for each.

    Masters and workers import from a zip. A job whose virtualenv needs this Python unpacks the tar.
    """
    with tempfile.TemporaryDirectory() as scratch:
        with (library := Path(scratch, LIBRARY_ARCHIVE)).open("wb") as file:
            packing.pack(python.library, {}, file)
        # Python looks for lib/python311.zip beside lib/python3.11.
        modules = Entry(f"{python.stdlib.replace('.', '')}.zip", "", library.stat())
        entries = [
            *python.relinked(Path(scratch)),
            Entry(LIBRARY_ARCHIVE, str(library), library.stat()),
            modules,
        ]
        packing.pack(entries, {modules.name: _zipped_modules(python)}, out)


def _zipped_modules(python: Interpreter) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zipped:
        for entry in python.library:
            name = entry.name.removeprefix(f"{python.stdlib}/")
            if name.endswith(".py") and "/tests/" not in name:
                code = SourceFileLoader(name, entry.path).get_code(name)
                # With no source beside it, the rest of the header is not checked.
                header = importlib.util.MAGIC_NUMBER + bytes(12)
                zipped.writestr(f"{name}c", header + marshal.dumps(code))
    return content.getvalue()
