"""Stands in for systemctl: runs the installed unit's commands with its account and environment."""

import configparser
import os
import pwd
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

PID_FILE, LOG = Path("/var/lib/yarn-gpu.pid"), Path("/var/lib/yarn-gpu.log")


def start():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read("/etc/systemd/system/yarn-gpu.service")
    service = unit["Service"]
    account = pwd.getpwnam(service["User"])
    lines = Path(service["EnvironmentFile"]).read_text().splitlines()
    env = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    name = f"yarn-gpu-notify-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices, LOG.open("ab") as log:
        notices.bind(f"\0{name}")
        notices.settimeout(1)
        process = subprocess.Popen(
            service["ExecStart"].split(),
            env={
                **env,
                "HOME": account.pw_dir,
                "USER": account.pw_name,
                "NOTIFY_SOCKET": f"@{name}",
            },
            cwd=service["WorkingDirectory"],
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            umask=int(service["UMask"], 8),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        PID_FILE.write_text(str(process.pid))
        while process.poll() is None:
            try:
                if b"READY=1" in notices.recv(1000):
                    return
            except TimeoutError:
                pass
    sys.exit(LOG.read_text())


def stop():
    process = os.pidfd_open(int(PID_FILE.read_text()))
    signal.pidfd_send_signal(process, signal.SIGTERM)
    select.select([process], [], [])


if __name__ == "__main__":
    for action in {
        "daemon-reload": [],
        "enable": [start],
        "restart": [stop, start],
        "start": [start],
        "stop": [stop],
    }[sys.argv[1]]:
        action()
