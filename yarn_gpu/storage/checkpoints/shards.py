"""Which files of a checkpoint only some workers need, for `checkpoint.restore: own`. Pure.

A file or folder is a shard if other workers saved one beside it whose name differs only in its
numbers, as with `rank-0.pt` and `rank-1.pt`. Every worker needs the rest, such as an index or the
replicated weights that rank 0 saved alone, whatever their size. A worker that saved none of a set
of shards needs them all, since nothing says which it reads: it may be a replica, or an evaluator.
"""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from yarn_gpu.storage.entries import Entry, Kind, folders_of
from yarn_gpu.v1.gang_pb2 import Task

_NUMBER = re.compile(r"[0-9]+")


def shape_of(task: Task) -> str:
    """Equal for two gangs whose workers have the same ranks.

    GPUs count too, since a command such as torchrun starts a rank for each.
    """
    alike = itertools.groupby((slot.role, slot.ranks, slot.resources.gpus) for slot in task.slots)
    return " ".join(f"{role}:{len(list(run))}x{ranks}x{gpus}" for (role, ranks, gpus), run in alike)


def find_shards(
    by_worker: Mapping[int, Iterable[Entry]], merged: Iterable[Entry], worker_count: int
) -> dict[str, frozenset[int]]:
    """By the path of each file that is a shard or lies in one, the workers that need it."""
    if len(by_worker) < 2:
        return {}
    # A copy that a worker only restored does not count where another has written the file since.
    origins = {entry.path: entry.origin for entry in merged if entry.kind == Kind.FILE}
    savers: dict[str, set[int]] = defaultdict(set)
    for worker, entries in by_worker.items():
        for entry in entries:
            if entry.kind == Kind.FILE and origins.get(entry.path) == entry.origin:
                for path in (*folders_of(entry.path), entry.path):
                    savers[path].add(worker)
    families: dict[tuple[str, str], set[frozenset[int]]] = defaultdict(set)
    for path, workers in savers.items():
        families[_family(path)].add(frozenset(workers))
    everyone = frozenset(range(worker_count))
    outsiders = {family: everyone.difference(*sets) for family, sets in families.items()}
    shards = {
        path: outsiders[_family(path)] | workers
        for path, workers in savers.items()
        if any(map(workers.isdisjoint, families[_family(path)]))
    }
    # A shard that lies in another is only for workers that need both.
    found: dict[str, frozenset[int]] = {}
    for path in origins:
        for each in shards.keys() & (*folders_of(path), path):
            found[path] = found.get(path, shards[each]) & shards[each]
    return found


def _family(path: str) -> tuple[str, str]:
    folder, name = posixpath.split(path)
    return folder, _NUMBER.sub("0", name)
