"""Breaks real processes and HDFS at random under a stream of jobs, then checks every promise.

    .venv/bin/python benchmarks/chaos.py [--faults 100] [--seed 0] [--fault KIND]...

One job in four is an MPI gang that uses the training library. The others are scripts that know
nothing of yarn-gpu. Every job's files depend on every step of every rank.
"""

import contextlib
import itertools
import json
import math
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import common
import psutil
from chaos_jobs import GANGS, KINDS, LIBRARY, Job, application_of
from harness import ENDED, until
from variants import two_namenodes

# How often each is picked. These get SIGKILL.
KILLS = {
    "rank": 4,
    "shim": 2,
    "mpiexec": 1,
    "worker": 4,
    "master": 3,
    "skein's master": 2,
    "scheduler": 4,
    "skein's driver": 2,
    "nodemanager": 1,
    "whole node": 1,
    "resourcemanager": 1,
}
# A burst has at most one of each group, since HDFS takes no orders while it is broken.
NAMENODE_FAULTS = {"safe mode": 2, "full quota": 2, "namenode restart": 1.5, "failover": 1.5}
DATANODE_FAULTS = {"dead datanode": 2, "hanging datanode": 2}
FAULTS = KILLS | NAMENODE_FAULTS | DATANODE_FAULTS
# By their command lines.
MARKS = {
    "rank": lambda words: words[1:2] == ["chaos_witness.py"],
    "shim": lambda words: any(word.endswith("shim.py") for word in words[:4]),
    "mpiexec": lambda words: Path(words[0]).name.startswith(("mpiexec", "hydra")),
    "worker": lambda words: words[-2:] == ["yarn_gpu.worker", "yarn"],
    "master": lambda words: words[-2:] == ["yarn_gpu.master", "yarn"],
    "skein's master": lambda words: "com.anaconda.skein.ApplicationMaster" in words,
    "skein's driver": lambda words: "com.anaconda.skein.Driver" in words,
}
UNFINISHED = 4
STEPS = 100
BURST = 11
CALM_S = 2
# A fault of HDFS lasts at least this long, so that saves and the ends of jobs fall into it.
STORAGE_FAULT_S = 8
# With the default, each loss of a node would leave its GPUs idle for two minutes.
SILENCE_TIMEOUT = "15s"


def main():
    parser = common.options(__doc__, sandbox=True)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fault", choices=FAULTS, action="append", help="only these")
    args = common.parse(parser, faults=1)
    report = common.Report("chaos", args)
    with common.hadoop_sandbox(args, datanodes=4, variants=(two_namenodes,)) as cluster:
        kinds = args.fault or (["rank"] if args.tiny else list(FAULTS))
        if "failover" in kinds and len(cluster.named("namenode")) < 2:
            sys.exit("A failover needs two NameNodes. Leave out --sandbox, or name other faults.")
        if not args.tiny:
            cluster.reconfigure(silence_timeout=SILENCE_TIMEOUT)
        chaos = Chaos(cluster, random.Random(args.seed), kinds, args.tiny)
        while chaos.faults.total() < args.faults:
            chaos.let_work()
            chaos.strike_burst(args.faults - chaos.faults.total())
        problems = chaos.audit()
        report.details |= chaos.summary() | {"problems": problems}
        report.save()
        for name, value in chaos.summary().items():
            print(f"{name}: {value}")
        if problems:
            sys.exit("\n".join([*problems, f"The logs are in {cluster.home}"]))
    print("No job was lost or doubled, every file is right, and nothing leaked.")


class Chaos:
    def __init__(self, cluster, chance, kinds, tiny):
        self.cluster, self.chance, self.kinds = cluster, chance, kinds
        sizes = (2, 40, 1, 0) if tiny else (UNFINISHED, STEPS, BURST, CALM_S)
        self.at_once, self.steps, self.burst, self.calm_s = sizes
        self.earlier = {job.id for job in cluster.client.list_jobs()}
        self.witness = Path(tempfile.mkdtemp(prefix="witness-", dir=cluster.home.parent))
        for name in ("locks", "clashes", "events"):
            (self.witness / name).mkdir(parents=True)
        self.job_root = json.loads((cluster.layout.root / "scheduler.yaml").read_text())["job_root"]
        self.job_kinds = itertools.cycle(KINDS)
        self.jobs, self.ended = {}, set()
        self.faults, self.ends, self.excused = Counter(), Counter(), Counter()
        # By application, when a fault last hit its containers.
        self.struck = {}
        self.started_s = time.monotonic()

    def progress(self):
        """Tops the stream up, and gives each job's last checkpoint, or its end."""
        statuses = {job: self.cluster.status(job) for job in self.jobs.keys() - self.ended}
        self.ended |= {job for job, status in statuses.items() if status["state"] in ENDED}
        while len(self.jobs) - len(self.ended) < self.at_once:
            seed, gang = f"seed-{len(self.jobs)}", self.chance.choice(GANGS)
            job = Job(self.cluster, self.witness, next(self.job_kinds), seed, self.steps, gang)
            self.jobs[job.id] = job
        saves = {(job, s["checkpoint"]["name"]) for job, s in statuses.items() if s["checkpoint"]}
        return saves | self.ended

    def let_work(self):
        """Until some job has saved or ended. Others may still be in the middle of recovering."""
        before = self.progress()
        until(lambda: time.sleep(0.3) or self.progress() - before, 600)
        time.sleep(self.chance.uniform(0, self.calm_s))

    def strike_burst(self, at_most):
        """Several faults within seconds, so that each falls into the recovery from another."""
        kinds, heal_s = self.kinds, 0
        for _ in range(min(at_most, self.chance.randint(1, self.burst))):
            if not kinds:
                break
            # Every kind gets an early turn, so that a short run has many kinds too.
            weights = [FAULTS[kind] * (1 if self.faults[kind] else 4) for kind in kinds]
            (kind,) = self.chance.choices(kinds, weights)
            if not self.strike(kind):
                continue
            self.faults[kind] += 1
            elapsed_s = time.monotonic() - self.started_s
            print(f"{elapsed_s:5.0f} s  fault {self.faults.total()}: {kind}", file=sys.stderr)
            for group in (NAMENODE_FAULTS, DATANODE_FAULTS):
                if kind in group:
                    kinds = [other for other in kinds if other not in group]
                    heal_s = time.monotonic() + STORAGE_FAULT_S
            time.sleep(self.chance.uniform(0, 1))
        time.sleep(max(0, heal_s - time.monotonic()))
        self.cluster.heal()

    def strike(self, kind):
        """False if there is nothing of that kind to break now."""
        cluster = self.cluster
        match kind:
            case "safe mode":
                cluster.enter_safe_mode()
            case "full quota":
                cluster.set_quota(self.job_root, space_bytes=1)
            case "namenode restart":
                cluster.kill(cluster.active_namenode)
            case "failover":
                cluster.kill(cluster.active_namenode)
                cluster.fail_over()
            case "dead datanode":
                cluster.kill(self.chance.choice(cluster.named("datanode")))
            case "hanging datanode":
                cluster.freeze(self.chance.choice(cluster.named("datanode")))
            case _:
                return self.kill_process(kind) if kind in MARKS else self.kill_daemon(kind)
        return True

    def kill_process(self, kind):
        if found := self.processes(kind):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = self.chance.choice(found)
                application = application_of(process.cwd())
                process.kill()
                self.struck[application] = max(self.struck.get(application, 0), time.monotonic())
                return True
        return False

    def kill_daemon(self, kind):
        cluster, on_node = self.cluster, kind in ("nodemanager", "whole node")
        daemon = self.chance.choice(cluster.named("nodemanager")) if on_node else kind
        if not cluster.daemons.process(daemon):
            return False
        for process in cluster.daemons.family(daemon) if on_node else ():
            with contextlib.suppress(psutil.Error):
                # A NodeManager that starts again deletes its containers' folders, some time later.
                self.struck[application_of(process.cwd())] = math.inf
        cluster.kill(daemon, containers=kind == "whole node")
        return True

    def processes(self, kind):
        """Only this sandbox's."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, IndexError):
                if MARKS[kind](process.cmdline()):
                    found += [process] * Path(process.cwd()).is_relative_to(self.cluster.home)
        return found

    def audit(self):
        cluster = self.cluster
        problems = [
            f"Job {job.id} {text}" for job in self.jobs.values() for text in self.check(job)
        ]
        if {job.id for job in cluster.client.list_jobs()} - self.earlier != self.jobs.keys():
            problems.append("The scheduler's jobs are not those that were submitted.")
        problems += [
            f"Two ranks held {path.name}." for path in (self.witness / "clashes").iterdir()
        ]
        with contextlib.suppress(AssertionError):
            until(lambda: not self.leaks(), 120)
        return problems + self.leaks()

    def check(self, job):
        status = self.cluster.until(job.id, lambda status: status["state"] in ENDED, 1200)
        self.ends.update(attempt["end_reason"] for attempt in status["attempts"])
        if status["state"] != "SUCCEEDED":
            yield f"is {status['state']}: {status['message']}"
        elif wrong := job.wrong_files(status):
            yield f"has wrong files: {', '.join(wrong)}."
        # An MPI rank may raise when a peer dies. A script that works alone has got bad files.
        for line in job.events("raised") if job.kind != LIBRARY else ():
            is_struck = self.struck.get(application_of(line["folder"])) == math.inf
            if not is_struck:
                yield f"raised {line['error']} in attempt {line['attempt']}."
        for number, excuse in job.reruns(status, self.struck):
            if excuse:
                self.excused[excuse] += 1
            else:
                yield f"ran again after attempt {number} had finished."

    def summary(self):
        return {
            "faults": dict(self.faults.most_common()),
            "jobs": dict(Counter(job.kind for job in self.jobs.values())),
            "attempts": dict(self.ends.most_common()),
            "reruns_before_files_were_stored": dict(self.excused),
            "elapsed_s": round(time.monotonic() - self.started_s),
        }

    def leaks(self):
        left = {kind: len(self.processes(kind)) for kind in MARKS}
        # The scheduler keeps one driver.
        left["skein's driver"] = max(0, left["skein's driver"] - 1)
        left["GPU in YARN"] = sum(self.cluster.gpus_in_use())
        left["reserved GPU"] = sum(node.reserved.gpus for node in self.cluster.client.list_nodes())
        return [f"Leaked: {count} of {kind}." for kind, count in left.items() if count]


if __name__ == "__main__":
    main()
