"""Read a YAML file, strictly, into a frozen `msgspec.Struct`.

A scalar stays the text that was written until its field's type says what it means, so `1e-3`,
`no` and `3.10` never change on the way. Every error names the file, line and key.
"""

import os
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from yarn_gpu.base.yamlfile.fields import BadKeyError, Key, Seconds, SizeMib, Unit, to_dict

__all__ = ["BadKeyError", "Key", "Seconds", "SizeMib", "Unit", "load", "to_dict"]

S = TypeVar("S", bound=msgspec.Struct)


def load(path: str | os.PathLike[str], struct: type[S], overrides: Sequence[str] = ()) -> S:
    """Read `path`, then apply each `KEY=VALUE` of `overrides`. Raises `BadInputError`."""
    # These are imported here because PyYAML is slow to import, and workers need only the field
    # types.
    from yarn_gpu.base.yamlfile.convert import convert
    from yarn_gpu.base.yamlfile.overrides import apply_overrides
    from yarn_gpu.base.yamlfile.parse import parse_file

    return convert(apply_overrides(parse_file(path), struct, overrides), struct)
