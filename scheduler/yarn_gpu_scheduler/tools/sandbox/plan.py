"""What a sandbox will consist of, while that can still be changed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError
from yarn_gpu.gpu.discovery import SIMULATED_VARIABLE
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.tools.sandbox import kept, settings
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.secure import Kerberos
from yarn_gpu_scheduler.tools.sandbox.settings import Settings

DEFAULT_HADOOP = "3.4.1"
NAMENODE = "org.apache.hadoop.hdfs.server.namenode.NameNode"
_DATANODE = "org.apache.hadoop.hdfs.server.datanode.DataNode"
_RESOURCE_MANAGER = "org.apache.hadoop.yarn.server.resourcemanager.ResourceManager"
_NODE_MANAGER = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"


@dataclass(frozen=True)
class Shape:
    """What `sandbox up` was asked for. `version` is Hadoop's, or None for no Hadoop."""

    nodes: int
    gpus: int
    version: str | None
    kerberos: Kerberos | None = None
    datanodes: int = 1
    standby: bool = False

    def check(self) -> None:
        """Refuse a malformed version. The command line has already checked the numbers."""
        if self.version is not None and not re.fullmatch(r"3\.[0-9]+\.[0-9]+", self.version):
            raise BadInputError(
                f"{self.version!r} is not a Hadoop 3 release. Give all three numbers, as in "
                f"{DEFAULT_HADOOP}."
            )

    @property
    def kind(self) -> str:
        """A name for the settings that must match for a sandbox to read an earlier one's data."""
        parts = [f"hadoop-{self.version}" if self.version else kept.NO_HADOOP]
        if self.kerberos:
            parts.append("kerberos")
        if self.datanodes > 1:
            parts.append(f"datanodes-{self.datanodes}")
        if self.standby:
            parts.append("standby")
        return "-".join(parts)

    def describe(self) -> str:
        hadoop = f"on Hadoop {self.version}" if self.version else "without Hadoop"
        hadoop += f" with {self.kerberos.describe()}" if self.kerberos else ""
        hadoop += f" ({self.datanodes} DataNodes)" if self.datanodes > 1 else ""
        hadoop += ", with a standby scheduler" if self.standby else ""
        return f"{counted(self.nodes, 'node')} of {counted(self.gpus, 'simulated GPU')}, {hadoop}"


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
    # Steps that rewrite the files without changing what they mean, before any daemon reads them.
    after_write: list[Callable[[], object]] = field(default_factory=list)
    # Steps that need the NameNode's storage formatted, and no NameNode running yet.
    after_format: list[Callable[[], object]] = field(default_factory=list)
    # Steps that need the daemons started, and without which HDFS would not serve.
    after_start: list[Callable[[], object]] = field(default_factory=list)

    @classmethod
    def default(cls, layout: Layout, ports: Iterator[int], shape: Shape, path: str) -> "Plan":
        """Return the plan before any variant has changed it. `path` is the containers' PATH."""
        gpus, datanodes = shape.gpus, shape.datanodes
        daemons = {"resourcemanager": Daemon([_RESOURCE_MANAGER])}
        for number in range(1, shape.nodes + 1):
            name = f"nodemanager-{number}"
            own = settings.node_settings(layout, name, ports, path)
            daemons[name] = Daemon([_NODE_MANAGER], own, {SIMULATED_VARIABLE: str(gpus)})
        daemons["namenode"] = Daemon([NAMENODE])
        for number in range(1, datanodes + 1):
            name = f"datanode-{number}" if datanodes > 1 else "datanode"
            daemons[name] = Daemon([_DATANODE], settings.datanode_settings(layout, name, ports))
        files = settings.site_files(layout, ports, gpus=gpus, datanodes=datanodes)
        return cls(layout, ports, files, daemons)

    @property
    def conf(self) -> HadoopConf:
        """What the files say, without the cost of having Hadoop read them."""
        values = {key: str(file[key]) for file in self.files.values() for key in file}
        return HadoopConf(self.layout.conf, values)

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
