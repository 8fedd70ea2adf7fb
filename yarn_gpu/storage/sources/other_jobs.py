"""Lists the files that a `job://` source stands for. Calls block."""

import posixpath

from msgspec.structs import replace

from yarn_gpu.base.units import some
from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.checkpoints.content import as_one_folder, read_content
from yarn_gpu.storage.entries import DamagedError, Entry, Kind, printable, top_of
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.storage.sources.listing import Listing
from yarn_gpu.storage.store import Opener
from yarn_gpu.v1.gang_pb2 import BoundSource

_MAX_LINK_HOPS = 8


def list_job_files(source: BoundSource, path: str, opener: Opener) -> Listing:
    """The files are laid out as a download has them. With `path`, only that file or folder is."""
    folder = JobFolder(source.folder, opener(source.folder))
    entries = _checkpoint(folder, source) if source.checkpoint else _outputs(folder, source)
    if not entries:
        what = f"checkpoint {source.checkpoint}" if source.checkpoint else "outputs"
        raise BadInputError(f"job {source.job_id} has no files in its {what}")
    entries, only = _select(entries, path) if path else (entries, "")
    versions = {e.path: f"{e.path} {e.sha256} {e.modified_ns} {e.mode}" for e in entries}
    return Listing(entries, versions, only)


def _checkpoint(folder: JobFolder, source: BoundSource) -> list[Entry]:
    for checkpoint in folder.records.kept().values():
        if checkpoint.name == source.checkpoint:
            return as_one_folder(read_content(checkpoint, folder))
    raise DamagedError(f"checkpoint {source.checkpoint} is missing")


def _outputs(folder: JobFolder, source: BoundSource) -> list[Entry]:
    files = OutputFiles(folder.store, source.first_attempt, source.last_attempt)
    outputs, warnings = files.listing()
    if not files.is_whole:
        raise BadInputError(f"not all of its files can be listed. {warnings[0].rstrip('.')}")
    return [replace(each.entry, path=each.path, place=folder.url) for each in outputs]


def _select(entries: list[Entry], wanted: str) -> tuple[list[Entry], str]:
    by_path, path = {entry.path: entry for entry in entries}, wanted
    for _ in range(_MAX_LINK_HOPS):
        if (found := by_path.get(path)) and found.kind == Kind.LINK:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), found.target))
    if found and found.kind == Kind.FILE:
        name = posixpath.basename(wanted)
        return [replace(found, path=name)], name
    below = [e for e in entries if e.path.startswith(f"{path}/")]
    if not (below or (found and found.kind == Kind.FOLDER)):
        names = sorted({printable(top_of(entry.path))[:100] for entry in entries})
        raise BadInputError(f"it has no {wanted}. At the top it has {some(names, 10)}")
    return [replace(entry, path=entry.path[len(path) + 1 :]) for entry in below], ""
