"""On every rank's path. Any Python that a job starts runs this, so even Python 2 must parse it."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))

if os.environ.get("YARN_GPU_STACK_FILE"):
    try:
        # `signal` would cost every start the import of `enum`.
        import _signal  # type: ignore[import-not-found]
        import faulthandler

        _flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        _file = os.open(os.environ["YARN_GPU_STACK_FILE"], _flags, 0o600)
        # See worker/processes/stack_signal.py. A handler for SIGWINCH would disturb curses.
        faulthandler.register(_signal.SIGURG, _file, all_threads=False)
    except (ImportError, OSError, AttributeError, RuntimeError):
        pass

if sys.version_info >= (3, 8) and "YARN_GPU_OWN_DEVICES" in os.environ:
    __import__("_yarn_gpu_devices")

# The worker adds this folder to the path only for a command that may start its own ranks.
_launch_path = os.path.join(os.path.dirname(_here), "launch_path")
if sys.version_info >= (3, 8) and _launch_path in sys.path:
    __import__("_yarn_gpu_launch_hooks")
sys.path[:] = [entry for entry in sys.path if entry != _launch_path]

if sys.version_info[0] > 2 and {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK"} & set(os.environ):
    __import__("_yarn_gpu_mpi_exit")

if sys.version_info >= (3, 8) and os.environ.get("YARN_GPU_ADAPTER") == "auto":
    __import__("_yarn_gpu_adapter_hook")

if sys.version_info >= (3, 8):  # noqa: UP036
    __import__("_yarn_gpu_hdfs_hook")

# The sitecustomize that this file hides runs next, as if this folder had never been on the path.
# One that is earlier on the path has run already, and may be what started this file.
_ours = [index for index, entry in enumerate(sys.path) if os.path.abspath(entry) == _here]
_later = [entry for entry in sys.path[min(_ours or [0]) :] if os.path.abspath(entry) != _here]
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
if sys.version_info >= (3,):  # noqa: UP036
    import importlib.machinery

    _found = importlib.machinery.PathFinder.find_spec("sitecustomize", _later)
    if _found and _found.loader:
        import importlib.util

        sys.modules["sitecustomize"] = importlib.util.module_from_spec(_found)
        _found.loader.exec_module(sys.modules["sitecustomize"])
else:
    import imp

    # Python ignores the ImportError if there is none.
    imp.load_module("sitecustomize", *imp.find_module("sitecustomize", _later))
