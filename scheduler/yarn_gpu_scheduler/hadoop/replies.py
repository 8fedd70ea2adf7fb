"""The ResourceManager's JSON, whose shapes differ between Hadoop's releases."""

import json
from typing import Any

from yarn_gpu_scheduler.core.model.resources import Resources

GPU = "yarn.io/gpu"
UNLIMITED = 2**63 - 1
# What reading a reply of an unexpected shape can raise.
SHAPE_ERRORS = (AttributeError, KeyError, TypeError, ValueError)

Json = dict[str, Any]


def listed(parent: Json, wrapper: str, key: str) -> list[Json]:
    """Return `parent[wrapper][key]` as a list.

    An empty list may be null, `{}` or absent, and a list of one may be its bare element.
    """
    found = (parent.get(wrapper) or {}).get(key) or []
    return found if isinstance(found, list) else [found]


def entries(body: bytes, wrapper: str, key: str) -> list[Json]:
    """Parse a reply that is one list. msgspec would refuse Java's cut surrogate pairs."""
    return listed(json.loads(body), wrapper, key)


def resources(reply: Json | None) -> Resources:
    reply = reply or {}
    kinds = listed(reply, "resourceInformations", "resourceInformation")
    return Resources(
        gpus=sum(int(kind["value"]) for kind in kinds if kind["name"] == GPU),
        cpus=int(reply.get("vCores", 0)),
        memory_mib=int(reply.get("memory", 0)),
    )
