"""Starting HDFS and YARN, each daemon in a JVM of its own."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from yarn_gpu.base.units import counted
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import locate, name_service, split_url
from yarn_gpu.protocol.rpc.kerberos import load_gssapi
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager
from yarn_gpu_scheduler.hadoop.web import Web, WebError
from yarn_gpu_scheduler.tools.sandbox import kdc, secure
from yarn_gpu_scheduler.tools.sandbox.daemons import START_TIMEOUT_S, Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.hadoop_home import find_java_home, java_command, write_home
from yarn_gpu_scheduler.tools.sandbox.jars import cached_jars
from yarn_gpu_scheduler.tools.sandbox.plan import Plan, Shape, Variant
from yarn_gpu_scheduler.tools.sandbox.ports import free_ports


@dataclass(frozen=True)
class Hadoop:
    """A Hadoop that is up."""

    java_home: str
    hdfs_url: str

    def variables(self, layout: Layout, path: str) -> dict[str, str]:
        """Return the variables that a client needs. `path` is its present PATH."""
        commands = str(layout.hadoop / "bin")
        rest = [entry for entry in path.split(os.pathsep) if entry != commands]
        return {
            **_locations(layout, self.java_home),
            **secure.client_variables(layout),
            "PATH": os.pathsep.join([commands, *rest]),
        }


def start_hadoop(
    layout: Layout,
    shape: Shape,
    variants: Sequence[Variant],
    kept_hdfs_url: str,
    env: Mapping[str, str],
    progress: Callable[[str], None],
) -> tuple[Hadoop, Plan]:
    """Start a cluster and wait until it can run a job. On failure the caller stops it.

    With `kept_hdfs_url`, the data of an earlier HDFS at that address is in place.
    """
    version, nodes, kerberos = shape.version, shape.nodes, shape.kerberos
    assert version
    _check_path(layout.root)
    if kerberos:
        kdc.check_installed()
        load_gssapi("--kerberos")
    # The caller's own variables say where Java, the cache and a proxy for Maven are.
    tools_env = {**os.environ, **env}
    java_home = find_java_home(tools_env, version)
    jars = cached_jars(version, {**tools_env, "JAVA_HOME": str(java_home)}, progress)

    progress(f"Starting Hadoop {version}: HDFS, a ResourceManager and {counted(nodes, 'node')}")
    ports = (port for port in free_ports() if not kept_hdfs_url.endswith(f":{port}"))
    plan = Plan.default(layout, ports, shape, env.get("PATH", os.defpath))
    if kept_hdfs_url:
        plan.files["core-site.xml"]["fs.defaultFS"] = kept_hdfs_url
    if kerberos:
        secure.start_kdc(layout, next(plan.ports), kerberos)
        plan.files = secure.secured(plan.files, layout, kerberos)
    for variant in variants:
        variant(plan)
    write_home(layout, java_home, jars, plan.files)
    for step in plan.after_write:
        step()
    java = java_command(layout, java_home)
    env = {**env, **_locations(layout, str(java_home)), **secure.daemon_variables(layout)}
    daemons = Daemons(layout)
    for name, daemon in plan.daemons.items():
        if name == plan.first_namenode and not kept_hdfs_url:
            _format(daemons, daemon.command(java), env)
            for step in plan.after_format:
                step()
        daemons.start(name, daemon.command(java), {**env, **daemon.env})

    conf = plan.conf
    yarn, hdfs_url = ResourceManager(conf), conf.get("fs.defaultFS", "")
    with secure.as_superuser(layout):
        daemons.wait_until(lambda: _yarn_ready(yarn, nodes), "YARN's nodes", "nodemanager-1")
        progress(f"YARN is up at {yarn.active_url}")
        for step in plan.after_start:
            step()
        daemons.wait_until(
            lambda: hdfs_ready(conf, yarn.web, shape.datanodes), "HDFS", plan.first_namenode
        )
    if kerberos:
        secure.make_folders(layout, conf)
    progress(f"HDFS is up at {hdfs_url}")
    return Hadoop(str(java_home), hdfs_url), plan


def _locations(layout: Layout, java_home: str) -> dict[str, str]:
    return {
        "HADOOP_CONF_DIR": str(layout.conf),
        "HADOOP_HOME": str(layout.hadoop),
        "JAVA_HOME": java_home,
    }


def _check_path(root: Path) -> None:
    if unusable := re.search(r"[^A-Za-z0-9/._+@=~-]", str(root)):
        raise BadInputError(
            f"Hadoop cannot run in {root}, because the path contains {unusable[0]!r}: Hadoop and "
            "skein put it unquoted into URLs and shell commands. Set YARN_GPU_HOME to a path of "
            "ASCII letters, digits and `._-`, or use `yarn-gpu sandbox up --no-hadoop`."
        )


def _format(daemons: Daemons, namenode: list[str], env: Mapping[str, str]) -> None:
    with daemons.log("namenode-format").open("wb") as log:
        try:
            subprocess.run(
                [*namenode, "-format", "-nonInteractive"],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=START_TIMEOUT_S,
                check=True,
            )
        except subprocess.SubprocessError:
            raise daemons.failure("namenode-format") from None


def _yarn_ready(yarn: ResourceManager, nodes: int) -> bool:
    try:
        return len(yarn.nodes()) == nodes
    except YarnGpuError:
        return False


def hdfs_ready(conf: HadoopConf, web: Web, datanodes: int) -> bool:
    """Whether the active NameNode takes writes, with at least this many DataNodes."""
    query = "Hadoop:service=NameNode,name=NameNode*"
    file_system, _ = locate(conf, *split_url(conf.get("fs.defaultFS", "")))
    for url in name_service(conf, file_system).web_urls:
        try:
            beans = web.get(f"{url}/jmx?qry={query}")
        except WebError:
            continue
        state = {key: value for bean in beans["beans"] for key, value in bean.items()}
        if state.get("State") == "active" and state.get("Safemode") == "":
            # A DataNode counts as live a moment before it reports the space that a write needs.
            live = json.loads(state["LiveNodes"]).values()
            return sum(node["capacity"] > 0 for node in live) >= datanodes
    return False
