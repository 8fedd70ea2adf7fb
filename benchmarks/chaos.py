"""Kills real processes at random under a stream of checkpointing jobs, then checks every promise.

    .venv/bin/python benchmarks/chaos.py [--kills 100] [--seed 0] [--victim KIND]...

Each job is an MPI gang whose result depends on every step of every rank. Each rank also takes
kernel locks on its own place in the job and on its GPUs, so a doubled job or GPU leaves a mark.
"""

import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import common
import psutil
from chaos_rank import mix, share
from harness import ENDED, until

# How often each is picked.
VICTIMS = {
    "rank": 4,
    "shim": 2,
    "mpiexec": 1,
    "worker": 4,
    "master": 3,
    "skein's master": 2,
    "scheduler": 5,
    "skein's driver": 2,
    "nodemanager": 1,
    "whole node": 1,
    "resourcemanager": 1,
    "namenode": 1,
    "datanode": 1,
}
# By their command lines.
MARKS = {
    "rank": lambda words: words[1:2] == ["chaos_rank.py"],
    "shim": lambda words: any(word.endswith("shim.py") for word in words[:4]),
    "mpiexec": lambda words: Path(words[0]).name.startswith(("mpiexec", "hydra")),
    "worker": lambda words: words[-1] == "yarn_gpu.worker",
    "master": lambda words: words[-2:] == ["yarn_gpu.master", "yarn"],
    "skein's master": lambda words: "com.anaconda.skein.ApplicationMaster" in words,
    "skein's driver": lambda words: "com.anaconda.skein.Driver" in words,
}
# Workers, and the GPUs of each. Three jobs at a time overfill the 8 GPUs now and then.
GANGS = [(2, 2), (1, 4), (2, 1), (1, 2)]
UNFINISHED = 3
STEPS = 100
BURST = 9
CALM_S = 2


def main():
    parser = common.options(__doc__, sandbox=True)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victim", choices=VICTIMS, action="append")
    args = common.parse(parser, kills=1)
    report = common.Report("chaos", args)
    with common.hadoop_sandbox(args) as cluster:
        victims = args.victim or (["rank"] if args.tiny else list(VICTIMS))
        chaos = Chaos(cluster, random.Random(args.seed), victims, args.tiny)
        while chaos.kills.total() < args.kills:
            chaos.let_work()
            chaos.strike_burst()
        faults = chaos.audit()
        report.details |= {"kills": chaos.kills, "jobs": len(chaos.jobs), "faults": faults}
        report.save()
        if faults:
            sys.exit("\n".join([*faults, f"The logs are in {cluster.home}"]))
    print("No job was lost or doubled, every result is right, and nothing leaked.")


class Chaos:
    def __init__(self, cluster, chance, victims, tiny):
        self.cluster, self.chance, self.victims = cluster, chance, victims
        sizes = (1, 40, 1, 0) if tiny else (UNFINISHED, STEPS, BURST, CALM_S)
        self.at_once, self.steps, self.burst, self.calm_s = sizes
        self.earlier = {job.id for job in cluster.client.list_jobs()}
        self.witness = Path(tempfile.mkdtemp(prefix="witness-", dir=cluster.home.parent))
        for name in ("locks", "clashes"):
            (self.witness / name).mkdir(parents=True)
        self.jobs, self.ended, self.kills = {}, set(), Counter()
        self.started_s = time.monotonic()

    def submit(self):
        seed, (workers, gpus) = f"seed-{len(self.jobs)}", self.chance.choice(GANGS)
        job = self.cluster.submit(
            ["python", "chaos_rank.py", str(self.witness), seed, str(self.steps)],
            {"chaos_rank.py": Path(__file__).with_name("chaos_rank.py").read_text()},
            launcher="mpi",
            workers=workers,
            ranks_per_worker=2 // workers,
            resources={"gpus": gpus, "cpus": 2, "memory": "1GiB"},
            retries=1000,
            checkpoint={"every": "10 steps"},
        )
        self.jobs[job] = seed

    def saves(self):
        """Tops the stream up, and gives each job's last checkpoint."""
        statuses = {job: self.cluster.status(job) for job in self.jobs.keys() - self.ended}
        self.ended |= {job for job, status in statuses.items() if status["state"] in ENDED}
        while len(self.jobs) - len(self.ended) < self.at_once:
            self.submit()
        return {(job, s["checkpoint"]["name"]) for job, s in statuses.items() if s["checkpoint"]}

    def let_work(self):
        """Until some job has saved again. Others may still be in the middle of recovering."""
        before = self.saves()
        until(lambda: time.sleep(0.3) or self.saves() - before, 600)
        time.sleep(self.chance.uniform(0, self.calm_s))

    def strike_burst(self):
        """Several kills within seconds, so that each falls into the recovery from another."""
        for _ in range(self.chance.randint(1, self.burst)):
            self.strike()
            time.sleep(self.chance.uniform(0, 1))
        self.cluster.heal()

    def strike(self):
        (kind,) = self.chance.choices(self.victims, [VICTIMS[kind] for kind in self.victims])
        if kind in MARKS:
            if not (found := self.processes(kind)):
                return
            try:
                self.chance.choice(found).kill()
            except psutil.NoSuchProcess:
                return
        else:
            on_node = kind in ("nodemanager", "whole node")
            daemon = f"nodemanager-{self.chance.choice((1, 2))}" if on_node else kind
            if not self.cluster.daemons.process(daemon):
                return
            self.cluster.kill(daemon, containers=kind == "whole node")
        self.kills[kind] += 1
        elapsed_s = time.monotonic() - self.started_s
        print(f"{elapsed_s:5.0f} s  kill {self.kills.total()}: {kind}", file=sys.stderr)

    def processes(self, kind):
        """Only this sandbox's."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, IndexError):
                if MARKS[kind](process.cmdline()):
                    found += [process] * Path(process.cwd()).is_relative_to(self.cluster.home)
        return found

    def audit(self):
        cluster, faults, ends = self.cluster, [], Counter()
        for job, seed in self.jobs.items():
            status = cluster.until(job, lambda status: status["state"] in ENDED, 1200)
            ends.update(attempt["end_reason"] for attempt in status["attempts"])
            if status["state"] != "SUCCEEDED":
                faults.append(f"Job {job} is {status['state']}: {status['message']}")
            elif b"".join(cluster.client.download_checkpoint(job, "last")[1]) != result(
                seed, self.steps
            ):
                faults.append(f"Job {job} has a wrong result.")
        if {job.id for job in cluster.client.list_jobs()} - self.earlier != self.jobs.keys():
            faults.append("The scheduler's jobs are not those that were submitted.")
        faults += [f"Two ranks held {path.name}." for path in (self.witness / "clashes").iterdir()]
        with contextlib.suppress(AssertionError):
            until(lambda: not self.leaks(), 120)
        print(f"Kills: {self.kills.total()}, of {dict(self.kills.most_common())}")
        print(f"Jobs: {len(self.jobs)}. Their attempts ended {dict(ends.most_common())}")
        return faults + self.leaks()

    def leaks(self):
        left = {kind: len(self.processes(kind)) for kind in MARKS}
        # The scheduler keeps one driver.
        left["skein's driver"] = max(0, left["skein's driver"] - 1)
        left["GPU in YARN"] = sum(self.cluster.gpus_in_use())
        left["reserved GPU"] = sum(node.reserved.gpus for node in self.cluster.client.list_nodes())
        return [f"Leaked: {count} of {kind}." for kind, count in left.items() if count]


def result(state, steps):
    for step in range(1, steps + 1):
        state = mix(share(state, step, rank) for rank in range(2))
    return state.encode() * 2


if __name__ == "__main__":
    main()
