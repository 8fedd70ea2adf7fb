"""The API's limits, and clients that stop reading."""

import asyncio
import os
import tempfile

import grpc
import psutil
import pytest
from harness import GATED, LocalCluster, until
from people import refused, with_token

from yarn_gpu.protocol.rpc.endpoint import MAX_MESSAGE_BYTES
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.log_files import Line, encode_line
from yarn_gpu.v1 import api_pb2 as api
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu.v1.token_pb2 import RevokeTokenRequest
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub
from yarn_gpu_scheduler.api import logs as logs_module
from yarn_gpu_scheduler.core.model.gangs import Group, slots_on
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.state import spool as spool_module
from yarn_gpu_scheduler.state.spool import Spool

MIB = 1 << 20
STREAMS = 6
SLEEP = {"shell": "sleep 600"}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    access = {"max_jobs_per_user": 2, "max_uploads_per_user": "3MiB"}
    access["max_streams_per_user"] = STREAMS
    home = tmp_path_factory.mktemp("limited") / "home"
    with LocalCluster(home, listen="127.0.0.1:0", access=access) as cluster:
        yield cluster


def upload(client, size):
    with tempfile.TemporaryFile() as archive:
        archive.write(os.urandom(size))
        return client.upload_snapshot(archive)


def test_one_users_jobs_are_limited_and_nobody_elses(limited):
    user, other = with_token(limited, "user1").client, with_token(limited, "user2").client
    first, second = (user.submit_message(SLEEP, request_id=key).id for key in "ab")
    with refused("TOO_MANY_JOBS", "limit is 2"):
        user.submit_message(SLEEP)
    assert user.submit_message(SLEEP, request_id="b").id == second
    other.submit_message(SLEEP)
    user.cancel(first)
    user.wait(first)
    user.submit_message(SLEEP)
    with refused("TOO_MANY_JOBS"):
        user.resume(first)
    limited.cancel_all()


def test_a_request_that_is_too_large_is_refused_with_its_limit(limited):
    with refused("MESSAGE_TOO_LARGE", "16MiB"):
        limited.client.submit_message({"shell": "x" * MAX_MESSAGE_BYTES})
    with refused("BAD_INPUT", "limit"):
        limited.client.submit_message({"shell": "x" * MIB})
    with refused("BAD_INPUT", "limit is 65536"):
        limited.client.submit_message({"shell": "true", "workers": 4096, "ranks_per_worker": 1024})
    # A client in another language has no limit of its own.
    with grpc.insecure_channel(limited.endpoint.address) as channel:
        request = api.SubmitJobRequest(spec={"shell": "x" * MAX_MESSAGE_BYTES})
        call = SchedulerServiceStub(channel).SubmitJob
        error = call.future(request, metadata=limited.endpoint.metadata).exception(30)
    assert error.code().name == "RESOURCE_EXHAUSTED"


def test_one_users_uploads_are_limited_and_a_refused_one_leaves_nothing(limited):
    user, other = with_token(limited, "user3").client, with_token(limited, "user4").client
    kept = {upload(user, 2 * MIB)}
    with refused("TOO_MANY_UPLOADS", "3MiB"):
        upload(user, 40 * MIB)
    kept |= {upload(other, 2 * MIB), upload(user, MIB // 2)}
    assert set(os.listdir(limited.state_dir / "snapshots")) == kept


def test_old_uploads_make_room_unless_somebody_needs_them(tmp_path, monkeypatch):
    spool, needed = Spool(tmp_path), set()

    def add(user, letter, size=MIB):
        async def pieces():
            yield letter * size

        return asyncio.run(spool.add_snapshot(pieces(), user, 3, lambda: needed))

    queued, shared, unused = (add("user1", letter) for letter in (b"a", b"b", b"c"))
    add("user2", b"b")
    needed.add(queued)
    monkeypatch.setattr(spool_module, "_KEEP_AT_QUOTA_S", -1)
    add("user1", b"d")
    assert [spool.has_uploaded("user1", each) for each in (queued, shared)] == [True, False]
    assert spool.has_uploaded("user2", shared)
    assert not spool.snapshot(unused)
    monkeypatch.setattr(spool_module, "_MAX_ARCHIVE_BYTES", 10)
    with refused("SNAPSHOT_TOO_LARGE"):
        add("user3", b"e", 11)


def test_a_stalled_log_stream_drops_what_it_read_ahead_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(logs_module, "_STALLED_S", 0)
    monkeypatch.setattr(logs_module, "_BATCH_LINES", 7)
    logs = []
    for worker in range(3):
        files = JobFolder(str(tmp_path)).logs(1, worker)
        lines = (Line(number, worker, "stdout", str(number)) for number in range(worker, 60, 3))
        files.write(0, b"".join(map(encode_line, lines)))
        logs.append(logs_module._ForwardReader(worker, files, {}, None))

    async def read_slowly():
        texts, slots = [], slots_on([Group(3, Resources())], ["n1"] * 3)
        async for response in logs_module._merge(logs, None, logs_module._Cursor(), None, slots):
            texts += [line.text for line in response.lines]
            await asyncio.sleep(0.001)
            assert not any(log.lines for log in logs)
        return texts

    assert asyncio.run(read_slowly()) == [str(number) for number in range(60)]


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_little_and_hurts_nobody(limited, gate):
    """The streams have 200 MB to send between them, and their client reads one message of each."""
    idler, other = with_token(limited, "idler"), with_token(limited, "other").client
    save = 'head -c 50000000 /dev/zero > "$YARN_GPU_CHECKPOINT_DIR/weights"'
    done = idler.client.wait(idler.client.submit_message({"shell": save, "checkpoint": {}}).id)
    logs, chunk = JobFolder(done.folder).logs(1, 0), encode_line(Line(1, 0, "stdout", "x" * 999))
    for number in range(1, 51):
        logs.write(number * 1000 * len(chunk), 1000 * chunk)
    running = idler.client.submit_message({"shell": GATED, "env": {"GATE": str(gate)}}).id
    scheduler = psutil.Process(limited.scheduler.pid)
    before = scheduler.memory_info().rss

    # Without this, the client's gRPC would go on reading by itself, into a growing window.
    options = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(limited.endpoint.address, options) as channel:
        stub, metadata = SchedulerServiceStub(channel), idler.endpoint.metadata
        calls = [
            method(request, metadata=metadata)
            for method, request in [
                (stub.StreamLogs, api.StreamLogsRequest(job_id=done.id)),
                (stub.DownloadCheckpoint, api.DownloadCheckpointRequest(job_id=done.id)),
                (stub.WatchJob, api.WatchJobRequest(job_id=running)),
            ]
            * (STREAMS // 3)
        ]
        for call in calls:
            next(call)
        with refused("TOO_MANY_STREAMS", f"{STREAMS} streams"):
            list(idler.client.logs(done.id))
        job = other.submit_message({"shell": "echo unhurt"}).id
        assert [line.text for lines in other.logs(job, follow=True) for line in lines] == ["unhurt"]
        # Time enough for all of it to pile up, were it going to: as much is read here.
        assert sum(map(len, limited.client.download_checkpoint(done.id, "")[1])) == 50_000_000
        assert sum(map(len, limited.client.logs(done.id))) == 50_000
        assert scheduler.memory_info().rss - before < 80 * MIB

        revoke = RevokeTokenRequest(token_id=idler.token_id)
        TokenServiceStub(channel).RevokeToken(revoke, metadata=limited.endpoint.metadata)
        again = with_token(limited, "idler").client
        until(lambda: list(again.logs(running)))
        for call in calls:
            with pytest.raises(grpc.RpcError, match="was revoked"):
                list(call)
    limited.cancel_all()
