"""What keeping a job's working folder costs.

    .venv/bin/python benchmarks/kept_files.py [--rounds N] [--gigabytes N] [--no-hadoop]

Runs on a sandbox of its own: on YARN with the job folder on HDFS, or with --no-hadoop on a local
path. A job that writes nothing is compared with the same job under the last release.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import Report, either_cluster, is_worker, options, parse

from yarn_gpu.base.system import REAL_SYSTEM
from yarn_gpu.worker.files.folders import Folders, Scratch

# Written outside the working folder and moved in last, so that all of it is stored after the exit.
WRITE = """
    import os, sys, time
    count, size = map(int, sys.argv[1:])
    for number in range(count):
        os.makedirs(folder := f"../staged/{number // 500}", exist_ok=True)
        with open(f"{folder}/{number}", "wb") as file:
            piece = os.urandom(min(size, 10**6))
            for _ in range(size // len(piece)):
                file.write(os.urandom(16) + piece[16:])
    os.rename("../staged", "results")
    print(time.time())
"""


def main():
    parser = options(__doc__, rounds=5, sandbox=True)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--idle-jobs", type=int, default=8, help="in each round, for each version")
    parser.add_argument("--no-hadoop", action="store_true")
    args = parse(parser, gigabytes=0.02, files=100, idle_jobs=1)
    report = Report("kept_files", args)
    find_changes(report, 5 * args.files, args.rounds)
    with either_cluster(args) as cluster:
        for _ in range(min(3, args.rounds)):
            seconds, _ = store(cluster, args.files, 2000)
            report.add("Storing", f"{args.files:,} files of 2 kB", seconds)
        report.target("Storing small files, s", seconds_of(report, "Storing"), at_most=30)
        seconds, peak_mb = store(cluster, 8, int(args.gigabytes * 1e9 / 8))
        report.add("Storing", f"{args.gigabytes:g} GB in 8 files", seconds)
        report.add("Worker's peak memory", f"{args.gigabytes:g} GB", peak_mb, unit="MB")
        report.target("Worker's peak memory, MB", peak_mb, at_most=100)
        if not args.no_hadoop:
            idle_jobs(report, cluster, args.rounds, args.idle_jobs)
    report.finish("Finding changes", "Storing")


def seconds_of(report, measure):
    return max(report.median(measure, case) for case in report.samples[measure])


def find_changes(report, count, rounds):
    """In a snapshot that the job left alone, and among files that it wrote."""
    with tempfile.TemporaryDirectory() as scratch:
        tops = [Path(scratch, name) for name in ("work", "output", "checkpoint")]
        for top in tops:
            top.mkdir()
        cases = {"all new": Folders(*tops, Scratch(["data/", "*.tmp", "wandb/"]), REAL_SYSTEM)}
        for number in range(count):
            (folder := tops[0] / f"d{number // 100}").mkdir(exist_ok=True)
            (folder / f"{number}.txt").write_text("text")
        cases["one changed"] = Folders(*tops, Scratch(["data/", "*.tmp", "wandb/"]), REAL_SYSTEM)
        (tops[0] / "d0/0.txt").write_text("changed")
        for _ in range(rounds):
            for case, folders in cases.items():
                began_s = time.perf_counter()
                found = sum(each.is_file for each in folders.scan().values())
                report.add(
                    "Finding changes", f"{count:,} files, {case}", time.perf_counter() - began_s
                )
                assert found == (count if case == "all new" else 1)
    report.target("Finding changes, s", seconds_of(report, "Finding changes"), at_most=2)


def store(cluster, count, size_bytes):
    """From the rank's last line to the job's end, and the worker's peak memory in MB."""
    job = cluster.submit(f"python3 write.py {count} {size_bytes}", {"write.py": WRITE})
    peak_kib, worker = 0, None
    while worker is None:
        time.sleep(0.02)
        worker = next(filter(is_worker, psutil.process_iter()), None)
    with contextlib.suppress(OSError, IndexError):
        while True:
            status = Path(f"/proc/{worker.pid}/status").read_text()
            peak_kib = int(status.partition("VmHWM:")[2].split()[0])
            time.sleep(0.05)
    ended = cluster.client.wait(job, timeout_s=900)
    assert len(cluster.client.list_outputs(job).files) == count, ended.message
    return ended.end_time.ToMilliseconds() / 1000 - float(
        cluster.lines(job)[-1]
    ), peak_kib * 1024 / 1e6


def idle_jobs(report, cluster, rounds, count):
    """The two schedulers take turns on one Hadoop. Each turn's first job only warms its caches."""
    from upgrade.release import install_release

    measure = "A job that writes nothing"
    with tempfile.TemporaryDirectory() as scratch:
        programs = {"release": install_release(Path(scratch)) / "python", "now": sys.executable}
        # The release refuses the sandbox's access keys. It has no warm starts either, and ours
        # would hide the cost that is measured here.
        settings = {"release": {"access": {}}, "now": {"yarn": {"early_masters": 0}}}
        file = cluster.job_file("true", workers=2, resources={"gpus": 4})
        for turn in range(rounds):
            for name in sorted(programs, reverse=turn % 2 == 1):
                cluster.reconfigure(os.fspath(programs[name]), new_state=True, **settings[name])
                for number in range(count + 1):
                    job = cluster.client.wait(cluster.client.submit(file), timeout_s=120)
                    times = (job.submit_time, job.attempts[0].start_time, job.end_time)
                    submit_s, start_s, end_s = (each.ToMilliseconds() / 1000 for each in times)
                    if number:
                        report.add(measure, f"{name}, submit to start", start_s - submit_s)
                        report.add(measure, f"{name}, start to end", end_s - start_s)
                        report.add(measure, name, end_s - submit_s)
    ratio = report.median(measure, "now") / report.median(measure, "release")
    report.target("A job that writes nothing, over the release", ratio, at_most=1.05)


if __name__ == "__main__":
    main()
