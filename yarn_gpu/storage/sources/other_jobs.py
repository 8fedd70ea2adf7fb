"""Lists the files that a `job://` source stands for. Calls block."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from yarn_gpu.base.units import some
from yarn_gpu.errors import BadInputError
from yarn_gpu.storage.checkpoints.content import as_one_folder, read_content
from yarn_gpu.storage.entries import WORK, DamagedError, Entry, Kind, folders_of, printable, top_of
from yarn_gpu.storage.job_folder import JobFolder
from yarn_gpu.storage.output_files import OutputFiles
from yarn_gpu.storage.sources import globs
from yarn_gpu.storage.sources.listing import Listing, NoMatchError, list_url
from yarn_gpu.storage.store import Child, Opener
from yarn_gpu.v1.gang_pb2 import BoundSource

_MAX_LINK_HOPS = 8


class _Selection(NamedTuple):
    entries: list[Entry]
    # If one file was named, this is its path.
    only: str = ""


def list_job_files(source: BoundSource, path: str, opener: Opener) -> Listing:
    """The files are laid out as a download has them. With `path`, only what that names is."""
    folder = JobFolder(source.folder, opener(source.folder))
    stored = _checkpoint(folder, source) if source.checkpoint else _outputs(folder, source, path)
    if not stored:
        what = f"checkpoint {source.checkpoint}" if source.checkpoint else "outputs"
        raise BadInputError(f"job {source.job_id} has no files in its {what}")
    if not (selected := _select(stored, path)):
        names = sorted({printable(top_of(entry.path))[:100] for entry in stored})
        raise BadInputError(f"it has no {path}. At the top it has {some(names, 10)}")
    entries, only = selected
    versions = {e.path: f"{e.path} {e.sha256} {e.modified_ns} {e.mode}" for e in entries}
    return Listing(entries, versions, only)


def _checkpoint(folder: JobFolder, source: BoundSource) -> list[Entry]:
    for checkpoint in folder.records.kept().values():
        if checkpoint.name == source.checkpoint:
            return as_one_folder(read_content(checkpoint, folder))
    raise DamagedError(f"checkpoint {source.checkpoint} is missing")


def _outputs(folder: JobFolder, source: BoundSource, path: str) -> list[Entry]:
    files = OutputFiles(folder.store, source.first_attempt, source.last_attempt)
    outputs, warnings = files.listing()
    if not files.is_whole:
        raise BadInputError(f"not all of its files can be listed. {warnings[0].rstrip('.')}")
    # A job can succeed with a working folder that is over the limit, and stored only in part.
    if source.last_attempt in files.over_limit and not source.may_be_partial:
        work = [replace(o.entry, path=o.path) for o in outputs if top_of(o.entry.path) == WORK]
        if (selected := _select(work, path)) and not selected.only:
            raise BadInputError(
                f"job {source.job_id} stored only a part of its working folder, which was over the "
                "limit. Have it write its results to $YARN_GPU_OUTPUT_DIR, or take what there is "
                f"with `--set after.ended={source.job_id}`"
            )
    return [replace(each.entry, path=each.path, place=folder.url) for each in outputs]


def _select(entries: list[Entry], wanted: str) -> _Selection | None:
    """Return the file, the folder or the matches of the glob, or None if there is no such thing."""
    if not wanted:
        return _Selection(entries)
    by_path, path = {entry.path: entry for entry in entries}, wanted
    for _ in range(_MAX_LINK_HOPS):
        if (found := by_path.get(path)) and found.kind == Kind.LINK:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), found.target))
    if found and found.kind == Kind.FILE:
        name = posixpath.basename(wanted)
        return _Selection([replace(found, path=name)], name)
    below = [e for e in entries if e.path.startswith(f"{path}/")]
    if below or (found and found.kind == Kind.FOLDER):
        return _Selection([replace(entry, path=entry.path[len(path) + 1 :]) for entry in below])
    return _matches(by_path, wanted) if globs.is_glob(wanted) else None


def _matches(by_path: dict[str, Entry], pattern: str) -> _Selection | None:
    tree: dict[str, dict[str, Child]] = defaultdict(dict)
    for path, entry in by_path.items():
        for each in (*folders_of(path), path):
            parent, _, name = each.rpartition("/")
            tree[parent][name] = Child(name, each != path or entry.kind == Kind.FOLDER, 0, 0, 0, "")

    def children(url: str) -> list[Child]:
        if (folder := url.strip("/")) not in tree:
            raise FileNotFoundError(url)
        return list(tree[folder].values())

    try:
        found = list_url(f"/{pattern}", children).entries
    except (FileNotFoundError, NoMatchError):
        return None
    top = globs.split(pattern)[0]
    return _Selection([replace(by_path.get(top + e.path, e), path=e.path) for e in found])
