"""Replays traces of real clusters under each policy, and prints a table of delays.

    python benchmarks/traces.py FOLDER [--policy NAME]... [--case NAME]... [--checkpoint-share 0]...

Each case runs with no, half and all jobs saving. `first-fit` is `gpu-fifo` with no reservations.
FOLDER holds venus.csv, itp-03.csv, itp-04.csv and thetagpu.csv. docs/simulate.md says where
they come from.
"""

import itertools
import math
import time
from pathlib import Path
from typing import NamedTuple

import common

from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.tools.simulator.engine import simulate
from yarn_gpu_scheduler.tools.simulator.report import summarise
from yarn_gpu_scheduler.tools.simulator.trace import read_trace

TINY_JOBS = 100
MEASURES = ("Mean delay", "Of jobs that save", "Of other jobs", "Worst delay", "Stops", "CPU time")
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


# The baselines stand for schedulers that know nothing of checkpoints, so they run with none.
BASELINES = {"fifo": ("fifo", None), "first-fit": ("gpu-fifo", math.inf)}
CONTENDERS = BASELINES | {name: (name, None) for name in POLICIES}


def replay(jobs, case, contender, share):
    policy, reserve_after = CONTENDERS[contender]
    before_s = time.process_time()
    result = simulate(
        jobs,
        partitions=case.partitions,
        policy=policy,
        reserve_after=reserve_after,
        lend=case.lend,
        checkpoint_share=share,
    )
    cpu_s = time.process_time() - before_s
    summary = summarise(result, 8 * sum(case.partitions.values()))
    figures = (
        summary.mean_delay_s,
        summary.mean_delay_saving_s,
        summary.mean_delay_not_saving_s,
        summary.max_delay_s,
        summary.stops,
        cpu_s,
    )
    return dict(zip(MEASURES, figures, strict=True))


def main():
    parser = common.options(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--policy", choices=CONTENDERS, action="append")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--checkpoint-share", type=float, action="append")
    args = common.parse(parser)
    cases = {name: CASES[name] for name in args.case or CASES}
    try:
        traces = {case.file: read_trace(args.folder / case.file) for case in cases.values()}
    except BadInputError as error:
        parser.error(f"{error} --case picks the traces that you have.")
    report = common.Report("traces", args)
    print("| Case | Policy |", *(f"{measure} |" for measure in MEASURES))
    print("| --- " * (2 + len(MEASURES)) + "|")
    for (name, case), policy in itertools.product(cases.items(), args.policy or CONTENDERS):
        for share in [0] if policy in BASELINES else args.checkpoint_share or [0, 0.5, 1]:
            row = replay(traces[case.file][: TINY_JOBS if args.tiny else None], case, policy, share)
            contender = policy if policy in BASELINES else f"{policy}, {share:.0%} saving"
            cells = ("|" if value is None else f"{value:,.0f} |" for value in row.values())
            print(f"| {name} | {contender} |", *cells, flush=True)
            for measure, value in row.items():
                if value is not None:
                    unit = "stops" if measure == "Stops" else "s"
                    report.add(f"{measure}, {name}", contender, value, unit=unit)
            report.save()
    report.plot(*(f"Mean delay, {name}" for name in cases), ours=lambda name: name not in BASELINES)


if __name__ == "__main__":
    main()
