"""What the scheduler checks of a job's `runtime`."""

import hashlib
import itertools
import shlex

from yarn_gpu.base.threads import in_thread
from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment.localized import Resource, resources_of
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import Runtime
from yarn_gpu.spec.wire import from_proto
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.sources.listing import NoMatchError, find
from yarn_gpu.storage.store import Child
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.files.environments import Environments
from yarn_gpu_scheduler.files.stores import Stores

_MAX_LISTINGS = 200


class _LongSearchError(Exception):
    """A glob has no match near its top. The rest of the search is left to the job's workers."""


def check_runtime(config: Config, stores: Stores, environments: Environments, task: Task) -> None:
    """Refuse a runtime that the job could not get, or set `environment_url`. It does not block."""
    task.environment_url = ""
    if not task.spec.HasField("runtime"):
        return
    runtime = from_proto(task.spec.runtime, Runtime, "runtime")
    check_backend(config, runtime)
    for resource in resources_of(runtime):
        stores.check_url(resource.url)
    if runtime.local_source is None:
        return
    if runtime.environment_id is None:
        raise BadInputError(
            f"runtime.{runtime.kind}: the scheduler never opens a path of yours. Upload the "
            "environment and give its environment_id, as `yarn-gpu submit` does."
        )
    environment = environments.get(task.owner, runtime.environment_id)
    if not environment.use():
        raise YarnGpuError(
            f"The scheduler does not have the environment from {runtime.local_source}; one that "
            f"is long unused is pruned. Send it again with `--set runtime.{runtime.kind}=PATH`.",
            reason="ENVIRONMENT_NOT_FOUND",
        )
    task.environment_url = environment.url


def check_source(stores: Stores, resource: Resource, owner: str, *, may_come_later: bool) -> None:
    """Refuse a file, a folder or a glob on HDFS that the owner cannot read. This blocks."""
    listings = itertools.count()

    def children(url: str) -> list[Child]:
        if next(listings) == _MAX_LISTINGS:
            raise _LongSearchError
        store = stores.store_for(url, owner)
        assert isinstance(store, HdfsStore)
        return store.children()

    try:
        first = next(find(resource.url, children), None)
    except _LongSearchError:
        return
    except (FileNotFoundError, NoMatchError) as error:
        if may_come_later:
            return
        cause = error if isinstance(error, NoMatchError) else "there is no such file or folder"
        raise _unreadable(resource, owner, cause) from None
    except (BadInputError, PermissionError, NotADirectoryError) as error:
        raise _unreadable(resource, owner, error) from None
    if resource.is_archive or (first and not first.path):
        check_readable(stores, resource._replace(url=resource.url.rstrip("/")), owner)


def _unreadable(resource: Resource, owner: str, cause: object) -> BadInputError:
    return BadInputError(
        f"{resource.key}: cannot read {resource.url} as {owner}: {cause}. Check the URL and "
        "the permissions.",
        reason="RUNTIME_FILE_UNREADABLE",
    )


def check_readable(stores: Stores, resource: Resource, owner: str) -> None:
    """Refuse a URL that is not a file that the owner can read. Never pass a path. This blocks."""
    folder, _, name = resource.url.rpartition("/")
    try:
        with stores.store_for(f"{folder}/", owner).open(name) as file:
            start = file.read(archives.START_BYTES)
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
        raise _unreadable(resource, owner, cause) from None
    if resource.is_archive and not archives.fits_name(name, start):
        raise BadInputError(
            f"{resource.key}: {resource.url} is not the kind of archive that its name says, and "
            "YARN goes by the name. Rename it, or pack it again.",
            reason="RUNTIME_FILE_UNREADABLE",
        )


async def replaced_environment(stores: Stores, task: Task) -> str:
    """Return a message if the environment on HDFS was replaced after the submit, or else ""."""
    if not task.spec.runtime.environment_id:
        return ""
    runtime = from_proto(task.spec.runtime, Runtime, "runtime")
    if await in_thread(remote_version, stores, runtime, task.owner) in ("", runtime.environment_id):
        return ""
    key, url = f"runtime.{runtime.kind}", runtime.remote_source
    return (
        f"{key}: {url} was replaced after the job was submitted. To run with what is there now, "
        f"use `yarn-gpu resume {task.job_id} --set {shlex.quote(f'{key}={url}')}`."
    )


def remote_version(stores: Stores, runtime: Runtime, owner: str) -> str:
    """Identify the version of an environment on HDFS.

    The result is empty if the file cannot be seen, which a worker will report.
    """
    if not runtime.remote_source:
        return ""
    folder, _, name = runtime.remote_source.rpartition("/")
    store = stores.store_for(f"{folder}/", owner)
    try:
        status = store.status(name) if isinstance(store, HdfsStore) else None
    except (PermissionError, NotADirectoryError):
        return ""
    if status is None:
        return ""
    # HDFS gives each new file a new id, and an existing one can only grow or be cut short.
    return hashlib.sha256(f"{status.file_id} {status.size_bytes}".encode()).hexdigest()


def check_backend(config: Config, runtime: Runtime) -> None:
    if runtime.image and config.backend == "local":
        raise YarnGpuError(
            "runtime.image needs YARN's Docker runtime, but this scheduler runs jobs on its own "
            "machine. To run without the image, add `--set runtime='{}'`.",
            reason="IMAGE_NOT_SUPPORTED",
        )
