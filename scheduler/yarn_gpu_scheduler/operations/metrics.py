"""Prometheus metrics. docs/operating.md lists them. None names a user or a job."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from yarn_gpu_scheduler.core.model import events as ev
from yarn_gpu_scheduler.core.model.jobs import Attempt, EndReason, Job, State
from yarn_gpu_scheduler.engine.engine import Engine

_UNFINISHED = [state for state in State if not state.ended]
_WAITS_S = (5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 72 * 3600)


class Metrics(Collector):
    """Collects the active scheduler's metrics. It runs on the event loop, for consistency."""

    def __init__(
        self,
        engine: Engine,
        *,
        unknown_applications: Callable[[], int],
        reload_failed: Callable[[], bool],
        pruning_failed: Callable[[], bool],
        limited_calls: Callable[[], int],
    ) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._engine = engine
        self._limited_calls = limited_calls
        self._gauges: dict[str, tuple[str, Callable[[], int]]] = {
            "blocked": ("1 while nothing can start.", lambda: engine.is_paused),
            "unknown_applications": (
                "Our applications that the journal lacks.",
                unknown_applications,
            ),
            "reload_failed": ("1 if the last reload was refused.", reload_failed),
            "pruning_failed": ("1 if the last pruning left something undone.", pruning_failed),
        }
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._counters = Counters(self._registry, engine.jobs.values())
        engine.listeners.append(self._counters.on_instruction)

    def render(self) -> bytes:
        for queue in self._engine.settings.queues:
            self._counters.expect(queue)
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        queues: dict[str, list[Job]] = collections.defaultdict(list)
        queues.update((name, []) for name in self._engine.settings.queues)
        for job in self._engine.jobs.values():
            queues[job.request.queue].append(job)
        yield from self._waiting(queues)
        yield from self._gpus(queues)
        yield from self._nodes()
        for name, (meaning, read) in self._gauges.items():
            yield _gauge(name, meaning, [], {(): read()})
        meaning = "Calls that were over their user's limit."
        yield CounterMetricFamily("yarn_gpu_limited_calls", meaning, self._limited_calls())

    def _waiting(self, queues: Mapping[str, Sequence[Job]]) -> Iterator[GaugeMetricFamily]:
        now_s = self._engine.clock.now_s()
        counts = collections.Counter(
            (job.request.queue, job.state) for jobs in queues.values() for job in jobs
        )
        states = {(q, state.value): counts[q, state] for q in queues for state in _UNFINISHED}
        yield _gauge("jobs", "Unfinished jobs.", ["queue", "state"], states)
        waiting = {
            q: [j for j in jobs if j.state == State.PENDING and not _is_held(j)]
            for q, jobs in queues.items()
        }
        wanted = {q: sum(job.total().gpus for job in jobs) for q, jobs in waiting.items()}
        yield _by_queue("waiting_gpus", "GPUs that waiting jobs ask for.", wanted)
        longest = {
            q: now_s - min(map(waiting_since_s, jobs), default=now_s) for q, jobs in waiting.items()
        }
        yield _by_queue(
            "longest_wait_seconds", "The longest wait among the jobs that are waiting now.", longest
        )

    def _gpus(self, queues: Mapping[str, Sequence[Job]]) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        held = {q: sum(j.total().gpus for j in jobs if j.allocation) for q, jobs in queues.items()}
        yield _by_queue("allocated_gpus", "GPUs that jobs hold.", held)
        guarantees = {q: engine.settings.limits(q).guaranteed_gpus for q in queues}
        yield _by_queue("guaranteed_gpus", "The queue's guarantee.", guarantees)
        readings = {
            queue: [
                min(use.busy_percent, 100) / 100
                for job in jobs
                for use in engine.gpu_use.get(job.id, ())
                if use.HasField("busy_percent")
            ]
            for queue, jobs in queues.items()
        }
        measured = {queue: len(each) for queue, each in readings.items()}
        yield _by_queue("measured_gpus", "Allocated GPUs whose utilisation is known.", measured)
        # With no reading there is no series: a zero would call the GPUs idle.
        busy = {queue: sum(each) for queue, each in readings.items() if each}
        yield _by_queue("busy_gpus", "The sum of the measured GPUs' utilisations.", busy)

    def _nodes(self) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        statuses = {name: engine.node_status(name) for name in sorted(engine.node_names())}
        states = {(name, status.state): 1 for name, status in statuses.items()}
        yield _gauge("node_state", "1 for the state that a node is in.", ["node", "state"], states)
        up = [name for name, node in engine.nodes.items() if not node.closed]
        total = sum(engine.nodes[name].total.gpus for name in up)
        free = sum(statuses[name].free.gpus for name in up)
        yield _gauge("usable_gpus", "GPUs on nodes that take workers.", [], {(): total})
        yield _gauge("free_gpus", "Usable GPUs that no application holds.", [], {(): free})


def _by_queue(name: str, meaning: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    return _gauge(name, meaning, ["queue"], {(queue,): value for queue, value in values.items()})


def _gauge(
    name: str, meaning: str, labels: list[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"yarn_gpu_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class _Counted(NamedTuple):
    """How many of a job's attempts and allocations have been counted."""

    started: int
    ended: int
    released: int

    @classmethod
    def of(cls, job: Job) -> "_Counted":
        attempts, allocations = len(job.attempts), job.last_allocation_number
        return cls(attempts, attempts - bool(job.attempt), allocations - bool(job.allocation))


class Counters:
    """Updates Prometheus counters by comparing each saved job with what was counted before."""

    def __init__(self, registry: CollectorRegistry, jobs: Iterable[Job]) -> None:
        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"yarn_gpu_{name}", meaning, ["queue", label], registry=registry)

        self._stops = counter("attempts_ended", "Attempts that have ended.", "reason")
        self._failed_starts = counter(
            "failed_starts", "Allocations that ended before any rank started.", "reason"
        )
        self._lost = counter("lost_gpu_seconds", "GPU time that no checkpoint kept.", "reason")
        self._ended = counter("jobs_ended", "Jobs that have ended.", "state")
        self._waits = Histogram(
            "yarn_gpu_wait_seconds",
            "From queueing until the ranks start.",
            ["queue"],
            buckets=_WAITS_S,
            registry=registry,
        )
        self._counted = {job.id: _Counted.of(job) for job in jobs}

    def expect(self, queue: str) -> None:
        """Create a queue's series at zero, or Prometheus would miss their first increase."""
        self._waits.labels(queue)
        for reason in EndReason:
            for counter in (self._stops, self._failed_starts, self._lost):
                counter.labels(queue, reason.value)
        for state in State:
            if state.ended:
                self._ended.labels(queue, state.value)

    def on_instruction(self, instruction: ev.Instruction) -> None:
        if not isinstance(instruction, ev.SaveJob):
            return
        job, queue = instruction.job, instruction.job.request.queue
        now = _Counted.of(job)
        # A resumed job has no entry here, and its earlier attempts have already been counted.
        before = self._counted.pop(job.id, None)
        if not job.state.ended:
            self._counted[job.id] = now
        # A job whose `after` can never be met ends as it is submitted.
        if job.state.ended and (before or job.status.end_s == job.submit_s):
            self._ended.labels(queue, job.state.value).inc()
        if before is None:
            return
        if now.started > before.started and (attempt := job.attempt):
            earlier = job.attempts[-2] if attempt.number > 1 else None
            if not earlier or earlier.allocation != attempt.allocation:
                waited_s = attempt.start_s - waiting_since_s(job)
                self._waits.labels(queue).observe(max(0, waited_s))
        for attempt in job.attempts[before.ended : now.ended]:
            if attempt.outcome:
                reason = attempt.outcome.reason.value
                self._stops.labels(queue, reason).inc()
                self._lost.labels(queue, reason).inc(attempt.gpu_count * _lost_s(job, attempt))
        for allocation in job.allocations:
            if (
                before.released < allocation.number <= now.released
                and allocation.outcome
                and all(attempt.allocation != allocation.number for attempt in job.attempts)
            ):
                self._failed_starts.labels(queue, allocation.outcome.reason.value).inc()


def waiting_since_s(job: Job) -> float:
    """Return when the job began to wait. A preempted job did not wait while it ran."""
    return max([job.arrival[0], *(attempt.end_s or 0 for attempt in job.attempts[-2:])])


def _lost_s(job: Job, attempt: Attempt) -> float:
    if attempt.end_s is None or (attempt.outcome and attempt.outcome.reason == EndReason.COMPLETED):
        return 0
    step = job.status.checkpoint.step if job.status.checkpoint and attempt.saved else None
    if step is not None and job.status.progress and job.status.progress.step <= step:
        return 0
    return max(0, attempt.end_s - (attempt.saved_s or attempt.start_s))


def _is_held(job: Job) -> bool:
    """Whether the job waits for `after` or for its sweep's cap, and not only for its turn."""
    return job.status.gated and bool(job.status.after or (job.sweep and job.sweep.max_running))
