"""Prometheus metrics. docs/operating.md lists them. None names a user or a job."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from yarn_gpu_scheduler.api.nodes import node_state
from yarn_gpu_scheduler.core.model.jobs import Job, State
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.operations.counters import Counters, waiting_since_s

_UNFINISHED = [state for state in State if not state.ended]


class Metrics(Collector):
    """Computes the gauges on the event loop, so that each scrape sees one instant."""

    def __init__(
        self,
        engine: Engine,
        *,
        unknown_applications: Callable[[], int],
        reload_failed: Callable[[], bool],
        pruning_failed: Callable[[], bool],
    ) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._engine = engine
        self._alarms: dict[str, tuple[str, Callable[[], int]]] = {
            "blocked": (
                "1 while nothing can start.",
                lambda: engine.is_paused,
            ),
            "unknown_applications": ("Ours, but not in the journal.", unknown_applications),
            "reload_failed": ("1 if the last reload was refused.", reload_failed),
            "pruning_failed": ("1 if the last pruning left something undone.", pruning_failed),
        }
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._counters = Counters(self._registry, engine.jobs.values())
        engine.listeners.append(self._counters.on_instruction)

    def render(self) -> bytes:
        for queue in self._engine.settings.queues:
            self._counters.expect(queue)
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        queues: dict[str, list[Job]] = defaultdict(list)
        queues.update((name, []) for name in self._engine.settings.queues)
        for job in self._engine.jobs.values():
            queues[job.request.queue].append(job)
        yield from self._waiting(queues)
        yield from self._gpus(queues)
        yield from self._nodes()
        for name, (meaning, read) in self._alarms.items():
            yield _gauge(name, meaning, [], {(): read()})

    def _waiting(self, queues: Mapping[str, Sequence[Job]]) -> Iterator[GaugeMetricFamily]:
        now_s = self._engine.clock.now_s()
        counts = Counter((job.request.queue, job.state) for jobs in queues.values() for job in jobs)
        states = {(q, state.value): counts[q, state] for q in queues for state in _UNFINISHED}
        yield _gauge("jobs", "Unfinished jobs.", ["queue", "state"], states)
        waiting = {
            q: [j for j in jobs if j.state == State.PENDING and not j.status.gated]
            for q, jobs in queues.items()
        }
        wanted = {q: sum(job.total().gpus for job in jobs) for q, jobs in waiting.items()}
        yield _by_queue("waiting_gpus", "GPUs that waiting jobs ask for.", wanted)
        longest = {
            q: now_s - min(map(waiting_since_s, jobs), default=now_s) for q, jobs in waiting.items()
        }
        yield _by_queue("longest_wait_seconds", "Of the jobs that are waiting now.", longest)

    def _gpus(self, queues: Mapping[str, Sequence[Job]]) -> Iterator[GaugeMetricFamily]:
        engine = self._engine
        held = {q: sum(j.total().gpus for j in jobs if j.allocation) for q, jobs in queues.items()}
        yield _by_queue("allocated_gpus", "GPUs that jobs hold.", held)
        shares = {q: engine.settings.limits(q).guaranteed_gpus for q in queues}
        yield _by_queue("guaranteed_gpus", "The queue's share.", shares)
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
        cluster = self._engine.cluster
        names = sorted({*cluster.total, *cluster.health.drains})
        states = {(name, node_state(cluster, name)): 1 for name in names}
        yield _gauge("node_state", "1 for the state that a node is in.", ["node", "state"], states)
        up = [name for name, node in cluster.nodes.facts.items() if not node.closed]
        total = sum(cluster.total[name].gpus for name in up)
        free = sum(cluster.free(name).gpus for name in up)
        yield _gauge("usable_gpus", "On nodes that take workers.", [], {(): total})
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
