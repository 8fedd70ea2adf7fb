"""Every call in every .proto file, made by those who must not make it."""

import contextlib
import importlib
import pkgutil
from dataclasses import replace

import grpc
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from people import Person, audited, with_token

from yarn_gpu import v1
from yarn_gpu.protocol.credentials import read_master_credentials, read_worker_credentials
from yarn_gpu.protocol.rpc.endpoint import open_channel
from yarn_gpu_scheduler.access.rules import JOB_FIELDS, RULES, Who

FILES = [
    importlib.import_module(f"{v1.__name__}.{module.name}")
    for module in pkgutil.iter_modules(v1.__path__)
    if module.name.endswith("_pb2")
]
METHODS = {
    f"/{service.full_name}/{method.name}": method
    for file in (*FILES, health_pb2, reflection_pb2)
    for service in file.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
WORKERS = [path for path in METHODS if ".GangService/" in path]
MASTERS = [path for path in METHODS if ".AllocationService/" in path]
# gRPC declares this one, but its Python package does not serve it.
UNSERVED = ["/grpc.health.v1.Health/List"]
PUBLIC = [path for path in METHODS if path not in WORKERS + MASTERS + UNSERVED]
# Written out, so that loosening a rule takes a change here too.
OPERATORS_ONLY = {"DrainNode", "UndrainNode", "CreateToken"}


def code(endpoint, path, **fields):
    """Of one request, sent as a stream, which suits a method of any kind."""
    request = b""
    if fields:
        request = message_factory.GetMessageClass(METHODS[path].input_type)(**fields)
        request = request.SerializeToString()
    with open_channel(endpoint) as channel:
        call = channel.stream_stream(path)(iter([request]), metadata=endpoint.metadata, timeout=30)
        with contextlib.suppress(grpc.RpcError):
            if next(call, None) is not None:
                return "OK"
        return call.code().name


def job_fields(path):
    """Found by their look, so that one which the guard does not know fails the test."""
    return [field.name for field in METHODS[path].input_type.fields if "job" in field.name]


def containers_of(cluster, job):
    """The endpoints that the job's master and its worker call."""
    cluster.until_printed(job, "up")
    folder = cluster.state_dir / f"containers/local-{job}-1"
    worker = read_worker_credentials(folder).master_at(cluster.master_address(job))
    return read_master_credentials(folder).scheduler, worker


def test_the_table_has_every_call_and_no_other():
    assert set(RULES) == set(PUBLIC + MASTERS)
    assert {path for path in RULES if RULES[path].who is Who.MASTER} == set(MASTERS)
    assert {field for path in PUBLIC for field in job_fields(path)} == set(JOB_FIELDS)
    # The guard does not look inside a stream of requests.
    assert not [path for path in PUBLIC if METHODS[path].client_streaming and job_fields(path)]


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["token", "kerberos"])
def test_no_call_passes_without_credentials_or_as_the_wrong_user(proof, request, gate, monkeypatch):
    if proof == "token":
        cluster = request.getfixturevalue("shared")
        owner, other = with_token(cluster, "owner"), with_token(cluster, "other")
    else:
        cluster, realm = map(request.getfixturevalue, ("kerberized", "realm"))
        owner, other = Person(cluster, realm.kinit("owner")), Person(cluster, {})
        for variable, value in realm.kinit("other").items():
            monkeypatch.setenv(variable, value)
    job = owner.gated(gate, checkpoint={})
    master, worker = containers_of(cluster, job)
    nobody = replace(cluster.endpoint, token="")

    for path in PUBLIC:
        for token in ("", "wrong", master.token, worker.token):
            assert code(replace(nobody, token=token), path) == "UNAUTHENTICATED", path
        operators_only = METHODS[path].name in OPERATORS_ONLY
        assert (code(other.endpoint, path) == "PERMISSION_DENIED") == operators_only, path
        for field in job_fields(path):
            for name in (job, job.partition("-")[0]):
                assert code(other.endpoint, path, **{field: name}) == "PERMISSION_DENIED", path
            assert audited(cluster, action=METHODS[path].name, caller="other", **{field: job})
    at_master = {"address": worker.address, "certificate": worker.certificate}
    for path in MASTERS + WORKERS:
        stranger = worker if path in MASTERS else master
        for caller in (nobody, other.endpoint, cluster.endpoint, stranger):
            there = (
                at_master if path in WORKERS else {key: getattr(nobody, key) for key in at_master}
            )
            assert code(replace(caller, **there), path) == "UNAUTHENTICATED", path
    assert code(cluster.endpoint, "/yarn_gpu.v1.SchedulerService/Unheard") == "UNIMPLEMENTED"

    assert cluster.status(job)["state"] == "RUNNING"
    assert job not in [each.id for each in other.client.list_jobs()]
    gate.touch()
    owner.run("wait", job)
