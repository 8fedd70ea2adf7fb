"""What manifests say of checkpoints, apart from their files. Lists are newest first. Pure."""

import itertools
from collections.abc import Iterable, Sequence

from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

_LONG_LISTS = ("files", "links_and_folders", "listings", "left_out", "worker_roles")


def summary(checkpoint: Checkpoint) -> Checkpoint:
    """A copy of the checkpoint without its files, as jobs and lists show it."""
    fields = {field.name: value for field, value in checkpoint.ListFields()}
    return Checkpoint(**{name: value for name, value in fields.items() if name not in _LONG_LISTS})


def savers_with_role(checkpoint: Checkpoint, role: str) -> list[int]:
    """The workers that had this role when they saved. In a job without roles, all have ""."""
    roles = checkpoint.worker_roles or [""] * checkpoint.workers
    return [worker for worker, own in enumerate(roles) if own == role]


def lineage(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The first checkpoint and its ancestors, without those that a resume has set aside."""
    found: list[Checkpoint] = []
    set_aside: set[str] = set()
    for checkpoint in checkpoints:
        if checkpoint.name not in set_aside:
            found.append(checkpoint)
            set_aside.update(checkpoint.set_aside)
    return found


def last_change(history: Sequence[Checkpoint]) -> tuple[Checkpoint, Checkpoint] | None:
    """The newest checkpoint in which more than logs changed, and the checkpoint before it."""
    pairs = itertools.pairwise(history)
    return next(((new, old) for new, old in pairs if not new.only_logs_changed), None)


def step_of(checkpoint: Checkpoint) -> int | None:
    """How far the job had come when it saved, if that is known."""
    if checkpoint.HasField("step"):
        return checkpoint.step
    # A checkpoint that came from another job has that job's count, which this one need not share.
    if checkpoint.HasField("logged_step") and checkpoint.attempt:
        return checkpoint.logged_step
    return None
