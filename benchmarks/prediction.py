"""How closely the simulator predicts versus_fifo.py's run of our own arms.

    .venv/bin/python benchmarks/prediction.py DIR/versus_fifo.json [--out DIR]

The simulator gets the workload, and one figure from the run: the launch delay, which is what the
first job waited on the idle cluster. It knows nothing of starts that slow each other or of masters
that start early, and it packs a gang onto whole nodes where the real one has two equal workers.

It then simulates other seeds of the workload, at that size and with minutes for seconds, to show
how much the measured ratio owes to one seed and to jobs as short as their own start.
"""

import json
import statistics
from pathlib import Path

import common
from versus_fifo import TITLES
from versus_workload import NODE_GPUS, NODES, STEP_S, Job, workload

from yarn_gpu_scheduler.tools.simulator.engine import TraceJob, simulate
from yarn_gpu_scheduler.tools.simulator.report import delay_s

# Each arm's policy, and the share of jobs that can save.
ARMS = {"fifo": ("fifo", 1), "gpu-fifo": ("gpu-fifo", 1), "gpu-fifo-no-saves": ("gpu-fifo", 0)}
# About what checkpoints.py measures.
STOP_COST_S = 1.0
RATIO = "Simulated mean wait, gpu-fifo over fifo"


def main():
    parser = common.options(__doc__)
    parser.add_argument("run", type=Path, help="the JSON that versus_fifo.py wrote")
    parser.add_argument("--seeds", type=int, default=200)
    args = common.parse(parser, seeds=2)
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        measured = json.loads(args.run.read_text())
        jobs = [Job(**job) for job in measured["workload"]]
        runs = [run for run in measured["runs"] if run["arm"] in ARMS]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.run} is not a result of versus_fifo.py --out: {error}")
    if not runs:
        parser.error(f"{args.run} has no run of the arms that are simulated: {', '.join(ARMS)}")
    report = common.Report("prediction", args)
    launch_s = statistics.median(run["jobs"][0]["wait_s"] for run in runs)
    report.details |= {"launch_delay_s": launch_s, "measured_commit": measured["commit"]}
    points = {}
    for run in runs:
        name, rows = TITLES[run["arm"]], run["jobs"]
        results = replay(jobs, run["arm"], launch_s)
        waits = [(row["wait_s"], delay_s(job)) for row, job in zip(rows, results, strict=True)]
        points.setdefault(name, []).extend(waits)
        real_s, predicted_s = map(statistics.fmean, zip(*waits, strict=True))
        report.add("Mean wait, measured", name, real_s)
        report.add("Mean wait, predicted", name, predicted_s)
        report.add("A job's wait, mean error", name, statistics.fmean(abs(a - b) for a, b in waits))
        report.add("Makespan, measured", name, max(row["end_s"] for row in rows))
        report.add("Makespan, predicted", name, max(job.end_s for job in results))
    for label, stretch in (("at this size", 1), ("60 times as long", 60)):
        own = ratio(jobs, launch_s, stretch)
        others = [ratio(workload(seed), launch_s, stretch) for seed in range(args.seeds)]
        report.add(RATIO, f"this seed, {label}", own, unit="times")
        report.add(RATIO, f"{args.seeds} seeds, {label}", *others, unit="times")
        lower = sum(other < own for other in others)
        report.add("Seeds with a lower ratio than this one", label, lower, unit="seeds")
    report.finish(draw=lambda: draw(report, points))


def replay(jobs, arm, launch_s, stretch=1):
    policy, share = ARMS[arm]
    return simulate(
        [TraceJob(j.name, stretch * j.submit_s, stretch * j.steps * STEP_S, j.gpus) for j in jobs],
        partitions={"": NODES},
        gpus_per_node=NODE_GPUS,
        policy=policy,
        checkpoint_share=share,
        launch_delay_s=launch_s,
        stop_cost_s=STOP_COST_S,
    ).jobs


def ratio(jobs, launch_s, stretch):
    fifo_s, ours_s = (
        sum(map(delay_s, replay(jobs, arm, launch_s, stretch))) for arm in ("fifo", "gpu-fifo")
    )
    return ours_s / fifo_s


def draw(report, points):
    import plots

    whole, (left, right) = plots.figure(1, 2, height=3.2)
    for name, waits in points.items():
        left.scatter(*zip(*waits, strict=True), s=14, alpha=0.7, linewidths=0, label=name)
    left.axline((0, 0), slope=1, color=plots.OTHERS, linewidth=1, zorder=0)
    left.set(title="Each job's wait", xlabel="Measured, s", ylabel="Predicted, s")
    left.legend()
    plots.bars(right, RATIO, report.samples[RATIO], "median and range")
    return whole


if __name__ == "__main__":
    main()
