"""What the scheduler checks of a job's `runtime`, and the service that takes its environment."""

import hashlib
import shlex
import sys
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.runtime import archives
from yarn_gpu.runtime.layout import this_platform
from yarn_gpu.runtime.localized import Resource, resources_of
from yarn_gpu.spec import Runtime
from yarn_gpu.spec.wire import runtime_from_proto
from yarn_gpu.storage.hdfs import HdfsStore
from yarn_gpu.threads import in_thread
from yarn_gpu.v1 import runtime_pb2 as api
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.v1.runtime_pb2_grpc import (
    RuntimeServiceServicer,
    add_RuntimeServiceServicer_to_server,
)
from yarn_gpu_scheduler import environments
from yarn_gpu_scheduler.access.callers import caller_of
from yarn_gpu_scheduler.api.refusals import refusals
from yarn_gpu_scheduler.config import Config
from yarn_gpu_scheduler.environments import Environment
from yarn_gpu_scheduler.stores import check_url, store_for


def check_runtime(config: Config, task: Task) -> None:
    """Refuse a job whose runtime cannot be had, or fill in where it is. It does not block."""
    task.environment_url = ""
    if not task.spec.HasField("runtime"):
        return
    runtime = runtime_from_proto(task.spec.runtime)
    _check_backend(config, runtime)
    for resource in resources_of(runtime):
        check_url(resource.url)
    if runtime.local_source is None:
        return
    if runtime.environment_id is None:
        raise BadInputError(
            f"runtime.{runtime.kind}: the scheduler never opens a path of yours. Upload the "
            "environment and give its environment_id, as `yarn-gpu submit` does."
        )
    environment = Environment(config, task.owner, runtime.environment_id)
    if not environment.use():
        raise YarnGpuError(
            f"The scheduler does not have the environment from {runtime.local_source}; one that "
            f"is long unused is pruned. Send it again with `--set runtime.{runtime.kind}=PATH`.",
            reason="ENVIRONMENT_NOT_FOUND",
        )
    task.environment_url = environment.url


def prune_environments(config: Config, needed: Iterable[Task], unused_s: float) -> int:
    """Remove the uploads that none of `needed` names and that were last used `unused_s` ago."""
    names = {(task.owner, task.spec.runtime.environment_id) for task in needed}
    return environments.prune(config, names, unused_s)


def check_readable(resource: Resource, owner: str) -> None:
    """Of a URL, never of a path. It blocks."""
    folder, _, name = resource.url.rpartition("/")
    try:
        with store_for(f"{folder}/", owner).open(name) as file:
            start = file.read(archives.START_BYTES)
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
        raise BadInputError(
            f"{resource.key}: cannot read {resource.url} as {owner}: {cause}. Check the URL and "
            "the file's permissions.",
            reason="RUNTIME_FILE_UNREADABLE",
        ) from None
    if resource.is_archive and not archives.fits_name(name, start):
        raise BadInputError(
            f"{resource.key}: {resource.url} is not the kind of archive that its name says, and "
            "YARN goes by the name. Rename it, or pack it again.",
            reason="RUNTIME_FILE_UNREADABLE",
        )


async def replaced_environment(task: Task) -> str:
    """What to tell the owner if the environment on HDFS is not the one submitted."""
    if not task.spec.runtime.environment_id:
        return ""
    runtime = runtime_from_proto(task.spec.runtime)
    if await in_thread(_remote_version, runtime, task.owner) in ("", runtime.environment_id):
        return ""
    key, url = f"runtime.{runtime.kind}", runtime.remote_source
    return (
        f"{key}: {url} was replaced after the job was submitted. To run with what is there now, "
        f"use `yarn-gpu resume {task.job_id} --set {shlex.quote(f'{key}={url}')}`."
    )


def _remote_version(runtime: Runtime, owner: str) -> str:
    """Empty if there is no such file to be seen, which a worker reports."""
    if not runtime.remote_source:
        return ""
    folder, _, name = runtime.remote_source.rpartition("/")
    store = store_for(f"{folder}/", owner)
    try:
        status = store.status(name) if isinstance(store, HdfsStore) else None
    except (PermissionError, NotADirectoryError):
        return ""
    if status is None:
        return ""
    # HDFS gives each new file a new id, and an existing one can only grow or be cut short.
    return hashlib.sha256(f"{status.file_id} {status.size_bytes}".encode()).hexdigest()


def _check_backend(config: Config, runtime: Runtime) -> None:
    if runtime.image and config.backend == "local":
        raise YarnGpuError(
            "runtime.image needs YARN's Docker runtime, but this scheduler runs jobs on its own "
            "machine. To run without the image, add `--set runtime='{}'`.",
            reason="IMAGE_NOT_SUPPORTED",
        )


class Runtimes(RuntimeServiceServicer):
    def __init__(self, config: Config) -> None:
        self._config = config

    def add_to(self, server: grpc.aio.Server) -> list[str]:
        """The names of the services that it added."""
        add_RuntimeServiceServicer_to_server(self, server)
        return ["yarn_gpu.v1.RuntimeService"]

    async def GetEnvironment(
        self, request: api.GetEnvironmentRequest, context: Any
    ) -> api.GetEnvironmentResponse:
        async with refusals(context):
            environment = Environment(self._config, caller_of(context).name, request.environment_id)
            return api.GetEnvironmentResponse(
                complete=await in_thread(environment.find),
                received_bytes=environment.received_bytes(),
            )

    async def UploadEnvironment(
        self, request_iterator: AsyncIterator[api.UploadEnvironmentRequest], context: Any
    ) -> api.UploadEnvironmentResponse:
        async with refusals(context):
            owner = caller_of(context).name
            async for piece in request_iterator:
                environment = Environment(self._config, owner, piece.environment_id)
                if await in_thread(environment.add, piece.size_bytes, piece.offset, piece.data):
                    return api.UploadEnvironmentResponse(complete=True)
            return api.UploadEnvironmentResponse()

    async def CheckRuntime(
        self, request: api.CheckRuntimeRequest, context: Any
    ) -> api.CheckRuntimeResponse:
        async with refusals(context):
            runtime = runtime_from_proto(request.runtime)
            environment_id = await in_thread(self._check, runtime, caller_of(context).name)
            # Our own workers need the same of every node.
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            return api.CheckRuntimeResponse(
                node_python=version if self._config.backend == "yarn" else "",
                node_platform=this_platform(),
                environment_id=environment_id,
            )

    def _check(self, runtime: Runtime, owner: str) -> str:
        """Returns the id of an environment on HDFS."""
        _check_backend(self._config, runtime)
        environment_id = ""
        for resource in resources_of(runtime):
            try:
                if "://" in resource.url:
                    check_readable(resource, owner)
                if resource.url == runtime.remote_source:
                    environment_id = _remote_version(runtime, owner)
            except OSError as error:
                message = f"{resource.key}: cannot read {resource.url}: {error}"
                raise YarnGpuError(message, reason="STORAGE") from None
        return environment_id
