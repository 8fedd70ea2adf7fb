"""The JSON files of a job folder."""

import json
from collections.abc import Mapping
from typing import Any, Final, TypeVar

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message

FORMAT: Final = 2

M = TypeVar("M", bound=Message)


def encode(fields: Mapping[str, Any], indent: int | None = 2) -> bytes:
    """Python writes a large document several times as fast with no indent."""
    return json.dumps(fields, indent=indent, ensure_ascii=False).encode() + b"\n"


def to_fields(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def from_fields(fields: object, message: M) -> M | None:
    """Parse `fields` into `message`, or return None. A user can write anything into the folder."""
    if not isinstance(fields, dict):
        return None
    try:
        return ParseDict(fields, message, ignore_unknown_fields=True)
    except (ParseError, TypeError, ValueError):
        return None
