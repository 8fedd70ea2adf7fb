"""What the adapters for Lightning and the Hugging Face Trainer share.

Each adapter has `attach(trainer)` for a script to call, and `install(module)`, which
worker/setup/rank_path/_yarn_gpu_adapter_hook.py calls once the framework is imported.
"""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from types import FunctionType, ModuleType

from yarn_gpu.training import _run
from yarn_gpu.training._calls import FOLDER_VARIABLE, resume_folder
from yarn_gpu.training._elastic import elastic_job
from yarn_gpu.training._placement import started_ranks
from yarn_gpu.training._worker_link import SOCKET_VARIABLE

WARNING_FILE = "warning"
_LIBRARY = "yarn_gpu.training"


@functools.lru_cache(maxsize=None)
def script_uses_library() -> bool:
    """Whether the script uses the library or an adapter itself, and so must be left alone.

    Ask when training is about to start. The first answer stands, since an adapter that has been
    attached automatically uses the library too.
    """
    if _run._attached is not None:
        return True
    # A script may attach only later, in a callback, so look at what it has imported.
    return any(
        _is_entry_point(value)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and not name.startswith(("yarn_gpu", "_yarn_gpu"))
        for value in list(vars(module).values())
    )


def _is_entry_point(value: object) -> bool:
    # `isinstance` would ask the value for its class, which wakes lazy objects.
    if type(value) is ModuleType:
        name = str(vars(value).get("__name__"))
        return name == "yarn_gpu" or name.startswith(_LIBRARY)
    if type(value) is FunctionType:
        return value.__name__ == "attach" and str(value.__module__).startswith(_LIBRARY)
    return False


@functools.lru_cache(maxsize=None)
def cannot_drive(framework: str, reason: str) -> None:
    """Say, once, that the job is left to its kept folder. The caller then runs the script as it is.

    `framework` is such as "transformers 4.1.0", and `reason` such as "it needs 4.46 or later".
    """
    problem = f"cannot drive {framework}: {reason}."
    if resume_folder():
        raise RuntimeError(
            f"yarn-gpu {problem} So the job cannot resume from its checkpoint, and would start "
            "over. Change that, or set `checkpoint.adapter: none` and load the files in "
            "$YARN_GPU_RESUME_FROM in the script."
        )
    if job := elastic_job():
        job.use_only_full_size(f"yarn-gpu cannot drive {framework}")
    warning = f"{problem} The job will resume only from what the script itself saves and loads."
    print(f"yarn-gpu {warning}", file=sys.stderr)
    if folder := os.environ.get(FOLDER_VARIABLE):
        draft = Path(folder, f"{WARNING_FILE}-{os.getpid()}")
        draft.write_text(warning, encoding="utf-8")
        draft.replace(Path(folder, WARNING_FILE))


def check_world_size(world_size: int, remedy: str) -> None:
    if SOCKET_VARIABLE not in os.environ:
        return
    # Not WORLD_SIZE, which `torchrun --standalone` would set to one worker's share.
    workers, per_worker = (int(os.environ.get(name, 1)) for name in ("NNODES", "LOCAL_WORLD_SIZE"))
    # With roles, workers may differ in their numbers of ranks.
    ranks = started_ranks() if started_ranks() > workers else workers * per_worker
    # A worker's only process may start as many ranks as it likes.
    starts_its_own = ranks == workers and world_size % workers == 0
    if world_size != ranks and not starts_its_own:
        raise RuntimeError(
            f"The trainer's world size is {world_size}, but the job has {ranks} ranks, "
            f"so they would not train one model together. {remedy}"
        )
