"""Journals with a past, written as the scheduler writes them but without running anything."""

import time
from pathlib import Path

from core_harness import new_job

from yarn_gpu.spec import JobSpec
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.core.model.events import NodeReport, NodesSeen
from yarn_gpu_scheduler.core.model.gangs import Group, slots_on
from yarn_gpu_scheduler.core.model.jobs import (
    Allocation,
    Attempt,
    EndReason,
    Gpu,
    Outcome,
    State,
)
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.core.policies import POLICIES
from yarn_gpu_scheduler.core.scheduler import Scheduler
from yarn_gpu_scheduler.engine.engine import Engine
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.submit.submissions import Submissions

HOUR = 3600
DAY = 24 * HOUR
_SPEC = JobSpec(command="python train.py --lr 0.1 --data hdfs:///data/images").to_proto()
_DONE = Outcome(EndReason.COMPLETED, "Every rank exited with code 0.", exits_confirmed=True)


def past_job(number, *, state=State.SUCCEEDED, end_s=None, run_s=HOUR, gpus=2, **fields):
    """A job with one attempt, which has ended."""
    end_s = time.time() - DAY if end_s is None else end_s
    start_s, size = end_s - run_s, Resources(gpus, 1, 1024)
    slots = slots_on([Group(1, size)], ["simulated-1"])
    devices = tuple(Gpu(f"GPU-{index:036}", "NVIDIA A100", True, 40960) for index in range(gpus))
    return new_job(
        **{"id": f"{number}-bcdfg", "owner": "user1", **fields},
        number=number,
        workers=1,
        size=size,
        submit_s=start_s,
        state=state,
        end_s=end_s if state.ended else None,
        allocations=[Allocation(1, slots, start_s, start_s, outcome=_DONE, end_s=end_s)],
        attempts=[Attempt(1, 1, slots, (devices,), start_s, end_s=end_s, outcome=_DONE)],
    )


def record(journal, jobs, job_root="/nowhere", spec=_SPEC, events=1):
    with journal.transaction():
        for job in jobs:
            task = Task(job_id=job.id, owner=job.owner, spec=spec, folder=f"{job_root}/{job.id}")
            journal.add(job, task, f"request-{job.id}")
            for _ in range(events):
                journal.save(job, "AllocationEnded", job.submit_s)


def long_past(count):
    """Yield jobs that 50 users ran over the last year. One in five failed."""
    now_s = time.time()
    for number in range(1, count + 1):
        yield past_job(
            number,
            state=State.SUCCEEDED if number % 5 else State.FAILED,
            end_s=now_s - 365 * DAY * (1 - number / count),
            owner=f"user{number % 50}",
        )


def engine_on(journal):
    """An engine as it is after a restart, with one node of 4 GPUs."""
    core = Scheduler(Settings(), POLICIES["gpu-fifo"](), journal.unfinished())
    engine = Engine(core, journal, Host())
    engine.handle(NodesSeen((NodeReport("simulated-1", Resources(4, 16, 32768)),), time.time()))
    return engine


def submissions_on(config, engine, spool, folders):
    environments = Environments(config, stores := Stores(), FolderFiles(Path(config.state_dir)))
    return Submissions(config, engine, spool, folders, stores, environments, Host.rng)
