"""What a sandbox's Hadoop will consist of, while that can still be changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from yarn_gpu.gpu.discovery import SIMULATED_VARIABLE
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.settings import (
    Settings,
    datanode_settings,
    node_settings,
    site_files,
)

NAMENODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
_DATANODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
_RESOURCE_MANAGER = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager"
_NODE_MANAGER = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"


@dataclass
class Daemon:
    """How to start one of Hadoop's daemons."""

    # What follows `java`: its class, and any options before and arguments after that.
    main: list[str]
    # These override the site's files.
    settings: Settings = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    # A command that runs the rest of its arguments.
    wrapper: list[str] = field(default_factory=list)

    def command(self, program: list[str]) -> list[str]:
        own = [f"-D{key}={value}" for key, value in self.settings.items()]
        return [*self.wrapper, *program, *self.main, *own]


@dataclass
class Plan:
    """The files and daemons of a sandbox's Hadoop. A `Variant` may change it before the start."""

    layout: Layout
    ports: Iterator[int]
    # By file name.
    files: dict[str, Settings]
    # By name, in the order in which they start.
    daemons: dict[str, Daemon]
    scheduler_config: dict[str, object] = field(default_factory=dict)
    scheduler_wrapper: list[str] = field(default_factory=list)
    # Steps that need the NameNode's storage formatted, and no NameNode running yet.
    after_format: list[Callable[[], object]] = field(default_factory=list)
    # Steps that need the daemons started, and without which HDFS would not serve.
    after_start: list[Callable[[], object]] = field(default_factory=list)

    @classmethod
    def usual(
        cls,
        layout: Layout,
        ports: Iterator[int],
        *,
        nodes: int,
        gpus: int,
        path: str,
        datanodes: int = 1,
    ) -> "Plan":
        """`path` is the PATH of containers."""
        daemons = {"resourcemanager": Daemon([_RESOURCE_MANAGER])}
        for number in range(1, nodes + 1):
            name = f"nodemanager-{number}"
            settings = node_settings(layout, name, ports, path)
            daemons[name] = Daemon([_NODE_MANAGER], settings, {SIMULATED_VARIABLE: str(gpus)})
        daemons["namenode"] = Daemon([NAMENODE])
        for number in range(1, datanodes + 1):
            name = f"datanode-{number}" if datanodes > 1 else "datanode"
            daemons[name] = Daemon([_DATANODE], datanode_settings(layout, name, ports))
        files = site_files(layout, ports, gpus=gpus, datanodes=datanodes)
        return cls(layout, ports, files, daemons)

    @property
    def first_namenode(self) -> str:
        return next(name for name, daemon in self.daemons.items() if NAMENODE in daemon.main)

    @property
    def datanodes(self) -> list[Daemon]:
        return [daemon for daemon in self.daemons.values() if _DATANODE in daemon.main]

    @property
    def nodes(self) -> list[Daemon]:
        return [daemon for daemon in self.daemons.values() if _NODE_MANAGER in daemon.main]


# Makes a sandbox more like some real cluster. The tests have one for each kind that is supported.
Variant = Callable[[Plan], None]
