"""What YARN has to put into a worker's container for the job's `runtime`."""

import re
from typing import NamedTuple

from yarn_gpu.bundles.environment.localized import resources_of
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import Runtime
from yarn_gpu.spec.wire import from_proto
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.store import Child, Store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.files.environments import default_file_system
from yarn_gpu_scheduler.files.runtimes import check_readable
from yarn_gpu_scheduler.files.stores import Stores

# skein cuts a URL at "#" or "?", and YARN puts a file's name into a shell script as it is.
_PLAIN_PATH = re.compile(r"(/[\w.=+@-]+)+", re.ASCII)


class Extras(NamedTuple):
    files: dict[str, skein.File]
    env: dict[str, str]


def extras_for(stores: Stores, task: Task) -> Extras:
    """Return the files that YARN can localize, and the variables that select a Docker image.

    A worker fetches whatever is left out here by itself, with the job's own rights.
    """
    if not task.spec.HasField("runtime"):
        return Extras({}, {})
    runtime, files = from_proto(task.spec.runtime, Runtime, "runtime"), {}
    default = default_file_system()
    for resource in resources_of(runtime, task):
        if not (url := _on_default_file_system(resource.url, default)):
            continue
        try:
            check_readable(stores, resource, task.owner)
        except BadInputError:
            # skein would refuse the application, and the job would try again for ever.
            continue
        kind = "archive" if resource.is_archive else "file"
        files[resource.link] = skein.File(url, type=kind, visibility="private")
        if resource.zip_link:
            files[resource.zip_link] = skein.File(url, type="file", visibility="private")
    return Extras(files, _docker(runtime.image) if runtime.image else {})


def file_versions(stores: Stores, task: Task) -> list[list[Child]]:
    """Describe the files that YARN may localize, so that any change to one of them shows."""
    if not task.spec.HasField("runtime"):
        return []
    resources = resources_of(from_proto(task.spec.runtime, Runtime, "runtime"), task)
    default = default_file_system()
    urls = (_on_default_file_system(resource.url, default) for resource in resources)
    return [_version(stores.store_for(url, task.owner)) for url in urls if url]


def _version(store: Store) -> list[Child]:
    try:
        children = store.children() if isinstance(store, HdfsStore) else []
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return []
    # A file is listed with no name. A folder's content is fetched by each job's own workers.
    return [child for child in children if not child.name]


def _on_default_file_system(url: str, default: str) -> str | None:
    """Return the full URL of a file on the default file system, or else None.

    skein would copy any other file through the scheduler, and read a local one with its rights.
    """
    scheme = default.partition("://")[0]
    for prefix in (default, f"{scheme}://") if scheme in ("hdfs", "viewfs") else ():
        if url.startswith(prefix) and _PLAIN_PATH.fullmatch(url, len(prefix)):
            return default + url.removeprefix(prefix)
    return None


def _docker(image: str) -> dict[str, str]:
    return {
        "YARN_CONTAINER_RUNTIME_TYPE": "docker",
        "YARN_CONTAINER_RUNTIME_DOCKER_IMAGE": image,
        # Ranks reach each other by their nodes' names, on ports of their own choice.
        "YARN_CONTAINER_RUNTIME_DOCKER_CONTAINER_NETWORK": "host",
        # The container has to start our worker, and not the image's entry point.
        "YARN_CONTAINER_RUNTIME_DOCKER_RUN_OVERRIDE_DISABLE": "false",
        # Docker's own has 64 MB, which data loaders and NCCL soon fill.
        "YARN_CONTAINER_RUNTIME_DOCKER_TMPFS_MOUNTS": "/dev/shm",
        # This is expanded inside the image. yarn.nodemanager.admin-env.PATH is appended to it,
        # where it would otherwise replace the image's.
        "PATH": "$PATH",
    }
