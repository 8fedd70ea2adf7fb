"""Finds and fills in `${params.NAME}` in plain text."""

import re
from collections.abc import Mapping

from yarn_gpu.base.yamlfile.suggest import closest

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
PREFIX = "${params."
# This also matches a malformed reference, so that it is refused instead of passed on.
REFERENCE = re.compile(rf"{re.escape(PREFIX)}(?:({NAME.pattern})\}})?")


class ParamError(ValueError):
    """A reference cannot be filled in."""


def name_in(reference: re.Match[str], params: Mapping[str, str]) -> str:
    """Return the param that a match of `REFERENCE` names, or raise if `params` lacks it."""
    name = reference[1]
    if name is None:
        text = reference.string[reference.start() :][:40].splitlines()[0]
        raise ParamError(f"{text!r} is not a reference to a param; write ${{params.NAME}}")
    if name not in params:
        meant = closest(name, params)
        fix = f"did you mean ${{params.{meant}}}?" if meant else "add it under 'params'"
        raise ParamError(f"{reference[0]} is not defined; {fix}")
    return name


def names_in(text: str, params: Mapping[str, str]) -> list[str]:
    return [name_in(reference, params) for reference in REFERENCE.finditer(text)]


def fill(text: str, params: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda reference: params[name_in(reference, params)], text)
