"""Reads the ResourceManager's JSON, whose shapes differ between Hadoop's releases."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from yarn_gpu_scheduler.core.model.resources import Resources

GPU = "yarn.io/gpu"
UNLIMITED = 2**63 - 1
# What reading a reply of an unexpected shape can raise.
SHAPE_ERRORS = (AttributeError, KeyError, TypeError, ValueError)
# Java may cut a text in the middle of a surrogate pair, and the half that is left is no character.
_PAIR_OR_HALF = re.compile(rb"\\u[dD](?:([89abAB]..\\u[dD][c-fC-F]..)|[89a-fA-F]..)")

Json = dict[str, Any]


def listed(parent: Json, wrapper: str, key: str) -> list[Json]:
    """Return `parent[wrapper][key]` as a list.

    An empty list may be null, `{}` or absent, and a list of one may be its bare element.
    """
    found = (parent.get(wrapper) or {}).get(key) or []
    return found if isinstance(found, list) else [found]


def entries(body: bytes, wrapper: str, key: str) -> Iterator[Json]:
    """Parse a reply that is one list, which has megabytes on a large cluster.

    The entries are parsed one at a time, so that other threads can answer calls meanwhile.
    """
    text = _PAIR_OR_HALF.sub(lambda found: found[0] if found[1] else rb"\ufffd", body)
    found = getattr(getattr(_list_decoder(wrapper, key).decode(text), wrapper), key, None) or []
    return map(msgspec.json.decode, found) if isinstance(found, list) else iter([found])


@functools.cache
def _list_decoder(wrapper: str, key: str) -> msgspec.json.Decoder[Any]:
    inner: Any = msgspec.defstruct("Wrapper", [(key, list[msgspec.Raw] | Json | None, None)])
    return msgspec.json.Decoder(msgspec.defstruct("Reply", [(wrapper, inner | None, None)]))


def resources(reply: Json | None) -> Resources:
    reply = reply or {}
    kinds = listed(reply, "resourceInformations", "resourceInformation")
    return Resources(
        gpus=sum(int(kind["value"]) for kind in kinds if kind["name"] == GPU),
        cpus=int(reply.get("vCores", 0)),
        memory_mib=int(reply.get("memory", 0)),
    )
