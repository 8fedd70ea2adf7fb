"""Lets a worker's only process start its own ranks, as it would outside yarn-gpu.

Every rank gets LOCAL_RANK. Lightning and accelerate take that to mean that the other ranks have
been started already, so it is hidden from them at the moment when they decide. Each patch is
applied when its module is imported.

rank_path/sitecustomize.py imports this in every Python that has this folder on its path, so it
stays light.
"""

import os
import sys

from _yarn_gpu_import_hook import call_after_import  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# training/_placement.py reads these two.
_SPAWN_COUNT = "YARN_GPU_SPAWN_COUNT"
_SPAWN_INDEX = "YARN_GPU_SPAWN_INDEX"
_DEFAULT_THREADS = "YARN_GPU_DEFAULT_THREADS"


def _worker_count() -> int:
    # Not NNODES, which launch scripts often assign.
    return os.environ.get("YARN_GPU_HOSTS", "").count(",") + 1


def _is_only_process() -> bool:
    """False once a launcher, or the script itself, has described a larger group."""
    sizes = os.environ.get("LOCAL_RANK", "0"), os.environ.get("WORLD_SIZE")
    return sizes == ("0", str(_worker_count())) and "TORCHELASTIC_RUN_ID" not in os.environ


def _share_threads(processes: int) -> "int | None":
    """Divides the default OMP_NUM_THREADS among `processes`. The user's own value stays."""
    default = os.environ.get(_DEFAULT_THREADS)
    if not default or os.environ.get("OMP_NUM_THREADS") != default:
        return None
    threads = max(1, int(default) // processes)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    return threads


def _wrap(owner: "Any", name: str, wrapper: "Callable[..., Any]") -> None:
    """`wrapper` is called in place of the function, with the function as its first argument."""
    import functools

    original = getattr(owner, name, None)
    if original is not None:

        @functools.wraps(original)
        def replacement(*args: "Any", **kwargs: "Any") -> "Any":
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, replacement)


def _patch_lightning(module: "Any") -> None:
    def launch(original: "Any", launcher: "Any", /, *args: "Any", **kwargs: "Any") -> "Any":
        count = launcher.num_processes
        is_default = type(launcher.cluster_environment).__name__ == "LightningEnvironment"
        if is_default and count > 1 and _is_only_process():
            if launcher.num_nodes != _worker_count():
                raise RuntimeError(
                    f"Lightning has num_nodes={launcher.num_nodes}, but the job has "
                    f"{_worker_count()} workers. Make the two equal."
                )
            # Lightning sets LOCAL_RANK again. With our RANK, every child would act as rank 0.
            os.environ.pop("LOCAL_RANK", None)
            os.environ.pop("RANK", None)
            os.environ["LOCAL_WORLD_SIZE"] = str(count)
            if threads := _share_threads(count):
                sys.modules["torch"].set_num_threads(threads)
        return original(launcher, *args, **kwargs)

    _wrap(getattr(module, "_SubprocessScriptLauncher", None), "launch", launch)


def _patch_accelerate(module: "Any") -> None:
    """Without this, the Trainer would form a group of one rank and use only the first GPU."""

    def set_up(original: "Any", /, *args: "Any", **kwargs: "Any") -> "Any":
        distributed = sys.modules["torch"].distributed
        wants_group = (distributed.is_available() and distributed.is_initialized()) or any(
            os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"
            for name in ("DEEPSPEED", "FSDP")
        )
        has_several_gpus = "," in os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if wants_group or not (has_several_gpus and _worker_count() == 1 and _is_only_process()):
            return original(*args, **kwargs)
        # A named backend is an error for accelerate where there is no group.
        if kwargs.get("backend") or "LOCAL_RANK" not in os.environ:
            return original(*args, **kwargs)
        del os.environ["LOCAL_RANK"]
        try:
            return original(*args, **kwargs)
        finally:
            os.environ["LOCAL_RANK"] = "0"

    _wrap(getattr(module, "PartialState", None), "__init__", set_up)


def _patch_torchrun(module: "Any") -> None:
    def launch_agent(original: "Any", config: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        node = int(config.rdzv_configs.get("rank", 0))
        has_no_place = config.rdzv_backend == "static" and node >= config.max_nodes
        # With --standalone, it would listen on a random port that no other node knows.
        waits_alone = config.rdzv_endpoint.endswith(":0") and config.min_nodes > 1
        if _worker_count() > 1 and (has_no_place or waits_alone):
            raise RuntimeError(
                f"The job's {_worker_count()} workers would hang, since torchrun's flags do not "
                "describe them. Remove flags such as --standalone, --nnodes and --num_machines, "
                "since yarn-gpu supplies them."
            )
        _share_threads(config.nproc_per_node)
        return original(config, *args, **kwargs)

    _wrap(module, "launch_agent", launch_agent)


def _patch_spawn(module: "Any") -> None:
    """Tells the children of `mp.spawn` which ranks they are, and their parent of a stop."""

    def stop_marker(parent: int) -> str:
        folder = os.path.dirname(os.environ.get("YARN_GPU_WORKER_SOCKET", ""))
        return os.path.join(folder, f"spawn-stopped-{parent}")

    def start(original: "Any", /, *args: "Any", **kwargs: "Any") -> "Any":
        if _SPAWN_COUNT in os.environ or not _is_only_process():
            return original(*args, **kwargs)
        count = args[2] if len(args) > 2 else kwargs.get("nprocs", 1)
        os.environ[_SPAWN_COUNT] = str(count)
        is_shared = _share_threads(max(1, count))
        try:
            return original(*args, **kwargs)
        finally:
            del os.environ[_SPAWN_COUNT]
            if is_shared:
                os.environ["OMP_NUM_THREADS"] = os.environ[_DEFAULT_THREADS]

    def run_child(original: "Any", function: "Any", index: int, *args: "Any") -> None:
        os.environ.setdefault(_SPAWN_INDEX, str(index))
        try:
            original(function, index, *args)
        except SystemExit as error:
            training = sys.modules.get("yarn_gpu.training")
            if training and isinstance(error, training.Stopped):
                import multiprocessing

                parent: Any = multiprocessing.parent_process()
                open(stop_marker(parent.pid), "w").close()
            raise

    def join(original: "Any", /, *args: "Any", **kwargs: "Any") -> "Any":
        all_ended = original(*args, **kwargs)
        if all_ended and os.path.exists(marker := stop_marker(os.getpid())):
            # Otherwise the parent would go on as if training had finished.
            os.remove(marker)
            from yarn_gpu.training import Stopped

            raise Stopped
        return all_ended

    _wrap(module, "start_processes", start)
    _wrap(module, "_wrap", run_child)
    _wrap(getattr(module, "ProcessContext", None), "join", join)


_LIGHTNINGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_PATCHES = {
    **{f"{name}.strategies.launchers.subprocess_script": _patch_lightning for name in _LIGHTNINGS},
    "accelerate.state": _patch_accelerate,
    "torch.distributed.launcher.api": _patch_torchrun,
    "torch.multiprocessing.spawn": _patch_spawn,
}
call_after_import(_PATCHES)
