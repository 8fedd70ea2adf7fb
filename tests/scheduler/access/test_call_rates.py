"""The limit on each user's rate of calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import LocalCluster, until
from people import audited, with_token
from scraping import Scrape, get, port_of

from yarn_gpu.protocol.rpc.endpoint import open_channel
from yarn_gpu.protocol.rpc.status import error_from, retry_s_of
from yarn_gpu.v1.api_pb2 import CancelJobRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu_scheduler.access.call_rates import CallRates


def admitted(rates, user, calls):
    return sum(not rates.admit(user) for _ in range(calls))


def test_a_user_gets_a_burst_and_then_the_rate_however_much_they_ask():
    now_s = 0
    rates = CallRates(4, lambda: now_s)
    assert admitted(rates, "ada", 1000) == 40
    assert (rates.admit("ada"), rates.refused) == (0.25, 961)
    assert admitted(rates, "bob", 40) == 40
    now_s = 2
    assert admitted(rates, "ada", 1000) == 8
    now_s = 3600
    assert admitted(rates, "ada", 1000) == 40


def test_a_large_answer_counts_as_several_calls():
    rates = CallRates(4, lambda: 0)
    rates.count_response("ada", 1000)
    rates.count_response("ada", 30 * 16384)
    assert admitted(rates, "ada", 1000) == 10


@pytest.mark.slow
def test_a_runaway_script_is_slowed_and_everyone_else_is_served(tmp_path):
    monitoring = {"listen": "127.0.0.1:0", "log_format": "json"}
    settings = {"access": {"max_calls_per_user": 3}, "monitoring": monitoring}
    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0", **settings) as cluster:
        runaway, other = with_token(cluster, "user1"), with_token(cluster, "user2")
        refusals, enough = [], threading.Event()

        def limited():
            return Scrape(get(port_of(cluster))[1])("limited_calls_total")

        def keep_calling(cancel):
            while not enough.is_set():
                call = cancel.future(
                    CancelJobRequest(job_id="9"), metadata=runaway.endpoint.metadata
                )
                if call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                    refusals.append(call)

        assert limited() == 0
        with open_channel(runaway.endpoint) as channel, ThreadPoolExecutor() as pool:
            try:
                for _ in range(4):
                    pool.submit(keep_calling, SchedulerServiceStub(channel).CancelJob)
                until(lambda: refusals)
                job = other.client.submit_message({"shell": "echo served"})
                assert [line.text for line in other.client.lines(job, follow=True)] == ["served"]
            finally:
                enough.set()
        # So neither the other user nor the job's master was refused.
        assert limited() == len(refusals)
        assert error_from(refusals[0]).reason == "TOO_MANY_CALLS"
        assert 0 < retry_s_of(refusals[0]) < 1

        # Our own client waits for its turn, in calls and in streams.
        job = runaway.client.submit_message({"shell": "echo late"})
        while limited() == len(refusals):
            assert runaway.client.get_job(job).id == job.id
        assert [line.text for line in runaway.client.lines(job, follow=True)] == ["late"]

        noted = audited(cluster, outcome="TOO_MANY_CALLS")
        assert {each["caller"] for each in noted} == {"user1"}
        assert len(noted) <= 2 < len(refusals)
