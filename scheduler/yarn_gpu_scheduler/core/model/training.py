"""What the core knows of a job's training: its progress and its checkpoints."""

from dataclasses import dataclass, field, replace

from yarn_gpu.storage.metrics.limits import MAX_METRICS


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A summary of one checkpoint. Its manifest is in the job folder."""

    name: str
    place: str = ""
    step: int | None = None
    attempt: int = 0
    size_bytes: int = 0
    sha256: str = ""
    create_s: float = 0
    metrics: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Choice:
    """The checkpoint that a job goes on from, in place of its newest, until it saves again."""

    # An empty name means that the job starts from nothing.
    checkpoint: str
    # The job's last attempt when the choice was made.
    after_attempt: int
    by_owner: bool = False
    note: str = ""


@dataclass(frozen=True, slots=True)
class Fallback:
    """The last time that a job fell back to an older checkpoint."""

    tried: str
    # The newest checkpoint, while the job would still return to it after a failure.
    skipped: Checkpoint | None = None


@dataclass(frozen=True, slots=True)
class Progress:
    """The step and the metrics that a job last reported."""

    step: int
    total_steps: int | None = None
    # A value that is not finite is None, because JSON cannot hold it.
    metrics: dict[str, float | None] = field(default_factory=dict)
    time_left_s: int | None = None

    def after(self, earlier: "Progress | None") -> "Progress":
        """Adds the metrics that an earlier attempt logged and this attempt has not logged yet."""
        if earlier is None or earlier.metrics.keys() <= self.metrics.keys():
            return self
        old = [item for item in earlier.metrics.items() if item[0] not in self.metrics]
        room = max(0, MAX_METRICS - len(self.metrics))
        return replace(self, metrics=dict(old[:room]) | self.metrics)


@dataclass(frozen=True, slots=True)
class KeptFiles:
    """A summary of the files that are kept for a job. The protocol explains the fields."""

    count: int
    size_bytes: int
    unstored_bytes: int


@dataclass(frozen=True, slots=True)
class Training:
    """What a master reports about its attempt's training and saving."""

    progress: Progress | None = None
    checkpoint: Checkpoint | None = None
    resumed_from: str = ""
    save_s: float | None = None
    warnings: tuple[str, ...] = ()
    save_answered: int = 0
    save_error: str = ""
    # The protocol's Training explains these. An older master leaves them unset.
    fallback: Checkpoint | None = None
    wrote_state: bool = False
    first_step: int = 0
    repeats_steps: bool = False
    kept_files: KeptFiles | None = None
    usable_workers: tuple[int, ...] = ()
