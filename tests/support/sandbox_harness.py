"""A sandbox with real HDFS and YARN, whose daemons a test can kill, freeze and start again."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import Cluster, need, until

from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop import resolver
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.site import Site
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager
from yarn_gpu_scheduler.tools import sandbox
from yarn_gpu_scheduler.tools.sandbox import secure
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.hadoop import hdfs_ready
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

_PASSED = ("PATH", "HOME", "USER", "LANG", "JAVA_HOME", "XDG_CACHE_HOME", "YARN_GPU_HOME")


class Sandbox(Cluster):
    """`yarn-gpu sandbox up`, with options such as `nodes=3` or `kerberos=True`.

    Its daemons are namenode, datanode, resourcemanager, nodemanager-1... and scheduler. A node's
    name in yarn-gpu serves as the name of its NodeManager too. For `variants`, see variants.py.
    With `datanodes=3` the DataNodes are datanode-1..., and with the variant `two_namenodes` the
    NameNodes are namenode-1 and namenode-2.
    """

    def __init__(self, home, variants=(), **options):
        super().__init__(home)
        self.variants = variants
        # A machine that runs tests may have other accounts, and tests make tokens.
        self.options = {"trust_all_users": True, **options}
        self.layout = Layout(self.home / "sandbox")
        self.state_dir = self.layout.scheduler_state
        self.daemons = Daemons(self.layout)
        self._frozen = {}
        self._log_starts = {}
        self._in_safe_mode = False
        self._quotas = set()

    @classmethod
    @contextlib.contextmanager
    def started(cls, **options):
        """Up in a folder of its own, which is kept for its logs if the block fails."""
        java = shutil.which("java") or os.environ.get("JAVA_HOME")
        need(shutil.which("mvn") and java, "Java, Maven")
        # Hadoop needs a plain path, which pytest's own may not be.
        parent = Path(tempfile.mkdtemp(prefix="yarn-gpu-test-"))
        cluster = cls(parent / "home", **options)
        try:
            cluster.up()
            yield cluster
        finally:
            cluster.down()
        shutil.rmtree(parent)

    def up(self):
        if self.variants:
            options = dict(self.options)
            if options.pop("kerberos", False):
                options["kerberos"] = secure.Kerberos()
            env = {name: self.env[name] for name in _PASSED if name in self.env}
            self.home.mkdir(mode=0o700)
            sandbox.up(self.layout.root, **options, variants=self.variants, env=env, progress=print)
        else:
            flags = {
                f"--{name.replace('_', '-')}": value
                for name, value in self.options.items()
                if value is not False
            }
            self.run("sandbox", "up", *(k if v is True else f"{k}={v}" for k, v in flags.items()))
        self.hadoop_env = {**self.env, **sandbox.environment(self.layout.root)}
        self.hadoop_env["PATH"] = f"{self.program.parent}:{self.hadoop_env['PATH']}"
        self.hadoop_env["SKEIN_CONFIG"] = str(self.home / "skein")
        folder = self.layout.conf
        self.conf = HadoopConf(folder, resolver.settings(folder, (), self.hadoop_env))
        self._site = Site(self.conf)
        self.resource_manager = ResourceManager(self.conf, timeout_s=30)
        self._config = json.loads((self.layout.root / "scheduler.yaml").read_text())
        self._reconfigured = False
        self.active_namenode = self.named("namenode")[0]

    def down(self):
        self.close()
        self.run("sandbox", "down", "--delete")

    def kill(self, name, *, containers=False):
        """SIGKILL. With `containers`, all that the daemon started dies too, as in a power cut."""
        name = self._daemon(name)
        self._frozen.pop(name, None)
        if containers:
            self._signal(name, signal.SIGSTOP, containers)
        until(lambda: not self._signal(name, signal.SIGKILL, containers))

    def freeze(self, name, *, containers=False):
        name = self._daemon(name)
        self._frozen[name] = containers
        self._signal(name, signal.SIGSTOP, containers)

    def thaw(self, name):
        name = self._daemon(name)
        self._signal(name, signal.SIGCONT, self._frozen.pop(name))

    def start(self, name, *, wait=True):
        """Start a killed daemon on its old ports and state, and wait until it serves."""
        name = self._daemon(name)
        assert not self.daemons.process(name), f"{name} is still running"
        if name == "scheduler":
            self.layout.client_config.unlink(missing_ok=True)
        self._log_starts[name] = self.daemons.log(name).stat().st_size
        self.daemons.start(name, *self.daemons.launch(name))
        if wait:
            self.until_serving(name)

    def restart(self, name):
        self.kill(name)
        self.start(name)

    def until_serving(self, name):
        name = self._daemon(name)

        def serves():
            if not self.daemons.process(name):
                raise self.daemons.failure(name)
            with contextlib.suppress(OSError, YarnGpuError), secure.as_superuser(self.layout):
                return self._serves(name)

        until(serves, 180, lambda: f"{name} does not serve; see {self.daemons.log(name)}")

    def enter_safe_mode(self):
        self.as_admin("dfsadmin", "-safemode", "enter")
        self._in_safe_mode = True

    def leave_safe_mode(self):
        self.as_admin("dfsadmin", "-safemode", "leave")
        self._in_safe_mode = False

    def set_quota(self, folder, *, space_bytes=None, names=None):
        """A write needs room for a whole block times the replication, however small it is."""
        self._quotas.add(folder)
        if space_bytes is not None:
            self.as_admin("dfsadmin", "-setSpaceQuota", str(space_bytes), folder)
        if names is not None:
            self.as_admin("dfsadmin", "-setQuota", str(names), folder)

    def clear_quota(self, folder):
        self._quotas.remove(folder)
        self.as_admin("dfsadmin", "-clrSpaceQuota", folder)
        self.as_admin("dfsadmin", "-clrQuota", folder)

    def block_files(self):
        """It keeps out of the NodeManagers' folders, which may be deleted during the search."""
        return self.layout.data.glob("datanode*/**/blk_*")

    def corrupt(self, content):
        """Change these bytes in every replica on the DataNodes' disks."""
        replicas = 0
        for block in self.block_files():
            with contextlib.suppress(FileNotFoundError), block.open("r+b") as file:
                if (position := file.read().find(content)) >= 0:
                    file.seek(position)
                    replicas += bool(file.write(bytes(len(content))))
        assert replicas

    def fail_over(self):
        """Make the other NameNode active. The active one steps down, unless it is dead or frozen.

        Kill a frozen one afterwards, since nothing would keep it from writing once thawed.
        """
        old = self.active_namenode
        [new] = {*self.named("namenode")} - {old}
        if self.daemons.process(old) and old not in self._frozen:
            self.as_admin("haadmin", "-transitionToStandby", f"nn{old[-1]}")
        self._activate(new)

    def as_admin(self, *args, program=("hdfs",)):
        """Run a command as HDFS's superuser."""
        with secure.as_superuser(self.layout):
            login = {key: value for key, value in os.environ.items() if key.startswith("KRB5")}
            if self.options.get("kerberos"):
                subprocess.run(["kinit", "-ki", secure.HDFS], check=True)
        return subprocess.check_output([*program, *args], env=self.hadoop_env | login, text=True)

    def named(self, kind):
        """The daemons of one kind, such as "datanode"."""
        return [name for name in self.daemons.names() if name.startswith(kind)]

    def heal(self):
        """Thaw and start whatever is frozen or dead, and end safe mode and quotas."""
        for name in {*self.named("namenode")} & {*self._frozen} - {self.active_namenode}:
            self.kill(name)
        for name in list(self._frozen):
            self.thaw(name)
        if self._in_safe_mode and self.daemons.process(self.active_namenode):
            self.leave_safe_mode()
        self._in_safe_mode = False
        dead = [name for name in self.daemons.names() if not self.daemons.process(name)]
        # A DataNode does not serve until a NameNode is active.
        dead.sort(key=lambda name: name != self.active_namenode)
        # The scheduler does not start without YARN and HDFS.
        for group in ([n for n in dead if n != "scheduler"], [n for n in dead if n == "scheduler"]):
            for name in group:
                self.start(name, wait=False)
            for name in group:
                self.until_serving(name)
        for folder in list(self._quotas):
            self.clear_quota(folder)

    def node_of(self, name):
        """What yarn-gpu and YARN call the node of this NodeManager."""
        host, _, port = self._option(name, "yarn.nodemanager.address").rpartition(":")
        return f"localhost:{port}" if host == LOOPBACK else host

    def reconfigure(self, program=sys.executable, *, new_state=False, **changes):
        """Restart the scheduler with other settings, from another installation, or as a new one."""
        path = self.layout.root / "scheduler.yaml"
        self._signal("scheduler", signal.SIGTERM, containers=False)
        until(lambda: not self.daemons.process("scheduler"))
        self.layout.client_config.unlink()
        if new_state:
            shutil.rmtree(self.state_dir)
            self.close()
            self._client = None
        path.write_text(json.dumps(self._config | changes))
        command, env = self.daemons.launch("scheduler")
        command[command.index("-m") - 1] = str(program)
        self.daemons.start("scheduler", command, env)
        self.until_serving("scheduler")
        self._reconfigured = bool(changes) or program != sys.executable

    def restore(self):
        self.heal()
        self.follow_new_token()
        self.cancel_all()
        self.forget_failures()
        if self._reconfigured:
            self.reconfigure()
        until(lambda: not any(self.gpus_in_use()))

    def rest(self, path):
        with secure.as_superuser(self.layout):
            return self.resource_manager.get(path)

    def gpus_in_use(self):
        """On each node, as the ResourceManager itself shows it."""
        return [
            sum(
                entry["value"]
                for entry in node["usedResource"]["resourceInformations"]["resourceInformation"]
                if entry["name"] == "yarn.io/gpu"
            )
            for node in sorted(self._running_nodes(), key=lambda node: node["id"])
        ]

    def store(self, path):
        """A folder on its HDFS, as this process's user."""
        return HdfsStore(f"{self.conf.get('fs.defaultFS')}{path}", settings=self._site)

    def hdfs(self, *args):
        return self.hadoop("hdfs", "dfs", *args)

    def hadoop(self, *command):
        return subprocess.check_output(command, env=self.hadoop_env, text=True)

    def _running_nodes(self):
        nodes = (self.rest("nodes?states=RUNNING")["nodes"] or {}).get("node", [])
        return [node for node in nodes if "usedResource" in node]

    def _serves(self, name):
        if name == "scheduler":
            return self.layout.client_config.exists()
        web = self.resource_manager.web
        log = self.daemons.log(name).read_bytes()[self._log_starts.get(name, 0) :]
        if name.startswith("datanode"):
            reported = b"Successfully sent block report" in log
            return reported and (self._in_safe_mode or hdfs_ready(self.conf, web, 1))
        if name.startswith("namenode-"):
            # Each of a pair starts as a standby.
            if b"Starting services required for standby state" not in log:
                return False
            if name != self.active_namenode:
                return True
            if b"Starting services required for active state" not in log:
                self._activate(name)
        if name.startswith("namenode"):
            up = {n for n in self.named("datanode") if self.daemons.process(n)} - {*self._frozen}
            return hdfs_ready(self.conf, web, len(up))
        if name.startswith("nodemanager"):
            return b"Registered with ResourceManager" in log
        if name.startswith("resourcemanager") and b"Web app cluster started" not in log:
            return False
        live = [
            n for n in self._node_managers() if self.daemons.process(n) and n not in self._frozen
        ]
        return {*map(self.node_of, live)} <= {node.name for node in self.resource_manager.nodes()}

    def _activate(self, name):
        # Without --forceactive it would first wait for the other NameNode to answer.
        command = ("haadmin", "-transitionToActive", "--forceactive", f"nn{name[-1]}")

        def activated():
            with contextlib.suppress(subprocess.CalledProcessError):
                self.as_admin(*command)
                return True

        until(activated, 180)
        self.active_namenode = name

    def _node_managers(self):
        return self.named("nodemanager")

    def _option(self, name, key):
        start = f"-D{key}="
        [found] = (word for word in self.daemons.launch(name)[0] if word.startswith(start))
        return found.removeprefix(start)

    def _daemon(self, name):
        name = {self.node_of(manager): manager for manager in self._node_managers()}.get(name, name)
        assert name in self.daemons.names(), f"{name} is not one of {self.daemons.names()}"
        return name

    def _signal(self, name, number, containers):
        found = self.daemons.family(name) if containers else {self.daemons.process(name)} - {None}
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return found
