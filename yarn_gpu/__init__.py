"""Distributed GPU training on a stock Hadoop YARN cluster."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yarn_gpu.client import Client, has_ended
    from yarn_gpu.client.asynchronous import AsyncClient
    from yarn_gpu.client.scopes import deadline
    from yarn_gpu.protocol.plain import state_name, to_plain
    from yarn_gpu.protocol.rpc.endpoint import Endpoint
    from yarn_gpu.spec import (
        After,
        BestCheckpoint,
        CheckpointPolicy,
        Elastic,
        JobSpec,
        Notify,
        Ranking,
        ResourceRequest,
        Role,
        Runtime,
        Sweep,
        load_spec,
    )

__all__ = [
    "After",
    "AsyncClient",
    "BestCheckpoint",
    "CheckpointPolicy",
    "Client",
    "Elastic",
    "Endpoint",
    "JobSpec",
    "Notify",
    "Ranking",
    "ResourceRequest",
    "Role",
    "Runtime",
    "Sweep",
    "deadline",
    "has_ended",
    "load_spec",
    "state_name",
    "to_plain",
]

# The other names are the spec's.
_MODULES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client",
    "Endpoint": "protocol.rpc.endpoint",
    "deadline": "client.scopes",
    "has_ended": "client",
    "state_name": "protocol.plain",
    "to_plain": "protocol.plain",
}


def _load(name: str) -> object:
    # Names are imported on first use, because ranks import this package
    # where only the standard library is present.
    if name in __all__:
        return getattr(importlib.import_module(f"yarn_gpu.{_MODULES.get(name, 'spec')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
