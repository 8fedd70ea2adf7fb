"""Checks of each NodeManager's settings, which it alone knows."""

import getpass
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from yarn_gpu.base.units import some
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.hadoop.replies import GPU
from yarn_gpu_scheduler.tools.doctor.findings import (
    Finding,
    Fix,
    failed,
    grouped,
    ok,
    unknown,
    warning,
)
from yarn_gpu_scheduler.tools.doctor.site import GPU_NODES, CannotCheckError, Site

T = TypeVar("T")
_PREFIX = "yarn.nodemanager"
_LINUX_EXECUTOR = "org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor"
_NONSECURE = "linux-container-executor.nonsecure-mode"
_DOCKER = "runtime.linux.docker"
_TESTED_JAVA = ("8", "11", "17")
_TOPOLOGY_KEYS = (
    "net.topology.node.switch.mapping.impl",
    "net.topology.script.file.name",
    "net.topology.table.file.name",
)


def _judge_each(
    by_node: Mapping[str, T | CannotCheckError], judge: Callable[[T], Finding]
) -> Iterator[Finding]:
    unseen = {name: one for name, one in by_node.items() if isinstance(one, CannotCheckError)}
    seen = {name: one for name, one in by_node.items() if not isinstance(one, CannotCheckError)}
    yield from grouped(
        {name: judge(one) for name, one in seen.items()},
        lambda names: "every node" if len(names) == len(by_node) else some(names),
    )
    if unseen:
        yield unknown(f"Nothing is known of {some(unseen)}. {next(iter(unseen.values()))}")


def _on_each_node(
    judge: Callable[[Site, HadoopConf], Finding],
) -> Callable[[Site], Iterator[Finding]]:
    """Make a check that judges every node. It reports equal findings once, filling in `{nodes}`."""
    return lambda site: _judge_each(site.node_confs, lambda conf: judge(site, conf))


def _fix(key: str, value: str) -> Fix:
    return Fix("yarn-site.xml", GPU_NODES, f"{_PREFIX}.{key}", value)


def _ways_to_stop_polling(site: Site, conf: HadoopConf) -> list[Fix]:
    """Return what would stop the NodeManager's own checks of memory, or nothing if they are off.

    It skips them when told that cgroups enforce the limits, even if it has no cgroups.
    """
    if site.release < (3, 2):
        return [_fix("pmem-check-enabled", "false")]
    is_enforced = conf.get_bool(f"{_PREFIX}.resource.memory.enforced", True)
    is_elastic = conf.get_bool(f"{_PREFIX}.elastic-memory-control.enabled", False)
    if is_elastic and site.release == (3, 2):
        return []
    fixes = [] if is_enforced else [_fix("resource.memory.enforced", "true")]
    return [*fixes, _fix("elastic-memory-control.enabled", "false")] if is_elastic else fixes


@_on_each_node
def virtual_memory(site: Site, conf: HadoopConf) -> Finding:
    is_on = conf.get_bool(f"{_PREFIX}.vmem-check-enabled", True)
    if not (is_on and _ways_to_stop_polling(site, conf)):
        return ok("The check is off on {nodes}.")
    ratio = conf.get(f"{_PREFIX}.vmem-pmem-ratio", "2.1")
    return failed(
        f"The check is on for {{nodes}}. It allows a container {ratio} times its memory in "
        "address space, and CUDA maps far more.",
        _fix("vmem-check-enabled", "false"),
    )


@_on_each_node
def physical_memory(site: Site, conf: HadoopConf) -> Finding:
    fixes = _ways_to_stop_polling(site, conf)
    if fixes and conf.get_bool(f"{_PREFIX}.pmem-check-enabled", True):
        return warning(
            "YARN polls memory on {nodes}. It counts shared pages again for each forked data "
            "loader, so it kills jobs that fit. Without it yarn-gpu still holds its own jobs to "
            "their memory. To hold other applications to theirs, use the Linux executor with "
            f"{_PREFIX}.resource.memory.enabled.",
            *fixes,
        )
    is_enabled = conf.get_bool(f"{_PREFIX}.resource.memory.enabled", False)
    if _has_cgroups(conf) and is_enabled and (not fixes or site.release < (3, 2)):
        return ok("cgroups hold every container to its memory on {nodes}.")
    return ok("Each worker holds its own ranks to their memory on {nodes}.")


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
    return ok(
        "On {nodes} YARN's plugin picks the devices. Two workers on one node cannot use NVLink "
        "between them, so give each job one worker for each node."
    )


@_on_each_node
def docker(_site: Site, conf: HadoopConf) -> Finding:
    runtimes = conf.get_list(f"{_PREFIX}.runtime.linux.allowed-runtimes")
    if "docker" not in runtimes:
        return ok("Docker is off on {nodes}, so jobs there cannot set runtime.image.")
    if problems := dict(_docker_problems(conf, runtimes)):
        return warning(f"Docker is on for {{nodes}}. {' '.join(problems)}", *problems.values())
    return ok(
        "Docker is on for {nodes}. Only --test-gang --set runtime.image=NAME can try "
        "container-executor.cfg and the engine."
    )


def _docker_problems(conf: HadoopConf, runtimes: list[str]) -> Iterator[tuple[str, Fix]]:
    if not _has_cgroups(conf):
        fix = _fix("container-executor.class", _LINUX_EXECUTOR)
        yield "Only the Linux executor starts an image.", fix
    if "default" not in runtimes:
        fix = _fix("runtime.linux.allowed-runtimes", ",".join(["default", *runtimes]))
        yield "Masters and jobs without an image need the default runtime.", fix
    networks = conf.get_list(f"{_PREFIX}.{_DOCKER}.allowed-container-networks")
    if networks and "host" not in networks:
        fix = _fix(f"{_DOCKER}.allowed-container-networks", ",".join([*networks, "host"]))
        yield "Workers need the host's network.", fix
    plugin = "resource-plugins.gpu.docker-plugin"
    has_plugin = GPU in conf.get_list(f"{_PREFIX}.resource-plugins")
    if has_plugin and conf.get(f"{_PREFIX}.{plugin}") != "nvidia-docker-v2":
        cause = "The GPU plugin calls nvidia-docker 1, which NVIDIA has retired."
        yield cause, _fix(plugin, "nvidia-docker-v2")
    mounts = conf.get_list(f"{_PREFIX}.{_DOCKER}.default-rw-mounts")
    if (others := [one for one in mounts if not one.rstrip("/").endswith(":/dev/shm")]) != mounts:
        cause = "Each worker asks for its own /dev/shm, and Docker refuses a second mount there."
        yield cause, _fix(f"{_DOCKER}.default-rw-mounts", ",".join(others))
    if conf.get(f"{_PREFIX}.force.path"):
        cause = f"{_PREFIX}.force.path hides the image's own programs, such as its Python."
        yield cause, _fix("force.path", "")


def container_user(site: Site) -> Iterator[Finding]:
    """Check that containers can use shared paths. On HDFS their Unix account does not matter."""
    config = site.config
    accounts = {name: _account(site, name, conf) for name, conf in site.node_confs.items()}

    def judge(account: str | None) -> Finding:
        lead = f"Containers on {{nodes}} run as {account or 'the user who submits them to YARN'}"
        if account in (None, "root", getpass.getuser()):
            return ok(f"{lead}.")
        if "://" not in (config.job_root or ""):
            return failed(
                f"{lead}, who cannot open the private folders that the scheduler makes in "
                f"{config.job_root}.",
                site.own_fix("job_root", "hdfs:///yarn-gpu"),
            )
        if config.checkpoint_roots:
            return warning(
                f"{lead}, and not as a job's owner. A checkpoint.dir under "
                f"{some(config.checkpoint_roots)} works only where {account} may write."
            )
        return ok(f"{lead}. Files that jobs use outside HDFS must be open to that account.")

    return _judge_each(accounts, judge)


def _account(
    site: Site, node: str, conf: HadoopConf | CannotCheckError
) -> str | CannotCheckError | None:
    """Return the one account of a node's containers, or None if each runs as its own user."""
    if isinstance(conf, CannotCheckError):
        return conf
    if not _has_cgroups(conf):
        jvm = site.node_jvms[node]
        return jvm if isinstance(jvm, CannotCheckError) else jvm["user.name"]
    if site.files.is_secure or not conf.get_bool(f"{_PREFIX}.{_NONSECURE}.limit-users", True):
        return None
    return conf.get(f"{_PREFIX}.{_NONSECURE}.local-user", "nobody")


def node_java(site: Site) -> Iterator[Finding]:
    """Check the NodeManagers' own Java, which they hand to skein's master."""

    def judge(properties: Mapping[str, str]) -> Finding:
        version = properties["java.specification.version"].removeprefix("1.")
        if properties["os.arch"] not in ("amd64", "x86_64"):
            return failed(
                f"skein runs only on x86-64, and not on {properties['os.arch']} as on {{nodes}}. "
                "Keep masters and workers off those with a node label."
            )
        if version not in _TESTED_JAVA:
            tested = some(_TESTED_JAVA)
            return warning(f"Masters get Java {version} on {{nodes}}. Only {tested} were tested.")
        return ok(f"Masters get Java {version} on {{nodes}}.")

    return _judge_each(site.node_jvms, judge)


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
            "Racks are mapped differently on {nodes} than on the ResourceManager. If the two "
            "differ on a node's rack, YARN never grants a worker there.",
            *fixes,
        )
    return ok("Racks are mapped on {nodes} as on the ResourceManager.")
