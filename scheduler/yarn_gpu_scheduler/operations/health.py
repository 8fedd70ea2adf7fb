"""Whether a scheduler is active, for the health check and for Prometheus."""

from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from yarn_gpu_scheduler.state.failover_status import FailoverStatus


class Health(Collector):
    """Collects the metrics that every scheduler serves, whether it is active or a standby."""

    def __init__(self, status: Callable[[], FailoverStatus] | None) -> None:
        """A scheduler without `state_url` has no `status`, and is always active."""
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def report(self) -> dict[str, object]:
        status = self._status() if self._status else FailoverStatus(is_active=True)
        return {
            "role": "active" if status.is_active else "standby",
            "message": status.describe(),
            "active": status.active.address if status.active else None,
            "standbys": [scheduler.address for scheduler in status.standbys],
            "database_up": not status.database_problem,
        }

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status() if self._status else None
        is_active = status is None or status.is_active
        yield GaugeMetricFamily("yarn_gpu_active", "1 if active, and 0 on a standby.", is_active)
        if status is None:
            return
        is_up = not status.database_problem
        yield GaugeMetricFamily("yarn_gpu_database_up", "1 while PostgreSQL answers.", is_up)
        # Only the active one reports these, so that an alert fires once.
        if status.is_active:
            standbys, keys = len(status.standbys), len(status.differing_keys)
            yield GaugeMetricFamily("yarn_gpu_standbys", "Standbys that are ready.", standbys)
            yield GaugeMetricFamily(
                "yarn_gpu_differing_settings", "Keys on which the schedulers disagree.", keys
            )
