"""The guard, in front of a server that the test starts, and the audit log."""

import asyncio
import json
import stat

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from yarn_gpu.protocol.rpc.server import guarded_server, listen
from yarn_gpu_scheduler.access import audit as audit_module
from yarn_gpu_scheduler.access.audit import Audit
from yarn_gpu_scheduler.access.authentication import Authenticator, Caller
from yarn_gpu_scheduler.access.call_rates import CallRates
from yarn_gpu_scheduler.access.guard import Guard
from yarn_gpu_scheduler.access.rules import RULES
from yarn_gpu_scheduler.config.file import Access
from yarn_gpu_scheduler.state.files import FolderFiles
from yarn_gpu_scheduler.state.identity import Identity


def test_a_call_that_is_served_but_has_no_rule_is_refused_even_to_the_operator(
    tmp_path, monkeypatch
):
    identity = Identity.load(tmp_path / "identity.json")
    authenticator = Authenticator(Access(), tmp_path, identity, FolderFiles(tmp_path))
    audit = Audit(tmp_path / "audit")

    async def check():
        server = guarded_server(
            Guard(
                authenticator,
                audit,
                check_active=bool,
                references=None,
                is_master=None,
                max_streams=1,
                rates=CallRates(1),
            )
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        address = listen(server, "127.0.0.1:0", None)
        await server.start()
        try:
            async with grpc.aio.insecure_channel(address) as channel:
                metadata = [("authorization", f"Bearer {identity.client_token}")]
                call = health_pb2_grpc.HealthStub(channel).Check
                return await call(health_pb2.HealthCheckRequest(), metadata=metadata).code()
        finally:
            await server.stop(0)

    assert asyncio.run(check()).name == "OK"
    monkeypatch.delitem(RULES, "/grpc.health.v1.Health/Check")
    assert asyncio.run(check()).name == "UNIMPLEMENTED"


@pytest.fixture
def audit(tmp_path):
    return Audit(tmp_path / "audit.log")


def entries(tmp_path):
    return [json.loads(line) for line in (tmp_path / "audit.log").read_text().splitlines()]


def test_a_flood_of_refusals_is_counted_and_hides_nobody_else(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_module.time, "monotonic", lambda: now_s)
    now_s, most = 0, audit_module.MAX_REFUSALS_PER_MINUTE
    for _ in range(most + 50):
        audit.record("/s/CancelJob", None, "peer", "UNAUTHENTICATED", {})
    audit.record("/s/CancelJob", Caller("other", False), "peer", "NOT_OWNER", {})
    now_s = 60
    audit.record("/s/CancelJob", None, "peer", "UNAUTHENTICATED", {})
    *flood, other, later = entries(tmp_path)
    assert (len(flood), other["caller"], later["refusals_left_out"]) == (most, "other", 50)


def test_the_audit_log_can_be_rotated_and_a_user_cannot_forge_a_line(audit, tmp_path):
    (tmp_path / "audit.log").rename(tmp_path / "audit.log.1")
    audit.record("/s/DrainNode", None, "peer", "OK", {"reason": 'x"}\n{"caller": "admin'})
    assert [entry["caller"] for entry in entries(tmp_path)] == [None]
    assert stat.S_IMODE((tmp_path / "audit.log").stat().st_mode) == 0o600


def test_an_entry_that_cannot_be_written_goes_to_the_schedulers_log(audit, tmp_path, caplog):
    (tmp_path / "audit.log").unlink()
    (tmp_path / "audit.log").mkdir()
    audit.record("/s/CancelJob", Caller("admin", True), "peer", "OK", {"job_id": "1-bcdfg"})
    assert "1-bcdfg" in caplog.text
