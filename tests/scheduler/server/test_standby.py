"""Two real schedulers on one PostgreSQL. tests/benchmarks/test_failover.py has the faults."""

import json
import signal
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import until
from scraping import Scrape, get
from standby_harness import SchedulerPair

from yarn_gpu.protocol.rpc.endpoint import open_channel, read_endpoint
from yarn_gpu.protocol.rpc.status import reason_in
from yarn_gpu.v1.api_pb2 import GetJobRequest, ListNodesRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub

pytestmark = pytest.mark.slow
CHECKS = ("database", "standby")


@pytest.fixture
def pair(tmp_path, postgres):
    with SchedulerPair(tmp_path / "home", postgres) as pair:
        yield pair


def scrape(scheduler):
    return Scrape(get(scheduler.metrics_port)[1])


def doctor(pair, scheduler):
    done = pair.run("doctor", "--json", "--config", scheduler.config_file, code=None)
    findings = json.loads(done.stdout)["findings"]
    return [(one["result"], one["message"]) for one in findings if one["check"] in CHECKS]


def test_a_standby_says_what_it_is_and_takes_over_with_its_own_queues(pair):
    active, standby = pair.start().settled()
    assert get(active.metrics_port, "/health")[0] == 200
    status, text = get(standby.metrics_port, "/health")
    assert (status, json.loads(text)["active"]) == (503, active.address)
    status, page = get(standby.dashboard_port, '/jobs/7?a="<b>')
    assert status == 503
    assert f'href="http://127.0.0.1:{active.dashboard_port}/jobs/7?a=' in page
    assert "<b>" not in page
    with open_channel(replace(pair.endpoint, address=standby.address)) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.NOT_SERVING
        refusal = SchedulerServiceStub(channel).ListNodes.future(ListNodesRequest())
        assert refusal.code() == grpc.StatusCode.UNAVAILABLE
        assert reason_in(refusal.trailing_metadata()) == "STANDBY"
        assert active.address in refusal.details()
    seen = scrape(standby)
    assert (seen("active"), seen("database_up"), seen("blocked")) == (0, 1, None)
    until(lambda: scrape(active)("standbys") == 1)
    public = standby.state_dir / "public-client.yaml"
    until(lambda: public.exists() and read_endpoint(public) == replace(pair.endpoint, token=""))

    standby.configure(queues={"default": {}, "vision": {}})
    standby.process.send_signal(signal.SIGHUP)
    until(lambda: scrape(active)("differing_settings") == 1)
    database, ready, differing = doctor(pair, active)
    assert "PostgreSQL" in database[1]
    assert ready[0] == "OK"
    assert f"Standing by: {standby.address}" in ready[1]
    assert differing[0] == "WARNING"
    assert "this file has: queues." in differing[1]

    assert active.stop() == 0
    assert pair.client.submit(pair.job_file("true", queue="vision")).spec.queue == "vision"
    assert get(standby.dashboard_port, "/")[0] == 200
    until(lambda: scrape(standby)("standbys") == 0)
    assert active.address in read_endpoint(public).addresses


def test_a_lone_scheduler_waits_for_its_database_and_outlasts_it(pair, postgres, gate):
    only = pair.schedulers[0]
    only.configure(state_lease="3s")
    postgres.stop()
    only.start()
    until(lambda: only.health().get("database_up") is False)
    postgres.start()
    until((only.state_dir / "client.yaml").exists)
    (pair.home / "client.yaml").symlink_to(only.state_dir / "client.yaml")
    job = pair.gated(gate)
    pair.until_printed(job, "up")

    postgres.stop()
    until(lambda: only.health().get("role") == "standby")
    only.process.send_signal(signal.SIGHUP)
    assert scrape(only)("database_up") == 0
    assert [result for result, _ in doctor(pair, only)] == ["FAILED", "UNKNOWN"]
    postgres.start()
    gate.touch()
    assert len(pair.client.wait(job, check=True).attempts) == 1
    assert "no standby is ready" in doctor(pair, only)[1][1]


def test_a_standby_that_could_not_take_over_exits_and_says_why(pair, postgres):
    first, second = pair.schedulers
    first.start()
    until((first.state_dir / "client.yaml").exists)
    second.configure(job_root="elsewhere")
    second.start()
    assert second.process.wait(120) == 2
    assert "`job_root` is not that of the active scheduler" in second.log.read_text()
    assert first.health()["standbys"] == []

    second.configure(state_url=pair.url.replace("@", "wrong@"))
    second.start()
    assert second.process.wait(120) == 1
    assert "authentication failed" in second.log.read_text()

    second.configure()
    second.start()
    pair.settled()
    # This is what a newer release does once it has the lease.
    postgres.sql("UPDATE yarn_gpu.store SET format = format + 1", pair.url)
    assert second.process.wait(120) == 1
    assert "from a newer yarn-gpu" in second.log.read_text()


def test_a_scheduler_that_is_told_to_stop_while_cut_off_does_not_come_back(pair):
    only = pair.schedulers[0]
    only.start()
    until((only.state_dir / "client.yaml").exists)
    only.relay.stall()
    with open_channel(endpoint := read_endpoint(only.state_dir / "client.yaml")) as channel:
        # This call makes its event loop wait for the database.
        with pytest.raises(grpc.RpcError):
            SchedulerServiceStub(channel).GetJob(
                GetJobRequest(job_id="1"), metadata=endpoint.metadata, timeout=0.3
            )
        assert only.stop() == 0


def test_a_restore_repeats_what_each_scheduler_acknowledged_and_only_once(pair, tmp_path):
    first, second = pair.start().settled()
    for node in ("simulated-1", "simulated-2"):
        pair.run("drain", node, "--reason", "so that the jobs wait")
    cancelled, resumed = (pair.submit("true") for _ in range(2))
    pair.run("backup", "--config", first.config_file, backup := tmp_path / "backup")
    pair.client.cancel(cancelled)
    pair.client.suspend(resumed)
    assert (second.stop(), first.stop()) == (0, 0)
    pair.run("restore", "--config", second.config_file, backup)

    second.start()
    until(lambda: second.health().get("role") == "active")
    assert pair.status(cancelled)["state"] == "PENDING"
    first.start()
    pair.until_state(cancelled, "CANCELLED")
    pair.until_state(resumed, "SUSPENDED")
    pair.client.resume(resumed)
    pair.settled()
    assert second.stop() == 0
    assert pair.status(resumed)["state"] == "PENDING"
