"""A job's one numbered sequence of claims and checkpoint manifests.

Each record is created only if its number is free, so of two masters just one can go on. Each also
lists the checkpoints that are kept, so the last one tells the whole state.

A manifest is removed with its checkpoint, and a claim once it is old. So a master that was paused
can create a record under a number that was freed. The last record is never removed, so such a
record is not the last, and no reader uses it. Each writer checks this before it goes on.
"""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from yarn_gpu.protocol import leases
from yarn_gpu.storage.documents import FORMAT, encode, from_fields, to_fields
from yarn_gpu.storage.store import CorruptFileError, Store, TooLargeError
from yarn_gpu.v1.checkpoint_pb2 import Checkpoint

_UNREADABLE = (ValueError, KeyError, TypeError, FileNotFoundError, TooLargeError, CorruptFileError)
_READ_TRIES = 3
# So many earlier claims stay, so that a replaced master nearly always finds its next number taken.
SPARE_CLAIMS = 10


class SupersededError(Exception):
    """A later allocation has claimed the job."""


class Records:
    """Reads and appends a job's records, which is how one master shuts out an earlier one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # The number and the allocation of the last record that this object has created.
        self._created = (0, 0)
        # The manifests of format 1 that have been read. Its masters do not check where their claim
        # has landed, so these numbers are never freed.
        self._permanent: set[int] = set()

    def kept(self) -> dict[int, Checkpoint]:
        """The checkpoints that are kept, by record number, newest first."""
        for _ in range(_READ_TRIES):
            kept = self._manifests(self._read_last(self._last_number())["kept"])
            # A running master may have pruned one since it was listed.
            if all(checkpoint.place for checkpoint in kept.values()):
                break
        return kept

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
        number = self._last_number()
        while True:
            kept = self._unless_later(number, allocation)["kept"]
            try:
                self._create(number + 1, "claim", owner, kept, silence_s=silence_s)
            except FileExistsError:
                number = self._last_number()
                continue
            # The master may have published and pruned this very number meanwhile.
            claimed, number = number + 1, self._last_number()
            if number == claimed:
                return claimed, kept

    def check_claim(self, allocation: int) -> None:
        """Raises SupersededError if a later allocation has claimed the job."""
        # A manifest may be large, so our own is not read back.
        if ((number := self._last_number()), allocation) != self._created:
            self._unless_later(number, allocation)

    def last_silence_s(self) -> float:
        """The `silence_timeout` of the last master that recorded one in its claim."""
        for number in self._numbers():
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

    def check_published(self, number: int) -> None:
        """Raises SupersededError unless the manifest is the last record, or that one keeps it."""
        last = self._last_number()
        if last != number and number not in self._read_last(last)["kept"]:
            raise SupersededError

    def is_last(self, number: int) -> bool:
        """Whether no record follows this one. If so, its number has never been freed."""
        return self._last_number() == number

    def prune_claims(self, claimed: int, kept: Collection[int]) -> None:
        """Remove the old claims before record `claimed`, which lists `kept`."""
        earlier = [number for number in self._numbers() if number < claimed and number not in kept]
        for number in earlier[SPARE_CLAIMS:]:
            if self._read(number).get("kind") == "claim":
                self._store.remove(_path(number))

    def prune(self, dropped: dict[int, Checkpoint]) -> None:
        """Remove the manifests that a published record no longer keeps."""
        for number, checkpoint in dropped.items():
            # A record that could not be read may be a claim.
            if checkpoint.place and number not in self._permanent:
                self._store.remove(_path(number))

    def _create(
        self, number: int, kind: str, allocation: int, kept: Collection[int], **more: Any
    ) -> None:
        record = {"format": FORMAT, "kind": kind, "allocation": allocation, "kept": sorted(kept)}
        self._store.create(_path(number), encode(record | more, indent=None))
        self._created = (number, allocation)

    def _numbers(self) -> list[int]:
        """The newest comes first."""
        names = (name.removesuffix(".json") for name in self._store.names("records"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def _last_number(self) -> int:
        return next(iter(self._numbers()), 0)

    def _unless_later(self, number: int, allocation: int) -> dict[str, Any]:
        record = self._read_last(number)
        if record["allocation"] > allocation:
            raise SupersededError
        return record

    def _read_last(self, listed: int) -> dict[str, Any]:
        """Read the record that was listed as the last, or the new last one if it is gone by now.

        The record before a pruned one may be far older, or one that never counted.
        """
        while "kind" not in (record := self._read(listed)):
            if (last := self._last_number()) == listed:
                break
            listed = last
        return record

    def _read(self, number: int) -> dict[str, Any]:
        """Read a record. An unreadable one has no kind, and the state of the record before it."""
        for earlier in self._down_from(number):
            with contextlib.suppress(*_UNREADABLE):
                record = dict(json.loads(self._store.read(_path(earlier))))
                kept = [int(entry) for entry in record["kept"]]
                whole = {"allocation": int(record["allocation"]), "kept": kept}
                if earlier == number:
                    return record | whole
                return whole | {"kept": [*kept, number]}
        return {"allocation": 0, "kept": [number] if number else []}

    def _down_from(self, number: int) -> Iterator[int]:
        if number:
            yield number
            yield from (earlier for earlier in self._numbers() if earlier < number)

    def manifest(self, number: int) -> Checkpoint:
        """Read a manifest. An unreadable one has no place, and is later found to be damaged."""
        record = self._read(number)
        if record.get("format") == 1:
            self._permanent.add(number)
        found = from_fields(record.get("checkpoint"), Checkpoint())
        return found or Checkpoint(name=f"record-{number}")

    def _manifests(self, numbers: Collection[int]) -> dict[int, Checkpoint]:
        return {number: self.manifest(number) for number in sorted(numbers, reverse=True)}


def _path(number: int) -> str:
    return f"records/{number:08}.json"
