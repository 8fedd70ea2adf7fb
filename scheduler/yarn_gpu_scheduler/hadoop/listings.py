"""The ResourceManager's lists, which have megabytes on a large cluster and are read each poll.

Parsing one whole would hold the interpreter, and so the event loop, for a tenth of a second. So
it is only cut into its entries, and of each only the keys that we read are parsed.
"""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from yarn_gpu_scheduler.hadoop.replies import Json, listed

Entry = TypeVar("Entry")

_ENTRIES_AT_ONCE = 20
_PAUSE_S = 0.002


def with_pauses(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The event loop gives up the interpreter at each system call, so it needs spells to itself."""
    for count, entry in enumerate(entries, 1):
        if count % _ENTRIES_AT_ONCE == 0:
            time.sleep(_PAUSE_S)
        yield entry


class Listing:
    """Reads what `replies.listed(reply, wrapper, key)` would."""

    def __init__(self, wrapper: str, key: str, wanted: str) -> None:
        self._path = (wrapper, key)
        inner: Any = msgspec.defstruct(
            "Entries", [("entries", list[msgspec.Raw] | Json | None, None)], rename={"entries": key}
        )
        outer = msgspec.defstruct(
            "Reply", [("inner", inner | None, None)], rename={"inner": wrapper}
        )
        entry = msgspec.defstruct("Entry", [(name, Any, msgspec.UNSET) for name in wanted.split()])
        self._reply: Any = msgspec.json.Decoder(outer)
        self._entry: Any = msgspec.json.Decoder(entry)

    def entries(self, body: bytes) -> Iterator[Json]:
        """Raises one of `MISSHAPEN` for any other shape."""
        try:
            inner = self._reply.decode(body).inner
        except msgspec.DecodeError:
            # It is stricter than Java's writers: one cut surrogate pair would hide the whole list.
            yield from listed(json.loads(body), *self._path)
            return
        found = (inner and inner.entries) or []
        if isinstance(found, dict):
            yield found
            return
        for raw in with_pauses(found):
            fields = msgspec.structs.asdict(self._entry.decode(raw))
            yield {key: value for key, value in fields.items() if value is not msgspec.UNSET}
