"""Turns the path in a job's `runtime` into an archive, and reuses earlier work where it can.

What has been built or packed is cached under YARN_GPU_HOME. Deleting that cache loses nothing.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from yarn_gpu.base.files import home, locked, private_folder, write_private
from yarn_gpu.bundles import archives
from yarn_gpu.bundles.environment import base_python, layout, listing, packing
from yarn_gpu.bundles.environment.interpreter import BROUGHT_ARCHIVE, Interpreter
from yarn_gpu.client import requirements
from yarn_gpu.client.reporting import Reporter
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.spec import Runtime

_CACHE_KEEP_S = 30 * 86400
# This is part of every cache key, so a version with another layout uses other folders.
_CACHE_FORMAT = 1


class Source:
    """An environment on the submitter's machine. The constructor checks it, for a dry run too."""

    def __init__(self, runtime: Runtime, workdir: Path, reporter: Reporter) -> None:
        assert runtime.local_source
        self.path = Path(runtime.local_source)
        self._key = f"runtime.{runtime.kind}"
        self._kind = "conda" if runtime.conda else "venv"
        self._workdir = Path(os.path.realpath(workdir))
        self._reporter = reporter
        self._recipe: requirements.Recipe | None = None
        with self._explained():
            self.path.stat()
            if runtime.requirements:
                python = requirements.find_python(runtime.python)
                self._recipe = requirements.Recipe(self.path, python, self._workdir)
            elif self.path.is_dir():
                layout.check_kind(self.path, self._kind)
                packing.portable_paths(self.path, self._workdir)
            elif not self.path.is_file():
                raise BadInputError("it is neither a folder nor an archive")

    def check_platform(self, platform: str) -> None:
        """Refuse an environment for another platform. Only workers can judge an archive."""
        with self._explained():
            if self._kind == "venv" and self.path.is_dir():
                layout.check_wheels(self.path, platform)
            elif (self._recipe or self.path.is_dir()) and platform != layout.this_platform():
                raise BadInputError(
                    f"this machine is {layout.this_platform()}, but the nodes are {platform}. "
                    "Make the environment on a machine like them"
                )

    def ship(
        self,
        is_there: Callable[[str], bool],
        send: Callable[[str, Path], None],
        node_python: str = "",
    ) -> str:
        """Pack and send the environment unless the scheduler has it, and return its id.

        A virtualenv brings its Python unless that has the version `node_python`.
        """
        with contextlib.ExitStack() as stack:
            with self._explained():
                key = (
                    self._recipe.key if self._recipe else (self._kind, os.path.realpath(self.path))
                )
                folder = stack.enter_context(_cache_folder(key, self._waiting))
                origin = self.path
                if self._recipe:
                    self._recipe.build(origin := folder / "venv", self._reporter.say)
                fingerprint = self._fingerprint(origin)
            archive, note = folder / "environment.tar", folder / "packed.json"
            known = _remembered(note)
            cached_as = f"{fingerprint} for Python {node_python}"
            environment_id = known.get(cached_as) or known.get(cached_as + str(self._workdir))
            if not (environment_id and is_there(environment_id)):
                if not (environment_id and archive.exists()):
                    with self._explained():
                        note.unlink(missing_ok=True)
                        environment_id, only_here = self._pack(
                            origin, archive, fingerprint, node_python
                        )
                        if only_here:
                            cached_as += str(self._workdir)
                        write_private(note, json.dumps({cached_as: environment_id}).encode())
                try:
                    send(environment_id, archive)
                except BadInputError:
                    archive.unlink()  # The scheduler has refused it.
                    raise
            archive.unlink(missing_ok=True)
            return environment_id

    def _waiting(self) -> None:
        self._reporter.say(f"Waiting for another submit that is sending {self.path}.")

    def _fingerprint(self, origin: Path) -> str:
        if origin.is_file():
            return listing.fingerprint([listing.Entry("", "", origin.stat())])
        listed = list(listing.entries(origin, follow=self._kind == "venv", compiled=False))
        changed = packing.portable_paths(origin, self._workdir)
        listed.append(listing.Entry(ascii(changed), "", origin.stat()))
        return listing.fingerprint(listed)

    def _pack(
        self, origin: Path, archive: Path, fingerprint: str, node_python: str
    ) -> tuple[str, bool]:
        """Write the archive. Return its id, and whether it is valid only for this workdir."""
        scratch = archive.with_name("scratch")
        archive.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        self._reporter.say(f"Preparing {self.path}. This is done again only when it changes.")
        try:
            root = self._as_folder(origin, scratch)
            changed = packing.portable_paths(origin if origin.is_dir() else root, self._workdir)
            packing.compile_modules(root)
            # An archive's links were not made for this machine, and must not reach its files.
            entries = list(listing.entries(root, follow=root == origin, compiled=True))
            if self._kind == "venv" and node_python not in ("", layout.python_version(root)):
                entries += self._python_of(root, scratch)
            total = sum(entry.status.st_size for entry in entries)
            with (
                self._reporter.count("Packing", total) as wrote,
                (scratch / "tar").open("wb") as out,
            ):
                environment_id = packing.pack(entries, changed, out, wrote)
            if self._fingerprint(origin) != fingerprint:
                raise BadInputError("it changed while it was being packed. Submit again")
            (scratch / "tar").rename(archive)
            # What an archive's editable installs become depends on the workdir.
            return environment_id, bool(changed) and origin.is_file()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _python_of(self, venv: Path, scratch: Path) -> list[listing.Entry]:
        """Pack a virtualenv's Python as one file, which only a node that lacks it unpacks."""
        if (venv / BROUGHT_ARCHIVE).exists():
            return []
        version = layout.python_version(venv)
        program = base_python.installed(venv, os.environ).get(version)
        if program is None or sys.platform != "linux":
            self._reporter.say(
                f"Warning: {self.path} needs Python {version} for Linux. This machine has none to "
                "send along, so the job can run only on nodes that have it."
            )
            return []
        python = Interpreter.of(program)
        with (path := scratch / BROUGHT_ARCHIVE).open("wb") as out:
            packing.pack([*python.relinked(scratch), *python.library], {}, out)
        return [listing.Entry(BROUGHT_ARCHIVE, str(path), path.stat())]

    def _as_folder(self, origin: Path, scratch: Path) -> Path:
        if origin.is_dir() and self._kind == "venv":
            return origin
        packed = origin
        if origin.is_dir():
            packed = _conda_pack(origin, scratch / "conda.tar", self._reporter)
        archives.unpack(packed, scratch / "unpacked")
        (scratch / "conda.tar").unlink(missing_ok=True)
        return layout.find_root(scratch / "unpacked", self._kind)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BadInputError as error:
            raise BadInputError(f"{self._key}: cannot use {self.path}: {error}.") from None
        except OSError as error:
            where = f" ({error.filename})" if error.filename not in (None, str(self.path)) else ""
            cause = f"{error.strerror or error}{where}"
            if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
                raise BadInputError(f"{self._key}: cannot use {self.path}: {cause}.") from None
            raise YarnGpuError(
                f"{self._key}: cannot pack {self.path}: {cause}. That takes twice its size in "
                "YARN_GPU_HOME, for a while."
            ) from None


def _remembered(note: Path) -> dict[str, str]:
    try:
        return dict(json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _conda_pack(prefix: Path, output: Path, reporter: Reporter) -> Path:
    import conda_pack  # slow to import, and only a conda environment needs it

    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            environment = conda_pack.CondaEnv.from_prefix(
                os.path.realpath(prefix), ignore_editable_packages=True
            )
            # conda-pack's order of files is random, and it ends up in bin/conda-unpack.
            environment.files.sort(key=lambda file: file.target)
            environment.pack(str(output), format="tar")
    except conda_pack.CondaPackException as error:
        raise BadInputError(f"conda-pack says: {str(error).strip().rstrip('.')}") from None
    if any("package cache" in str(warning.message) for warning in warned):
        reporter.say(
            "Warning: some packages are no longer in conda's package cache, so their binaries "
            f"will still look for files in {prefix}. If the job needs those, install them again."
        )
    return output


@contextlib.contextmanager
def _cache_folder(key: object, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Lock and give the folder for `key`. Another process that wants it waits."""
    root = private_folder(private_folder(home()) / "environments")
    folder = root / hashlib.sha256(ascii((_CACHE_FORMAT, key)).encode()).hexdigest()[:16]
    with locked(folder.with_suffix(".lock"), on_wait):
        os.utime(private_folder(folder))
        _evict(root)
        yield folder


def _evict(root: Path) -> None:
    for folder in filter(Path.is_dir, root.iterdir()):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _CACHE_KEEP_S:
                with folder.with_suffix(".lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
