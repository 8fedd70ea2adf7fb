"""What the cluster has: its nodes, their health and GPUs, and the room in its queues."""

import logging
import math
import threading
import time
from dataclasses import replace

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu_scheduler.backends.described import described, described_gpus
from yarn_gpu_scheduler.backends.yarn.gpu_models import GpuModels
from yarn_gpu_scheduler.backends.yarn.probes import Probes
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop import queues
from yarn_gpu_scheduler.hadoop.replies import GPU, SHAPE_ERRORS, UNLIMITED, Json
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager, YarnNode

_log = logging.getLogger(__name__)
# By default a NodeManager tries to reach its ResourceManager every 30 s.
_KEEP_MISSING_S = 45


class YarnCluster:
    """Combines the ResourceManager's replies, our probes and the configuration into reports."""

    def __init__(self, config: Config, resource_manager: ResourceManager) -> None:
        self._config = config
        self._resource_manager = resource_manager
        self._counts_gpus = resource_manager.counts_gpus
        for pattern, node in config.nodes.items():
            if self._counts_gpus and node.gpus is not None:
                raise BadInputError(
                    f"nodes.{pattern}.gpus is for a cluster where YARN knows nothing of GPUs, but "
                    f"this one has {GPU} in yarn.resource-types. Remove the key, and give the "
                    f"nodes YARN's GPU plugin or yarn.nodemanager.resource-type.{GPU}."
                )
        self._lock = threading.Lock()
        self._nodes: dict[str, YarnNode] = {}
        self._missing_s: dict[str, float] = {}
        self._warned: set[str] = set()
        # The last reply of /scheduler.
        self._queues: Json = {}
        self._probes = Probes()
        self._models = GpuModels(resource_manager.web)

    def nodes(self) -> list[NodeReport]:
        listed = self._resource_manager.nodes(unhealthy=True)
        dead = self._probes.problems([node for node in listed if not node.problem])
        listed = [
            replace(n, problem=dead[n.id]) if n.id in dead and not n.problem else n for n in listed
        ]
        # A NodeManager that restarts on another port leaves its old entry behind.
        listed.sort(key=lambda node: (node.name, not node.problem, node.checked_s))
        if not self._queues:
            self._read_queues()
        with self._lock:
            nodes = self._with_recently_listed({node.name: node for node in listed})
            barred = {label: self._why_barred(label) for label in {node.label for node in nodes}}
            return [self._report(node, barred[node.label]) for node in nodes]

    def headroom(self, user: str) -> dict[str, Resources]:
        nodes, rooms = self._nodes.values(), {}
        if not nodes or not self._read_queues():
            return {}
        largest = Resources(*map(max, zip(*(node.total for node in nodes), strict=True)))
        labelled = any(node.label for node in nodes)
        for name, queue in self._config.queues.items():
            # YARN has limits for each label, and a queue tied to none may use them all.
            if labelled and queue.node_label is None:
                continue
            try:
                label = queue.node_label or ""
                room = queues.headroom(self._queues, queue.yarn_queue, user, largest, label)
            except SHAPE_ERRORS as error:
                _log.debug("cannot read the limits of YARN queue %s: %r", queue.yarn_queue, error)
                continue
            if room is None:
                continue
            rooms[name] = room if self._counts_cpus() else room._replace(cpus=UNLIMITED)
        return rooms

    def has_room_for_masters(self, name: str, count: int, size: Resources) -> bool:
        """Whether the queue had room for so many more masters when it was last read."""
        if not (queue := self._config.queues.get(name)):
            return False
        try:
            size = size if self._counts_cpus() else size._replace(cpus=0)
            return queues.has_room_for_masters(self._queues, queue.yarn_queue, count, size)
        except SHAPE_ERRORS:
            return False

    def application_lifetime_s(self, name: str) -> float:
        try:
            return queues.application_lifetime_s(self._queues, self._config.queues[name].yarn_queue)
        except SHAPE_ERRORS:
            return math.inf

    def label_of(self, node: str) -> str:
        return self._nodes[node].label if node in self._nodes else ""

    def request_for(self, size: Resources) -> Resources:
        """What to ask of YARN for a worker."""
        return size if self._counts_gpus else size._replace(gpus=0)

    def close(self) -> None:
        self._probes.close()
        self._models.close()

    def _counts_cpus(self) -> bool:
        """Without GPUs the Capacity Scheduler may have its stock calculator, which ignores CPUs."""
        return self._counts_gpus or queues.is_fair(self._queues)

    def _with_recently_listed(self, listed: dict[str, YarnNode]) -> list[YarnNode]:
        """Add the nodes that were listed a moment ago.

        After a failover, the new ResourceManager lists a node only once that node has called it.
        """
        now_s = time.monotonic()
        missing = {name: self._missing_s.get(name, now_s) for name in self._nodes.keys() - listed}
        self._missing_s = {
            name: at_s for name, at_s in missing.items() if now_s - at_s < _KEEP_MISSING_S
        }
        self._nodes = {name: self._nodes[name] for name in self._missing_s} | listed
        return [self._nodes[name] for name in sorted(self._nodes)]

    def _report(self, node: YarnNode, barred: str) -> NodeReport:
        total, problem = node.total, node.problem or barred
        if not self._counts_gpus:
            total = total._replace(gpus=total.gpus or described_gpus(node.name, self._config.nodes))
            if node.total.gpus and not problem:
                problem = (
                    f"YARN counts its GPUs, but the scheduler's Hadoop configuration lacks "
                    f"yarn.resource-types={GPU}, without which it cannot ask for them. Copy the "
                    "cluster's resource-types.xml there, and restart the scheduler."
                )
        model = self._models.of(node, alive=not node.problem)
        report = NodeReport(
            node.name,
            total,
            node.used,
            node.rack,
            node.label,
            model.name,
            model.memory_mib,
            problem,
            has_gpu_plugin=model.has_plugin,
        )
        return described(report, self._config.nodes)

    def _why_barred(self, label: str) -> str:
        """Say why none of our queues may use nodes with this label, or return "".

        A request for such a node would fail the job's whole application.
        """
        names = sorted(
            {q.yarn_queue for q in self._config.queues.values() if q.node_label in (None, label)}
        )
        try:
            causes = [queues.why_barred(self._queues, name, label) for name in names]
        except SHAPE_ERRORS:
            return ""
        if causes and all(causes):
            return causes[0]
        for cause in set(filter(None, causes)) - self._warned:
            self._warned.add(cause)
            _log.warning(
                "Jobs of some queues will fail to start on a node: %s Or keep them off it with "
                "node_label, where an empty one means the nodes with no label.",
                cause,
            )
        return ""

    def _read_queues(self) -> bool:
        try:
            self._queues = self._resource_manager.get("scheduler")
        except YarnGpuError as error:
            _log.debug("cannot read YARN's queues: %r", error)
            return False
        return True
