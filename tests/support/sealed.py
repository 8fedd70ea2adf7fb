"""Linux namespaces in which whatever a program sends out, or leaves behind, can be seen."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
from harness import ROOT, need

_KINDS = ("--net", "--mount", "--uts")
# The default route leads into a cable whose other end is here too, so no packet gets anywhere.
_SETUP = """
    echo localhost > /proc/sys/kernel/hostname
    [ ! -d /proc/sys/net/ipv6 ] || echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
    ip link set lo up
    ip link add name out type veth peer name nowhere
    ip address add 198.18.0.1/24 dev out
    ip link set out up; ip link set nowhere up
    ip route add default dev out
    mount --bind /dev/null /etc/resolv.conf
    mount -t tmpfs empty /dev/shm
    mount --rbind /tmp /mnt
    mount -t tmpfs empty /tmp
"""


class Sealed:
    """Its /tmp and /dev/shm are its own. A command runs in it after the words of `enter`."""

    def __init__(self, pid):
        self._root = Path(f"/proc/{pid}/root")
        self._network = os.readlink(f"/proc/{pid}/ns/net")
        self.enter = [shutil.which("nsenter"), f"--target={pid}", *_KINDS]

    def temporary_files(self):
        return {path.name for name in ("tmp", "dev/shm") for path in (self._root / name).iterdir()}

    def processes(self):
        """Found by their namespace, since Ray's overwrite their variables with a title."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.add(process)
        return found

    def packets_sent(self):
        shown = subprocess.check_output(
            [*self.enter, "ip", "-json", "-stats", "link", "show", "out"]
        )
        return json.loads(shown)[0]["stats64"]["tx"]["packets"]


@contextlib.contextmanager
def sealed(folder):
    """This checkout and `folder` can be seen inside, even if they are in /tmp."""
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    need(tools and not subprocess.call(["unshare", *_KINDS, "true"]), "root, and iproute2")
    script = _SETUP
    for path in (ROOT, folder):
        if path.is_relative_to("/tmp"):
            old, new = shlex.quote(f"/mnt/{path.relative_to('/tmp')}"), shlex.quote(str(path))
            script += f"mkdir -p {new}; mount --bind {old} {new}\n"
    command = ["unshare", *_KINDS, "sh", "-ec", f"{script} echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Sealed(holder.pid)
