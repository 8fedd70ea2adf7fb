"""What a queue's time limits and time slice make of a job."""

import pytest
from core_harness import new_job

from yarn_gpu.base.yamlfile import BadKeyError
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.config.file import Queue
from yarn_gpu_scheduler.core.model.jobs import Attempt
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.submit.queue_times import impose_times

LIMITS = {"default_time_limit_s": 60, "max_time_limit_s": 600}


def imposed(queue, ran_s=0, **request):
    job = new_job("1-job", 1, "ann", 0, workers=1, size=Resources(1, 1, 1), **request)
    job.attempts += [Attempt(1, 1, (), (), 0, end_s=ran_s)] * bool(ran_s)
    impose_times(job, Queue(**queue), job.time_used_s)
    return job.request.time_limit_s, job.request.time_slice_s, len(job.status.warnings)


@pytest.mark.parametrize(
    ("queue", "job", "expected"),
    [
        ({}, {}, (None, None, 0)),
        (LIMITS, {}, (60, None, 1)),
        ({"max_time_limit_s": 600}, {}, (600, None, 1)),
        (LIMITS, {"time_limit_s": 600}, (600, None, 0)),
        (LIMITS, {"ran_s": 60}, (120, None, 1)),
        (LIMITS, {"ran_s": 600, "time_limit_s": 1200}, (1200, None, 0)),
        (LIMITS, {"ran_s": 600, "time_limit_s": 600}, (600, None, 0)),
        (LIMITS | {"time_slice_s": 30}, {}, (30, None, 1)),
        (LIMITS | {"time_slice_s": 90}, {}, (60, None, 1)),
        (LIMITS | {"time_slice_s": 30}, {"can_save": True}, (60, 30, 1)),
    ],
)
def test_a_job_gets_its_limit_its_slice_and_one_warning(queue, job, expected):
    assert imposed(queue, **job) == expected


@pytest.mark.parametrize(("ran_s", "advice"), [(0, "time_limit=10m`"), (60.5, "time_limit=11m`")])
def test_a_limit_over_the_maximum_is_refused_with_one_that_would_do(ran_s, advice):
    with pytest.raises(YarnGpuError, match=advice):
        imposed(LIMITS, ran_s, time_limit_s=661)


def test_a_default_over_the_maximum_is_refused():
    with pytest.raises(BadKeyError, match="at most max_time_limit, 10m"):
        Queue(default_time_limit_s=601, max_time_limit_s=600)
