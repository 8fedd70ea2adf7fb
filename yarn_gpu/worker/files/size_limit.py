"""The operator's limit on what a worker stores of its working folder, and advice on large ones."""

import re
from collections import Counter

from yarn_gpu.base.units import format_bytes
from yarn_gpu.storage.entries import WORK, folders_of, printable, top_of
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu.worker.files.folders import State

_DATA_FOLDER = re.compile(r"(^|[-_.])(data|datasets?|downloads?|raw|corpus|cache)($|[-_.])", re.I)
_DATA_FILE = re.compile(r"\.(zip|gz|tgz|bz2|xz|zst|parquet|arrow|tfrecords?|jpe?g|wav|flac)$", re.I)
_LARGE_BYTES = 50 << 20
_LARGE_FILES = 10_000
_NAMED_FOLDERS = 3


def within_limit(state: State, task: Task) -> tuple[State, str]:
    """The newest files that fit, and a warning if any are left out.

    It limits the working folder, but not the output or checkpoint folder. 0 means no limit.
    """
    max_bytes, max_files = task.max_kept_bytes, task.max_kept_files
    files = _working_files(state)
    bytes_left, files_left = max_bytes or float("inf"), max_files or float("inf")
    if sum(files.values()) <= bytes_left and len(files) <= files_left:
        return state, ""
    within = dict(state)
    for path in sorted(files, key=lambda path: state[path].changed_ns, reverse=True):
        if files[path] <= bytes_left and files_left >= 1:
            bytes_left, files_left = bytes_left - files[path], files_left - 1
        else:
            del within[path]
    sizes, counts = Counter[str](), Counter[str]()
    for path, size_bytes in files.items():
        name, slash, _ = path.partition("/")[2].partition("/")
        sizes[name + slash] += size_bytes
        counts[name + slash] += 1
    largest = (counts if files_left < 1 else sizes).most_common(_NAMED_FOLDERS)
    named = ", ".join(_describe(name, sizes[name], counts[name]) for name, _ in largest)
    return within, (
        f"wrote more in its working folder than the limit of {format_bytes(max_bytes)} "
        f"and {max_files:,} files, so only the newest files are stored. The largest: "
        f"{named}. List what need not be kept under `scratch`."
    )


def downloaded_data(state: State) -> str:
    """A sentence about the largest folder that looks like a data set; or ""."""
    sizes, counts = Counter[str](), Counter[str]()
    for path, size_bytes in _working_files(state).items():
        folders = [folder for folder in folders_of(path) if "/" in folder]
        named = (folder for folder in folders if _DATA_FOLDER.search(folder.rpartition("/")[2]))
        if folder := next(named, folders[0] if folders and _DATA_FILE.search(path) else ""):
            sizes[folder] += size_bytes
            counts[folder] += 1
    for folder, size_bytes in sizes.most_common():
        if size_bytes >= _LARGE_BYTES or counts[folder] >= _LARGE_FILES:
            name = f"{folder.partition('/')[2]}/"
            return (
                f"is storing {_describe(name, size_bytes, counts[folder])}, which looks like "
                "downloaded data. If it need not be kept, list it under `scratch`."
            )
    return ""


def _working_files(state: State) -> dict[str, int]:
    return {
        path: found.size_bytes
        for path, found in state.items()
        if found.is_file and top_of(path) == WORK
    }


def _describe(name: str, size_bytes: int, count: int) -> str:
    files = f" in {count:,} files" if count > 1 else ""
    return f"{printable(name)[:200]} ({format_bytes(size_bytes)}{files})"
