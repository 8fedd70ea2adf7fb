"""What the core knows of a job. The journal stores these classes, so their fields are a format."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum

from yarn_gpu.protocol import leases
from yarn_gpu.storage.metrics.limits import MAX_METRICS
from yarn_gpu_scheduler.core.model.resources import Resources


class State(StrEnum):
    PENDING = "PENDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"
    SUSPENDED = "SUSPENDED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def ended(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class EndReason(StrEnum):
    """As in the protocol, which explains each."""

    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"
    TIME_LIMIT = "TIME_LIMIT"
    RANK_FAILED = "RANK_FAILED"
    LAUNCH_FAILED = "LAUNCH_FAILED"
    NOT_GRANTED = "NOT_GRANTED"
    START_FAILED = "START_FAILED"
    NODE_LOST = "NODE_LOST"
    MASTER_LOST = "MASTER_LOST"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    TIME_SLICE = "TIME_SLICE"
    SUSPENDED = "SUSPENDED"
    CHECKPOINT_FAILED = "CHECKPOINT_FAILED"
    NO_PROGRESS = "NO_PROGRESS"
    PREEMPTED = "PREEMPTED"
    STALLED = "STALLED"
    DRAINED = "DRAINED"
    YARN_PREEMPTED = "YARN_PREEMPTED"
    STORAGE_LOST = "STORAGE_LOST"
    TOKENS_EXPIRING = "TOKENS_EXPIRING"
    AFTER_UNMET = "AFTER_UNMET"
    FILES_NOT_STORED = "FILES_NOT_STORED"


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: str
    model: str = ""
    simulated: bool = False
    memory_mib: int = 0
    # The distance to each GPU of the list that it came in, itself included. Smaller is closer.
    near: tuple[int, ...] = ()
    # As in the protocol's VisibleGpu.
    defect: str = ""
    occupied: str = ""


@dataclass(frozen=True, slots=True)
class Constraints:
    """Which nodes a job accepts."""

    # Part of the model's name, in any case.
    gpu_model: str = ""
    min_gpu_memory_mib: int = 0
    label: str = ""
    avoid: tuple[str, ...] = ()

    @property
    def names_gpus(self) -> bool:
        return bool(self.gpu_model or self.min_gpu_memory_mib)


ANYWHERE = Constraints()


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    host: str
    exit_code: int | None = None
    signal: str | None = None
    last_lines: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Outcome:
    reason: EndReason
    message: str
    failure: RankFailure | None = None
    exits_confirmed: bool = False
    # Only where the scheduler learns of the end late.
    run_s: float | None = None
    # The attempt that it ended, as its master numbers it; 0 if it names none.
    attempt: int = 0
    # The worker whose node may be to blame.
    worker: int | None = None
    # How long its stop or its end waited for the store.
    storage_wait_s: float = 0


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The job folder has the manifest."""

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

    # Empty: the job starts from nothing.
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
    step: int
    total_steps: int | None = None
    # None where a value is not finite, which JSON cannot hold.
    metrics: dict[str, float | None] = field(default_factory=dict)
    time_left_s: int | None = None

    def after(self, earlier: "Progress | None") -> "Progress":
        """With the latest values that an earlier attempt logged, and this one has not yet."""
        if earlier is None or earlier.metrics.keys() <= self.metrics.keys():
            return self
        old = [item for item in earlier.metrics.items() if item[0] not in self.metrics]
        room = max(0, MAX_METRICS - len(self.metrics))
        return replace(self, metrics=dict(old[:room]) | self.metrics)


@dataclass(frozen=True, slots=True)
class KeptFiles:
    """As in the protocol."""

    count: int
    size_bytes: int
    unstored_bytes: int


@dataclass(frozen=True, slots=True)
class Training:
    """What a master says of its attempt's training and saving."""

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


@dataclass(frozen=True, slots=True)
class Sweep:
    """Each of its jobs has this, so a sweep needs no record of its own."""

    id: str
    name: str
    size: int
    max_running: int | None = None
    # What its jobs are ranked by, if anything.
    metric: str = ""
    direction: str = ""


@dataclass(frozen=True, slots=True)
class Condition:
    # The id of a job or a sweep.
    target: str
    # "succeeded", "failed" or "ended".
    ending: str


@dataclass(slots=True)
class Allocation:
    """One application on fixed nodes. It holds its resources until `end_s` is set."""

    number: int
    # The node of each worker.
    nodes: tuple[str, ...]
    start_s: float
    # By when the whole gang must be ready.
    deadline_s: float
    # The last attempt that has ended in it while it kept its containers.
    ended_attempt: int = 0
    # Fixed at its start, so that no later report of a slow save can take the promise back.
    gives_way: bool = False
    # One of its nodes turned out not to suit, so the job is placed again at no cost.
    misplaced: bool = False
    application_id: str = ""
    master_node: str = ""
    claim_s: float | None = None
    # When we learnt of each worker's container.
    granted_s: dict[int, float] = field(default_factory=dict)
    # What the backend says about a slow start.
    delay: str = ""
    # Why its gang is waiting for the store now.
    storage_wait: str = ""
    # Added to its deadlines, once its gang has had to wait for the store.
    storage_allowance_s: float = 0
    outcome: Outcome | None = None
    # Its master may be running still, and the job folder would go on renewing its lease.
    unfenced: bool = False
    # When the leases of workers that never confirmed their exit have run out.
    release_s: float | None = None
    end_s: float | None = None
    # Fixed at its start, since its master and workers hold leases that follow from it.
    silence_s: float = leases.MIN_SILENCE_S
    # The workers that have left for good, and have killed their ranks.
    gone_workers: tuple[int, ...] = ()


@dataclass(slots=True)
class Attempt:
    """One start of the ranks."""

    number: int
    allocation: int
    nodes: tuple[str, ...]
    # Of each worker.
    gpus: tuple[tuple[Gpu, ...], ...]
    start_s: float
    ranks_per_worker: int = 1
    # When its master is to stop it by its own clock, and why.
    stop_at_s: float | None = None
    stop_reason: EndReason | None = None
    end_s: float | None = None
    outcome: Outcome | None = None
    resumed_from: str = ""
    # Its last checkpoint, and when we learnt of it.
    saved: str = ""
    saved_s: float | None = None
    warnings: tuple[str, ...] = ()
    save_requests: int = 0
    save_answered: int = 0
    save_error: str = ""
    # As in Training. `fallback` is dropped once the attempt has ended, to keep the record small.
    fallback: Checkpoint | None = None
    wrote_state: bool = False
    first_step: int = 0
    repeats_steps: bool = False
    # How much of its time so far rests on the wall clock alone. See `DowntimeEstimated`.
    unproven_s: float = 0


@dataclass(slots=True)
class Job:
    id: str
    number: int
    owner: str
    workers: int
    # Of one worker.
    size: Resources
    submit_s: float
    ranks_per_worker: int = 1
    queue: str = "default"
    priority: int = 0
    time_limit_s: float | None = None
    time_slice_s: float | None = None
    can_save: bool = False
    # As its owner set it. See `timing.grace_s`.
    grace_s: float | None = None
    retries: int = 0
    constraints: Constraints = ANYWHERE
    # The UUIDs of the only GPUs that it may use, on the local backend. None: any.
    devices: tuple[str, ...] | None = None
    # It may start with as few as this. Its first attempt fixes `workers`, and clears this.
    min_workers: int | None = None
    # Where the last worker has fewer than the others. Only traces have such gangs.
    last_gpus: int | None = None
    warnings: tuple[str, ...] = ()

    state: State = State.PENDING
    reason: str = ""
    message: str = ""
    end_s: float | None = None
    # When it last went to the back of the queue, if that was after its submit.
    requeue_s: float | None = None
    # Asked of the live allocation: why, how long it has to save, and by when it must have obeyed.
    stop: EndReason | None = None
    stop_grace_s: float | None = None
    stop_deadline_s: float | None = None
    # For whom it is being stopped; once it waits again, for whom it was.
    stop_message: str = ""
    # When it was stopped for a priority or a guarantee, until it runs again.
    displaced_s: float | None = None
    not_before_s: float = 0
    # Where it has failed since it last got on well, and until when it keeps away from them.
    failed_on: tuple[str, ...] = ()
    shuns_until_s: float = 0
    # While one time slice spans several attempts: when its stop begins.
    slice_stop_s: float | None = None
    stops_nobody_until_s: float = 0
    # What `workers` was, while a smaller gang is starting.
    asked_workers: int | None = None
    retries_spent: int = 0
    # Faults of the cluster, which spend no retry.
    setbacks: int = 0
    # Placements in a row that YARN did not grant.
    refusals: int = 0
    # Time slices in a row that saved nothing new.
    idle_slices: int = 0
    # Saved since its owner last queued it. A script that starts over each time saves nothing new.
    highest_step: int = -1
    # The first step that it logged in its last full time slice.
    slice_first_step: int = 0
    progress: Progress | None = None
    # The one that it would resume from.
    checkpoint: Checkpoint | None = None
    choice: Choice | None = None
    fallback: Fallback | None = None
    kept_files: KeptFiles | None = None
    # As last measured.
    save_s: float | None = None
    resume_request_id: str = ""
    # This record is from a backup, so the job starts nothing until its folder has been compared.
    restored: bool = False
    sweep: Sweep | None = None
    # Those of its `after` that have yet to be met.
    after: tuple[Condition, ...] = ()
    # Out of the queue, until `after` is met and its sweep has room.
    gated: bool = False
    # Only the most recent are kept.
    allocations: list[Allocation] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def arrival(self) -> tuple[float, int]:
        """Orders the queue."""
        return self.submit_s if self.requeue_s is None else self.requeue_s, self.number

    @property
    def allocation(self) -> Allocation | None:
        """The one that holds resources now."""
        if self.allocations and self.allocations[-1].end_s is None:
            return self.allocations[-1]
        return None

    @property
    def last_allocation_number(self) -> int:
        return self.allocations[-1].number if self.allocations else 0

    @property
    def attempt(self) -> Attempt | None:
        """The one whose ranks may be running now."""
        if self.attempts and self.attempts[-1].end_s is None:
            return self.attempts[-1]
        return None

    @property
    def worker_sizes(self) -> list[Resources]:
        sizes = [self.size] * self.workers
        if self.last_gpus is not None:
            sizes[-1] = self.size._replace(gpus=self.last_gpus)
        return sizes

    def total(self, workers: int | None = None) -> Resources:
        """Of the whole gang, or of one with fewer workers."""
        total = self.size.times(workers or self.workers)
        if self.last_gpus is None:
            return total
        return total._replace(gpus=total.gpus - self.size.gpus + self.last_gpus)

    def ran_s(self, now_s: float, since_s: float = -math.inf) -> float:
        ran_s = 0.0
        for attempt in self.attempts:
            if attempt.start_s >= since_s:
                ran_s += (now_s if attempt.end_s is None else attempt.end_s) - attempt.start_s
        return ran_s

    @property
    def time_left_s(self) -> float | None:
        """Of the time limit, not counting the attempt that is running."""
        if self.time_limit_s is None:
            return None
        return max(0.0, self.time_limit_s - self.time_used_s)

    @property
    def time_used_s(self) -> float:
        """Without the time in which an attempt that was ending waited for the store."""
        return sum(
            max(0, a.end_s - a.start_s - (a.outcome.storage_wait_s if a.outcome else 0))
            for a in self.attempts
            if a.end_s is not None
        )
