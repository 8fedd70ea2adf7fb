"""Choose what goes into a snapshot, without reading any of it."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from yarn_gpu.base.files import home
from yarn_gpu.bundles.snapshot.walking import Entry, Walk
from yarn_gpu.errors import BadInputError
from yarn_gpu.spec import snapshot_limits

_FIX = (
    "List what the job does not need in .gitignore, keep data on HDFS or a shared path, "
    "or set 'workdir' to a smaller folder. What git tracks is shipped even if it is listed there, "
    "and so is the content of a link into the repository."
)


class Listing(NamedTuple):
    """What a snapshot has, and what was left out of it."""

    # The entries are sorted by name, so each folder comes before its content.
    entries: list[Entry]
    # This gives the reason for each name, such as "is ignored by /project/.gitignore:3".
    left_out: dict[str, str]
    # This gives the target of each link whose content is not shipped.
    outside_links: dict[str, str]


def list_entries(
    workdir: Path,
    *,
    include: Sequence[str],
    templates: Sequence[str],
    leave_out: Sequence[str],
    archive: os.stat_result | None,
) -> Listing:
    """List what is shipped from `workdir`, which must be a real path."""
    own_folder = os.path.realpath(home())
    if str(workdir) == own_folder:
        raise BadInputError(f"{workdir} holds yarn-gpu's own keys; set 'workdir' to another folder")

    environments = [
        os.path.join(os.path.realpath(folder), name)
        for folder, name in map(os.path.split, leave_out)
    ]
    entries: list[Entry] = []
    with contextlib.ExitStack() as stack:
        walk = Walk(str(workdir), own_folder, environments, stack)
        for entry in walk.entries(include):
            if archive and os.path.samestat(os.lstat(entry.source), archive):
                continue
            entries.append(entry)
            if len(entries) > snapshot_limits.MAX_FILES:
                raise _too_many(workdir, entries)

    check_size(workdir, entries)
    listing = Listing(sorted(entries), walk.left_out, walk.outside_links)
    for pattern in include:
        if pattern not in walk.matched_patterns:
            is_there = os.path.lexists(workdir / pattern.lstrip("/"))
            cause = _why_missing(pattern, listing) if is_there else None
            cause = cause or f"{workdir} has no such path. Correct it, or remove it"
            raise BadInputError(f"include: {pattern} matches nothing to ship, since {cause}")
    files = {entry.name for entry in entries if stat.S_ISREG(entry.mode)}
    for template in templates:
        # Filling in a link would write to whatever it points at.
        if str(PurePosixPath(template)) not in files:
            cause = _why_missing(template, listing) or f"it is not a file in {workdir}"
            fix = ". List it under `include`" if " is ignored by " in cause else ""
            raise BadInputError(
                f"the template {template} must be in the snapshot, but {cause}{fix}"
            )
    return listing


def check_size(workdir: Path, entries: list[Entry]) -> None:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[_top(entry)] += entry.size
    if sizes.total() > snapshot_limits.MAX_BYTES:
        largest = ", ".join(f"{name} ({_mib(size)})" for name, size in sizes.most_common(5) if size)
        raise BadInputError(
            f"the snapshot of {workdir} would be {_mib(sizes.total())}, and the limit is "
            f"{_mib(snapshot_limits.MAX_BYTES)}. Largest: {largest}. {_FIX}"
        )


def _why_missing(path: str, listing: Listing) -> str | None:
    links = {entry.name for entry in listing.entries if entry.target}
    for name in map(str, [PurePosixPath(path), *PurePosixPath(path).parents]):
        if name in links:
            return f"{name} is a symlink"
        if name in listing.left_out:
            return f"{name} {listing.left_out[name]}"
    return None


def _too_many(workdir: Path, entries: list[Entry]) -> BadInputError:
    counts = Counter(map(_top, entries)).most_common(5)
    most = ", ".join(f"{name} ({count})" for name, count in counts if count > 1) or "the top level"
    return BadInputError(
        f"the snapshot of {workdir} would be over the limit of {snapshot_limits.MAX_FILES} files "
        f"and folders. Most of those seen are in: {most}. {_FIX}"
    )


def _top(entry: Entry) -> str:
    top, slash, _ = entry.name.partition("/")
    return top + ("/" if slash or stat.S_ISDIR(entry.mode) else "")


def _mib(size: int) -> str:
    return f"{-(-size // 2**20)} MiB"
