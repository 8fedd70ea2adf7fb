"""On the path of a command that may start its own ranks. Even Python 2 must parse this."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    __import__("_yarn_gpu_launch_hooks")

# This file hides worker/rank_path/sitecustomize.py, which is next on the path and runs next.
_index = sys.path.index(os.path.dirname(__file__))
del sys.path[_index]
__file__ = os.path.join(sys.path[_index], "sitecustomize.py")
with open(__file__) as _source:
    _code = compile(_source.read(), __file__, "exec")
exec(_code)
