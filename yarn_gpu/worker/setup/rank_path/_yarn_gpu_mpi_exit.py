"""Imported by MPI ranks: makes a failing mpi4py rank really exit.

Left alone, such a rank waits in MPI_Finalize for peers that wait for it, and the gang holds its
GPUs for ever. This runs in the job's Python, which may be much older than ours.
"""

import atexit
import builtins
import contextlib
import os
import sys
import threading

_failures = []  # type: list[int]


def _skip_finalize() -> None:
    """Registered first, so it runs after the program's own exit handlers."""
    # The interpreter sets this for an uncaught exception, whoever has replaced the excepthook.
    # pytest and IPython set it too, for errors that they survive.
    if hasattr(sys, "last_value") and not {"pytest", "IPython"} & set(sys.modules):
        _failures.append(1)
    if _failures and "mpi4py.MPI" in sys.modules:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(_failures[0])


class _Exit(SystemExit):
    """Only when an exit is not caught does the interpreter read `code` with no caller."""

    def __getattribute__(self, name: str) -> object:
        if name == "code" and sys._getframe().f_back is None:
            _failures.append(self.args[0] if isinstance(self.args[0], int) else 1)
        return super().__getattribute__(name)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _exit(status: object = None) -> None:
    # Python ignores a plain SystemExit in another thread, but reports a subclass.
    raise (_Exit if _in_main_thread() and status not in (None, 0) else SystemExit)(status)


def _watch_plain_exits() -> None:
    """`raise SystemExit(1)` calls nothing that can be replaced, so its class has to be changed."""
    import ctypes
    import gc

    members = gc.get_referents(SystemExit.__dict__)[0]
    real = members["code"]

    def read(error: SystemExit) -> object:
        code = real.__get__(error)
        if sys._getframe().f_back is None and _in_main_thread() and code not in (None, 0):
            _failures.append(code if isinstance(code, int) else 1)
        return code

    forget_lookups = ctypes.pythonapi.PyType_Modified
    members["code"] = property(read, real.__set__, real.__delete__)
    forget_lookups(ctypes.py_object(SystemExit))


# A Python without ctypes, or other than CPython, does without.
with contextlib.suppress(ImportError, AttributeError, LookupError, TypeError):
    _watch_plain_exits()
atexit.register(_skip_finalize)
sys.exit = builtins.exit = builtins.quit = _exit  # type: ignore[assignment]
