"""Installs a framework's adapter as soon as the script has imported that framework.

Every Python of a job with `checkpoint.adapter: auto` imports this, so it stays light.
"""

from _yarn_gpu_import_hook import call_after_import  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# From a framework's module to the adapter whose `install` is called with it.
_ADAPTERS = {
    "lightning.pytorch.trainer.trainer": "yarn_gpu.training.lightning",
    "pytorch_lightning.trainer.trainer": "yarn_gpu.training.lightning",
    "transformers.trainer": "yarn_gpu.training.transformers",
    "transformers.trainer_utils": "yarn_gpu.training._trainer.output_dir",
}


def _install_adapter(module: "ModuleType") -> None:
    import importlib

    adapter = importlib.import_module(_ADAPTERS[module.__name__])
    # It is half imported if the script imports it itself, and then needs no installing.
    if hasattr(adapter, "install"):
        adapter.install(module)


call_after_import(dict.fromkeys(_ADAPTERS, _install_adapter))
