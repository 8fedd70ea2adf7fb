"""A busy stretch of a real trace on real YARN, through its stock schedulers and through yarn-gpu.

    .venv/bin/python benchmarks/versus_trace.py FOLDER [--out DIR] [--rounds N] [--arm NAME]...

FOLDER holds venus.csv, as for traces.py. The arms and the measures are those of versus_fifo.py. An
arm takes 12 to 17 minutes.

The stretch and its scaling were fixed before any run or tuning: leave them as they are. It was
chosen among all stretches of 60 jobs of one partition that ask for more GPU time than the partition
has, and that have four users or more, of whom none has over half of the jobs. It is the one whose
mix of sizes is closest to the whole trace's.
"""

import math
import statistics
from pathlib import Path

import common
import versus_fifo
from traces import VENUS
from versus_workload import NODE_GPUS, STEP_S, Job

from yarn_gpu.errors import BadInputError
from yarn_gpu_scheduler.tools.simulator.trace import read_trace

PARTITION, FIRST_JOB, JOBS = "vcEwI", "801977", 60
TRACE_NODE_GPUS = 8
# The partition has 72 GPUs. A quarter of that, in whole nodes of the sandbox, is 20.
NODES, SHRINK = 5, 4
# The median is ten cold starts. Without the cap, one job would run on alone for hours.
MEDIAN_S, LONGEST_S = 50, 200
# The greatest mean wait, over that of the best stock scheduler that counts GPUs.
TARGETS = {"gpu-fifo": 0.9, "gpu-fifo-no-saves": 0.9, "fair": 0.5}


def main():
    parser = versus_fifo.options(__doc__, rounds=1)
    parser.add_argument("folder", type=Path)
    args = common.parse(parser)
    try:
        trace = read_trace(args.folder / "venus.csv")
        jobs = scaled(stretch(trace, 2), 0.5) if args.tiny else scaled(stretch(trace, JOBS))
    except BadInputError as error:
        parser.error(str(error))
    arms = args.arm or [*versus_fifo.STOCK, *TARGETS]
    versus_fifo.compare(common.Report("versus_trace", args), args, arms, jobs, NODES, TARGETS)


def stretch(trace, count):
    jobs = sorted((job for job in trace if job.queue == PARTITION), key=lambda job: job.submit_s)
    names = [job.name for job in jobs]
    if FIRST_JOB not in names[: len(names) - count + 1]:
        raise BadInputError(f"venus.csv lacks the {count} jobs of {PARTITION} from {FIRST_JOB} on.")
    return jobs[names.index(FIRST_JOB) :][:count]


def scaled(jobs, median_s=MEDIAN_S):
    """The same order, users and load, with one worker for each node that a job had."""
    factor = median_s / statistics.median(job.duration_s for job in jobs)
    users = list(dict.fromkeys(job.user for job in jobs))
    shrunk = []
    for number, job in enumerate(jobs, 1):
        workers = math.ceil(job.gpus / TRACE_NODE_GPUS)
        shrunk.append(
            Job(
                f"job-{number}",
                job.submit_s - jobs[0].submit_s,
                workers,
                math.ceil(job.gpus / workers / SHRINK),
                math.ceil(min(LONGEST_S, factor * job.duration_s) / STEP_S),
                f"user{users.index(job.user) + 1}",
            )
        )
    # How long each cluster would need for these jobs, if no GPU were ever idle.
    real_s = sum(job.gpus * job.duration_s for job in jobs) / (VENUS[PARTITION] * TRACE_NODE_GPUS)
    shrunk_s = sum(job.gpus * job.steps * STEP_S for job in shrunk) / (NODES * NODE_GPUS)
    return [job._replace(submit_s=round(job.submit_s * shrunk_s / real_s, 1)) for job in shrunk]


if __name__ == "__main__":
    main()
