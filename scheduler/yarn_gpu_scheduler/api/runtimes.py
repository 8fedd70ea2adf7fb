"""The public API's calls that check a job's `runtime` and upload its environment."""

from collections.abc import AsyncIterator
from typing import Any

from yarn_gpu.base.threads import in_thread
from yarn_gpu.bundles.environment.layout import this_platform, this_python_version
from yarn_gpu.bundles.environment.localized import resources_of
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.spec import Runtime, job_sources
from yarn_gpu.spec.wire import from_proto
from yarn_gpu.v1 import runtime_pb2 as api
from yarn_gpu.v1.runtime_pb2_grpc import RuntimeServiceServicer
from yarn_gpu_scheduler.access.authentication import caller_of
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.runtimes import check_backend, check_source, remote_version
from yarn_gpu_scheduler.files.stores import Stores


class RuntimesApi(RuntimeServiceServicer):
    """Receives uploaded environments, and checks a `runtime` before it is submitted."""

    def __init__(self, config: Config, stores: Stores, environments: Environments) -> None:
        self._config, self._stores, self._environments = config, stores, environments

    async def GetEnvironment(
        self, request: api.GetEnvironmentRequest, context: Any
    ) -> api.GetEnvironmentResponse:
        environment = self._environments.get(caller_of(context).name, request.environment_id)
        return api.GetEnvironmentResponse(
            complete=await in_thread(environment.find),
            received_bytes=environment.received_bytes(),
        )

    async def UploadEnvironment(
        self, request_iterator: AsyncIterator[api.UploadEnvironmentRequest], context: Any
    ) -> api.UploadEnvironmentResponse:
        owner = caller_of(context).name
        async for piece in request_iterator:
            environment = self._environments.get(owner, piece.environment_id)
            if await in_thread(environment.add, piece.size_bytes, piece.offset, piece.data):
                return api.UploadEnvironmentResponse(complete=True)
        return api.UploadEnvironmentResponse()

    async def CheckRuntime(
        self, request: api.CheckRuntimeRequest, context: Any
    ) -> api.CheckRuntimeResponse:
        runtime = from_proto(request.runtime, Runtime, "runtime")
        waits = request.waits or any(map(job_sources.parse, runtime.files.values()))
        environment_id = await in_thread(self._check, runtime, caller_of(context).name, waits)
        return api.CheckRuntimeResponse(
            node_python=this_python_version() if self._config.backend == "yarn" else "",
            node_platform=this_platform(),
            environment_id=environment_id,
        )

    def _check(self, runtime: Runtime, owner: str, waits: bool) -> str:
        """Refuse a runtime that a job could not get. Return the id of an environment on HDFS."""
        check_backend(self._config, runtime)
        environment_id = ""
        for resource in resources_of(runtime):
            try:
                if "://" in resource.url:
                    # An earlier job of a pipeline may still write a named file. The environment
                    # has no name, and must exist now because its version is fixed at submit.
                    may_come_later = waits and resource.name is not None
                    check_source(self._stores, resource, owner, may_come_later=may_come_later)
                if resource.url == runtime.remote_source:
                    environment_id = remote_version(self._stores, runtime, owner)
            except OSError as error:
                message = f"{resource.key}: cannot read {resource.url}: {error}"
                raise YarnGpuError(message, reason="STORAGE") from None
        return environment_id
