"""Checks of the ResourceManager's settings."""

from collections import Counter
from collections.abc import Iterator

from yarn_gpu.base.units import counted, some
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.core.model.resources import NAMES
from yarn_gpu_scheduler.hadoop.replies import GPU
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager, TicketWantedError
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, unknown, warning
from yarn_gpu_scheduler.tools.doctor.site import (
    GPU_NODES,
    RESOURCE_MANAGERS,
    THIS_HOST,
    CannotCheckError,
    Site,
)

_CALCULATOR = "yarn.scheduler.capacity.resource-calculator"
_DOMINANT = "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator"
_CAPACITY = "org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.CapacityScheduler"
_WITH_PORT = "yarn.scheduler.include-port-in-node-name"
_LIMIT_KEYS = {
    "gpus": f"yarn.resource-types.{GPU}.{{}}-allocation",
    "cpus": "yarn.scheduler.{}-allocation-vcores",
    "memory": "yarn.scheduler.{}-allocation-mb",
}
_OVERRIDING_KEYS = {
    "gpus": _LIMIT_KEYS["gpus"],
    "cpus": "yarn.resource-types.vcores.{}-allocation",
    "memory": "yarn.resource-types.memory-mb.{}-allocation",
}


def resource_manager(site: Site) -> Iterator[Finding]:
    try:
        version = site.info["hadoopVersion"]
    except CannotCheckError as error:
        if site.known_config is None and isinstance(error.__cause__, TicketWantedError):
            yield unknown("The ResourceManager wants a Kerberos ticket. Run kinit.")
        else:
            yield failed(str(error))
        return
    where = f"Hadoop {version} answers at {site.resource_manager.active_url}"
    if not site.nodes:
        yield failed(f"{where}, but no node is running. Start the NodeManagers.")
    elif site.release < (3, 1):
        yield failed(f"{where}. yarn-gpu needs 3.1 or later.")
    elif site.release > (3, 5):
        yield warning(f"{where}. Only 3.1 to 3.5 have been tested.")
    else:
        yield ok(f"{where}, with {counted(len(site.nodes), 'running node')}.")
    if unhealthy := [node for node in site.listed_nodes if node.problem]:
        names, first = some(node.id for node in unhealthy), unhealthy[0]
        yield warning(f"Out of service: {names}. Of {first.id}, {first.problem}")


def resource_calculator(site: Site) -> Iterator[Finding]:
    conf, source = site.conf_or_files()
    key = "yarn.resourcemanager.scheduler.class"
    kind = conf.get(key, _CAPACITY).rpartition(".")[2]
    if kind == "FifoScheduler":
        yield failed(
            f"The FifoScheduler ignores both GPUs and requests for a given node.{source}",
            Fix("yarn-site.xml", RESOURCE_MANAGERS, key, _CAPACITY),
        )
    elif kind == "FairScheduler":
        yield from _fair_policies(site)
    elif site.yarn_counts_gpus and not source:
        yield ok("The Capacity Scheduler runs with GPUs, so it has the dominant calculator.")
    else:
        yield _capacity_calculator(site)


def _capacity_calculator(site: Site) -> Finding:
    file = site.side_file("capacity-scheduler.xml")
    if file is None:
        raise CannotCheckError(f"There is no capacity-scheduler.xml in {site.files.folder}.")
    path = file.folder / "capacity-scheduler.xml"
    if file.get(_CALCULATOR) == _DOMINANT:
        return ok(f"{path} has the dominant calculator.")
    fix = Fix("capacity-scheduler.xml", RESOURCE_MANAGERS, _CALCULATOR, _DOMINANT)
    lead = f"{path} has the calculator that counts only memory"
    if site.yarn_counts_gpus:
        return failed(f"{lead}. With that and {GPU}, a ResourceManager refuses to start.", fix)
    return warning(f"{lead}, so YARN does not keep other applications off a job's CPUs.", fix)


def _fair_policies(site: Site) -> Iterator[Finding]:
    queues = [queue for queue in site.queues().values() if queue]
    if others := [q.path for q in queues if q.reply.get("schedulingPolicy", "").lower() != "drf"]:
        yield warning(
            f"The Fair Scheduler shares {some(others)} by memory alone, whoever holds the GPUs.",
            Fix("fair-scheduler.xml", RESOURCE_MANAGERS, "defaultQueueSchedulingPolicy", "drf"),
        )
    else:
        yield ok("The Fair Scheduler shares by every resource.")
    key = "yarn.scheduler.fair.assignmultiple"
    if not site.conf.get_bool(key, False):
        yield warning(
            "It grants one container for each heartbeat of a node, which slows a gang's start.",
            Fix("yarn-site.xml", RESOURCE_MANAGERS, key, "true"),
        )


def gpu_resource(site: Site) -> Iterator[Finding]:
    conf, source = site.conf_or_files()
    types = ",".join(dict.fromkeys([*conf.get_list("yarn.resource-types"), GPU]))
    if site.yarn_counts_gpus and GPU not in site.files.get_list("yarn.resource-types"):
        yield failed(
            f"YARN counts {GPU}, but the files in {site.files.folder} do not declare it.",
            Fix("resource-types.xml", THIS_HOST, "yarn.resource-types", types),
        )
    if not site.yarn_counts_gpus and GPU in site.files.get_list("yarn.resource-types"):
        yield failed(
            f"The files in {site.files.folder} declare {GPU}, but the ResourceManager does not "
            "know it. Restart it once it has the setting.",
            Fix("resource-types.xml", "every host", "yarn.resource-types", types),
        )
        return
    if site.limits.minimum.gpus:
        yield failed(
            f"Every container takes a GPU, each job's master included.{source}",
            Fix(
                "resource-types.xml", RESOURCE_MANAGERS, _LIMIT_KEYS["gpus"].format("minimum"), "0"
            ),
        )
    patterns = site.known_config.nodes if site.known_config and site.yarn_counts_gpus else {}
    for pattern in (pattern for pattern, node in patterns.items() if node.gpus is not None):
        yield failed(
            f"YARN counts GPUs, so the scheduler refuses nodes.{pattern}.gpus.",
            site.own_fix(f"nodes.{pattern}.gpus", "null"),
        )
    nodes = [node for node in site.nodes if node.total.gpus]
    have = f"{counted(sum(n.total.gpus for n in nodes), 'GPU')} on {counted(len(nodes), 'node')}"
    if nodes and site.yarn_counts_gpus:
        yield ok(f"YARN counts {have}.")
    elif nodes:
        yield ok(f"YARN knows nothing of GPUs, and the scheduler counts {have}.")
    elif site.yarn_counts_gpus:
        yield failed(
            "No running node offers a GPU. Give each its count, or turn on YARN's GPU plugin.",
            Fix("yarn-site.xml", GPU_NODES, f"yarn.nodemanager.resource-type.{GPU}", "COUNT"),
        )
    else:
        _ = site.config  # This skips the check if no configuration was given.
        yield failed(
            "Neither YARN nor the scheduler knows of a GPU. Make either of these changes.",
            Fix("resource-types.xml", "every host", "yarn.resource-types", types),
            site.own_fix("nodes.PATTERN.gpus", "COUNT"),
        )


def allocation_maxima(site: Site) -> Iterator[Finding]:
    """Check that YARN lets one worker take a whole node."""
    conf, source = site.conf_or_files()
    nodes, maximum = site.gpu_nodes, site.limits.maximum
    short = False
    for resource in NAMES if site.yarn_counts_gpus else ("cpus", "memory"):
        node = max(nodes, key=lambda node: node.total.of(resource))
        usable = node.total.minus(site.master).of(resource)
        if maximum.of(resource) < usable:
            short = True
            report = failed if maximum.of(resource) < usable // node.total.gpus else warning
            yield report(
                f"A container gets at most {maximum.describe_one(resource)}, but {node.id} "
                f"has {node.total.describe()}.{source}",
                _limit_fix(conf, RESOURCE_MANAGERS, "maximum", resource, node.total.of(resource)),
            )
        for queue in filter(None, site.queues().values()):
            if 0 < queue.largest.of(resource) < min(usable, maximum.of(resource)):
                short = True
                yield warning(
                    f"In {queue.path} a container gets at most "
                    f"{queue.largest.describe_one(resource)}, but {node.id} has "
                    f"{node.total.describe()}.",
                    queue.fix_largest(node.total),
                )
    if not short:
        yield ok(f"A container may be as large as a GPU node.{source}")


def _limit_fix(conf: HadoopConf, where: str, end: str, resource: str, value: int) -> Fix:
    if resource == "gpus" or conf.get(_OVERRIDING_KEYS[resource].format(end)):
        return Fix("resource-types.xml", where, _OVERRIDING_KEYS[resource].format(end), str(value))
    return Fix("yarn-site.xml", where, _LIMIT_KEYS[resource].format(end), str(value))


def client_files(site: Site) -> Iterator[Finding]:
    """Check that this host's files agree with the cluster, since the scheduler goes by them."""
    ours, theirs = ResourceManager(site.files).limits(), ResourceManager(site.conf).limits()
    fixes = [
        _limit_fix(site.files, THIS_HOST, end, resource, value)
        for end in ("minimum", "maximum")
        for resource in NAMES
        if (value := getattr(theirs, end).of(resource)) != getattr(ours, end).of(resource)
    ]
    with_port = site.conf.get_bool(_WITH_PORT, False)
    if with_port != site.files.get_bool(_WITH_PORT, False):
        fixes.append(Fix("yarn-site.xml", THIS_HOST, _WITH_PORT, str(with_port).lower()))
    if fixes:
        yield failed(
            f"The files in {site.files.folder} differ from what the ResourceManager runs with. "
            "Change them, or restart it if they are the newer.",
            *fixes,
        )
    else:
        yield ok(f"The files in {site.files.folder} agree with the ResourceManager.")
    if not site.files.default_file_system.startswith(("hdfs://", "viewfs://")):
        yield failed(
            "skein needs HDFS, or a ViewFS with a name, as the default file system.",
            Fix("core-site.xml", THIS_HOST, "fs.defaultFS", "hdfs://NAMENODE:PORT"),
        )


def node_names(site: Site) -> Iterator[Finding]:
    conf, source = site.conf_or_files()
    hosts = Counter(node.id.rpartition(":")[0] for node in site.nodes)
    shared = [host for host, count in hosts.items() if count > 1]
    if shared and not conf.get_bool(_WITH_PORT, False):
        yield failed(
            f"Several NodeManagers share the name {some(shared)}, so a worker cannot ask for one "
            f"of them.{source}",
            Fix("yarn-site.xml", f"{RESOURCE_MANAGERS} and {THIS_HOST}", _WITH_PORT, "true"),
        )
    else:
        yield ok("A worker can ask for its node by name.")


def recovery(site: Site) -> Iterator[Finding]:
    key = "yarn.resourcemanager.recovery.enabled"
    if site.conf.get_bool(key, False):
        yield ok("Jobs outlive a restart of the ResourceManager.")
    else:
        yield warning(
            "A restart of the ResourceManager sends every job back to its last checkpoint. "
            "Recovery also needs a state store; see Hadoop's page on ResourceManager restart.",
            Fix("yarn-site.xml", RESOURCE_MANAGERS, key, "true"),
        )


def application_list(site: Site) -> Iterator[Finding]:
    key = "yarn.webapp.filter-entity-list-by-user"
    if not (site.conf.get_bool(key, False) and site.conf.get_bool("yarn.acl.enable", False)):
        yield ok("The ResourceManager lists every application.")
    elif site.resource_manager.web.is_logged_in(site.resource_manager.active_url):
        yield ok("The ResourceManager lists each caller's applications, and knows who calls.")
    else:
        yield warning(
            "The ResourceManager lists only a caller's own applications, but its web server takes "
            "every caller for a guest. Jobs run, but the scheduler must look up each of them in "
            "every poll, and after a restore it cannot see those that its backup lacks. Let the "
            "web server authenticate callers, or turn the filter off.",
            Fix("yarn-site.xml", RESOURCE_MANAGERS, key, "false"),
        )
