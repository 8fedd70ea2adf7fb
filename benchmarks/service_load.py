"""Measures the scheduler as a service under load, beside a real Slurm.

    python benchmarks/service_load.py [--out DIR] [--only submit|start|scale]... [--nodes 100 1000]

The scheduler is the real process, with its journal, TLS, users' tokens and audit log, and it polls
a simulated ResourceManager whose masters speak the real protocol. Only skein is left out. Start
latency is measured on the local backend, with real masters and workers. It needs Linux, and for
Slurm, Debian's slurmctld, slurmd, slurm-client and munge; without them it measures only ours.
"""

import contextlib
import gc
import itertools
import json
import random
import resource
import statistics
import subprocess
import time

import common
from load import ours, slurm
from load.processes import cpu_s, fan_out, peak_mb, until

API, CLI, SLURM = "yarn-gpu, gRPC", "yarn-gpu, CLI", "Slurm, sbatch"
SUBMITS, STARTS = "Submits a second", "Submit to command running, idle node"
STATUS, MEMORY = "Status call, 99th percentile", "Peak memory"
STATUS_CALLS_A_SECOND = 200
# For each node.
MASTERS, WAITING = 2, 10
WAITING_JOBS = [
    *(ours.spec(gpus=gpus) for gpus in (1, 1, 1, 2, 4, 4, 8)),
    *(ours.spec(gpus=gpus, time_limit_s=hours * 3600) for gpus, hours in ((1, 2), (4, 24))),
    ours.spec(workers=2, gpus=8),
]


def submits(report, args, folders, with_slurm):
    """Each round starts each side afresh, on one node whose GPUs are all taken."""

    def of_ours():
        with ours.started(next(folders), nodes=1) as service:
            service.start_jobs(ours.spec(gpus=8), 1)
            before_s, count = cpu_s(service.scheduler), 4 * args.submits
            rate = count / service.submit([ours.spec()], count, args.clients)
            report.add(SUBMITS, API, rate, unit="jobs")
            used_ms = 1000 * (cpu_s(service.scheduler) - before_s) / count
            report.add("Service's CPU for a submit", "yarn-gpu", used_ms, unit="ms")
            rate = 2 * args.submits / service.health_checks(2 * args.submits, args.clients)
            report.add("Calls that do nothing, a second", API, rate, unit="calls")
            count = args.submits // 2
            rate = count / service.submit([ours.spec()], count, clients=1)
            report.add(f"{SUBMITS}, one client", API, rate, unit="jobs")
            command, count = [ours.PROGRAM, "submit", service.job_file], max(2, args.submits // 30)
            rate = count / fan_out(command, count, args.clients, service.env)
            report.add(SUBMITS, CLI, rate, unit="jobs")

    def of_slurm():
        with slurm.started(next(folders), slurm.FOR_THROUGHPUT) as service:
            report.details["slurm"] = service.run("sbatch", "--version")
            service.occupy()
            before_s = cpu_s(service.controller)
            report.add(SUBMITS, SLURM, service.submit_rate(args.submits, args.clients), unit="jobs")
            used_ms = 1000 * (cpu_s(service.controller) - before_s) / args.submits
            report.add("Service's CPU for a submit", "Slurm", used_ms, unit="ms")
            rate = service.submit_rate(args.submits // 4, clients=1)
            report.add(f"{SUBMITS}, one client", SLURM, rate, unit="jobs")

    sides = [of_ours, of_slurm][: 1 + with_slurm]
    for _ in range(args.rounds):
        for side in sides:
            side()
        sides.reverse()


def starts(report, args, folders, with_slurm):
    """From just before the client starts until the job's command has touched a file."""

    def measure(mark, submit):
        start_s = time.time()
        job_id = submit()
        until(mark.exists, "a job to start")
        return job_id, mark.stat().st_mtime - start_s

    def of_ours(folder):
        (folder / "work").mkdir()
        job = {"command": f"touch '{folder}/mark'", "resources": {"gpus": 1}}
        (path := folder / "work/job.yaml").write_text(json.dumps(job))
        job_id, took_s = measure(folder / "mark", lambda: common.yarn_gpu("submit", path))
        common.yarn_gpu("wait", job_id)
        return took_s

    def of_slurm(folder):
        # It starts jobs on a tick of one second, which each round should meet at another point.
        time.sleep(random.random())
        command = service.sbatch(f"touch '{folder}/slurm-mark'")
        _, took_s = measure(folder / "slurm-mark", lambda: service.run(*command))
        until(lambda: not service.jobs("RUNNING,COMPLETING"), "Slurm's job to end")
        return took_s

    with common.sandbox("--no-hadoop"), contextlib.ExitStack() as stack:
        sides = {"yarn-gpu, local": of_ours}
        if with_slurm:
            service = stack.enter_context(slurm.started(next(folders), slurm.FOR_LATENCY))
            sides["Slurm"] = of_slurm
        # A new Slurm takes seconds over its first job, so each side's first is left out.
        for number in [1] if args.tiny else range(2 * args.rounds + 1):
            (folder := next(folders)).mkdir()
            for name, side in sides.items():
                took_s = side(folder)
                if number:
                    report.add(STARTS, name, took_s)


def scale(report, args, folder, nodes):
    """Every GPU is taken, every master reports, and of 2,000 jobs one ends each second."""
    name = f"yarn-gpu, {nodes:,} nodes"

    def statuses(service):
        before_s, began = cpu_s(service.scheduler), (time.monotonic(), common.stolen_s())
        latencies_s = service.status_latencies_s(args.seconds, STATUS_CALLS_A_SECOND)
        used = 100 * (cpu_s(service.scheduler) - before_s) / args.seconds
        report.add(STATUS, name, 1000 * p99(latencies_s), unit="ms")
        report.add("Status call, median", name, 1000 * statistics.median(latencies_s), unit="ms")
        report.add("Status call, slowest", name, 1000 * max(latencies_s), unit="ms")
        report.add("Scheduler's CPU meanwhile", name, used, unit="% of a core")
        report.add("Taken by the host", name, common.stolen_percent(*began), unit="% of a core")

    with ours.started(folder, nodes) as service:
        service.start_jobs(ours.spec(gpus=4), MASTERS * nodes)
        # A few more, so that the queue is still long enough after some have started.
        count = WAITING * nodes * 103 // 100
        rate = count / service.submit(WAITING_JOBS, count, args.clients)
        report.add(f"{SUBMITS}, mixed jobs, masters reporting", name, rate, unit="jobs")
        service.control(ends_a_second=nodes / 1000)
        for _ in range(args.rounds):
            statuses(service)
        size = {"masters": service.control(), "waiting": service.count("PENDING")}
        report.details.setdefault("at_the_end", {})[name] = size
        command = [ours.PROGRAM, "status", service.jobs_of_first_user()[-1]]
        report.add("Status by CLI", name, *timings_s(command, service.env, args.rounds))
        report.add(MEMORY, name, peak_mb(service.scheduler), unit="MB")


def slurm_at_scale(report, args, folder):
    """As long a queue, but on one node with one job running."""
    name, count = "Slurm, 1 node", WAITING * max(args.nodes)
    with slurm.started(folder, slurm.FOR_THROUGHPUT) as service:
        service.occupy()
        service.submit_rate(count, args.clients)
        command = ["squeue", "--jobs", service.jobs("PENDING")[-1]]
        report.add("Status by CLI", name, *timings_s(command, service.env, 10 * args.rounds))
        report.add(MEMORY, name, peak_mb(service.controller), unit="MB")


def timings_s(command, env, count):
    for _ in range(count):
        start_s = time.perf_counter()
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
        yield time.perf_counter() - start_s


def p99(values):
    return sorted(values)[int(0.99 * len(values))]


def main():
    parser = common.options(__doc__, rounds=5)
    parser.add_argument("--only", choices=("submit", "start", "scale"), action="append")
    parser.add_argument("--clients", type=int, default=16, help="submitting at once, on each side")
    parser.add_argument("--submits", type=int, default=1000, help="in a round; 4 times so for ours")
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--seconds", type=float, default=6, help="of status calls, in a round")
    args = common.parse(parser, clients=4, submits=12, nodes=[2], seconds=0.3)
    parts = args.only or ("submit", "start", "scale")
    report = common.Report("service_load", args)
    if obstacle := slurm.obstacle():
        print(f"Slurm is left out: {obstacle}.")
        report.details["slurm"] = f"Left out: {obstacle}."
    # A socket for each node and two for each master.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A pause of ours would count as the scheduler's.
    gc.disable()
    with common.scratch_home() as scratch:
        folders = (scratch / str(number) for number in itertools.count())
        for part, measure in (("submit", submits), ("start", starts)):
            if part in parts:
                measure(report, args, folders, not obstacle)
                report.save()
        if "scale" in parts:
            for nodes in args.nodes:
                scale(report, args, next(folders), nodes)
                report.save()
            if not obstacle:
                slurm_at_scale(report, args, next(folders))
    report.finish(SUBMITS, STARTS, STATUS, MEMORY)


if __name__ == "__main__":
    main()
