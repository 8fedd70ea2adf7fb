"""Which shards of `torch.distributed.checkpoint` every rank reads. Calls block.

It saves a value that several ranks have, such as an optimizer's step, in the file of just one of
them. Only its `.metadata` says which, and that is a pickle. No class in it is imported or run here.
"""

import contextlib
import pickle
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from yarn_gpu.storage.downloads import Reader
from yarn_gpu.storage.entries import Entry, Kind
from yarn_gpu.storage.store import file_of

_METADATA = ".metadata"
_SHARD = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_MAX_BYTES = 256 << 20


def read_by_all(entries: Collection[Entry], reader: Reader) -> set[str]:
    """The paths of the shards that hold a value of which some rank has saved no part."""
    ranks: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        folder, name = posixpath.split(entry.path)
        if match := _SHARD.fullmatch(name):
            ranks[folder][name] = match[1]
    paths: set[str] = set()
    for entry in entries:
        folder, name = posixpath.split(entry.path)
        if name == _METADATA and entry.kind == Kind.FILE and folder in ranks:
            # The whole file is checked before any of it is believed.
            pieces = list(reader.read(entry)) if entry.size_bytes <= _MAX_BYTES else []
            names = _with_replicated_values(iter(pieces), ranks[folder])
            paths.update(posixpath.join(folder, name) for name in names)
    return paths


def _with_replicated_values(metadata: Iterator[bytes], ranks: dict[str, str]) -> set[str]:
    """`ranks` are by file name. If the metadata is not understood, any file may be needed."""
    # Unpickling can raise an error of any class.
    with contextlib.suppress(Exception):
        files: dict[str, set[str]] = defaultdict(set)
        for item, stored in _Unpickler(file_of(metadata)).load().state["storage_data"].items():
            files[item.state["fqn"]].add(stored.state["relative_path"])
        everyone = set(ranks.values())
        partial = (names for names in files.values() if {ranks[n] for n in names} != everyone)
        return set().union(*partial)
    return set(ranks)


class _Unpickler(pickle.Unpickler):
    def find_class(self, _module: str, _name: str) -> Any:
        return _Anything


class _Anything:
    """Takes the place of every class and function of a pickle, and keeps an object's fields."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, _key: object, _value: object) -> None:
        pass
