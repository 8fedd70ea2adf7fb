"""Installs a framework's adapter as soon as the script has imported that framework.

Every Python of a job with `checkpoint.adapter: auto` imports this, so it imports nothing itself.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# From a framework's module to the adapter whose `install` is called with it.
_ADAPTERS = {
    "lightning.pytorch.trainer.trainer": "yarn_gpu.training.lightning",
    "pytorch_lightning.trainer.trainer": "yarn_gpu.training.lightning",
    "transformers.trainer": "yarn_gpu.training.transformers",
    "transformers.trainer_utils": "yarn_gpu.training._trainer.output_dir",
}


class _Finder:
    """Lets the other finders find a framework's module, and adds a step to its loading."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _ADAPTERS or name in self._finding:
            return None
        import importlib.util

        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        # A module that is being reloaded is found with the loader that it has.
        if spec and spec.loader and not isinstance(spec.loader, _Loader):
            spec.loader = _Loader(spec.loader, _ADAPTERS[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any", adapter: str) -> None:
        self._loader = loader
        self._adapter = adapter

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        import importlib

        adapter = importlib.import_module(self._adapter)
        # It is half imported if the script imports it itself, and then needs no installing.
        if hasattr(adapter, "install"):
            adapter.install(module)


sys.meta_path.insert(0, _Finder())
