"""A worker's own, writable copy of the job's working folder."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from yarn_gpu.bundles import snapshot
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import JobSpec, params
from yarn_gpu.spec.command.evaluation import check_params
from yarn_gpu.spec.snapshot_limits import MAX_TEMPLATE_BYTES
from yarn_gpu.storage.job_folder import JobFolder


def prepare_workdir(
    workdir: Path, folder: JobFolder, snapshot_id: str, spec: JobSpec
) -> dict[str, str]:
    """Returns the paths that were left out of the snapshot, each with the reason."""
    workdir.mkdir()
    left_out = {}
    if snapshot_id:
        with tempfile.TemporaryFile(dir=workdir.parent) as archive:
            with folder.open_snapshot(snapshot_id) as stored:
                shutil.copyfileobj(stored, archive, 4 << 20)
            archive.seek(0)
            if hashlib.file_digest(archive, "sha256").hexdigest() != snapshot_id:
                raise BadInputError(f"The snapshot in {folder.url} is damaged. Submit again.")
            archive.seek(0)
            left_out = snapshot.unpack(archive, workdir)
    for name in spec.templates:
        _fill_template(workdir, name, spec)
    return left_out


def move_search_paths(env: dict[str, str], submitted: str, workdir: Path) -> None:
    """Changes `env`, so that a job does not find code in the folder that it was submitted from."""

    def moved(folder: str) -> str:
        real = Path(os.path.realpath(folder))
        if not (os.path.isabs(folder) and real.is_relative_to(submitted)):
            return folder
        copy = workdir / real.relative_to(submitted)
        # What the snapshot lacks, such as a virtualenv, is used where it is.
        return str(copy) if copy.exists() else folder

    for name in env.keys() & {"PATH", "PYTHONPATH"}:
        env[name] = ":".join(map(moved, env[name].split(":")))


def _fill_template(workdir: Path, name: str, spec: JobSpec) -> None:
    path = (workdir / name).resolve()
    if not path.is_relative_to(workdir.resolve()) or not path.is_file():
        raise BadInputError(f"The template {name} is not a file of the snapshot.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        text = data.decode(errors="surrogateescape")
        # The size is computed first, since many references to a long value could fill memory.
        sizes = {key: len(value.encode()) for key, value in spec.params.items()}
        growth = sum(sizes.get(match[1], 0) for match in params.REFERENCE.finditer(text))
        if len(data) + growth > MAX_TEMPLATE_BYTES:
            raise BadInputError(
                f"filled in, it is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB."
            )
        # A resume can change a param where no client has the template to check.
        check_params(spec, {name: text})
        text = spec.fill(text)
    except BadInputError as error:
        raise BadInputError(f"In the template {name}: {error}") from None
    path.write_bytes(text.encode(errors="surrogateescape"))
