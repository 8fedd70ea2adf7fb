"""Checks of each NodeManager's settings, which it alone knows."""

from collections.abc import Callable, Iterator

from yarn_gpu.base.units import some
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.hadoop.replies import GPU
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, unknown, warning
from yarn_gpu_scheduler.tools.doctor.site import GPU_NODES, CannotCheckError, Site

_PREFIX = "yarn.nodemanager"
_LINUX_EXECUTOR = "org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor"
_TOPOLOGY_KEYS = (
    "net.topology.node.switch.mapping.impl",
    "net.topology.script.file.name",
    "net.topology.table.file.name",
)


def _on_each_node(
    judge: Callable[[Site, HadoopConf], Finding],
) -> Callable[[Site], Iterator[Finding]]:
    """Make a check that judges every node. It reports equal findings once, filling in `{nodes}`."""

    def check(site: Site) -> Iterator[Finding]:
        groups: dict[Finding, list[str]] = {}
        unseen = {}
        for name, conf in site.node_confs.items():
            if isinstance(conf, CannotCheckError):
                unseen[name] = str(conf)
            else:
                groups.setdefault(judge(site, conf), []).append(name)
        for finding, names in groups.items():
            nodes = "every node" if len(names) == len(site.node_confs) else some(names)
            yield Finding(finding.result, finding.message.replace("{nodes}", nodes), finding.fixes)
        if unseen:
            yield unknown(f"Nothing is known of {some(unseen)}. {next(iter(unseen.values()))}")

    return check


def _fix(key: str, value: str) -> Fix:
    return Fix("yarn-site.xml", GPU_NODES, f"{_PREFIX}.{key}", value)


def _left_to_cgroups(conf: HadoopConf) -> bool:
    """Whether the NodeManager skips its own memory checks. It does so even without cgroups."""
    elastic = conf.get_bool(f"{_PREFIX}.elastic-memory-control.enabled", False)
    return conf.get_bool(f"{_PREFIX}.resource.memory.enforced", True) and not elastic


@_on_each_node
def virtual_memory(_site: Site, conf: HadoopConf) -> Finding:
    if not conf.get_bool(f"{_PREFIX}.vmem-check-enabled", True):
        return ok("The check is off on {nodes}.")
    ratio = conf.get(f"{_PREFIX}.vmem-pmem-ratio", "2.1")
    return failed(
        f"The check is on for {{nodes}}. It allows a container {ratio} times its memory in "
        "address space, and CUDA maps far more.",
        _fix("vmem-check-enabled", "false"),
    )


@_on_each_node
def physical_memory(_site: Site, conf: HadoopConf) -> Finding:
    fixes = []
    if not _left_to_cgroups(conf):
        if not conf.get_bool(f"{_PREFIX}.pmem-check-enabled", True):
            fixes.append(_fix("pmem-check-enabled", "true"))
    elif not (_has_cgroups(conf) and conf.get_bool(f"{_PREFIX}.resource.memory.enabled", False)):
        fixes.append(_fix("resource.memory.enforced", "false"))
    if fixes:
        return warning("Nothing holds a container to its memory on {nodes}.", *fixes)
    return ok("A container is held to its memory on {nodes}.")


def _has_cgroups(conf: HadoopConf) -> bool:
    return conf.get(f"{_PREFIX}.container-executor.class") == _LINUX_EXECUTOR


@_on_each_node
def gpu_isolation(_site: Site, conf: HadoopConf) -> Finding:
    if GPU not in conf.get_list(f"{_PREFIX}.resource-plugins"):
        return ok("On {nodes} the scheduler picks the devices, and nothing enforces that.")
    if not _has_cgroups(conf):
        return warning(
            "The GPU plugin isolates nothing on {nodes}, which lack the Linux executor.",
            _fix("container-executor.class", _LINUX_EXECUTOR),
        )
    if conf.get_bool(f"{_PREFIX}.linux-container-executor.cgroups.v2.enabled", False):
        return warning(
            "The GPU plugin needs the `devices` controller of cgroup v1, and {nodes} have v2 "
            "turned on. Make sure that both are mounted."
        )
    return ok("On {nodes} YARN's plugin picks the devices.")


@_on_each_node
def racks(site: Site, conf: HadoopConf) -> Finding:
    """Check that all nodes map racks alike. A master uses the files of the node that it runs on."""
    fixes = [
        Fix("core-site.xml", "every node", key, site.conf.get(key, ""))
        for key in _TOPOLOGY_KEYS
        if conf.get(key) != site.conf.get(key)
    ]
    if fixes:
        return warning(
            "Racks are mapped otherwise on {nodes} than on the ResourceManager. If the two "
            "differ on a node's rack, YARN never grants a worker there.",
            *fixes,
        )
    return ok("Racks are mapped on {nodes} as on the ResourceManager.")
