import pytest
from past import past_job

from yarn_gpu_scheduler.core.model.messages import token_warnings
from yarn_gpu_scheduler.core.model.settings import Settings


@pytest.mark.parametrize(
    ("keys", "warned"),
    [
        ({}, True),
        ({"time_limit_s": 10**6}, True),
        ({"time_limit_s": 7200}, False),
        ({"can_save": True}, False),
    ],
)
def test_only_a_job_that_may_outlast_its_tokens_is_warned_and_told_what_to_do(keys, warned):
    job = past_job(1, **keys)
    warnings = token_warnings(job, Settings(token_lifetime_s=86400))
    assert ["shorter `time_limit`" in text for text in warnings] == [True] * warned
    assert token_warnings(job, Settings()) == ()
