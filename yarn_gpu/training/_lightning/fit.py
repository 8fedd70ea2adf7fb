"""Runs one call of `Trainer.fit` for the job, in the script's process and in each of its ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, Callable

from yarn_gpu.training._adapter import check_world_size
from yarn_gpu.training._calls import Call, training_call
from yarn_gpu.training._elastic import elastic_job
from yarn_gpu.training._full_size import FullSize
from yarn_gpu.training._lightning.folders import localize_paths
from yarn_gpu.training._lightning.internals import (
    FINDERS,
    callbacks_of,
    lightning_class,
    package_of,
)
from yarn_gpu.training._lightning.rates import suggested_rates
from yarn_gpu.training._lightning.resume import Resume
from yarn_gpu.training._lightning.state import FitState, read_rank
from yarn_gpu.training._lightning.steps import Steps
from yarn_gpu.training._patches import replaced, wrapped
from yarn_gpu.training._run import Stopped
from yarn_gpu.training._worker_link import SOCKET_VARIABLE

WORLD_SIZE_REMEDY = (
    "Use `launcher: torch`, and leave `num_nodes` and `devices` out of the Trainer. If the ranks "
    "are meant to train separate models, set `checkpoint.adapter: none`."
)
# A spawned rank sets this on the trainer's state, which Lightning hands back to the parent.
_STOPPED = "yarn_gpu_stopped"
_fitting = False


def drive(trainer: Any, fit: Callable[[], Any]) -> Any:
    # A fit inside another, such as a callback's probe, is part of the outer one's step.
    if _fitting or trainer.fast_dev_run:
        return fit()
    finders = callbacks_of(trainer, *FINDERS)
    if any(finder._early_exit for finder in finders):
        return _tune(finders, fit)
    _check_ranks(trainer)
    _allow_saved_config(trainer)
    with _one_fit(), training_call() as call:
        if call is None:
            return fit()
        # This is pickled with the trainer for ranks that Lightning spawns.
        run_rank = functools.partial(_run_rank, trainer, call, os.getpid())
        with replaced(trainer, _run=run_rank):
            result = fit()
        if vars(trainer.state).pop(_STOPPED, False):
            raise Stopped
        return result


def _tune(finders: list[Any], fit: Callable[[], Any]) -> Any:
    """The Tuner calls `fit` to try settings, and then puts the model back as it was."""
    result = fit()
    for finder in finders:
        if found := getattr(finder, "optimal_lr", None):
            suggested_rates.append(found.suggestion())
    return result


def _check_ranks(trainer: Any) -> None:
    check_world_size(trainer.world_size, WORLD_SIZE_REMEDY)
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    # Only torchrun and `launcher: torch` set this, and under them Lightning starts no ranks.
    launched = SOCKET_VARIABLE in os.environ and "TORCHELASTIC_RUN_ID" in os.environ
    if cluster and launched and trainer.num_devices != int(os.environ["LOCAL_WORLD_SIZE"]):
        raise RuntimeError(
            f"The trainer has `devices={trainer.num_devices}`, but the launcher started "
            f"{os.environ['LOCAL_WORLD_SIZE']} of its ranks on each worker, so they would wait for "
            "ever. Leave `devices` out of the Trainer, or give each worker that many GPUs."
        )


def _allow_saved_config(trainer: Any) -> None:
    """LightningCLI refuses to replace the config.yaml that an earlier attempt wrote."""
    cli = sys.modules.get(f"{package_of(trainer)}.cli")
    if cli and os.environ.get("YARN_GPU_RESUME_FROM"):
        for callback in callbacks_of(trainer, "cli.SaveConfigCallback"):
            callback.overwrite = True


@contextlib.contextmanager
def _one_fit() -> Iterator[None]:
    global _fitting
    _fitting = True
    try:
        yield
    finally:
        _fitting = False


def _run_rank(trainer: Any, call: Call, script_pid: int, model: Any, **options: Any) -> Any:
    """Replaces `Trainer._run`."""
    if os.getpid() == script_pid:
        return _run(trainer, call, model, options)
    try:
        with _one_fit():
            return _run(trainer, call, model, options)
    except Stopped:
        # The parent would wait for ever for the results of a rank that simply exited.
        trainer._teardown()
        trainer.state.status = lightning_class(trainer, "trainer.states.TrainerStatus").INTERRUPTED
        setattr(trainer.state, _STOPPED, True)
        return None


def _full_size(trainer: Any, call: Call) -> FullSize | None:
    job = elastic_job()
    if job is None:
        return None
    saved = read_rank(call.resume_from, 0).get("full_size") if call.resume_from else None
    return FullSize(job, trainer.global_rank, trainer.world_size, saved)


def _run(trainer: Any, call: Call, model: Any, options: dict[str, Any]) -> Any:
    localize_paths(trainer.strategy)
    state = FitState(trainer, call.still_working, _full_size(trainer, call))
    resume = Resume(trainer, state, call.resume_from) if call.resume_from else None
    # A finder among the callbacks would discard the loaded checkpoint, so it has its turn first.
    loads_late = bool(callbacks_of(trainer, *FINDERS))

    def run_stage(run: Callable[[], Any]) -> Any:
        if resume and loads_late:
            trainer._checkpoint_connector.restore(resume.path)
        with wrapped(trainer.fit_loop, run=Steps(trainer, call, state, resume).run):
            return run()

    with contextlib.ExitStack() as stack:
        stack.enter_context(state.following_setup())
        stack.enter_context(wrapped(trainer, _run_stage=run_stage))
        if resume:
            # The job's checkpoint wins over `ckpt_path`, which is where the first attempt starts.
            options["ckpt_path"] = None if loads_late else resume.path
            state.data.on_hold = not loads_late
            stack.enter_context(resume.loading())
            stack.enter_context(replaced(trainer, _run_sanity_check=lambda: None))
        return type(trainer)._run(trainer, model, **options)
