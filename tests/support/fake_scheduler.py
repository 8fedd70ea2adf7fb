"""A small gRPC server with the public API, whose jobs a test moves by hand."""

import fcntl
import hashlib
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from yarn_gpu.client import has_ended
from yarn_gpu.protocol.rpc.endpoint import Endpoint, write_endpoint
from yarn_gpu.v1 import api_pb2, api_pb2_grpc, job_pb2

TOKEN = "test-token"
PAGE_SIZE = 7


def make_job(job_id="1-abcd", state="RUNNING", **fields):
    fields.setdefault("spec", {"name": "digits", "shell": "python train.py"})
    fields.setdefault("groups", [{"workers": 1, "ranks_per_worker": 1}])
    return job_pb2.Job(id=job_id, state=f"JOB_STATE_{state}", owner="ada", **fields)


class FakeScheduler(api_pb2_grpc.SchedulerServiceServicer):
    def __init__(self, address="127.0.0.1:0"):
        self.address = address
        self.jobs, self.lines, self.nodes = {}, [], []
        self.submits, self.snapshots = [], {}
        self.replies_to_lose = 0
        self.watchers = 0
        self.changed = threading.Condition()
        self.start()

    @property
    def endpoint(self):
        return Endpoint(self.address, TOKEN)

    def start(self):
        self.server = grpc.server(ThreadPoolExecutor(8))
        api_pb2_grpc.add_SchedulerServiceServicer_to_server(self, self.server)
        port = self.server.add_insecure_port(self.address)
        if self.address.endswith(":0"):
            self.address = f"127.0.0.1:{port}"
        self.server.start()

    def stop(self):
        self.server.stop(None).wait()

    def put(self, job):
        with self.changed:
            self.jobs[job.id] = job
            self.changed.notify_all()

    def say(self, text, rank=0):
        with self.changed:
            self.lines.append(api_pb2.LogLine(attempt=1, rank=rank, text=text, stream=1))
            self.changed.notify_all()

    def wait_for_watcher(self):
        with self.changed:
            assert self.changed.wait_for(lambda: self.watchers, timeout=30)

    def _find(self, request, context):
        if ("authorization", f"Bearer {TOKEN}") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is wrong.")
        for job in self.jobs.values():
            if request.job_id in (job.id, job.id.partition("-")[0]):
                return job
        return context.abort(grpc.StatusCode.NOT_FOUND, f"There is no job {request.job_id}.")

    def _pause(self):
        with self.changed:
            self.changed.wait(0.05)

    def UploadSnapshot(self, requests, context):
        data = b"".join(request.data for request in requests)
        snapshot_id = hashlib.sha256(data).hexdigest()
        self.snapshots[snapshot_id] = data
        return api_pb2.UploadSnapshotResponse(snapshot_id=snapshot_id)

    def SubmitJob(self, request, context):
        with self.changed:
            self.submits.append(request)
            keys = list(dict.fromkeys(submit.request_id for submit in self.submits))
            job = make_job(
                f"{keys.index(request.request_id) + 1}-abcd",
                "PENDING",
                spec=request.spec,
                reason="NO_ROOM",
                message="It needs 4 GPUs.",
                warnings=["Fewer GPUs than asked."],
            )
            self.put(job)
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            context.abort(grpc.StatusCode.UNAVAILABLE, "The reply was lost.")
        return api_pb2.SubmitJobResponse(job=job)

    def GetJob(self, request, context):
        return api_pb2.GetJobResponse(job=self._find(request, context))

    def CancelJob(self, request, context):
        job = self._find(request, context)
        if not has_ended(job):
            self.put(make_job(job.id, "CANCELLED", reason="CANCELLED"))
            job = make_job(job.id, "STOPPING")
        return api_pb2.CancelJobResponse(job=job)

    def ListJobs(self, request, context):
        jobs = [j for j in reversed(self.jobs.values()) if j.state in (request.states or [j.state])]
        page, token = _page(jobs, request)
        return api_pb2.ListJobsResponse(jobs=page, next_page_token=token)

    def ListNodes(self, request, context):
        page, token = _page(self.nodes, request)
        return api_pb2.ListNodesResponse(nodes=page, next_page_token=token)

    def WatchJob(self, request, context):
        sent = None
        with self.changed:
            self.watchers += 1
            self.changed.notify_all()
        while context.is_active():
            if (job := self._find(request, context)) != sent:
                yield api_pb2.WatchJobResponse(job=(sent := job))
            if has_ended(job):
                return
            self._pause()

    def StreamLogs(self, request, context):
        cursor = int(request.cursor or 0)
        while context.is_active():
            ended = has_ended(self._find(request, context))
            if lines := self.lines[cursor : cursor + 500]:
                cursor += len(lines)
                if request.HasField("rank"):
                    lines = [line for line in lines if line.rank == request.rank]
                yield api_pb2.StreamLogsResponse(lines=lines, cursor=str(cursor))
            elif ended or not request.follow:
                return
            else:
                self._pause()


def _page(items, request):
    start = int(request.page_token or 0)
    end = start + PAGE_SIZE
    return items[start:end], str(end) if end < len(items) else ""


def serve_personal():
    """Stand in for `python -m yarn_gpu_scheduler --personal FOLDER`."""
    folder = Path(sys.argv[-1])
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        start = {"pid": os.getpid(), "session": os.getsid(0), "cwd": os.getcwd()}
        with open(folder / "starts", "a") as starts:
            print(json.dumps({**start, "env": dict(os.environ)}), file=starts)
        scheduler = FakeScheduler(f"unix:{folder}/socket")
        write_endpoint(folder / "client.yaml", scheduler.endpoint)
        scheduler.server.wait_for_termination()
