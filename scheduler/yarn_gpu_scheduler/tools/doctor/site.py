"""What can be seen of a Hadoop cluster. What a daemon reports overrides this host's files."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar
from xml.etree import ElementTree

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import locate, name_service, split_url
from yarn_gpu.hadoop.resolver import values_in
from yarn_gpu_scheduler.backends.described import described_gpus
from yarn_gpu_scheduler.config.file import Config, Yarn
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop.queues import is_fair, is_fifo, leaves, lineage
from yarn_gpu_scheduler.hadoop.replies import GPU, SHAPE_ERRORS, Json, resources
from yarn_gpu_scheduler.hadoop.resource_manager import Limits, ResourceManager, YarnNode
from yarn_gpu_scheduler.tools.doctor.findings import Fix

T = TypeVar("T")
RESOURCE_MANAGERS = "the ResourceManagers"
GPU_NODES = "the GPU nodes"
THIS_HOST = "the scheduler's host"
_PARALLEL_CALLS = 32
_RUNTIME_QUERY = "qry=java.lang:type=Runtime"


class CannotCheckError(Exception):
    """What a check needs cannot be seen from here. The message says why."""


@dataclass(frozen=True)
class YarnQueue:
    """A leaf queue, with what the ResourceManager says of it."""

    path: str
    is_fair: bool
    reply: Json

    @property
    def largest(self) -> Resources:
        """Return the queue's own limit on a container, in which 0 means no limit."""
        key = "maxContainerAllocation" if self.is_fair else "maximumAllocation"
        return resources(self.reply.get(key))

    def fix(self, capacity_key: str, fair_key: str, value: str) -> Fix:
        if self.is_fair:
            setting = f"{fair_key} of queue {self.path}"
            return Fix("fair-scheduler.xml", RESOURCE_MANAGERS, setting, value)
        setting = f"yarn.scheduler.capacity.{self.path}.{capacity_key}"
        return Fix("capacity-scheduler.xml", RESOURCE_MANAGERS, setting, value)

    def fix_largest(self, size: Resources) -> Fix:
        value = f"memory-mb={size.memory_mib},vcores={size.cpus},{GPU}={size.gpus}"
        return self.fix("maximum-allocation", "maxContainerAllocation", value)


def _cached_with_failure(read: Callable[["Site"], T]) -> "functools.cached_property[T]":
    """Cache a property, and its failure too, so that a silent daemon costs only one timeout."""

    def cached(site: "Site") -> T:
        if read.__name__ not in site.failures:
            try:
                return read(site)
            except (CannotCheckError, YarnGpuError) as error:
                site.failures[read.__name__] = error
        failure = site.failures[read.__name__]
        raise CannotCheckError(str(failure)) from failure

    return functools.cached_property(functools.wraps(read)(cached))


class Site:
    """The facts that checks read: this host's files, and what the daemons report."""

    def __init__(
        self, files: HadoopConf, config: Config | None, config_path: Path | None, scratch: Path
    ) -> None:
        self.scratch = scratch
        self.files = files
        self.failures: dict[str, Exception] = {}
        self.known_config = config
        self._config_path = config_path
        self.resource_manager = ResourceManager(files)

    @property
    def config(self) -> Config:
        if self.known_config is None:
            raise CannotCheckError(
                "It needs the scheduler's configuration; give that with --config."
            )
        return self.known_config

    def own_fix(self, key: str, value: str) -> Fix:
        return Fix(str(self._config_path or "scheduler.yaml"), THIS_HOST, key, value)

    def variable_fix(self, name: str, value: str) -> Fix:
        return Fix("/etc/yarn-gpu/environment", THIS_HOST, name, value)

    @_cached_with_failure
    def info(self) -> Json:
        return dict(self.resource_manager.get("info")["clusterInfo"])

    @_cached_with_failure
    def scheduler(self) -> Json:
        self._need_resource_manager()
        return self.resource_manager.get("scheduler")

    @_cached_with_failure
    def listed_nodes(self) -> list[YarnNode]:
        self._need_resource_manager()
        return list(map(self._with_gpus, self.resource_manager.nodes(unhealthy=True)))

    @_cached_with_failure
    def conf(self) -> HadoopConf:
        """The settings that the ResourceManager runs with."""
        self._need_resource_manager()
        return self._conf_at(self.resource_manager.active_url, "The ResourceManager")

    def conf_or_files(self) -> tuple[HadoopConf, str]:
        """Return the ResourceManager's settings, or this host's and a sentence that says so."""
        try:
            return self.conf, ""
        except CannotCheckError:
            return self.files, f" That is by the files in {self.files.folder}, not by a daemon."

    @_cached_with_failure
    def name_node_conf(self) -> HadoopConf:
        causes = []
        for url in _name_node_urls(self.files):
            try:
                return self._conf_at(url, "The NameNode")
            except CannotCheckError as error:
                causes.append(str(error))
        raise CannotCheckError(" ".join(causes))

    @property
    def nodes(self) -> list[YarnNode]:
        return [node for node in self.listed_nodes if not node.problem]

    @property
    def gpu_nodes(self) -> list[YarnNode]:
        if nodes := [node for node in self.nodes if node.total.gpus]:
            return nodes
        raise CannotCheckError("No running node is known to have a GPU.")

    @property
    def yarn_counts_gpus(self) -> bool:
        return GPU in self.conf_or_files()[0].get_list("yarn.resource-types")

    @_cached_with_failure
    def node_confs(self) -> dict[str, HadoopConf | CannotCheckError]:
        nodes = [node for node in self.nodes if node.total.gpus] or self.nodes
        return self._from_each(nodes, lambda url: self._conf_at(url, "The NodeManager"))

    @_cached_with_failure
    def node_jvms(self) -> dict[str, dict[str, str] | CannotCheckError]:
        """The system properties of every NodeManager's JVM, since a master may run on any node."""
        return self._from_each(self.nodes, self._jvm_at)

    @property
    def release(self) -> tuple[int, ...]:
        """Hadoop's major and minor version."""
        return tuple(map(int, self.info["hadoopVersion"].split(".")[:2]))

    @property
    def limits(self) -> Limits:
        return ResourceManager(self.conf_or_files()[0]).limits()

    @property
    def master(self) -> Resources:
        yarn = self.known_config.yarn if self.known_config else Yarn()
        return Resources(0, 1, yarn.master_memory_mib).rounded_up(self.limits.minimum)

    def side_file(self, name: str) -> HadoopConf | None:
        """Load a file that only the ResourceManager reads, or return None if it is missing here."""
        exists = (self.files.folder / name).exists()
        return HadoopConf.load(self.files.folder, also=(name,)) if exists else None

    def queues(self) -> dict[str, YarnQueue | None]:
        """Return the YARN queues that the scheduler uses, or all if it is not known which."""
        scheduler = self.scheduler
        if is_fifo(scheduler):
            raise CannotCheckError("The FifoScheduler has no queues.")
        by_path: dict[str, YarnQueue | None] = {
            path: YarnQueue(path, is_fair(scheduler), reply) for path, reply in leaves(scheduler)
        }
        if self.known_config is None:
            return by_path
        names = (queue.yarn_queue for queue in self.known_config.queues.values())
        return {
            name: by_path.get(found[0][0]) if (found := lineage(scheduler, name)) else None
            for name in names
        }

    def fair_allocations(self) -> ElementTree.Element:
        """Read this host's copy of the allocation file, since no daemon shows that file."""
        name = self.conf.get("yarn.scheduler.fair.allocation.file", "fair-scheduler.xml")
        path = self.files.folder / name.removeprefix("file://")
        try:
            return ElementTree.parse(path).getroot()
        except (OSError, ElementTree.ParseError) as error:
            raise CannotCheckError(
                f"The Fair Scheduler's file cannot be read here: {error}."
            ) from None

    def _need_resource_manager(self) -> None:
        try:
            _ = self.info
        except CannotCheckError:
            raise CannotCheckError("The ResourceManager did not answer.") from None

    def _conf_at(self, url: str, who: str) -> HadoopConf:
        try:
            values = values_in(self.resource_manager.web.get(f"{url}/conf"))
        except (OSError, YarnGpuError, *SHAPE_ERRORS) as error:
            raise CannotCheckError(f"{who} at {url} did not show its settings: {error}.") from None
        return HadoopConf(self.files.folder, values)

    def _jvm_at(self, url: str) -> dict[str, str]:
        try:
            [runtime] = self.resource_manager.web.get(f"{url}/jmx?{_RUNTIME_QUERY}")["beans"]
            return {entry["key"]: entry["value"] for entry in runtime["SystemProperties"]}
        except (OSError, YarnGpuError, *SHAPE_ERRORS) as error:
            raise CannotCheckError(f"{url} did not show its Java: {error}.") from None

    def _from_each(
        self, nodes: list[YarnNode], read_at: Callable[[str], T]
    ) -> dict[str, T | CannotCheckError]:
        def read(node: YarnNode) -> T | CannotCheckError:
            try:
                return read_at(f"{self.resource_manager.web.scheme}://{node.web_address}")
            except CannotCheckError as error:
                return error

        if not nodes:
            raise CannotCheckError("No node is running.")
        with ThreadPoolExecutor(_PARALLEL_CALLS) as pool:
            return dict(zip((node.id for node in nodes), pool.map(read, nodes), strict=True))

    def _with_gpus(self, node: YarnNode) -> YarnNode:
        if self.yarn_counts_gpus or not self.known_config:
            return node
        gpus = described_gpus(node.name, self.known_config.nodes)
        return replace(node, total=node.total._replace(gpus=gpus))


def _name_node_urls(conf: HadoopConf) -> tuple[str, ...]:
    try:
        # Under ViewFS, this finds the HDFS that holds the users' homes.
        file_system, _ = locate(conf, *split_url(f"{conf.get('fs.defaultFS', '')}/user"))
        return name_service(conf, file_system).web_urls
    except OSError as error:
        raise CannotCheckError(f"{error}.") from None
