"""Which checkpoints a job resumes from, and which of them stay after a save. Pure."""

import itertools
from collections.abc import Collection, Iterable, Mapping

from yarn_gpu.spec import CheckpointPolicy
from yarn_gpu.storage.checkpoints.layout import best_of
from yarn_gpu.storage.checkpoints.manifests import last_change, lineage, step_of
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint, Progress
from yarn_gpu.v1.gang_pb2 import Task


class Retention:
    """The rules for one allocation. Checkpoints are always given and returned newest first.

    A job that goes on from an older checkpoint, or from none, sets the others aside. Those are
    never pruned, and the job resumes from one of them only if it is chosen by name.
    """

    def __init__(self, task: Task, policy: CheckpointPolicy, kept: Collection[Checkpoint]) -> None:
        """`kept` is what the job has when the allocation begins."""
        self._policy = policy
        self._revision = task.revision
        ancestors = {checkpoint.name for checkpoint in lineage(_from_choice(task, kept))}
        self._set_aside = {checkpoint.name for checkpoint in kept} - ancestors

    def history(self, kept: Iterable[Checkpoint]) -> list[Checkpoint]:
        """The checkpoint to resume from, and then those to try if it is damaged."""
        return [checkpoint for checkpoint in kept if checkpoint.name not in self._set_aside]

    def label(self, checkpoint: Checkpoint, logged: Progress | None) -> None:
        """Record in a new checkpoint what later allocations need to apply these rules."""
        checkpoint.revision = self._revision
        checkpoint.set_aside.extend(sorted(self._set_aside))
        if logged is not None and not checkpoint.HasField("step"):
            checkpoint.logged_step, checkpoint.logged_total_steps = logged.step, logged.total_steps

    def to_keep(self, candidates: Mapping[int, Checkpoint]) -> dict[int, Checkpoint]:
        """`candidates` are by record number, and begin with the new checkpoint."""
        history = self.history(candidates.values())
        wanted = [
            *history[: self._policy.keep],
            best_of(history, self._policy.best),
            _furthest(history),
        ]
        if self._policy.keep > 1:
            # Saves of nothing but logs must not push out the checkpoint to fall back to.
            wanted += last_change(history) or ()
        names = self._set_aside | {checkpoint.name for checkpoint in wanted if checkpoint}
        return {number: each for number, each in candidates.items() if each.name in names}


def _from_choice(task: Task, kept: Collection[Checkpoint]) -> Iterable[Checkpoint]:
    """The checkpoints from the chosen one on. All of them if no choice applies."""
    choice = task.choice
    if not task.HasField("choice") or any(each.attempt > choice.after_attempt for each in kept):
        return kept
    if not choice.checkpoint:
        return ()
    return list(itertools.dropwhile(lambda each: each.name != choice.checkpoint, kept)) or kept


def _furthest(history: list[Checkpoint]) -> Checkpoint | None:
    """A script that starts over saves lower steps, which must not replace its furthest work."""
    if step_of(history[0]) is None:
        return None
    return max(history, key=lambda checkpoint: step_of(checkpoint) or 0)
