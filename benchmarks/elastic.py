"""Replays traces of real clusters with rigid jobs, and with half of the large ones elastic.

    python benchmarks/elastic.py FOLDER [--policy NAME]... [--case NAME]... [--seed N]...

Every job can save. The seed chooses the elastic jobs, which may run on half of their nodes.
FOLDER holds venus.csv and itp-04.csv. docs/simulate.md says where they come from.
"""

import itertools
from pathlib import Path

import common
from traces import CASES, TINY_JOBS

from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.tools.simulator.engine import simulate
from yarn_gpu_scheduler.tools.simulator.report import summarise
from yarn_gpu_scheduler.tools.simulator.trace import read_trace


def main():
    parser = common.options(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--policy", choices=POLICIES, action="append")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--seed", type=int, action="append")
    args = common.parse(parser)
    report = common.Report("elastic", args)
    runs = [("rigid", 0, 0), *(("elastic", 0.5, seed) for seed in args.seed or range(3))]
    for name in args.case or ("venus-partitioned", "itp-04"):
        case = CASES[name]
        try:
            jobs = read_trace(args.folder / case.file)[: TINY_JOBS if args.tiny else None]
        except BadInputError as error:
            parser.error(f"{error} --case picks the traces that you have.")
        for policy, (kind, share, seed) in itertools.product(args.policy or ["gpu-fifo"], runs):
            result = simulate(
                jobs,
                partitions=case.partitions,
                policy=policy,
                lend=case.lend,
                elastic_share=share,
                seed=seed,
            )
            summary = summarise(result, 8 * sum(case.partitions.values()))
            contender = f"{name}, {policy}, {kind}"
            report.add("Mean wait", contender, summary.mean_wait_s, unit="s")
            report.add("Mean delay", contender, summary.mean_delay_s, unit="s")
            report.add("Mean completion", contender, summary.mean_completion_s, unit="s")
            report.add("GPU use", contender, 100 * summary.utilisation, unit="%")
            report.add("Stops", contender, summary.stops, unit="stops")
            report.save()
    report.finish("Mean wait", "Mean completion")


if __name__ == "__main__":
    main()
