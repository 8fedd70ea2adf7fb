"""A worker that is up before its master. The Hadoop tests run this against skein's real store."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from yarn_gpu.containers.assignments import encode, wait_for_assignment
from yarn_gpu.containers.interface import Assignment
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.containers.skein_store import SkeinStore
from yarn_gpu.protocol import leases
from yarn_gpu_scheduler.backends.yarn.driver_process import new_security

wire = skein.proto.skein_pb2_grpc
OWN, OTHER = (Assignment(0, "1-bcdfg", worker, "n1:1", 8) for worker in (1, 10))


def assignment(earlier=0):
    async def wait():
        async with contextlib.aclosing(SkeinStore()) as store:
            return await wait_for_assignment(store.read, earlier)

    return asyncio.run(wait())


class Store(wire.AppMasterServicer):
    """Its master writes only after the third call."""

    calls = 0

    def GetRange(self, request, _context):
        self.calls += 1
        values = {"node0_1": encode(OWN), "node0_10": encode(OTHER), "node0_3": encode(None)}
        found = [
            skein.proto.KeyValue(key=key, value=value)
            for key, value in values.items()
            if request.start <= key < request.end and self.calls > 3
        ]
        return skein.proto.GetRangeResponse(result=found)


@pytest.fixture
def server(tmp_path, monkeypatch):
    keys = new_security()
    (tmp_path / ".skein.crt").write_bytes(keys.cert_bytes)
    (tmp_path / ".skein.pem").write_bytes(keys.key_bytes)
    server = grpc.server(ThreadPoolExecutor(1))
    wire.add_AppMasterServicer_to_server(Store(), server)
    pair = (keys.key_bytes, keys.cert_bytes)
    credentials = grpc.ssl_server_credentials([pair], keys.cert_bytes, require_client_auth=True)
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKEIN_APPMASTER_ADDRESS", f"127.0.0.1:{port}")
    monkeypatch.setenv("SKEIN_CONTAINER_ID", "node0_1")
    yield server
    server.stop(0).wait()


def test_it_waits_for_its_own_assignment_and_ignores_a_proxy(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert assignment() == OWN


def test_it_gives_up_on_a_master_that_never_writes(server, monkeypatch):
    monkeypatch.setenv("SKEIN_CONTAINER_ID", "node0_2")
    monkeypatch.setattr(leases, "CLAIM_S", 0.3)
    with pytest.raises(TimeoutError):
        assignment()


def test_it_never_takes_the_same_assignment_twice(server, monkeypatch):
    monkeypatch.setattr("yarn_gpu.containers.assignments.NEXT_JOB_S", 0.3)
    with pytest.raises(TimeoutError):
        assignment(earlier=1)


def test_it_can_be_told_to_exit(server, monkeypatch):
    monkeypatch.setenv("SKEIN_CONTAINER_ID", "node0_3")
    assert assignment() is None


def test_it_gives_up_on_a_master_out_of_reach(server, monkeypatch):
    server.stop(0).wait()
    monkeypatch.setattr("yarn_gpu.containers.skein_store._CALL_S", 0.2)
    with pytest.raises(TimeoutError):
        assignment()
