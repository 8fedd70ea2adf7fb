"""Lists a runtime's files on HDFS, with the names under which YARN puts them in a container."""

from typing import NamedTuple

from yarn_gpu.spec import Runtime, job_sources
from yarn_gpu.v1.gang_pb2 import Task


class Resource(NamedTuple):
    """One file or archive that YARN downloads for a container."""

    # yarn-gpu chooses this name, because YARN puts it into a shell script without quoting it.
    link: str
    url: str
    is_archive: bool
    # This is the job-file key that names the resource.
    key: str
    # This is its name in the working folder, or None for the environment.
    name: str | None = None

    @property
    def zip_link(self) -> str | None:
        """The name of the packed zip. YARN unpacks symlinks as files, so workers check for them."""
        is_zip = self.is_archive and self.url.lower().endswith(".zip")
        return f"{self.link}-zip" if is_zip else None


def environment_of(runtime: Runtime, task: Task | None = None) -> Resource | None:
    """Return the environment's archive on HDFS: the user's own, or else the uploaded one."""
    url = runtime.remote_source or (task.environment_url if task else "")
    return Resource("job-environment", url, True, f"runtime.{runtime.kind}") if url else None


def extras_of(runtime: Runtime) -> list[Resource]:
    return [
        Resource(f"job-{key}-{number}", url, key == "archives", f"runtime.{key}.{name}", name)
        for key, extras in (("files", runtime.files), ("archives", runtime.archives))
        for number, (name, url) in enumerate(sorted(extras.items()))
    ]


def resources_of(runtime: Runtime, task: Task | None = None) -> list[Resource]:
    """Return all that the runtime takes from a file system, and so not from other jobs."""
    environment = environment_of(runtime, task)
    extras = (extra for extra in extras_of(runtime) if not job_sources.parse(extra.url))
    return [*([environment] if environment else []), *extras]
