"""The settings of the sandbox's Hadoop."""

import getpass
from collections.abc import Iterator

from yarn_gpu.gpu.discovery import SIMULATED_VARIABLE
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

NODE_CPUS = 16
NODE_MEMORY_MIB = 32 * 1024
Settings = dict[str, str | int]

_REPLICATION = 3
_INHERITED = ("JAVA_HOME", "HADOOP_HOME", "HADOOP_CONF_DIR", "LANG", "TZ", SIMULATED_VARIABLE)


def site_files(
    layout: Layout, ports: Iterator[int], *, gpus: int, datanodes: int
) -> dict[str, Settings]:
    """What every daemon and client shares, by file name."""
    return {
        "core-site.xml": {
            "fs.defaultFS": f"hdfs://{_address(ports)}",
            "hadoop.tmp.dir": str(layout.data),
            # So that yarn.impersonate can be tried without Kerberos.
            f"hadoop.proxyuser.{getpass.getuser()}.hosts": LOOPBACK,
            f"hadoop.proxyuser.{getpass.getuser()}.users": "user1,user2",
        },
        "hdfs-site.xml": {
            "dfs.replication": min(_REPLICATION, datanodes),
            # So that a restarted daemon serves again in seconds.
            "dfs.heartbeat.interval": 1,
            "dfs.namenode.safemode.extension": 0,
            "dfs.namenode.http-address": _address(ports),
            "dfs.datanode.hostname": LOOPBACK,
        },
        "yarn-site.xml": _yarn(layout, gpus, ports),
        "resource-types.xml": {"yarn.resource-types": "yarn.io/gpu"},
        "capacity-scheduler.xml": {
            f"yarn.scheduler.capacity.{key}": value for key, value in _capacity().items()
        },
    }


def node_settings(layout: Layout, name: str, ports: Iterator[int], path: str) -> Settings:
    """What sets one NodeManager apart from the others on this machine."""
    return {
        "yarn.nodemanager.address": _address(ports),
        "yarn.nodemanager.localizer.address": _address(ports),
        "yarn.nodemanager.webapp.address": _address(ports),
        "yarn.nodemanager.local-dirs": str(layout.data / name),
        "yarn.nodemanager.log-dirs": str(layout.logs / name),
        # The whitelist cannot pass PATH on: the container's shell has set its own by then.
        "yarn.nodemanager.admin-env.PATH": path,
        # Hadoop 3.1 knows only this form.
        "yarn.nodemanager.admin-env": f"MALLOC_ARENA_MAX=$MALLOC_ARENA_MAX,PATH={path}",
    }


def datanode_settings(layout: Layout, name: str, ports: Iterator[int]) -> Settings:
    """What sets one DataNode apart from the others on this machine."""
    return {
        "dfs.datanode.address": _address(ports),
        "dfs.datanode.ipc.address": _address(ports),
        "dfs.datanode.http.address": _address(ports),
        "dfs.datanode.data.dir": (layout.data / name).as_uri(),
    }


def _yarn(layout: Layout, gpus: int, ports: Iterator[int]) -> Settings:
    services = ("", "scheduler.", "resource-tracker.", "admin.", "webapp.")
    return {
        "yarn.resourcemanager.hostname": LOOPBACK,
        **{f"yarn.resourcemanager.{service}address": _address(ports) for service in services},
        # The NodeManagers start beside the ResourceManager, and would retry only after 30 s.
        "yarn.resourcemanager.connect.retry-interval.ms": 500,
        "yarn.resourcemanager.recovery.enabled": "true",
        "yarn.resourcemanager.fs.state-store.uri": (layout.data / "applications").as_uri(),
        "yarn.resourcemanager.work-preserving-recovery.scheduling-wait-ms": 3000,
        "yarn.node-attribute.fs-store.root-dir": (layout.data / "node-attributes").as_uri(),
        "yarn.application.classpath": ",".join(layout.classpath),
        # Otherwise all the nodes would share the name "localhost".
        "yarn.scheduler.include-port-in-node-name": "true",
        "yarn.scheduler.minimum-allocation-mb": 128,
        "yarn.scheduler.maximum-allocation-mb": NODE_MEMORY_MIB,
        "yarn.scheduler.maximum-allocation-vcores": NODE_CPUS,
        "yarn.nodemanager.hostname": LOOPBACK,
        "yarn.nodemanager.resource.memory-mb": NODE_MEMORY_MIB,
        "yarn.nodemanager.resource.cpu-vcores": NODE_CPUS,
        "yarn.nodemanager.resource-type.yarn.io/gpu": gpus,
        "yarn.nodemanager.env-whitelist": ",".join(_INHERITED),
        # CUDA and MPI map far more address space than they use.
        "yarn.nodemanager.vmem-check-enabled": "false",
        # A laptop's disk is often over the 90% at which a node turns unhealthy.
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
    }


def _capacity() -> Settings:
    return {
        "resource-calculator": "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator",
        "maximum-am-resource-percent": "1.0",
        "root.queues": "default,limited",
        "root.default.capacity": 75,
        "root.default.maximum-capacity": 100,
        "root.default.user-limit-factor": 100,
        # Stock settings, which hold one user to a quarter of an idle cluster.
        "root.limited.capacity": 25,
        "root.limited.maximum-capacity": 100,
        "root.limited.user-limit-factor": 1,
    }


def _address(ports: Iterator[int]) -> str:
    return f"{LOOPBACK}:{next(ports)}"
