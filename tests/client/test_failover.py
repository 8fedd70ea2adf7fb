"""A client of two schedulers, which here share one set of jobs as they would a database."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from fake_scheduler import TOKEN, FakeScheduler, make_job
from google.rpc import error_details_pb2, status_pb2
from harness import until

from yarn_gpu import AsyncClient, Client
from yarn_gpu.client import discovery, router, transport
from yarn_gpu.errors import BadInputError, UnreachableError
from yarn_gpu.protocol.rpc.endpoint import (
    Endpoint,
    join_endpoints,
    read_endpoint,
    write_endpoint,
)
from yarn_gpu.v1 import api_pb2, api_pb2_grpc

PEM = "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n"


def abort(context, code, reason, message):
    status = status_pb2.Status()
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason))
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(code, message)


class Member(grpc.ServerInterceptor):
    """One address of the shared scheduler. It starts as a standby."""

    def __init__(self, shared):
        self.is_active, self.refused = False, 0
        self._server = grpc.server(ThreadPoolExecutor(8), interceptors=[self])
        api_pb2_grpc.add_SchedulerServiceServicer_to_server(shared, self._server)
        self._port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # Once it is frozen, it accepts connections and bytes but answers nothing.
        self.is_frozen = False
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def intercept_service(self, continuation, details):
        if self.is_active:
            return continuation(details)
        self.refused += 1
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, _requests, context):
        abort(context, grpc.StatusCode.UNAVAILABLE, "STANDBY", "It is a standby.")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                outer = self._listener.accept()[0]
                inner = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [outer, inner]
                for ends in ((outer, inner), (inner, outer)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.is_frozen:
                    target.sendall(data)

    def freeze(self):
        self.is_frozen = True

    def kill(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._server.stop(None).wait()


class Shared(FakeScheduler):
    """It runs one of `hooks` after a submit or a delete has had its effect, before it answers."""

    def __init__(self):
        super().__init__()
        self.hooks, self.pieces = [], [b"one", b"two", b"three"]

    def _run_hook(self):
        if self.hooks:
            self.hooks.pop()()

    def SubmitJob(self, request, context):
        response = super().SubmitJob(request, context)
        self._run_hook()
        return response

    def DeleteJob(self, request, context):
        if self.jobs.pop(request.job_id, None):
            self._run_hook()
            return api_pb2.DeleteJobResponse()
        return abort(context, grpc.StatusCode.NOT_FOUND, "JOB_NOT_FOUND", "There is no such job.")

    def DownloadCheckpoint(self, request, context):
        yield api_pb2.DownloadCheckpointResponse(checkpoint={"name": "step-1"})
        for number, data in enumerate(self.pieces):
            yield api_pb2.DownloadCheckpointResponse(data=data)
            while not number and request.name == "last" and context.is_active():
                self._pause()


class Pair:
    def __init__(self):
        self.shared = Shared()
        self.first, self.second = Member(self.shared), Member(self.shared)
        self.first.is_active = True
        self.endpoint = Endpoint(f"{self.first.address}, {self.second.address}", TOKEN)

    def fail_over(self, how):
        # A server cannot be stopped from one of its own calls.
        self.first.freeze()
        if how == "kill":
            threading.Thread(target=self.first.kill).start()
        self.second.is_active = True


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(router, "_WATCH_S", 0.05)
    monkeypatch.setattr(transport, "_STANDBY_PAUSE_S", 0.01)
    # No test may pass by waiting for a timeout.
    monkeypatch.setattr(transport, "_HEALTH_CHECK_TIMEOUT_S", 3600)
    made = Pair()
    made.shared.put(make_job())
    yield made
    made.first.kill()
    made.second.kill()
    made.shared.stop()


each_fault = pytest.mark.parametrize("how", ["kill", "freeze"])


@each_fault
def test_a_new_client_passes_over_a_first_address_that_has_failed(pair, how):
    pair.fail_over(how)
    with Client(pair.endpoint) as client:
        assert client.get_job("1") == make_job()
    assert asyncio.run(AsyncClient(pair.endpoint).get_job("1")) == make_job()


@each_fault
def test_a_call_waits_for_the_standby_to_take_over(pair, how, monkeypatch):
    monkeypatch.setattr(transport, "_RETRY_S", 0)
    getattr(pair.first, how)()
    with Client(pair.endpoint) as client, ThreadPoolExecutor() as pool:
        asked = pool.submit(client.get_job, "1")
        until(lambda: pair.second.refused > 1)
        pair.second.is_active = True
        assert asked.result(30) == make_job()


def test_a_call_waits_for_a_standby_that_answers_nothing_while_it_takes_over(pair, monkeypatch):
    monkeypatch.setattr(transport, "_LOADING_S", 3600)
    monkeypatch.setattr(transport, "_RETRY_S", 0)
    pair.first.freeze()
    rounds, find_active = [], router.Router.find_active

    def counted(self, _timeout_s):
        rounds.append(None)
        if len(rounds) == 3:
            pair.shared.start()
        find_active(self, 0.05 if len(rounds) < 3 else 30)

    monkeypatch.setattr(router.Router, "find_active", counted)
    pair.shared.stop()
    with Client(Endpoint(f"{pair.first.address},{pair.shared.address}", TOKEN)) as client:
        assert client.get_job("1") == make_job()


@each_fault
def test_following_and_waiting_lose_and_repeat_nothing(pair, how):
    pair.shared.say("before")
    with Client(pair.endpoint) as client, ThreadPoolExecutor() as pool:
        waiting, lines = pool.submit(client.wait, "1"), client.lines("1", follow=True)
        assert next(lines).text == "before"
        pair.shared.wait_for_watcher()
        pair.fail_over(how)
        pair.shared.say("after")
        pair.shared.put(make_job(state="SUCCEEDED"))
        assert [line.text for line in lines] == ["after"]
        assert waiting.result(30) == make_job(state="SUCCEEDED")


@each_fault
def test_a_submit_that_was_committed_but_not_answered_makes_one_job(pair, how):
    pair.shared.jobs.clear()
    pair.shared.hooks.append(lambda: pair.fail_over(how))
    with Client(pair.endpoint) as client:
        assert client.submit_message({"shell": "true"}).id == "1-abcd"
    assert (len(pair.shared.submits), len(pair.shared.jobs)) == (2, 1)


def test_a_delete_that_was_not_answered_succeeds(pair):
    pair.shared.hooks.append(lambda: pair.fail_over("freeze"))
    with Client(pair.endpoint) as client:
        client.delete("1")
    assert not pair.shared.jobs


@each_fault
def test_a_download_goes_on_where_it_broke(pair, how):
    with Client(pair.endpoint) as client:
        _, pieces = client.download_checkpoint("1", "last")
        assert next(pieces) == b"one"
        pair.fail_over(how)
        assert list(pieces) == [b"two", b"three"]


def test_a_download_that_has_changed_meanwhile_is_not_spliced(pair):
    with Client(pair.endpoint) as client:
        _, pieces = client.download_checkpoint("1", "last")
        next(pieces)
        pair.shared.pieces = [b"another", b"file"]
        pair.fail_over("kill")
        with pytest.raises(UnreachableError, match="has changed since"):
            next(pieces)


def test_a_slow_scheduler_keeps_its_calls_while_the_other_is_a_standby(pair):
    with Client(pair.endpoint) as client:
        pair.shared.hooks.append(lambda: until(lambda: pair.second.refused > 3))
        client.submit_message({"shell": "true"})
    assert len(pair.shared.submits) == 1


def test_the_error_says_what_each_address_said(pair):
    pair.first.kill()
    with Client(pair.endpoint, reconnect_s=0) as client, pytest.raises(UnreachableError) as error:
        client.get_job("1")
    assert str(error.value).splitlines() == [
        "Cannot reach an active scheduler:",
        f"  {pair.first.address}: nothing is listening there",
        f"  {pair.second.address}: It is a standby",
    ]


def test_the_address_of_a_standby_alone_is_not_waited_for(pair, monkeypatch):
    monkeypatch.setattr(transport, "_RETRY_S", 0)
    client = Client(Endpoint(pair.second.address, TOKEN))
    with client, pytest.raises(UnreachableError, match="is a standby"):
        client.get_job("1")
    assert pair.second.refused == 1


@pytest.mark.parametrize(
    "text",
    [
        "address: a:1,b:2\nprincipal: s/a@R,s/b@R",
        "address: ' a:1 , b:2, '\nprincipal: s/a@R, s/b@R",
        "address: ['a:1', 'b:2']\nprincipal: [s/a@R, s/b@R]",
    ],
)
def test_each_address_has_its_own_principal(tmp_path, text):
    (tmp_path / "client.yaml").write_text(text)
    assert read_endpoint(tmp_path / "client.yaml").each() == (
        Endpoint("a:1", principal="s/a@R"),
        Endpoint("b:2", principal="s/b@R"),
    )


def test_principals_that_do_not_match_the_addresses_are_refused():
    with pytest.raises(BadInputError, match="2 Kerberos principals for the 3 addresses"):
        Endpoint("a:1,b:2,c:3", principal="s/a@R,s/b@R").each()


def test_joined_endpoints_trust_every_certificate_once():
    one, two = PEM.format("QQ=="), PEM.format("Qg==")
    singles = [
        Endpoint(f"{host}:1", "t", pem) for host, pem in zip("abc", (one, two, one), strict=True)
    ]
    assert join_endpoints(singles) == Endpoint("a:1,b:1,c:1", "t", one + two)


def test_a_stored_token_goes_only_to_stored_addresses(home, monkeypatch):
    home.mkdir(exist_ok=True)
    write_endpoint(home / "client.yaml", Endpoint("a:1,b:2", "stored"))
    for named, address in (("b:2 , a:1", "b:2,a:1"), ("b:2", "b:2")):
        monkeypatch.setenv("YARN_GPU_ADDRESS", named)
        assert discovery.locate().endpoint == Endpoint(address, "stored")
    for named, problem in (
        ("a:1,c:3", "no token"),
        ("a:1,b", "'b' is not"),
        ("a,b:2", "'a' is not"),
    ):
        monkeypatch.setenv("YARN_GPU_ADDRESS", named)
        with pytest.raises(BadInputError, match=problem):
            discovery.locate()
