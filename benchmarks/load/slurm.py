"""A real Slurm of one node with pretend GPUs, with all its files in one folder, on loopback."""

import contextlib
import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import sys

import psutil

from load.processes import fan_out, running, until

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "sinfo", "scancel")
GPUS = 8
# No scheduling in a submit, and little between them.
FOR_THROUGHPUT = "defer,batch_sched_delay=20,sched_min_interval=2000000"
FOR_LATENCY = "batch_sched_delay=0,sched_min_interval=0"

_CONFIG = """
ClusterName=benchmark
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
SchedulerType=sched/builtin
SchedulerParameters={parameters}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
MaxJobCount=1000000
MessageTimeout=60
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=64 RealMemory=65536 Gres=gpu:{gpus}
PartitionName=all Nodes=node Default=YES State=UP
"""


def obstacle():
    """Why Slurm cannot run here; or ""."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"there is no {missing[0]}; install slurmctld, slurmd, slurm-client and munge"
    # Its daemons listen either everywhere or on the address of the host's name.
    with contextlib.suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return ""
    return "this host's name is not a loopback address, so its daemons would listen beyond it"


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": _PATH, "SLURM_CONF": f"{folder}/slurm.conf"}
        self.controller = None

    def run(self, *command):
        done = subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{command[0]} failed: {done.stderr}")
        return done.stdout.strip()

    def sbatch(self, script, gpus=1):
        path = self.folder / "job.sh"
        path.write_text(f"#!/bin/sh\n{script}\n")
        return ["sbatch", "--parsable", f"--gres=gpu:{gpus}", "--output=/dev/null", str(path)]

    def jobs(self, state):
        return self.run("squeue", "--noheader", "--format=%i", f"--states={state}").split()

    def occupy(self):
        self.run(*self.sbatch("exec sleep 3600", GPUS))
        until(lambda: self.jobs("RUNNING"), "Slurm to start a job")

    def submit_rate(self, count, clients):
        before = len(self.jobs("PENDING"))
        took_s = fan_out(self.sbatch("python train.py"), count, clients, self.env)
        if (queued := len(self.jobs("PENDING")) - before) != count:
            sys.exit(f"Slurm queued {queued} of {count} jobs.")
        return count / took_s


@contextlib.contextmanager
def started(folder, parameters):
    slurm = Slurm(folder)
    _write_files(folder, parameters)
    with contextlib.ExitStack() as stack:

        def daemon(*command):
            return stack.enter_context(running(command, folder / f"{command[0]}.log", slurm.env))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        # --force, since it wants a socket that every user can reach.
        flags = ["--foreground", "--force", "--num-threads=10", f"--socket={folder}/munge.socket"]
        daemon("munged", *flags, *files)
        until((folder / "munge.socket").exists, "munged")
        slurm.controller = daemon("slurmctld", "-D", "-c")
        until(lambda: _listening(slurm.controller), "slurmctld")
        node = daemon("slurmd", "-D", "-N", "node")
        until(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle", "slurmd")
        for host in (*_listening(slurm.controller), *_listening(node)):
            if not ipaddress.ip_address(host).is_loopback:
                sys.exit(f"Slurm listens on {host}, which is beyond this machine.")
        stack.callback(_end_jobs, slurm)
        yield slurm


def _end_jobs(slurm):
    """Their processes are not slurmd's children, and would outlive it."""
    slurm.run("scontrol", "update", "PartitionName=all", "State=DOWN")
    if jobs := slurm.jobs("RUNNING"):
        slurm.run("scancel", *jobs)
    until(lambda: not slurm.jobs("RUNNING,COMPLETING"), "Slurm's jobs to end")


def _listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]


def _write_files(folder, parameters):
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for index in range(GPUS):
        (folder / f"gpu{index}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [a.getsockname()[1], b.getsockname()[1]]
    (folder / "slurm.conf").write_text(
        _CONFIG.format(
            folder=folder, ports=ports, user=getpass.getuser(), parameters=parameters, gpus=GPUS
        )
    )
