"""What the core knows of a job.

The journal stores a job as a `JobRecord`. It stores the classes inside a job, such as `Attempt`,
as they are, so their field names are part of its format.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import msgspec

from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.core.model.gangs import Group, Slot, gang_total
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.training import Checkpoint, Choice, Fallback, KeptFiles, Progress


class State(StrEnum):
    """A job's state. `transitions.py` says which state can follow which."""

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

    @property
    def halted(self) -> bool:
        """Whether the job will not run again unless it is resumed."""
        return self.ended or self == State.SUSPENDED


class EndReason(StrEnum):
    """Why an attempt, an allocation or a job ended. The protocol explains each reason."""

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
    RESIZED = "RESIZED"


@dataclass(frozen=True, slots=True)
class Gpu:
    """One GPU, as a worker reported it."""

    uuid: str
    model: str = ""
    simulated: bool = False
    memory_mib: int = 0
    # The distance to each GPU of the same report, this one included. Smaller is closer.
    near: tuple[int, ...] = ()
    # The protocol's VisibleGpu explains these two.
    defect: str = ""
    occupied: str = ""


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    host: str
    exit_code: int | None = None
    signal: str | None = None
    last_lines: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Outcome:
    """How an attempt or an allocation ended."""

    reason: EndReason
    message: str
    failure: RankFailure | None = None
    exits_confirmed: bool = False
    # How long the attempt ran. It is set only if the scheduler learnt of the end late.
    run_s: float | None = None
    # The master's number for the attempt that ended, or 0 if the master named none.
    attempt: int = 0
    # The worker whose node may be to blame.
    worker: int | None = None
    # How long the attempt waited for the store while it was stopping or ending.
    storage_wait_s: float = 0


UNKNOWN_OUTCOME = Outcome(EndReason.MASTER_LOST, "It ended after the backup, and left no outcome.")


@dataclass(frozen=True, slots=True)
class Sweep:
    """Describes a sweep. Each job of the sweep has a copy, so the sweep has no record itself."""

    id: str
    name: str
    size: int
    max_running: int | None = None
    # The metric by which the sweep's jobs are compared, if it has one.
    metric: str = ""
    direction: str = ""


@dataclass(frozen=True, slots=True)
class Condition:
    """One entry of a job's `after`: a job or a sweep that must end in a certain way."""

    # The id of a job or a sweep.
    target: str
    # One of `holds.ENDINGS`, or `holds.COPIED`.
    ending: str


class Allocation(msgspec.Struct):
    """One YARN application of a job, on fixed nodes. It holds resources until `end_s` is set."""

    number: int
    slots: tuple[Slot, ...]
    start_s: float
    # The time by which the whole gang must be ready.
    deadline_s: float
    # The last attempt that ended while this allocation kept its containers.
    ended_attempt: int = 0
    # The job stops for any earlier job that needs its resources. This is fixed at admission, so
    # that a later report of a slow save cannot undo it.
    yields_to_earlier: bool = False
    # One of the nodes turned out not to suit the job, so the job is placed again at no cost.
    misplaced: bool = False
    application_id: str = ""
    master_node: str = ""
    claim_s: float | None = None
    # When the scheduler learnt of each worker's container.
    granted_s: dict[int, float] = msgspec.field(default_factory=dict)
    # What the backend says about a slow start.
    delay: str = ""
    # Why the gang is waiting for the store, if it is.
    storage_wait: str = ""
    # How far a worker has come with `runtime.files`, while one is copying them.
    fetching: str = ""
    # This time is added to the deadlines once the gang has had to wait for the store.
    storage_allowance_s: float = 0
    outcome: Outcome | None = None
    # The master may still be running, and the job folder would go on renewing its lease.
    unfenced: bool = False
    # When the leases run out of the workers that never confirmed their exit.
    release_s: float | None = None
    end_s: float | None = None
    # The silence timeout is fixed at admission, since the gang's leases are derived from it.
    silence_s: float = leases.MIN_SILENCE_S
    # The workers that have left for good, and have killed their ranks.
    gone_workers: tuple[int, ...] = ()
    # Where schedulers share a database, the addresses that the master was given at its claim.
    schedulers: tuple[str, ...] = ()

    @property
    def nodes(self) -> tuple[str, ...]:
        """The node of each worker."""
        return tuple([slot.node for slot in self.slots])


@dataclass(slots=True)
class Attempt:
    """One run of a job's ranks, from their start until they are gone."""

    number: int
    allocation: int
    slots: tuple[Slot, ...]
    # The GPUs of each worker.
    gpus: tuple[tuple[Gpu, ...], ...]
    start_s: float
    # When the master is to stop the attempt by its own clock, and why.
    stop_at_s: float | None = None
    stop_reason: EndReason | None = None
    end_s: float | None = None
    outcome: Outcome | None = None
    resumed_from: str = ""
    # The name of the attempt's last checkpoint, and when the scheduler learnt of it.
    saved: str = ""
    saved_s: float | None = None
    warnings: tuple[str, ...] = ()
    save_requests: int = 0
    save_answered: int = 0
    save_error: str = ""
    # These four are copied from `Training`. `fallback` is dropped when the attempt ends, to keep
    # the record small.
    fallback: Checkpoint | None = None
    wrote_state: bool = False
    first_step: int = 0
    repeats_steps: bool = False
    # How much of the attempt's time only the wall clock vouches for. See `DowntimeEstimated`.
    unproven_s: float = 0
    # An update has moved `stop_at_s` later, which the master may not have heard.
    stop_postponed: bool = False

    @property
    def nodes(self) -> tuple[str, ...]:
        """The node of each worker."""
        return tuple([slot.node for slot in self.slots])

    @property
    def gpu_count(self) -> int:
        return sum(slot.size.gpus for slot in self.slots)


@dataclass(frozen=True, slots=True)
class JobRequest:
    """What a job asks for. A resume, an update or a queue's new time slice replaces it whole."""

    # Workers and ranks are numbered in this order, in which helpers come last.
    groups: tuple[Group, ...]
    queue: str = "default"
    priority: int = 0
    time_limit_s: float | None = None
    time_slice_s: float | None = None
    can_save: bool = False
    # The grace period that the owner set. `timing.grace_s` gives the one that applies.
    grace_s: float | None = None
    retries: int = 0
    # On the local backend, the UUIDs of the only GPUs that the job may use. None allows any.
    devices: tuple[str, ...] | None = None
    # If MIG narrowed `devices`, the ones that the submitter allows. A resume starts from these.
    narrowed_from: tuple[str, ...] | None = None
    # An elastic job grows into GPUs that have been idle for this long. Other jobs have None.
    grow_after_s: float | None = None

    @property
    def workers(self) -> int:
        groups = self.groups
        return groups[0].workers if len(groups) == 1 else sum(group.workers for group in groups)

    @property
    def gpus(self) -> int:
        return gang_total(self.groups, self.workers).gpus

    @property
    def is_elastic(self) -> bool:
        return self.grow_after_s is not None


@dataclass(slots=True)
class JobStatus:
    """Where a job stands now, and what its training has produced."""

    # Only `transitions.transition` assigns the state.
    state: State = State.PENDING
    reason: str = ""
    message: str = ""
    warnings: tuple[str, ...] = ()
    end_s: float | None = None
    # When the job last went to the back of the queue, if that was after its submit.
    requeue_s: float | None = None
    # Under `fair-share`, when the job last got its turn.
    last_turn_s: float | None = None
    # The only numbers of workers at which the training can go on, ascending, if it has limits. An
    # elastic job's script reports them. Another job keeps the size of its first attempt.
    usable_workers: tuple[int, ...] = ()

    # Why the live allocation was asked to stop, how long it has to save, and when it must be gone.
    stop: EndReason | None = None
    stop_grace_s: float | None = None
    stop_deadline_s: float | None = None
    # This sentence names the job or the node that caused the stop. It stays while the job waits.
    stop_message: str = ""
    # When the job was preempted for a priority or a guarantee. Its next attempt clears this.
    displaced_s: float | None = None
    # When the current time slice's stop begins. One slice can span several attempts.
    slice_stop_s: float | None = None

    # The conditions of the spec's `after` that have yet to be met.
    after: tuple[Condition, ...] = ()
    # The job stays out of the queue until `after` is met and its sweep has room.
    gated: bool = False
    # The record is from a backup, so the job starts nothing until its folder has been compared.
    restored: bool = False
    resume_request_id: str = ""
    # How much of its time limit the job had used when it was last resumed.
    used_at_resume_s: float = 0

    progress: Progress | None = None
    # The checkpoint that the job would resume from.
    checkpoint: Checkpoint | None = None
    choice: Choice | None = None
    fallback: Fallback | None = None
    kept_files: KeptFiles | None = None
    # How long the last save took.
    save_s: float | None = None


@dataclass(slots=True)
class RetryState:
    """The counters and delays that decide whether and when a job tries again.

    A resume resets all of them.
    """

    retries_spent: int = 0
    # Failures that were the cluster's fault. They spend no retry.
    infra_failures: int = 0
    # How many placements in a row YARN did not grant.
    ungranted_placements: int = 0
    # How many time slices in a row saved nothing new.
    idle_slices: int = 0
    # The highest step that was saved. A script that starts over each time never raises it.
    highest_step: int = -1
    # The first step that the job logged in its last full time slice.
    slice_first_step: int = 0
    # The end of the job's backoff.
    not_before_s: float = 0
    # The nodes on which the job has failed since its last healthy run.
    failed_on: tuple[str, ...] = ()
    avoid_nodes_until_s: float = 0
    # The job cannot preempt others before this time.
    no_preemption_until_s: float = 0


@dataclass(slots=True)
class Job:
    """One submitted job: what it asks for, where it stands, and what it has run so far."""

    id: str
    number: int
    owner: str
    submit_s: float
    request: JobRequest
    status: JobStatus = field(default_factory=JobStatus)
    retry: RetryState = field(default_factory=RetryState)
    sweep: Sweep | None = None
    # Only the most recent allocations are kept.
    allocations: list[Allocation] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)

    def copy(self) -> "Job":
        """Returns a job whose status and counters can change without changing this one's."""
        return replace(
            self,
            status=replace(self.status),
            retry=replace(self.retry),
            allocations=list(self.allocations),
            attempts=list(self.attempts),
        )

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def reason(self) -> str:
        return self.status.reason

    @property
    def message(self) -> str:
        return self.status.message

    @property
    def worker_counts(self) -> Sequence[int]:
        """The sizes that the job's next gang may have, ascending."""
        if self.status.usable_workers:
            return self.status.usable_workers
        workers = self.request.workers
        return range(min(workers, self.request.groups[0].min_workers or workers), workers + 1)

    @property
    def workers(self) -> int:
        """The size of the job's gang, or without one the most that the job would start with."""
        if allocation := self.allocation:
            return len(allocation.slots)
        return (
            self.status.usable_workers[-1] if self.status.usable_workers else self.request.workers
        )

    @property
    def arrival(self) -> tuple[float, int]:
        """The job's position in the order of arrival."""
        requeue_s = self.status.requeue_s
        return self.submit_s if requeue_s is None else requeue_s, self.number

    @property
    def turn_s(self) -> float | None:
        """When the job got its turn, unless it has ended an attempt or been resumed since."""
        if (turn_s := self.status.last_turn_s) is None:
            return None
        ends_s = [attempt.end_s or 0 for attempt in self.attempts[-2:]]
        return turn_s if turn_s >= max([self.arrival[0], *ends_s]) else None

    @property
    def allocation(self) -> Allocation | None:
        """The allocation that holds resources now, if there is one."""
        if self.allocations and self.allocations[-1].end_s is None:
            return self.allocations[-1]
        return None

    @property
    def last_allocation_number(self) -> int:
        return self.allocations[-1].number if self.allocations else 0

    @property
    def attempt(self) -> Attempt | None:
        """The attempt whose ranks may be running now, if there is one."""
        if self.attempts and self.attempts[-1].end_s is None:
            return self.attempts[-1]
        return None

    def total(self, workers: int | None = None) -> Resources:
        """Returns the resources of the whole gang, or of a gang of only `workers`."""
        return gang_total(self.request.groups, workers or self.workers)

    def unrecorded_attempt(self, allocation: int, slots: tuple[Slot, ...], now_s: float) -> Attempt:
        """Returns a stand-in for the next attempt, which a restored backup lacks."""
        number, gpus = len(self.attempts) + 1, ((),) * len(slots)
        return Attempt(number, allocation, slots, gpus, now_s, end_s=now_s, outcome=UNKNOWN_OUTCOME)

    def begin(self, attempt: Attempt) -> None:
        """Adds a running attempt. Its checkpoints may suit no other size, so that is kept."""
        self.attempts.append(attempt)
        if self.request.groups[0].min_workers and not self.request.is_elastic:
            self.status.usable_workers = (len(attempt.slots),)

    def ran_s(self, now_s: float, since_s: float = -math.inf) -> float:
        ran_s = 0.0
        for attempt in self.attempts:
            if attempt.start_s >= since_s:
                ran_s += (now_s if attempt.end_s is None else attempt.end_s) - attempt.start_s
        return ran_s

    def waiting_since_s(self, now_s: float) -> float:
        """Returns the job's arrival, moved later by the time that it has run since."""
        queued_s = self.arrival[0]
        return queued_s + self.ran_s(now_s, since_s=queued_s)

    @property
    def time_left_s(self) -> float | None:
        """What is left of the time limit, without counting the attempt that is running."""
        if self.request.time_limit_s is None:
            return None
        return max(0.0, self.request.time_limit_s - self.time_used_s)

    @property
    def time_used_s(self) -> float:
        """How long the ended attempts ran, without the time that they waited for the store."""
        return sum(
            max(0, a.end_s - a.start_s - (a.outcome.storage_wait_s if a.outcome else 0))
            for a in self.attempts
            if a.end_s is not None
        )
