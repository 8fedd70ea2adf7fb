import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_scheduler import make_job
from harness import until

from yarn_gpu.client import Client, discovery, transport
from yarn_gpu.errors import UnreachableError
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1.api_pb2 import GetJobRequest, WatchJobRequest
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub


def test_wait_lasts_through_a_restart(scheduler):
    scheduler.put(make_job())
    lost = threading.Event()
    with ThreadPoolExecutor() as pool, Client(scheduler.endpoint, on_lost=lost.set) as client:
        waiting = pool.submit(client.wait, "1")
        scheduler.wait_for_watcher()
        scheduler.stop()
        assert lost.wait(30)
        scheduler.put(make_job(state="SUCCEEDED"))
        scheduler.start()
        assert waiting.result(30) == make_job(state="SUCCEEDED")


def test_reconnecting_is_bounded(scheduler):
    scheduler.put(make_job())
    with Client(scheduler.endpoint, reconnect_s=0.3) as client:
        changes = client.watch("1")
        next(changes)
        scheduler.stop()
        with pytest.raises(UnreachableError, match="nothing is listening"):
            next(changes)


def test_a_scheduler_that_has_gone_is_restarted(scheduler, monkeypatch):
    monkeypatch.setattr(transport, "_RESTART_AFTER_S", 0)
    scheduler.put(make_job())
    monkeypatch.setattr(discovery, "existing_endpoint", lambda *_, **__: scheduler.endpoint)
    monkeypatch.setattr(discovery, "restart_personal", scheduler.start)
    with Client(local=True) as client:
        scheduler.stop()
        changes = client.watch("1")
        assert next(changes) == make_job()
        scheduler.stop()
        scheduler.put(make_job(state="SUCCEEDED"))
        assert list(changes) == [make_job(state="SUCCEEDED")]


def test_a_reopened_stream_repeats_nothing(scheduler, monkeypatch):
    monkeypatch.setattr(transport, "_REOPEN_STREAM_S", 0.2)
    scheduler.put(make_job())
    with ThreadPoolExecutor() as pool, Client(scheduler.endpoint) as client:
        changes = client.watch("1")
        assert next(changes) == make_job()
        later = pool.submit(list, changes)
        until(lambda: scheduler.watchers > 2)
        scheduler.put(make_job(state="SUCCEEDED"))
        assert later.result(30) == [make_job(state="SUCCEEDED")]


def test_a_server_that_never_answers_is_unreachable(monkeypatch):
    monkeypatch.setattr(transport, "_HEALTH_CHECK_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = Endpoint(f"127.0.0.1:{silent.getsockname()[1]}", "token")
        with Client(endpoint) as client, pytest.raises(UnreachableError, match="did not answer"):
            client.get_job("1")


def test_any_rpc_can_be_made_with_unary_or_stream(scheduler):
    scheduler.put(job := make_job(state="SUCCEEDED"))
    with Client(scheduler.endpoint) as client:
        stub = client.stub(SchedulerServiceStub)
        assert client.unary(stub.GetJob, GetJobRequest(job_id="1")).job == job
        assert next(client.stream(stub.WatchJob, WatchJobRequest(job_id=job.id))).job == job
