"""Replays traces of real clusters under each policy, and prints a table of delays.

    python benchmarks/traces.py FOLDER [--policy NAME]... [--case NAME]... [--checkpoint-share 0.5]

FOLDER holds venus.csv, itp-03.csv, itp-04.csv and thetagpu.csv. docs/simulate.md says where
they come from.
"""

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import common

from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.tools.simulator.engine import simulate
from yarn_gpu_scheduler.tools.simulator.report import delay_s
from yarn_gpu_scheduler.tools.simulator.trace import read_trace

TINY_JOBS = 100
VENUS = {
    "vcEwI": 9,
    "vcWoR": 5,
    "vcHvQ": 8,
    "vcvGl": 20,
    "vc8Gr": 6,
    "vcKeu": 12,
    "vcKrE": 4,
    "vcYVn": 11,
    "vchbv": 4,
    "vcLTP": 8,
    "vchA3": 3,
    "vcJsw": 32,
    "vcefl": 10,
    "vcvlY": 2,
    "vcgkz": 1,
}


class Case(NamedTuple):
    file: str
    partitions: dict[str, int]
    lend: bool = False


CASES = {
    "venus-partitioned": Case("venus.csv", VENUS),
    "venus-lending": Case("venus.csv", VENUS, lend=True),
    "venus-pooled": Case("venus.csv", {"": 135}),
    "itp-03": Case("itp-03.csv", {"": 22}),
    "itp-04": Case("itp-04.csv", {"": 76}),
    "thetagpu": Case("thetagpu.csv", {"": 24}),
}


def main():
    parser = common.options(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--policy", choices=POLICIES, action="append")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--checkpoint-share", type=float, default=1.0)
    args = common.parse(parser)
    cases = {name: CASES[name] for name in args.case or CASES}
    try:
        traces = {case.file: read_trace(args.folder / case.file) for case in cases.values()}
    except BadInputError as error:
        parser.error(f"{error} --case picks the traces that you have.")
    report = common.Report("traces", args)
    print("| Case | Policy | Mean completion | Mean delay | Worst delay | Stops | CPU time |")
    print("| --- " * 7 + "|")
    for name, case in cases.items():
        for policy in args.policy or POLICIES:
            before_s = time.process_time()
            results = simulate(
                traces[case.file][: TINY_JOBS if args.tiny else None],
                partitions=case.partitions,
                policy=policy,
                lend=case.lend,
                checkpoint_share=args.checkpoint_share,
            ).jobs
            cpu_s = time.process_time() - before_s
            delays_s = [delay_s(job) for job in results]
            row = {
                "Mean completion": statistics.fmean(job.end_s - job.submit_s for job in results),
                "Mean delay": statistics.fmean(delays_s),
                "Worst delay": max(delays_s),
                "Stops": sum(job.stops for job in results),
                "CPU time": cpu_s,
            }
            print(f"| {name} | `{policy}` |", *(f"{v:,.0f} |" for v in row.values()), flush=True)
            for measure, value in row.items():
                unit = "stops" if measure == "Stops" else "s"
                report.add(f"{measure}, {name}", policy, value, unit=unit)
            report.save()
    report.plot(*(f"Mean delay, {name}" for name in cases), ours=lambda name: name != "fifo")


if __name__ == "__main__":
    main()
