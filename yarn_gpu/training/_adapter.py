"""What the adapters for Lightning and the Hugging Face Trainer share."""

from __future__ import annotations

import os
from typing import Any

from yarn_gpu.training._hosts import SOCKET_VARIABLE
from yarn_gpu.training._run import Run


def check_world_size(world_size: int, remedy: str) -> None:
    if SOCKET_VARIABLE not in os.environ:
        return
    # Not WORLD_SIZE, which `torchrun --standalone` would set to one worker's share.
    ranks = int(os.environ["NNODES"]) * int(os.environ["LOCAL_WORLD_SIZE"])
    if world_size != ranks:
        raise RuntimeError(
            f"The trainer's world size is {world_size}, but the job has {ranks} ranks, "
            f"so they would not train one model together. {remedy}"
        )


def save_is_due(run: Run, step: int, *, validated: bool) -> bool:
    """A score can choose the best checkpoint only if the weights that earned it are saved."""
    return run.step_done(step) or (validated and run._keeps_best)


def log_at(run: Run, step: int, metrics: dict[str, Any]) -> None:
    """A metric of the framework's that is named `step` stays a metric."""
    run._log(metrics, step)


def still_working(run: Run) -> None:
    """After each batch of an evaluation, so that a long one is no stall but a hung one is."""
    run._report_if_due()
    run._pause_until(run._pause_until_s)


def training_ended(run: Run) -> None:
    """It may have stopped early, and what follows takes as long as it takes."""
    run._report()
    run._host.expect_no_steps()
