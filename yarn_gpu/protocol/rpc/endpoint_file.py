"""A `client.yaml` that somebody wrote by hand."""

from pathlib import Path

import msgspec

from yarn_gpu.base import yamlfile
from yarn_gpu.protocol.rpc.endpoint import Endpoint


class _EndpointFile(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    token: str = ""
    certificate: str = ""
    principal: str = ""


def load_endpoint(path: Path) -> Endpoint:
    return Endpoint(**msgspec.structs.asdict(yamlfile.load(path, _EndpointFile)))
