"""Reads a `client.yaml` that somebody wrote by hand."""

from pathlib import Path

import msgspec

from yarn_gpu.base import yamlfile


class _EndpointFile(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    token: str = ""
    certificate: str = ""
    principal: str = ""


def load_fields(path: Path) -> dict[str, str]:
    return msgspec.structs.asdict(yamlfile.load(path, _EndpointFile))
