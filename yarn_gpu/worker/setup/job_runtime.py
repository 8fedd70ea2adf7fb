"""Makes the job's `runtime` ready in its container."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment import activation, copying, layout, localized, relocation
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec, Runtime
from yarn_gpu.storage.store import Opener
from yarn_gpu.v1.gang_pb2 import Task

_log = logging.getLogger(__name__)
_DOCKER_MARKS = ("/.dockerenv", "/run/.containerenv")
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?|zip)$", re.IGNORECASE)
# An attempt that was given up may still be preparing when the next begins.
_preparing = threading.Lock()


def activate_runtime(
    task: Task, env: dict[str, str], workdir: Path, opener: Opener, copies: Mapping[str, Path] = {}
) -> None:
    """Put the runtime into `workdir` and `env`. It blocks, and is called for each attempt.

    `copies` are those of `runtime.files` that are in the container already, by name.
    """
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
                name = str(extra.name)
                _place(workdir / name, copies.get(name) or _own_copy(extra, opener))
        if runtime.kind:
            with _explained(f"runtime.{runtime.kind}", getattr(runtime, runtime.kind)):
                # What a failing script says goes into the job's status, which masks nothing.
                secrets = {name: env.pop(name) for name in spec.secrets if name in env}
                prefix = _prefix(task, runtime, env, workdir, opener)
                activation.activate(prefix, env, own=spec.env)
                env |= secrets
            # Outside a project uv never syncs, and it would warn of the variable.
            if not (runtime.installed or runtime.conda) and any(workdir.rglob("pyproject.toml")):
                # `uv run` would take our paths for changes, and reinstall over the network.
                env.setdefault("UV_NO_SYNC", "1")
                env.setdefault("UV_PROJECT_ENVIRONMENT", str(prefix))
            if runtime.local_source and not runtime.requirements:
                _link_local_source(prefix, Path(runtime.local_source), Path(spec.workdir), workdir)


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
        folder = _environment(resource, opener, is_upload=not runtime.remote_source)
        source = layout.find_root(folder, kind)
        relocation.relocate(source, prefix, kind, workdir, env)
        ready.touch()
    return prefix


def _environment(resource: localized.Resource, opener: Opener, *, is_upload: bool) -> Path:
    if not (is_upload and os.path.isdir(resource.url)):
        return _cached(resource) or _fetched(resource, opener)
    # The local backend has unpacked it, and keeps the archive beside it. Release 0.1.0 kept none.
    folder, archive = Path(resource.url), f"{resource.url}.tar"
    if os.path.exists(archive) and not _is_intact(folder, folder):
        return _fetched(resource._replace(url=archive), opener)
    return folder.resolve()


def _own_copy(resource: localized.Resource, opener: Opener) -> Path:
    """Copy an extra file or archive, so that the job's changes to it stay in this container."""
    if os.path.lexists(copy := Path(f"{resource.link}.copy").absolute()):
        return copy
    if "://" in resource.url or resource.is_archive:
        if (source := _cached(resource)) is None:
            return _fetched(resource, opener)
    elif not (source := Path(resource.url).resolve(strict=True)).is_file():
        return source
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        copying.copy_data(source, partial := Path(scratch, "copy"))
        return partial.rename(copy)


def _cached(resource: localized.Resource) -> Path | None:
    """Return what YARN has localized, unless it has lost its symlinks or a job has changed it."""
    if not os.path.exists(resource.link):
        return None
    zipped = resource.zip_link
    if zipped and os.path.exists(zipped) and archives.has_symlinks(Path(zipped)):
        return None
    path = Path(resource.link).resolve()
    # YARN downloads each resource into a folder of its own, and renames that folder last.
    return path if _is_intact(path, path.parent) else None


def _is_intact(path: Path, renamed_last: Path) -> bool:
    if copying.is_changed(path, renamed_last.stat().st_ctime_ns):
        _log.warning("%s was changed after it was cached, so this worker fetches its own.", path)
        return False
    return True


def _fetched(resource: localized.Resource, opener: Opener) -> Path:
    """Fetch the resource into this container, unless that has been done."""
    if (path := Path(f"{resource.link}.own").absolute()).exists():
        return path
    source = Path(resource.url)
    if "://" in resource.url:
        folder, _, name = resource.url.rpartition("/")
        source = Path(f"{path}.fetched")
        with opener(f"{folder}/").open(name) as stored, source.open("wb") as file:
            shutil.copyfileobj(stored, file, 4 << 20)
        if not resource.is_archive:
            source.chmod(0o555)
            return source.rename(path)
    shutil.rmtree(unpacked := Path(f"{path}.unpacked"), ignore_errors=True)
    archives.unpack(source, unpacked, read_only=True)
    Path(f"{path}.fetched").unlink(missing_ok=True)
    return unpacked.rename(path)


def _place(link: Path, target: Path) -> None:
    if os.path.lexists(link):
        raise BadInputError("the snapshot has that name too. Rename one, or use .gitignore")
    link.symlink_to(target)


def _link_local_source(prefix: Path, source: Path, submitted: Path, workdir: Path) -> None:
    """Link the environment where it was at submit, so that `.venv/bin/python train.py` works."""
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
