"""Which of a job's checkpoints a checkpoint follows from. Every list is newest first."""

from collections.abc import Iterable, Sequence

from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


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
    for index, checkpoint in enumerate(history[:-1]):
        if not checkpoint.only_logs_changed:
            return checkpoint, history[index + 1]
    return None


def step_of(checkpoint: Checkpoint) -> int | None:
    """How far the job had come when it saved, if that is known."""
    if checkpoint.HasField("step"):
        return checkpoint.step
    # A checkpoint that came from another job has that job's count, which this one need not share.
    if checkpoint.HasField("logged_step") and checkpoint.attempt:
        return checkpoint.logged_step
    return None
