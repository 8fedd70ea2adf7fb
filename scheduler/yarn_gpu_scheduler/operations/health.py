"""Whether a scheduler is active, for the health check and for Prometheus."""

from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from yarn_gpu_scheduler.state.standing import Standing


class Health(Collector):
    """Has the metrics that every scheduler serves, whether it is active or a standby."""

    def __init__(self, standing: Callable[[], Standing] | None) -> None:
        """A scheduler without `state_url` has no `standing`, and is always active."""
        self._standing = standing
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def report(self) -> dict[str, object]:
        standing = self._standing() if self._standing else Standing(is_active=True)
        return {
            "role": "active" if standing.is_active else "standby",
            "message": standing.describe(),
            "active": standing.active.address if standing.active else None,
            "standbys": [member.address for member in standing.standbys],
            "database_up": not standing.database_problem,
        }

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        standing = self._standing() if self._standing else None
        is_active = standing is None or standing.is_active
        yield GaugeMetricFamily("yarn_gpu_active", "1 if active, and 0 on a standby.", is_active)
        if standing is None:
            return
        is_up = not standing.database_problem
        yield GaugeMetricFamily("yarn_gpu_database_up", "1 while PostgreSQL answers.", is_up)
        # Only the active one reports these, so that an alert fires once.
        if standing.is_active:
            standbys, keys = len(standing.standbys), len(standing.differing_keys)
            yield GaugeMetricFamily("yarn_gpu_standbys", "Ready to take over.", standbys)
            yield GaugeMetricFamily("yarn_gpu_differing_settings", "Among the schedulers.", keys)
