"""A sandbox whose nodes are machines of their own, as far as Linux's namespaces can make them.

Each node has its own network, host name and view of the files. It sees the system, Java and Hadoop.
It has no Python at all, and sees nothing of this checkout, the scheduler or the other nodes.
"""

import contextlib
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, need
from sandbox_harness import Sandbox

from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


class Machines(Sandbox):
    """The nodes are node1, node2..., each with an `eth0`. The other daemons are on the host `edge`.

    `shared` is the one folder that the test and all nodes have in common.
    """

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._cleanup = contextlib.ExitStack()
        self._holders = {}

    def up(self):
        unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "true"]
        tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
        need(tools and not subprocess.call(unshare), "root, to make namespaces, and iproute2")
        self.shared = self.home.with_name("shared")
        self.shared.mkdir()
        # From the range that is set aside for testing networks.
        self._subnet = f"198.{random.choice((18, 19))}.{random.randrange(256)}"
        self.variants = [*self.variants, self._separate]
        super().up()

    def address(self, host):
        return f"{self._subnet}.{1 if host == 'edge' else 10 + int(host.removeprefix('node'))}"

    def on(self, host, script):
        """Run a shell script on a node, as in on("node1", "ip link set eth0 down")."""
        command = [*self._enter(host), "sh", "-ec", script]
        done = subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def hadoop(self, *command):
        return super().hadoop(*self._enter("edge"), *command)

    def down(self):
        try:
            super().down()
        finally:
            # With the last process of a namespace go its mounts and both ends of its cables.
            self._cleanup.close()

    def _separate(self, plan):
        nodes = {f"node{number}": daemon for number, daemon in enumerate(plan.nodes, 1)}
        hosts = self.home.with_name("hosts")
        lines = [f"{self.address(host)} {host}\n" for host in ("edge", *nodes)]
        hosts.write_text("".join([f"{LOOPBACK} localhost\n", *lines]))
        self._hold("switch", "--net")
        self.on("switch", "ip link add name bridge0 type bridge; ip link set bridge0 up")
        self._hold("edge", "--mount", "--uts")
        self.on("edge", _named("edge", hosts))
        self._plug_in("edge", f"yarngpu{self._holders['edge'][0].pid}")

        edge = self.address("edge")
        for settings in (*plan.files.values(), *(node.settings for node in plan.datanodes)):
            settings.update({k: str(v).replace(LOOPBACK, edge) for k, v in settings.items()})
        # As on a real cluster, a node is known by its host name.
        del plan.files["yarn-site.xml"]["yarn.scheduler.include-port-in-node-name"]
        for daemon in plan.daemons.values():
            daemon.wrapper = self._enter("edge")
        plan.scheduler_wrapper = self._enter("edge")
        plan.scheduler_config["listen"] = f"{edge}:0"

        for host, node in nodes.items():
            self._hold(host, "--net", "--mount", "--uts", "--ipc")
            self.on(host, f"{_named(host, hosts)}; ip link set lo up; mount -t sysfs sysfs /sys")
            self._plug_in(host, "eth0")
            own = [
                Path(node.settings[f"yarn.nodemanager.{kind}-dirs"]) for kind in ("local", "log")
            ]
            self.on(host, self._hiding(own))
            node.settings = {k: str(v).replace(LOOPBACK, host) for k, v in node.settings.items()}
            node.settings["yarn.nodemanager.hostname"] = host
            node.settings["yarn.nodemanager.admin-env.PATH"] = SYSTEM_PATH
            node.env["PATH"] = SYSTEM_PATH
            node.wrapper = self._enter(host)

    def _hiding(self, own):
        """A script that covers folders with empty ones, and then shows some parts again."""
        hadoop = [self.layout.hadoop / name for name in ("bin", "etc", "lib", "share")]
        for folder in (*hadoop, *own):
            folder.mkdir(parents=True, exist_ok=True)
        kept = [*hadoop, *own, self.shared]
        kept += map(Path, filter(None, [os.environ.get("JAVA_HOME")]))
        hidden = [ROOT, sys.prefix, Path.home(), tempfile.gettempdir(), "/tmp", "/dev/shm"]
        hidden += Path(sys.base_prefix).glob("lib/python3*/")
        steps = [["mount", "-t", "tmpfs", "stash", "/run"]]
        folders = [*SYSTEM_PATH.split(":"), f"{sys.base_prefix}/bin"]
        pythons = {path.resolve() for name in folders for path in Path(name).glob("python*")}
        steps += [["mount", "--bind", os.devnull, path] for path in pythons if path.is_file()]
        for number, folder in enumerate(kept):
            steps += [["mkdir", f"/run/{number}"], ["mount", "--bind", folder, f"/run/{number}"]]
        # Inner folders first, while they can still be found.
        for folder in sorted({Path(name).resolve() for name in hidden}, reverse=True):
            steps += [["mount", "-t", "tmpfs", "empty", folder]]
        for number, folder in enumerate(kept):
            steps += [["mkdir", "-p", folder], ["mount", "--bind", f"/run/{number}", folder]]
        steps += [["mkdir", "-p", self.layout.data / "tmp"]]
        return "\n".join(shlex.join(map(str, step)) for step in steps)

    def _hold(self, host, *kinds):
        """New namespaces, kept by a process that ends with this one."""
        command = ["unshare", *kinds, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        self._cleanup.enter_context(holder)
        assert holder.stdout.readline()
        self._holders[host] = (holder, kinds)

    def _enter(self, host):
        holder, kinds = self._holders[host]
        return [shutil.which("nsenter"), f"--target={holder.pid}", *kinds]

    def _plug_in(self, host, interface):
        pid = self._holders[host][0].pid
        self.on(
            "switch",
            f"ip link add name {host} type veth peer name {interface} netns {pid}; "
            f"ip link set {host} master bridge0 up",
        )
        address = f"{self.address(host)}/24"
        self.on(host, f"ip address add {address} dev {interface}; ip link set {interface} up")


def _named(host, hosts):
    return f"echo {host} > /proc/sys/kernel/hostname; mount --bind {hosts} /etc/hosts"
