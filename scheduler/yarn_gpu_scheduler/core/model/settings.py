"""What the operator and the backend tell the core."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.model.resources import NOTHING, Resources

UNLIMITED = 1 << 62


@dataclass(frozen=True)
class QueueLimits:
    """The guarantee, the caps and the other rules of one queue."""

    # Other queues may borrow these while they are idle, and must give them back.
    guaranteed_gpus: int = 0
    max_gpus: int | None = None
    max_gpus_per_user: int | None = None
    # The queue's jobs run only on nodes with this label.
    partition: str | None = None
    # The queue's jobs may be stopped for others even if they cannot save.
    stop_any: bool = False
    # The queue is no longer configured, but still has unfinished jobs. None of them starts.
    removed: bool = False


_NO_LIMITS = QueueLimits()


@dataclass(frozen=True)
class Settings:
    """The core's settings, which come from the configuration and from the backend."""

    start_timeout_s: float = 120
    # The longest that a later job may keep GPUs from an earlier one.
    max_grace_s: float = 120
    # The `silence_timeout` of the allocations that are admitted from now on.
    silence_s: float = leases.DEFAULT_SILENCE_S
    # A gang that waits for its store may outlast each of its deadlines by this much.
    storage_timeout_s: float = 1800
    # The resources of one master, rounded as YARN rounds them.
    master: Resources = NOTHING
    # A container is a multiple of the minimum, and at most the maximum.
    minimum: Resources = NOTHING
    maximum: Resources = Resources(UNLIMITED, UNLIMITED, UNLIMITED)  # noqa: RUF009
    # How long an application's delegation tokens last, if it has any.
    token_lifetime_s: float | None = None
    # How many masters may wait for an allocation. Planning ignores them.
    early_masters: int = 0
    # How long a master waits for its owner's next job.
    linger_s: float = 30
    queues: Mapping[str, QueueLimits] = field(default_factory=dict)

    def limits(self, queue: str) -> QueueLimits:
        return self.queues.get(queue, _NO_LIMITS)
