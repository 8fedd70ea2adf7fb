"""The public clients. The manual's test runs them against a real scheduler too."""

import asyncio
import inspect
import io
import math
import socket
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import grpc
import pytest
from fake_scheduler import FakeScheduler, make_job
from harness import ROOT, until

import yarn_gpu
from yarn_gpu import AsyncClient, Client, Endpoint, JobSpec, deadline, errors
from yarn_gpu.client import transport
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


class Observed(FakeScheduler):
    """Knows which streams are open, and can keep a submit waiting."""

    def __init__(self):
        self.streams, self.hold_submits, self.held = [], False, []
        super().__init__()

    def WatchJob(self, request, context):
        self.streams.append(context)
        return super().WatchJob(request, context)

    def StreamLogs(self, request, context):
        self.streams.append(context)
        return super().StreamLogs(request, context)

    def SubmitJob(self, request, context):
        self.held.append(context)
        until(lambda: not (self.hold_submits and context.is_active()))
        if not context.is_active():
            # Else it would put its job, some time later, over what the test has made of that job.
            context.abort(grpc.StatusCode.CANCELLED, "The caller has gone.")
        return super().SubmitJob(request, context)

    def open_streams(self):
        return sum(context.is_active() for context in self.streams)


@pytest.fixture
def observed():
    fake = Observed()
    fake.put(make_job())
    yield fake
    fake.stop()


def soon(condition):
    return asyncio.to_thread(until, condition, 60)


def test_a_spec_a_file_and_the_command_line_send_the_same(scheduler, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY", "hidden")
    Path("job.yaml").write_text("name: a\ncommand: echo ${params.lr}\nsecrets: [KEY]\n")
    spec = JobSpec(name="a", command="echo ${params.lr}", secrets=["KEY"], params={"lr": "1"})
    flags = ["params.lr=0.001", "avoid_nodes=[x]", "time_limit=null"]
    overrides = {"params.lr": 1e-3, "avoid_nodes": ["x"], "time_limit": None}
    assert cli("submit", "job.yaml", *(f"--set={flag}" for flag in flags)).returncode == 0
    with Client() as client:
        client.submit(Path("job.yaml"), overrides=flags)
        client.submit(spec, overrides=overrides)
    asyncio.run(AsyncClient().submit("job.yaml", overrides=overrides))

    assert len({submit.request_id for submit in scheduler.submits}) == 4
    for submit in scheduler.submits:
        submit.request_id = ""
    first, *others = scheduler.submits
    assert others == [first] * 3
    assert (first.secrets, first.spec.workdir) == ({"KEY": "hidden"}, str(tmp_path))
    with tarfile.open(fileobj=io.BytesIO(scheduler.snapshots[first.snapshot_id])) as snapshot:
        assert "job.yaml" in snapshot.getnames()


def test_secrets_may_be_given_and_bad_input_sends_nothing(scheduler, tmp_path):
    spec = JobSpec(command="true", secrets=["NOT_EXPORTED"], workdir=str(tmp_path))
    with Client() as client:
        for call, message in [
            (lambda: client.submit(spec), "the environment has no NOT_EXPORTED"),
            (lambda: client.submit(spec, secrets={"OTHER": "x"}), "does not list OTHER"),
            (lambda: client.submit(spec, secrets={"NOT_EXPORTED": 1}), "must be text"),
            (lambda: client.submit(spec, overrides={"wokers": 2}), "did you mean 'workers'"),
            (lambda: client.submit({"command": "true"}), "not a dict"),
            (lambda: client.submit(tmp_path / "none.yaml"), "none.yaml"),
            (lambda: client.submit(JobSpec(command="a", workdir="/no/such")), "not a folder"),
            (lambda: list(client.list_jobs(["BUSY"])), "not a state"),
            (lambda: client.wait("1", timeout_s=math.nan), "0 seconds or more"),
            (lambda: list(client.lines("1", rank=-1)), "rank must be"),
            (lambda: client.get_job(None), "not None"),
            (lambda: client.cancel(""), "not ''"),
        ]:
            with pytest.raises(errors.BadInputError, match=message):
                call()
        assert not scheduler.snapshots
        client.submit(spec, secrets={"NOT_EXPORTED": "given"})
    assert scheduler.submits[0].secrets == {"NOT_EXPORTED": "given"}


def test_a_job_stands_for_its_id_in_a_submit(scheduler, job_file):
    with Client() as client:
        job = client.submit(job_file)
        client.submit(job_file, origin=job, overrides={"after.ended": [job], "after.failed": job})
    sent = scheduler.submits[1]
    assert (sent.from_job_id, *sent.spec.after.ended, *sent.spec.after.failed) == (job.id,) * 3


def test_a_folder_that_cannot_be_written_is_an_error_of_ours(scheduler, job_file, monkeypatch):
    with Client() as client:
        monkeypatch.setattr(client, "download_checkpoint", lambda *_: (Checkpoint(), iter(())))
        with pytest.raises(errors.YarnGpuError, match="Not a directory"):
            client.fetch_checkpoint("1", job_file / "weights")


def test_a_lost_reply_makes_no_second_job(scheduler, job_file):
    scheduler.replies_to_lose = 2
    job = asyncio.run(AsyncClient().submit(job_file))
    assert (len(scheduler.submits), list(scheduler.jobs)) == (3, [job.id])


def test_only_a_submit_starts_a_scheduler_and_not_on_a_hadoop_host(home, job_file, monkeypatch):
    monkeypatch.setenv("HADOOP_CONF_DIR", str(job_file.parent))
    with Client() as client:
        with pytest.raises(errors.UnreachableError, match="No scheduler was found"):
            client.get_job("1")
        with pytest.raises(errors.UnreachableError, match="has a Hadoop configuration"):
            client.submit(job_file)
    assert not list(home.iterdir())


def test_errors_have_classes(scheduler):
    scheduler.put(make_job(state="FAILED", reason="RANK_FAILED", message="Rank 2 exited."))
    with Client() as client:
        assert yarn_gpu.state_name(client.wait("1").state) == "FAILED"
        with pytest.raises(errors.JobFailedError, match=r"FAILED\. Rank 2 exited") as failed:
            client.wait("1", check=True)
        assert failed.value.reason == "RANK_FAILED"
        with pytest.raises(errors.NotFoundError):
            client.get_job("2")
    with pytest.raises(errors.UnreachableError, match="closed"):
        client.get_job("1")
    with Client(Endpoint(scheduler.address, "wrong")) as client, pytest.raises(errors.AccessError):
        client.get_job("1")


def test_a_deadline_ends_a_stream_that_was_opened_before_it(observed):
    observed.say("one")
    with Client(observed.endpoint) as client:
        lines = client.lines("1", follow=True)
        assert next(lines).text == "one"
        with pytest.raises(errors.DeadlineError, match=r"0\.05 s"), deadline(0.05):
            next(lines)
        until(lambda: not observed.open_streams())
        with deadline(math.inf):
            assert client.get_job("1") == make_job()


def test_a_deadline_ends_a_call_to_a_silent_server(monkeypatch):
    monkeypatch.setattr(transport, "_HEALTH_CHECK_TIMEOUT_S", 3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = Endpoint(f"127.0.0.1:{silent.getsockname()[1]}", "token")
        with Client(endpoint) as client, pytest.raises(errors.DeadlineError), deadline(0.05):
            client.get_job("1")
        with pytest.raises(errors.DeadlineError), deadline(0.05):
            asyncio.run(AsyncClient(endpoint).get_job("1"))


def test_a_deadline_holds_while_another_thread_reconnects(observed):
    lost = threading.Event()
    with Client(observed.endpoint, on_lost=lost.set) as client:
        other = threading.Thread(target=pytest.raises, args=(Exception, client.wait, "1"))
        other.start()
        observed.wait_for_watcher()
        observed.stop()
        assert lost.wait(60)
        with pytest.raises(errors.DeadlineError), deadline(0.05):
            client.wait("1")
    other.join()


def test_cancelling_a_task_ends_its_call_and_no_other(observed, job_file):
    async def read(client):
        return [line.text async for line in client.lines("1", follow=True)]

    async def main():
        async with AsyncClient(observed.endpoint) as client:
            observed.hold_submits = True
            kept = asyncio.create_task(read(client))
            calls = (client.wait("1"), read(client), client.submit(job_file))
            tasks = [asyncio.create_task(call) for call in calls]
            await soon(lambda: observed.open_streams() == 3 and observed.held)
            for task in tasks:
                task.cancel()
            await soon(lambda: observed.open_streams() == 1 and not observed.held[0].is_active())
            assert all(task.cancelled() for task in tasks)
            observed.say("one")
            assert (await client.cancel("1", wait=True)).reason == "CANCELLED"
            assert await kept == ["one"]
        assert (len(observed.streams), len(observed.held)) == (3, 1)

    asyncio.run(main())


def test_leaving_a_loop_ends_its_stream(observed):
    async def main():
        async with AsyncClient(observed.endpoint) as client:
            async for _ in client.lines("1", follow=True):
                break
            await soon(lambda: not observed.open_streams())

    observed.say("one")
    asyncio.run(main())
    with Client(observed.endpoint) as client:
        for _ in client.lines("1", follow=True):
            break
        until(lambda: not observed.open_streams(), 60)
    assert len(observed.streams) == 2


def test_async_streams_outlast_a_restart_and_lists_are_whole(scheduler):
    async def main():
        async with AsyncClient() as client:
            assert len([job async for job in client.list_jobs(["running"])]) == 20
            seen = []
            async for line in client.lines("1", follow=True):
                seen.append(line.text)
                if line.text == "before":
                    scheduler.stop()
                    scheduler.say("after")
                    scheduler.put(make_job(state="SUCCEEDED"))
                    scheduler.start()
            return seen

    for number in range(1, 21):
        scheduler.put(make_job(f"{number}-abcd"))
    scheduler.say("before")
    assert asyncio.run(main()) == ["before", "after"]


def test_both_clients_have_the_methods_of_the_manual():
    page = (ROOT / "docs/api.md").read_text()
    for name in (name for name in vars(AsyncClient) if not name.startswith("_")):
        assert f"`{name}(" in page or f"`{name}`" in page, name
        blocking, other = (inspect.signature(getattr(c, name)) for c in (Client, AsyncClient))
        assert blocking.parameters == other.parameters


def test_the_package_imports_with_the_standard_library_alone():
    code = "import yarn_gpu, yarn_gpu.errors, yarn_gpu.training; print(len(dir(yarn_gpu)))"
    printed = subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=ROOT)
    assert int(printed) == len([getattr(yarn_gpu, name) for name in yarn_gpu.__all__])
