"""One mixed workload on real YARN, through plain FIFO and through yarn-gpu.

    .venv/bin/python benchmarks/versus_fifo.py [--out DIR] [--rounds N] [--arm a]... [--no-hadoop]

The arms take turns in one sandbox, in the opposite order each round, and each is warmed up with a
job that is not counted. A round takes about 12 minutes. Every arm runs versus_rank.py, and is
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
from versus_workload import Job, workload

from yarn_gpu.errors import YarnGpuError

ARMS = {
    "a": ("(a) FifoScheduler", functools.partial(arms.plain, fifo_scheduler=True)),
    "b": ("(b) Capacity, FIFO", functools.partial(arms.plain, fifo_scheduler=False)),
    "c": ("(c) fifo", functools.partial(arms.ours, policy="fifo", saves=True)),
    "d": ("(d) gpu-fifo", functools.partial(arms.ours, policy="gpu-fifo", saves=True)),
    "e": ("(e) gpu-fifo, no saves", functools.partial(arms.ours, policy="gpu-fifo", saves=False)),
}
NAMES = {letter: name for letter, (name, _) in ARMS.items()}
WARM_UP = [Job("warm-up", 0, 2, 3, 1)]
TINY = [Job("job-1", 0, 2, 3, 2), Job("job-2", 0.1, 1, 1, 2)]
DEADLOCK_S = 10
# With no step anywhere, and no submit.
GIVE_UP_S = 300
POLL_S = 0.5


def main():
    parser = common.options(__doc__, rounds=2, sandbox=True)
    parser.add_argument("--arm", choices=ARMS, action="append")
    parser.add_argument("--seed", type=int, default=0, help="of the workload")
    parser.add_argument("--stretch", type=int, default=1, help="multiplies every gap and run time")
    parser.add_argument("--no-hadoop", action="store_true", help="our arms, on the local backend")
    args = common.parse(parser)
    letters = sorted(set(args.arm or ("cde" if args.no_hadoop else ARMS)))
    if args.no_hadoop and letters[0] < "c":
        parser.error("arms a and b are plain YARN, so leave out --no-hadoop")
    if args.stretch < 1:
        parser.error("--stretch must be at least 1")
    jobs = [
        job._replace(submit_s=job.submit_s * args.stretch, steps=job.steps * args.stretch)
        for job in (TINY if args.tiny else workload(args.seed))
    ]
    report = common.Report("versus_fifo", args)
    report.details |= {"workload": [job._asdict() for job in jobs], "runs": [], "failures": []}
    with contextlib.ExitStack() as stack:
        yarn = None if args.no_hadoop else stack.enter_context(common.hadoop_sandbox(args))
        if yarn:
            stack.callback(arms.use_fifo_scheduler, yarn, False)
        for number in range(args.rounds):
            for letter in letters[:: -1 if number % 2 else 1]:
                try:
                    with ARMS[letter][1](yarn) as arm:
                        if not args.tiny:
                            play(arm, WARM_UP, yarn)
                        record(report, letter, *play(arm, jobs, yarn))
                except (RuntimeError, YarnGpuError) as error:
                    # The other arms still count.
                    print(failure := f"{NAMES[letter]} failed: {error}", flush=True)
                    report.details["failures"].append(failure)
                    report.save()
    report.finish(draw=(lambda: draw(report)) if report.samples else None)
    sys.exit("\n".join(report.details["failures"]) or 0)


def play(arm, jobs, yarn):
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
        measures, rows = tally(jobs, due_s, read_notes(folder))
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


def record(report, letter, measures, rows):
    for measure, (value, unit) in measures.items():
        report.add(measure, NAMES[letter], value, unit=unit)
    report.details["runs"].append({"arm": letter, "jobs": rows})
    print(f"{NAMES[letter]}: mean wait {measures['Mean wait'][0]:.1f} s", flush=True)
    ran = report.samples["Mean wait"]
    if all(NAMES[each] in ran for each in "bcd"):
        b, c, d = (report.median("Mean wait", NAMES[each]) for each in "bcd")
        report.target("Mean wait, (d) over the better of (b) and (c)", d / min(b, c), at_most=0.5)
    if NAMES["d"] in ran:
        for measure in ("Deadlocks", "Double-booked GPUs"):
            report.target(f"{measure} in (d)", sum(report.samples[measure][NAMES["d"]]), at_most=0)
    report.save()


def draw(report):
    """Bars of the main measures, and below them each arm's first run, job by job."""
    import plots

    runs = {run["arm"]: run["jobs"] for run in reversed(report.details["runs"])}
    whole = plots.Figure(figsize=(9, 7.4), layout="constrained")
    above, below = whole.subfigures(2, 1, height_ratios=(4.2, 3.2))
    shown = ("Mean wait", "Mean running time", "Makespan")
    shown += ("GPU use", "Double-booked time", "Deadlocks")
    for axes, measure in zip(above.subplots(2, 3, sharey=True).flat, shown, strict=True):
        samples, unit = report.samples[measure], report.units[measure]
        plots.bars(axes, measure, samples, unit, ours=lambda name: name >= "(c)")
    panels = below.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False).flat
    for axes, (letter, rows) in zip(panels, sorted(runs.items()), strict=True):
        for line, row in enumerate(rows):
            axes.hlines(line, row["submit_s"], row["end_s"], color=plots.PALETTE[1], linewidth=1)
            pieces = [(start, end - start) for start, end in row["spans"]]
            color = plots.OURS if letter >= "c" else plots.OTHERS
            axes.broken_barh(pieces, (line - 0.35, 0.7), color=color, zorder=3, linewidth=0)
        axes.set_title(NAMES[letter], fontsize=8)
        axes.set_yticks(range(len(rows)), [row["gpus"] for row in rows])
        axes.set(xlabel="s", ylim=(len(rows) - 0.5, -0.5))
    below.supylabel("Each job's GPUs", fontsize=9)
    below.supxlabel(
        "The first round. A line is a job waiting, and a bar is it running.", fontsize=9
    )
    return whole


if __name__ == "__main__":
    main()
