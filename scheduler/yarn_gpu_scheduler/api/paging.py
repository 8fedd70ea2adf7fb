"""Opaque tokens that say where the next page of a list, or the rest of a stream, begins."""

import base64
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from yarn_gpu.errors import BadInputError

Position = TypeVar("Position")


# This is below gRPC's default limit on a message, which other languages' clients will have.
MAX_PAGE_BYTES = 3 << 20


def page_size(asked: int) -> int:
    return min(asked or 100, 1000)


def encode_token(position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode()


def next_page_token(positions: Sequence[object], size: int) -> str:
    """Return the token for what follows the first `size` of `positions`, or "" if nothing does."""
    return encode_token(positions[size - 1]) if len(positions) > size else ""


def decode_token(token: str, kind: type[Position]) -> Position:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token), type=kind)
    except (ValueError, msgspec.DecodeError):
        raise BadInputError(
            "That page token or cursor is not from this call. Leave it empty to start over.",
            reason="BAD_TOKEN",
        ) from None
