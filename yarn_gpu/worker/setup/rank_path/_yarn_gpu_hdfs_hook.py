"""Lets fsspec and pyarrow open hdfs:// URLs through hdfs-native, if the job has that.

Every Python of a job imports this, so it stays light.
"""

import os

from _yarn_gpu_import_hook import call_after_import  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def _has_hdfs_native() -> bool:
    import importlib.util

    return importlib.util.find_spec("hdfs_native") is not None


def _register(fsspec: "ModuleType") -> None:
    # hdfs-native has registered its own classes, and fsspec imports ours only when it needs one.
    if _has_hdfs_native():
        for scheme, name in (("hdfs", "HdfsFileSystem"), ("viewfs", "ViewfsFileSystem")):
            fsspec.register_implementation(scheme, f"yarn_gpu.training._hdfs.fsspec.{name}", True)


def _redirect(pyarrow_fs: "ModuleType") -> None:
    # The worker sets this variable on a node that has libhdfs, which pyarrow then uses.
    if not os.environ.get("ARROW_LIBHDFS_DIR") and _has_hdfs_native():
        import importlib

        importlib.import_module("yarn_gpu.training._hdfs.pyarrow").install(pyarrow_fs)


call_after_import({"fsspec": _register, "pyarrow.fs": _redirect})
