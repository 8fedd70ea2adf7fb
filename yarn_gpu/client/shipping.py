"""Gets a job's `runtime` to the scheduler."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from yarn_gpu.client import Client, environment_upload
from yarn_gpu.client.environment_source import Source
from yarn_gpu.client.reporting import Reporter
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import JobSpec, Runtime

_CHECK_TIMEOUT_S = 120.0


class Shipment:
    """One job's runtime on its way to the scheduler. The constructor runs the local checks."""

    def __init__(self, spec: JobSpec, kept: Runtime | None, reporter: Reporter) -> None:
        """`kept` is the runtime of a job that is resumed with the environment that it has."""
        assert spec.runtime
        self._spec = spec
        self._reporter = reporter
        self._runtime = spec.runtime if kept else replace(spec.runtime, environment_id=None)
        self._is_new = spec.runtime != kept
        self._source = None
        if self._runtime.local_source and not self._runtime.environment_id:
            self._source = Source(self._runtime, Path(spec.workdir), reporter)

    def check(self, client: Client, timeout_s: float = _CHECK_TIMEOUT_S) -> None:
        nodes = environment_upload.check(client, self._runtime, timeout_s)
        if nodes.environment_id and not self._runtime.environment_id:
            self._runtime = replace(self._runtime, environment_id=nodes.environment_id)
        if self._source is None or self._runtime.image:
            return
        self._source.check_platform(nodes.node_platform)
        needed = self._source.python_needed
        if needed and nodes.node_python and needed != nodes.node_python:
            self._reporter.say(
                f"Warning: {self._source.path} needs Python {needed} on the nodes, which are only "
                f"known to have {nodes.node_python}. A conda environment brings its own."
            )

    def send(self, client: Client) -> JobSpec:
        """Upload the environment if the scheduler lacks it, and return the spec to submit."""
        # The check uses the caller's rights, so an unchanged runtime skips it: an operator may be
        # resuming another user's job.
        if self._is_new:
            self.check(client)
        runtime = self._runtime
        if runtime.environment_id and runtime.local_source:
            # This call makes a scheduler that was restored from a backup find the environment.
            with contextlib.suppress(YarnGpuError):
                environment_upload.state_of(client, runtime.environment_id)
        elif self._source:
            environment_id = self._source.ship(
                lambda known: environment_upload.state_of(client, known).complete,
                lambda new, archive: environment_upload.upload(
                    client, new, archive, self._reporter
                ),
            )
            runtime = replace(runtime, environment_id=environment_id)
        return replace(self._spec, runtime=runtime)
