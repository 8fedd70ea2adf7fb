"""A job's one numbered sequence of claims and checkpoint manifests.

Each record is created only if its number is free, so of two masters just one can go on. Each also
lists the checkpoints that are kept, so the last one tells the whole state. None is ever removed.
"""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from yarn_gpu.protocol import leases
from yarn_gpu.storage.documents import FORMAT, encode, from_fields, to_fields
from yarn_gpu.storage.store import CorruptFileError, Store, TooLargeError
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint


class SupersededError(Exception):
    """A later allocation has claimed the job."""


class Records:
    """Reads and appends a job's records, which is how one master shuts out an earlier one."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def kept(self) -> dict[int, Checkpoint]:
        """The checkpoints that are kept, by record number, newest first."""
        return self._manifests(self._last()[1]["kept"])

    def claim(self, allocation: int, silence_s: float = 0) -> tuple[int, dict[int, Checkpoint]]:
        """Take the next number. Returns it, and what is kept, which nobody else can now change."""
        number, kept = self._claim(allocation, allocation, silence_s)
        return number, self._manifests(kept)

    def fence(self, allocation: int) -> None:
        """Claim the folder for the allocation after this one, unless a later one has claimed it.

        That master may be running already, and a second claim would end it.
        """
        with contextlib.suppress(SupersededError):
            self._claim(allocation, allocation + 1, silence_s=0)

    def _claim(self, allocation: int, owner: int, silence_s: float) -> tuple[int, list[int]]:
        while True:
            number, last = self._last(allocation)
            with contextlib.suppress(FileExistsError):
                self._create(number + 1, "claim", owner, last["kept"], silence_s=silence_s)
                return number + 1, last["kept"]

    def check_claim(self, allocation: int) -> None:
        self._last(allocation)

    def last_silence_s(self) -> float:
        """The `silence_timeout` of the last master that recorded one in its claim."""
        for number in range(self._last()[0], 0, -1):
            silence_s = self._read(number).get("silence_s")
            if silence_s and isinstance(silence_s, int | float):
                return min(max(silence_s, leases.MIN_SILENCE_S), leases.MAX_SILENCE_S)
        return leases.MIN_SILENCE_S

    def publish(
        self, number: int, allocation: int, checkpoint: Checkpoint, kept: Collection[int]
    ) -> None:
        fields = to_fields(checkpoint)
        try:
            self._create(number, "checkpoint", allocation, kept, checkpoint=fields)
        except FileExistsError:
            # After an error of the store, the first try may have worked all the same.
            found = self._read(number)
            if found["allocation"] != allocation or found.get("checkpoint") != fields:
                raise SupersededError from None

    def _create(
        self, number: int, kind: str, allocation: int, kept: Collection[int], **more: Any
    ) -> None:
        record = {"format": FORMAT, "kind": kind, "allocation": allocation, "kept": sorted(kept)}
        self._store.create(_path(number), encode(record | more))

    def _last(self, allocation: int | None = None) -> tuple[int, dict[str, Any]]:
        names = [name.removesuffix(".json") for name in self._store.names("records")]
        number = max((int(name) for name in names if name.isdecimal()), default=0)
        last = self._read(number)
        if allocation is not None and last["allocation"] > allocation:
            raise SupersededError
        return number, last

    def _read(self, number: int) -> dict[str, Any]:
        """Read a record. If it cannot be read, take its state from the record before it."""
        for earlier in range(number, 0, -1):
            with contextlib.suppress(
                ValueError, KeyError, TypeError, FileNotFoundError, TooLargeError, CorruptFileError
            ):
                record = dict(json.loads(self._store.read(_path(earlier))))
                kept = [int(entry) for entry in record["kept"]]
                whole = {"allocation": int(record["allocation"]), "kept": kept}
                if earlier == number:
                    return record | whole
                return whole | {"kept": [*kept, number]}
        return {"allocation": 0, "kept": [number] if number else []}

    def manifest(self, number: int) -> Checkpoint:
        """Read a manifest. An unreadable one has no place, and is later found to be damaged."""
        found = from_fields(self._read(number).get("checkpoint"), Checkpoint())
        return found or Checkpoint(name=f"record-{number}")

    def _manifests(self, numbers: Collection[int]) -> dict[int, Checkpoint]:
        return {number: self.manifest(number) for number in sorted(numbers, reverse=True)}


def _path(number: int) -> str:
    return f"records/{number:08}.json"
