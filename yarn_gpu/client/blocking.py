"""The blocking client. `AsyncClient` runs these same methods."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from yarn_gpu.client import scopes
from yarn_gpu.client.job_calls import (
    SUBMIT_DEADLINE_S,
    TRANSFER_DEADLINE_S,
    JobCalls,
    check_count,
    id_of,
)
from yarn_gpu.errors import DeadlineError, UnreachableError, own_errors
from yarn_gpu.protocol.references import split_checkpoint
from yarn_gpu.v1 import api_pb2, spec_pb2
from yarn_gpu.v1.job_pb2 import Job

if TYPE_CHECKING:
    from yarn_gpu.spec import JobSpec, Ranking
    from yarn_gpu.v1.metric_pb2 import Series
    from yarn_gpu.v1.output_pb2 import ListOutputsResponse
    from yarn_gpu.v1.sweep_pb2 import Sweep

# {"params.lr": 0.1}, or as `--set` takes them: ["params.lr=0.1"].
Overrides = Mapping[str, object] | Sequence[str]


class Client(JobCalls):
    """One connection to a scheduler. Threads may share it.

    A `job_id` is whatever the command line takes for JOB, or a `Job`. A `sweep_id` may also be a
    sweep's name, or any of its jobs.
    """

    def submit(
        self,
        spec: "JobSpec | str | os.PathLike[str] | spec_pb2.JobSpec",
        *,
        overrides: Overrides = (),
        secrets: Mapping[str, str] | None = None,
        request_id: str | None = None,
        origin: str | Job = "",
        snapshot_id: str = "",
        local_env: Mapping[str, str] | None = None,
    ) -> Job:
        """Queue a `JobSpec` or a job file, with a snapshot of its workdir and its runtime. Of a
        sweep, this returns the first job.

        `secrets` has values that are not to come from the environment. A repeated `request_id`
        gives the first job. `origin` is JOB[:CHECKPOINT] to start from. A protocol message is sent
        as it is, with `snapshot_id` and `local_env`.
        """
        if isinstance(spec, dict):
            # A message's fields, as protobuf takes them. Any other dictionary is refused below.
            with contextlib.suppress(ValueError, TypeError):
                spec = spec_pb2.JobSpec(**spec)
        if not isinstance(spec, spec_pb2.JobSpec):
            # On demand, here and below: most commands need no spec, and start sooner for it.
            from yarn_gpu.client import staging

            staged = staging.stage(self, staging.resolve(spec, overrides), secrets)
            spec, snapshot_id = staged.spec, staged.snapshot_id
            secrets, local_env = staged.secrets, {**staged.local_env, **(local_env or {})}
        from_job_id, _, from_checkpoint = (id_of(origin) if origin else "").partition(":")
        request = api_pb2.SubmitJobRequest(
            from_job_id=from_job_id,
            from_checkpoint=from_checkpoint,
            spec=spec,
            snapshot_id=snapshot_id,
            secrets=secrets,
            # Without a key, a retry after a lost reply would make a second job.
            request_id=request_id or os.urandom(16).hex(),
            local_env=local_env,
        )
        transport = self._transport
        timeout_s = TRANSFER_DEADLINE_S if origin else SUBMIT_DEADLINE_S
        try:
            return transport.insist(
                lambda: self._stub.SubmitJob(
                    request, timeout=timeout_s, metadata=transport.metadata
                )
            ).job
        except (UnreachableError, DeadlineError) as error:
            raise type(error)(
                f"{error}\nThe job may have been accepted. To be sure of only one, submit it "
                f"again with the request id {request.request_id}."
            ) from None

    def resume(
        self,
        job_id: str | Job,
        spec: spec_pb2.JobSpec | None = None,
        *,
        overrides: Overrides = (),
        update_code: bool = False,
        from_start: bool = False,
        secrets: Mapping[str, str] | None = None,
        request_id: str | None = None,
        snapshot_id: str = "",
    ) -> Job:
        """Queue a suspended or ended job again, to go on from its last checkpoint.

        "JOB:CHECKPOINT" names another checkpoint, and `from_start` runs the job again from nothing.
        `update_code` takes a new snapshot. A protocol message or a `snapshot_id` is sent as it is.
        """
        job_id, checkpoint = split_checkpoint(id_of(job_id))
        if spec is None and not snapshot_id:
            from yarn_gpu.client import staging

            job_id = self.get_job(job_id)
            staged = staging.restage(self, job_id, overrides, secrets, update_code=update_code)
            spec, snapshot_id, secrets = staged.spec, staged.snapshot_id, staged.secrets
        request = api_pb2.ResumeJobRequest(
            job_id=self._pinned(job_id),
            spec=spec,
            snapshot_id=snapshot_id,
            secrets=secrets,
            request_id=request_id or os.urandom(16).hex(),
            checkpoint=checkpoint,
            from_start=from_start,
        )
        return self._transport.call(self._stub.ResumeJob, request).job

    def fetch_checkpoint(
        self, job_id: str | Job, folder: str | os.PathLike[str], name: str = "last"
    ) -> Path:
        """Download a checkpoint, or `best` or `last`, as a new folder in `folder`."""
        from yarn_gpu.client.download import download

        with own_errors():
            return download(self, id_of(job_id), name, Path(folder))[1]

    def get_metrics(
        self, job_id: str | Job, names: Sequence[str] = (), *, max_points: int | None = None
    ) -> "dict[str, Series]":
        """The job's curves by name, by default all: whole, or thinned to `max_points`."""
        from yarn_gpu.client import metrics

        if max_points is not None:
            check_count("max_points", max_points)
            thinned = metrics.get_metrics(
                self, id_of(job_id), _listed(names), max_points=max_points
            )
            for warning in thinned.warnings:
                self.reporter.say(warning)
            return {series.name: series for series in thinned.series}
        curves: dict[str, Series] = {}
        for piece in metrics.export_metrics(self, id_of(job_id), _listed(names)):
            if (whole := curves.setdefault(piece.name, piece)) is not piece:
                whole.MergeFrom(piece)
            whole.total_points = len(whole.steps)
        return curves

    def list_outputs(
        self, job_id: str | Job, *, attempt: int | None = None
    ) -> "ListOutputsResponse":
        """The `files` that the job left in its output folder, and `warnings` of any not kept."""
        from yarn_gpu.client import outputs

        check_count("attempt", attempt)
        return outputs.list_outputs(self, self._pinned(job_id), attempt=attempt)

    def fetch_outputs(
        self,
        job_id: str | Job,
        folder: str | os.PathLike[str],
        paths: Sequence[str] = (),
        *,
        attempt: int | None = None,
    ) -> Path:
        """Download the job's outputs, or those at `paths`, as a new folder in `folder`."""
        from yarn_gpu.client import outputs

        job_id = self._pinned(job_id)
        for warning in self.list_outputs(job_id, attempt=attempt).warnings:
            self.reporter.say(warning)
        with own_errors():
            return outputs.download_outputs(
                self, job_id, Path(folder), _listed(paths), attempt=attempt
            )

    def get_sweep(self, sweep_id: str | Job, *, best: "Ranking | None" = None) -> "Sweep":
        """Its jobs come best first, by `best` or else by the sweep's own."""
        from yarn_gpu.client import sweeps
        from yarn_gpu.spec import wire

        return sweeps.get_sweep(
            self, id_of(sweep_id), wire.to_proto(best, spec_pb2.Ranking) if best else None
        )

    def wait_for_sweep(self, sweep_id: str | Job, *, timeout_s: float = math.inf) -> "Sweep":
        """Return the sweep once all its jobs have ended, however they ended."""
        from yarn_gpu.client import sweeps

        scopes.check_seconds("timeout_s", timeout_s)
        return sweeps.wait_for_sweep(self, id_of(sweep_id), timeout_s=timeout_s)

    def cancel_sweep(self, sweep_id: str | Job) -> "Sweep":
        from yarn_gpu.client import sweeps

        return sweeps.cancel_sweep(self, id_of(sweep_id))


def _listed(texts: Sequence[str]) -> Sequence[str]:
    """One text is a sequence too, of letters that nobody meant."""
    return [texts] if isinstance(texts, str) else texts
