"""What the ranks' own notes say of one run of the workload. It is the same for every arm."""

import itertools
import json
import statistics
from collections import defaultdict

from versus_workload import STEP_S


def read_notes(folder):
    lines = (folder / "notes").read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


def tally(jobs, submitted_s, notes, cluster_gpus):
    """The measures, and a row for each job. Times in rows count from the first submit.

    A job runs from the moment when its whole gang can step until its last step. All other time
    since its submit is waiting: queueing, starting, saving, being preempted and starting again.
    """
    origin_s = min(submitted_s.values())
    by_process = defaultdict(list)
    for note in notes:
        by_process[note["job"], note["rank"], note["pid"]].append(note)
    spans, by_gpu, results = defaultdict(list), defaultdict(list), defaultdict(dict)
    for (name, rank, _), its in by_process.items():
        span = (its[0]["time"] - origin_s, its[-1]["time"] - origin_s)
        by_gpu[its[0]["gpu"]].append(span)
        results[name][rank] = its[-1]["state"]
        spans[name] += [span] * (rank == 0)
    rows = []
    for job in jobs:
        right = dict.fromkeys(range(job.gpus), job.gpus * job.steps * (job.steps + 1) // 2)
        if results[job.name] != right:
            raise RuntimeError(f"{job.name} has a wrong result: {results[job.name]}")
        submit_s, end_s = submitted_s[job.name] - origin_s, spans[job.name][-1][1]
        running_s = sum(end - start for start, end in spans[job.name])
        rows.append(
            {
                "job": job.name,
                "gpus": job.gpus,
                "submit_s": submit_s,
                "end_s": end_s,
                "running_s": running_s,
                "wait_s": end_s - submit_s - running_s,
                "spans": spans[job.name],
            }
        )
    makespan_s = max(row["end_s"] for row in rows)
    work_s = STEP_S * sum(job.gpus * job.steps for job in jobs)
    shared_s = [overlap_s(its) for its in by_gpu.values()]
    measures = {
        "Mean wait": (statistics.fmean(row["wait_s"] for row in rows), "s"),
        "Median wait": (statistics.median(row["wait_s"] for row in rows), "s"),
        "Worst wait": (max(row["wait_s"] for row in rows), "s"),
        "Mean running time": (statistics.fmean(row["running_s"] for row in rows), "s"),
        "Mean completion time": (statistics.fmean(r["end_s"] - r["submit_s"] for r in rows), "s"),
        "Makespan": (makespan_s, "s"),
        "GPU use": (100 * work_s / (cluster_gpus * makespan_s), "%"),
        "Double-booked GPUs": (sum(map(bool, shared_s)), "GPUs"),
        "Double-booked time": (sum(shared_s), "GPU-seconds"),
        "Stops": (sum(len(row["spans"]) - 1 for row in rows), "stops"),
    }
    return measures, rows


def overlap_s(spans):
    """For how long more than one of them is open."""
    edges = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    depths = itertools.accumulate(change for _, change in edges)
    pairs = zip(itertools.pairwise(edges), depths, strict=False)
    return sum(after - before for ((before, _), (after, _)), depth in pairs if depth > 1)
