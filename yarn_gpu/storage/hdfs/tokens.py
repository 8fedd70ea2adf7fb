"""The delegation tokens that YARN gives a container, in the file format of Hadoop's Credentials."""

import base64
import contextlib
import io
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

FILE_VARIABLE = "HADOOP_TOKEN_FILE_LOCATION"
# The file systems that the job has tokens for, the default one first.
FILE_SYSTEMS_VARIABLE = "YARN_GPU_FILE_SYSTEMS"
# A margin for clocks that differ. hdfs-native, which a job may use, keeps the same one.
UNUSABLE_S = 60
# YARN's tokens come in version 0. Version 1 is a protobuf, which is left as it is.
_HEADER = b"HDTS\0"
_HDFS = b"HDFS_DELEGATION_TOKEN"


class Token(NamedTuple):
    alias: bytes
    identifier: bytes
    password: bytes
    kind: bytes
    service: bytes

    def __repr__(self) -> str:
        return f"Token({self.kind!r}, {self.service!r})"

    @property
    def issued_s(self) -> float:
        return self._dates()[0]

    @property
    def ends_s(self) -> float:
        """When it can no longer be renewed."""
        return self._dates()[1]

    @classmethod
    def from_url(cls, text: str) -> "Token":
        data = io.BytesIO(base64.urlsafe_b64decode(f"{text}=="))
        return cls(b"", *(_read_bytes(data) for _ in range(4)))

    def for_url(self) -> str:
        """The token in the form that WebHDFS takes."""
        fields = (self.identifier, self.password, self.kind, self.service)
        packed = b"".join(_number(len(field)) + field for field in fields)
        return base64.urlsafe_b64encode(packed).decode().rstrip("=")

    def _dates(self) -> tuple[float, float]:
        data = io.BytesIO(self.identifier[1:])
        _owner, _renewer, _real_user = (_read_bytes(data) for _ in range(3))
        return _read_number(data) / 1000, _read_number(data) / 1000


def hdfs_tokens(content: bytes) -> list[Token]:
    return [token for token in _parse(content)[0] if token.kind == _HDFS]


def with_host_names(content: bytes, file_systems: Iterable[str]) -> bytes:
    """A token file that has each NameNode's token under its host name too, for hdfs-native."""
    tokens, rest = _parse(content)
    by_service = {token.service.decode(): token for token in tokens if token.kind == _HDFS}
    added = {}
    for file_system in file_systems:
        name = urlsplit(file_system).netloc
        if by_service and name not in by_service:
            for address in by_service.keys() & _addresses(file_system):
                added[name] = by_service[address]._replace(
                    alias=name.encode(), service=name.encode()
                )
    if not added:
        return content
    tokens += added.values()
    fields = (_number(len(field)) + field for token in tokens for field in token)
    return _HEADER + _number(len(tokens)) + b"".join(fields) + rest


def advice() -> str:
    """Why this container's login may have failed; or "" outside a container."""
    if not (tokens := own_tokens()):
        return ""
    if min(token.ends_s for token in tokens) < time.time() + UNUSABLE_S:
        return (
            "the job's delegation tokens have ended. With a `checkpoint` it gets new ones in time, "
            "unless the scheduler's yarn.token_lifetime is longer than the NameNode's"
        )
    return "the job has no valid delegation token for it. Name it in `file_systems`"


def own_tokens() -> list[Token]:
    """This container's tokens for HDFS; none outside a container."""
    try:
        return hdfs_tokens(Path(os.environ[FILE_VARIABLE]).read_bytes())
    except (KeyError, OSError):
        return []


def _addresses(file_system: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        parts = urlsplit(file_system)
        if parts.hostname and parts.port:
            return [f"{ip}:{parts.port}" for ip in socket.gethostbyname_ex(parts.hostname)[2]]
    return []


def _parse(content: bytes) -> tuple[list[Token], bytes]:
    """The tokens, and the secret keys that follow them."""
    data = io.BytesIO(content)
    with contextlib.suppress(EOFError):
        if data.read(len(_HEADER)) == _HEADER:
            count = _read_number(data)
            tokens = [Token(*[_read_bytes(data) for _ in Token._fields]) for _ in range(count)]
            return tokens, data.read()
    return [], b""


def _read_number(data: io.BytesIO) -> int:
    """Hadoop's variable-length form, here never negative: a byte, or a length and then bytes."""
    if not (first := data.read(1)):
        raise EOFError
    return first[0] if first[0] < 128 else int.from_bytes(data.read(max(0, 144 - first[0])))


def _read_bytes(data: io.BytesIO) -> bytes:
    return data.read(min(_read_number(data), 1 << 20))


def _number(value: int) -> bytes:
    size = (value.bit_length() + 7) // 8
    return bytes([value]) if value < 128 else bytes([144 - size]) + value.to_bytes(size)
