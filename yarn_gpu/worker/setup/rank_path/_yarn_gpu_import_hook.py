"""Calls a function once a module has been imported. It imports nothing itself, to stay light."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callback = Callable[[ModuleType], None]


def call_after_import(callbacks: "Mapping[str, Callback]") -> None:
    """`callbacks` has a function for each module's name, which is called with the module."""
    sys.meta_path.insert(0, _Finder(callbacks))


class _Finder:
    """Lets the other finders find a module, and adds a step to its loading."""

    def __init__(self, callbacks: "Mapping[str, Callback]") -> None:
        self._callbacks = callbacks
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._callbacks or name in self._finding:
            return None
        import importlib.util

        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        # A module that is being reloaded is found with the loader that it has.
        if spec and spec.loader and not isinstance(spec.loader, _Loader):
            spec.loader = _Loader(spec.loader, self._callbacks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any", callback: "Callback") -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        self._callback(module)
