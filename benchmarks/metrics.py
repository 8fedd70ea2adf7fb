"""What logging a million points costs a rank, and how fast their curve is read."""

import functools
import time

import common

TRAIN = """
    import random, sys, time
    from yarn_gpu import training

    run, points, names = training.attach(), int(sys.argv[1]), int(sys.argv[2])
    values = [{f"m{n}": random.random() for n in range(names)} for _ in range(997)]
    began_s = time.process_time()
    for step in range(1, points // names + 1):
        run.log(**values[step % 997])
        run.step_done(step)
    print(1e6 * (time.process_time() - began_s) / step)
"""


def timed(call):
    began_s = time.perf_counter()
    return call(), time.perf_counter() - began_s


def measure(cluster, report, points, names):
    job = cluster.submit(f"python3 train.py {points} {names}", {"train.py": TRAIN})
    cluster.succeeds(job)
    shape = f"{names} metrics" if names > 1 else "1 metric"
    report.add("CPU for log and step_done", shape, float(cluster.lines(job)[-1]), unit="us")
    read = functools.partial(cluster.client.thinned_metrics, job)
    # The scheduler has never read this job's files.
    first, cold_s = timed(read)
    assert sum(series.total_points for series in first.series) == points
    report.add("First read", shape, cold_s)
    report.add("Read again", shape, timed(read)[1])
    report.add("Poll", shape, timed(lambda: read(known_version=first.version))[1])
    middle = points // names // 2
    report.add("Zoom", shape, timed(lambda: read(min_step=middle, max_step=middle + 999))[1])
    count, export_s = timed(lambda: sum(len(s.steps) for s in cluster.client.export_metrics(job)))
    assert count == points
    report.add("Export", shape, export_s)


def main():
    parser = common.options(__doc__, rounds=3, sandbox=True)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--no-hadoop", action="store_true", help="use the local backend")
    args = common.parse(parser, points=10_000, no_hadoop=True)
    report = common.Report("metrics", args)
    with common.either_cluster(args) as cluster:
        for _ in range(args.rounds):
            for names in (1, 100):
                measure(cluster, report, args.points, names)
    slowest_s = max(map(max, report.samples["First read"].values()))
    report.target("Slowest first read, s", slowest_s, at_most=1)
    report.finish("First read")


if __name__ == "__main__":
    main()
