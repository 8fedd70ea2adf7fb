"""Checks a spec's `checkpoint` section."""

import re
from typing import TYPE_CHECKING

import msgspec

from yarn_gpu.base.units import parse_duration_s
from yarn_gpu.base.yamlfile.fields import BadKeyError
from yarn_gpu.spec.checks import check_fields, check_text

if TYPE_CHECKING:
    from yarn_gpu.spec.model import CheckpointPolicy

# A program can catch these signals, and they have no other meaning to it. They are given by name,
# because their numbers differ between systems.
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_STEPS = re.compile(r"\s*([0-9]{1,15})\s*steps?\s*", re.IGNORECASE)
LOCATION = re.compile(r"((hdfs|viewfs)://([\w.-]+(:[0-9]{1,5})?)?)?/", re.ASCII)


def steps_in(every: str) -> int | None:
    match = _STEPS.fullmatch(every)
    return int(match[1]) if match else None


def check_policy(policy: "CheckpointPolicy") -> None:
    check_fields(policy)
    _check_every(policy.every)
    if policy.signal is not None:
        msgspec.structs.force_setattr(policy, "signal", _signal_name(policy.signal))
    if policy.pattern is not None:
        check_text("pattern", policy.pattern)
        if policy.pattern.startswith("/") or ".." in policy.pattern.split("/"):
            raise BadKeyError("pattern", "must be relative to the checkpoint folder, without ..")
        if any("**" in part and part != "**" for part in policy.pattern.split("/")):
            raise BadKeyError("pattern", "** must stand alone between slashes; write * or **/*")
        if not policy.pattern.strip("./"):
            raise BadKeyError("pattern", "must name files, such as *.ckpt")
    if policy.dir is not None:
        check_text("dir", policy.dir)
        if not LOCATION.match(policy.dir) or ".." in policy.dir.split("/"):
            raise BadKeyError(
                "dir", "must be an hdfs:// URL with a path, or an absolute path, without .."
            )


def _signal_name(written: str) -> str:
    name = "SIG" + written.strip().upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise BadKeyError("signal", f"{written[:40]!r} is not one of {', '.join(SIGNALS)}")
    return name


def _check_every(every: str) -> None:
    steps = steps_in(every)
    if every.strip().isdecimal():
        number = every.strip()[:20]
        raise BadKeyError("every", f"{number} has no unit; write '{number} steps' or {number}m")
    try:
        too_often = steps == 0 if steps is not None else parse_duration_s(every[:100]) < 1
    except ValueError as error:
        raise BadKeyError("every", f"{error}, or '500 steps'") from None
    if too_often:
        raise BadKeyError("every", "must be at least 1s, or 1 step")
