"""The calls of SchedulerService that need nothing from the caller's files."""

import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import grpc

from yarn_gpu.client import scopes
from yarn_gpu.client.base import BaseClient
from yarn_gpu.errors import (
    BadInputError,
    JobFailedError,
    WaitTimeoutError,
)
from yarn_gpu.protocol.references import is_number, is_sweep_id, sweep_id_from
from yarn_gpu.v1 import api_pb2, job_pb2, spec_pb2
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.job_pb2 import Job, JobState

PAGE_SIZE = 1000
SUBMIT_DEADLINE_S = 600.0
TRANSFER_DEADLINE_S = 86400.0
_PIECE_BYTES = 1 << 20
ENDED = (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_CANCELLED)


def has_ended(job: Job) -> bool:
    return job.state in ENDED


class JobCalls(BaseClient):
    def upload_snapshot(self, archive: BinaryIO) -> str:
        """Store the whole of `archive`, a file on disk, and return the snapshot's id."""
        archive.flush()
        transport = self._transport
        return transport.insist(
            lambda: self._stub.UploadSnapshot(
                _pieces(archive), timeout=SUBMIT_DEADLINE_S, metadata=transport.metadata
            )
        ).snapshot_id

    def get_job(self, job_id: str | Job) -> Job:
        request = api_pb2.GetJobRequest(job_id=id_of(job_id))
        return self._transport.call(self._stub.GetJob, request).job

    def list_jobs(
        self,
        states: Sequence[JobState.ValueType | str] = (),
        *,
        name: str = "",
        owner: str = "",
        queue: str = "",
        sweep_id: str | Job = "",
        page_size: int = PAGE_SIZE,
    ) -> Iterator[Job]:
        """Newest first. A page is fetched only when it is reached."""
        request = api_pb2.ListJobsRequest(
            states=map(_state, states),
            name=name,
            owner=owner,
            queue=queue,
            sweep_id=id_of(sweep_id) if sweep_id else "",
            page_size=page_size,
        )
        while True:
            page = self._transport.call(self._stub.ListJobs, request)
            yield from page.jobs
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def list_nodes(self) -> Iterator[api_pb2.Node]:
        request = api_pb2.ListNodesRequest(page_size=PAGE_SIZE)
        while True:
            page = self._transport.call(self._stub.ListNodes, request)
            yield from page.nodes
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def explain(self, job_id: str | Job) -> api_pb2.ExplainJobResponse:
        """Why the job waits, and when it may start."""
        request = api_pb2.ExplainJobRequest(job_id=id_of(job_id))
        return self._transport.call(self._stub.ExplainJob, request)

    def rehearse(self, spec: spec_pb2.JobSpec, *, timeout_s: float) -> api_pb2.ExplainJobResponse:
        """What would become of `spec`. One try, so that a scheduler that is away costs little."""
        request = api_pb2.ExplainJobRequest(spec=spec)
        return self._transport.call_once(self._stub.ExplainJob, request, timeout_s)

    def watch(self, job_id: str | Job, *, timeout_s: float = math.inf) -> Iterator[Job]:
        """Yield the job now and after each change, until it has ended or the time is up."""
        scopes.check_seconds("timeout_s", timeout_s)
        transport, deadline = self._transport, time.monotonic() + timeout_s
        job = self._find(job_id, deadline)
        yield job
        request = api_pb2.WatchJobRequest(job_id=job.id)
        while not has_ended(job) and time.monotonic() < deadline:
            try:
                for response in transport.open(self._stub.WatchJob, request, deadline):
                    if response.job != job:
                        job = response.job
                        yield job
            except grpc.RpcError as error:
                transport.recover(error, deadline)
            if not has_ended(job):
                transport.pause()

    def wait(self, job_id: str | Job, *, timeout_s: float = math.inf, check: bool = False) -> Job:
        """Return the job once it has ended. With `check`, raise unless it succeeded."""
        for job in self.watch(job_id, timeout_s=timeout_s):
            if check and has_ended(job) and job.state != job_pb2.JOB_STATE_SUCCEEDED:
                text = f"Job {job.id} ended as {_state_name(job)}. {job.message}"
                raise JobFailedError(text.rstrip(), reason=job.reason)
            if has_ended(job):
                return job
        raise WaitTimeoutError(
            f"Job {job.id} is still {_state_name(job)} after {timeout_s:g} s. "
            f"{job.message}".rstrip()
        )

    def lines(
        self,
        job_id: str | Job,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
    ) -> Iterator[api_pb2.LogLine]:
        """Yield the job's output, or its last `tail` lines; with `follow`, until it has ended."""
        for batch in self.logs(job_id, follow=follow, rank=rank, attempt=attempt, tail=tail):
            yield from batch

    def logs(
        self,
        job_id: str | Job,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
    ) -> Iterator[Sequence[api_pb2.LogLine]]:
        """As `lines`, in the batches in which they come. No line is lost or repeated."""
        for name, number in {"rank": rank, "attempt": attempt, "tail": tail}.items():
            check_count(name, number)
        transport, found = self._transport, self._find(job_id, math.inf)
        request = api_pb2.StreamLogsRequest(
            job_id=found.id, follow=follow, rank=rank, attempt=attempt, tail=tail
        )
        while True:
            try:
                for response in transport.open(self._stub.StreamLogs, request, math.inf):
                    request.cursor = response.cursor or request.cursor
                    yield response.lines
            except grpc.RpcError as error:
                transport.recover(error, math.inf)
            else:
                return
            transport.pause()

    def cancel(self, job_id: str | Job, *, wait: bool = False) -> Job:
        """With `wait`, return only once the job has ended."""
        request = api_pb2.CancelJobRequest(job_id=self._pinned(job_id))
        job = self._transport.call(self._stub.CancelJob, request).job
        return self.wait(job) if wait else job

    def suspend(self, job_id: str | Job, *, wait: bool = False) -> Job:
        """Have the job save and give up its GPUs. With `wait`, return only once it has."""
        request = api_pb2.SuspendJobRequest(job_id=self._pinned(job_id))
        job = self._transport.call(self._stub.SuspendJob, request).job
        if wait:
            return next(now for now in self.watch(job) if now.state != job_pb2.JOB_STATE_STOPPING)
        return job

    def list_checkpoints(self, job_id: str | Job) -> api_pb2.ListCheckpointsResponse:
        """Its `checkpoints`, newest first, and the names of the `last` and the `best`."""
        request = api_pb2.ListCheckpointsRequest(job_id=id_of(job_id), page_size=PAGE_SIZE)
        listing = self._transport.call(self._stub.ListCheckpoints, request)
        while listing.next_page_token:
            request.page_token, listing.next_page_token = listing.next_page_token, ""
            listing.MergeFrom(self._transport.call(self._stub.ListCheckpoints, request))
        return listing

    def save_checkpoint(self, job_id: str | Job) -> Checkpoint:
        """Have the running job save now, and return once it has."""
        request = api_pb2.SaveCheckpointRequest(job_id=self._pinned(job_id))
        saved = self._transport.call(self._stub.SaveCheckpoint, request, TRANSFER_DEADLINE_S)
        return saved.checkpoint

    def download_checkpoint(self, job_id: str, name: str) -> tuple[Checkpoint, Iterator[bytes]]:
        """The manifest, and then the content of its files in turn."""
        transport = self._transport
        request = api_pb2.DownloadCheckpointRequest(job_id=job_id, name=name)

        def data(responses: Iterator[api_pb2.DownloadCheckpointResponse]) -> Iterator[bytes]:
            try:
                yield from (response.data for response in responses)
            except grpc.RpcError as error:
                raise transport.explain(error) from None

        def start() -> tuple[Checkpoint, Iterator[bytes]]:
            call = self._stub.DownloadCheckpoint(
                request, timeout=TRANSFER_DEADLINE_S, metadata=transport.metadata
            )
            return next(call).checkpoint, data(call)

        return transport.retry(start)

    def _pinned(self, job_id: str | Job) -> str:
        """By the time of a retry, a name or `last` could mean another job."""
        text = id_of(job_id)
        is_fixed = is_number(text) or is_sweep_id(sweep_id_from(text))
        return text if is_fixed else self.get_job(text).id

    def _find(self, job_id: str | Job, deadline: float) -> Job:
        request = api_pb2.GetJobRequest(job_id=id_of(job_id))
        return self._transport.call_patiently(self._stub.GetJob, request, deadline).job


def id_of(job: str | Job) -> str:
    if isinstance(job, Job):
        return job.id
    if not (isinstance(job, str | int) and str(job)):
        raise BadInputError(f"Give a Job, or its id or name, not {job!r:.100}.")
    return str(job)


def check_count(name: str, number: int | None) -> None:
    if number is not None and not 0 <= number < 2**32:
        raise BadInputError(f"{name} must be from 0 to {2**32 - 1}, not {number}.")


def _state_name(job: Job) -> str:
    return JobState.Name(job.state).removeprefix("JOB_STATE_")


def _state(state: JobState.ValueType | str) -> JobState.ValueType:
    if not isinstance(state, str):
        return state
    names = [name.removeprefix("JOB_STATE_") for name in JobState.keys()[1:]]
    if state.upper() not in names:
        raise BadInputError(f"{state!r} is not a state. Give a list of: {', '.join(names)}.")
    return JobState.Value(f"JOB_STATE_{state.upper()}")


def _pieces(archive: BinaryIO) -> Iterator[api_pb2.UploadSnapshotRequest]:
    # Each try has its own offset, since gRPC may still be reading for the one before.
    read, offset = functools.partial(os.pread, archive.fileno(), _PIECE_BYTES), 0
    while data := read(offset):
        yield api_pb2.UploadSnapshotRequest(data=data)
        offset += len(data)
