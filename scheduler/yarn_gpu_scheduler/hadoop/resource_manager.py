"""A blocking client for the ResourceManager's REST API."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote, urlencode

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.hadoop import pending
from yarn_gpu_scheduler.hadoop.queues import is_fair
from yarn_gpu_scheduler.hadoop.replies import (
    GPU,
    SHAPE_ERRORS,
    UNLIMITED,
    Json,
    entries,
    listed,
    resources,
)
from yarn_gpu_scheduler.hadoop.web import NoTicketWebError, Web, WebError, document

_UNFINISHED = ("NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED", "RUNNING")
_UNHEALTHY = {
    "UNHEALTHY": "YARN holds it unhealthy",
    "DECOMMISSIONING": "YARN is decommissioning it",
    "DECOMMISSIONED": "YARN has decommissioned it",
    "SHUTDOWN": "Its NodeManager was shut down",
    "LOST": "YARN has lost touch with its NodeManager",
}
# YARN lists a node for ever, even one that was scrapped.
_FORGET_NODE_AFTER_S = 24 * 3600
_NOT_ACTIVE = "the reply is not an active ResourceManager's"

T = TypeVar("T")


class TicketWantedError(YarnGpuError):
    """A ResourceManager wants Kerberos, and this process has no ticket."""


_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class YarnNode:
    """A node as the ResourceManager reports it."""

    # The name by which a container request asks for this node.
    name: str
    total: Resources
    used: Resources
    rack: str = ""
    label: str = ""
    # Why YARN gives it no containers.
    problem: str = ""
    # Its NodeManager's HOST:PORT.
    id: str = field(default="", compare=False)
    web_address: str = field(default="", compare=False)
    # When it last checked its own health.
    checked_s: float = field(default=0, compare=False)
    # Figures that only the node's own heartbeats can change.
    readings: str = field(default="", compare=False)


@dataclass(frozen=True)
class YarnApplication:
    id: str
    state: str
    tags: frozenset[str]
    queue: str
    diagnostics: str
    user: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state not in _UNFINISHED


@dataclass(frozen=True)
class Limits:
    """The smallest and the largest container that YARN grants."""

    minimum: Resources
    maximum: Resources


class ResourceManager:
    """Reads nodes, applications and queues from whichever ResourceManager is active."""

    def __init__(self, conf: HadoopConf, *, timeout_s: float = 5, user: str = "") -> None:
        self._conf = conf
        self.web = Web(conf, timeout_s=timeout_s, user=user)
        self.urls = _web_urls(conf, self.web.scheme)
        self.active_url = self.urls[0]

    @property
    def counts_gpus(self) -> bool:
        return GPU in self._conf.get_list("yarn.resource-types")

    def limits(self) -> Limits:
        def limit(end: str, cpus: int, memory_mib: int, gpus: int) -> Resources:
            get = self._conf.get_int
            cpus = get(f"yarn.scheduler.{end}-allocation-vcores", cpus)
            memory_mib = get(f"yarn.scheduler.{end}-allocation-mb", memory_mib)
            return Resources(
                gpus=get(f"yarn.resource-types.{GPU}.{end}-allocation", gpus),
                cpus=get(f"yarn.resource-types.vcores.{end}-allocation", cpus),
                memory_mib=get(f"yarn.resource-types.memory-mb.{end}-allocation", memory_mib),
            )

        minimum = limit("minimum", 1, 1024, 0)
        if self._conf.get("yarn.resourcemanager.scheduler.class", "").endswith(".FairScheduler"):
            # The Fair Scheduler rounds to its own increment, so the minimum must be a multiple of
            # that.
            step = limit("increment", 1, 1024, 0)
            minimum = Resources(*map(max, minimum, step)).rounded_up(step)
        return Limits(minimum, limit("maximum", 4, 8192, UNLIMITED))

    def nodes(self, *, unhealthy: bool = False) -> list[YarnNode]:
        """Return the nodes that can take containers, sorted by name. `unhealthy` adds the others.

        A name comes twice if its NodeManager restarted on another port.
        """
        with_port = self._conf.get_bool("yarn.scheduler.include-port-in-node-name", False)
        states = ("RUNNING", *(_UNHEALTHY if unhealthy else ()))

        def wanted(node: Json) -> bool:
            if node["state"] == "RUNNING":
                # For a moment after it registers, YARN's scheduler does not know it.
                return bool(node.get("availableResource"))
            return node["state"] in states and time.time() - _checked_s(node) < _FORGET_NODE_AFTER_S

        def read(body: bytes) -> list[YarnNode]:
            found = filter(wanted, entries(body, "nodes", "node"))
            return sorted((_node(node, with_port) for node in found), key=lambda node: node.name)

        return self._get(f"nodes?states={','.join(states)}", read)

    def applications(self, tag: str, expected: Collection[str] = ()) -> list[YarnApplication]:
        """The unfinished applications with this tag. YARN keeps tags in lower case.

        YARN's list may be filtered by user, or cached. So each `expected` id that it lacks is
        looked up by itself, which YARN allows anyone.
        """
        tag = tag.lower()
        query = {
            "states": ",".join(_UNFINISHED),
            "applicationTags": tag,
            "deSelects": "resourceRequests,resourceInfo,timeouts",
        }
        found = self._get(
            f"apps?{urlencode(query)}",
            lambda body: [_application(app) for app in entries(body, "apps", "app")],
        )
        missing = sorted(set(expected) - {app.id for app in found})
        found += filter(None, map(self.application, missing))
        return [app for app in found if app.state in _UNFINISHED and tag in app.tags]

    def application(self, application_id: str) -> YarnApplication | None:
        """Look up an application. None means that YARN itself says it does not know it."""
        return self._get(
            f"apps/{quote(application_id, safe='')}",
            lambda body: _application(reply["app"]) if (reply := document(body)) else None,
        )

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        """Return the nodes of the application's workers, each both as HOST and as HOST:PORT."""
        path = f"apps/{quote(application_id, safe='')}/appattempts"
        nodes = set()
        attempts = self._get(path, lambda body: [*entries(body, "appAttempts", "appAttempt")])
        for attempt in attempts:
            name = attempt.get("appAttemptId") or ""
            for container in self._get(f"{path}/{quote(name, safe='')}/containers", _containers):
                if container["containerId"] != attempt.get("containerId"):
                    node = container["assignedNodeId"]
                    nodes |= {node, node.rpartition(":")[0]}
        return frozenset(nodes)

    def explain_pending(self, application_id: str, wanted: Resources) -> str:
        """Say which of YARN's limits holds back the master or the workers, or return "".

        `wanted` is all the workers together. Ask while the application still waits for them.
        """
        try:
            application = self.get(f"apps/{quote(application_id, safe='')}")["app"]
            if application["state"] not in _UNFINISHED:
                return ""
            scheduler = self.get("scheduler")
            if not self.counts_gpus:
                wanted = Resources(0, wanted.cpus if is_fair(scheduler) else 0, wanted.memory_mib)
            return pending.explain(application, scheduler, wanted)
        except (YarnGpuError, *SHAPE_ERRORS) as error:
            _log.debug("cannot tell why %s is pending: %r", application_id, error)
            return ""

    def get(self, path: str) -> Json:
        """The active ResourceManager's reply for a path under /ws/v1/cluster/."""
        return self._get(path, document)

    def _get(self, path: str, read: Callable[[bytes], T]) -> T:
        causes, error_type = [], YarnGpuError
        for url in sorted(self.urls, key=lambda url: url != self.active_url):
            try:
                body, source = self._fetch(f"{url}/ws/v1/cluster/", path)
                result = read(body)
            except WebError as error:
                causes.append(f"{url} ({_NOT_ACTIVE if error.status == 200 else error})")
                if isinstance(error, NoTicketWebError):
                    error_type = TicketWantedError
            except SHAPE_ERRORS:
                causes.append(f"{url} ({_NOT_ACTIVE})")
            else:
                # A standby may spell the active one's host another way. Then try the next in turn.
                after = self.urls[(self.urls.index(url) + 1) % len(self.urls)]
                self.active_url = next((u for u in self.urls if source.startswith(f"{u}/")), after)
                return result
        raise error_type(
            f"YARN's ResourceManager did not answer at {' or '.join(causes)}. Check that it is "
            f"running, and that the yarn-site.xml in {self._conf.folder} names it.",
            reason="RESOURCE_MANAGER_UNREACHABLE",
        )

    def _fetch(self, base: str, path: str) -> tuple[bytes, str]:
        try:
            return self.web.get_from(base + path)
        except WebError as error:
            # Only YARN's own 404 means that the application is gone, and not another server's.
            if error.status == 404 and path.startswith("apps/") and b"app with id" in error.body:
                return b"{}", base
            raise


def _web_urls(conf: HadoopConf, scheme: str) -> list[str]:
    key, port = "yarn.resourcemanager.webapp.address", 8088
    if scheme == "https":
        key, port = "yarn.resourcemanager.webapp.https.address", 8090
    suffixes = [""]
    if conf.get_bool("yarn.resourcemanager.ha.enabled", False):
        suffixes = [f".{name}" for name in conf.get_list("yarn.resourcemanager.ha.rm-ids")]
        if not suffixes:
            raise BadInputError(
                f"The Hadoop configuration at {conf.folder} sets yarn.resourcemanager.ha.enabled, "
                "so it must also set yarn.resourcemanager.ha.rm-ids."
            )
    urls = []
    for suffix in suffixes:
        named = conf.get(f"yarn.resourcemanager.hostname{suffix}", "0.0.0.0")
        host, _, own_port = (conf.get(f"{key}{suffix}") or named).partition(":")
        if host == "0.0.0.0":
            # That says where the daemon listens, not where it is.
            host = "127.0.0.1" if named == host else named
        urls.append(f"{scheme}://{host}:{own_port or port}")
    return urls


def _node(reply: Json, with_port: bool) -> YarnNode:
    problem = ""
    if what := _UNHEALTHY.get(reply["state"]):
        report = " ".join((reply.get("healthReport") or "").split())[:500].rstrip(".")
        problem = f"{what}: {report}." if report else f"{what}."
    # YARN's scheduler forgets a node that is not running, and so shows no use on it.
    available = resources(reply.get("availableResource"))
    if reply.get("totalResource"):
        total = resources(reply["totalResource"])
    else:
        total = available.plus(resources(reply.get("usedResource")))
    labels = reply.get("nodeLabels") or [""]
    return YarnNode(
        name=reply["id" if with_port else "nodeHostName"],
        total=total,
        used=total.minus(available) if reply.get("availableResource") else Resources(),
        rack=reply.get("rack") or "",
        # A node has at most one label.
        label=labels if isinstance(labels, str) else labels[0],
        problem=problem,
        id=reply["id"],
        web_address=reply.get("nodeHTTPAddress") or "",
        checked_s=_checked_s(reply),
        readings=repr([reply.get("lastHealthUpdate"), reply.get("resourceUtilization")]),
    )


def _containers(body: bytes) -> list[Json]:
    """Parse a list of containers. Hadoop's versions differ in whether it has a wrapper."""
    reply = document(body)
    found = listed(
        reply if "containers" in reply else {"containers": reply}, "containers", "container"
    )
    return [
        {key: container[key] for key in ("containerId", "assignedNodeId")} for container in found
    ]


def _checked_s(node: Json) -> float:
    return int(node.get("lastHealthUpdate") or 0) / 1000


def _application(reply: Json) -> YarnApplication:
    return YarnApplication(
        id=reply["id"],
        state=reply["state"],
        tags=frozenset(filter(None, (reply.get("applicationTags") or "").split(","))),
        queue=reply.get("queue") or "",
        diagnostics=(reply.get("diagnostics") or "").strip(),
        user=reply.get("user") or "",
    )
