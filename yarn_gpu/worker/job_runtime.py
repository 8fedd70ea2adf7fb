"""Makes the job's `runtime` ready in its container."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.runtime import activation, archives, layout, localized, relocation
from yarn_gpu.spec import JobSpec, Runtime
from yarn_gpu.storage.store import Opener
from yarn_gpu.v1.gang_pb2 import Task

_DOCKER_MARKS = ("/.dockerenv", "/run/.containerenv")
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?|zip)$", re.IGNORECASE)
# An attempt that was given up may still be preparing when the next begins.
_preparing = threading.Lock()


def activate_runtime(task: Task, env: dict[str, str], workdir: Path, opener: Opener) -> None:
    """Changes `env`. It blocks, and is called again with a new `workdir` for each attempt."""
    spec = JobSpec.from_proto(task.spec)
    if (runtime := spec.runtime) is None:
        return
    if runtime.image and not _in_docker():
        raise BadInputError(
            f"runtime.image: YARN ignored the image {runtime.image} and started the worker on the "
            "node itself. The operator must enable the LinuxContainerExecutor's Docker runtime."
        )
    with _preparing:
        for extra in localized.extras_of(runtime):
            with _explained(extra.key, extra.url):
                _place(workdir / str(extra.name), _obtain(extra, opener))
        if runtime.kind:
            with _explained(f"runtime.{runtime.kind}", getattr(runtime, runtime.kind)):
                # What a failing script says goes into the job's status, which masks nothing.
                secrets = {name: env.pop(name) for name in spec.secrets if name in env}
                prefix = _prefix(task, runtime, env, workdir, opener)
                activation.activate(prefix, env, own=spec.env)
                env |= secrets
            if runtime.local_source and not runtime.requirements:
                _stand_in(prefix, Path(runtime.local_source), Path(spec.workdir), workdir)


def _prefix(
    task: Task, runtime: Runtime, env: dict[str, str], workdir: Path, opener: Opener
) -> Path:
    if runtime.installed:
        if not os.path.isdir(f"{runtime.installed}/bin"):
            raise BadInputError("this node has no such folder with a bin in it")
        return Path(runtime.installed)
    resource, kind = localized.environment_of(runtime, task), "conda" if runtime.conda else "venv"
    assert resource
    prefix, ready = workdir.with_name("environment"), Path("environment.ready")
    if not ready.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        source = layout.find_root(
            _obtain(resource, opener, may_be_unpacked=not runtime.remote_source), kind
        )
        relocation.relocate(source, prefix, kind, workdir, env)
        ready.touch()
    return prefix


def _obtain(resource: localized.Resource, opener: Opener, *, may_be_unpacked: bool = False) -> Path:
    """What YARN has localized; or else what is fetched now, under the same name."""
    path = Path(resource.link)
    if path.exists():
        return path.resolve()
    source = Path(resource.url)
    if "://" in resource.url:
        folder, _, name = resource.url.rpartition("/")
        source = Path(f"{path}.fetched")
        with opener(f"{folder}/").open(name) as stored, source.open("wb") as file:
            shutil.copyfileobj(stored, file, 4 << 20)
        if not resource.is_archive:
            return source.rename(path).resolve()
    elif not resource.is_archive or (may_be_unpacked and source.is_dir()):
        return source.resolve(strict=True)
    shutil.rmtree(unpacked := Path(f"{path}.unpacked"), ignore_errors=True)
    archives.unpack(source, unpacked, read_only=True)
    Path(f"{path}.fetched").unlink(missing_ok=True)
    return unpacked.rename(path).resolve()


def _place(link: Path, target: Path) -> None:
    if os.path.lexists(link):
        raise BadInputError("the snapshot has that name too. Rename one, or use .gitignore")
    link.symlink_to(target)


def _stand_in(prefix: Path, source: Path, submitted: Path, workdir: Path) -> None:
    """So that a command such as `.venv/bin/python train.py` works as it does at home."""
    if source.is_relative_to(submitted) and not _ARCHIVE.search(source.name):
        link = workdir / source.relative_to(submitted)
        if link.parent.resolve().is_relative_to(workdir.resolve()):
            with contextlib.suppress(OSError):
                link.symlink_to(prefix)


def _in_docker() -> bool:
    """YARN's default executor ignores an image. The NodeManager may be in a container itself."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 0:
            if b".nodemanager.NodeManager" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return False
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return any(map(os.path.exists, _DOCKER_MARKS))


@contextlib.contextmanager
def _explained(key: str, source: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise BadInputError(f"{key}: cannot use {source}: it is missing, or was pruned.") from None
    except (BadInputError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise BadInputError(f"{key}: cannot use {source}: {error}.") from None
