"""The scheduler's gRPC surface."""

import contextlib
import stat
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status
from harness import LocalCluster

from yarn_gpu import JobSpec, ResourceRequest
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.credentials import read_master_credentials, read_worker_credentials
from yarn_gpu.protocol.rpc.endpoint import Endpoint, open_channel
from yarn_gpu.v1 import api_pb2, api_pb2_grpc, job_pb2, master_pb2, spec_pb2, worker_pb2
from yarn_gpu_scheduler.config.loading import load_config


def methods(module):
    services = module.DESCRIPTOR.services_by_name.values()
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def code(endpoint, method):
    """Of a call with one empty request, which suits a method of any kind."""
    with open_channel(endpoint) as channel:
        call = channel.stream_stream(method)(iter([b""]), metadata=endpoint.metadata, timeout=60)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code()


def test_each_token_opens_only_its_own_door(cluster, gate):
    doors = []
    for job in [cluster.gated(gate) for _ in range(2)]:
        cluster.until_printed(job, "up")
        folder = cluster.state_dir / f"containers/local-{job}-1"
        assert stat.S_IMODE((folder / "master.json").stat().st_mode) == 0o600
        worker = read_worker_credentials(folder).master_at(cluster.master_address(job))
        doors.append((read_master_credentials(folder).scheduler, worker))
    (as_master, as_worker), (other_master, other_worker) = doors
    forged = f"{other_master.token.partition('.')[0]}.{as_master.token.partition('.')[2]}"
    tokens = {"", "wrong", forged, cluster.endpoint.token, as_master.token, as_worker.token}
    extras = [
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ]
    for endpoint, calls in [
        (cluster.endpoint, methods(api_pb2) + extras),
        (as_master, methods(master_pb2)),
        (other_worker, methods(worker_pb2)),
    ]:
        for token in tokens - {endpoint.token}:
            for method in calls:
                assert code(replace(endpoint, token=token), method).name == "UNAUTHENTICATED"
    get_task, claim = methods(worker_pb2)[0], methods(master_pb2)[0]
    assert code(as_worker, get_task).name == "OK"
    assert code(replace(as_worker, certificate=""), get_task).name == "UNAVAILABLE"
    assert code(as_master, claim).name == "FAILED_PRECONDITION"
    cluster.cancel_all()
    assert code(as_master, claim).name == "UNAUTHENTICATED"


@pytest.mark.slow
def test_beyond_loopback_there_is_only_tls(tmp_path):
    with LocalCluster(tmp_path / "home", listen="0.0.0.0:0", advertise="127.0.0.1") as cluster:
        cluster.succeeds(cluster.submit("true"))
        plain = Endpoint(cluster.endpoint.address, cluster.endpoint.token)
        assert code(plain, methods(api_pb2)[-1]).name == "UNAVAILABLE"
        before = cluster.endpoint
        cluster.kill()
        cluster.start()
        assert cluster.endpoint == before


def test_health_and_reflection(cluster):
    class WithToken(grpc.StreamStreamClientInterceptor):
        def intercept_stream_stream(self, continuation, details, requests):
            return continuation(details._replace(metadata=cluster.endpoint.metadata), requests)

    with open_channel(cluster.endpoint) as channel:
        request = health_pb2.HealthCheckRequest(service="yarn_gpu.v1.SchedulerService")
        reply = health_pb2_grpc.HealthStub(channel).Check(
            request, metadata=cluster.endpoint.metadata
        )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithToken()))
        assert "yarn_gpu.v1.SchedulerService" in database.get_services()
        assert database.FindFileContainingSymbol("yarn_gpu.v1.Job").name == "yarn_gpu/v1/job.proto"


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"spec": spec_pb2.JobSpec()}, "INVALID_ARGUMENT", "BAD_INPUT"),
        ({"spec": {"shell": "true", "queue": "nope"}}, "NOT_FOUND", "QUEUE_NOT_FOUND"),
        ({"spec": {"shell": "true", "secrets": ["A"]}}, "INVALID_ARGUMENT", "SECRET_MISSING"),
        ({"spec": {"shell": "true"}, "snapshot_id": "../lock"}, "NOT_FOUND", "SNAPSHOT_NOT_FOUND"),
        (
            {"spec": {"shell": "true", "resources": {"gpus": 5}}},
            "FAILED_PRECONDITION",
            "NEVER_FITS",
        ),
    ],
)
def test_a_refusal_has_a_standard_code_and_a_stable_reason(cluster, fields, status, reason):
    before = len(list(cluster.client.list_jobs()))
    with open_channel(cluster.endpoint) as channel, pytest.raises(grpc.RpcError) as refusal:
        api_pb2_grpc.SchedulerServiceStub(channel).SubmitJob(
            api_pb2.SubmitJobRequest(**fields), metadata=cluster.endpoint.metadata
        )
    assert refusal.value.code().name == status
    assert reason.encode() in rpc_status.from_call(refusal.value).details[0].value
    assert len(list(cluster.client.list_jobs())) == before


def test_a_repeated_request_gives_the_same_job_and_lists_page(cluster, gate):
    cluster.gated(gate, workers=2, resources={"gpus": 4})
    spec = JobSpec(command="true", resources=ResourceRequest(gpus=1)).to_proto()
    ids = [cluster.client.submit_message(spec, request_id=f"key-{n % 5}").id for n in range(10)]
    assert ids[:5] == ids[5:]
    pending = cluster.client.list_jobs([job_pb2.JOB_STATE_PENDING], page_size=2)
    assert [job.id for job in pending] == ids[:4:-1]
    assert cluster.client.get_job(ids[0].partition("-")[0]).id == ids[0]


def test_a_second_scheduler_on_the_same_state_refuses_to_start(cluster):
    done = cluster.run("serve", "--config", cluster.home / "scheduler.yaml", code=1)
    assert f"pid {cluster.scheduler.pid}" in done.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("state_dir: s\nbackend: local\npolcy: fifo", r"yaml:3.*did you mean 'policy'"),
        ("state_dir: s\njob_root: /x", "listen: is required on YARN"),
        ("state_dir: s\nbackend: local\nlisten: nowhere", "yaml:3.*HOST:PORT"),
        ("state_dir: s\nbackend: local\nlocal: {gpus: 2}", "simulated_gpus: true"),
    ],
)
def test_a_bad_configuration_names_the_line_and_the_fix(tmp_path, text, said):
    (tmp_path / "scheduler.yaml").write_text(text)
    with pytest.raises(YarnGpuError, match=said):
        load_config(tmp_path / "scheduler.yaml")
