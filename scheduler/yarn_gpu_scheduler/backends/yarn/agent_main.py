"""The `__main__.py` of the agent archive: `python runtime MODULE [ARGUMENT...]`."""

import gc
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOTS = (_HERE, f"{_HERE}/modules.zip")


class _SplitPackages:
    """A package may be in both roots, since a compiled module cannot be loaded from a zip."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        parents = name.split(".")[:-1]
        return PathFinder.find_spec(name, ["/".join((root, *parents)) for root in _ROOTS])


if __name__ == "__main__":
    # With the default of 700, useless collections take about 20 ms during the imports.
    gc.set_threshold(10_000)
    sys.path[:1] = _ROOTS
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SplitPackages)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
