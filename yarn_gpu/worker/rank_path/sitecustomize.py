"""On every rank's path. Any Python that a job starts runs this, so even Python 2 must parse it."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))

if os.environ.get("YARN_GPU_STACK_FILE"):
    try:
        # `signal` would cost every start the import of `enum`.
        import _signal
        import faulthandler

        _flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        _file = os.open(os.environ["YARN_GPU_STACK_FILE"], _flags, 0o600)
        # See worker/stacks.py. With a handler for SIGWINCH, curses would not set its own.
        faulthandler.register(_signal.SIGURG, _file, all_threads=False)
    except (ImportError, OSError, AttributeError, RuntimeError):
        pass

try:
    import importlib.machinery
    import importlib.util
except ImportError:
    pass
else:
    # The one that this hides.
    _path = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    _found = importlib.machinery.PathFinder.find_spec("sitecustomize", _path)
    if _found and _found.loader:
        _found.loader.exec_module(importlib.util.module_from_spec(_found))
    if {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK"} & set(os.environ):
        importlib.import_module("_yarn_gpu_mpi_exit")
