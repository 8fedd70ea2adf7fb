"""The blocking client. `AsyncClient` runs these same methods, and so does the command line.

The methods import `staging`, `downloads` and `spec.wire` where they need them. Those modules are
slow to import, and most commands never use them.
"""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, TypeVar, cast

from yarn_gpu.client import discovery, scopes
from yarn_gpu.client.reporting import Reporter
from yarn_gpu.client.transport import CALL_TIMEOUT_S, RECONNECT_S, Retry, Transport
from yarn_gpu.errors import (
    BadInputError,
    DeadlineError,
    JobFailedError,
    NotFoundError,
    UnreachableError,
    WaitTimeoutError,
    YarnGpuError,
    own_errors,
)
from yarn_gpu.protocol.plain import state_name
from yarn_gpu.protocol.references import (
    is_number,
    is_sweep_id,
    number_of,
    split_checkpoint,
    sweep_id_from,
)
from yarn_gpu.protocol.rpc.endpoint import Endpoint
from yarn_gpu.v1 import api_pb2, job_pb2, metric_pb2, output_pb2, spec_pb2, sweep_pb2
from yarn_gpu.v1.api_pb2_grpc import SchedulerServiceStub
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint
from yarn_gpu.v1.job_pb2 import Job, JobState
from yarn_gpu.v1.metric_pb2 import Series
from yarn_gpu.v1.metric_pb2_grpc import MetricServiceStub
from yarn_gpu.v1.output_pb2_grpc import OutputServiceStub
from yarn_gpu.v1.sweep_pb2 import Sweep, SweepJob
from yarn_gpu.v1.sweep_pb2_grpc import SweepServiceStub

if TYPE_CHECKING:
    from yarn_gpu.client.staging import Overrides
    from yarn_gpu.spec import JobSpec, Ranking

Page = TypeVar("Page")

PAGE_SIZE = 1000
# These are for calls for which the scheduler reads files, takes a job, or moves large files.
_READ_TIMEOUT_S = 60.0
_SUBMIT_TIMEOUT_S = 600.0
_TRANSFER_TIMEOUT_S = 86400.0
_PIECE_BYTES = 1 << 20
_ENDED = (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_CANCELLED)


def has_ended(job: Job | Sweep | SweepJob) -> bool:
    return job.state in _ENDED


class Client:
    """Submits, follows and controls jobs, over one connection to a scheduler. Threads may share it.

    A `job_id` is whatever the command line takes for JOB, or a `Job`. A `sweep_id` may also be a
    sweep's name, or any of its jobs. Only the methods in docs/api.md are public.

    Every RPC is made with `unary` or `stream`, which `Transport` describes:

        client.unary(client.stub(SchedulerServiceStub).DrainNode, request)
    """

    def __init__(
        self,
        endpoint: Endpoint | None = None,
        *,
        local: bool = False,
        reconnect_s: float = RECONNECT_S,
        on_lost: Callable[[], object] | None = None,
        reporter: Reporter | None = None,
    ) -> None:
        """Without an `endpoint`, find the scheduler as the command line does; `local` is --local.

        Nothing connects or starts until a call needs it. Waits, streams and submits outlast a
        scheduler that is away for `reconnect_s`.
        """
        if endpoint:
            self.location = discovery.Location(discovery.Kind.CLUSTER, endpoint, "")
        else:
            self.location = discovery.locate(local=local)
        self.reporter = reporter or Reporter()
        self._local = local
        self._transport = Transport(
            functools.partial(discovery.existing_endpoint, self.location, local=local),
            advice=self.location.advice,
            restart=None if self.location.endpoint else discovery.restart_personal,
            on_lost=on_lost,
            reconnect_s=reconnect_s,
        )
        self.stub = self._transport.stub
        self.unary = self._transport.unary
        self.stream = self._transport.stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End calls in progress on other threads with an UnreachableError. Jobs carry on."""
        self._transport.close()

    def pages(
        self, method: Callable[..., Page], request: Any, timeout_s: float = CALL_TIMEOUT_S
    ) -> Iterator[Page]:
        """Yield the responses of a paged list. Each page is fetched only when it is reached."""
        while True:
            page: Any = self.unary(method, request, timeout_s=timeout_s)
            yield cast(Page, page)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def check_may_submit(self) -> None:
        discovery.refuse_on_hadoop_host(self.location, local=self._local)

    def start_scheduler(self) -> None:
        """Start the personal scheduler, if this client uses it. No other call makes a new one."""
        if self.location.endpoint is None and not self._transport.is_closed:
            discovery.personal_endpoint(self.reporter.say)

    # Submitting

    def submit(
        self,
        spec: "JobSpec | str | os.PathLike[str]",
        *,
        overrides: "Overrides" = (),
        secrets: Mapping[str, str] | None = None,
        request_id: str | None = None,
        origin: str | Job = "",
    ) -> Job:
        """Queue a `JobSpec` or a job file, with a snapshot of its workdir and its runtime.

        For a sweep, this returns the first job. `secrets` has values that are not to come from the
        environment. A repeated `request_id` returns the first job. `origin` is the JOB[:CHECKPOINT]
        to start from.
        """
        from yarn_gpu.client import staging

        staged = staging.stage(self, staging.resolve(spec, overrides), secrets)
        return self.submit_message(**staged, request_id=request_id, origin=origin)

    def submit_message(
        self,
        spec: spec_pb2.JobSpec,
        *,
        snapshot_id: str = "",
        secrets: Mapping[str, str] | None = None,
        local_env: Mapping[str, str] | None = None,
        request_id: str | None = None,
        origin: str | Job = "",
    ) -> Job:
        """Send a spec as it is. This is the second half of `submit`, after the uploads."""
        from_job_id, from_checkpoint = split_checkpoint(_id_of(origin) if origin else "")
        request = api_pb2.SubmitJobRequest(
            from_job_id=from_job_id,
            from_checkpoint=from_checkpoint,
            spec=spec,
            snapshot_id=snapshot_id,
            secrets=secrets,
            # Without an id, a retry after a lost reply would make a second job.
            request_id=request_id or os.urandom(16).hex(),
            local_env=local_env,
        )
        method = self._scheduler.SubmitJob
        timeout_s = _TRANSFER_TIMEOUT_S if origin else _SUBMIT_TIMEOUT_S
        try:
            return self.unary(method, request, timeout_s=timeout_s, retry=Retry.AFTER_RESTART).job
        except (UnreachableError, DeadlineError) as error:
            raise type(error)(
                f"{error}\nThe job may have been accepted. To be sure of only one, submit it "
                f"again with the request id {request.request_id}."
            ) from None

    def upload_snapshot(self, archive: BinaryIO) -> str:
        """Store the whole of `archive`, a file on disk, and return the snapshot's id."""
        archive.flush()
        return self.unary(
            self._scheduler.UploadSnapshot,
            functools.partial(_pieces, archive),
            timeout_s=_SUBMIT_TIMEOUT_S,
            retry=Retry.AFTER_RESTART,
        ).snapshot_id

    def dry_run(self, spec: spec_pb2.JobSpec, *, timeout_s: float) -> api_pb2.ExplainJobResponse:
        """Ask where and when `spec` would start. It tries once, so a dry run stays quick."""
        request = api_pb2.ExplainJobRequest(spec=spec)
        return self.unary(
            self._scheduler.ExplainJob, request, timeout_s=timeout_s, retry=Retry.NEVER
        )

    def resume(
        self,
        job_id: str | Job,
        *,
        overrides: "Overrides" = (),
        update_code: bool = False,
        from_start: bool = False,
        secrets: Mapping[str, str] | None = None,
        request_id: str | None = None,
    ) -> Job:
        """Queue a suspended or ended job again, to go on from its last checkpoint.

        "JOB:CHECKPOINT" names another checkpoint, and `from_start` runs the job again from nothing.
        `update_code` takes a new snapshot.
        """
        from yarn_gpu.client import staging

        job_id, checkpoint = split_checkpoint(_id_of(job_id))
        job = self.get_job(job_id)
        request = staging.restage(self, job, overrides, secrets, update_code=update_code)
        request.request_id = request_id or os.urandom(16).hex()
        request.checkpoint, request.from_start = checkpoint, from_start
        return self.unary(self._scheduler.ResumeJob, request).job

    # Jobs and nodes

    def get_job(self, job_id: str | Job) -> Job:
        return self.unary(self._scheduler.GetJob, api_pb2.GetJobRequest(job_id=_id_of(job_id))).job

    def list_jobs(
        self,
        states: Sequence[JobState.ValueType | str] = (),
        *,
        name: str = "",
        owner: str = "",
        queue: str = "",
        sweep_id: str | Job = "",
        with_storage: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> Iterator[Job]:
        """Yield jobs, newest first. A page is fetched only when it is reached.

        `with_storage` fills in each job's `stored_bytes`.
        """
        request = api_pb2.ListJobsRequest(
            states=map(_state, states),
            name=name,
            owner=owner,
            queue=queue,
            sweep_id=_id_of(sweep_id) if sweep_id else "",
            with_storage=with_storage,
            page_size=page_size,
        )
        timeout_s = _SUBMIT_TIMEOUT_S if with_storage else CALL_TIMEOUT_S
        for page in self.pages(self._scheduler.ListJobs, request, timeout_s):
            yield from page.jobs

    def list_nodes(self) -> Iterator[api_pb2.Node]:
        request = api_pb2.ListNodesRequest(page_size=PAGE_SIZE)
        for page in self.pages(self._scheduler.ListNodes, request):
            yield from page.nodes

    def explain(self, job_id: str | Job) -> api_pb2.ExplainJobResponse:
        """Ask why the job waits, and when it may start."""
        request = api_pb2.ExplainJobRequest(job_id=_id_of(job_id))
        return self.unary(self._scheduler.ExplainJob, request)

    def watch(self, job_id: str | Job, *, timeout_s: float = math.inf) -> Iterator[Job]:
        """Yield the job now and after each change, until it has ended or the time is up."""
        scopes.check_seconds("timeout_s", timeout_s)
        method, deadline = self._scheduler.WatchJob, time.monotonic() + timeout_s
        yield (job := self._get_job_reconnecting(job_id, timeout_s))
        request = api_pb2.WatchJobRequest(job_id=job.id)
        while not has_ended(job) and (left_s := deadline - time.monotonic()) > 0:
            for now in self.stream(method, request, timeout_s=left_s, retry=Retry.UNTIL_TIMEOUT):
                if now.job != job:
                    yield (job := now.job)
            if not has_ended(job) and time.monotonic() < deadline:
                self._transport.pause()

    def wait(self, job_id: str | Job, *, timeout_s: float = math.inf, check: bool = False) -> Job:
        """Return the job once it has ended. With `check`, raise unless it succeeded."""
        for job in self.watch(job_id, timeout_s=timeout_s):
            if check and has_ended(job) and job.state != job_pb2.JOB_STATE_SUCCEEDED:
                text = f"Job {job.id} ended as {state_name(job.state)}. {job.message}"
                raise JobFailedError(text.rstrip(), reason=job.reason)
            if has_ended(job):
                return job
        raise WaitTimeoutError(
            f"Job {job.id} is still {state_name(job.state)} after {timeout_s:g} s. "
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
        role: str = "",
        worker: int | None = None,
    ) -> Iterator[api_pb2.LogLine]:
        """Yield the job's output, or its last `tail` lines; with `follow`, until it has ended."""
        for batch in self.logs(
            job_id, follow=follow, rank=rank, attempt=attempt, tail=tail, role=role, worker=worker
        ):
            yield from batch

    def logs(
        self,
        job_id: str | Job,
        *,
        follow: bool = False,
        rank: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        role: str = "",
        worker: int | None = None,
    ) -> Iterator[Sequence[api_pb2.LogLine]]:
        """Yield the same as `lines`, in batches as they arrive. No line is lost or repeated."""
        numbers: dict[str, Any] = {"rank": rank, "attempt": attempt, "tail": tail, "worker": worker}
        for name, number in numbers.items():
            _check_count(name, number)
        job = self._get_job_reconnecting(job_id, math.inf)
        request = api_pb2.StreamLogsRequest(job_id=job.id, follow=follow, role=role, **numbers)
        for response in self.stream(self._scheduler.StreamLogs, request, retry=Retry.UNTIL_TIMEOUT):
            request.cursor = response.cursor or request.cursor
            yield response.lines

    def cancel(self, job_id: str | Job, *, wait: bool = False) -> Job:
        """Cancel the job. With `wait`, return only once it has ended."""
        request = api_pb2.CancelJobRequest(job_id=self._stable_id(job_id))
        job = self.unary(self._scheduler.CancelJob, request).job
        return self.wait(job) if wait else job

    def suspend(self, job_id: str | Job, *, wait: bool = False) -> Job:
        """Have the job save and give up its GPUs. With `wait`, return only once it has."""
        request = api_pb2.SuspendJobRequest(job_id=self._stable_id(job_id))
        job = self.unary(self._scheduler.SuspendJob, request).job
        if wait:
            return next(now for now in self.watch(job) if now.state != job_pb2.JOB_STATE_STOPPING)
        return job

    def update(self, job_id: str | Job, *, overrides: "Overrides") -> Job:
        """Change `time_limit`, `priority`, `retries` or `name`, or a waiting job's `queue`."""
        from yarn_gpu.client import staging

        request = staging.update_request(self.get_job(job_id), overrides)
        return self.unary(self._scheduler.UpdateJob, request).job

    def delete(self, job_id: str | Job, *, dry_run: bool = False) -> api_pb2.DeleteJobResponse:
        """Remove an ended job and its files for good. A `dry_run` only says what would go."""
        request = api_pb2.DeleteJobRequest(job_id=self.get_job(job_id).id, dry_run=dry_run)
        try:
            return self.unary(self._scheduler.DeleteJob, request, timeout_s=_SUBMIT_TIMEOUT_S)
        except NotFoundError as error:
            if dry_run or error.reason != "JOB_NOT_FOUND":
                raise
            # An earlier try deleted it, and its answer was lost.
            return api_pb2.DeleteJobResponse()

    # Checkpoints, outputs and metrics

    def list_checkpoints(self, job_id: str | Job) -> api_pb2.ListCheckpointsResponse:
        """Return the `checkpoints`, newest first, and the names of the `last` and the `best`."""
        request = api_pb2.ListCheckpointsRequest(job_id=_id_of(job_id), page_size=PAGE_SIZE)
        return _merged(self.pages(self._scheduler.ListCheckpoints, request))

    def save_checkpoint(self, job_id: str | Job) -> Checkpoint:
        """Have the running job save now, and return once it has."""
        request = api_pb2.SaveCheckpointRequest(job_id=self._stable_id(job_id))
        method = self._scheduler.SaveCheckpoint
        return self.unary(method, request, timeout_s=_TRANSFER_TIMEOUT_S).checkpoint

    def download_checkpoint(self, job_id: str, name: str) -> tuple[Checkpoint, Iterator[bytes]]:
        """Return a checkpoint's manifest, and the content of its files in the manifest's order."""
        request = api_pb2.DownloadCheckpointRequest(job_id=job_id, name=name)
        method = self._scheduler.DownloadCheckpoint
        responses = self._download(method, request)
        checkpoint = next(responses).checkpoint
        # By the time of a retry, `last` or `best` could mean another checkpoint.
        request.name = checkpoint.name
        return checkpoint, (response.data for response in responses)

    def fetch_checkpoint(
        self, job_id: str | Job, folder: str | os.PathLike[str], name: str = "last"
    ) -> Path:
        """Download a checkpoint, or `best` or `last`, as a new folder in `folder`."""
        from yarn_gpu.client import downloads

        checkpoint, pieces = self.download_checkpoint(_id_of(job_id), name)
        with own_errors():
            return downloads.write_checkpoint(checkpoint, pieces, Path(folder))

    def list_outputs(
        self,
        job_id: str | Job,
        *,
        attempt: int | None = None,
        role: str = "",
        worker: int | None = None,
    ) -> output_pb2.ListOutputsResponse:
        """Return the `files` that the job wrote, and `warnings` about any that were not kept."""
        _check_count("attempt", attempt)
        _check_count("worker", worker)
        request = output_pb2.ListOutputsRequest(
            job_id=self._stable_id(job_id),
            attempt=attempt,
            role=role,
            worker=worker,
            page_size=PAGE_SIZE,
        )
        method = self.stub(OutputServiceStub).ListOutputs
        return _merged(self.pages(method, request, _READ_TIMEOUT_S))

    def download_outputs(
        self,
        job_id: str,
        paths: Sequence[str],
        attempt: int | None,
        role: str = "",
        worker: int | None = None,
    ) -> Iterator[output_pb2.DownloadOutputsResponse]:
        """Yield each file's description, followed by its content in pieces."""
        request = output_pb2.DownloadOutputsRequest(
            job_id=job_id, attempt=attempt, paths=paths, role=role, worker=worker
        )
        method = self.stub(OutputServiceStub).DownloadOutputs
        return self._download(method, request)

    def fetch_outputs(
        self,
        job_id: str | Job,
        folder: str | os.PathLike[str],
        paths: Sequence[str] = (),
        *,
        attempt: int | None = None,
        role: str = "",
        worker: int | None = None,
    ) -> Path:
        """Download the job's outputs, or those at `paths`, as a new folder in `folder`."""
        from yarn_gpu.client import downloads

        job_id = self.get_job(job_id).id
        for warning in self.list_outputs(
            job_id, attempt=attempt, role=role, worker=worker
        ).warnings:
            self.reporter.say(warning)
        parts = self.download_outputs(job_id, _as_list(paths), attempt, role, worker)
        with own_errors():
            return downloads.write_outputs(job_id, parts, Path(folder))

    def get_metrics(
        self, job_id: str | Job, names: Sequence[str] = (), *, max_points: int | None = None
    ) -> dict[str, Series]:
        """Return the job's curves by name, by default all: whole, or thinned to `max_points`."""
        if max_points is not None:
            _check_count("max_points", max_points)
            thinned = self.thinned_metrics(_id_of(job_id), _as_list(names), max_points=max_points)
            for warning in thinned.warnings:
                self.reporter.say(warning)
            return {series.name: series for series in thinned.series}
        curves: dict[str, Series] = {}
        for piece in self.export_metrics(_id_of(job_id), _as_list(names)):
            if (whole := curves.setdefault(piece.name, piece)) is not piece:
                whole.MergeFrom(piece)
            whole.total_points = len(whole.steps)
        return curves

    def thinned_metrics(
        self, job_id: str, names: Sequence[str] = (), *, max_points: int = 1000, **fields: Any
    ) -> metric_pb2.GetMetricsResponse:
        """Return curves thinned to `max_points`. `fields` are the request's, such as `min_step`."""
        request = metric_pb2.GetMetricsRequest(
            job_id=job_id, names=names, max_points=max_points, **fields
        )
        method = self.stub(MetricServiceStub).GetMetrics
        return self.unary(method, request, timeout_s=_READ_TIMEOUT_S)

    def export_metrics(self, job_id: str, names: Sequence[str] = ()) -> Iterator[Series]:
        """Yield every point, by name and then by step. A long series comes in several pieces."""
        request = metric_pb2.ExportMetricsRequest(job_id=job_id, names=names)
        method = self.stub(MetricServiceStub).ExportMetrics
        for response in self._download(method, request):
            yield response.series

    # Sweeps

    def get_job_or_sweep(self, reference: str) -> Job | Sweep:
        if not is_sweep_id(reference):
            try:
                return self.get_job(reference)
            except YarnGpuError as error:
                if error.reason != "NOT_A_JOB":
                    raise
        return self.get_sweep(reference)

    def get_sweep(self, sweep_id: str | Job, *, best: "Ranking | None" = None) -> Sweep:
        """Return the sweep with its jobs best first, by `best` or else by its own ranking."""
        request = sweep_pb2.GetSweepRequest(sweep_id=_id_of(sweep_id))
        if best:
            from yarn_gpu.spec import wire

            request.best.CopyFrom(wire.to_proto(best, spec_pb2.Ranking))
        return self.unary(self.stub(SweepServiceStub).GetSweep, request).sweep

    def watch_sweep(
        self, sweep_id: str | Job, *, timeout_s: float = math.inf, every_s: float = 2.0
    ) -> Iterator[Sweep]:
        """Yield the sweep now and about `every_s`, until its jobs have ended or the time is up."""
        request = sweep_pb2.GetSweepRequest(sweep_id=_id_of(sweep_id))
        method, deadline = self.stub(SweepServiceStub).GetSweep, time.monotonic() + timeout_s
        while True:
            left_s = deadline - time.monotonic()
            sweep = self.unary(method, request, timeout_s=left_s, retry=Retry.UNTIL_TIMEOUT).sweep
            yield sweep
            if has_ended(sweep) or (left_s := deadline - time.monotonic()) <= 0:
                return
            request.sweep_id = sweep.id
            # The newest job is the likeliest to end last, so only that one is watched.
            running = (job.id for job in sweep.jobs if not has_ended(job))
            newest = max(running, key=number_of)
            for _ in self.watch(newest, timeout_s=min(left_s, every_s)):
                pass

    def wait_for_sweep(self, sweep_id: str | Job, *, timeout_s: float = math.inf) -> Sweep:
        """Return the sweep once all its jobs have ended, however they ended."""
        scopes.check_seconds("timeout_s", timeout_s)
        for sweep in self.watch_sweep(sweep_id, timeout_s=timeout_s, every_s=math.inf):
            if has_ended(sweep):
                return sweep
        raise WaitTimeoutError(f"{sweep.id} has not ended after {timeout_s:g} s. {sweep.message}")

    def cancel_sweep(self, sweep_id: str | Job) -> Sweep:
        # A name is resolved first, because by the time of a retry it could mean another sweep.
        if not is_sweep_id(sweep_id := _id_of(sweep_id)):
            sweep_id = self.get_sweep(sweep_id).id
        request = sweep_pb2.CancelSweepRequest(sweep_id=sweep_id)
        return self.unary(self.stub(SweepServiceStub).CancelSweep, request).sweep

    @property
    def _scheduler(self) -> SchedulerServiceStub:
        return self.stub(SchedulerServiceStub)

    def _download(self, method: Callable[..., Iterator[Page]], request: object) -> Iterator[Page]:
        return self.stream(
            method, request, timeout_s=_TRANSFER_TIMEOUT_S, retry=Retry.AFTER_RESTART
        )

    def _stable_id(self, job_id: str | Job) -> str:
        """Resolve a name or `last`, which by the time of a retry could mean another job."""
        text = _id_of(job_id)
        is_stable = is_number(text) or is_sweep_id(sweep_id_from(text))
        return text if is_stable else self.get_job(text).id

    def _get_job_reconnecting(self, job_id: str | Job, timeout_s: float) -> Job:
        method, request = self._scheduler.GetJob, api_pb2.GetJobRequest(job_id=_id_of(job_id))
        return self.unary(method, request, timeout_s=timeout_s, retry=Retry.UNTIL_TIMEOUT).job


def _merged(pages: Iterator[Page]) -> Page:
    whole: Any = next(pages)
    for page in pages:
        whole.MergeFrom(page)
    whole.next_page_token = ""
    return cast(Page, whole)


def _as_list(texts: Sequence[str]) -> Sequence[str]:
    """Take a single string as one item. As a sequence it would be taken letter by letter."""
    return [texts] if isinstance(texts, str) else texts


def _id_of(job: str | Job) -> str:
    if isinstance(job, Job):
        return job.id
    if not (isinstance(job, str | int) and str(job)):
        raise BadInputError(f"Give a Job, or its id or name, not {job!r:.100}.")
    return str(job)


def _check_count(name: str, number: int | None) -> None:
    if number is not None and not 0 <= number < 2**32:
        raise BadInputError(f"{name} must be from 0 to {2**32 - 1}, not {number}.")


def _state(state: JobState.ValueType | str) -> JobState.ValueType:
    if not isinstance(state, str):
        return state
    names = [name.removeprefix("JOB_STATE_") for name in JobState.keys()[1:]]
    if state.upper() not in names:
        raise BadInputError(f"{state!r} is not a state. Give a list of: {', '.join(names)}.")
    return JobState.Value(f"JOB_STATE_{state.upper()}")


def _pieces(archive: BinaryIO) -> Iterator[api_pb2.UploadSnapshotRequest]:
    # Each try has its own offset, because gRPC may still be reading for the previous try.
    read, offset = functools.partial(os.pread, archive.fileno(), _PIECE_BYTES), 0
    while data := read(offset):
        yield api_pb2.UploadSnapshotRequest(data=data)
        offset += len(data)
