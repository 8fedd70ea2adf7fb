"""What a runtime has on HDFS, and the names by which a worker looks for it in its container."""

from typing import NamedTuple

from yarn_gpu.spec import Runtime
from yarn_gpu.v1.gang_pb2 import Task


class Resource(NamedTuple):
    # Ours, since YARN puts it into a shell script.
    link: str
    url: str
    is_archive: bool
    # In the job file.
    key: str
    # In the working folder. None for the environment.
    name: str | None = None

    @property
    def zip_link(self) -> str | None:
        """YARN unpacks a zip's symlinks as plain files, so a worker gets the zip too, to check."""
        is_zip = self.is_archive and self.url.lower().endswith(".zip")
        return f"{self.link}-zip" if is_zip else None


def environment_of(runtime: Runtime, task: Task | None = None) -> Resource | None:
    """Without `task`, only one that the user has put on HDFS."""
    url = runtime.remote_source or (task.environment_url if task else "")
    return Resource("job-environment", url, True, f"runtime.{runtime.kind}") if url else None


def extras_of(runtime: Runtime) -> list[Resource]:
    return [
        Resource(f"job-{key}-{number}", url, key == "archives", f"runtime.{key}.{name}", name)
        for key, extras in (("files", runtime.files), ("archives", runtime.archives))
        for number, (name, url) in enumerate(sorted(extras.items()))
    ]


def resources_of(runtime: Runtime, task: Task | None = None) -> list[Resource]:
    environment = environment_of(runtime, task)
    return [*([environment] if environment else []), *extras_of(runtime)]
