"""Copies stored files from one store to another, checking them on the way. Calls block."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from yarn_gpu.storage.checkpoints.files import OUR_PREFIX
from yarn_gpu.storage.downloads import Reader, reading_order
from yarn_gpu.storage.entries import Entry, Kind
from yarn_gpu.storage.store import Store, file_of

_THREADS = 4


def copy_content(
    entries: Sequence[Entry],
    new_reader: Callable[[], Reader],
    store: Store,
    folder: str,
    name_of: Callable[[str], str],
    *,
    pack: bool = True,
) -> list[Entry]:
    """Returns the entries in their order, with their new names in `folder`. Raises DamagedError.

    `name_of` names a file by its path. With `pack`, files that were packed together stay so.
    """
    copied = [replace(entry, place="", stored_path="", offset=None) for entry in entries]
    groups: dict[str, list[int]] = {}
    packs: dict[tuple[str, str], str] = {}
    sizes: dict[str, int] = {}
    for index, entry in sorted(enumerate(entries), key=lambda each: reading_order(each[1])):
        if entry.kind != Kind.FILE:
            continue
        if pack and entry.offset is not None:
            name = packs.setdefault(
                (entry.place, entry.stored_path), f"{OUR_PREFIX}pack-{len(packs)}"
            )
            offset = sizes.get(name, 0)
            sizes[name] = offset + entry.size_bytes
            copied[index] = replace(copied[index], stored_path=name, offset=offset)
        else:
            name = name_of(entry.path)
            copied[index] = replace(copied[index], stored_path=name)
        groups.setdefault(name, []).append(index)

    def pieces(indexes: list[int]) -> Iterator[bytes]:
        with contextlib.closing(new_reader()) as reader:
            for index in indexes:
                yield from reader.read(entries[index])

    def copy_one(name: str) -> None:
        store.create_from(f"{folder}/{name}", file_of(pieces(groups[name])))

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(copy_one, groups))
    return copied
