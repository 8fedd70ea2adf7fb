"""Stores the files that every container gets. Each file's name stands for its content."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import BinaryIO

from yarn_gpu.storage.store import Store


def store_once(store: Store, name: str, write: Callable[[BinaryIO], None]) -> None:
    """Store what `write` writes, unless the file is there or another scheduler stores it first."""
    if name not in store.names(""):
        with tempfile.TemporaryFile() as file, contextlib.suppress(FileExistsError):
            write(file)
            file.seek(0)
            store.create_from(name, file)
