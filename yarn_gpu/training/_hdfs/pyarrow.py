"""Sends pyarrow's hdfs:// URLs through fsspec, since its own client needs libhdfs."""

from __future__ import annotations

import contextlib
import gc
from typing import Any
from urllib.parse import unquote

_SCHEMES = ("hdfs://", "viewfs://")


def install(fs: Any) -> None:
    """`fs` is the module `pyarrow.fs`."""
    native = fs.FileSystem.from_uri

    def from_uri(uri: Any) -> Any:
        if not (isinstance(uri, str) and uri.startswith(_SCHEMES)):
            return native(uri)
        from fsspec.core import url_to_fs

        file_system, path = url_to_fs(uri)
        return fs.PyFileSystem(fs.FSSpecHandler(file_system)), unquote(path)

    class HadoopFileSystem(fs.PyFileSystem):  # type: ignore[misc]
        """The job's own login and the site's settings take the place of the other arguments."""

        def __init__(self, host: str, port: int = 8020, **options: Any) -> None:
            import fsspec

            scheme, _, host = host.rpartition("://")
            host, _, own_port = host.rstrip("/").partition(":")
            file_system = fsspec.filesystem(
                scheme or "hdfs",
                host=host,
                port=int(own_port or port),
                **(options.get("extra_conf") or {}),
            )
            super().__init__(fs.FSSpecHandler(file_system))

        @staticmethod
        def from_uri(uri: str) -> Any:
            return from_uri(uri)[0]

    fs.HadoopFileSystem = HadoopFileSystem
    # pyarrow, pandas and Ray all call this method. Its class is compiled, and so takes no
    # assignment. In a Python without ctypes, the method stays as it is.
    with contextlib.suppress(ImportError):
        import ctypes

        gc.get_referents(fs.FileSystem.__dict__)[0]["from_uri"] = staticmethod(from_uri)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(fs.FileSystem))
