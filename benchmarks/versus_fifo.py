"""A small mixed workload on real YARN, through its stock schedulers and through yarn-gpu.

    .venv/bin/python benchmarks/versus_fifo.py [--out DIR] [--rounds N] [--arm NAME]...

The arms take turns in one sandbox, in the opposite order each round, and each is warmed up with a
job that is not counted. A round takes about 17 minutes. Every arm runs versus_rank.py, and is
measured from what the ranks note, as versus_tally.py defines it.

A deadlock is two or more gangs that each hold some of their containers, with no step anywhere for
10 s. The youngest is then killed and submitted again, and its wait still counts from its first
submit.
"""

import contextlib
import functools
import sys
import tempfile
import time
from pathlib import Path

import common
import versus_arms as arms
from versus_tally import read_notes, tally
from versus_workload import NODE_GPUS, NODES, Job, workload

from yarn_gpu.errors import YarnGpuError

# Each has its title, and a context manager that sets it up on a sandbox.
STOCK = {
    "yarn-fifo": ("FifoScheduler", functools.partial(arms.plain, scheduler="fifoScheduler")),
    "capacity": ("Capacity, FIFO", functools.partial(arms.plain, scheduler="capacityScheduler")),
    "yarn-fair": ("Fair Scheduler", functools.partial(arms.plain, scheduler="fairScheduler")),
}
OURS = {
    "fifo": ("fifo", functools.partial(arms.ours, policy="fifo", saves=True)),
    "gpu-fifo": ("gpu-fifo", functools.partial(arms.ours, policy="gpu-fifo", saves=True)),
    "gpu-fifo-no-saves": (
        "gpu-fifo, no saves",
        functools.partial(arms.ours, policy="gpu-fifo", saves=False),
    ),
    "fair": ("fair", functools.partial(arms.ours, policy="fair", saves=True)),
}
ARMS = STOCK | OURS
TITLES = {name: title for name, (title, _) in ARMS.items()}
COUNTING_GPUS = ("capacity", "yarn-fair")
RATIO = "Mean wait, over the best stock scheduler that counts GPUs"
WARM_UP = [Job("warm-up", 0, 2, 3, 1)]
TINY = [Job("job-1", 0, 2, 3, 2), Job("job-2", 0.1, 1, 1, 2)]
DEADLOCK_S = 10
# With no step anywhere, and no submit.
GIVE_UP_S = 300
POLL_S = 0.5


def main():
    parser = options(__doc__, rounds=2)
    parser.add_argument("--seed", type=int, default=0, help="of the workload")
    args = common.parse(parser)
    jobs = TINY if args.tiny else workload(args.seed)
    names = args.arm or list(OURS if args.no_hadoop else ARMS)
    compare(common.Report("versus_fifo", args), args, names, jobs, NODES, targets={})


def options(doc, *, rounds):
    parser = common.options(doc, rounds=rounds, sandbox=True)
    parser.add_argument("--arm", choices=ARMS, action="append")
    parser.add_argument("--no-hadoop", action="store_true", help="our arms, on the local backend")
    return parser


def compare(report, args, names, jobs, nodes, targets):
    """Run the jobs through each arm that is named, report, and exit. `targets` are for RATIO."""
    if args.no_hadoop and STOCK.keys() & names:
        sys.exit("YARN's own schedulers need Hadoop, so leave out --no-hadoop.")
    report.details |= {"workload": [job._asdict() for job in jobs], "runs": [], "failures": []}
    with contextlib.ExitStack() as stack:
        yarn = None
        if not args.no_hadoop:
            yarn = stack.enter_context(common.hadoop_sandbox(args, nodes=nodes))
            stack.callback(arms.use_scheduler, yarn, "capacityScheduler")
            stack.callback(yarn.kill, "scheduler", containers=True)
        for number in range(args.rounds):
            for name in names[:: -1 if number % 2 else 1]:
                try:
                    with ARMS[name][1](yarn) as arm:
                        if not args.tiny:
                            play(arm, WARM_UP, yarn, nodes)
                        record(report, name, *play(arm, jobs, yarn, nodes))
                except (RuntimeError, YarnGpuError) as error:
                    # The other arms still count.
                    print(failure := f"{TITLES[name]} failed: {error}", flush=True)
                    report.details["failures"].append(failure)
                report.save()
    judge(report, targets)
    report.finish(draw=(lambda: draw(report)) if report.samples else None)
    sys.exit("\n".join(report.details["failures"]) or 0)


def play(arm, jobs, yarn, nodes):
    """Submit each job at its time, and return the tally once all have ended."""
    with tempfile.TemporaryDirectory(prefix="yarn-gpu-") as scratch:
        folder = Path(scratch)
        (folder / "gpus").mkdir()
        (folder / "notes").touch()
        origin_s = stirred_s = time.time()
        # A submit that is late, because the one before was slow, counts as waiting.
        due_s = {job.name: origin_s + job.submit_s for job in jobs}
        coming, unfinished, deadlocks, stuck = list(jobs), [], 0, Stuck()
        while coming or unfinished:
            while coming and due_s[coming[0].name] <= time.time():
                arm.submit(coming[0], folder)
                unfinished.append(coming.pop(0))
                stirred_s = time.time()
            time.sleep(
                max(0, min(POLL_S, due_s[coming[0].name] - time.time()) if coming else POLL_S)
            )
            stepped_s = (folder / "notes").stat().st_mtime
            # Asking costs CPU, so only while no rank is stepping.
            if time.time() - stepped_s < POLL_S:
                stuck.clear()
                continue
            unfinished = [job for job in unfinished if not arm.has_ended(job)]
            if yarn and (
                victim := stuck.victim(arms.partial_gangs(yarn, arm, unfinished), time.time())
            ):
                deadlocks += 1
                arm.break_deadlock(victim, folder)
            if time.time() - max(stepped_s, stirred_s) > GIVE_UP_S:
                raise RuntimeError(f"No progress in {[job.name for job in unfinished]}")
        measures, rows = tally(jobs, due_s, read_notes(folder), nodes * NODE_GPUS)
    return measures | {"Deadlocks": (deadlocks, "deadlocks")}, rows


class Stuck:
    """Partial gangs that stay the same while nothing steps."""

    def __init__(self):
        self.clear()

    def clear(self):
        self._gangs, self._since_s = [], 0

    def victim(self, gangs, now_s):
        if gangs != self._gangs:
            self._gangs, self._since_s = gangs, now_s
        if len(gangs) < 2 or now_s - self._since_s < DEADLOCK_S:
            return None
        self.clear()
        return gangs[-1]


def record(report, name, measures, rows):
    for measure, (value, unit) in measures.items():
        report.add(measure, TITLES[name], value, unit=unit)
    report.details["runs"].append({"arm": name, "jobs": rows})
    print(f"{TITLES[name]}: mean wait {measures['Mean wait'][0]:.1f} s", flush=True)


def judge(report, targets):
    ran = {run["arm"] for run in report.details["runs"]}
    waits_s = {name: report.median("Mean wait", TITLES[name]) for name in ran}
    best_s = min((waits_s[name] for name in COUNTING_GPUS if name in ran), default=None)
    ours = [name for name in OURS if name in ran]
    for name in ours if best_s else ():
        report.add(RATIO, TITLES[name], waits_s[name] / best_s, unit="times")
        if name in targets:
            report.target(f"{RATIO}: {TITLES[name]}", waits_s[name] / best_s, at_most=targets[name])
    for measure in ("Deadlocks", "Double-booked GPUs") if ours else ():
        count = sum(sum(report.samples[measure][TITLES[name]]) for name in ours)
        report.target(f"{measure} under yarn-gpu", count, at_most=0)


def draw(report):
    """Bars of the main measures, and below them each arm's first run, job by job."""
    import plots

    runs = {run["arm"]: run["jobs"] for run in reversed(report.details["runs"])}
    ours = {TITLES[name] for name in OURS}
    whole = plots.Figure(figsize=(9, 9), layout="constrained")
    above, below = whole.subfigures(2, 1)
    shown = ("Mean wait", "Mean running time", "Makespan")
    shown += ("GPU use", "Double-booked time", "Deadlocks")
    for axes, measure in zip(above.subplots(2, 3, sharey=True).flat, shown, strict=True):
        samples, unit = report.samples[measure], report.units[measure]
        plots.bars(axes, measure, samples, unit, ours=ours.__contains__)
    panels = below.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False).flat
    for axes, name in zip(panels, (name for name in ARMS if name in runs), strict=True):
        rows = runs[name]
        for line, row in enumerate(rows):
            axes.hlines(line, row["submit_s"], row["end_s"], color=plots.PALETTE[1], linewidth=1)
            pieces = [(start, end - start) for start, end in row["spans"]]
            color = plots.OURS if name in OURS else plots.OTHERS
            axes.broken_barh(pieces, (line - 0.35, 0.7), color=color, zorder=3, linewidth=0)
        axes.set_title(TITLES[name], fontsize=8)
        axes.set_yticks(range(len(rows)), [row["gpus"] for row in rows], fontsize=5)
        axes.set(xlabel="s", ylim=(len(rows) - 0.5, -0.5))
    below.supylabel("Each job's GPUs", fontsize=9)
    below.supxlabel(
        "The first round. A line is a job waiting, and a bar is it running.", fontsize=9
    )
    return whole


if __name__ == "__main__":
    main()
